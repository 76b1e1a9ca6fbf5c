"""Findings on loaders that deliver the wrong samples, or would with more workers."""

from collections.abc import Sequence

from loaderbench.profile.fields import Finding, Found, Profile
from loaderbench.profile.job import NOTABLE, Seen, spelled, worst
from loaderbench.profile.leftovers import relative
from loaderbench.profile.race import Outcome

# With any of these, no further worker is advised.
WRONG_WITH_WORKERS = ("repeated_data", "unsharded_stream", "shared_file", "different_samples")
_SPLIT = "Shard the data in `__iter__`, by the `id` and `num_workers` of `torch.utils.data.get_worker_info()`."


def repeats(ranks: Sequence[Seen], _: Profile) -> Found:
    if seen := next((seen for seen in ranks if seen.facts.repeats), None):
        figure = f"All {seen.workers} workers deliver the same data, so an epoch has each sample {seen.workers} times."
        yield "repeated_data", figure, _SPLIT


def _workers_matter(ranks: Sequence[Seen]) -> bool:
    """There are several, or more would be wanted."""
    return ranks[0].workers > 1 or (worst(ranks).loader.wait_share or 0) >= NOTABLE


def unsharded(ranks: Sequence[Seen], _: Profile) -> Found:
    if ranks[0].facts.unsharded and _workers_matter(ranks) and not any(seen.facts.repeats for seen in ranks):
        effect = "each one reads all of it" if ranks[0].workers > 1 else "each further one would repeat all of it"
        figure = f"The dataset's code does not split its data among workers, so {effect}."
        yield "unsharded_stream", figure, f"{_SPLIT} Only an endless stream of random draws needs no split."


def shared_file(ranks: Sequence[Seen], _: Profile) -> Found:
    path = next((seen.facts.shared_file for seen in ranks if seen.facts.shared_file), None)
    if path and _workers_matter(ranks):
        effect = f"{'share' if ranks[0].workers > 1 else 'would share'} its position, and read each other's samples"
        figure = f"The dataset reads {relative(path)} through one open file. Workers {effect}."
        yield "shared_file", figure, "Open it in each worker, on first use in `__getitem__`, or read with `os.pread`."


def shared_generator(ranks: Sequence[Seen], _: Profile) -> Found:
    if (name := ranks[0].facts.shared_generator) and ranks[0].loader.is_training and _workers_matter(ranks):
        figure = f"Each worker gets a copy of the generator {name}, so all draw the same numbers."
        yield "shared_generator", figure, "Seed it in a `worker_init_fn`, from `get_worker_info().seed`."


def after_race(found: list[Finding], race: Outcome, seen: Seen) -> list[Finding]:
    """The race has compared the samples, so it settles whether more workers would be wrong for its loader."""
    others = [finding for finding in found if finding.loader != seen.loader.name]
    for setting, difference in race.wrong.items():
        if setting.num_workers > seen.workers and found == others:
            effect, _, remedy = difference.rpartition(": ")
            figure = f"With {spelled({'num_workers': setting.num_workers}, seen.facts)}, {relative(effect)}."
            return [Finding("different_samples", seen.loader.name, figure, f"{remedy[0].upper()}{remedy[1:]}."), *found]
    right = (setting.num_workers for setting, gain in race.tried.items() if not isinstance(gain, str))
    return others if max(right, default=0) > max(seen.workers, 1) else found


def unequal_ranks(ranks: Sequence[Seen], _: Profile) -> Found:
    # A rank that has gone beyond another's end hangs in that step, and never comes to its own.
    totals = {seen.facts.rank: seen.recording.totals for seen in ranks}
    lengths = {seen.facts.rank: seen.facts.epoch_batches for seen in ranks if seen.facts.epoch_batches}
    lengths |= {rank: its.first_epoch_batches for rank, its in totals.items() if its.first_epoch_ended}
    reached = {rank: its.first_epoch_batches for rank, its in totals.items()} | lengths
    if lengths and ranks[0].loader.is_training:
        shortest, longest = min(lengths, key=lengths.__getitem__), max(reached, key=reached.__getitem__)
        if reached[longest] > lengths[shortest]:
            most = f"{'' if longest in lengths else 'at least '}{reached[longest]:,}"
            figure = f"An epoch has {lengths[shortest]:,} batches on rank {shortest} and {most} on rank {longest}."
            remedy = "DDP hangs on that: give all ranks as many, or train within `model.join()`."
            yield "unequal_batches", figure, remedy


def same_order(ranks: Sequence[Seen], _: Profile) -> Found:
    if ranks[0].loader.is_training and any(seen.facts.same_order for seen in ranks):
        figure = f"All {ranks[0].loader.epochs:,} epochs had the same order, since the sampler's epoch never changed."
        yield "set_epoch", figure, "Call `sampler.set_epoch(epoch)` before each epoch."
