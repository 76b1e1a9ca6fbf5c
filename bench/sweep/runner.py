"""Takes a trial from its plan to its outcome: stages the data, sets up the link, and has a fork server run it."""

import logging
import math
import pickle
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

from loaderbench.audit.resume import Delivery, Leg, LegFailed, ResumeAudit
from loaderbench.cores import usable_cores
from loaderbench.datasets.in_place import CHECKED
from loaderbench.datasets.location import Origin
from loaderbench.errors import Unavailable, Unsupported
from loaderbench.loaders.setup.environments import Installation
from loaderbench.processes import can_list_quickly
from loaderbench.ranks.communicator import Communicator
from loaderbench.results.columns import CodedWarning, Metrics
from loaderbench.results.folder import gpu_names
from loaderbench.results.grouping import group
from loaderbench.settings import FROM_STEP, Config, Demand, RunOptions
from loaderbench.storage.stores import Link, StorageError, Stores
from loaderbench.sweep.formats import ConversionFailed, Formats
from loaderbench.sweep.plan import Plan, RefusedPlan, RunnablePlan, Trial, lack_of_memory
from loaderbench.sweep.support import adapter_of
from loaderbench.timing.protocols import Method
from loaderbench.trial.environment import contained
from loaderbench.trial.job import Data, Outcome, Ranks, Request, Samples, TrialJob, of_error
from loaderbench.trial.server import ForkServer, Host

log = logging.getLogger(__name__)

_FETCHED_SHARE = 0.9  # of the bytes delivered in a window; prefetching blurs its ends a little
_LONGER, _LONGEST_WINDOW_S = 4, 60  # how a window grows to get past a library's read-ahead
_SUMMED_OVER_HOSTS: Final = ("transferred_mb", "server_cpu_s", "proxy_cpu_s")
_MOST_IN_TURNS = 16  # with more, a trial's turns would lie too far apart to meet the same noise
_EPOCH_TIMEOUTS = 10  # an epoch of unknown length that takes this many times `timeout_s` is taken to be endless


class Staged(NamedTuple):
    folder: Path  # the library's copy on this host
    data: Data


class _Ready(NamedTuple):
    installation: Installation
    link: Link | None = None  # a user's own loader has neither
    data: Data | None = None


class Runner:
    def __init__(self, host: Host, stores: Stores, options: RunOptions, sweeps: Communicator) -> None:
        """`sweeps` are this sweep's copies under torchrun."""
        self.host, self.stores, self.options, self.sweeps = host, stores, options, sweeps
        self.formats = Formats(host, options)

    def stage(self, plan: Plan) -> Staged | Outcome | None:
        """Convert and upload the plan's data. An outcome says why that failed; None is for a user's own loader."""
        if isinstance(plan, RefusedPlan):
            return plan.refusal
        return self.stage_samples(plan, plan.samples) if plan.samples else None

    def stage_samples(self, plan: RunnablePlan, samples: Samples) -> Staged | Outcome:
        """Convert and upload, unless that was done."""
        try:
            copy = self.formats.copy_for(plan, samples)
            location = self.stores.place(plan.config, copy.folder, samples.origin)
            return Staged(copy.folder, Data(samples, location, copy.files, copy.nbytes))
        except ConversionFailed as failure:
            return failure.outcome
        except (StorageError, Unavailable, Unsupported) as error:
            log.debug("", exc_info=error)
            return of_error(error)

    def run(self, trial: Trial) -> Outcome:
        outcome = self._run_once(trial)
        while method := self.sweeps.broadcast(_past_read_ahead(trial.plan, outcome)):
            outcome = self._run_once(trial := replace(trial, plan=replace(trial.plan, method=method)))
        return outcome

    def _run_once(self, trial: Trial) -> Outcome:
        with ExitStack() as stack:
            ready = self._set_up(trial.plan, stack)
            if isinstance(ready, Outcome):
                return ready
            request = self._request(trial, ready.data)
            outcome = self._with_other_hosts(self._completed(self._server(ready).run(request), trial, ready, request))
            if trial.audits_resume and outcome.status == "ok" and (batches := outcome.returned):
                audit = ResumeAudit(partial(self._run_leg, trial, ready), batches, trial.plan.config)
                audit.run()
                outcome.metrics |= audit.metrics
                outcome.warnings += audit.warnings
        return outcome

    def _run_leg(self, trial: Trial, ready: _Ready, leg: Leg) -> list[Delivery]:
        plan = replace(trial.plan, config=replace(trial.plan.config, **leg.changes))
        request = self._request(replace(trial, plan=plan, task="loaderbench.trial.resume:run"), ready.data, leg)
        # Forks of one server hash strings alike, which would hide a user's order that comes from a set.
        server = self._server(ready, is_second=bool(leg.states) and ready.data is None)
        outcome = self._with_other_hosts(server.run(request))
        if outcome.status != "ok":
            raise LegFailed(outcome.message)
        return list(outcome.returned)

    def run_side_by_side(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Outcome]]:
        """Yields each as it ends. Those that allow it take turns in slices, and the others run one after another."""
        groups = group(trials, lambda trial: self._sliced_with(trial) or id(trial))
        for alike in groups.values():
            parts = math.ceil(len(alike) / _MOST_IN_TURNS)
            for part in (alike[start::parts] for start in range(parts)):
                yield from self._run_in_turns(part) if len(part) > 1 else [(part[0], self.run(part[0]))]

    def _sliced_with(self, trial: Trial) -> str | None:
        """The interpreter whose trials it may take turns with, or None: freezing stops no link, disk, GPU or step."""
        plan, config = trial.plan, trial.plan.config
        is_plain = config.model.name == "none" and config.ranks == 1 and not config.gpus and not plan.method.once
        is_timed = trial.command == "run" and config.protocol.name != "cutoff"
        may_slice = self.options.slices and is_timed and can_list_quickly()
        return plan.installation.python if isinstance(plan, RunnablePlan) and is_plain and may_slice else None

    def _run_in_turns(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Outcome]]:
        failed = []
        with ExitStack() as stack:
            runnable = []
            for trial in trials:
                if isinstance(ready := self._set_up(trial.plan, stack), Outcome):
                    yield trial, ready
                else:
                    runnable.append((trial, ready, self._request(trial, ready.data)))
            requests = [request for _, _, request in runnable]
            for number, outcome in self._server(runnable[0][1]).run_in_turns(requests) if requests else ():
                if outcome.status in ("failed", "timeout") and outcome.had_neighbours:
                    failed.append(runnable[number][0])
                else:
                    yield runnable[number][0], self._completed(outcome, *runnable[number])
        # Being frozen, or the others' memory, may have been the cause.
        yield from ((trial, self.run(trial)) for trial in failed)

    def _set_up(self, plan: Plan, stack: ExitStack) -> _Ready | Outcome:
        """Locks the host and opens the link until the stack is closed. An outcome says why the plan cannot run."""
        ready = plan.refusal if isinstance(plan, RefusedPlan) else self._set_up_here(plan, stack)
        return next(filter(None, self.sweeps.all_gather(ready if isinstance(ready, Outcome) else None)), ready)

    def _set_up_here(self, plan: RunnablePlan, stack: ExitStack) -> _Ready | Outcome:
        staged = self._lack_of_gpus(plan) or lack_of_memory(plan) or self.stage(plan)
        if isinstance(staged, Outcome):
            return staged
        if self.sweeps.rank == 0:
            stack.enter_context(self.host.exclusively())
        if staged is None:
            return _Ready(plan.installation)
        try:
            link = stack.enter_context(self.stores.link(plan.config, staged.folder, staged.data.location))
        except StorageError as error:
            log.debug("", exc_info=error)
            return of_error(error)
        return _Ready(plan.installation, link, replace(staged.data, location=link.location))

    def _request(self, trial: Trial, data: Data | None, leg: Leg | None = None) -> Request:
        config, timeout_s = trial.plan.config, self.options.timeout_s
        ranks = Ranks(config.ranks, tuple(range(config.ranks)))
        if self.sweeps.size > 1:
            ranks = Ranks(config.ranks, (self.sweeps.rank,), self.sweeps.broadcast(uuid.uuid4().hex))
        method = replace(trial.plan.method, longest_epoch_s=_EPOCH_TIMEOUTS * timeout_s)
        return Request(
            task=trial.task,
            job=pickle.dumps(TrialJob(config, data, method, config.seed + trial.repeat, leg)),
            ranks=ranks,
            environment=contained(adapter_of(config).package, data.location.s3) if data else {},
            timeout_s=timeout_s,
        )

    def _server(self, ready: _Ready, is_second: bool = False) -> ForkServer:
        server = self.host.server(ready.installation, is_second)
        self.host.wait_until_ready()
        self.sweeps.barrier()
        return server

    def _completed(self, outcome: Outcome, trial: Trial, ready: _Ready, request: Request) -> Outcome:
        workers, cores = trial.plan.config.workers * request.ranks.on_this_host(), usable_cores()
        if workers > cores and trial.command == "run" and outcome.status == "ok":
            text = f"{workers} workers share {cores} usable cores: lower workers, or use a larger machine."
            outcome.warnings.append(CodedWarning("too_many_workers", text))
        if ready.link and ready.data:
            outcome.metrics["stored_mb"] = ready.data.nbytes / 1e6
            self._add_link(outcome, ready.link, trial.plan, ready.data)
            note_unchecked(outcome, ready.data.samples.origin, trial.command)
        outcome.metrics |= {"heat": trial.round_id, "raced": trial.raced or None}
        if demand := _demand(self.options, trial.plan.config, outcome.metrics):
            outcome.metrics |= {"demand": demand.samples_per_s, "demand_from": demand.source}
        return outcome

    def _lack_of_gpus(self, plan: Plan) -> Outcome | None:
        wanted = min(plan.config.gpus, 1) if self.sweeps.size > 1 else plan.config.gpus
        if wanted <= len(gpu_names()):
            return None
        remedy = f"use a machine that has them, or gpus=0 ranks={plan.config.ranks} for ranks on CPUs"
        message = f"gpus={plan.config.gpus} was asked for and {len(gpu_names())} are here: {remedy}."
        return Outcome("unavailable", message, cause="too_few_gpus")

    def _add_link(self, outcome: Outcome, link: Link, plan: Plan, data: Data) -> None:
        outcome.metrics |= link.metrics()
        if outcome.status != "ok":
            outcome.message = " ".join(filter(None, [outcome.message, link.trouble()]))
            return
        if outcome.spans:
            outcome.warnings += link.warnings()
        if plan.method.once and outcome.window_bytes and outcome.metrics.get("timed_as") in ("steady", "cutoff"):
            fetched = [link.fetched(*span) for span in outcome.spans]
            compression = min(1, data.nbytes / max(data.samples.nbytes, 1))
            needed = outcome.window_bytes * compression / self.sweeps.size  # under torchrun, each rank has its own link
            if None in fetched:
                text = "The bytes fetched in the window were not counted, so the library may have read ahead"
                outcome.warnings.append(CodedWarning("reads_uncounted", f"{text}: use protocol=epochs."))
            elif (share := sum(filter(None, fetched)) / needed) < _FETCHED_SHARE:
                text = (
                    f"Only {share:.0%} of the bytes delivered in the window were fetched in it, "
                    "as the library read ahead: use protocol=epochs."
                )
                outcome.warnings.append(CodedWarning("read_ahead", text))

    def _with_other_hosts(self, outcome: Outcome) -> Outcome:
        brief = Outcome(
            outcome.status, outcome.message, outcome.metrics.copy(), outcome.cause, log=outcome.log[-10_000:]
        )
        everyone = self.sweeps.all_gather(brief)
        # A rank that fails takes its peers down with broken connections, which are not the cause.
        if faults := [one for one in everyone if one.status != "ok"]:
            return min(faults, key=lambda one: one.cause == "lost_connection") if self.sweeps.size > 1 else outcome
        if "requests" in outcome.metrics:
            outcome.metrics["requests"] = sum(one.metrics.get("requests", 0) for one in everyone)
        for name in _SUMMED_OVER_HOSTS:
            if name in outcome.metrics:
                outcome.metrics[name] = sum(one.metrics.get(name, 0) for one in everyone)
        return outcome


def _demand(options: RunOptions, config: Config, metrics: Metrics) -> Demand | None:
    """The one that was given, or else the samples/s at which one rank's step would never wait."""
    if options.demand:
        return Demand.of(options.demand)
    step_ms = config.model.knobs.get("step_ms")
    if config.model.name == "none" or step_ms == 0 or not metrics.get("utilization"):
        return None
    if step_ms and config.loader.name != "custom":  # a user's loader may ignore batch_size
        return Demand(1000 * config.batch_size / step_ms, FROM_STEP)
    return Demand(metrics["samples_per_s"] / config.ranks / metrics["utilization"], FROM_STEP)


def _past_read_ahead(plan: Plan, outcome: Outcome) -> Method | None:
    """A window served by bytes that were fetched before it reads too fast. Returns a method that would not, if any."""
    method = plan.method
    if not (plan.samples and method.wants_window and any(one.code == "read_ahead" for one in outcome.warnings)):
        return None
    seconds, epoch_s = _LONGER * method.seconds, plan.samples.per_epoch / outcome.metrics["samples_per_s"]
    if epoch_s <= _LONGER * seconds:
        text = "The library fetches much of this data ahead of a steady window, so the first epoch was timed whole."
        return replace(method, whole=True, warnings=(CodedWarning("fetched_ahead", text),))
    longer = replace(method, seconds=seconds, warmup_s=max(seconds / 2, method.warmup_s or 0))
    return longer if seconds <= _LONGEST_WINDOW_S else None


def note_unchecked(outcome: Outcome, origin: Origin | None, command: str) -> None:
    """What a row must say of data that was read in place."""
    if origin is None:
        return
    remedy = "dataset.skip_bad=true checks all, and leaves out those that cannot be read"
    unchecked = f"{origin.unchecked:,} of the {origin.samples:,} images were not checked beforehand"
    if outcome.status == "failed" and outcome.cause is None:
        if origin.unconverted:
            outcome.message += (
                " (Not every decoder reads the images that are not upright 8-bit JPEG or PNG, of which there are "
                f"{origin.unconverted:,} or more: leave out dataset.in_place to have them converted.)"
            )
        if origin.unchecked:
            outcome.message += f" (In place, {unchecked}: {remedy}.)"
    elif outcome.status == "ok" and command != "verify" and origin.unchecked:
        outcome.warnings.append(CodedWarning("in_place_unchecked", f"In place, {unchecked}: {remedy}."))
    elif outcome.status == "ok" and command == "verify" and origin.shards and origin.samples > CHECKED:
        text = f"In place, all ids were audited, but the pixels and labels of at most {CHECKED} images"
        outcome.warnings.append(CodedWarning("in_place_audit", f"{text}: leave out dataset.in_place to audit all."))
