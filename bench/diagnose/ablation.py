"""The ablation: measure the job and ever smaller parts of it, and name the bottleneck from their speeds."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean

from loaderbench.cores import OtherPrograms, usable_cores
from loaderbench.diagnose.budget import rounds_by_clock, seconds_of
from loaderbench.results.columns import TrialRow, rate
from loaderbench.results.costs import Costs
from loaderbench.results.folder import ResultFolder
from loaderbench.results.grouping import Configuration
from loaderbench.results.load import filled, folder_of_long_runs
from loaderbench.results.rounds import USUAL_ROUNDS
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import MARGIN, Interval, LogStats, paired_interval
from loaderbench.settings import FROM_STEP, Choice, Config, Demand
from loaderbench.sweep import records
from loaderbench.sweep.plan import Plan, Trial, long_run_of, one_round
from loaderbench.sweep.progress import titled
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
_CLOSE = 2  # a cause that is not ruled out is named if its reading is within this factor of the deciding one
CAUSES = {"read": "storage", "decode": "decode", "transform": "transform", "loader": "loader"}


@dataclass(frozen=True)
class Diagnosis:
    """The fields of diagnosis.json. None stands where there is no model, or the loader is a user's own."""

    bottleneck: str  # the first of `bottlenecks`
    bottlenecks: Sequence[str]  # several if they are about equal, or if the rounds cannot tell them apart
    samples_per_s: Mapping[str, Interval]  # by stage
    loader_time: Mapping[str, float]  # each stage's share of the loader's time
    waiting_share: float | None
    most_gain: float | None  # from a perfect loader, as a factor
    ceiling_share: float | None
    cores_needed: float | None  # for 90% utilisation, as is the next
    mb_per_s_needed: float | None
    waiting_interval: tuple[float, float] | None  # None with one repeat
    is_decided: bool  # every other cause was ruled out, or shown to be about equal
    rounds: int
    cpu_contention: float  # the share of the cores that other programs took


@dataclass(frozen=True)
class Feeding:
    """How many accelerators the loader could feed, and the cores that each of them needs."""

    as_set: float  # by the loader's measured speed
    at_most: float  # if its workers had every core, and a sample's cost stayed the same
    cores: int
    cores_each: Interval
    demand: Demand

    @classmethod
    def of(cls, loader: Speeds, demand: Demand, cores: int) -> "Feeding | None":
        """None if the loader's CPU time was too short to be read."""
        if not (each := _costs(loader.trials, demand).cores_per_accelerator):
            return None
        as_set = loader.sample.interval.value / demand.samples_per_s
        return cls(as_set, max(as_set, cores / each.value), cores, each, demand)


def _costs(trials: Sequence[TrialRow], demand: Demand) -> Costs:
    return Costs.of(Configuration({}, trials), demand)


def diagnose(ablation: Mapping[str, Sequence[TrialRow]], long_runs: Mapping[str, TrialRow] | None = None) -> Diagnosis:
    speeds = {stage: Speeds(own, (long_runs or {}).get(stage)) for stage, own in ablation.items()}
    intervals = {stage: own.sample.interval for stage, own in speeds.items()}
    if "step" in speeds:
        intervals["step"] = intervals["step"].scaled(slowing := _slowing_of_step(speeds["together"]))
    speed = {stage: interval.value for stage, interval in intervals.items()}
    shares = _shares(speed)
    causes, is_decided = _costliest(shares, _leads(speeds))
    waiting = gain = cores = mb_per_s = bounds = None
    if "step" in speeds:
        # Against the step alone: on a GPU, the job's own busy time includes copies and the gaps between launches.
        fed = speeds["together"].over(speeds["step"]).scaled(1 / slowing)
        waiting, gain = max(0.0, 1 - fed.value), max(1.0, 1 / fed.value)
        bounds = (max(0.0, 1 - fed.high), max(0.0, 1 - fed.low)) if fed.low and fed.high else None
        demand = Demand(FED * speed["step"], FROM_STEP)
        cores = _costs(ablation["loader"], demand).cores_per_accelerator
        mb_per_s = _costs(ablation.get("read", []), demand).needed_mb_per_s
        may_be_fed = bounds[0] <= 1 - FED if bounds else not speeds["together"].correction.cause
        is_clear = fed.is_precise or (bounds is not None and not bounds[0] < 1 - FED < bounds[1])
        is_close = not is_clear and (1 - FED) / _CLOSE < waiting < (1 - FED) * _CLOSE
        if fed.value >= FED or (may_be_fed and speed["step"] < speed["loader"]):
            causes, is_decided = ["model", *causes * is_close], is_clear
        else:
            causes, is_decided = [*causes, *["model"] * is_close], is_decided and is_clear
    ceiling = max(speed.get("ceiling", 0), speed.get("transform", 0))
    return Diagnosis(
        bottleneck=causes[0],
        bottlenecks=causes,
        samples_per_s=intervals,
        loader_time=shares,
        waiting_share=waiting,
        most_gain=gain,
        ceiling_share=speed["loader"] / ceiling if ceiling else None,
        cores_needed=cores.value if cores else None,
        mb_per_s_needed=mb_per_s,
        waiting_interval=bounds,
        is_decided=is_decided,
        rounds=len(ablation["loader"]),
        cpu_contention=fmean(row.get("cpu_contention", 0) for own in ablation.values() for row in own),
    )


def _shares(speed: Mapping[str, float]) -> dict[str, float]:
    """A stage costs what it adds to the time per sample of those below it."""
    costs, below = {}, 0.0
    for stage in (stage for stage in CAUSES if stage in speed):
        costs[CAUSES[stage]] = max(0.0, 1 / speed[stage] - below)
        below += costs[CAUSES[stage]]
    return {stage: cost / below for stage, cost in costs.items()}


def _leads(speeds: Mapping[str, Speeds]) -> dict[str, Interval]:
    """The costliest cause's lead over each other one, paired by round.

    A share may be 0, so it has no logarithm. The difference in shares stands in for the logarithm of a ratio, and the
    margin of `Interval.verdict` is then 5 points of the loader's time.
    """
    speed = {stage: own.sample.interval.value for stage, own in speeds.items()}
    shares, by_stage = _shares(speed), []
    for stage, own in speeds.items():
        windows = [rate(row) for row in own.trials]
        by_stage.append([window * speed[stage] / geometric_mean(windows) for window in windows])  # as long runs correct
    rounds = [_shares(dict(zip(speeds, own, strict=True))) for own in zip(*by_stage, strict=True)]
    first, *others = sorted(shares, key=lambda cause: -shares[cause])
    return {other: paired_interval(LogStats.of_logs([own[first] - own[other] for own in rounds])) for other in others}


def _costliest(shares: Mapping[str, float], leads: Mapping[str, Interval]) -> tuple[list[str], bool]:
    """The costliest cause with those close to it that were not shown to cost less, and whether that is decided."""
    first = max(shares, key=lambda cause: shares[cause])
    close = [
        cause for cause, lead in leads.items() if lead.verdict != "faster" and _CLOSE * shares[cause] > shares[first]
    ]
    return [first, *close], all(lead.verdict in ("faster", "tie") for lead in leads.values())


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
    """Measures the stages, except those that the result folder holds already.

    Only whole loaders are saved among its trials. The parts go into `stages/`, so that none is ranked as a loader.
    """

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
        self._clock_s = 0.0

    @property
    def plans(self) -> list[Plan]:
        return list(self._plans.values())

    @property
    def job(self) -> Speeds:
        return self._speeds("together" if "together" in self._plans else "loader")

    @property
    def unit(self) -> str | None:
        return self._plans["loader"].unit

    @property
    def spent_s(self) -> float:
        """On the rounds: by the clock, or by their trials if those were stored."""
        return max(self._clock_s, seconds_of(row for own in self._found.values() for row in own))

    def run(self, folder: ResultFolder, budget_s: float) -> Diagnosis:
        self.measure_rounds(folder, budget_s)
        if self._sweep.options.confirm_s:
            self._confirm(folder)
        return diagnose(self._found, self._long_runs)

    def measure_rounds(self, folder: ResultFolder, budget_s: float) -> None:
        """One round, and as many more as fit in the budget and can still sharpen the finding."""
        plans, options = self.plans, self._sweep.options
        self._sweep.stage(plans)
        self._sweep.runner.host.wait_until_ready()  # or torch's import would count as part of the first round
        rounds, began = rounds_by_clock(budget_s, options, fewest=1), time.monotonic()

        def next_round() -> list[Plan]:
            is_late = rounds.done > 0 and self.spent_s * (rounds.done + 1) / rounds.done > budget_s
            is_known = not options.repeats and rounds.done >= USUAL_ROUNDS and self._is_precise()
            return [] if is_late or is_known else plans

        stage_of = {id(plan): stage for stage, plan in self._plans.items()}
        for _ in rounds.of(next_round):
            trials = {stage_of[id(trial.plan)]: trial for trial in one_round("run", plans, rounds.done)}
            for stage, row in self._rows(trials, folder).items():
                self._found[stage].append(row)
            self._clock_s = time.monotonic() - began

    def feeding(self) -> Feeding | None:
        """Against the key `demand`, or else the step alone. None if there is neither."""
        if given := self._sweep.options.demand:
            demand = Demand.of(given)
        elif "step" in self._plans:
            demand = Demand(self._speeds("step").sample.interval.value / self._plans["step"].config.ranks, FROM_STEP)
        else:
            return None
        return Feeding.of(self._speeds("loader"), demand, usable_cores())

    def _is_precise(self) -> bool:
        speeds = {stage: self._speeds(stage) for stage in self._found}
        return all(interval.is_precise for interval in [self.job.sample.interval, *_leads(speeds).values()])

    def _confirm(self, folder: ResultFolder) -> None:
        """Gives each stage a long run, from the whole job down, until one agrees with its short windows."""
        for stage in (stage for stage in _DOWNWARDS if stage in self._plans):
            if not self._speeds(stage).needs_long_run:
                return
            self._long_runs |= self._rows(
                {stage: long_run_of(self._plans[stage], self._sweep.options.confirm_s)}, folder
            )
            if not self._speeds(stage).correction.cause:
                return

    def _speeds(self, stage: str) -> Speeds:
        return Speeds(self._found[stage], self._long_runs.get(stage))

    def _rows(self, by_stage: Mapping[str, Trial], folder: ResultFolder) -> dict[str, TrialRow]:
        """Each stage's row, stored or newly measured. It has no unit, since stages are compared in samples."""
        trials = {stage: _of_stage(trial, stage) for stage, trial in by_stage.items()}
        stage_of = {trial.id: stage for stage, trial in trials.items()}
        parts = ResultFolder(folder.path / "stages")
        for place in (folder, parts):
            records.set_aside_superseded(place, list(trials.values()))
        if any(trial.plan.method.long_s for trial in trials.values()):
            folder, parts = folder_of_long_runs(folder), folder_of_long_runs(parts)
        rows = records.ResumeState(folder).finished | records.ResumeState(parts).finished
        pending, others = [trial for trial in trials.values() if trial.id not in rows], OtherPrograms()

        def name(trial: Trial) -> str:
            title = titled(trial, STAGES[stage_of[trial.id]])
            return title if trial.plan.method.long_s else f"round {trial.repeat + 1}, {title}"

        for trial, outcome, started in self._sweep.measure(pending, name) if pending else ():
            stage = stage_of[trial.id]
            outcome.metrics.setdefault("cpu_contention", others.share())
            rows[trial.id] = row = records.save(parts if stage in _TASKS else folder, trial, outcome, started)
            if outcome.status != "ok":
                cause = row.get("message", "")
                raise StageFailed(f"No diagnosis, since measuring {STAGES[stage]} ended as {outcome.status}: {cause}")
        return {stage: filled({**rows[trial.id], "unit": None}) for stage, trial in trials.items()}


def _of_stage(trial: Trial, stage: str) -> Trial:
    if stage not in _TASKS:
        return trial
    return replace(trial, id=f"{trial.id}-{stage}", task=f"loaderbench.diagnose.stages:{_TASKS[stage]}")
