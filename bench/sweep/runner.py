"""Takes a trial from its plan to its outcome: stages the data, sets up the link, and has a fork server run it."""

import pickle
import uuid
from contextlib import ExitStack
from dataclasses import replace

from loaderbench.datasets.cores import usable_cores
from loaderbench.datasets.errors import Unavailable, Unsupported
from loaderbench.datasets.location import Location
from loaderbench.ranks.team import Team
from loaderbench.results.machine import gpu_names
from loaderbench.settings import RunOptions
from loaderbench.storage.stores import Link, StorageError, Stores
from loaderbench.sweep.formats import ConversionFailed, Copy, Formats
from loaderbench.sweep.host import Host
from loaderbench.sweep.plan import Plan, Trial
from loaderbench.sweep.support import adapter_of
from loaderbench.trial import causes
from loaderbench.trial.containment import contained
from loaderbench.trial.job import Data, Outcome, Ranks, Request, TrialJob

_FETCHED_SHARE = 0.9  # prefetching blurs the window's ends a little
_SUMMED_OVER_HOSTS = ("requests", "transferred_mb", "server_cpu_s", "proxy_cpu_s")


class Runner:
    def __init__(self, host: Host, stores: Stores, options: RunOptions, sweeps: Team) -> None:
        """`sweeps` are this sweep's copies under torchrun."""
        self.host, self.stores, self.options, self.sweeps = host, stores, options, sweeps
        self.formats = Formats(host, options)

    def stage(self, plan: Plan) -> tuple[Copy, Location] | Outcome | None:
        """Convert and upload, unless that was done. An outcome says why not; None, that there is no data of ours."""
        if plan.refusal or not plan.samples:
            return plan.refusal
        try:
            copy = self.formats.copy_for(plan)
            return copy, self.stores.place(plan.config, copy.folder)
        except ConversionFailed as failure:
            return failure.outcome
        except StorageError as error:
            return Outcome("failed", str(error))
        except (Unavailable, Unsupported) as error:
            return causes.of_error(error)

    def run(self, trial: Trial) -> Outcome:
        plan = trial.plan
        staged = plan.refusal or self._lack_of_gpus(plan) or self.stage(plan)
        with ExitStack() as stack:
            refusal, link, data = staged if isinstance(staged, Outcome) else None, None, None
            if refusal is None and self.sweeps.rank == 0:
                stack.enter_context(self.host.exclusively())
            if isinstance(staged, tuple) and plan.samples:
                copy, location = staged
                try:
                    link = stack.enter_context(self.stores.link(plan.config, copy.folder, location))
                    data = Data(plan.samples, link.location, copy.files, copy.nbytes)
                except StorageError as error:
                    refusal = Outcome("failed", str(error))
            if refusal := next(filter(None, self.sweeps.all_gather(refusal)), None):
                return refusal
            outcome = self._in_fork_server(trial, data)
            if link and data:
                outcome.cells["stored_mb"] = data.nbytes / 1e6
                self._add_link(outcome, link, plan)
        return self._with_other_hosts(outcome)

    def _in_fork_server(self, trial: Trial, data: Data | None) -> Outcome:
        plan, config = trial.plan, trial.plan.config
        assert plan.installation is not None
        ranks = Ranks(config.ranks, tuple(range(config.ranks)))
        if self.sweeps.size > 1:
            ranks = Ranks(config.ranks, (self.sweeps.rank,), self.sweeps.agree(uuid.uuid4().hex))
        request = Request(
            task=trial.task,
            job=pickle.dumps(TrialJob(config, data, plan.method, config.seed + trial.repeat)),
            ranks=ranks,
            environment=contained(adapter_of(config).package, data.location.s3) if data else {},
            timeout_s=self.options.timeout_s,
        )
        server = self.host.server(plan.installation)
        self.host.wait_until_ready()
        self.sweeps.barrier()
        outcome = server.run(request)
        workers, cores = config.workers * ranks.on_this_host(), usable_cores()
        if workers > cores and trial.command == "run" and outcome.status == "ok":
            outcome.warnings.append(
                f"{workers} workers share {cores} usable cores: lower workers, or use a larger machine."
            )
        return outcome

    def _lack_of_gpus(self, plan: Plan) -> Outcome | None:
        wanted = min(plan.config.gpus, 1) if self.sweeps.size > 1 else plan.config.gpus
        if wanted <= len(gpu_names()):
            return None
        remedy = f"use a machine that has them, or gpus=0 ranks={plan.config.ranks} for ranks on CPUs"
        return Outcome(
            "unavailable", f"gpus={plan.config.gpus} was asked for and {len(gpu_names())} are here: {remedy}."
        )

    def _add_link(self, outcome: Outcome, link: Link, plan: Plan) -> None:
        outcome.cells |= link.cells()
        if outcome.status != "ok":
            outcome.message = " ".join(filter(None, [outcome.message, link.trouble()]))
            return
        if outcome.spans:
            outcome.warnings += link.warnings()
        if plan.method.once and outcome.window_bytes and outcome.cells.get("timed_as") in ("steady", "cutoff"):
            fetched = [link.fetched(*span) for span in outcome.spans]
            if self.sweeps.size > 1 or None in fetched:
                outcome.warnings.append(
                    "The bytes fetched in the window were not counted, so the library may have read ahead: "
                    "use protocol=epochs."
                )
            elif (share := sum(filter(None, fetched)) / outcome.window_bytes) < _FETCHED_SHARE:
                outcome.warnings.append(
                    f"Only {share:.0%} of the bytes delivered in the window were fetched in it, "
                    "as the library read ahead: use protocol=epochs."
                )

    def _with_other_hosts(self, outcome: Outcome) -> Outcome:
        brief = Outcome(outcome.status, outcome.message, outcome.cells, log=outcome.log[-10_000:])
        everyone = self.sweeps.all_gather(brief)
        # A rank that fails takes its peers down with broken connections, which are not the cause.
        faults = sorted((one for one in everyone if one.status != "ok"), key=lambda one: "onnection" in one.message)
        if faults:
            return faults[0] if self.sweeps.size > 1 else outcome
        totals = {
            name: sum(one.cells.get(name, 0) for one in everyone)
            for name in _SUMMED_OVER_HOSTS
            if name in outcome.cells
        }
        return replace(outcome, cells=outcome.cells | totals)
