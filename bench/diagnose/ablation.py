"""The ablation: measure the job and ever smaller parts of it, and name the bottleneck from their speeds."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from loaderbench.cores import usable_cores
from loaderbench.results.columns import TrialRow, rate
from loaderbench.results.folder import ResultFolder
from loaderbench.results.load import folder_of_long_runs
from loaderbench.results.rounds import FEWEST_ROUNDS
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import MARGIN, Interval, LogStats, paired_interval
from loaderbench.settings import BUDGET_S, Choice, Config
from loaderbench.storage.secrets import scrub
from loaderbench.sweep import records
from loaderbench.sweep.plan import Plan, Trial, in_rounds, long_run_of
from loaderbench.sweep.progress import titled
from loaderbench.sweep.race import rounds_within, trials_in_rounds
from loaderbench.sweep.support import reads_dataset
from loaderbench.sweep.sweep import Sweep

STAGES = {
    "read": "read only",
    "decode": "read and decode",
    "transform": "read, decode and transform",
    "loader": "the whole loader",
    "ceiling": "the bare work on every core",
    "step": "the step alone",
    "together": "everything together",
}
_TASKS = {"read": "read", "decode": "decode", "transform": "transform", "ceiling": "transform", "step": "step"}
_DOWNWARDS = ("together", "loader", "transform", "decode", "read")
FED = 0.9  # an accelerator that is this busy counts as fed
_CPU_TICK_S = 0.01  # a trial that takes less CPU time may read as none
CAUSES = {"read": "storage", "decode": "decode", "transform": "transform", "loader": "loader"}


@dataclass(frozen=True)
class Diagnosis:
    """The fields of diagnosis.json. None stands where there is no model, or the loader is a user's own."""

    bottleneck: str
    samples_per_s: Mapping[str, Interval]  # by stage
    loader_time: Mapping[str, float]  # each stage's share of the loader's time
    waiting_share: float | None
    most_gain: float | None  # from a perfect loader, as a factor
    ceiling_share: float | None
    cores_needed: float | None  # for 90% utilisation, as is the next
    mb_per_s_needed: float | None
    waiting_interval: tuple[float, float] | None  # None with one repeat
    is_decided: bool  # more rounds would not name another bottleneck, unless two are about equal


@dataclass(frozen=True)
class Feeding:
    """How many accelerators like the job's could be kept 90% busy, and what each of them needs."""

    as_set: float  # by the loader's measured speed
    at_most: float  # if its workers had every core, and a sample cost what it does now
    cores: int
    cores_each: Interval

    @classmethod
    def of(cls, loader: Speeds, step_samples_per_s: float, ranks: int, cores: int) -> "Feeding":
        demand = FED * step_samples_per_s / ranks
        as_set = loader.sample.interval.value / demand
        each = _cpu_s_per_sample(loader.trials).scaled(demand)
        return cls(as_set, max(as_set, cores / each.value), cores, each)


def _cpu_s_per_sample(trials: Sequence[TrialRow]) -> Interval:
    return LogStats.of([max(metrics["cpu_s"], _CPU_TICK_S) / metrics["total_samples"] for metrics in trials]).interval


def diagnose(ablation: Mapping[str, Sequence[TrialRow]], long_runs: Mapping[str, TrialRow] | None = None) -> Diagnosis:
    speeds = {stage: Speeds(own, (long_runs or {}).get(stage)) for stage, own in ablation.items()}
    intervals = {stage: own.sample.interval for stage, own in speeds.items()}
    if "step" in speeds:
        intervals["step"] = intervals["step"].scaled(slowing := _slowing_of_step(speeds["together"]))
    speed = {stage: interval.value for stage, interval in intervals.items()}
    shares = _shares(speed)
    bottleneck, is_decided = max(shares, key=lambda stage: shares[stage]), _is_clear(ablation, shares)
    waiting = gain = cores = mb_per_s = bounds = None
    if "step" in speeds:
        # Against the step alone: on a GPU, the job's own busy time includes copies and the gaps between launches.
        fed = speeds["together"].over(speeds["step"]).scaled(1 / slowing)
        waiting, gain = max(0.0, 1 - fed.value), max(1.0, 1 / fed.value)
        bounds = (max(0.0, 1 - fed.high), max(0.0, 1 - fed.low)) if fed.low and fed.high else None
        cores = FED * speed["step"] * _cpu_s_per_sample(ablation["loader"]).value
        mb_per_s = FED * speed["step"] * ablation["read"][0]["bytes_per_sample"] / 1e6 if "read" in ablation else None
        may_be_fed = bounds[0] <= 1 - FED if bounds else not speeds["together"].correction.cause
        if fed.value >= FED or (may_be_fed and speed["step"] < speed["loader"]):
            bottleneck, is_decided = "model", True
        is_decided &= fed.is_precise or (bounds is not None and not bounds[0] < 1 - FED < bounds[1])
    ceiling = max(speed.get("ceiling", 0), speed.get("transform", 0))
    ceiling_share = speed["loader"] / ceiling if ceiling else None
    return Diagnosis(bottleneck, intervals, shares, waiting, gain, ceiling_share, cores, mb_per_s, bounds, is_decided)


def _shares(speed: Mapping[str, float]) -> dict[str, float]:
    """A stage costs what it adds to the time per sample of those below it."""
    costs, below = {}, 0.0
    for stage in (stage for stage in CAUSES if stage in speed):
        costs[CAUSES[stage]] = max(0.0, 1 / speed[stage] - below)
        below += costs[CAUSES[stage]]
    return {stage: cost / below for stage, cost in costs.items()}


def _is_clear(ablation: Mapping[str, Sequence[TrialRow]], shares: Mapping[str, float]) -> bool:
    """Whether the costliest stage's lead over the next, paired by round, is significant or known to 5 points."""
    if len(shares) == 1:
        return True
    first, second, *_ = sorted(shares, key=lambda stage: -shares[stage])
    rounds = [
        _shares({stage: rate(metrics) for stage, metrics in zip(ablation, own, strict=True)})
        for own in zip(*ablation.values(), strict=True)
    ]
    leads = LogStats.of_logs([own[first] - own[second] for own in rounds])
    lead = paired_interval(leads, raced=True)
    return lead.low is not None and (lead.low > 1 or (lead.high is not None and lead.high < 1) or lead.is_precise)


def _slowing_of_step(together: Speeds) -> float:
    """The factor by which the step itself, and not the wait for data, slowed down in the long run."""
    if together.correction.factor >= 1 or not together.long_run:
        return 1.0
    step_s = fmean(metrics["utilization"] / metrics["samples_per_s"] for metrics in together.trials)
    slowing = step_s * together.long_run["samples_per_s"] / max(together.long_run["utilization"], 1e-9)
    return max(slowing, together.correction.factor) if math.isfinite(slowing) and slowing < 1 / MARGIN else 1.0


class StageFailed(Exception):
    pass


class Ablation:
    """Measures the stages. Only whole loaders are saved as trials, so that no stage is ranked beside them."""

    def __init__(self, config: Config, sweep: Sweep, only: Collection[str] = tuple(STAGES)) -> None:
        alone = replace(config, model=Choice("none"))
        configs = {"loader": alone}
        if reads_dataset(config):
            configs |= dict.fromkeys(("read", "decode", "transform"), alone)
            if (cores := max(1, usable_cores() // config.ranks)) > max(config.workers, 1):
                configs["ceiling"] = replace(alone, workers=cores)
        if config.model.name != "none":
            configs |= dict.fromkeys(("step", "together"), config)
        configs = {stage: own for stage, own in configs.items() if stage in only}
        self._sweep, self._plans = sweep, dict(zip(configs, sweep.plan(list(configs.values())), strict=True))
        self._found: dict[str, list[TrialRow]] = {stage: [] for stage in STAGES if stage in self._plans}
        self._long_runs: dict[str, TrialRow] = {}

    @property
    def job(self) -> Speeds:
        return self._speeds("together" if "together" in self._plans else "loader")

    @property
    def unit(self) -> str | None:
        return self._plans["loader"].unit

    def run(self, folder: ResultFolder) -> Diagnosis:
        plans, options = list(self._plans.values()), self._sweep.options
        self._sweep.stage(plans)
        rounds = rounds_within(options, BUDGET_S * len(plans))

        def racing() -> list[Plan]:
            return [] if rounds.done >= FEWEST_ROUNDS and diagnose(self._found).is_decided else plans

        for trials in trials_in_rounds(plans, options.repeats, rounds, racing):
            self._add(trials, folder)
        if options.confirm_s:
            self._confirm(folder_of_long_runs(folder))
        return diagnose(self._found, self._long_runs)

    def feeding(self) -> Feeding:
        """For a job with a step. Unless `run` came first, it takes a few rounds of its own, and records none."""
        if not self._found["step"]:
            self._add(in_rounds("run", list(self._plans.values()), FEWEST_ROUNDS), None)
        step, ranks = self._speeds("step").sample.interval.value, self._plans["step"].config.ranks
        return Feeding.of(self._speeds("loader"), step, ranks, usable_cores())

    def _add(self, trials: Sequence[Trial], folder: ResultFolder | None) -> None:
        stage_of = {id(plan): stage for stage, plan in self._plans.items()}
        for stage, metrics in self._measure([(stage_of[id(trial.plan)], trial) for trial in trials], folder):
            self._found[stage].append(metrics)

    def _confirm(self, folder: ResultFolder) -> None:
        """Gives each stage a long run, from the whole job down, until one agrees with its short windows."""
        for stage in (stage for stage in _DOWNWARDS if stage in self._plans):
            if not self._speeds(stage).needs_long_run:
                return
            trial = long_run_of(self._plans[stage], self._sweep.options.confirm_s)
            self._long_runs.update(self._measure([(stage, trial)], folder))
            if not self._speeds(stage).correction.cause:
                return

    def _speeds(self, stage: str) -> Speeds:
        return Speeds(self._found[stage], self._long_runs.get(stage))

    def _measure(
        self, stages: Sequence[tuple[str, Trial]], folder: ResultFolder | None
    ) -> Sequence[tuple[str, TrialRow]]:
        trials = [
            replace(trial, id=f"{trial.id}-{stage}", task=f"loaderbench.diagnose.stages:{_TASKS[stage]}")
            if stage in _TASKS
            else trial
            for stage, trial in stages
        ]
        stage_of, found = {trial.id: stage for (stage, _), trial in zip(stages, trials, strict=True)}, []
        for trial, outcome, started in self._sweep.measure(trials, lambda one: titled(one, STAGES[stage_of[one.id]])):
            stage = stage_of[trial.id]
            if folder and stage not in _TASKS:
                records.save(folder, trial, outcome, started)
            if outcome.status != "ok":
                cause = scrub(outcome.message)
                raise StageFailed(f"No diagnosis, since measuring {STAGES[stage]} ended as {outcome.status}: {cause}")
            found.append((stage, {"status": "ok", **{k: v for k, v in outcome.metrics.items() if v is not None}}))
        return found
