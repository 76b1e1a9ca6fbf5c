"""What a dataset's samples depend on: its attributes, its code, and the globals and generators which that uses."""

import dis
import hashlib
import inspect
import os
import pickle
import random
import re
import sys
import zlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
GLOBAL_GENERATORS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)
_COMPOSE_MODULES = ("torchvision.transforms.transforms", "torchvision.transforms.v2._container")
_WHOLE_BYTES, _BLOCKS, _BLOCK = (
    2**30,
    256,
    1024,
)  # a larger or a read-only array is checked in so many blocks of so many values
_NOT_THE_SCRIPT = {*sys.stdlib_module_names, __name__.partition(".")[0]}
_PATHS = 200  # of a list, from which its folder is told


class Snapshot(pickle.Pickler):
    """Goes over all that these objects refer to, as pickling does, but keeps only a checksum.

    Attributes:
        digest: Changes with any of it, apart from the states of generators.
        arrays: The checksums of its arrays and tensors alone.
        generators: The random generators among it, without the global ones.
        composes: The Composes among it, and their like.
        functions: The script's own functions and methods among it.
        referred: The globals that those read, by name.
    """

    def __init__(self, *roots: Any) -> None:
        checksum = hashlib.sha256()
        file: Any = SimpleNamespace(write=checksum.update)
        super().__init__(file, 5, buffer_callback=lambda data: checksum.update(_checksum(np.asarray(data.raw()))))
        self.generators: list[Any] = []
        self.composes: list[Any] = []
        self.functions: list[FunctionType] = []
        self.referred: dict[str, Any] = {}
        self.arrays: list[bytes] = []
        self._spaces: list[dict[str, Any]] = []
        self.dump(roots)
        self._dump_spaces()
        self.clear_memo()
        self.digest = checksum.hexdigest()

    def _dump_spaces(self) -> None:
        """Of a module or the script's arguments, only what the dataset's code names counts: the rest may change."""
        dumped: set[tuple[int, str]] = set()
        while True:
            names = {name for function in self.functions for name in _words(function.__code__)}
            pairs = ((number, name) for number, space in enumerate(self._spaces) for name in space)
            wanted = [it for it in pairs if it not in dumped and (it[1] in names or not self.functions)]
            if not wanted:
                return
            dumped.update(wanted)
            self.dump([(name, self._spaces[number][name]) for number, name in wanted if not name.startswith("__")])

    def reducer_override(self, value: Any) -> Any:
        # The contents go in as the state, which is pickled after the object has been noted: cycles then end.
        return NotImplemented if value is str else (str, (type(value).__qualname__,), [self._contents(value)])

    def _contents(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, GENERATORS):
            self.generators += [value] * (not any(value is each for each in GLOBAL_GENERATORS))
            return None
        if issubclass(cls, torch.Tensor):
            with suppress(TypeError, RuntimeError):  # on a GPU, sparse, or of a type that NumPy lacks
                return value.detach().numpy()
            return tuple(value.shape), 0 if value.is_inference() else value._version
        if issubclass(cls, np.ndarray):
            if value.dtype.hasobject:
                return value.tolist()
            self.arrays.append(_checksum(value))
            return value.shape, str(value.dtype), self.arrays[-1]
        if cls is FunctionType:
            return self._of_function(value)
        if issubclass(cls, type):
            own = [base for base in value.__mro__ if is_own_module(sys.modules.get(base.__module__))]
            return value.__qualname__, [_members(base) for base in own]
        if issubclass(cls, ModuleType) or cls in (Namespace, SimpleNamespace):
            self._spaces += [vars(value)] if is_own_module(value) or not issubclass(cls, ModuleType) else []
            return None
        if issubclass(cls, property | staticmethod | classmethod):
            return value.fget if isinstance(value, property) else value.__func__
        if cls.__module__ == "multiprocessing.sharedctypes" and hasattr(value, "get_obj"):
            return bytes(value.get_obj())
        if _is_compose(cls):
            self.composes.append(value)
        is_plain = hasattr(value, "__dict__") and not issubclass(cls, dict | list | tuple | set)
        if not (is_plain and is_own_module(sys.modules.get(cls.__module__))):  # its `__getstate__` might hide things
            with suppress(Exception):  # an open file, a lock and their like
                parts = value.__reduce_ex__(5)
                return cls, parts[:3], [list(items or ()) for items in parts[3:5]]
        return cls, vars(value) if is_plain else repr(value)

    def _of_function(self, function: FunctionType) -> Any:
        cells = []
        with suppress(ValueError):  # an empty cell
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        if not is_own_code(function.__globals__):
            return function.__qualname__, cells
        self.functions.append(function)
        code, space = function.__code__, function.__globals__
        used = {name: space[name] for name in global_names(code) if name in space}
        self.referred |= used
        return _code_text(code), cells, function.__defaults__, function.__kwdefaults__, used


def _is_compose(cls: type) -> bool:
    """Whether it does nothing but to call its transforms in turn."""
    if cls.__name__ != "Compose":
        return cls is torch.nn.Sequential
    code = getattr(inspect.unwrap(vars(cls).get("__call__", repr)), "__code__", None)
    is_bare_loop = code and (code.co_argcount, code.co_names, len(code.co_consts)) == (2, ("transforms",), 1)
    return cls.__module__ in _COMPOSE_MODULES or bool(is_bare_loop)


def steps_of(compose: Any) -> list[Any]:
    return list(compose if isinstance(compose, torch.nn.Sequential) else compose.transforms)


def generator_states(generators: Sequence[Any]) -> list[Any]:
    return [_generator_state(each) for each in generators]


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    is_legacy = isinstance(generator, np.random.RandomState)
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def outline(loader: Any) -> dict[str, str]:
    """The part of `signature` that is quick to tell."""
    length = 0
    with suppress(Exception):  # iterable datasets refuse with all sorts of errors
        length = len(loader.dataset)
    classes = [type(each).__name__ for each in nested_datasets(loader.dataset)]
    return {"class": _crc(classes), "length": str(length), "sampler": _crc(type(loader.sampler).__name__)}


def signature(loader: Any, snapshot: Snapshot) -> dict[str, str]:
    """What tells a loader's dataset from others, and stays the same from run to run, whatever the seed."""
    values = [value for each in nested_datasets(loader.dataset) for value in getattr(each, "__dict__", {}).values()]
    values += snapshot.referred.values()
    # A single path may be the run's own output folder, so the folders of lists of files come first.
    listed = (value for value in values if isinstance(value, list))
    folders = set(filter(None, map(_folder_of, listed))) or set(filter(None, map(_folder_of, values))) or {""}
    # Long decimals were computed, as a mean of the data is.
    steps = [re.sub(r" at 0x\w+|\d\.\d{4,}", "", repr(steps_of(compose))) for compose in snapshot.composes]
    return outline(loader) | {
        "code": _crc(sorted({_code_text(function.__code__) for function in snapshot.functions})),
        "transforms": _crc(steps),
        "folder": " ".join(sorted(map(_crc, folders))),
    }


def differences(found: dict[str, str], planned: dict[str, str]) -> list[str]:
    """The parts of a signature in which none of the planned values is found. A random split's length varies."""

    def agrees(name: str, value: str, other: str) -> bool:
        return value == other or (
            name == "length" and abs(int(value) - int(other)) < min(3 * int(other) ** 0.5, int(other) / 20)
        )

    return [
        name
        for name, values in found.items()
        if not any(agrees(name, value, other) for value in values.split() for other in planned.get(name, "").split())
    ]


def _crc(part: object) -> str:
    return f"{zlib.crc32(ascii(part).encode()):08x}"


def nested_datasets(dataset: Any) -> Iterator[Any]:
    """The dataset, and those within a Subset, a ConcatDataset and their like."""
    yield dataset
    one, several = (getattr(dataset, "__dict__", {}).get(name) for name in ("dataset", "datasets"))
    for inner in [one, *(several[:8] if isinstance(several, list | tuple) else ())]:
        if isinstance(inner, torch.utils.data.Dataset) and inner is not dataset:
            yield from nested_datasets(inner)


def _folder_of(value: Any) -> str | None:
    """Where a path, or a list of paths or of (path, label), points to."""
    items = value[:: len(value) // _PATHS + 1] if isinstance(value, list) else [value]
    paths = [each[0] if isinstance(each, tuple) and each else each for each in items]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths) and os.path.lexists(paths[0]):
        return str(Path(os.path.commonpath([Path(path).absolute() for path in paths])).resolve())
    return None


def _checksum(array: Any) -> bytes:
    is_whole = array.flags.writeable and not isinstance(array, np.memmap)
    if array.nbytes > (_WHOLE_BYTES if is_whole else _BLOCKS * _BLOCK):
        starts = range(0, array.size, array.size // _BLOCKS + 1)
        array = np.concatenate([array.flat[start : start + _BLOCK] for start in starts])
    return zlib.crc32(array.tobytes() if array.nbytes < 2**20 else array.ravel("K").view("uint8")).to_bytes(4, "little")


def is_own_code(space: dict[str, Any]) -> bool:
    """Whether the module with these globals is the script's, and neither installed nor a part of this fix."""
    package, file = str(space.get("__name__")).partition(".")[0], space.get("__file__")
    is_installed = not file or "-packages" in file or package in _NOT_THE_SCRIPT
    return package in ("__main__", "__mp_main__") or not is_installed


def is_own_module(module: Any) -> bool:
    # `object.__getattribute__` does not trigger the import of a lazy module.
    return issubclass(type(module), ModuleType) and is_own_code(object.__getattribute__(module, "__dict__"))


def _members(cls: type) -> dict[str, Any]:
    """Without Python's own entries, and without `__init__`, which has done its work."""
    members = {name: each for name, each in vars(cls).items() if name not in ("__init__", "_abc_impl")}
    return {name: each for name, each in members.items() if type(each) is FunctionType or not name.startswith("__")}


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def code_names(code: CodeType) -> list[str]:
    """The globals, attributes and outer variables that a function names."""
    return sorted({*code.co_freevars, *(name for each in codes_in(code) for name in each.co_names)})


@cache
def _words(code: CodeType) -> list[str]:
    """Its names, and its strings, which `getattr` may be given."""
    return [*code_names(code), *(it for each in codes_in(code) for it in each.co_consts if isinstance(it, str))]


@cache
def global_names(code: CodeType) -> list[str]:
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})


@cache
def _code_text(code: CodeType) -> str:
    """Without line numbers, so that a function may move in its file."""
    constants = [[it for it in each.co_consts if isinstance(it, int | float | str)] for each in codes_in(code)]
    return repr(([each.co_code for each in codes_in(code)], code_names(code), constants))
