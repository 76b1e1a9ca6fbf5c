"""What might lift a bottleneck, each measured against the job as it is."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from loaderbench.config.groups import Groups
from loaderbench.cores import usable_cores
from loaderbench.diagnose.budget import rounds_by_clock, seconds_of
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import PLAIN_FILES
from loaderbench.results.columns import CodedWarning, TrialRow
from loaderbench.results.folder import ResultFolder
from loaderbench.results.grouping import PIXEL_OPTIMISATIONS
from loaderbench.results.rounds import FEWEST_ROUNDS, MOST_ROUNDS, USUAL_ROUNDS
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import MARGIN, Interval
from loaderbench.settings import Choice, Config
from loaderbench.storage.stores import Sources
from loaderbench.sweep.optimisations import KeyChanges, changes_between, changing_pixels, keeping_pixels
from loaderbench.sweep.plan import Plan, RunnablePlan, one_round, plan_all, trial_of
from loaderbench.sweep.progress import namer
from loaderbench.sweep.records import ResumeState, set_aside_superseded
from loaderbench.sweep.support import adapter_of, reads_dataset
from loaderbench.sweep.sweep import Sweep

log = logging.getLogger(__name__)

_WANTED_ROUNDS = 4  # the fourth halves an interval that must hold for several remedies at once
_FEWEST_TRIALS = 2 * FEWEST_ROUNDS  # that can show a gain: of the job, and of one remedy
_SHARDED = "webdataset"
_ALIKE = CodedWarning("rival_too_short", "A remedy has too little data to time steadily, so whole epochs were timed.")


@dataclass(frozen=True)
class Remedy:
    change: str  # as it is typed
    gain: Interval | None  # None if it failed, or if the budget had no room for it
    changes_pixels: bool
    rounds: int = 0  # that it shared with the job
    failure: str | None = None

    @property
    def helps(self) -> bool:
        return self.gain is not None and self.gain.verdict == "faster"

    @property
    def is_hopeful(self) -> bool:
        """Whether it reads high enough to be worth acting on, if more rounds were to confirm that."""
        return self.gain is not None and self.gain.value > MARGIN


def measure_remedies(
    job: Config,
    causes: Collection[str],
    groups: Groups,
    sweep: Sweep,
    folder: ResultFolder,
    budget_s: float,
    trial_s: float,
) -> list[Remedy]:
    """The best first. Each is one change to the job, so their gains do not add up.

    Args:
        budget_s: The time for their trials. If that cannot show a single gain, no data is prepared and none is tried.
        trial_s: What a trial of the job takes.
    """
    if set(causes) == {"model"} or budget_s < _FEWEST_TRIALS * trial_s:
        return []
    plans = _plans(job, causes, groups, sweep)
    # They get a folder of their own, so that none is ranked as a loader.
    remedies = _Comparison(plans, sweep, ResultFolder(folder.path / "remedies"), budget_s, trial_s).run()
    return _best_first(remedies)


def gains_of(trials: Sequence[Sequence[TrialRow]]) -> list[Interval | None]:
    """Given the job's trials and then each remedy's. The intervals hold for all at once.

    Only shared rounds count, as a resumed command may meet a host of another speed. None is for a remedy without one.
    """
    job, *remedies = trials
    pairs = [(_beside(own, job), _beside(job, own)) for own in remedies]
    return [Speeds(own).over(Speeds(theirs), len(remedies)) if own else None for own, theirs in pairs]


def _beside(trials: Sequence[TrialRow], others: Sequence[TrialRow]) -> list[TrialRow]:
    """Those of `trials` that shared a round with one of `others`. There are none if any trial failed."""
    if any(row["status"] != "ok" for row in (*trials, *others)):
        return []
    rounds = {row["heat"] for row in others}
    return [row for row in trials if row["heat"] in rounds]


class _Comparison:
    """Gives each remedy one round beside the job, and spends the rest of the budget on those that read highest."""

    def __init__(
        self, plans: Sequence[Plan], sweep: Sweep, folder: ResultFolder, budget_s: float, trial_s: float
    ) -> None:
        """The first plan is the job's."""
        self._plans, self._sweep, self._folder = plans, sweep, folder
        self._budget_s, self._first_trial_s = budget_s, trial_s
        set_aside_superseded(folder, [trial_of("run", plan, 0) for plan in plans])
        stored = sorted(ResumeState(folder).finished.values(), key=lambda row: row["repeat"])
        self._rows = {
            plan.config.id: [
                row
                for row in stored
                if row["config_id"] == plan.config.id and row["trial_id"] == trial_of("run", plan, row["repeat"]).id
            ]
            for plan in plans
        }

    def run(self) -> list[Remedy]:
        first = 1 + max((row["repeat"] for row in self._trials), default=-1)
        self._sweep.stage(self._plans)  # before the budget starts to run
        rounds = rounds_by_clock(self._budget_s - seconds_of(self._trials), self._sweep.options, fewest=0)
        for plans in rounds.of(self._next_round):
            if not rounds.done:
                log.info("Measuring what might help. Ctrl-C keeps the finding.")
            trials = one_round("run", plans, first + rounds.done)
            for row in self._sweep.run(trials, self._folder, name=namer(self._plans)):
                self._rows[row["config_id"]].append(row)
        return self._remedies()

    @property
    def _trials(self) -> list[TrialRow]:
        return [row for own in self._rows.values() for row in own]

    def _remedies(self) -> list[Remedy]:
        job, *others = (plan.config for plan in self._plans)
        remedies = []
        for config, gain in zip(others, gains_of(list(self._rows.values())), strict=True):
            rows = self._rows[config.id]
            failures = (row for row in rows and (*rows, *self._rows[job.id]) if row["status"] != "ok")
            is_other_loader = config.loader.name != job.loader.name
            remedies.append(
                Remedy(
                    change=f"loader={config.loader.name}" if is_other_loader else changes_between(job, config),
                    gain=gain,
                    changes_pixels=any(config.keys().get(key) != job.keys().get(key) for key in PIXEL_OPTIMISATIONS),
                    rounds=len(_beside(rows, self._rows[job.id])),
                    failure=next((row.get("message", row["status"]) for row in failures), None),
                )
            )
        return remedies

    def _next_round(self) -> list[Plan]:
        job, *others = self._plans
        trials, options = self._trials, self._sweep.options
        trial_s = seconds_of(trials) / len(trials) if trials else self._first_trial_s
        room = min((self._budget_s - seconds_of(trials)) / trial_s, options.max_trials - len(trials))
        remedies = list(zip(others, self._remedies(), strict=True))
        chosen = choose([remedy for _, remedy in remedies], room, options.repeats)
        plans = [plan for plan, remedy in remedies if remedy in chosen]
        return plans and [job, *plans]


def choose(remedies: Sequence[Remedy], room: float, repeats: int | None = None) -> list[Remedy]:
    """The remedies for the next round, if the budget has `room` for so many more trials, the job's included.

    To give one up for a low reading saves time, and can never make one look faster.
    """
    waiting = [remedy for remedy in remedies if not remedy.failure and remedy.rounds < (repeats or MOST_ROUNDS)]
    if repeats:
        return waiting if room > len(waiting) else []
    untried = [remedy for remedy in waiting if not remedy.rounds]
    is_confirming = any(remedy.is_hopeful and remedy.rounds < _WANTED_ROUNDS for remedy in waiting)
    if untried and not is_confirming and room >= _FEWEST_TRIALS:  # as many as leave room to confirm one
        return untried[: 1 + math.floor(room - _FEWEST_TRIALS)]
    waiting = _best_first(filter(_needs_round, waiting))
    # The best that keeps the pixels goes first, since it costs no quality.
    best = next((remedy for remedy in waiting if remedy.is_hopeful and not remedy.changes_pixels), None)
    waiting.sort(key=lambda remedy: remedy is not best)
    needs = [max(1, _WANTED_ROUNDS - remedy.rounds) for remedy in waiting]
    fitting = sum(sum(needs[:count]) + max(needs[:count]) <= room for count in range(1, len(needs) + 1))
    return waiting[: max(fitting, 1)] if room >= 2 else []


def _best_first(remedies: Iterable[Remedy]) -> list[Remedy]:
    return sorted(remedies, key=lambda remedy: -remedy.gain.value if remedy.gain else 0)


def _needs_round(remedy: Remedy) -> bool:
    if remedy.gain is None:
        return False
    is_known = remedy.rounds >= USUAL_ROUNDS and remedy.gain.is_precise
    return remedy.rounds < FEWEST_ROUNDS or (remedy.is_hopeful and not is_known)


def _plans(job: Config, causes: Collection[str], groups: Groups, sweep: Sweep) -> Sequence[Plan]:
    """The job's plan, and then those of the remedies that can run here, all timed alike."""
    data_dir, sources = sweep.options.data_dir, Sources(sweep.options.data_dir)
    plans = plan_all([job], data_dir, sources)
    for config in {each.id: each for each in map(job.with_keys, _changes(plans[0], causes, groups))}.values():
        try:
            plans += plan_all([config], data_dir, sources) if config != job else []
        except UsageError as error:  # such as a disk with no room for another copy
            log.warning("%s was not tried. %s", changes_between(job, config), error)
    plans = [plan for plan in plans if isinstance(plan, RunnablePlan)]
    return [plan.timed_by_epochs(_ALIKE) for plan in plans] if any(plan.lacks_room for plan in plans) else plans


def _changes(plan: Plan, causes: Collection[str], groups: Groups) -> Iterator[KeyChanges]:
    """A short budget tries only the first ones."""
    job, stages = plan.config, set(causes) - {"model"}
    # Workers that wait for the network need no core of their own.
    most = max(1, usable_cores() // job.ranks) * (1 if job.storage.name == "local" else 4)
    if job.workers < most:
        yield {"workers": min(most, max(8, 4 * job.workers))}
    if job.dataset.knobs.get("tokenize") == "live":
        yield {"dataset.tokenize": "ahead"}
    if "storage" in stages and reads_dataset(job) and adapter_of(job).format == PLAIN_FILES:
        yield {"loader": Choice(_SHARDED, dict(groups.knobs("loader", _SHARDED)))}
    if stages - {"storage"}:
        yield from ({key: value} for key, values in keeping_pixels(job, groups).items() for value in values)
    if stages - {"loader"}:
        yield from changing_pixels(plan)
