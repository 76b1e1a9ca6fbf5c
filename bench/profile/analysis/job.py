"""What the waits of single loaders and ranks add up to for the whole job.

`ranks` is one loader on each of its ranks. `loaders` is a list of those, with the training loader first.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from loaderbench.profile.fields import NOTABLE, JobResources, LoaderProfile
from loaderbench.profile.recorder.channel import LoaderFacts
from loaderbench.profile.session.collector import LoaderRecording

_NOTABLE_QUEUING = 0.15  # of a batch's loading time, spent waiting for a core


class LoaderOnRank(NamedTuple):
    loader: LoaderProfile
    facts: LoaderFacts
    recording: LoaderRecording

    @property
    def epoch_batches(self) -> int | None:
        totals = self.recording.totals
        return totals.first_epoch_batches if totals.first_epoch_ended else self.facts.epoch_batches


AllRanks = Sequence[LoaderOnRank]


def worst(ranks: AllRanks) -> LoaderOnRank:
    """The rank that waits most."""
    return max(ranks, key=lambda each: each.loader.wait_share or 0)


def is_unknown(one: LoaderOnRank) -> bool:
    """Whether its waits are those of a background thread, which tell nothing of the loop's."""
    return one.facts.in_background and not one.loader.is_sampled


def wait_share(loaders: Sequence[AllRanks]) -> float | None:
    """The share of the job's time in which any loader holds it up, and at least that of the training loader alone."""
    if not loaders or worst(loaders[0]).loader.wait_share is None or is_unknown(loaders[0][0]):
        return None
    training, *others = loaders
    of_all = _lockstep_factor(training) * share_of_run(training, loaders)
    of_all += sum(share_of_run(ranks, loaders) for ranks in others)
    return min(1.0, max(of_all, lockstep_share(training)))


def bottleneck(share: float | None, loaders: Sequence[AllRanks]) -> str | None:
    """None if it cannot be told, as when all batches may have been prefetched before the second step."""
    if share is None:
        return None
    if share >= NOTABLE:
        return "loader"
    loader = worst(loaders[0]).loader
    prefetched = loader.num_workers * (loader.settings["prefetch_factor"] or 0) if loader.settings else 0
    return None if loader.epochs == 1 and loader.batches <= prefetched + 1 else "model"


def share_of_run(ranks: AllRanks, loaders: Sequence[AllRanks]) -> float:
    """One loader's waits, as a share of the time from the first training step to the last step of any loader.

    What came before training, such as a pass for the data's mean, is paid once and left out.
    """
    training = [each.loader.timeline for each in loaders[0] if each.loader.timeline]
    if not training or is_unknown(ranks[0]):
        return 0.0
    began = min(timeline[0].from_s for timeline in training)
    ended = max(span.to_s for some in loaders for each in some for span in each.loader.timeline[-1:])
    if ranks[0].loader.is_sampled:
        return worst(ranks).loader.wait_share or 0
    waits = (sum(span.wait_s for span in each.loader.timeline if span.to_s > began) for each in ranks)
    return min(1.0, max(waits) / (ended - began))


def lockstep_share(ranks: AllRanks) -> float:
    """The waiting share of all ranks together. They synchronise in every step, so each step waits for its latest."""
    return min(1.0, (worst(ranks).loader.wait_share or 0) * _lockstep_factor(ranks))


def _lockstep_factor(ranks: AllRanks) -> float:
    """The sum of each step's longest wait, over the worst rank's own waits. It is taken from the recent steps."""
    if ranks[0].loader.is_sampled:
        return 1.0
    by_step = [
        dict(zip(range(each.recording.steps_read, 0, -1), reversed(each.recording.recent), strict=False))
        for each in {each.facts.rank: each for each in ranks}.values()
    ]
    shared = set(by_step[0]).intersection(*by_step)
    of_worst = max(sum(steps[number].wait_s for number in shared) for steps in by_step)
    return sum(max(steps[number].wait_s for steps in by_step) for number in shared) / of_worst if of_worst else 1.0


def slowest_rank(ranks: AllRanks) -> int | None:
    """The rank that waits clearly more for data than the rest. To them, waiting for it looks like a longer step."""
    shares = {each.loader.rank: each.loader.wait_share or 0 for each in ranks}
    if len(shares) < 2:
        return None
    slowest = max(shares, key=shares.__getitem__)
    return slowest if shares.pop(slowest) - statistics.median(shares.values()) >= NOTABLE else None


def is_slowed_by_others(loader: LoaderProfile, used: JobResources) -> bool:
    """Whether other programs on this host slowed the loader."""
    return used.is_host_busy and (loader.load_queued_share or 0) >= _NOTABLE_QUEUING


def is_only_slowed_by_others(loader: LoaderProfile, used: JobResources) -> bool:
    """Whether other programs slowed it, and it would keep up with the step if it never had to wait for a core."""
    alone_ms = (loader.load_ms or 0) * (1 - (loader.load_queued_share or 0))
    return is_slowed_by_others(loader, used) and alone_ms <= (loader.num_workers or NOTABLE) * (loader.step_ms or 0)
