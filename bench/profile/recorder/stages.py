"""How long a batch takes to make, and the stage that a sampled stack is in: a transform, collating, or the rest."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any

from loaderbench.profile.recorder import channel, inspection, stacks
from loaderbench.profile.recorder.channel import COLLATING, READING, LoadTimes, Role
from loaderbench.profile.recorder.meter import ThreadClocks
from loaderbench.profile.recorder.probe import BatchProbe
from loaderbench.profile.recorder.skid import SkidTrace
from loaderbench.profile.recorder.stacks import Stack

GOLDEN_RATIO = (5**0.5 - 1) / 2  # gives a low-discrepancy sequence, which cannot lock onto a period in the data
MOST_STAGES = 100
# The first 8 batches are all timed, and so are those of 20 ms or more. Of shorter ones, one in every 20 ms of loading.
_ALL_AT_FIRST, _TIMED_EVERY_S, _PUBLISHED_EVERY_S = 8, 0.02, 0.25
_PROBED, _TRACED = (2, 4, 8, 16), (3, 6)  # the numbers of batches


class BatchTimer:
    """Times a sample of one loader's batches in one worker, or in the script's own process if it has no workers."""

    def __init__(self, path: Path) -> None:
        self._path, self._untimed, self._due = path, 0, 0.0
        self.times = replace(channel.get_in_place(path, LoadTimes) or LoadTimes(0), pid=os.getpid())
        self.sample_cpu_s = math.inf  # in the latest timed batch
        self._began: ThreadClocks | None = None
        self._probe: BatchProbe | None = None
        self._trace: SkidTrace | None = None

    def begin(self, fetcher: Any) -> Role | None:
        """Returns the role of the stacks that are sampled in this batch: none if it is traced, which distorts it."""
        times, self._untimed = self.times, self._untimed + 1
        number = times.batches + self._untimed
        mean_s = times.wall_s / (times.batches or 1)
        if number in _TRACED and times.cpu_s > max(0.1 * (times.wall_s - times.queued_s), 0.001 * times.batches):
            self._trace = SkidTrace.start()
        if number == 1:
            values = [
                *(value for _, value in inspection.attributes(fetcher.dataset)),
                *vars(type(fetcher.dataset)).values(),
            ]
            names = (_name(each) for value in values for each in _members(value))
            times.transforms = list(dict.fromkeys(names))[:MOST_STAGES]
        if number in _PROBED:
            self._probe = BatchProbe.start(fetcher)
        is_timed = number <= _ALL_AT_FIRST or number * GOLDEN_RATIO % 1 < max(mean_s / _TIMED_EVERY_S, 1 / 256)
        self._began = ThreadClocks.now() if is_timed and not self._trace else None
        return None if self._trace else Role.FETCH if number > 1 else Role.FIRST_FETCH

    def end(self, fetcher: Any, indices: Any, batch: Any) -> None:
        """`batch` is None if the fetch has raised, as it does at the end of an iterable dataset."""
        began, probe, trace, times = self._began, self._probe, self._trace, self.times
        self._probe = self._trace = None
        if not (began or probe or trace):
            self._untimed -= batch is None
            return
        now = began and ThreadClocks.now()
        if trace:
            times.skids.append(trace.stop())
        samples = (inspection.length(indices) or 0) if fetcher.auto_collation else 0
        if probe and (facts := probe.stop(samples, batch)):
            times.probes.append(vars(facts))
        if batch is None:
            self._untimed -= 1
        elif began and now:  # it stands for all batches since the last timed one
            weight, self._untimed, wall_s = self._untimed, 0, now.wall_s - began.wall_s
            self.sample_cpu_s = (now.thread_s - began.thread_s) / (samples or 1)
            times.batches += weight
            times.wall_s += weight * wall_s
            times.squares += weight * wall_s**2
            times.cpu_s += weight * (now.thread_s - began.thread_s)
            times.queued_s += weight * (now.queued_s - began.queued_s)
            if times.batches <= _ALL_AT_FIRST or time.monotonic() >= self._due:
                self.publish()

    def publish(self) -> None:
        self._due = time.monotonic() + _PUBLISHED_EVERY_S
        channel.put_in_place(self._path, self.times)


def stage_of(stack: Stack) -> str:
    """Of a stack that is in no Compose."""
    for frame in stack:
        if frame.function.module == "torch.utils.data._utils.fetch" and frame.callee == "collate_fn":
            return COLLATING
    return READING


def transforms_in(frame: FrameType | None) -> list[str]:
    """The names in the innermost Compose that this stack is running, the running transform's first.

    A Compose is any class of that name that loops over its `transforms`: many projects and libraries have their own.
    """
    while frame is not None:
        function = stacks.function_of(frame)
        if function.code.co_name in ("__call__", "forward") and "transforms" in function.code.co_names:
            variables = frame.f_locals  # of no other frame, since this copy keeps the values alive until it returns
            others = _members(variables.get("self"))
            for name in _loop_variables(function) if _is_compose(variables.get("self")) else ():
                if callable(running := variables.get(name)):
                    return [_name(each) for each in (running, *others)]
        frame = frame.f_back
    return []


def _is_compose(value: Any) -> bool:
    return any(cls.__name__ == "Compose" for cls in type(value).__mro__)


def _members(compose: Any) -> list[Any]:
    members = getattr(compose, "__dict__", {}).get("transforms") if _is_compose(compose) else None
    return list(members[:MOST_STAGES]) if isinstance(members, list | tuple) else []


def _loop_variables(function: stacks.Function) -> list[str]:
    names, is_target = [], False
    for before, each in pairwise(function.instructions):
        is_target = each.opname.startswith(("STORE_", "UNPACK_")) and (is_target or before.opname == "FOR_ITER")
        if is_target:
            names.append(each.argval[0] if isinstance(each.argval, tuple) else each.argval)
    return names


def _name(transform: Callable[..., Any]) -> str:
    """A `Lambda` or a partial is named after its function, and a lambda after its line."""
    function = transform.func if isinstance(transform, partial) else transform
    function = getattr(function, "__dict__", {}).get("lambd", function)
    if not isinstance(function, FunctionType | MethodType | BuiltinFunctionType | type):
        return type(function).__name__
    if isinstance(function, FunctionType) and function.__name__ == "<lambda>":
        return f"lambda at {Path(function.__code__.co_filename).name}:{function.__code__.co_firstlineno}"
    return getattr(function, "__name__", "method")
