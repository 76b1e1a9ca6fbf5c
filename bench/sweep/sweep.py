"""A sweep from start to end: plan, stage, run what is not yet done, and record each trial as it ends."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Self

from loaderbench.errors import UsageError
from loaderbench.loaders.setup.environments import Installation
from loaderbench.ranks.communicator import join_sweeps
from loaderbench.results.columns import TrialRow
from loaderbench.results.folder import ResultFolder
from loaderbench.results.grouping import group
from loaderbench.settings import Config, RunOptions
from loaderbench.storage.stores import Stores
from loaderbench.sweep import records
from loaderbench.sweep.plan import Plan, Trial, plan_all, timed_alike
from loaderbench.sweep.progress import Display, Namer
from loaderbench.sweep.records import ResumeState, check_destination, set_aside_superseded
from loaderbench.sweep.runner import Runner
from loaderbench.trial.job import Outcome
from loaderbench.trial.server import Host

if TYPE_CHECKING:
    from loaderbench.sweep.launcher import Launcher

log = logging.getLogger(__name__)


class Sweep:
    """Holds the fork servers and the stores, and ends them with the block."""

    def __init__(self, options: RunOptions) -> None:
        check_destination(options.out)
        self.options, self.sweeps = options, join_sweeps()
        self._stack = ExitStack()
        self._host = self._stack.enter_context(Host())
        self.runner = Runner(self._host, self._stack.enter_context(Stores(options.data_dir)), options, self.sweeps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def warm_up(self) -> None:
        """Start the fork server, which imports torch while the data is prepared."""
        self._host.server(Installation(sys.executable, ""))

    def plan(self, configs: Sequence[Config]) -> list[Plan]:
        return timed_alike(plan_all(configs, self.options.data_dir))

    def stage(self, plans: Sequence[Plan]) -> list[Outcome]:
        """Convert and upload for all before any is timed. Returns what stood in the way."""
        return [staged for plan in plans if isinstance(staged := self.runner.stage(plan), Outcome)]

    def run(
        self,
        trials: Sequence[Trial],
        folder: ResultFolder,
        launcher: "Launcher | None" = None,
        name: Namer | None = None,
    ) -> list[TrialRow]:
        """These trials' rows, in order, with those that were `ok` already. Under torchrun rank 0 records them."""
        if len({tuple(ids) for ids in self.sweeps.all_gather([trial.id for trial in trials])}) > 1:
            raise UsageError("The hosts plan different trials: they need the same command, data and library versions.")
        if self.sweeps.rank == 0:
            set_aside_superseded(folder, trials)
            records.restate_demand(folder, trials, self.options.demand)
        earlier = ResumeState(folder) if self.sweeps.rank == 0 else None
        finished = self.sweeps.broadcast(set(earlier.finished) if earlier else set())
        pending = [trial for trial in trials if trial.id not in finished]
        rows = [earlier.finished[trial.id] for trial in trials if earlier and trial.id in finished]
        if rows:
            log.info("%d of %d trials are done already", len(rows), len(trials))
        self.stage(list({id(trial.plan): trial.plan for trial in pending}.values()))
        if earlier is None:
            for trial in (trial for candidates in _side_by_side(pending) for trial in candidates):
                self.runner.run(trial)
        elif launcher and pending:
            self._host.stop_servers()  # each job has servers of its own
            self.runner.stores.stop_server()
            # The jobs may run anywhere and at any time, so they cannot be paired.
            rows += launcher.launch([replace(trial, round_id=None) for trial in pending], folder, self.options)
            for trial in pending:
                earlier.forget_attempts(trial)
        else:
            for trial, outcome, started in self.measure(pending, name):
                rows.append(records.save(folder, trial, outcome, started))
                earlier.forget_attempts(trial)
        by_id = {row["trial_id"]: row for row in self.sweeps.broadcast(rows)}
        return [by_id[trial.id] for trial in trials]

    def measure(self, trials: Sequence[Trial], name: Namer | None = None) -> Iterator[tuple[Trial, Outcome, datetime]]:
        """Runs them on this host, and records nothing. Yields each as it ends, with the time at which it started."""
        with Display(trials, name) as display:
            for candidates in _side_by_side(trials):
                display.begin(candidates)
                started = datetime.now()
                for trial, outcome in self.runner.run_side_by_side(candidates):
                    yield trial, outcome, started
                    display.end(trial, outcome)
                    started = started if outcome.had_neighbours else datetime.now()


def _side_by_side(trials: Sequence[Trial]) -> list[list[Trial]]:
    """The trials that are compared with each other: those of one workload and round."""
    return list(group(trials, lambda trial: (trial.round_id or trial.id, trial.plan.workload)).values())
