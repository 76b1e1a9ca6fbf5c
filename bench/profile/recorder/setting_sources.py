"""Which command-line option, or which library's argument, feeds each setting of a DataLoader that is being made.

The setting's expression is followed backwards through the source of the running frames: into assignments, and from a
parameter up to the caller. Equal values alone prove nothing, since 0 is everybody's default. Whatever cannot be
followed for certain gets no source. Only names leave this module: an option's value may be a secret.
"""

import ast
import functools
import inspect
import itertools
import linecache
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from loaderbench.profile.recorder.patching import AnyCallable, process_config

if TYPE_CHECKING:
    from argparse import ArgumentParser

_UNKNOWN = object()
_OPTIONS = "loaderbench options"  # a key of multiprocessing's configuration, which spawned ranks inherit
_DATA_LOADER_POSITIONS = {"num_workers": 5, "pin_memory": 7}
# In place of an argument's expression: it comes through the function's own **kwargs, or in a way that is not followed.
_OWN_KWARGS, _UNCLEAR = ast.Name("**"), ast.Name("?")
_Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef


class SettingSource(NamedTuple):
    """Where the user changes one setting."""

    name: str | None  # an option such as --workers, or a library's argument. None if the library offers no way
    short: str | None = None  # the option's other name, such as -j
    flag: bool | None = None  # the value that the option stands for, if it takes none
    opposite: str | None = None  # the option for the other value, such as --no-pin
    owner: str | None = None  # what takes the argument, such as TrainingArguments
    place: str | None = None  # or FILE:LINE of the call that takes it. An option has neither


def _option(names: Sequence[str], flag: bool | None, opposites: Sequence[str] = ()) -> SettingSource:
    long = next((name for name in names if name.startswith("--")), names[0])
    short = next((name for name in names if len(name) == 2 and name != long), None)
    return SettingSource(long, short, flag, next(iter(opposites), None))


def note_options(parse: AnyCallable, parser: "ArgumentParser", /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `parse_known_args`, and remembers the options that gave whole numbers and truth values."""
    result = parse(parser, *args, **kwargs)
    with suppress(Exception):  # an unusual parser only means that its options are not named
        if _is_command_line(args[0] if args else kwargs.get("args")):
            _remember(parser, result[0])
    return result


def _remember(parser: "ArgumentParser", namespace: object) -> None:
    import multiprocessing  # late, since few of a job's processes parse options

    known = vars(multiprocessing.current_process())["_config"].setdefault(_OPTIONS, {})
    holders = [type(namespace), *getattr(parser, "dataclass_types", ())]  # Transformers' parser fills dataclasses
    for action in reversed(parser._actions):
        value, names = vars(namespace).get(action.dest), action.option_strings
        if not names or action.type is bool or not (value is None or type(value) in (int, bool)):
            continue
        if isinstance(action, sys.modules["argparse"].BooleanOptionalAction):
            source = _option(names, True, [name for name in names if name.startswith("--no-")])
        elif action.nargs == 0 and type(action.const) is bool:
            others = (each for each in parser._actions if each.dest == action.dest and each.const is (not action.const))
            source = _option(names, action.const, [name for each in others for name in each.option_strings])
        elif action.nargs in (None, "?"):
            source = _option(names, None)
        else:
            continue
        known |= {(holder.__name__, action.dest): (value, tuple(source)) for holder in holders}


def _is_command_line(given: Sequence[str] | None) -> bool:
    """Whether a parser was given the command line or a part of it, and not a list of the script's own."""
    if given is None or not isinstance(given, list | tuple):
        return given is None
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(each for each in frames if not re.match("argparse|loaderbench", each.f_globals.get("__name__", "")))
    call = None if given else _running_call(caller)
    words = [*call.args, *(each.value for each in call.keywords)] if call else []
    return all(word in sys.argv for word in given) and not any(isinstance(each, ast.List | ast.Tuple) for each in words)


class Caller(NamedTuple):
    frame: FrameType
    place: str | None  # FILE:LINE, if it is the user's own code

    @property
    def package(self) -> str:
        return str(self.frame.f_globals.get("__name__")).partition(".")[0]


def sources_of(settings: dict[str, Any], callers: Sequence[Caller]) -> dict[str, SettingSource]:
    """The sources that are known for certain.

    Args:
        settings: The DataLoader's, with their values.
        callers: The running frames, from the one that calls `DataLoader(…)` outwards.
    """
    stack = _Stack(callers)
    found = {name: stack.source(name, value) for name, value in settings.items()}
    return {name: source for name, source in found.items() if source}


class _Stack:
    """Follows one value backwards. `depth` is always an index of `callers`."""

    def __init__(self, callers: Sequence[Caller]) -> None:
        self._callers, self._value = callers, _UNKNOWN
        self._locals: dict[int, dict[str, Any]] = {}
        self._followed: set[ast.AST] = set()

    def source(self, setting: str, value: Any) -> SettingSource | None:
        self._value, self._followed = value, set()
        maker = next(each for each in self._callers if each.place or each.frame.f_code.co_name != "wrapper")
        if maker.package == "transformers" and not maker.place:
            return self._framework_argument(f"dataloader_{setting}", "TrainingArguments")
        if maker.package == "ultralytics" and not maker.place:
            return self._of_ultralytics(setting)
        return self._argument(0, setting, _DATA_LOADER_POSITIONS.get(setting))

    def _of_ultralytics(self, setting: str) -> SettingSource | None:
        if setting != "num_workers":
            return SettingSource(None, owner="Ultralytics")
        calls = (self._variables(depth) for depth, each in enumerate(self._callers) if not each.place)
        trainer = next((each["self"] for each in calls if each.get("mode") == "train" and "self" in each), None)
        if (device := getattr(trainer, "__dict__", {}).get("device")) is None:  # validation's workers are derived
            return SettingSource(None, owner="Ultralytics")
        if device.type in ("cpu", "mps"):  # there it sets `workers` to 0, whatever it was given
            return SettingSource(None, owner=f"Ultralytics on {'a CPU' if device.type == 'cpu' else 'MPS'}")
        return self._framework_argument("workers", "Ultralytics' train()")

    def _framework_argument(self, name: str, owner: str) -> SettingSource:
        """An argument that the framework has stored, or else the option that the script passes as that argument."""
        if option := next(filter(None, (self._parsed(holder, name) for holder in _holders(owner, name))), None):
            return option
        for depth, caller in enumerate(self._callers):
            nodes = _own_nodes(scope) if caller.place and (scope := _scope(caller.frame)) else []
            passed = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == name]
            if len(passed) == 1 and (option := self._follow(depth, passed[0])):
                return option
        return SettingSource(name, owner=owner)

    def _argument(self, depth: int, name: str, position: int | None) -> SettingSource | None:
        """The source of one argument of the call that this frame is making."""
        if depth == len(self._callers):
            return None
        caller = self._callers[depth]
        if caller.package in ("click", "typer") and not caller.place:
            return self._click_option(depth, name)
        if (call := _running_call(caller.frame)) is None:
            return None
        passed = self._passed(depth, call, name, position)
        if not (depth or caller.place) and (passed is None or isinstance(passed, ast.Constant)):
            return SettingSource(None, owner=f"{caller.package}'s {caller.frame.f_code.co_name}")
        if passed is _OWN_KWARGS:
            return self._argument(depth + 1, name, None)
        source = self._follow(depth, passed) if passed else None
        if not source and depth and caller.place and not self._callers[depth - 1].place:  # a library's parameter
            return SettingSource(name, place=caller.place)
        return source

    def _passed(self, depth: int, call: ast.Call, name: str, position: int | None) -> ast.expr | None:
        """The expression that a call passes for a parameter, or None if it passes none."""
        if keyword := next((each for each in call.keywords if each.arg == name), None):
            return keyword.value
        plain = list(itertools.takewhile(lambda each: not isinstance(each, ast.Starred), call.args))
        if position is not None and position < len(plain):
            return plain[position]
        unpacked = (self._unpacked(depth, each.value, name) for each in call.keywords if each.arg is None)
        return next(filter(None, unpacked), _UNCLEAR if call.args[len(plain) :] else None)

    def _unpacked(self, depth: int, mapping: ast.expr, name: str) -> ast.expr | None:
        """As `_passed`, for one `**mapping`."""
        match mapping:
            case ast.Call(func=ast.Name(id="dict"), args=[]):
                return self._passed(depth, mapping, name, None)
            case ast.Call(func=ast.Name(id="vars"), args=[owner]):
                return ast.Attribute(owner, name)
            case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant) for key in keys):
                return next((its for key, its in zip(keys, values, strict=True) if vars(key)["value"] == name), None)
            case ast.Name(id=variable) if scope := _scope(self._callers[depth].frame):
                bindings, kwargs = _bindings(scope, variable), getattr(getattr(scope, "args", None), "kwarg", None)
                if _may_put(scope, variable, name):
                    return _UNCLEAR
                if kwargs and kwargs.arg == variable:
                    return _UNCLEAR if bindings else _OWN_KWARGS
                if len(bindings) == 1 and bindings[0]:
                    return self._unpacked(depth, bindings[0], name)
        return _UNCLEAR

    def _follow(self, depth: int, node: ast.expr) -> SettingSource | None:
        if node in self._followed:
            return None
        self._followed.add(node)
        match node:
            case ast.Name(id=name) if self._evaluate(depth, node) is self._value:
                return self._variable(depth, name)
            case ast.Attribute(value=owner, attr=name) if self._evaluate(depth, node) is self._value:
                return self._attribute(self._evaluate(depth, owner), name)
            case ast.Call(func=ast.Name(id="int" | "bool"), args=[only]):
                return self._follow(depth, only)
            case ast.Call(func=ast.Name(id="min"), args=[ast.List(elts=terms)] | [ast.Tuple(elts=terms)] | terms):
                # An option that is capped, as by the number of cores, feeds the setting unless the cap is reached.
                equal = [term for term in terms if self._evaluate(depth, term) is self._value]
                return self._follow(depth, equal[0]) if len(equal) == 1 else None
        return None

    def _variable(self, depth: int, name: str) -> SettingSource | None:
        frame = self._callers[depth].frame
        code, is_local = frame.f_code, name in self._variables(depth)
        scope = _scope(frame) if is_local else _parsed_file(code.co_filename)
        bindings = _bindings(scope, name) if scope else [None]
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if is_local and name in parameters:
            position = parameters.index(name) - (parameters[0] in ("self", "cls"))
            is_positional = parameters.index(name) < code.co_argcount
            return None if bindings else self._argument(depth + 1, name, position if is_positional else None)
        return self._follow(depth, bindings[0]) if len(bindings) == 1 and bindings[0] else None

    def _attribute(self, owner: Any, name: str) -> SettingSource | None:
        files = {each.frame.f_code.co_filename for each in self._callers if each.place}
        stores = [value for file in files for value in _attribute_stores(file, name)]
        if option := self._parsed(type(owner).__name__, name):
            # The script may overwrite what was parsed. A value that is derived from the option itself still counts.
            return option if all(f"attr='{name}'" in ast.dump(value) for value in stores) else None
        if any(cls.__name__ == "TrainingArguments" for cls in type(owner).__mro__):
            return self._framework_argument(name, "TrainingArguments")
        return None

    def _parsed(self, holder: str, name: str) -> SettingSource | None:
        value, source = _options().get((holder, name), (_UNKNOWN, None))
        return SettingSource(*source) if value is self._value else None

    def _click_option(self, depth: int, name: str) -> SettingSource | None:
        for index in range(depth, len(self._callers)):
            context = self._variables(index).get("ctx")
            if getattr(context, "params", {}).get(name, _UNKNOWN) is self._value:
                for each in vars(context)["command"].params:
                    if each.name == name and each.opts[0].startswith("-"):
                        return _option(each.opts, bool(each.flag_value) if each.is_flag else None, each.secondary_opts)
        return None

    def _evaluate(self, depth: int, node: ast.expr) -> Any:
        """The value of a constant, a variable or an attribute. None of the script's code is run."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self._variables(depth).get(name, self._callers[depth].frame.f_globals.get(name, _UNKNOWN))
            case ast.Attribute(value=owner, attr=name):
                return inspect.getattr_static(self._evaluate(depth, owner), name, _UNKNOWN)
        return _UNKNOWN

    def _variables(self, depth: int) -> dict[str, Any]:
        if depth not in self._locals:
            self._locals[depth] = local_variables(self._callers[depth].frame)
        return self._locals[depth]


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A function's variables. The snapshot that Python keeps in the frame is emptied, or it would keep them alive."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:  # the script holds no `locals()` of its own
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            snapshot.pop(name, None)
    return variables


def _options() -> dict[tuple[str, str], tuple[Any, Any]]:
    """By the name of the class that holds the parsed values, and the attribute: its value, and its source."""
    options: dict[Any, Any] = process_config().get(_OPTIONS, {})
    return options


def _holders(owner: str, name: str) -> list[str]:
    """The dataclasses into which Transformers' parser has put this argument, such as TRL's SFTConfig."""
    holders = [holder for holder, its in _options() if its == name and holder != "Namespace"]
    return holders if owner == "TrainingArguments" else []


# Reading the source


@functools.lru_cache(maxsize=16)
def _parsed_file(file: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():  # Python has shown them once already
            warnings.simplefilter("ignore")
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it has been edited since
        return None


def _scope(frame: FrameType) -> _Scope | None:
    code = frame.f_code
    if (module := _parsed_file(code.co_filename)) is None or code.co_name == "<module>":
        return module
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    by_first_line = {min([each.lineno, *(node.lineno for node in each.decorator_list)]): each for each in functions}
    return by_first_line.get(code.co_firstlineno)


def _running_call(frame: FrameType) -> ast.Call | None:
    module = _parsed_file(frame.f_code.co_filename)
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call)] if module else []
    if sys.version_info >= (3, 11):  # noqa: UP036 (the script's Python may be 3.10)
        _, line, _, column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        return next((call for call in calls if (call.end_lineno, call.end_col_offset) == (line, column)), None)
    return next((call for call in calls if call.lineno == frame.f_lineno), None)


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Without those of the functions and classes within it."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _own_nodes(node)


def _bindings(scope: _Scope, name: str) -> list[ast.expr | None]:
    """What is assigned to a variable, or None for each binding that is no plain assignment."""
    nodes = list(_own_nodes(scope))
    values = {target: node.value for node in nodes if isinstance(node, ast.Assign) for target in node.targets}
    values |= {node.target: node.value for node in nodes if isinstance(node, ast.AnnAssign) and node.value}
    stores = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return [values.get(node) for node in stores if node.id == name]


def _attribute_stores(file: str, name: str) -> Iterator[ast.expr]:
    """What a file assigns to attributes of this name, other than to those of `self`."""
    for node in ast.walk(_parsed_file(file) or ast.Pass()):
        for target in node.targets if isinstance(node, ast.Assign) else ():
            if isinstance(target, ast.Attribute) and target.attr == name and ast.unparse(target.value) != "self":
                yield vars(node)["value"]


def _may_put(scope: _Scope, mapping: str, key: str) -> bool:
    """Whether a statement may put this key into the mapping after it was made."""
    for node in _own_nodes(scope):
        match node:
            case ast.Subscript(value=ast.Name(id=name), slice=index, ctx=ast.Store()) if name == mapping:
                if not isinstance(index, ast.Constant) or index.value == key:
                    return True
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="update" | "setdefault")) if name == mapping:
                if node.args or any(each.arg in (None, key) for each in node.keywords):
                    return True
    return False
