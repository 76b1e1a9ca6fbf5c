"""Finds the operators whose samples land on another line.

Python hands over the GIL only at calls and at the ends of loops. So the time of an operator that holds it, such as
`name in long_list`, is sampled at the next of those. Tracing the user's own frames through one batch shows where.
"""

import os
import sys
import time
from collections import defaultdict
from types import FrameType
from typing import Any

from loaderbench.profile.recorder import stacks
from loaderbench.profile.recorder.channel import Skid
from loaderbench.profile.recorder.stacks import Frame

_MOST_EVENTS = 20_000  # which take some 50 ms
_SLOW_S = 30e-6  # a shorter operator is lost in the cost of tracing
_MOST_IN_A_ROW = 500  # instructions of one frame. It is then in a loop, which is sampled well enough
# An assignment counts too, since it frees the old value.
_OPERATORS = ("BINARY", "INPLACE", "CONTAINS_OP", "COMPARE_OP", "STORE_", "LIST_EXTEND", "SET_UPDATE", "DICT_")
_INLINED = ("len", "isinstance", "type", "append")  # calls at which Python does not hand over the GIL
_Line = tuple[str, int]


class SkidTrace:
    def __init__(self) -> None:
        self._events, self._total_s, self._since = 0, 0.0, time.thread_time()
        self._in_a_row = 0
        self._operator: Frame | None = None  # that has been running since the last event
        self._pending: list[tuple[Frame, float]] = []  # slow ones since the last place at which a sample could land
        self._seconds: dict[tuple[_Line, str, _Line], float] = defaultdict(float)

    @classmethod
    def start(cls) -> "SkidTrace | None":
        """None under a debugger, or while coverage is measured."""
        if sys.gettrace() is not None:
            return None
        trace = cls()
        sys.settrace(trace._event)
        return trace

    def stop(self) -> list[Skid]:
        if getattr(sys.gettrace(), "__self__", None) is self:
            sys.settrace(None)
        self._land(None)
        return [
            Skid(*line, function, *landing, seconds / self._total_s)
            for (line, function, landing), seconds in self._seconds.items()
            if seconds > 0.02 * self._total_s and line != landing
        ]

    def _event(self, frame: FrameType, event: str, _: object) -> Any:
        spent_s, function = time.thread_time() - self._since, stacks.function_of(frame)
        self._events += 1
        if self._events > _MOST_EVENTS:
            sys.settrace(None)
            return None
        self._total_s += spent_s
        if self._operator and spent_s > _SLOW_S:
            self._pending.append((self._operator, spent_s))
        self._operator, self._in_a_row = None, self._in_a_row + 1 if event == "opcode" else 0
        if event == "call":
            frame.f_trace_opcodes, frame.f_trace_lines = function.is_users, not function.is_users
            if self._pending:
                self._land(_own_caller(frame))
        elif event == "return":  # which then frees the frame's objects
            self._operator = _direct_call(frame)
        elif event == "opcode":
            here = Frame(function, frame.f_lasti)
            if self._in_a_row > _MOST_IN_A_ROW:
                frame.f_trace_opcodes = False
            elif (opname := here.opname).startswith(_OPERATORS):
                self._operator = here
            elif self._pending and ("CALL" in opname or "BACKWARD" in opname) and here.callee not in _INLINED:
                self._land(here)
        self._since = time.thread_time()
        return self._event if function.is_users else None

    def _land(self, place: Frame | None) -> None:
        while self._pending:
            operator, seconds = self._pending.pop()
            self._seconds[_line(operator), operator.function.name, _line(place) if place else ("", 0)] += seconds


def _line(frame: Frame) -> _Line:
    return os.path.abspath(frame.function.file), frame.line  # noqa: PTH100


def _direct_call(frame: FrameType) -> Frame | None:
    """The user's call of this frame, unless C code stands between them: after that, Python hands over the GIL."""
    if not (frame.f_back and frame.f_back.f_trace_opcodes):
        return None
    call, name = Frame(stacks.function_of(frame.f_back), frame.f_back.f_lasti), frame.f_code.co_name
    is_direct = name.endswith("comp>") or call.callee.rpartition(".")[2] == name
    return call if is_direct and call.opname == "CALL" else None


def _own_caller(frame: FrameType) -> Frame | None:
    """The innermost of the user's frames between the recorder's wrapper and this one."""
    for caller in reversed(stacks.copy_stack(frame.f_back)):
        if caller.function.is_users or caller.function.is_ours:
            return caller if caller.function.is_users else None
    return None
