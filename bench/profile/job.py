"""What the waits of single loaders and ranks come to for the whole job."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from loaderbench.profile.collector import Recording
from loaderbench.profile.fields import LoaderProfile
from loaderbench.profile.recorder.channel import Facts, Settings

NOTABLE = 0.05  # of the time


class Seen(NamedTuple):
    """One loader on one rank."""

    loader: LoaderProfile
    facts: Facts
    recording: Recording

    @property
    def workers(self) -> int:
        return int((self.facts.settings or {}).get("num_workers", 0))


def spelled(settings: Settings, facts: Facts) -> str:
    """As the script would have to spell them."""
    prefix = "dataloader_" if facts.made_by == "transformers" else ""
    return ", ".join(f"{prefix}{name}={value}" for name, value in settings.items())


def worst(ranks: Sequence[Seen]) -> Seen:
    return max(ranks, key=lambda seen: seen.loader.wait_share or 0)


def wait_share(loaders: Sequence[Sequence[Seen]]) -> float | None:
    """`loaders` has each loader's ranks, the training loader's first. It is no less than the share of that alone."""
    if not loaders or worst(loaders[0]).loader.wait_share is None or loaders[0][0].facts.in_background:
        return None
    training, *others = loaders
    of_all = _lockstep_factor(training) * share_of_run(training, loaders)
    of_all += sum(share_of_run(ranks, loaders) for ranks in others)
    return min(1.0, max(of_all, lockstep_share(training)))


def bottleneck(share: float | None, loaders: Sequence[Sequence[Seen]]) -> str | None:
    """Not to wait says nothing for as long as all batches may have been loaded during the start and the first step."""
    if share is None:
        return None
    if share >= NOTABLE:
        return "loader"
    loader = worst(loaders[0]).loader
    prefetched = loader.settings["num_workers"] * (loader.settings["prefetch_factor"] or 0) if loader.settings else 0
    return None if loader.epochs == 1 and loader.batches <= prefetched + 1 else "model"


def share_of_run(ranks: Sequence[Seen], loaders: Sequence[Sequence[Seen]]) -> float:
    """A loader's waits, against the time from the first step of training to the last of any loader.

    What came before, such as a pass for the data's mean, is paid once.
    """
    training = [seen.loader.timeline for seen in loaders[0] if seen.loader.timeline]
    if not training or ranks[0].facts.in_background:
        return 0.0
    began = min(timeline[0].from_s for timeline in training)
    ended = max(stretch.to_s for each in loaders for seen in each for stretch in seen.loader.timeline[-1:])
    waits = (sum(stretch.wait_s for stretch in seen.loader.timeline if stretch.to_s > began) for seen in ranks)
    return min(1.0, max(waits) / (ended - began))


def lockstep_share(ranks: Sequence[Seen]) -> float:
    """Of the training loader's time. Ranks meet in every step, so each step waits for whichever is latest in it."""
    return min(1.0, (worst(ranks).loader.wait_share or 0) * _lockstep_factor(ranks))


def _lockstep_factor(ranks: Sequence[Seen]) -> float:
    """By how much that exceeds the worst rank's waits, in the latest steps."""
    by_step = [
        dict(zip(range(seen.recording.steps_read, 0, -1), reversed(seen.recording.recent), strict=False))
        for seen in {seen.facts.rank: seen for seen in ranks}.values()
    ]
    shared = set(by_step[0]).intersection(*by_step)
    of_worst = max(sum(steps[number].wait_s for number in shared) for steps in by_step)
    return sum(max(steps[number].wait_s for steps in by_step) for number in shared) / of_worst if of_worst else 1.0


def slowest_rank(ranks: Sequence[Seen]) -> int | None:
    """The others' wait for this one looks to them like a longer step."""
    shares = {seen.loader.rank: seen.loader.wait_share or 0 for seen in ranks}
    if len(shares) < 2:
        return None
    slowest = max(shares, key=shares.__getitem__)
    return slowest if shares.pop(slowest) - statistics.median(shares.values()) >= NOTABLE else None
