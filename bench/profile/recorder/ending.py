"""`--steps` and `--try`: when the script is stopped. That is at its last step, or before it harms an earlier file."""

import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from loaderbench.profile.recorder import guard, inspection
from loaderbench.profile.recorder.acts import DELETE, MOVE, RUN, Act
from loaderbench.profile.recorder.channel import Control, Flag, Options
from loaderbench.profile.recorder.clocks import Training
from loaderbench.profile.recorder.meter import Epoch, Meter
from loaderbench.profile.recorder.replay import Racer
from loaderbench.profile.recorder.stopping import Stopper

# How long the script goes on after its N steps, in case they were not its training.
PATIENCE_S, LONG_PATIENCE_S = 30, 300
_ENOUGH_FOR_A_RACE = 7  # batches. With fewer, the script goes on into its next epoch


class Ending:
    """Of one process.

    Args:
        folder: The scratch folder.
        options: What the profiler asked for.
        control: The flags that all processes share.
        training: This process's backward passes.
        epochs: Gives the passes over loaders whose iterators still exist.
        is_made: Tells whether a loader has been made at a FILE:LINE.
    """

    def __init__(
        self,
        folder: Path,
        options: Options,
        control: Control,
        training: Training,
        epochs: Callable[[], list[Epoch]],
        is_made: Callable[[str], bool],
    ) -> None:
        self._options, self._control, self._training = options, control, training
        self._epochs, self._is_made, self._steps = epochs, is_made, options.steps or 0
        self._guard = guard.Guard(folder)
        self.stopper = Stopper(folder, options, control, self._guard, self._racer)
        self._loaders: dict[Meter, Any] = {}
        self._lengths: dict[Meter, int | None] = {}
        self._reached: dict[Meter | None, float] = {}  # when a loader, or the backward passes alone, had done N steps
        self._passes_since_batch, self._has_begun = 0, False

    def before_batch(self, epoch: Epoch) -> None:
        meter, race = epoch.meter, self._options.race
        if epoch.loader is not None:
            self._loaders[meter] = inspection.unwrapped(epoch.loader) if race else None
            self._lengths[meter] = inspection.length(epoch.loader) if race else None
        if epoch.batches and self._may_train(meter):
            self._begin_training()
        # Lightning never asks beyond an epoch's last batch, and saves after it.
        is_last = race and _ENOUGH_FOR_A_RACE < epoch.batches + 1 == self._lengths.get(meter)
        has_done = meter.totals.batches >= self._steps
        is_over = (is_last or has_done) and self._is_training(meter)
        if is_over or self._control.is_set(Flag.STOPPING) or (has_done and self._is_out_of_patience(meter)):
            self._stop(meter)

    def after_batch(self, epoch: Epoch) -> None:
        self._passes_since_batch = 0
        self._reached.pop(None, None)
        self.stopper.handed_on.update(self._guard.begin_step())

    def after_epoch(self, epoch: Epoch) -> None:
        if self._options.race and epoch.batches:
            self._lengths[epoch.meter] = epoch.batches
            if epoch.batches >= _ENOUGH_FOR_A_RACE and self._is_training(epoch.meter):
                self._stop(epoch.meter)

    def before_backward(self) -> None:
        """Backward passes count as the steps where no loader delivers."""
        self._begin_training()
        self.stopper.handed_on.update(self._guard.begin_step())
        self._passes_since_batch += 1
        patience_s = LONG_PATIENCE_S if self._options.loader else PATIENCE_S if self._loaders else 0
        is_over = self._passes_since_batch > self._steps and self._has_waited(None, patience_s)
        # A rank that is in a loader's step finishes it, since the others may be waiting for its gradients.
        if is_over or (self._control.is_set(Flag.STOPPING) and not self._is_loop_thread()):
            self._stop(None)

    def before_act(self, act: Act, in_loader: bool) -> None:
        """Returns only if the act may be done."""
        if (act.verb == RUN and in_loader) or not (found := guard.resolved(act)):  # datasets run decoders
            return
        has_begun = in_loader or self._control.is_set(Flag.TRAINING)
        is_training = has_begun or (act.verb != RUN and self._is_in_first_step())
        for risk in self._guard.at_risk(found) if self._options.race else ():
            if is_training or not self._options.backups:
                self._hold(risk, in_loader=in_loader)
            try:
                if found.verb in (DELETE, MOVE) and f"{self._options.backups}{os.sep}".startswith(found.path + os.sep):
                    raise OSError("--out is in that folder")
                guard.back_up(risk, self._options.backups)
            except OSError as error:
                self._hold(risk, f", of which no copy could be kept ({error.strerror or error})")
        if self._control.is_set(Flag.FLUSHING) and found.verb != MOVE:  # a move completes a save
            self.stopper.park()
        self._guard.note(found, is_training or found.verb == DELETE, in_loader)

    def _begin_training(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._control.set(Flag.TRAINING)
            if self._options.race and (risk := self._guard.open_in_place()):
                self._hold(risk)

    def _may_train(self, meter: Meter) -> bool:
        """Whether its steps protect the earlier files. In doubt they do."""
        if self._options.loader and self._is_made(self._options.loader):
            return meter.facts.is_named(self._options.loader)
        return meter.facts.grad_enabled and not self._options.loader

    def _is_in_first_step(self) -> bool:
        """After a peek with `next(iter(loader))` the iterator has gone."""
        return any(epoch.in_step and self._may_train(epoch.meter) for epoch in self._epochs())

    def _is_training(self, meter: Meter) -> bool:
        if self._options.loader:
            return meter.facts.is_named(self._options.loader)
        if meter.facts.builds_graph or not meter.facts.grad_enabled:
            return meter.facts.builds_graph
        if any(each.facts.builds_graph for each in self._loaders):
            return False
        # No step has trained. A pass for the data's mean comes once, before any backward pass, and computes.
        waits = meter.host.wall_s > max(2 * meter.host.busy_s, 0.001 * meter.totals.batches)
        return waits or meter.totals.epochs > 1 or self._training.passes > 0 or "torch" not in sys.modules

    def _is_out_of_patience(self, meter: Meter) -> bool:
        """With a loader that has done its steps, and is not known to be the training loader."""
        if self._options.loader:
            return not self._is_made(self._options.loader) and self._has_waited(meter, LONG_PATIENCE_S)
        if any(each.facts.builds_graph for each in self._loaders):
            return False
        return self._has_waited(meter, PATIENCE_S if meter.facts.grad_enabled else LONG_PATIENCE_S)

    def _has_waited(self, meter: Meter | None, seconds: float) -> bool:
        now = time.monotonic()
        return now - self._reached.setdefault(meter, now) >= seconds

    def _is_loop_thread(self) -> bool:
        return any(meter.thread == threading.get_ident() for meter in self._loaders)

    def _hold(self, risk: Act, reason: str = "", in_loader: bool = False) -> NoReturn:
        is_loop = not in_loader and (self._is_loop_thread() or threading.current_thread() is threading.main_thread())
        for meter in self._loaders if is_loop else ():
            meter.look_for_training()
        # A thread that only saves has no steps, so all that it has made counts as the unfinished save.
        began = self._guard.step_began.get(threading.get_ident(), 0.0)
        self._guard.undo_save(threading.get_ident(), began)
        if began and not in_loader:
            self._control.hold_step(began)
        self.stopper.park(held=f"{risk.verb} {risk.path}{reason}", is_loop=is_loop)

    def _stop(self, meter: Meter | None) -> NoReturn:
        self._reached = {meter: 0.0}
        self.stopper.park(is_loop=True)

    def _racer(self) -> Racer | None:
        """Of the training loader. Of several that are read in the same steps, it is the one that is waited for most."""
        meters = [meter for meter in list(self._loaders) if meter.totals.batches]
        deadline = time.monotonic() + 10  # a GPU that waits for a held rank never finishes its step
        while not all([meter.read_steps() for meter in meters]) and time.monotonic() < deadline:  # noqa: C419
            time.sleep(0.01)
        current = {*self._reached, *(epoch.meter for epoch in self._epochs() if epoch.in_step)}
        meter = max(
            meters, key=lambda each: (self._is_training(each), each in current, each.totals.wait_s), default=None
        )
        return Racer.of(meter, self._loaders[meter], self._lengths.get(meter)) if meter else None
