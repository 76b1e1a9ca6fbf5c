"""Applies a plan to a DataLoader. The script's dataset and transforms stay the objects that they were."""

import copy
import itertools
import pkgutil
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, default_collate, get_worker_info
from torch.utils.data.dataloader import _DatasetKind

from loaderbench.profile.fixes.decoding import mended_decoders
from loaderbench.profile.fixes.plan import FILES, SAMPLES, TRANSFORMS, Plan
from loaderbench.profile.fixes.samples import KeptSamples
from loaderbench.profile.fixes.snapshot import Snapshot, differences, generator_states, outline, signature
from loaderbench.profile.fixes.store import Store, room_to_keep
from loaderbench.profile.fixes.transforms import ComposeRunner, Unsuited
from loaderbench.profile.fixes.workers import reuse_memory, use_one_thread

_FEWEST_ENTRIES, _SLACK_BYTES = 4096, 2**20
_LOOK_SHARE, _SOONEST_LOOK_S = 0.01, 0.1  # of the time, for looking at the dataset within an epoch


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
        self._settings = dict(plan.settings)  # those that have not been given up
        self._snapshot: Snapshot | None = None
        self._prefix = " " if store else ""  # of the keys, so that ranks share samples only if their datasets are equal
        self._dataset_id, self._worker_state = 0, list[Any]()  # the latter is what persistent workers started with
        self._epoch: Callable[[], _Epoch | None] = lambda: None  # a weak reference to the latest
        self._uint8, self._has_loaded, self._next_look = plan.fixes.uint8, False, 0.0

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has objects of its own, and takes its own snapshot."""
        return vars(self) | {"_snapshot": None, "_worker_state": [], "_epoch": type(None)}

    def install(self) -> "Mender":
        """From now on, the plan's loader is mended whenever the script iterates over it."""
        cls = pkgutil.resolve_name(self.plan.loader)
        original = cls.__iter__
        cls.__iter__ = wraps(original)(lambda it: self.epoch(it, original) if self._is_planned(it) else original(it))
        return self

    def _is_planned(self, loader: Any) -> bool:
        """Once the loader has been found, its dataset may change, and it may be made anew for each epoch."""
        if getattr(loader._dataset_kind, "mender", None) is self:
            return True
        try:
            found = differences(outline(loader), self.plan.dataset)
            if not found and id(loader.dataset) != self._dataset_id:
                found = differences(signature(loader, Snapshot(loader.dataset)), self.plan.dataset)
                if found and found != self.differences and not self.is_applied:  # at once, since the job may take days
                    self._tell(f"A loader is left as it is: it differs from the profiled one in its {found[0]}.")
        except Exception:  # such as a structure that is too deep
            found = ["class"]
        self.differences = [] if self.is_applied else min(found, self.differences or found, key=len)
        return not found

    def epoch(self, loader: Any, start: Callable[[Any], Any]) -> Any:
        """The iterator for one pass over the loader. `start` is the loader's own `__iter__`."""
        self.begin_epoch(loader)
        adds_workers = loader._dataset_kind.own_workers == 0 < loader.num_workers
        if not (adds_workers or self._settings.get("persistent_workers")):
            return start(loader)
        # Persistent workers have one iterator. A script may begin a second pass within the first, to log some samples.
        if (earlier := self._epoch()) and earlier.batches is loader._iterator:
            if loader._iterator._rcvd_idx < loader._iterator._send_idx:
                loader._iterator = None
            else:
                earlier.batches = iter(())
        epoch = _Epoch(start(loader), partial(self._look_within_epoch, loader, start) if adds_workers else None)
        self._epoch = weakref.ref(epoch)
        return epoch

    def begin_epoch(self, loader: Any) -> None:
        plan, kind = self.plan, _MendedKind(loader._dataset_kind)
        kind.mender, kind.own_workers = self, getattr(loader._dataset_kind, "own_workers", loader.num_workers)
        self.is_applied, self._dataset_id = True, id(loader.dataset)
        self._look_between_epochs(loader)
        if plan.fixes.keep and not self.store:
            # Far more than was estimated must be of no use, such as pictures that the dataset encodes and decodes.
            room = min(
                room_to_keep(plan.memory_mb), 2 * plan.kept_bytes + _SLACK_BYTES if plan.kept_bytes else sys.maxsize
            )
            self.store = Store.for_host(max(_FEWEST_ENTRIES, plan.kept_entries), room, self._tell)
        vars(loader).update(self._settings, _dataset_kind=kind)  # DataLoader refuses to set some after its `__init__`
        if loader.num_workers:
            loader.prefetch_factor = loader.prefetch_factor or 2
        else:
            vars(loader).update(prefetch_factor=None, persistent_workers=False, timeout=0)

    def _has_changed(self, loader: Any) -> bool:
        """Since the last look. If it has, the samples that were kept are dropped."""
        earlier, began = self._snapshot, time.monotonic()
        now = _snapshot_of(loader.dataset)
        self._next_look = began + max(_SOONEST_LOOK_S, (time.monotonic() - began) / _LOOK_SHARE)
        self._snapshot, self._prefix = now or Snapshot(), self._prefix or f"{now and now.digest} "
        has_changed = not now or bool(earlier and earlier.digest != now.digest)
        if has_changed and self.store and self.plan.fixes.keep != FILES:
            self.store.drop("the dataset has changed")
        return has_changed

    def _look_between_epochs(self, loader: Any) -> None:
        """Kept samples, and workers that outlive an epoch, would both hide what the script does to its dataset."""
        has_changed = self._has_changed(loader)
        if not (self._settings.get("persistent_workers") and self._snapshot):
            return
        rest = _snapshot_of(loader.collate_fn, loader.worker_init_fn)
        state: list[Any] = [file.stat().st_mtime_ns for file in map(Path, self.plan.watched_files) if file.exists()]
        state += [rest.digest, generator_states([*self._snapshot.generators, *rest.generators])] if rest else []
        if has_changed or not rest or (self._worker_state and self._worker_state != state):
            self._settings["persistent_workers"], loader._iterator = False, None
            self._tell("Workers start anew in each epoch from here on, since the dataset has changed.")
            if self.store and self.plan.fixes.keep != FILES:
                self.store.drop("the dataset has changed")
        self._worker_state = state

    def _look_within_epoch(self, loader: Any, start: Callable[[Any], Any], epoch: "_Epoch") -> None:
        """A script without workers may change its dataset at any step, and the workers that it was given never know."""
        if time.monotonic() < self._next_look or not self._has_changed(loader):
            return
        self._settings |= {"num_workers": 0, "persistent_workers": False}
        self._tell("The script loads without workers from here on, since it changes its dataset within an epoch.")
        epoch.before_batch, loader._iterator = None, None
        if not isinstance(loader.dataset, IterableDataset):  # a stream cannot go on in another process
            rest, workers = copy.copy(loader), epoch.batches
            vars(rest)["batch_sampler" if loader._auto_collation else "sampler"] = workers._sampler_iter
            workers._sampler_iter = iter(())  # so they finish only the batches that they have begun
            self.begin_epoch(rest)
            epoch.batches = itertools.chain(workers, start(rest))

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


class _Epoch:
    """One pass over a loader, whose batches can be switched to another source."""

    def __init__(self, batches: Any, before_batch: Callable[["_Epoch"], None] | None) -> None:
        self.batches, self.before_batch, self._first = batches, before_batch, batches

    def __iter__(self) -> "_Epoch":
        return self

    def __next__(self) -> Any:
        if self.before_batch:
            self.before_batch(self)
        return next(self.batches)

    def __len__(self) -> int:
        return len(self._first)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_first"), name)


class _MendedKind(int):
    """A DataLoader hands its kind of dataset to every worker, so the mender travels with that."""

    mender: Mender
    own_workers: int  # as the script set them


def _create_fetcher(original: Callable[..., Any], kind: int, *args: Any) -> Any:
    fetcher = original(kind, *args)
    if isinstance(kind, _MendedKind):
        kind.mender.mend_fetcher(fetcher)
    return fetcher


_DatasetKind.create_fetcher = partial(_create_fetcher, _DatasetKind.create_fetcher)  # type: ignore[method-assign]
