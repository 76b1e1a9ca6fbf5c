"""What might lift a bottleneck, each measured against the job as it is."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from loaderbench.config.groups import Groups
from loaderbench.cores import usable_cores
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import PLAIN_FILES
from loaderbench.results.columns import CodedWarning, TrialRow
from loaderbench.results.folder import ResultFolder
from loaderbench.results.grouping import PIXEL_OPTIMISATIONS
from loaderbench.results.rounds import FEWEST_ROUNDS, is_settled
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import Interval
from loaderbench.settings import Choice, Config
from loaderbench.storage.stores import Sources
from loaderbench.sweep.optimisations import KeyChanges, changes_between, changing_pixels, keeping_pixels
from loaderbench.sweep.plan import Plan, RunnablePlan, plan_all
from loaderbench.sweep.progress import namer
from loaderbench.sweep.race import rounds_within, trials_in_rounds
from loaderbench.sweep.support import adapter_of, reads_dataset
from loaderbench.sweep.sweep import Sweep

log = logging.getLogger(__name__)

_BUDGET_S = 8.0  # for each remedy
_SEED_SHIFT = 1000  # another seed keeps these trials from being pooled with the ablation's
_SHARDED = "webdataset"
_ALIKE = CodedWarning("rival_too_short", "A remedy has too little data to time steadily, so whole epochs were timed.")


@dataclass(frozen=True)
class Remedy:
    change: str  # as it is typed
    gain: Interval | None  # None if it failed
    changes_pixels: bool

    @property
    def helps(self) -> bool:
        return self.gain is not None and self.gain.verdict == "faster"


def measure_remedies(job: Config, bottleneck: str, groups: Groups, sweep: Sweep, folder: ResultFolder) -> list[Remedy]:
    """The best first. Each is one change to the job, so their gains do not add up."""
    if bottleneck == "model":
        return []
    job = replace(job, seed=job.seed + _SEED_SHIFT)
    plans = _plans(job, bottleneck, groups, sweep)
    if len(plans) < 2:
        return []
    log.info("Measuring what might help")
    found: dict[str, list[TrialRow]] = {plan.config.id: [] for plan in plans}
    rounds = rounds_within(sweep.options, _BUDGET_S * len(plans))

    def racing() -> list[Plan]:
        gains = zip(plans[1:], gains_of(list(found.values())), strict=True)
        hopeful = [plan for plan, gain in gains if gain and _needs_round(gain, rounds.done)]
        return hopeful and [plans[0], *hopeful]

    for trials in trials_in_rounds(plans, sweep.options.repeats, rounds, racing):
        for row in sweep.run(trials, folder, name=namer(plans)):
            found[row["config_id"]].append(row)
    if any(row["status"] != "ok" for row in found[job.id]):
        return []
    remedies = [
        Remedy(
            f"loader={config.loader.name}" if config.loader.name != job.loader.name else changes_between(job, config),
            gain,
            any(config.keys().get(key) != job.keys().get(key) for key in PIXEL_OPTIMISATIONS),
        )
        for config, gain in zip((plan.config for plan in plans[1:]), gains_of(list(found.values())), strict=True)
    ]
    return sorted(remedies, key=lambda remedy: -remedy.gain.value if remedy.gain else 0)


def gains_of(trials: Sequence[Sequence[TrialRow]]) -> list[Interval | None]:
    """Given the job's trials and then each remedy's. The intervals hold for all at once. None is for a failure."""
    job, *remedies = (Speeds(own) if own and all(row["status"] == "ok" for row in own) else None for own in trials)
    return [speeds.over(job, len(remedies)) if speeds and job else None for speeds in remedies]


def _needs_round(gain: Interval, rounds: int) -> bool:
    """A remedy that reads no gain is given up early. That saves time, and can never make one look faster."""
    return rounds < FEWEST_ROUNDS or (gain.value > 1 and not is_settled(gain, rounds))


def _plans(job: Config, bottleneck: str, groups: Groups, sweep: Sweep) -> Sequence[Plan]:
    """The job's plan, and then those of the remedies that can run here, all timed alike."""
    data_dir, sources = sweep.options.data_dir, Sources(sweep.options.data_dir)
    plans = plan_all([job], data_dir, sources)
    for config in {each.id: each for each in map(job.with_keys, _changes(plans[0], bottleneck, groups))}.values():
        try:
            plans += plan_all([config], data_dir, sources) if config != job else []
        except UsageError as error:  # such as a disk with no room for another copy
            log.warning("%s was not tried. %s", changes_between(job, config), error)
    plans = [plan for plan in plans if isinstance(plan, RunnablePlan)]
    return [plan.timed_by_epochs(_ALIKE) for plan in plans] if any(plan.lacks_room for plan in plans) else plans


def _changes(plan: Plan, bottleneck: str, groups: Groups) -> Iterator[KeyChanges]:
    job = plan.config
    # Workers that wait for the network need no core of their own.
    most = max(1, usable_cores() // job.ranks) * (1 if job.storage.name == "local" else 4)
    if job.workers < most:
        yield {"workers": min(most, max(8, 4 * job.workers))}
    if bottleneck != "storage":
        yield from ({key: value} for key, values in keeping_pixels(job, groups).items() for value in values)
    elif reads_dataset(job) and adapter_of(job).format == PLAIN_FILES:
        yield {"loader": Choice(_SHARDED, dict(groups.knobs("loader", _SHARDED)))}
    if bottleneck != "loader":
        yield from changing_pixels(plan)
    if job.dataset.knobs.get("tokenize") == "live":
        yield {"dataset.tokenize": "ahead"}
