"""Which fixes are safe for a loader. They are tried in forks that pass for workers, and leave the script as it is."""

import gc
import hashlib
import importlib.util
import itertools
import math
import multiprocessing
import os
import pickle
import random
import re
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import BatchSampler, IterableDataset, default_collate
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _DatasetKind

from loaderbench.profile.fixes.decoding import mended_decoders
from loaderbench.profile.fixes.mender import Mender
from loaderbench.profile.fixes.offer import Offer
from loaderbench.profile.fixes.plan import FILES, SAMPLES, TRANSFORMS, Fixes, Plan
from loaderbench.profile.fixes.randomness import RandomnessProbe
from loaderbench.profile.fixes.samples import load_samples
from loaderbench.profile.fixes.snapshot import Snapshot, signature, steps_of
from loaderbench.profile.fixes.store import Store, frozen, room_to_keep
from loaderbench.profile.fixes.transforms import ComposeRunner, Unfinished, Unsuited, pointwise_start, wrapped

T = TypeVar("T")

_PASS_S, _FEWEST, _MOST = 0.15, 4, 1024  # the samples that are examined and compared: their time, and their number
_FILL_S, _MOST_KEPT, _FILL_BYTES = 1.5, 2**16, 2**30  # for the samples that the race keeps
_TIMEOUT_S = 120
_FAULT_S, _NOTABLE = 1e-6, 0.03  # a page fault's cost, and the share of the time from which a fix is worth a run
_FEWEST_RECAPTURES, _MOST_WATCHED = 5, 20
_MOST_PIXEL_DIFFERENCE = 8  # beyond which it is another picture, as when the dataset cuts out a box


class UnsafeFix(Exception):
    """The message says why, to follow "since"."""


@dataclass(frozen=True)
class KeptPart:
    """Some of the dataset, kept for the race."""

    store: Store
    batches: list[list[Any]]  # of indices
    can_regroup: bool = True  # False for a batch sampler of the script's, which may put like with like

    def mixed_into(self, batches: Iterator[list[Any]], share: float) -> Iterator[list[Any]]:
        """These batches, of which that share of the samples is a kept one, as it would be over the whole dataset."""
        indices = list(itertools.chain(*self.batches))
        kept, kept_batches, is_kept, owed = itertools.cycle(indices), itertools.cycle(self.batches), set(indices), 0.0
        patience = itertools.count(1)  # a sampler may have nothing else to give
        others = (each for batch in batches for each in batch if each not in is_kept or not next(patience) % _MOST)
        for batch in batches:
            mixed = []
            for _ in batch if self.can_regroup else [0]:
                is_due, owed = divmod(owed + share, 1)
                if self.can_regroup:
                    mixed.append(next(kept if is_due else others))
                else:
                    mixed = next(kept_batches) if is_due else batch
            yield mixed


class Audit:
    """Finds the fixes that are safe for one loader, and compares each with the script's own batches.

    Args:
        loader: The script's.
        fresh: Its next batches of indices.
        memory_mb: As in `Plan`.
    """

    def __init__(self, loader: Any, fresh: Iterator[Any], memory_mb: float | None) -> None:
        self._loader, self._fresh, self._room = loader, fresh, room_to_keep(memory_mb)
        self._is_indexed = loader._auto_collation and not isinstance(loader.dataset, IterableDataset)
        self._verified: set[Fixes] = set()
        self.kept: dict[str, KeptPart] = {}

    def offer(self) -> Offer:
        cls = next(cls for cls in type(self._loader).__mro__ if "__iter__" in vars(cls))
        offer = Offer(f"{cls.__module__}:{cls.__name__}", room=self._room)
        try:
            snapshot = Snapshot(self._loader.dataset)
            offer = replace(offer, dataset=signature(self._loader, snapshot), digest=snapshot.digest)
            offer = replace(offer, watched_files=self._in_worker(partial(self._read_once, self._batches[0])))
            own = self._own_batches
            offer = self._in_worker(partial(self._examine, offer, self._batches))
            offer = replace(offer, is_random=offer.is_random or own != self._in_worker(self._digests, seed=1))
        except Exception as error:
            return replace(offer, declined=[f"No fix to the pipeline was tried, since {_reason(error)}."])
        return self._with_sizes(offer)

    def verify(self, fixes: Fixes) -> None:
        """Raises `UnsafeFix` unless the batches are the same, bit for bit, when first made and when made again."""
        exact = replace(fixes, reduced_size=0)
        if exact not in self._verified and self._in_worker(partial(self._digests, exact)) != self._own_batches:
            raise UnsafeFix("the batches would differ")
        self._verified.add(exact)

    @cached_property
    def copies_generator(self) -> bool:
        """Whether workers with different seeds would draw the same numbers from a generator of the dataset's own."""

        def states() -> list[Any]:
            return RandomnessProbe(self._loader.dataset).own_draws(lambda: self._fetcher().fetch(batch))

        batch = self._batches[0]
        first = self._in_worker(states)
        return bool(first) and any(state in first for state in self._in_worker(states, seed=1))

    @cached_property
    def works_in_place(self) -> bool:
        """Whether loading changes the dataset's arrays again and again, so that it matters how long a worker lives."""

        def changes() -> bool:
            fetcher, arrays = self._fetcher(), []
            for _ in range(3):
                for batch in batches:
                    fetcher.fetch(batch)
                arrays.append(Snapshot(self._loader.dataset).arrays)
            return arrays[0] != arrays[1] or arrays[1] != arrays[2]

        batches = self._batches
        return self._is_indexed and self._in_worker(changes)

    def _read_once(self, batch: Any) -> list[str]:
        """The files that a worker reads for its first batch, and not when it makes that batch again."""
        fetcher, opened = self._fetcher(), list[list[Any]]()
        sys.addaudithook(lambda event, arguments: opened[-1].append(arguments[0]) if event == "open" else None)
        for _ in range(2):
            opened.append([])
            fetcher.fetch(batch)
        first, again = ({os.fsdecode(it) for it in each if not isinstance(it, int)} for each in opened)
        once = sorted(path for path in first - again if not re.search(r"^/(proc|sys|dev)/|-packages/|\.pyc?$", path))
        return once[:_MOST_WATCHED] if self._is_indexed else []

    # The samples that are compared

    @cached_property
    def _batches(self) -> list[Any]:
        """As many as load in a moment. Of a slow dataset, a part of one batch."""
        batches = list(itertools.islice(self._fresh, 1))
        size = len(batches[0]) if self._loader._auto_collation else 1
        trial = batches[0][:_FEWEST] if self._loader._auto_collation else batches[0]

        def seconds() -> float:
            fetcher = self._fetcher()
            fetcher.fetch(trial)
            began = time.monotonic()
            fetcher.fetch(trial)
            return (time.monotonic() - began) / min(size, _FEWEST)

        count = min(_MOST, max(_FEWEST, round(_PASS_S / max(self._in_worker(seconds), 1e-6))))
        if count < size:
            return [batches[0][:count]]
        return batches + list(itertools.islice(self._fresh, count // size - 1))

    @cached_property
    def _own_batches(self) -> list[bytes]:
        self._batches  # noqa: B018 (chosen before the forks)
        if (own := self._in_worker(self._digests)) != self._in_worker(self._digests):
            raise UnsafeFix("the script's own batches differ under equal seeds, so nothing can be compared with them")
        return own

    def _digests(self, fixes: Fixes | None = None) -> list[bytes]:
        """Of two passes. The second halves the batches, since a sample may depend on the rest of its batch."""
        problems: list[str] = []
        fetcher = self._fetcher(fixes, Store.create(4 * _MOST, _FILL_BYTES, problems.append), problems.append)
        again = self._batches
        if self._is_indexed:
            again = [half for batch in again for half in (batch[1::2], batch[::2]) if half]
        vars(random)["_urandom"] = random.Random(random.getstate()[1][1]).randbytes  # which seeds `default_rng()`
        # Unpickling is what the script's process does with a worker's batch.
        batches = (pickle.loads(frozen(fetcher.fetch(batch))) for batch in [*self._batches, *again])
        digests = [hashlib.sha256(frozen(batch)).digest() for batch in batches]
        if problems:
            raise UnsafeFix(problems[0].partition("since ")[2].partition(".")[0])
        return digests

    def _fetcher(
        self, fixes: Fixes | None = None, store: Store | None = None, tell: Callable[[str], object] = repr
    ) -> Any:
        loader = self._loader
        if fixes:
            Mender(Plan("", {}, {}, fixes), tell, store).begin_epoch(loader)
        kind, is_batched = loader._dataset_kind, loader._auto_collation
        return _DatasetKind.create_fetcher(kind, loader.dataset, is_batched, loader.collate_fn, False)

    # What is offered

    def _examine(self, offer: Offer, batches: list[Any]) -> Offer:
        """Runs in a worker. Whatever is offered to be kept has the size 0 so far."""
        cheaper, jpeg_sides = self._costs(batches)
        probe = RandomnessProbe(self._loader.dataset)
        # Other seeds would show neither a rare augmentation nor a generator of the dataset's own.
        offer = replace(offer, is_random=probe.keeps_drawing(partial(self._fetcher().fetch, batches[0])))
        if not self._is_indexed:
            declined = ["Nothing is kept, since the loader does not ask for its samples one by one, by their index."]
            return replace(offer, cheaper=cheaper, declined=declined)
        dataset, indices = self._loader.dataset, list(itertools.chain(*batches))
        keeps, declined = {}, []
        if doubt := probe.doubt(lambda: load_samples(dataset, indices)):
            declined.append(f"The dataset's samples are not kept whole, since {doubt}.")
        else:
            keeps[SAMPLES] = 0
        runner = ComposeRunner(Snapshot(dataset).composes, 0, uint8=False)
        if inputs := _compose_inputs(runner, dataset, indices[: 4 * _FEWEST]):
            steps = steps_of(runner.composes[inputs[0].number])
            kept_steps = min(_fixed_steps(probe, runner, inputs, number) for number in {it.number for it in inputs})
            cutter = ComposeRunner(runner.composes, kept_steps, uint8=False)
            if doubt := probe.doubt(lambda: _compose_inputs(cutter, dataset, indices)):
                declined.append(f"The results of its first transforms are not kept, since {doubt}.")
            else:
                keeps[TRANSFORMS] = 0
                last_kept = type(steps[kept_steps - 1]).__name__ if kept_steps else None
                offer = replace(offer, kept_steps=kept_steps, last_kept=last_kept)
            if self._loader.collate_fn is default_collate and pointwise_start(steps) < len(steps):
                cheaper.insert(0, "uint8")
            if (size := _needed_side(steps)) and max(jpeg_sides, default=0) >= 2 * size:
                offer = self._with_reduced(offer, size, runner, inputs, indices[: 4 * _FEWEST])
        return replace(offer, keeps=keeps, cheaper=cheaper, declined=declined)

    def _costs(self, batches: list[Any]) -> tuple[list[str], list[int]]:
        """The cheaper ways that might gain, and the short sides of the JPEGs that Pillow decoded."""
        fetcher, sides = self._fetcher(), []

        def load(original: Callable[..., Any], image: Any) -> Any:
            sides.extend([min(image.size)] * bool(image.tile and image.format == "JPEG"))
            return original(image)

        fetcher.collate_fn = bool
        with ExitStack() as stack:
            if "PIL" in sys.modules:
                stack.enter_context(wrapped(importlib.import_module("PIL.ImageFile").ImageFile, "load", load))
            fetcher.fetch(batches[0])
        faults, own_s, all_s = _page_faults(), time.thread_time(), time.process_time()
        for batch in batches:
            fetcher.fetch(batch)
        faults, own_s, all_s = _page_faults() - faults, time.thread_time() - own_s, time.process_time() - all_s
        is_worth = {
            "one_thread": all_s - own_s > _NOTABLE * all_s and threading.active_count() == 1,
            "allocator": faults * _FAULT_S > _NOTABLE * all_s,
            "fast_decoder": sides and importlib.util.find_spec("simplejpeg"),
        }
        return [name for name, worth in is_worth.items() if worth], sides

    def _with_reduced(self, offer: Offer, size: int, runner: ComposeRunner, whole: list[Any], some: list[Any]) -> Offer:
        """Only if nothing else in a sample, such as a box or a size, follows from the picture's size."""
        others: list[list[bytes]] = [[], []]
        _compose_inputs(runner, self._loader.dataset, some, others[0])
        with mended_decoders(Fixes(reduced_size=size), None):
            reduced = _compose_inputs(runner, self._loader.dataset, some, others[1])
        if others[0] != others[1] or not all(hasattr(each.value, "draft") for each in whole):
            return offer
        differences = []
        for before, after in zip(whole, reduced, strict=True):
            target = tuple(round(side * size / min(before.value.size)) for side in before.value.size)
            a, b = (np.asarray(each.value.convert("RGB").resize(target, 2), float) for each in (before, after))
            differences.append(np.abs(a - b).mean())
        is_smaller = any(before.value.size != after.value.size for before, after in zip(whole, reduced, strict=True))
        if not is_smaller or np.mean(differences) > _MOST_PIXEL_DIFFERENCE:
            return offer
        return replace(offer, reduced_size=size, pixel_difference=float(np.mean(differences)))

    def _with_sizes(self, offer: Offer) -> Offer:
        """Keeps a part of the dataset in each safe way. Decoded files are the last resort, being the largest."""
        keeps, declined = dict[str, int](), list(offer.declined)
        for keep in [*offer.keeps, FILES] if self._is_indexed else ():
            if keep == FILES and keeps:
                break
            fixes = Fixes(keep, offer.kept_steps if keep == TRANSFORMS else 0)
            try:
                self.verify(fixes)
                size, entries = self._fill(keep, fixes)
                keeps |= {keep: size} if size else {}
                offer = replace(offer, entries=entries)
            except Exception as error:
                declined.append(f"The dataset's {keep} are not kept, since {_reason(error)}.")
        return replace(offer, keeps=keeps, declined=declined)

    def _fill(self, keep: str, fixes: Fixes) -> tuple[int, int]:
        """Returns the bytes and the entries that the whole dataset would take."""
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        store, length = Store.create(_MOST_KEPT, min(self._room // ranks, _FILL_BYTES), repr), len(self._loader.dataset)
        batches, wanted = [], dict[Any, None]()
        for batch in itertools.islice(self._fresh, min(length, _MOST_KEPT) // len(self._batches[0]) + 1):
            if len(wanted) < min(length, _MOST_KEPT):
                batches.append(batch)
                wanted |= dict.fromkeys(batch)

        def fill() -> tuple[int, int, int]:
            fetcher, deadline, found = self._fetcher(fixes, store), time.monotonic() + _FILL_S, list[bool]()
            fetcher.collate_fn, count, again = bool, 0, 0

            def get(original: Callable[[str], bytes | None], key: str) -> bytes | None:
                found.append(bool(value := original(key)))
                return value

            with wrapped(store, "get", get):
                for index in wanted:
                    before = len(found)
                    fetcher.fetch([index])
                    if store.is_full:
                        break
                    count, again = count + 1, again + (len(found) > before and all(found[before:]))
                    if count >= _FEWEST and time.monotonic() > deadline:
                        break
            return count, again, len(found)

        count, again, lookups = self._in_worker(fill)
        if store.is_dropped:
            raise UnsafeFix("some of them turned out to vary")
        if not count:
            raise UnsafeFix("not even one fits into the memory that is allowed")
        store.stop_growing()
        filled = set(itertools.islice(wanted, count))
        # Of a batch that was filled only in part, that part is repeated.
        parts = (([each for each in batch if each in filled], len(batch)) for batch in batches)
        batches = [(part * size)[:size] for part, size in itertools.takewhile(lambda each: each[0], parts)]
        self.kept[keep] = KeptPart(store, batches, type(self._loader.batch_sampler) is BatchSampler)
        entries = math.ceil(lookups / count * length)
        if again < _FEWEST_RECAPTURES or list(wanted) == sorted(wanted):
            return math.ceil(store.size / count * length), entries
        # Samples share files. In a random order, how often one is met again tells how many there are.
        files = distinct = count - again
        while files < length and files * (1 - math.exp(-count / files)) < distinct - 0.5:
            files = math.ceil(1.02 * files)
        return math.ceil(store.size / distinct * files), entries

    def _in_worker(self, work: Callable[[], T], seed: int = 0) -> T:
        context, loader = multiprocessing.get_context("fork"), self._loader
        receiver, sender = context.Pipe(duplex=False)

        def run() -> None:
            try:
                gc.disable()  # collecting a tensor of the GPU's would abort a fork
                torch.set_num_threads(1)
                for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                    set_seed(seed)
                info: Any = SimpleNamespace(id=0, num_workers=1, seed=seed, dataset=loader.dataset, rng=None)
                worker._worker_info = info
                if loader.worker_init_fn:
                    loader.worker_init_fn(0)
                sender.send((work(), None))
            except BaseException as error:
                sender.send((None, _reason(error)))

        process = context.Process(target=run)
        process.start()
        sender.close()
        try:
            result, error = receiver.recv() if receiver.poll(_TIMEOUT_S) else (None, "the dataset hangs in a worker")
        except EOFError:
            result, error = None, "the dataset crashes in a worker"
        process.kill()
        process.join()
        if error:
            raise UnsafeFix(error)
        return result  # type: ignore[return-value]


def _reason(error: BaseException) -> str:
    """Without the script's own message, which may quote a secret."""
    return str(error) if isinstance(error, UnsafeFix | Unsuited) else f"trying it raised {type(error).__name__}"


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _compose_inputs(
    runner: ComposeRunner, dataset: Any, indices: list[Any], others: list[bytes] | None = None
) -> list[Unfinished]:
    """What the runner's Composes have made where it cuts them. Nothing if the dataset works on their results.

    Args:
        runner: Cuts the Composes.
        dataset: The script's.
        indices: Of the samples to load.
        others: Is given the rest of each sample.
    """
    found: list[Unfinished] = []

    def note(_: Any, part: Unfinished) -> tuple[Any, ...]:
        found.append(part)
        runner.open -= 1
        return bool, ()

    runner.cutting, runner.open = True, 0
    try:
        with runner.in_place(len(indices)), wrapped(Unfinished, "__reduce__", note):
            rest = list(map(frozen, load_samples(dataset, indices)))
    except (Exception, Unsuited):
        return []
    if others is not None:
        others += rest
    return found


def _fixed_steps(probe: RandomnessProbe, runner: ComposeRunner, inputs: list[Unfinished], number: int) -> int:
    """How many of a Compose's transforms come before its first random one, or before its final conversion."""
    steps, values = steps_of(runner.composes[number]), [each.value for each in inputs if each.number == number]
    count = 0
    for step in steps[: pointwise_start(steps)]:
        results: list[Any] = []
        # RandomCrop draws nothing for a picture of just its size, so the name counts too.
        if "Rand" in type(step).__name__ or probe.doubt(partial(results.extend, map(step, values))):
            break
        values, count = results, count + 1
    return pointwise_start(steps[:count])  # floats take four times the memory, and save little


def _needed_side(steps: list[Any]) -> int:
    """The short side beyond which a Compose's first transform throws detail away, or 0."""
    name, size = type(steps[0]).__name__ if steps else "", getattr(steps[0], "size", None) if steps else None
    if name not in ("Resize", "RandomResizedCrop") or not size:
        return 0
    side = size if isinstance(size, int) else max(size)
    return math.ceil(side / math.sqrt(min(getattr(steps[0], "scale", [1]))))
