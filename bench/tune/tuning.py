"""A search with real trials, and the fresh measurement that says what its winner is worth."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

from loaderbench.config.rules import for_verifying
from loaderbench.results.statistics import Interval, Sample, ratio
from loaderbench.settings import Choice, Config
from loaderbench.sweep.plan import Plan, Trial, in_rounds, trial_of
from loaderbench.sweep.records import Row
from loaderbench.tune.search import FAILED, Search, Setting
from loaderbench.tune.space import Axes

_MOST_VERIFIED = 3
_VERIFIED_SAMPLES = 5000  # three audited epochs of a large dataset would take longer than the search
_BETWEEN_TRIALS_S = 0.4


@dataclass(frozen=True)
class Budget:
    trials: int = 48
    minutes: float = math.inf
    memory_mb: float = math.inf


@dataclass(frozen=True)
class Tuned:
    defaults: Config
    winner: Config | None  # None if no setting worked, fitted in memory and passed `verify`
    gain: Interval | None  # over the defaults; None if they won, or cannot be run within the cap
    searched: list[Row]


class Tuning:
    def __init__(
        self,
        axes: Mapping[str, Axes],
        budget: Budget,
        plan: Callable[[Sequence[Config]], list[Plan]],
    ) -> None:
        """All settings are planned together, so that all are timed alike."""
        self.axes, self.budget, self._plan = axes, budget, plan
        self.defaults = next(iter(axes.values())).defaults
        settings = [Setting(name, at) for name, own in axes.items() for at in product(*map(range, own.space.sizes))]
        self._default_plan, *plans = plan([self.defaults, *(axes[name].at(at) for name, at in settings)])
        self._plans = dict(zip(settings, plans, strict=True))

    def run(self, run_trials: Callable[[Sequence[Trial]], list[Row]], repeats: int) -> Tuned:
        searched: list[Row] = []
        visits: Counter[Setting] = Counter()
        deadline = time.monotonic() + 60 * self.budget.minutes

        def measure(settings: Sequence[Setting]) -> list[float]:
            trials = []
            for setting in settings:
                trials.append(trial_of("run", self._plans[setting], visits[setting]))
                visits[setting] += 1
            searched.extend(rows := run_trials(trials))
            return [math.log(row["samples_per_s"]) if self.counts(row) else FAILED for row in rows]

        def time_allows() -> float:
            return (deadline - time.monotonic()) / (
                _BETWEEN_TRIALS_S + fmean(row.get("total_s", 0) for row in searched)
            )

        spaces = {name: own.space for name, own in self.axes.items()}
        ranked = Search(spaces, measure, self.budget.trials, time_allows).run(self.defaults.seed)
        for plan in (self._plans[setting] for setting in ranked[:_MOST_VERIFIED]):
            (verified,) = run_trials(in_rounds("verify", self._plan(for_verifying([_on_fewer_samples(plan)])), 1))
            if verified["status"] in ("ok", "unsupported"):  # a user's loader may have no ids to verify
                return Tuned(self.defaults, plan.config, self._gain(plan, run_trials, repeats), searched)
        return Tuned(self.defaults, None, None, searched)

    def counts(self, row: Row) -> bool:
        return bool(row["status"] == "ok" and row["peak_memory_mb"] <= self.budget.memory_mb)

    def _gain(self, winner: Plan, run_trials: Callable[[Sequence[Trial]], list[Row]], repeats: int) -> Interval | None:
        """Its scores were chosen for being high. Another seed keeps the fresh ones apart from them in the report."""
        if winner.config == self.defaults:
            return None
        pair = [
            replace(plan, config=replace(plan.config, seed=plan.config.seed + 1000))
            for plan in (winner, self._default_plan)
        ]
        rows = run_trials(in_rounds("run", pair, repeats))
        new, old = ([row for row in rows if row["config_id"] == plan.config.id] for plan in pair)
        if not all(map(self.counts, old)):
            return None
        if not all(row["status"] == "ok" for row in new):
            return Interval(0.0)
        return ratio(Sample.of([row["samples_per_s"] for row in new]), Sample.of([row["samples_per_s"] for row in old]))


def _on_fewer_samples(plan: Plan) -> Config:
    config = plan.config
    if not plan.samples or plan.samples.per_epoch <= _VERIFIED_SAMPLES or config.filter != "none":  # it may keep none
        return config
    return replace(config, dataset=Choice(config.dataset.name, {**config.dataset.knobs, "samples": _VERIFIED_SAMPLES}))
