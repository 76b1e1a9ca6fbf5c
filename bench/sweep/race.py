"""Repeating configurations in rounds, for a set number or until there is a verdict, and confirming that verdict."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

from loaderbench.results.columns import CodedWarning, TrialRow
from loaderbench.results.folder import ResultFolder
from loaderbench.results.grouping import configurations, frozen, group
from loaderbench.results.load import filled, folder_of_long_runs
from loaderbench.results.rounds import FEWEST_ROUNDS, MOST_ROUNDS, USUAL_ROUNDS, Rounds
from loaderbench.results.speeds import Speeds
from loaderbench.results.standings import Standing, entries, standings, unsettled
from loaderbench.settings import BUDGET_S, RunOptions
from loaderbench.sweep.plan import Plan, Trial, in_rounds, long_run_of, one_round
from loaderbench.sweep.progress import namer
from loaderbench.sweep.sweep import Sweep

if TYPE_CHECKING:
    from loaderbench.sweep.launcher import Launcher

log = logging.getLogger(__name__)

_MOST_CONTENDERS = 4  # in one workload, that get a long run
_NEAR = 0.92  # of the first's speed: a long run could put such a one first
_FEWEST_REPEATS = 2  # that run whatever the budget, since one has no interval
_MIXED = "Another loader has too little data to time steadily, so all were timed over whole epochs, with start-up."


def rounds_within(options: RunOptions, usual_s: float, agree: Callable[[bool], bool] = bool) -> Rounds:
    """The rounds that `budget_s` and `max_trials` allow. `usual_s` is a race's budget where none was typed."""
    if options.repeats:
        return Rounds(options.budget_s or math.inf, _FEWEST_REPEATS, options.repeats, options.max_trials, agree)
    fewest = FEWEST_ROUNDS if options.budget_s else USUAL_ROUNDS
    return Rounds(options.budget_s or usual_s, fewest, MOST_ROUNDS, options.max_trials, agree)


def trials_in_rounds(
    plans: Sequence[Plan],
    repeats: int | None,
    rounds: Rounds,
    racing: Callable[[], Sequence[Plan]],
    reserved_s: Callable[[], float] = lambda: 0.0,
) -> Iterator[list[Trial]]:
    """The trials to run next: a round at a time, or all `repeats` at once where no budget limits them.

    With `repeats`, every plan is in every round, and the results have no say in when to stop.
    """
    if repeats and rounds.budget_s == math.inf:
        yield in_rounds("run", plans, repeats)
        return
    for candidates in rounds.of(lambda: racing() if rounds.done and not repeats else plans, reserved_s):
        yield one_round("run", candidates, rounds.done, raced=not repeats)


class Race:
    """Runs configurations in rounds, and then the long runs of those in the lead.

    Every decision follows from the stored rows, so the same command replays a finished race and goes on from there.
    """

    def __init__(
        self,
        plans: Sequence[Plan],
        sweep: Sweep,
        folder: ResultFolder,
        launcher: "Launcher | None" = None,
        as_one_race: bool = False,
        options: RunOptions | None = None,
    ) -> None:
        """Each workload is a race of its own, unless they run `as_one_race`. `options` replace the sweep's rounds."""
        self._as_one_race, self._options = as_one_race, options or sweep.options
        self._plans = {plan.config.id: plan for plan in plans}
        self._sweep, self._folder, self._launcher, self._name = sweep, folder, launcher, namer(plans)
        self.rows: list[TrialRow] = []
        self.long_runs: list[TrialRow] = []

    def run(self, spare_s: float = 0.0) -> float:
        """`spare_s` is added to the budget. Returns what is left of a typed budget, which is negative if it overran."""
        options = self._options
        self._sweep.stage(list(self._plans.values()))  # before the budget starts to run
        rounds = rounds_within(options, BUDGET_S * len(self._plans), self._sweep.sweeps.broadcast)
        rounds, began = replace(rounds, budget_s=rounds.budget_s + spare_s), time.monotonic()
        racing = partial(self._still_racing, rounds)
        while True:
            # A long run may unseat the leader, and a race then goes on between others.
            if not (options.repeats and self.rows):
                for trials in trials_in_rounds(
                    list(self._plans.values()), options.repeats, rounds, racing, self._long_s
                ):
                    self._measure(trials)
            if options.repeats == 1 or not options.confirm_s or not (contenders := self._unconfirmed()):
                return began + rounds.budget_s - time.monotonic() if options.budget_s else 0.0
            plans = self._plans_of(speeds.trials[0] for speeds in contenders)
            trials = [long_run_of(plan, options.confirm_s) for plan in plans]
            self.long_runs += self._sweep.run(trials, folder_of_long_runs(self._folder), self._launcher, self._name)

    def standings(self) -> list[list[Standing]]:
        """The order within each workload."""
        found = configurations(map(filled, self.rows), map(filled, self.long_runs))
        workloads = group(found, lambda each: self._as_one_race or frozen(each.workload))
        return list(filter(None, map(standings, workloads.values())))

    def _measure(self, trials: Sequence[Trial]) -> None:
        self.rows += self._sweep.run(trials, self._folder, self._launcher, self._name)
        # Only a trial can show that a user's loader has no room for a window. The others are then timed like it.
        steady = (row for row in self.rows if row["protocol"] == "steady" and row["status"] == "ok")
        for rows in group(steady, lambda row: self._as_one_race or self._plans[row["config_id"]].workload).values():
            windows = [row for row in rows if row["timed_as"] == "steady"]
            if 0 < len(windows) < len(rows):
                self._time_whole_epochs(windows)

    def _time_whole_epochs(self, windows: Sequence[TrialRow]) -> None:
        log.info("%s", _MIXED)
        warning = CodedWarning("rival_too_short", _MIXED)
        for row in windows:
            self._plans[row["config_id"]] = self._plans[row["config_id"]].timed_by_epochs(warning)
            self.rows.remove(row)
        trials = [
            trial
            for repeat, rows in group(windows, lambda row: row["repeat"]).items()
            for trial in one_round("run", self._plans_of(rows), repeat, raced=not self._options.repeats)
        ]
        self.rows += self._sweep.run(trials, self._folder, self._launcher, self._name)
        for row in windows if self._sweep.sweeps.rank == 0 else ():
            self._folder.remove(row["trial_id"])

    def _still_racing(self, rounds: Rounds) -> list[Plan]:
        is_early = rounds.done < FEWEST_ROUNDS
        racing = (one for order in self.standings() for one in (order if is_early else unsettled(order)))
        return self._plans_of(one.speeds.trials[0] for one in racing)

    def _long_s(self) -> float:
        """What the long runs would take, were the race to end now."""
        confirm_s, contenders = self._options.confirm_s, self._unconfirmed()
        return sum(min(2 * one.epoch_s, confirm_s) + _untimed_s(one) for one in contenders) if confirm_s else 0.0

    def _unconfirmed(self) -> list[Speeds]:
        """Those that still need a long run: the first, the runner-up, and any close enough to be first."""
        contenders: list[Standing] = []
        for order in self.standings():
            listed = entries(order)
            near = (one for one in listed[2:_MOST_CONTENDERS] if one.verdict != "slower" and one.to_first.value > _NEAR)
            contenders += [*listed[:2], *near]
        tried = {row["config_id"] for row in self.long_runs}
        waiting = (one.speeds for one in contenders if one.speeds.needs_long_run)
        return [speeds for speeds in waiting if speeds.trials[0]["config_id"] not in tried]

    def _plans_of(self, rows: Iterable[TrialRow]) -> list[Plan]:
        return [self._plans[id] for id in dict.fromkeys(row["config_id"] for row in rows)]


def _untimed_s(speeds: Speeds) -> float:
    """What a trial takes beside its window, in starting and warming up."""
    return fmean(max(row.get("total_s", 0) - row.get("seconds", 0), 0) for row in speeds.trials)
