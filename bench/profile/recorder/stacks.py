"""Copies of Python stacks that hold no frame alive, and what the bytecode tells of each position in them."""

import builtins
import dis
import os
import sys
from bisect import bisect_right
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from loaderbench.profile.recorder import inspection

_OURS = str(Path(__file__).parents[2]) + os.sep
_MOST_FUNCTIONS = 20_000  # in the cache, since a script may compile new code for ever
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS = (*_ATTRIBUTES, *_GLOBALS, "LOAD_FAST", "LOAD_DEREF")
_INFLATERS = ("zipfile", "gzip")  # they call zlib through an attribute, which the bytecode does not name
# A thread whose innermost frame is in one of these packages is waiting for another thread or process.
HANDOVER_PACKAGES = ("threading", "queue", "selectors", "multiprocessing", "concurrent")
_HANDOVER_CALLS = ("get", "put", "acquire", "wait", "result", "join")


class Function:
    """One code object. Its bytecode is read only when it is needed, since that takes up to milliseconds."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.code, self._globals, self.file = code, namespace, code.co_filename
        self.name: str = getattr(code, "co_qualname", code.co_name).replace("<locals>.", "")
        self.module = str(namespace.get("__name__"))
        self.package = self.module.partition(".")[0]
        self.is_ours = self.file.startswith(_OURS)
        is_generated = self.file.startswith("<") and self.module != "__main__"
        self.is_users = inspection.is_user_code(self.file) and not (self.is_ours or is_generated)
        self.samples = 0  # in which it was the innermost
        self._instructions: list[dis.Instruction] = []
        self._lines: dict[int, int] = {}
        self._callees: dict[int, str] = {}

    @property
    def instructions(self) -> list[dis.Instruction]:
        self._instructions = self._instructions or list(dis.get_instructions(self.code))
        return self._instructions

    @property
    def full_name(self) -> str:
        """Such as pandas.DataFrame.take. The standard library's modules are top-level, so theirs are exact."""
        return f"{self.package}.{self.name}"

    def index(self, offset: int) -> int:
        """Of the instruction at this offset, which may point into its inline cache."""
        return max(0, bisect_right(self.instructions, offset, key=lambda each: each.offset) - 1)

    def line(self, offset: int) -> int:
        if offset not in self._lines:
            lines = (line for start, _, line in self.code.co_lines() if start <= offset and line)
            self._lines[offset] = [self.code.co_firstlineno, *lines][-1]
        return self._lines[offset]

    def callee(self, offset: int) -> str:
        """What is being called there: `time.sleep`, or only `decode` for a local's method. Empty if it is no call."""
        if offset not in self._callees:
            self._callees[offset] = self._resolved(self._called_names(self.index(offset)))
        return self._callees[offset]

    def _called_names(self, index: int) -> list[str]:
        """The dotted name before the brackets. Its first part is empty unless that is a global."""
        call, names = self.instructions[index], list[str]()
        if "CALL" not in call.opname:
            return names
        for each in reversed(self.instructions[:index]):
            if names or (each.opname.startswith(_LOADS) and _begins_with(call, each)):
                if each.opname not in _ATTRIBUTES:
                    return [each.argval, *names] if each.opname in _GLOBALS else ["", *(names or [str(each.argval)])]
                names.insert(0, each.argval)
        return names

    def _resolved(self, names: list[str]) -> str:
        if not names:
            return ""
        first, last = self._globals.get(names[0], vars(builtins).get(names[0])), names[-1]
        if issubclass(type(first), ModuleType):
            return ".".join([object.__getattribute__(first, "__dict__").get("__name__", names[0]), *names[1:]])
        if last == "decompress" and self.package in _INFLATERS:
            return "zlib.decompress"
        names_its_module = type(first) in (BuiltinFunctionType, type) or "cython" in type(first).__name__
        owner = first if names_its_module else type(first)
        package = str(owner.__module__).partition(".")[0].lstrip("_")
        return last if package in ("builtins", "io", "None", self.package.lstrip("_")) else f"{package}.{last}"


def _begins_with(call: Any, load: Any) -> bool:
    if sys.version_info < (3, 11):  # noqa: UP036 (3.10 has no columns, so the nearest name has to do)
        return load.opname in ("LOAD_METHOD", "LOAD_GLOBAL")
    return bool(call.positions[::2] == load.positions[::2])  # the first line and column


class Frame(NamedTuple):
    function: Function
    offset: int

    @property
    def line(self) -> int:
        return self.function.line(self.offset)

    @property
    def callee(self) -> str:
        return self.function.callee(self.offset)

    @property
    def opname(self) -> str:
        return self.function.instructions[self.function.index(self.offset)].opname


Stack = list[Frame]  # the outermost first
_functions: dict[int, Function] = {}  # by the code's id, since hashing a code object is slow


def function_of(frame: FrameType) -> Function:
    code = frame.f_code
    if (function := _functions.get(key := id(code))) is None:
        if len(_functions) >= _MOST_FUNCTIONS:
            _functions.clear()
        function = _functions[key] = Function(code, frame.f_globals)
    return function


def copy_stack(frame: FrameType | None) -> Stack:
    """Up to the start of its thread or process: a forked worker's stack goes on into its parent's frames."""
    stack = []
    while frame is not None:
        function = function_of(frame)
        if function.package in HANDOVER_PACKAGES and function.code.co_name in ("_bootstrap", "_bootstrap_inner"):
            break
        stack.append(Frame(function, frame.f_lasti))
        frame = frame.f_back
    return stack[::-1]


def without_ours(stack: Stack) -> Stack:
    return [frame for frame in stack if not frame.function.is_ours]


def innermost_own(stack: Stack) -> int | None:
    """The index of the innermost frame that runs the user's own code."""
    return next((index for index in reversed(range(len(stack))) if stack[index].function.is_users), None)


def without_entered(stack: Stack) -> Stack:
    """Python hands over the GIL as it enters a function, so the time before such a sample was the caller's."""
    return stack[:-1] if stack[1:] and stack[-1].function.is_users and stack[-1].opname == "RESUME" else stack


def is_importing(stack: Stack) -> bool:
    return any(frame.function.file.startswith("<frozen importlib") for frame in stack)


def is_handover(frame: Frame, is_running: bool) -> bool:
    """Whether this innermost frame passes work to another thread or process, or waits for one."""
    if frame.function.package in HANDOVER_PACKAGES:
        return True
    return not is_running and frame.callee.rpartition(".")[2] in _HANDOVER_CALLS
