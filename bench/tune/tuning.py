"""A search with real trials, and the race against the user's settings that says what its winner is worth."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import TYPE_CHECKING

from loaderbench.config.rules import for_verifying
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Schema
from loaderbench.results.columns import TrialRow
from loaderbench.results.folder import ResultFolder
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import MARGIN, Interval
from loaderbench.settings import Config
from loaderbench.storage.stores import Sources
from loaderbench.sweep.optimisations import KeyChanges, changing_pixels
from loaderbench.sweep.plan import Plan, RunnablePlan, in_rounds, paired, plan_all, timed_alike, trial_of
from loaderbench.sweep.progress import namer
from loaderbench.sweep.race import Race
from loaderbench.sweep.support import adapter_of
from loaderbench.sweep.sweep import Sweep
from loaderbench.tune.search import FAILED, GridPoint, Search
from loaderbench.tune.space import Axes

if TYPE_CHECKING:
    from loaderbench.sweep.launcher import Launcher

log = logging.getLogger(__name__)

_MOST_CHALLENGERS = 3
_VERIFIED_SAMPLES = 5000  # three audited epochs of a large dataset would take longer than the search
_BETWEEN_TRIALS_S = 0.4
_SHUFFLE_KEPT = 0.75  # of the baseline's quality, which varies a little with the workers and the length of a trial
_OPTIMISATION_ROUNDS = 2
_ROUND_SIZE = 11  # settings in a round, beside the one fixed setting that anchors its scores


@dataclass(frozen=True)
class Budget:
    trials: int = 48
    minutes: float = math.inf
    memory_mb: float = math.inf
    shuffle_quality: float | None = None  # the lowest that may win; by default a share of the baseline's
    pipeline: bool = False  # the optimisations that change pixels may win too


@dataclass(frozen=True)
class Challenge:
    """A setting against the baseline, in fresh trials. Speeds are None for what failed or passed the memory cap."""

    config: Config
    speeds: Speeds | None
    baseline: Speeds | None

    @property
    def gain(self) -> Interval | None:
        return self.speeds.over(self.baseline) if self.speeds and self.baseline else None

    @property
    def is_preferred(self) -> bool:
        """Whether to take it, which is no claim that it is faster: only `gain.verdict` says that.

        A race may end inconclusive, and best.yaml must hold something. The higher reading is then the better bet.
        """
        return bool(self.speeds) and (self.gain is None or self.gain.value > MARGIN)


@dataclass(frozen=True, kw_only=True)
class Tuned:
    baseline: Config
    is_users_baseline: bool
    winner: Config | None  # None if no setting worked, fitted in memory and passed `verify`
    challenges: list[Challenge]
    searched: list[TrialRow]
    search: Search
    left_out: int  # settings with no room for a steady window
    least_shuffle: float  # the quality below which a setting could not win
    pixel_difference: float | None  # of the winner, as `verify` found it
    schema: Schema | None  # of the data; None for a user's own loader

    @property
    def deciding(self) -> Challenge | None:
        """The winner's challenge; or the first challenge, if the baseline won."""
        return min(self.challenges, key=lambda one: one.config != self.winner, default=None)


class Tuning:
    def __init__(
        self,
        axes: Mapping[str, Axes],
        budget: Budget,
        sweep: Sweep,
        baseline: Config | None = None,
        typed: Collection[str] = (),
    ) -> None:
        """The default baseline is the first loader's defaults. No optimisation whose key was `typed` is added."""
        self.budget, self._sweep, self._typed = budget, sweep, typed
        self._plan_all = partial(plan_all, data_dir=sweep.options.data_dir, sources=Sources(sweep.options.data_dir))
        self._is_users_baseline = baseline is not None
        self.baseline = baseline or next(iter(axes.values())).defaults
        self._smaller = self._smaller_copy(next(iter(axes.values())).defaults) if budget.pipeline else {}
        self._lay_out(
            {name: replace(own, defaults=own.defaults.with_keys(self._smaller)) for name, own in axes.items()}
        )
        self._visits: Counter[str] = Counter()
        self._differences: dict[str, float] = {}
        self._searched: list[TrialRow] = []
        self._least_shuffle = budget.shuffle_quality

    def _lay_out(self, axes: Mapping[str, Axes]) -> None:
        """Plans the baseline and every setting, so that all are timed alike."""
        self.axes = axes = {name: own.that_apply(self._plan) for name, own in axes.items()}
        settings = [GridPoint(name, at) for name, own in axes.items() for at in product(*map(range, own.space.sizes))]
        plans = self._plan_all([self.baseline, *(axes[name].at(at) for name, at in settings)])
        # If only a few settings have queues too deep for the data, they are left out, so the rest keep their windows.
        starts = [GridPoint(name, own.space.default) for name, own in axes.items()]
        short = [isinstance(plan, RunnablePlan) and plan.lacks_room for plan in plans]
        if short[0] or any(short[1 + settings.index(start)] for start in starts) or fmean(short) > 0.5:
            plans = timed_alike(plans)
        self.baseline_plan, self._plans = plans[0], dict(zip(settings, plans[1:], strict=True))
        runs = {one.loader for one, plan in self._plans.items() if isinstance(plan, RunnablePlan)}
        self._refused = [start for start in starts if start.loader not in runs]
        self._anchor, self._anchor_score = min(starts, key=self._refused.__contains__), FAILED
        self._name = namer(plans)

    def _plan(self, config: Config) -> Plan:
        return self._plan_all([config])[0]

    def _changed(self, plan: Plan, change: KeyChanges) -> Plan:
        return replace(
            self._plan(plan.config.with_keys(change)), method=plan.method, follows_others=plan.follows_others
        )

    def _pixel_optimisations(self, plan: Plan) -> list[KeyChanges]:
        untyped = (change for change in changing_pixels(plan) if change.keys().isdisjoint(self._typed))
        acting = (change for change in untyped if plan.config.with_keys(change) != plan.config)
        return [change for change in acting if isinstance(self._changed(plan, change), RunnablePlan)]

    def _smaller_copy(self, config: Config) -> KeyChanges:
        """The change that stores smaller images, if any. The search uses it, as it may favour other settings."""
        optimisations = self._pixel_optimisations(self._plan(config))
        return next((change for change in optimisations if all(key.startswith("dataset.") for key in change)), {})

    def run(self, folder: ResultFolder, launcher: "Launcher | None" = None) -> Tuned:
        self._folder, self._launcher = folder, launcher
        deadline = time.monotonic() + 60 * self.budget.minutes

        def allowed() -> float:
            trial_s = _BETWEEN_TRIALS_S + fmean(row.get("total_s", 0) for row in self._searched)
            return min(self.budget.trials - len(self._searched), (deadline - time.monotonic()) / trial_s)

        is_searched = not (self._is_users_baseline or self._smaller)
        if not is_searched and self._least_shuffle is None and self._may_shuffle_worse():
            trial = trial_of("run", self.baseline_plan, 0)
            self._keep_shuffle_of(self._sweep.run([trial], folder, launcher, self._name))
        if self._refused:  # a loader that cannot run here gets one row that says why, and no share of the budget
            self._try([self._plans[start] for start in self._refused])
        spaces = {name: own.space for name, own in self.axes.items() if name not in dict(self._refused)}
        search = Search(spaces, self._scores, self.budget.trials, allowed)
        found = (self._without_idle_prefetch(setting) for setting in search.run(self.baseline.seed))
        ranked = [self._plans[setting] for setting in dict.fromkeys(found)]
        if self.budget.pipeline and ranked:
            own = {key: self.baseline.keys().get(key) for key in self._smaller}
            ranked = [self._changed(plan, own) for plan in ranked]
            ranked = [*self._with_pixel_optimisation(ranked[0]), *ranked]
        winner, challenges = self._choose(ranked)
        samples = next(filter(None, (plan.samples for plan in self._plans.values())), None)
        return Tuned(
            baseline=self.baseline,
            is_users_baseline=self._is_users_baseline,
            winner=winner,
            challenges=challenges,
            searched=self._searched,
            search=search,
            left_out=sum(plan.lacks_room for plan in self._plans.values()),
            least_shuffle=self._least_shuffle or 0.0,
            pixel_difference=self._differences.get(winner.id) if winner else None,
            schema=Prepared.open(samples.folder).manifest.schema if samples else None,
        )

    def counts(self, row: TrialRow) -> bool:
        return self._fits(row) and self._shuffles_enough(row)

    def _fits(self, row: TrialRow) -> bool:
        return bool(row["status"] == "ok" and row["peak_memory_mb"] <= self.budget.memory_mb)

    def _shuffles_enough(self, row: TrialRow) -> bool:
        return bool(row.get("shuffle_quality", 1) >= (self._least_shuffle or 0))

    def _without_idle_prefetch(self, setting: GridPoint) -> GridPoint:
        """A library without workers may have no queue, and then the answer should not name its depth."""
        axes, plan = self.axes[setting.loader], self._plans[setting]
        if plan.samples is None or "loader.prefetch" not in axes.values:
            return setting
        axis, positions = list(axes.values).index("loader.prefetch"), list(setting.positions)
        positions[axis] = axes.space.default[axis]
        depths = {
            adapter_of(one).queue_depth(one.workers, one.batch_size, one.loader.knobs)
            for one in (plan.config, axes.at(positions))
        }
        return GridPoint(setting.loader, tuple(positions)) if len(depths) == 1 else setting

    def _may_shuffle_worse(self) -> bool:
        """A library that follows our order of samples always gets a true permutation, so only the others can."""
        return not all(adapter_of(own.defaults).supports.ordered for own in self.axes.values())

    def _keep_shuffle_of(self, baseline: Sequence[TrialRow]) -> None:
        known = [row["shuffle_quality"] for row in baseline if "shuffle_quality" in row]
        if known and self._least_shuffle is None:
            self._least_shuffle = _SHUFFLE_KEPT * min(known)

    def _scores(self, settings: Sequence[GridPoint]) -> list[float]:
        """Every round includes one fixed setting, the anchor. Scores are relative to it, so that drift cancels."""
        runnable = [setting for setting in settings if not self._plans[setting].lacks_room]
        spare = self.budget.trials - len(self._searched) - len(runnable)
        scores = []
        for start in range(0, len(runnable), _ROUND_SIZE):
            part = runnable[start : start + _ROUND_SIZE]
            wants_anchor = self._anchor_score > FAILED and self._anchor not in part and not self._launcher
            tried = [*part, self._anchor] if wants_anchor and spare > 0 else part
            spare -= len(tried) - len(part)
            found = self._try([self._plans[setting] for setting in tried])
            anchor = found[tried.index(self._anchor)] if self._anchor in tried else FAILED
            self._anchor_score = anchor if self._anchor_score == FAILED else self._anchor_score
            drift = anchor - self._anchor_score if anchor > FAILED and not self._launcher else 0
            scores += [score - drift for score in found[: len(part)]]
        in_order = iter(scores)
        return [FAILED if self._plans[setting].lacks_room else next(in_order) for setting in settings]

    def _with_pixel_optimisation(self, leader: Plan) -> list[Plan]:
        """The leader with the best optimisation that changes pixels, if one gains. Tried last, as it costs quality."""
        plans = [self._changed(leader, change) for change in self._pixel_optimisations(leader)]
        if not plans:
            return []
        self._name = namer([self.baseline_plan, *self._plans.values(), leader, *plans])
        own, *scores = map(fmean, zip(*(self._try([leader, *plans]) for _ in range(_OPTIMISATION_ROUNDS)), strict=True))
        return [plans[scores.index(max(scores))]] if max(scores) > own + math.log(MARGIN) else []

    def _try(self, plans: Sequence[Plan]) -> list[float]:
        trials = []
        for plan in plans:
            trials.append(trial_of("run", plan, self._visits[plan.config.id]))
            self._visits[plan.config.id] += 1
        rows = self._sweep.run(paired(trials), self._folder, self._launcher, self._name)
        self._searched += rows
        self._keep_shuffle_of([row for row in rows if row["config_id"] == self.baseline.id])
        return [Speeds([row]).measured.mean if self.counts(row) else FAILED for row in rows]

    def _choose(self, ranked: Sequence[Plan]) -> tuple[Config | None, list[Challenge]]:
        waiting = [plan for plan in ranked if plan.config != self.baseline]
        challenges: list[Challenge] = []
        winners: list[Challenge] = []
        while waiting and len(challenges) < _MOST_CHALLENGERS:
            plan = waiting.pop(0)
            challenges.append(challenge := self._challenge(plan, 1000 * (len(challenges) + 1)))
            if challenge.is_preferred and not self._passes_verify(plan):
                continue
            winners += [challenge] if challenge.is_preferred else []
            if challenge.speeds and challenge.speeds.correction.factor >= 1:
                break
            # The short windows misled the search about this setting, and probably about its loader's other ones.
            waiting.sort(key=lambda other: other.config.loader.name == plan.config.loader.name)
        if winners:
            return max(winners, key=lambda one: one.gain.value if one.gain else 0).config, challenges
        works = challenges[-1].baseline if challenges else ranked
        return self.baseline if works and self._passes_verify(self.baseline_plan) else None, challenges

    def _challenge(self, plan: Plan, seed_shift: int) -> Challenge:
        """Races it afresh, since it was picked for high scores. Another seed keeps the report from pooling the two."""
        pair = [_reseeded(one, seed_shift) for one in (plan, self.baseline_plan)]
        race = Race(pair, self._sweep, self._folder, self._launcher, as_one_race=True)
        race.run()
        found = {one.speeds.trials[0]["config_id"]: one.speeds for order in race.standings() for one in order}

        def speeds_of(config: Config) -> Speeds | None:
            rows = [row for row in race.rows + race.long_runs if row["config_id"] == config.id]
            counts = self._fits if config is pair[1].config and self.budget.shuffle_quality is None else self.counts
            return found[config.id] if rows and all(map(counts, rows)) else None

        return Challenge(plan.config, *(speeds_of(one.config) for one in pair))

    def _passes_verify(self, plan: Plan) -> bool:
        row = self._verify(plan, "the winner")
        if "pixel_difference" in row:
            self._differences[plan.config.id] = row["pixel_difference"]
        if plan.samples is None and self._least_shuffle is None and row.get("shuffle_quality", 1) < 1:
            # The shuffle quality of a user's own loader is known only from `verify`.
            self._keep_shuffle_of([self._verify(self.baseline_plan, "the baseline")])
        is_shuffled = plan.samples is not None or self._shuffles_enough(row)  # a library is verified on fewer samples
        return row["status"] in ("ok", "unsupported") and is_shuffled  # a user's loader may have no ids to verify

    def _verify(self, plan: Plan, whose: str) -> TrialRow:
        trials = in_rounds("verify", self._sweep.plan(for_verifying([_on_fewer_samples(plan)])), 1)
        (row,) = self._sweep.run(trials, self._folder, self._launcher, lambda _: f"verifying {whose}")
        return row


def _reseeded(plan: Plan, shift: int) -> Plan:
    return replace(plan, config=replace(plan.config, seed=plan.config.seed + shift))


def _on_fewer_samples(plan: Plan) -> Config:
    config = plan.config
    # A filter might keep nothing of a subset, so filtered data is verified whole.
    if not plan.samples or plan.samples.per_epoch <= _VERIFIED_SAMPLES or config.filter != "none":
        return config
    return config.with_keys({"dataset.samples": _VERIFIED_SAMPLES})
