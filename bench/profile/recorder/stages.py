"""Where a batch's time goes while it is made: in each transform of a `Compose`, in collating, or in the rest."""

import dis
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.channel import COLLATING, READING, StageTimes
from loaderbench.profile.recorder.meter import ThreadClocks
from loaderbench.profile.recorder.patching import Patches

# The first 8 batches are all timed, and then one in 8, but no more than 2 a second.
_ALL_AT_FIRST, _THEN_SHARE, _MOST_A_SECOND = 8, 1 / 8, 2
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # gives a low-discrepancy sequence, which cannot lock onto a period in the data
_MOST_STAGES = 100


class StageSampler:
    """Times a sample of one loader's batches in one worker, or in the script's own process if it has no workers."""

    def __init__(self, path: Path) -> None:
        self._path, self._composes = path, _compose_classes()
        self._stages = replace(channel.get_stages(path) or StageTimes(0), pid=os.getpid())
        self._fetched = self._sampled = 0
        self._began, self._share = time.monotonic(), 1.0

    def begin(self, fetcher: Any) -> "Stopwatch | None":
        """A running stopwatch if this batch is to be timed."""
        self._fetched += 1
        if self._fetched * _GOLDEN_RATIO % 1 >= self._share:
            return None
        # A stopwatch patches classes for all threads, so only one thread may use them.
        is_main = threading.current_thread() is threading.main_thread()
        return Stopwatch(fetcher, self._composes) if is_main else None

    def add(self, stopwatch: "Stopwatch") -> None:
        """Publishes a timed batch, weighted to stand for all batches since the last timed one."""
        weight, self._sampled, stages = self._fetched - self._sampled, self._fetched, self._stages
        stages.batches += weight
        stages.cpu_s += weight * stopwatch.cpu_s
        stages.queued_s += weight * stopwatch.queued_s
        for name, spent in stopwatch.seconds.items():
            name = name if name in stages.seconds or len(stages.seconds) < _MOST_STAGES else "other transforms"
            stages.seconds[name] = stages.seconds.get(name, 0.0) + weight * spent
        channel.put_stages(self._path, stages)
        if self._fetched >= _ALL_AT_FIRST:
            batch_s = (time.monotonic() - self._began) / self._fetched
            self._share = min(_THEN_SHARE, _MOST_A_SECOND * batch_s)


class Stopwatch:
    """Charges each moment of one batch to a stage. No transform is wrapped: a Compose's loop over them is timed."""

    is_running = False  # stopwatches must not nest, as they would if a dataset reads from a loader of its own

    def __init__(self, fetcher: Any, composes: list[type]) -> None:
        self._fetcher, self._collate, self._patches = fetcher, fetcher.collate_fn, Patches()
        self.seconds: dict[str, float] = defaultdict(float)
        self._thread = threading.get_ident()
        fetcher.collate_fn = self._timed_collate
        for cls in composes:
            with suppress(TypeError):  # a compiled class
                self._patches.set(cls, "transforms", self._timed_attribute(cls))
        self._began, self.cpu_s, self.queued_s = ThreadClocks.now(), 0.0, 0.0
        self._stage, self._since, Stopwatch.is_running = READING, time.monotonic(), True

    def stop(self) -> None:
        self.switch(READING)
        now = ThreadClocks.now()
        self.cpu_s, self.queued_s = now.thread_s - self._began.thread_s, now.queued_s - self._began.queued_s
        self._fetcher.collate_fn = self._collate
        self._patches.undo()
        Stopwatch.is_running = False

    def switch(self, stage: str) -> str:
        """Returns the stage that has ended."""
        now, ended = time.monotonic(), self._stage
        self.seconds[ended] += now - self._since
        self._stage, self._since = stage, now
        return ended

    def _timed_collate(self, samples: Any) -> Any:
        self.switch(COLLATING)
        return self._collate(samples)

    def _timed_attribute(self, cls: type) -> property:
        calls = [getattr(getattr(cls, name, None), "__code__", None) for name in ("__call__", "forward")]

        def get(compose: Any) -> Any:
            if "transforms" not in vars(compose):
                raise AttributeError("transforms")  # an nn.Module then looks among its children
            transforms = vars(compose)["transforms"]
            # Only a bare `for … in self.transforms` is timed. Any other use gets the real list, which it may change.
            caller = sys._getframe(1)
            is_loop = caller.f_code in calls and caller.f_lasti in _loop_offsets(caller.f_code)
            return self._timed(transforms) if is_loop and threading.get_ident() == self._thread else transforms

        return property(get, lambda compose, transforms: vars(compose).update(transforms=transforms))

    def _timed(self, transforms: Any) -> Iterator[Any]:
        for transform in transforms:
            outer = self.switch(_name(transform))
            try:
                yield transform
            finally:
                self.switch(outer)


@cache
def _loop_offsets(code: CodeType) -> frozenset[int]:
    """The bytecode offsets at which this code loads `transforms` only to iterate over it."""
    loops = [
        range(load.offset, following.offset)
        for load, following in pairwise(dis.get_instructions(code))
        if (load.opname, load.argval, following.opname) == ("LOAD_ATTR", "transforms", "GET_ITER")
    ]
    return frozenset().union(*loops)


def _name(transform: Any) -> str:
    """A `Lambda` or a partial is named after its function, and a lambda after its line."""
    function = transform.func if isinstance(transform, partial) else transform
    function = getattr(function, "__dict__", {}).get("lambd", function)
    if not isinstance(function, FunctionType | MethodType | BuiltinFunctionType | type):
        return type(function).__name__
    if isinstance(function, FunctionType) and function.__name__ == "<lambda>":
        return f"lambda at {Path(function.__code__.co_filename).name}:{function.__code__.co_firstlineno}"
    return getattr(function, "__name__", "method")


def _compose_classes() -> list[type]:
    """Every class named Compose: torchvision has two, and many projects and libraries have their own."""
    # `object.__getattribute__` does not trigger the import of a lazy module.
    spaces = (object.__getattribute__(each, "__dict__") for each in list(sys.modules.values()) if _is_module(each))
    return list(dict.fromkeys(space["Compose"] for space in spaces if _is_plain(space.get("Compose"))))


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _is_plain(cls: Any) -> bool:
    """Whether this is a class whose instances keep `transforms` in their `__dict__`."""
    return issubclass(type(cls), type) and cls.__dictoffset__ != 0 and not hasattr(cls, "transforms")
