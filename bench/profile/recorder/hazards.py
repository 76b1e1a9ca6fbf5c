"""What makes a dataset wrong with more workers, as far as watching it can tell."""

import itertools
import os
import random
import sys
import traceback
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from loaderbench.profile.recorder import inspection
from loaderbench.profile.recorder.channel import Facts
from loaderbench.profile.recorder.descriptors import OpenFile, open_files
from loaderbench.timing import counting

_ROUNDS, _KEPT_VALUES, _KEPT_FIELDS = 3, 1024, 16
_MOST_HANDLES, _MOST_OBJECTS, _MOST_ITEMS = 256, 3000, 16


def describe(loader: Any, facts: Facts) -> None:
    """Fills in what the dataset's code and attributes show."""
    facts.unsharded = facts.is_iterable and not may_shard(loader)
    facts.keeps_epoch = any(map(_keeps_epoch, inspection.nested_datasets(loader.dataset)))
    facts.lacks_main_guard = not (loader.num_workers or forks(loader) or _has_main_guard())
    generators = (name for name, value in inspection.attributes(loader.dataset) if _is_generator(value))
    generators = (name for name in generators if name.partition(".")[2] in _names_after_init(loader.dataset))
    if (name := next(generators, None)) and "get_worker_info" not in _names(loader.dataset, loader.worker_init_fn):
        facts.shared_generator = name


def _has_main_guard() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == "__main__")
    return all("__main__" in frame.f_code.co_consts for frame in frames if frame.f_code.co_name == "<module>")


def _names_after_init(dataset: Any) -> set[str]:
    classes = [cls for each in inspection.nested_datasets(dataset) for cls in type(each).__mro__]
    methods = [member for cls in classes for name, member in vars(cls).items() if name != "__init__"]
    return {name for method in methods if type(method) is FunctionType for name in _code_names(method.__code__)}


def kept_samples(dataset: Any) -> dict[str, int]:
    """How many objects each container or `functools.cache` of the dataset holds, apart from numbers and text."""
    counts = {}
    for name, value in inspection.attributes(dataset):
        if type(value) is list and any(each is None for each in value[:_MOST_ITEMS]):  # to be filled in
            counts[name] = sum(each is not None for each in value)
        elif issubclass(type(value), dict | list):
            latest: Any = next(reversed(value.values() if isinstance(value, dict) else value), [])
            counts[name] = 0 if isinstance(latest, Number | str) else len(value)
    for cls in map(type, inspection.nested_datasets(dataset)):
        caches = {name: member for name, member in vars(cls).items() if hasattr(type(member), "cache_info")}
        counts |= {f"{cls.__name__}.{name}": cache.cache_info().currsize for name, cache in caches.items()}
    return counts


def _keeps_epoch(dataset: Any) -> bool:
    """The libraries' own datasets share the epoch with their workers."""
    code = getattr(getattr(type(dataset), "set_epoch", None), "__code__", None)
    return code is not None and inspection.is_users(code.co_filename)


def _is_generator(value: Any) -> bool:
    cls = type(value)
    is_numpys = cls.__module__.startswith("numpy.random") and cls.__name__ in ("Generator", "RandomState")
    return is_numpys or cls is random.Random or cls is sys.modules["torch"].Generator


def may_shard(loader: Any) -> bool:
    """Whether the code of an iterable dataset, or what it uses, asks which worker it is and how many there are."""
    names = _names(loader.dataset, loader.worker_init_fn)
    return "apply_sharding" in names or ("num_workers" in names and any("worker_info" in name for name in names))


def _names(*roots: Any) -> set[str]:
    """The names in the code that is near these objects: their methods, their attributes' and what those call."""
    names: set[str] = set()
    seen: dict[int, Any] = {}
    waiting = deque(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(each := waiting.popleft()) not in seen:
            seen[id(each)] = each
            used = set(_code_names(each.__code__)) if type(each) is FunctionType else set()
            names |= used
            waiting += _neighbours(each, used)
    return names


def _code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names + code.co_varnames
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_names(constant)


def _neighbours(value: Any, used: set[str]) -> list[Any]:
    """By `type` and `vars` alone, so that none of the script's code runs."""
    cls = type(value)
    if cls is FunctionType:
        found = [value.__globals__[name] for name in used if name in value.__globals__]
        spaces = [vars(each) for each in found if type(each) is ModuleType]
        found += [space[name] for space in spaces for name in used if name in space]
        with suppress(ValueError):  # an empty cell
            found += [cell.cell_contents for cell in value.__closure__ or ()]
        return [each for each in found if not _is_common(each)]
    if cls in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if issubclass(cls, type):
        return [member for base in value.__mro__ if not _is_common(base) for member in vars(base).values()]
    if cls in (list, tuple, dict):
        return list(itertools.islice(value.values() if cls is dict else value, _MOST_ITEMS))
    if cls.__name__ == "partial":
        return [value.func, value.args, value.keywords]
    return (
        [] if _is_common(cls) or not cls.__dictoffset__ else [cls, *object.__getattribute__(value, "__dict__").values()]
    )


def _is_common(value: Any) -> bool:
    """Of the standard library, NumPy or torch, whose DataLoader speaks of workers whatever the dataset does."""
    module = str(value.__module__ if type(value) is FunctionType or issubclass(type(value), type) else "")
    return module.partition(".")[0] in {"numpy", "torch", *sys.stdlib_module_names} and "datapipes" not in module


class SharedHandles:
    """The files that were open before a loader first ran. Forked workers share each one's position with the script.

    So if a position moves while batches are made, the dataset reads through that handle.
    """

    def __init__(self) -> None:
        self.files = [file for file in open_files() if file.access != os.O_WRONLY][:_MOST_HANDLES]
        self.mark()

    def mark(self) -> None:
        self._positions = [file.position() for file in self.files]

    def moved(self) -> OpenFile | None:
        """Since the last mark."""
        for file, before in zip(self.files, self._positions, strict=True):
            if before is not None and file.position() not in (before, None):
                return file
        return None

    def restore(self) -> None:
        for file, before in zip(self.files, self._positions, strict=True):
            if before is not None and file.position() is not None:
                os.lseek(file.descriptor, before, os.SEEK_SET)


def forks(loader: Any) -> bool:
    """Whether its workers are forked, or would be."""
    context, default = loader.multiprocessing_context, sys.modules["multiprocessing"]
    method = context.get_start_method() if context else default.get_start_method(allow_none=True)
    return bool((method or default.get_all_start_methods()[0]) == "fork")


class RepeatCheck:
    """Whether every worker of an iterable dataset delivers the same data. They deliver in turns."""

    def __init__(self, workers: int, unsharded: bool) -> None:
        self._workers, self._unsharded = workers, unsharded
        self._seen: list[list[Any]] = []

    def add(self, batch: Any) -> bool | None:
        """The verdict, once there are enough batches for one. Only then are those on a GPU waited for."""
        self._seen.append([_excerpt(field) for field in _fields(batch)])
        if len(self._seen) < _ROUNDS * self._workers:
            return None
        fields = zip(*(map(_values, excerpts) for excerpts in self._seen), strict=False)
        varying = [field for field in fields if len(set(field)) > 1]
        alike = [all(value == field[n - n % self._workers] for n, value in enumerate(field)) for field in varying]
        # Augmented pictures differ anyway, and their labels tell. But sorted labels are alike in true shards as well.
        return any(alike) and (all(alike) or self._unsharded)


def fingerprint(value: Any) -> list[tuple[Any, ...]]:
    """Some values of each field of a batch or a sample."""
    return [_values(_excerpt(field)) for field in _fields(value)]


def _fields(value: Any) -> Iterator[Any]:
    return itertools.islice(counting.leaves(value), _KEPT_FIELDS)


def _excerpt(field: Any) -> Any:
    """A copy of evenly spaced values, on the field's own device."""
    if hasattr(field, "reshape") and hasattr(field, "tolist"):
        with suppress(RuntimeError):  # sparse or nested
            flat = field.reshape(-1)
            some = flat[:: len(flat) // _KEPT_VALUES | 1]
            return some.detach().clone() if hasattr(some, "clone") else some.tolist()
    if hasattr(type(field), "getbands"):  # Pillow's
        field = field.tobytes()
    if isinstance(field, Number):
        return [field]
    return [zlib.crc32(repr(field).encode(errors="replace"))] if isinstance(field, list | tuple | str | bytes) else []


def _values(excerpt: Any) -> tuple[Any, ...]:
    values = excerpt if isinstance(excerpt, list) else excerpt.tolist()
    # NaN is not equal to itself, and arrays of objects may hold anything.
    return tuple(each if isinstance(each, int | float) and each == each else repr(each) for each in values)
