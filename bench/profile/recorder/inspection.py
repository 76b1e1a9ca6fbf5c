"""What can be learnt of a loader and its dataset from their attributes and code, without loading a sample."""

import itertools
import os
import random
import sys
import sysconfig
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from loaderbench.profile.recorder.channel import DataLoaderArgs, LoaderFacts
from loaderbench.profile.recorder.setting_sources import Caller, SettingSource, local_variables, sources_of
from loaderbench.timing import counting

_RACED = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
_STANDARD_LIBRARY, _OURS = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])
_MOST_OBJECTS, _MOST_ITEMS = 3000, 16  # that are looked at: in a search of the dataset's code, and in each container
_MOST_FILES = 200
_known_sources: dict[str, tuple[tuple[str, SettingSource], ...]] = {}


# Whose code is running


class CallSite(NamedTuple):
    created_at: str  # FILE:LINE
    made_by: str | None  # the library that this line called, if it did not make the loader itself
    callers: tuple[str, ...]  # the script's whole stack, since a helper may make several loaders on one line
    sources: tuple[tuple[str, SettingSource], ...] = ()  # by the DataLoader's setting
    # If the loader is a function that `--loader` names:
    function: str | None = None
    named_as: str | None = None  # the option's value, unless these calls are for validation


def call_site(loader: Any = None) -> CallSite:
    """The innermost line of the script's own that is running, as it makes this loader."""
    if isinstance(site := getattr(loader, "__dict__", {}).get("made_at"), CallSite):
        return site
    own, libraries, callers = list[str](), [], []
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file.startswith(_OURS):
            continue
        callers.append(Caller(frame, place(file, line) if is_user_code(file) else None))
        if frame.f_code.co_name == "__init__" and not own and _is_data_loader(local_variables(frame).get("self")):
            continue
        if is_user_code(file):
            own.append(place(file, line))
        elif not own and frame.f_code.co_name != "wrapper":  # Lightning puts one around every constructor
            libraries.append((callers[-1].package, f"{file}:{line}"))
    sources = _sources(loader, callers)
    if not own:  # the training program is itself an installed package
        return CallSite(libraries[0][1] if libraries else "?", None, (), sources)
    return CallSite(own[0], libraries[-1][0] if libraries else None, tuple(own), sources)


def _sources(loader: Any, callers: list[Caller]) -> tuple[tuple[str, SettingSource], ...]:
    """Reading the source is slow, and a script may make its loader anew for every step, so the answers are kept."""
    if not _is_data_loader(loader):
        return ()
    settings = {name: vars(loader).get(name) for name in (*_RACED, "in_order")}
    key = repr((settings, [(each.frame.f_code.co_filename, each.frame.f_lineno) for each in callers]))
    if key not in _known_sources and len(_known_sources) < _MOST_OBJECTS:
        _known_sources[key] = ()
        with suppress(Exception):  # the advice is then in DataLoader's own terms
            _known_sources[key] = tuple(sources_of(settings, callers).items())
    return _known_sources.get(key, ())


def place(file: str, line: int) -> str:
    """FILE:LINE, without the current folder."""
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"  # noqa: PTH109


def calling_line() -> tuple[str, int] | None:
    """The innermost line of the script's own that is running."""
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return next((each for each in lines if is_user_code(each[0])), None)


def is_called_by_library() -> bool:
    """Whether the nearest caller outside the standard library is an installed package, and not the script."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (file for file in files if is_user_code(file) or ("-packages" in file and not file.startswith(_OURS)))
    return not is_user_code(next(callers, ""))


def is_user_code(file: str) -> bool:
    return not ("-packages" in file or file.startswith((_STANDARD_LIBRARY, _OURS, "<frozen")))


# The loader


def unwrapped(loader: Any) -> Any:
    """The loader inside Accelerate's wrapper, or inside `watch`'s."""
    while (inner := getattr(loader, "__dict__", {}).get("base_dataloader")) is not None:
        loader = inner
    return loader


def dataset_of(loader: Any) -> Any:
    return getattr(unwrapped(loader), "__dict__", {}).get("dataset")


def own_count(loader: Any) -> counting.Count | None:
    """The `count` that was given to `watch`."""
    return getattr(loader, "__dict__", {}).get("count_samples")


def settings_of(loader: Any) -> DataLoaderArgs | None:
    inner = unwrapped(loader)
    return {name: getattr(inner, name) for name in _RACED} if _is_data_loader(inner) else None


def _is_data_loader(value: object) -> bool:
    """Whether it is PyTorch's. Grain and others have classes of that name too."""
    return any(cls.__name__ == "DataLoader" and cls.__module__.startswith("torch.") for cls in type(value).__mro__)


def has_iterable_dataset(loader: Any) -> bool:
    return isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset)


def forks_workers(loader: Any) -> bool:
    """Whether its workers are forked, or would be if it had some."""
    context, default = loader.multiprocessing_context, sys.modules["multiprocessing"]
    method = context.get_start_method() if context else default.get_start_method(allow_none=True)
    return bool((method or default.get_all_start_methods()[0]) == "fork")


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # iterable datasets refuse with all sorts of errors
        return None


def sampler_order(loader: Any) -> object:
    """The epoch and seed of a sampler that shuffles by `set_epoch`. None for other samplers, and under `no_grad`."""
    inner = unwrapped(loader)
    batcher = getattr(inner, "batch_sampler", None)
    sampler: Any = getattr(inner if batcher is None else batcher, "sampler", None)
    if getattr(sampler, "shuffle", None) is not True or not is_grad_enabled():
        return None
    return repr((sampler.epoch, getattr(sampler, "seed", None))) if hasattr(sampler, "epoch") else None


def describe(loader: Any, facts: LoaderFacts) -> None:
    """Fills in `facts`. It is called on the first batch, by when the script has set up its ranks and threads."""
    torch, facts.rank, facts.own_files = sys.modules.get("torch"), rank(), _own_files()
    facts.in_background = threading.current_thread() is not threading.main_thread()
    facts.grad_enabled = is_grad_enabled()
    facts.torch_threads = torch.get_num_threads() if torch else 1
    facts.settings = settings_of(loader)
    if facts.settings:
        _describe_data_loader(unwrapped(loader), facts)


def rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_rank() if distributed and has_group else os.environ.get("RANK", 0))


def _own_files() -> list[str]:
    # `object.__getattribute__` does not trigger the import of a lazy module.
    modules = (each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType))
    files = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
    return [file for file in files if isinstance(file, str) and is_user_code(file)][:_MOST_FILES]


def _describe_data_loader(loader: Any, facts: LoaderFacts) -> None:
    dataset = loader.dataset
    defines_iter = next(cls for cls in type(loader).__mro__ if "__iter__" in vars(cls))
    facts.has_own_iter = defines_iter.__module__.partition(".")[0] not in ("torch", "torchdata")
    facts.lacks_main_guard = not (loader.num_workers or forks_workers(loader) or _has_main_guard())
    facts.is_iterable = has_iterable_dataset(loader)
    # Only torch's own batch sampler is asked: `len` of a user's may shuffle, or take minutes.
    if not facts.is_iterable and type(loader.batch_sampler) is sys.modules["torch"].utils.data.BatchSampler:
        facts.epoch_batches = length(loader.batch_sampler)
    lists = ((name, len(value)) for name, value in attributes(dataset) if isinstance(value, list | tuple | dict))
    facts.longest_list = max(lists, key=lambda found: found[1], default=None)
    facts.unsharded = facts.is_iterable and not may_shard(loader)
    facts.has_set_epoch = any(map(_has_own_set_epoch, _nested_datasets(dataset)))
    facts.shared_generator = _shared_generator(loader)


def is_grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled()) if "torch" in sys.modules else True


def _has_main_guard() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == "__main__")
    return all("__main__" in frame.f_code.co_consts for frame in frames if frame.f_code.co_name == "<module>")


# The dataset's attributes


def cached_samples(dataset: Any) -> dict[str, int]:
    """How many objects each container or `functools.cache` of the dataset holds, apart from numbers and text."""
    counts, bounded = {}, _names_near_eviction(dataset)
    for name, value in attributes(dataset):
        if name.partition(".")[2] in bounded:
            continue
        if type(value) is list and any(each is None for each in value[:_MOST_ITEMS]):  # a cache of `[None] * n`
            counts[name] = sum(each is not None for each in value)
        elif issubclass(type(value), dict | list):
            latest: Any = next(reversed(value.values() if isinstance(value, dict) else value), [])
            counts[name] = 0 if isinstance(latest, Number | str) else len(value)
    for cls in map(type, _nested_datasets(dataset)):
        caches = {name: member for name, member in vars(cls).items() if hasattr(type(member), "cache_info")}
        counts |= {f"{cls.__name__}.{name}": cache.cache_info().currsize for name, cache in caches.items()}
    return counts


def _nested_datasets(dataset: Any, depth: int = 3) -> Iterator[Any]:
    """The dataset, and those within a Subset, a ConcatDataset and their like."""
    yield dataset
    for name in ("dataset", "datasets") if depth else ():
        value = getattr(dataset, "__dict__", {}).get(name, [])
        for inner in value[:8] if isinstance(value, list) else [value]:
            yield from _nested_datasets(inner, depth - 1)


def attributes(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Names such as `Photos.paths`, with their values. Those of nested datasets are included."""
    for each in _nested_datasets(dataset):
        for name, value in list(getattr(each, "__dict__", {}).items()):
            yield f"{type(each).__name__}.{name}", value


def _has_own_set_epoch(dataset: Any) -> bool:
    """A library's `set_epoch` does not count, since those share the epoch with their workers."""
    code = getattr(getattr(type(dataset), "set_epoch", None), "__code__", None)
    return code is not None and is_user_code(code.co_filename)


def _shared_generator(loader: Any) -> str | None:
    """A random generator that the dataset uses after `__init__`, and does not seem to seed for each worker."""
    generators = (name for name, value in attributes(loader.dataset) if _is_generator(value))
    name = next((name for name in generators if name.partition(".")[2] in _names_after_init(loader.dataset)), None)
    return name if name and "get_worker_info" not in _reachable_names(loader.dataset, loader.worker_init_fn) else None


def _is_generator(value: Any) -> bool:
    cls = type(value)
    is_numpys = cls.__module__.startswith("numpy.random") and cls.__name__ in ("Generator", "RandomState")
    return is_numpys or cls is random.Random or cls is sys.modules["torch"].Generator


# The dataset's code


def may_shard(loader: Any) -> bool:
    """Whether the code of an iterable dataset, or what it uses, asks which worker it is and how many there are."""
    names = _reachable_names(loader.dataset, loader.worker_init_fn)
    return "apply_sharding" in names or ("num_workers" in names and any("worker_info" in name for name in names))


def _names_after_init(dataset: Any) -> set[str]:
    """The identifiers in the dataset's methods other than `__init__`."""
    return set().union(*_names_by_method(dataset))


def _names_near_eviction(dataset: Any) -> set[str]:
    """The identifiers in methods that check a length and pop. What those fill is a buffer of recent samples."""
    evicting = (names for names in _names_by_method(dataset) if "len" in names and names & {"pop", "popitem"})
    return set().union(*evicting)


def _names_by_method(dataset: Any) -> list[set[str]]:
    classes = [cls for each in _nested_datasets(dataset) for cls in type(each).__mro__]
    methods = [member for cls in classes for name, member in vars(cls).items() if name != "__init__"]
    return [set(_code_names(method.__code__)) for method in methods if type(method) is FunctionType]


def _reachable_names(*roots: Any) -> set[str]:
    """The identifiers in these objects' methods, in their attributes' methods, and in what those call."""
    names: set[str] = set()
    seen: dict[int, Any] = {}
    waiting = deque(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(each := waiting.popleft()) not in seen:
            seen[id(each)] = each
            used = set(_code_names(each.__code__)) if type(each) is FunctionType else set()
            names |= used
            waiting += _referents(each, used)
    return names


def _code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names + code.co_varnames
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_names(constant)


def _referents(value: Any, used: set[str]) -> list[Any]:
    """What `value` refers to. Only `type` and `vars` are used, so that none of the script's code runs."""
    cls = type(value)
    if cls is FunctionType:
        found = [value.__globals__[name] for name in used if name in value.__globals__]
        spaces = [vars(each) for each in found if type(each) is ModuleType]
        found += [space[name] for space in spaces for name in used if name in space]
        with suppress(ValueError):  # an empty cell
            found += [cell.cell_contents for cell in value.__closure__ or ()]
        return [each for each in found if not _is_base_library(each)]
    if cls in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    if issubclass(cls, type):
        return [member for base in value.__mro__ if not _is_base_library(base) for member in vars(base).values()]
    if cls in (list, tuple, dict):
        return list(itertools.islice(value.values() if cls is dict else value, _MOST_ITEMS))
    if cls.__name__ == "partial":
        return [value.func, value.args, value.keywords]
    if _is_base_library(cls) or not cls.__dictoffset__:
        return []
    return [cls, *object.__getattribute__(value, "__dict__").values()]


def _is_base_library(value: Any) -> bool:
    """The standard library, NumPy and torch are not searched: DataLoader names workers whatever the dataset does."""
    module = str(value.__module__ if type(value) is FunctionType or issubclass(type(value), type) else "")
    return module.partition(".")[0] in {"numpy", "torch", *sys.stdlib_module_names} and "datapipes" not in module
