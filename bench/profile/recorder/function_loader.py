"""`--loader FILE:FUNCTION`: times the calls of one of the script's functions, as if each fetched a loader's batch.

The function's code is replaced by a stub that passes each call through a `watch`. The function object stays the same,
so decorators, imports of its name, pickles and special methods need no care. A nested function gets the stub through
the constants of the function around it. The file is traced only until the definition has run.
"""

import gc
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

from loaderbench.errors import UsageError, unknown
from loaderbench.profile.recorder import channel, inspection
from loaderbench.profile.recorder.inspection import CallSite
from loaderbench.profile.recorder.watched import WatchedIterator

# A call with one of these arguments, such as get_batch("val"), fetches no training batch.
_EVALUATION = frozenset(("val", "valid", "validation", "dev", "test", "eval"))
_MOST_PASSES = 32  # that are kept open, since a script may make a new object for each call of its method
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def is_function_name(loader: str | None) -> bool:
    """Whether the value of `--loader` is FILE:FUNCTION, and not FILE:LINE."""
    return bool(loader and not loader.rpartition(":")[2].isdecimal())


def functions_in(code: CodeType, prefix: str = "") -> Iterator[tuple[str, CodeType]]:
    """The functions that a file's code defines, by names such as `Batches.next` and `main.get_batch`."""
    for inner in _nested(code):
        if inner.co_name.isidentifier():
            if inner.co_flags & inspect.CO_NEWLOCALS and not inner.co_flags & _ASYNC:
                yield prefix + inner.co_name, inner
            yield from functions_in(inner, f"{prefix}{inner.co_name}.")


def functions_named(code: CodeType, name: str) -> list[CodeType]:
    """Those of exactly this name, or else those in any class or function: `next` also finds `Batches.next`."""
    name, functions = name.replace("<locals>.", ""), list(functions_in(code))
    exact = [function for its, function in functions if its == name]
    return exact or [function for its, function in functions if its.endswith(f".{name}")]


def check_name(loader: str | None, command: Sequence[str]) -> None:
    """Refuses a function that its file does not define, if that file is in this folder or beside the script."""
    if not (loader and is_function_name(loader)):
        return
    file, _, name = loader.rpartition(":")
    modules = []
    for folder in (Path(), *(Path(word).parent for word in command if word.endswith(".py"))):
        # The file may be elsewhere, or be written for another version of Python.
        with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            modules.append(compile((folder / file).read_bytes(), file, "exec"))
    if modules and not any(functions_named(module, name) for module in modules):
        if not (names := dict.fromkeys(each for module in modules for each, _ in functions_in(module))):
            raise UsageError(f"{file} defines no function: name the file in which {name} is defined.")
        raise unknown("function", name, names)


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def install(loader: str | None, on_defined: Callable[[str], object]) -> None:
    """Waits for the function that `--loader` names, if it names one.

    Args:
        loader: The option's value.
        on_defined: Is called with that value once the function exists.
    """
    if not (loader and is_function_name(loader)):
        return
    file, _, name = loader.rpartition(":")

    named = Path(file)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and isinstance(code := arguments[0], CodeType) and code.co_filename.endswith(named.name):
            with suppress(Exception):  # it would reach the script. The answer says that no batch came
                path = Path(code.co_filename).absolute()
                is_file = channel.is_at(str(path), str(named)) or path.resolve() == named.resolve()
                if is_file and (functions := functions_named(code, name)):
                    _Definitions(code, functions, loader, on_defined).trace()

    sys.addaudithook(audit)


# Putting the stub in place


class _Definitions:
    """Traces a module's own frame, and puts the stubs into its functions as their statements are passed."""

    def __init__(self, module: CodeType, named: list[CodeType], loader: str, on_defined: Callable[[str], object]):
        self._module, self._named, self._loader, self._on_defined = module, named, loader, on_defined
        self._waiting = [each for each in _nested(module) if self._with_stubs(each) is not each]
        self._running: CodeType | None = None  # the function or class whose statement is being run
        self._earlier = sys.gettrace()  # a debugger's, or coverage's

    def trace(self) -> None:
        sys.settrace(lambda frame, *_: self._line if frame.f_code is self._module else None)

    def _line(self, frame: FrameType, event: str, _: object) -> Any:
        if self._running and (event == "return" or frame.f_lineno not in _lines(self._running)):
            self._replace(self._running)
            self._waiting.remove(self._running)
            self._on_defined(self._loader)
        # The rest of the module is usually the training itself, which tracing would slow down.
        self._waiting = [each for each in self._waiting if frame.f_lineno < _lines(each).stop]
        self._running = next((each for each in self._waiting if frame.f_lineno in _lines(each)), None)
        if self._waiting and event != "return":
            return self._line
        sys.settrace(self._earlier)
        frame.f_trace = None
        return None

    def _replace(self, code: CodeType) -> None:
        if (new := self._with_stubs(code)) is code:
            return
        if not code.co_flags & inspect.CO_NEWLOCALS:  # a class, whose body has run and made its methods
            for method in _nested(code):
                self._replace(method)
        for function in gc.get_referrers(code):  # a decorator may have hidden it anywhere
            if type(function) is FunctionType and function.__code__ is code:
                function.__code__ = new

    def _with_stubs(self, code: CodeType) -> CodeType:
        """The code itself if it holds no named function."""
        if any(code is each for each in self._named):
            return _stub(code, self._loader)
        constants = tuple(self._with_stubs(each) if isinstance(each, CodeType) else each for each in code.co_consts)
        is_same = all(new is old for new, old in zip(constants, code.co_consts, strict=True))
        return code if is_same else code.replace(co_consts=constants)


def _lines(code: CodeType) -> range:
    """Those of a definition, from its first decorator on."""
    own = (line or 0 for *_, line in code.co_lines())
    return range(code.co_firstlineno, 1 + max(*own, *(_lines(each)[-1] for each in _nested(code)), code.co_firstlineno))


def _stub(code: CodeType, loader: str) -> CodeType:
    """Code with the same parameters and free variables, which hands them and the original code to `_call`."""
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    more = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    more_keywords = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = [*positional, *(more or ["*"] * bool(keywords)), *keywords, *more_keywords]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    arguments = ", ".join([*positional, *more, *(f"{name}={name}" for name in keywords), *more_keywords])
    free = ", ".join(code.co_freevars)
    call = f"'call'.__call__('loader', 'code', lambda: [{free}], {arguments})"
    body = f"return (yield from {call})" if code.co_flags & inspect.CO_GENERATOR else f"return {call}"
    outer = compile(f"def outer({free}):\n def stub({', '.join(parameters)}): {body}", __file__, "exec")
    stub = _nested(_nested(outer)[0])[0]
    values = {"call": _call, "loader": loader, "code": code}
    constants = tuple(values.get(each, each) if isinstance(each, str) else each for each in stub.co_consts)
    return stub.replace(co_name=code.co_name, co_consts=constants)


# Timing the calls


class _IsLoaderError(Exception):
    """The function returned a generator of batches instead of a batch. Raising keeps it from being counted as one."""


class _Calls:
    """An iterator whose next batch is the result of the call that has been handed to it."""

    pending: Callable[[], Any] | None = None

    def __iter__(self) -> "_Calls":
        return self

    def __next__(self) -> Any:
        call, self.pending = self.pending, None
        assert call
        if type(batch := call()) is GeneratorType:
            raise _IsLoaderError(batch)
        return batch


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.passes: dict[tuple[object, ...], WatchedIterator[Any]] = {}  # by function, object and use
        self.evaluation: tuple[object, ...] | None = None  # the key of the latest call, if that was not for training
        self.is_inside = False


_state = _ThreadState()


def _call(loader: str, code: CodeType, scope: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the original code. `scope` is a function with its globals and its closure."""
    call = partial(FunctionType(code, scope.__globals__, closure=scope.__closure__), *args, **kwargs)
    if _state.is_inside:  # it calls itself
        return call()
    # One function often serves training and validation, and one method the objects of both. Each use is a loader.
    split = next((each for each in (*args, *kwargs.values()) if type(each) is str and each in _EVALUATION), None)
    caller = None if inspection.is_grad_enabled() else inspection.calling_line()
    use = id(args[0]) if code.co_argcount and code.co_varnames[0] == "self" else None, split, caller

    def watched(batches: Iterator[Any]) -> WatchedIterator[Any]:
        created_at = inspection.place(code.co_filename, code.co_firstlineno)
        site = CallSite(created_at, None, (repr(use[1:]),), function=code.co_name, named_as=None if split else loader)
        return WatchedIterator(batches, None, site)

    if code.co_flags & inspect.CO_GENERATOR:
        return watched(call())
    key, passes = (id(code), *use), _state.passes
    if _state.evaluation not in (None, key):  # or its last step would last until the next validation
        passes.pop(_state.evaluation or (), None)
    _state.evaluation = key if split or caller else None
    calls = passes[key] = passes.pop(key) if key in passes else watched(_Calls())
    if len(passes) > _MOST_PASSES:
        del passes[next(iter(passes))]
    calls.pending, _state.is_inside = call, True
    try:
        return next(calls)
    except StopIteration:  # as from a `__next__`, so the epoch is over
        del passes[key]
        raise
    except _IsLoaderError as error:
        del passes[key], calls
        return (batch for batch in watched(error.args[0]))
    finally:
        _state.is_inside = False
