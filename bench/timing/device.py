"""Timing steps that a GPU runs after the host has moved on."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loaderbench.timing.epoch import STEP, Epoch
from loaderbench.timing.loop import Step


class DeviceTimer:
    """Brackets each step with two events, which cost the host no wait, and reads them when the run is over."""

    def __init__(self, step: Step, cuda: Any, clock: Callable[[], float] = time.monotonic) -> None:
        """`cuda` is `torch.cuda`, set to the device."""
        self._step, self._cuda = step, cuda
        self._events: list[Any] = []
        cuda.synchronize()
        self._origin = self._mark()
        cuda.synchronize()
        self._origin_time = clock()

    def __call__(self, batch: Any) -> None:
        self._events.append(self._mark())
        self._step(batch)
        self._events.append(self._mark())

    def wait(self) -> None:
        self._cuda.synchronize()

    def correct(self, epochs: Sequence[Epoch]) -> None:
        """Replace the times at which the host queued each step by those at which the device ran it."""
        self.wait()
        times = np.array([self._origin_time + self._origin.elapsed_time(event) / 1000 for event in self._events])
        for epoch in epochs:
            own, times = np.split(times, [2 * len(epoch)])
            steps = np.frombuffer(epoch.steps, STEP)
            steps["began"], steps["done"] = own[0::2], own[1::2]

    def _mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event
