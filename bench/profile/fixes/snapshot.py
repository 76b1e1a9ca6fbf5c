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
_WHOLE_BYTES, _BLOCKS, _BLOCK = 2**26, 256, 1024  # a larger array is checked in so many blocks of so many values
_NOT_THE_SCRIPT = {*sys.stdlib_module_names, __name__.partition(".")[0]}
_PATHS = 200  # of a list, from which its folder is told


class Snapshot(pickle.Pickler):
    """Goes over all that these objects refer to, as pickling does, but keeps only a checksum.

    Attributes:
        digest: Changes with any of it, apart from the states of generators.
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
        self.dump(roots)
        self.clear_memo()
        self.digest = checksum.hexdigest()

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
            return value.shape, str(value.dtype), value.tolist() if value.dtype.hasobject else _checksum(value)
        if cls is FunctionType:
            return self._of_function(value)
        if issubclass(cls, type):
            own = [base for base in value.__mro__ if is_own_module(sys.modules.get(base.__module__))]
            return value.__qualname__, [_members(base) for base in own]
        if issubclass(cls, ModuleType):
            return cls.__name__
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
        used = {name: space[name] for name in _global_names(code) if name in space}
        for name, module in [each for each in used.items() if is_own_module(each[1])]:
            used |= {f"{name}.{each}": vars(module)[each] for each in code_names(code) if each in vars(module)}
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
    length = None
    with suppress(Exception):  # iterable datasets refuse with all sorts of errors
        length = len(loader.dataset)
    classes = [type(each).__name__ for each in nested_datasets(loader.dataset)]
    return _checksums({"class": classes, "length": length, "sampler": type(loader.sampler).__name__})


def signature(loader: Any, snapshot: Snapshot) -> dict[str, str]:
    """What tells a loader's dataset from others, and stays the same from run to run, whatever the seed."""
    values = [value for each in nested_datasets(loader.dataset) for value in getattr(each, "__dict__", {}).values()]
    return outline(loader) | _checksums(
        {
            "code": sorted({_code_text(function.__code__) for function in snapshot.functions}),
            "transforms": [re.sub(r" at 0x\w+", "", repr(steps_of(compose))) for compose in snapshot.composes],
            "folder": sorted(set(filter(None, map(_folder_of, [*values, *snapshot.referred.values()])))),
        }
    )


def _checksums(parts: dict[str, Any]) -> dict[str, str]:
    return {name: f"{zlib.crc32(ascii(part).encode()):08x}" for name, part in parts.items()}


def nested_datasets(dataset: Any) -> Iterator[Any]:
    """The dataset, and those within a Subset, a ConcatDataset and their like."""
    yield dataset
    attributes = getattr(dataset, "__dict__", {})
    for inner in [attributes.get("dataset"), *list(attributes.get("datasets") or ())[:8]]:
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
    if array.nbytes > (_BLOCKS * _BLOCK if isinstance(array, np.memmap) else _WHOLE_BYTES):
        starts = range(0, array.size, array.size // _BLOCKS + 1)
        array = np.concatenate([array.flat[start : start + _BLOCK] for start in starts])
    return zlib.crc32(array.tobytes()).to_bytes(4, "little")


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


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def code_names(code: CodeType) -> list[str]:
    """The globals, attributes and outer variables that a function names."""
    return sorted({name for each in _codes(code) for name in each.co_names + each.co_freevars})


@cache
def _global_names(code: CodeType) -> list[str]:
    steps = (step for each in _codes(code) for step in dis.get_instructions(each))
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})


@cache
def _code_text(code: CodeType) -> str:
    """Without line numbers, so that a function may move in its file."""
    constants = [[it for it in each.co_consts if isinstance(it, int | float | str)] for each in _codes(code)]
    return repr(([each.co_code for each in _codes(code)], code_names(code), constants))
