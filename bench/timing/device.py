"""Timing steps that a GPU runs after the host has moved on."""

import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from loaderbench.timing.loop import STEP, Epoch, Step
from loaderbench.timing.window import Floats


class DeviceTimer:
    """Brackets each step with two events, which cost the host no wait, and reads them when the run is over."""

    def __init__(self, step: Step, cuda: Any = None, clock: Callable[[], float] = time.monotonic) -> None:
        """`cuda` is `torch.cuda`, set to the device. Without it, the host times the steps until CUDA is started."""
        self._step, self._cuda, self._clock = step, cuda, clock
        self._events: list[Any] = []
        self._host_times: dict[int, float] = {}  # by index, of the events that were recorded on an idle device
        self.wait()

    def __call__(self, batch: Any) -> None:
        if self._cuda is None:
            self._step(batch)
            self.wait()  # only if this step started CUDA
            return
        self._mark()
        self._step(batch)
        self._mark()

    def wait(self) -> None:
        """Let the device catch up, and read both clocks at one instant."""
        self._cuda = self._cuda or _started_cuda()
        if self._cuda:
            self._cuda.synchronize()
            self._mark()
            self._host_times[len(self._events) - 1] = self._clock()

    def correct(self, epochs: Sequence[Epoch]) -> None:
        """Rewrite the epochs as the device lived them: it asks for a batch when it has done the step before."""
        if self._cuda is None:
            return
        tables = [epoch.table() for epoch in epochs]
        moments = np.concatenate([np.column_stack([steps["began"], steps["done"]]).ravel() for steps in tables])
        on_device = self._step_events()
        moments[len(moments) - len(on_device) :] = on_device
        free = -np.inf
        for epoch in epochs:
            own, moments = np.split(moments, [2 * len(epoch)])
            free = _retime(epoch, own, free)

    def _step_events(self) -> Floats:
        """When each step began and was done. The clocks drift apart, so they are matched anew at every wait."""
        self.wait()
        self._cuda.synchronize()
        # From each event to the next, since the milliseconds come as float32.
        elapsed = np.cumsum([0.0, *(earlier.elapsed_time(later) for earlier, later in pairwise(self._events))])
        matched = list(self._host_times)
        return np.delete(np.interp(elapsed, elapsed[matched], list(self._host_times.values())), matched)

    def _mark(self) -> None:
        event = self._cuda.Event(enable_timing=True)
        event.record()
        self._events.append(event)


def _started_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_initialized() else None


def _retime(epoch: Epoch, moments: Floats, free: float) -> float:
    """`moments` are each step's `began` and `done`. The device was busy until `free`; returns the same for the next.

    Before a step the host pauses, waits for the batch, and waits for the other ranks. A device that is behind works
    through the first of that, so its idle time is the last of it.
    """
    steps = np.frombuffer(epoch.steps, STEP)
    pause = steps["asked"] - np.append(epoch.started, steps["done"])[:-1]
    for_batch, for_ranks = steps["arrived"] - steps["asked"], steps["began"] - steps["arrived"]
    timeline = np.maximum.accumulate(np.append(max(epoch.started, free), moments))
    idle_from, steps["began"], steps["done"] = timeline[:-1:2], timeline[1::2], timeline[2::2]
    steps["arrived"] = np.maximum(idle_from, steps["began"] - for_ranks)
    steps["asked"] = np.clip(steps["arrived"] - for_batch, idle_from, idle_from + pause)
    epoch.started, end = float(timeline[0]), float(timeline[-1])
    if epoch.ended is not None:
        epoch.ended = end = max(epoch.ended, end)
    # Batches were skipped in the pauses, and cost nothing while the device had work.
    epoch.skipped_wait_s = min(epoch.skipped_wait_s, float((steps["asked"] - idle_from).sum() + end - timeline[-1]))
    return end
