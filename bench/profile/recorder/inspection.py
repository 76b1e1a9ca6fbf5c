"""What can be learnt of a loader, its dataset and its process by looking, without drawing on any of them."""

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from loaderbench.profile.recorder.channel import Facts, Settings
from loaderbench.timing import counting

RACED = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
_STANDARD_LIBRARY, _OURS = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])


class Origin(NamedTuple):
    created_at: str
    made_by: str | None
    callers: tuple[str, ...]  # a helper may make several loaders on one line


def origin() -> Origin:
    """The script's line that is running, and the library between it and us."""
    own, libraries = list[str](), []
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        is_base_class = frame.f_code.co_name == "__init__" and hasattr(type(frame.f_locals.get("self")), "__iter__")
        if file.startswith(_OURS) or (is_base_class and not own and _is_loader(frame.f_locals["self"])):
            continue
        if is_users(file):
            own.append(f"{file.removeprefix(os.getcwd() + os.sep)}:{line}")  # noqa: PTH109
        elif not own and frame.f_code.co_name != "wrapper":  # as Lightning puts around every constructor
            libraries.append((str(frame.f_globals.get("__name__")).partition(".")[0], f"{file}:{line}"))
    if not own:  # an installed program
        return Origin(libraries[0][1] if libraries else "?", None, ())
    return Origin(own[0], libraries[-1][0] if libraries else None, tuple(own))


def is_users(file: str) -> bool:
    """Whether this code is the script's own, and not installed."""
    return not ("-packages" in file or file.startswith((_STANDARD_LIBRARY, _OURS, "<frozen")))


def is_called_by_library() -> bool:
    """Whether an installed package, and not the script, has called into the standard library here."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (file for file in files if is_users(file) or ("-packages" in file and not file.startswith(_OURS)))
    return not is_users(next(callers, ""))


def _is_loader(value: object) -> bool:
    return any(cls.__name__ == "DataLoader" for cls in type(value).__mro__)


def unwrapped(loader: Any) -> Any:
    """The loader inside Accelerate's wrapper, or inside our own."""
    while (inner := getattr(loader, "__dict__", {}).get("base_dataloader")) is not None:
        loader = inner
    return loader


def dataset_of(loader: Any) -> Any:
    return getattr(unwrapped(loader), "__dict__", {}).get("dataset")


def own_count(loader: Any) -> counting.Count | None:
    """The function that was given to `watch`."""
    return getattr(loader, "__dict__", {}).get("count_samples")


def settings_of(loader: Any) -> Settings | None:
    inner = unwrapped(loader)
    return {name: getattr(inner, name) for name in RACED} if _is_loader(inner) else None


def describe(loader: Any, facts: Facts) -> None:
    """Fills in what holds as its first batch arrives. By then the script has set up its ranks and threads."""
    torch, inner = sys.modules.get("torch"), unwrapped(loader)
    facts.rank = int(_distributed().get_rank() if _distributed() else os.environ.get("RANK", 0))
    facts.in_background = threading.current_thread() is not threading.main_thread()
    facts.grad_enabled = _is_grad_enabled()
    facts.torch_threads = torch.get_num_threads() if torch else 1
    facts.settings = settings_of(loader)
    if torch and facts.settings:
        facts.is_iterable = isinstance(inner.dataset, torch.utils.data.IterableDataset)
        facts.longest_list = max(_lists(inner.dataset), key=lambda found: found[1], default=None)
        # The length of a user's own batch sampler may shuffle, or take minutes.
        if not facts.is_iterable and type(inner.batch_sampler) is torch.utils.data.BatchSampler:
            facts.epoch_batches = length(inner.batch_sampler)


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _is_grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled()) if "torch" in sys.modules else True


def autograd_position() -> int:
    """Grows whenever autograd records an operation, which tells training from a pass that only reads."""
    read = getattr(sys.modules.get("torch.autograd"), "_get_sequence_nr", None)
    return int(read()) if read else 0


def sampler_order(loader: Any) -> object:
    """What decides the order of a sampler that shuffles by `set_epoch`. None for any other, and in an evaluation."""
    inner = unwrapped(loader)
    batcher = getattr(inner, "batch_sampler", None)
    sampler: Any = getattr(inner if batcher is None else batcher, "sampler", None)
    if getattr(sampler, "shuffle", None) is not True or not _is_grad_enabled():
        return None
    return repr((sampler.epoch, getattr(sampler, "seed", None))) if hasattr(sampler, "epoch") else None


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # iterable datasets refuse in all sorts of ways
        return None


def nested_datasets(dataset: Any, depth: int = 3) -> Iterator[Any]:
    """The dataset, and those within a Subset, a ConcatDataset and their like."""
    yield dataset
    for name in ("dataset", "datasets") if depth else ():
        value = getattr(dataset, "__dict__", {}).get(name, [])
        for inner in value[:8] if isinstance(value, list) else [value]:
            yield from nested_datasets(inner, depth - 1)


def attributes(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Such as `Photos.paths` with its value, of the nested datasets too."""
    for each in nested_datasets(dataset):
        for name, value in list(getattr(each, "__dict__", {}).items()):
            yield f"{type(each).__name__}.{name}", value


def _lists(dataset: Any) -> Iterator[tuple[str, int]]:
    return ((name, len(value)) for name, value in attributes(dataset) if isinstance(value, list | tuple | dict))
