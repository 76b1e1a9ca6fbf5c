"""What might lift a bottleneck, each measured against the job as it is."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from loaderbench.config.groups import Groups
from loaderbench.cores import usable_cores
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import PLAIN_FILES
from loaderbench.results.columns import CodedWarning
from loaderbench.results.folder import ResultFolder
from loaderbench.results.grouping import PIXEL_OPTIMISATIONS, group
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import Interval
from loaderbench.settings import Choice, Config
from loaderbench.storage.stores import Sources
from loaderbench.sweep.optimisations import Change, changes_between, changing_pixels, keeping_pixels
from loaderbench.sweep.plan import Plan, RunnablePlan, in_rounds, plan_all
from loaderbench.sweep.progress import namer
from loaderbench.sweep.support import adapter_of, reads_dataset
from loaderbench.sweep.sweep import Sweep

log = logging.getLogger(__name__)

_ROUNDS = 4
_SEED_SHIFT = 1000  # keeps these rows apart from the stages'
_SHARDED = "webdataset"
_ALIKE = CodedWarning("rival_too_short", "A remedy has no room for a steady window, so whole epochs were timed.")


@dataclass(frozen=True)
class Remedy:
    change: str  # as it is typed
    gain: Interval | None  # None if it failed
    changes_pixels: bool

    @property
    def helps(self) -> bool:
        return self.gain is not None and (self.gain.low or 0) > 1


def measure_remedies(job: Config, bottleneck: str, groups: Groups, sweep: Sweep, folder: ResultFolder) -> list[Remedy]:
    """The best first. Each is one change to the job, so their gains do not add up."""
    if bottleneck == "model":
        return []
    job = replace(job, seed=job.seed + _SEED_SHIFT)
    plans = _plans(job, bottleneck, groups, sweep)
    if len(plans) < 2:
        return []
    log.info("Measuring what might help")
    rows = sweep.run(in_rounds("run", plans, sweep.options.repeats or _ROUNDS), folder, name=namer(plans))
    by_config = group(rows, lambda row: row["config_id"])
    own, *others = (
        Speeds(trials) if all(row["status"] == "ok" for row in trials) else None
        for trials in (by_config[plan.config.id] for plan in plans)
    )
    if own is None:
        return []
    remedies = [
        Remedy(
            f"loader={config.loader.name}" if config.loader.name != job.loader.name else changes_between(job, config),
            speeds.over(own) if speeds else None,
            any(config.keys().get(key) != job.keys().get(key) for key in PIXEL_OPTIMISATIONS),
        )
        for config, speeds in zip((plan.config for plan in plans[1:]), others, strict=True)
    ]
    return sorted(remedies, key=lambda remedy: -remedy.gain.value if remedy.gain else 0)


def _plans(job: Config, bottleneck: str, groups: Groups, sweep: Sweep) -> Sequence[Plan]:
    """The job's, and those of the remedies that can run here, all timed alike."""
    data_dir, sources = sweep.options.data_dir, Sources(sweep.options.data_dir)
    plans = plan_all([job], data_dir, sources)
    for config in {each.id: each for each in map(job.with_keys, _changes(plans[0], bottleneck, groups))}.values():
        try:
            plans += plan_all([config], data_dir, sources) if config != job else []
        except UsageError as error:  # such as a disk with no room for another copy
            log.warning("%s was not tried. %s", changes_between(job, config), error)
    plans = [plan for plan in plans if isinstance(plan, RunnablePlan)]
    return [plan.as_rivals_are_timed(_ALIKE) for plan in plans] if any(plan.lacks_room for plan in plans) else plans


def _changes(plan: Plan, bottleneck: str, groups: Groups) -> Iterator[Change]:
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
