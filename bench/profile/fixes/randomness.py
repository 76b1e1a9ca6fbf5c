"""Whether a piece of a dataset's work may give something else in another epoch. In doubt, it may.

To run it twice would miss an augmentation that is rare. So its generators are watched, since even a rare one draws for
every sample, and its code is read for what did not run.
"""

import ast
import dis
import gc
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

from loaderbench.profile.fixes.snapshot import (
    GENERATORS,
    GLOBAL_GENERATORS,
    Snapshot,
    code_names,
    codes_in,
    generator_states,
    global_names,
    is_own_code,
    nested_datasets,
)

_ENTROPY_MODULES, _ENTROPY_CALLS = ("random", "secrets", "uuid"), ("urandom", "getrandom")
_SUSPECT = re.compile(
    r"(^|_)rand|^Rand|(^|_)rng|shuffle|^choice$|permutation|uniform|^normal_?$|bernoulli|multinomial|dropout"
    r"|secrets|uuid|epoch|^(time_ns|perf_counter|monotonic|now|getpid|get_worker_info|get_rank|environ|getenv)$"
)
_Call = tuple[CodeType, dict[str, Any], Any]  # a function's code and globals, and its `self`


class RandomnessProbe:
    """Watches the work of one dataset. It looks at every object in the process, so it is made in a fork."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        gc.unfreeze()
        found = [each for each in gc.get_objects() if issubclass(type(each), GENERATORS)]
        found += Snapshot(dataset).generators  # the collector does not know torch's
        self._own = [each for each in found if not any(each is known for known in GLOBAL_GENERATORS)]

    def doubt(self, work: Callable[[], object]) -> str | None:
        """Runs it. Returns why its result must not be kept, to follow "since", or None."""
        digest = Snapshot(self._dataset).digest
        shared, own = generator_states(GLOBAL_GENERATORS), generator_states(self._own)
        calls, has_entropy = _watch_calls(work)
        if generator_states(self._own) != own:
            return "it draws from a random generator of its own"
        if has_entropy or generator_states(GLOBAL_GENERATORS) != shared:
            return "it draws random numbers"
        if Snapshot(self._dataset).digest != digest:
            return "it changes as it is read"
        if any("epoch" in name for each in nested_datasets(self._dataset) for name in dir(each)):
            return "it is told the epoch, and so may change with it"
        for code in _reachable(calls):
            names = _usual_names(code)
            reads_clock = "time" in global_names(code) and "sleep" not in names
            if name := next(filter(_SUSPECT.search, names), "time" * reads_clock):
                return f"{code.co_name} uses `{name}`, and so may give something else in another epoch"
        return None

    def keeps_drawing(self, work: Callable[[], object]) -> bool:
        """Whether it draws other numbers when it is run again. One that seeds itself by the index does not."""
        states = []
        for _ in range(2):
            work()
            states.append(generator_states([*GLOBAL_GENERATORS, *self._own]))
        return states[0] != states[1]

    def own_draws(self, work: Callable[[], object]) -> list[Any]:
        """Runs it, and returns the new states of the dataset's own generators from which it drew."""
        before = generator_states(self._own)
        work()
        return [now for now, then in zip(generator_states(self._own), before, strict=True) if now != then]


def _watch_calls(work: Callable[[], object]) -> tuple[list[_Call], bool]:
    """The script's own functions that ran, and whether anything asked the system for randomness."""
    calls: dict[CodeType, _Call | None] = {}
    entropy = []

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and called.__name__ in _ENTROPY_CALLS:
            entropy.append(called)
        elif event == "call" and frame.f_code not in calls:
            code, space = frame.f_code, frame.f_globals
            calls[code] = (code, space, frame.f_locals.get("self")) if is_own_code(space) else None
            if space.get("__name__") in _ENTROPY_MODULES:
                entropy.append(code)

    sys.setprofile(watch)
    try:
        work()
    finally:
        sys.setprofile(None)
    return list(filter(None, calls.values())), bool(entropy)


def _usual_names(code: CodeType) -> list[str]:
    """Without those of `except` blocks, which often draw another sample. If one runs, the draw is seen in the job."""
    handled: set[int | None] = set()
    with suppress(OSError, SyntaxError, TypeError):
        lines, first = inspect.getsourcelines(code)
        for node in ast.walk(ast.parse(textwrap.dedent("".join(lines)))):
            if isinstance(node, ast.ExceptHandler):
                handled.update(range(first + node.lineno - 1, first + (node.end_lineno or 0)))
    names = list(code.co_freevars)
    for each in codes_in(code):
        lines_at = {offset: line for start, end, line in each.co_lines() for offset in range(start, end, 2)}
        steps = (step for step in dis.get_instructions(each) if lines_at.get(step.offset) not in handled)
        names += [step.argval for step in steps if step.opcode in dis.hasname]
    return sorted(names)


def _reachable(calls: list[_Call]) -> Iterator[CodeType]:
    """These functions, and the script's own that they name, whether or not those ran."""
    seen = set()
    while calls:
        code, space, owner = calls.pop(0)
        if code in seen:
            continue
        seen.add(code)
        yield code
        names = code_names(code)
        named = [space.get(name) for name in names]
        for holder in [owner, *named, *(inspect.getattr_static(owner, name, None) for name in names)]:
            methods = ("__call__", "forward") * (holder is not owner)
            members = [inspect.getattr_static(holder, name, None) for name in (*names, *methods)]
            for member in [holder, *members]:
                function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
                function = inspect.getattr_static(function, "__wrapped__", function)  # numba has a generator of its own
                for each in (member, function):
                    if type(each) is FunctionType and is_own_code(each.__globals__):
                        calls.append((each.__code__, each.__globals__, holder))
