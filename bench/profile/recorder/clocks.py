"""Whose time counts: the host's, or that of a GPU, which does a step after the host has moved on."""

import os
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from loaderbench.profile.recorder.channel import HostStep


class Clock(Protocol):
    def mark(self) -> Any: ...

    def has_passed(self, mark: Any) -> bool: ...

    def between(self, earlier: Any, later: Any) -> float: ...


class HostClock:
    def mark(self) -> float:
        return time.monotonic()

    def has_passed(self, mark: float) -> bool:
        return True

    def between(self, earlier: float, later: float) -> float:
        return later - earlier


class DeviceClock:
    """Events in the step's stream, which are read only once the device has passed them.

    Nothing is queued between the two marks of a wait, so a device that still has work passes both at once. The time
    between them is therefore its idle time, and not the host's wait.
    """

    def __init__(self, stream: Any) -> None:
        self._cuda, self.stream = sys.modules["torch"].cuda, stream

    def mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(self.stream)
        return event

    def has_passed(self, mark: Any) -> bool:
        return bool(mark.query())

    def between(self, earlier: Any, later: Any) -> float:
        return max(0.0, float(earlier.elapsed_time(later)) / 1000)


class Training:
    """The backward passes and replays of CUDA graphs in this process: how many there were, and where they ran."""

    def __init__(self) -> None:
        self.passes = 0
        self.untimed_device: str | None = None
        self._stream: Any = None

    def add(self, device: Any) -> None:
        """`device` is the loss's, or None for a CUDA graph, which runs on the current one."""
        self.passes += 1
        if self.passes > 8 and self.passes.bit_count() > 1:  # asking for the stream is slow, and it seldom changes
            return
        if device is None or device.type == "cuda":
            self._stream = sys.modules["torch"].cuda.current_stream(device)
        elif device.type not in ("cpu", "meta"):
            self.untimed_device = device.type

    def stream(self) -> Any:
        """The step's. Without a backward pass on a GPU, the current one of the GPU that holds most tensors.

        An event on any other GPU would take memory there for a context.
        """
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if self._stream is not None or not (cuda and cuda.is_initialized()):
            return self._stream
        held = [cuda.memory_allocated(device) for device in range(cuda.device_count())]
        return cuda.current_stream(held.index(max(held))) if any(held) else None


class Usage(NamedTuple):
    """This thread's clocks on the host."""

    wall_s: float
    thread_s: float
    queued_s: float  # it was ready to run, and waited for a core
    process_s: float

    @classmethod
    def now(cls) -> "Usage":
        queued_s = 0.0
        with suppress(OSError):  # not Linux
            descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)  # far quicker than a file object
            text = os.read(descriptor, 128)
            os.close(descriptor)
            queued_s = int(text.split()[1]) / 1e9
        return cls(time.monotonic(), time.thread_time(), queued_s, time.process_time())

    def since(self, earlier: "Usage") -> HostStep:
        wall, thread, queued, process = (now - then for now, then in zip(self, earlier, strict=True))
        return HostStep(wall, min(wall, thread + queued), max(0.0, process - thread))
