"""Applies a plan to a DataLoader. The script's dataset and transforms stay the objects that they were."""

import pkgutil
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

from torch.utils.data import default_collate, get_worker_info
from torch.utils.data.dataloader import _DatasetKind

from loaderbench.profile.fixes.decoding import mended_decoders
from loaderbench.profile.fixes.plan import FILES, SAMPLES, TRANSFORMS, Plan
from loaderbench.profile.fixes.samples import KeptSamples
from loaderbench.profile.fixes.snapshot import Snapshot, generator_states, outline, signature
from loaderbench.profile.fixes.store import Store, room_to_keep
from loaderbench.profile.fixes.transforms import ComposeRunner, Unsuited
from loaderbench.profile.fixes.workers import reuse_memory, use_one_thread

_FILES_PER_SAMPLE, _FEWEST_ENTRIES = 4, 4096  # for the size of the store's table


def say(message: str) -> None:
    print(f"data fix: {message}", file=sys.stderr, flush=True)


class Mender:
    """Mends the loader that a plan was made for.

    Args:
        plan: What to do.
        tell: Is given a sentence when a part of the plan is given up.
        store: Where things are kept. By default it is made when the first epoch begins.
    """

    def __init__(self, plan: Plan, tell: Callable[[str], object] = say, store: Store | None = None) -> None:
        self.plan, self.store, self._tell = plan, store, tell
        self.is_applied = False
        self.differences: list[str] | None = None  # between the plan's dataset and the most similar of the others
        self._snapshot: Snapshot | None = None
        self._prefix = " " if store else ""  # of the keys, so that ranks share samples only if their datasets are equal
        self._worker_state: Any = None  # what persistent workers were started with
        self._uint8, self._may_persist, self._has_loaded = plan.fixes.uint8, True, False

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has objects of its own, and takes its own snapshot."""
        return vars(self) | {"_snapshot": None, "_worker_state": None}

    def install(self) -> "Mender":
        """From now on, the plan's loader is mended whenever the script iterates over it."""
        cls = pkgutil.resolve_name(self.plan.loader)
        original = cls.__iter__

        @wraps(original)
        def mended(loader: Any) -> Any:
            if self._is_planned(loader):
                self.begin_epoch(loader)
            return original(loader)

        cls.__iter__ = mended
        return self

    def begin_epoch(self, loader: Any) -> None:
        fixes, settings = self.plan.fixes, dict(self.plan.settings)
        if settings.get("persistent_workers") or fixes.keep in (SAMPLES, TRANSFORMS) or fixes.uint8:
            self._look_for_change(loader)
        if not self._may_persist:
            settings["persistent_workers"], loader._iterator = False, None
        if fixes.keep and not self.store:
            length = len(loader.dataset) if hasattr(loader.dataset, "__len__") else 0
            entries = max(_FEWEST_ENTRIES, length * (_FILES_PER_SAMPLE if fixes.keep == FILES else 1))
            self.store = Store.for_host(entries, room_to_keep(self.plan.memory_mb), self._tell)
        if settings.get("num_workers") and loader.prefetch_factor is None:
            settings.setdefault("prefetch_factor", 2)
        elif settings.get("num_workers") == 0:
            settings |= {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
        kind = _MendedKind(loader._dataset_kind)
        kind.mender, self.is_applied = self, True
        vars(loader).update(settings, _dataset_kind=kind)  # DataLoader refuses to set some after its `__init__`

    def _is_planned(self, loader: Any) -> bool:
        """Once the loader has been found, its dataset may change, and it may be made anew for each epoch."""
        if getattr(loader._dataset_kind, "mender", None) is self:
            return True
        differences = self._differing(outline(loader))
        if not (differences or self.is_applied):
            differences = self._differing(signature(loader, _snapshot_of(loader.dataset) or Snapshot()))
        self.differences = min(differences, self.differences or differences, key=len)
        return not differences

    def _differing(self, checksums: dict[str, str]) -> list[str]:
        return [name for name, checksum in checksums.items() if checksum not in self.plan.dataset.get(name, "").split()]

    def _look_for_change(self, loader: Any) -> None:
        """Kept samples, and workers that outlive an epoch, would both hide what the script does to its dataset."""
        earlier, now = self._snapshot, _snapshot_of(loader.dataset)
        self._snapshot, self._prefix = now or Snapshot(), self._prefix or f"{now and now.digest} "
        has_changed = not now or (earlier and earlier.digest != now.digest)
        if has_changed and self.store and self.plan.fixes.keep != FILES:
            self.store.drop("the dataset has changed")
        if self.plan.settings.get("persistent_workers") and self._may_persist:
            rest = _snapshot_of(loader.collate_fn, loader.worker_init_fn)
            state = now and rest and (rest.digest, generator_states([*now.generators, *rest.generators]))
            if has_changed or not state or (self._worker_state and self._worker_state != state):
                self._may_persist = False
                self._tell("Workers start anew in each epoch from here on, since the dataset has changed.")
            self._worker_state = state

    def mend_fetcher(self, fetcher: Any) -> None:
        """Called where batches are made: in each worker, or in the script's process."""
        if get_worker_info() and self.plan.fixes.one_thread:
            use_one_thread()
        if get_worker_info() and self.plan.fixes.allocator:
            reuse_memory()
        fetcher.fetch = partial(self._fetch, fetcher)

    def _fetch(self, fetcher: Any, indices: Any) -> Any:
        fixes, plainly = self.plan.fixes, partial(type(fetcher).fetch, fetcher, indices)
        keeps = fixes.keep in (SAMPLES, TRANSFORMS) and self.store and not self.store.is_dropped
        uint8 = self._uint8 and bool(get_worker_info()) and fetcher.collate_fn is default_collate
        with mended_decoders(fixes, self.store):
            if not (keeps or uint8):
                return plainly()
            try:
                return self._fetch_mended(fetcher, indices, bool(keeps), uint8)
            except (Exception, Unsuited) as error:
                reason = str(error) if isinstance(error, Unsuited) else f"it led to a {type(error).__name__}"
            batch = plainly()  # if the error is the dataset's own, it is raised here
        self._uint8 = False
        if self.store and keeps:
            self.store.drop(reason)
        else:
            self._tell(f"A worker converts each picture by itself from here on, since {reason}.")
        return batch

    def _fetch_mended(self, fetcher: Any, indices: Any, keeps: bool, uint8: bool) -> Any:
        fixes, dataset = self.plan.fixes, fetcher.dataset
        snapshot = self._snapshot = self._snapshot or Snapshot(dataset)
        runner = ComposeRunner(snapshot.composes, fixes.kept_steps, uint8)
        if keeps and self.store:
            cutter = runner if fixes.keep == TRANSFORMS else None
            fetcher.dataset = KeptSamples(dataset, self.store, self._prefix, snapshot.generators, cutter)
        try:
            with runner.in_place(len(indices)) if fixes.keep != SAMPLES else nullcontext():
                batch = type(fetcher).fetch(fetcher, indices)
        finally:
            fetcher.dataset = dataset
        if not (self._has_loaded or get_worker_info()):  # a file that the dataset opens on first use is no change
            self._snapshot, self._has_loaded = Snapshot(dataset), True
        return batch


def _snapshot_of(*roots: Any) -> Snapshot | None:
    try:
        return Snapshot(*roots)
    except Exception:  # such as a structure that is too deep
        return None


class _MendedKind(int):
    """A DataLoader hands its kind of dataset to every worker, so the mender travels with that."""

    mender: Mender


def _create_fetcher(original: Callable[..., Any], kind: int, *args: Any) -> Any:
    fetcher = original(kind, *args)
    if isinstance(kind, _MendedKind):
        kind.mender.mend_fetcher(fetcher)
    return fetcher


_DatasetKind.create_fetcher = partial(_create_fetcher, _DatasetKind.create_fetcher)  # type: ignore[method-assign]
