"""The recorder's entry point: it wraps loaders and backward passes, and keeps its own errors from the script."""

import atexit
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from loaderbench.profile.fixes.plan import Plan
from loaderbench.profile.recorder import channel, function_loader, guard, inspection, setting_sources
from loaderbench.profile.recorder.applying import Applier
from loaderbench.profile.recorder.channel import FOLDER_VARIABLE, Control, Flag, LoaderFacts, Role
from loaderbench.profile.recorder.early_stop import EarlyStop
from loaderbench.profile.recorder.file_ops import FileHooks, FileOp
from loaderbench.profile.recorder.inspection import CallSite
from loaderbench.profile.recorder.meter import BackwardPasses, LoaderPass, Meter
from loaderbench.profile.recorder.patching import AnyCallable, ImportWatcher, Patches, process_config
from loaderbench.profile.recorder.sampler import Sampler
from loaderbench.profile.recorder.stages import BatchTimer

T = TypeVar("T")

# These classes and their subclasses are timed. Where one loader wraps another, only the outer one is.
_LOADERS = (
    "torch.utils.data.dataloader:DataLoader",
    "torchdata.nodes.loader:Loader",
    "accelerate.data_loader:DataLoaderShard",
    "accelerate.data_loader:DataLoaderDispatcher",
    "grain._src.python.data_loader:DataLoader",
    "grain._src.python.dataset.dataset:IterDataset",
    "grain._src.python.dataset.dataset:MapDataset",
    "tensorflow.python.data.ops.dataset_ops:DatasetV2",
    "loaderbench.profile.recorder.watched:Watched",
)
_FETCHERS = (
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch",
)
_BACKWARD, _REPLAY = "torch.autograd:_engine_run_backward", "torch.cuda.graphs:CUDAGraph.replay"
_COPY = "accelerate.data_loader:send_to_device"
_PARSE = "argparse:ArgumentParser.parse_known_args"
_MOST_PER_LINE = 8  # further loaders of one line share a meter


def start_from_environment() -> None:
    Recorder(Path(os.environ[FOLDER_VARIABLE])).start(whole_process=True)


class _WeakMap(Generic[T]):
    """Like `WeakKeyDictionary`, but by identity, so that the keys need not be hashable."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, owner: object) -> T | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else None

    def set(self, owner: object, value: T) -> None:
        entries, key = self._entries, id(owner)
        entries[key] = weakref.ref(owner, lambda _: entries.pop(key, None)), value

    def pop(self, owner: object) -> None:
        self._entries.pop(id(owner), None)

    def items(self) -> list[tuple[Any, T]]:
        return [(owner, value) for ref, value in list(self._entries.values()) if (owner := ref()) is not None]


class _ThreadState(threading.local):
    key: str | None = None  # of the loader whose code this thread is running
    meter: Meter | None = None  # from which this thread is waiting for a batch
    fetching: bool = False  # it is in torch's fetcher, which a dataset may enter again for a loader of its own
    guarding: bool = False  # it is in the guard, whose own file operations are not the script's


class Recorder:
    """Records one process's loaders into the scratch folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_on, self._whole_process = folder, False, False
        self._control, self._patches, self._inside = Control(folder), Patches(), _ThreadState()
        self._files = FileHooks(self._control, self._file_op)
        self._sites: _WeakMap[CallSite] = _WeakMap()  # by loader
        self._places: set[str] = set()  # at which loaders were made
        self._inherited: list[object] = []
        self._on_backward: Callable[[Any], bool] = self._note_backward
        self._applier = Applier(self._control, Plan.of(plan)) if (plan := self._control.options.plan) else None
        self._reset()

    def _reset(self) -> None:
        self._meters: dict[tuple[object, ...], list[Meter]] = {}
        self._meter_of: _WeakMap[Meter] = _WeakMap()  # by loader
        self._epochs: _WeakMap[LoaderPass] = _WeakMap()  # by iterator
        self._fetcher_keys: _WeakMap[str] = _WeakMap()  # since a loader may hand its iterator to another thread
        self._timers: dict[str, BatchTimer] = {}
        self._backward_passes, self._early_stop = BackwardPasses(), None
        if self._control.options.steps and not self._is_racing():
            self._early_stop = EarlyStop(
                self._control,
                self._backward_passes,
                lambda: [epoch for _, epoch in self._epochs.items()],
                lambda name: any(channel.is_at(place, name) for place in list(self._places)),
            )
        hidden = self._early_stop.stopper.own_threads if self._early_stop else set()
        self._sampler = Sampler(self._control, self._worker_key, hidden)

    def start(self, whole_process: bool = False) -> None:
        """`whole_process` is set under the command, which may stop this process, and not in a `Profiler` block."""
        self._is_on, self._whole_process, self._imports = True, whole_process, ImportWatcher()
        for target in _LOADERS:
            self._when_there(target, lambda module, name: self._watch_with_subclasses(getattr(module, name)))
        wrappers: dict[str, AnyCallable] = {_BACKWARD: self._backward, _REPLAY: self._replay, _COPY: self._copy}
        wrappers |= dict.fromkeys(_FETCHERS, self._fetch)
        wrappers[_PARSE] = setting_sources.note_options
        for target, around in wrappers.items():
            self._when_there(target, partial(self._patches.wrap, around=around))
        self._files.install(self._patches, self._when_there)
        function_loader.install(self._control.options.loader, self._places.add)
        if self._applier:
            self._when_there(f"{self._applier.module}:__name__", self._applier.install)
        # Tell torch.compile to skip these wrappers, or it would compile them as if they were the script's.
        self._when_there("torch._dynamo.trace_rules:add", lambda module, _: module.add("loaderbench"))
        self._when_there("torch._dynamo:disable", self._hide_from_compiler)
        for library in ("numpy", "torch"):  # other programs of the job, such as a launcher's helpers, get no thread
            self._imports.when_imported(library, lambda _: self._safely(self._sampler.start))
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self.flush)
        self._start_stopper()

    def stop(self) -> None:
        self.flush()
        self._is_on = False
        self._imports.close()
        self._files.remove()
        with suppress(AttributeError):  # a library has already removed a patch
            self._patches.undo()
        self._reset()
        atexit.unregister(self.flush)

    def _start_stopper(self) -> None:
        if self._early_stop and self._whole_process:
            self._early_stop.stopper.start()

    def flush(self) -> None:
        """Ends the sampling of stacks, and publishes all that is held back."""
        self._sampler.stop()
        for timer in list(self._timers.values()):
            self._safely(timer.publish)
        for meter in self._all_meters():
            self._safely(meter.publish_steps)

    def _all_meters(self) -> Iterator[Meter]:
        return itertools.chain(*list(self._meters.values()))

    def _is_racing(self) -> bool:
        return self._control.is_set(Flag.RACING)

    def _after_fork(self) -> None:
        # The parent's state is kept alive, since a forked child must not free its CUDA events.
        self._inherited += [self._meters, self._epochs, self._early_stop, self._backward_passes, self._sampler]
        self._inside.meter, self._inside.fetching, parents = None, False, self._sampler
        parents.release()
        self._reset()
        self._start_stopper()
        if parents.was_started:
            self._safely(self._sampler.start)

    def _safely(self, action: Callable[..., T], *args: Any) -> T | None:
        if not self._is_on:
            return None
        try:
            return action(*args)
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        """After an error of ours, a watched job goes on. Under `--steps` or `--try` it stops, as nothing guards it."""
        self._control.report(error)
        if self._early_stop and self._whole_process:
            self._early_stop.stopper.park()
        self._is_on = False

    # Putting the wrappers in place

    def _when_there(self, target: str, patch: Callable[[Any, str], None]) -> None:
        """Calls `patch(owner, attribute)` once the module of "module:Class.attribute" has been imported."""
        name, _, path = target.partition(":")
        *owners, attribute = path.split(".")

        def imported(module: ModuleType) -> None:
            with suppress(AttributeError, TypeError):  # another version of the library
                patch(reduce(getattr, owners, module), attribute)

        self._imports.when_imported(name, partial(self._safely, imported))

    def _hide_from_compiler(self, dynamo: Any, _: str) -> None:
        """A compiled step may run the backward pass. torch.compile would then look at whatever the recorder calls."""
        self._on_backward = dynamo.disable(self._note_backward)

    def _watch_with_subclasses(self, base: type[Any]) -> None:
        original = vars(base).get("__init_subclass__")

        def subclassed(cls: Any, /, **options: Any) -> None:
            (original.__get__(None, cls) if original else super(base, cls).__init_subclass__)(**options)
            self._safely(self._watch_class, cls)

        self._patches.set(base, "__init_subclass__", classmethod(subclassed))
        self._watch_class(base)

    def _watch_class(self, cls: type) -> None:
        for name, around in (("__init__", self._init), ("__iter__", self._iter)):
            # Do not add a method that is inherited from a watched class: libraries check where it is defined.
            if not any(self._patches.has(base, name) for base in _up_to_definition(cls, name)):
                self._patches.wrap(cls, name, around)
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            self._watch_class(subclass)

    # The wrappers

    def _init(self, original: AnyCallable, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._safely(self._note_call_site, loader)
        self._safely(self._let_go, loader)

    def _iter(self, original: AnyCallable, loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_racing():  # the race's loaders are not recorded
            return original(loader, *args, **kwargs)
        outer = self._inside.key or self._worker_key()
        meter = None if outer else self._safely(self._meter, loader)
        if meter and any(key == meter.key for key, _ in list(self._sampler.loading.values())):
            outer, meter = meter.key, None  # the loader's own `__iter__` has started this thread, and waits for it
        began = meter and self._safely(meter.clock.mark)
        key = meter.key if meter else outer
        # Workers learn their loader's key from this dict, which multiprocessing hands on under fork and spawn alike.
        config, before = process_config(), (self._inside.key, self._worker_key())
        self._inside.key = config[self._folder] = key
        try:
            iterator = original(loader, *args, **kwargs)
        finally:
            self._inside.key, config[self._folder] = before
        if self._applier:
            self._safely(self._applier.publish)
        if key and (fetcher := getattr(iterator, "__dict__", {}).get("_dataset_fetcher")):
            self._safely(self._fetcher_keys.set, fetcher, key)
        if self._early_stop and hasattr(iterator, "_shutdown_workers"):
            self._safely(self._early_stop.stopper.iterators.add, iterator)
        watched = meter and self._safely(self._open, meter, loader, iterator, began)
        return iterator if watched is None else watched

    def _next(self, original: AnyCallable, iterator: Any) -> Any:
        epoch = self._epochs.get(iterator)
        if epoch is None or self._inside.key or not self._is_on:
            return original(iterator)
        meter, early_stop = epoch.meter, self._early_stop
        self._safely(meter.ask, epoch)
        if early_stop:
            self._safely(early_stop.before_batch, epoch)
        self._inside.key, self._inside.meter = meter.key, meter
        loading, thread = self._sampler.loading, threading.get_ident()
        loading[thread] = meter.key, Role.NEXT if meter.totals.batches else None
        try:
            batch = original(iterator)
            self._safely(meter.arrive, epoch, batch)
        except StopIteration:
            self._inside.key = None
            self._safely(meter.exhaust, epoch)
            self._interrupt_steps(meter)
            if not meter.facts.trains:
                self._sampler.loop.interrupt(is_save=False)
            if early_stop:
                self._safely(early_stop.after_epoch, epoch)
            raise
        finally:
            self._inside.key = self._inside.meter = None
            loading.pop(thread, None)
        if meter.facts.on_gpu:
            self._safely(self._sampler.loop.batch_arrived)
        if not meter.facts.grad_enabled:
            self._interrupt_steps(meter)
            if not meter.facts.trains:
                self._sampler.loop.interrupt(is_save=False)
        if early_stop:
            self._safely(early_stop.after_batch, epoch)
        return batch

    def _fetch(self, original: AnyCallable, fetcher: Any, /, *args: Any) -> Any:
        key = None if self._is_racing() else self._inside.key or self._worker_key() or self._fetcher_keys.get(fetcher)
        timer = self._safely(self._timer, key) if key and not self._inside.fetching else None
        if not (key and timer):
            return original(fetcher, *args)
        loading, thread, batch = self._sampler.loading, threading.get_ident(), None
        before, self._inside.fetching = loading.pop(thread, None), True
        loading[thread] = key, self._safely(timer.begin, fetcher)
        try:
            batch = original(fetcher, *args)
        finally:
            loading[thread], self._inside.fetching = (key, None), False
            self._safely(timer.end, fetcher, args[0], batch)
            self._sampler.sample_cpu_s = timer.sample_cpu_s
            loading.update({thread: before}) if before else loading.pop(thread)
        return batch

    def _backward(self, original: AnyCallable, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_pass = not (self._inside.key or self._is_racing()) and self._safely(self._on_backward, outputs)
        result = original(outputs, *args, **kwargs)
        if is_pass and self._backward_passes.cuda_stream is not None:
            self._safely(self._sampler.loop.after_backward, self._backward_passes.cuda_stream)
        return result

    def _replay(self, original: AnyCallable, graph: Any, /) -> Any:
        is_pass = self._safely(self._note_pass, None)
        result = original(graph)
        if is_pass:
            self._safely(self._sampler.loop.after_backward, self._backward_passes.cuda_stream)
        return result

    def _copy(self, original: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
        meter = self._inside.meter
        began = meter and self._safely(meter.clock.mark)
        batch = original(*args, **kwargs)
        if meter:
            self._safely(meter.copied, began, not kwargs.get("non_blocking"))
        return batch

    def _file_op(self, op: FileOp) -> None:
        """Called before the script, or the race, changes a file."""
        inside, early_stop, thread = self._inside, self._early_stop, threading.get_ident()
        if self._is_racing() and not (early_stop and thread in early_stop.stopper.script_threads):
            guard.refuse_in_race(op)
            return
        if inside.guarding or not self._is_on or (early_stop and thread in early_stop.stopper.own_threads):
            return
        if op.is_save:
            self._interrupt_steps()
            self._sampler.loop.interrupt(is_save=True)
        if early_stop:
            inside.guarding = True
            try:
                self._safely(early_stop.before_file_op, op, bool(inside.key or self._worker_key()))
            finally:
                inside.guarding = False

    # What the wrappers record

    def _note_backward(self, outputs: Any) -> bool:
        loss = outputs[0] if outputs else None
        is_traced = type(loss).__name__ in ("FakeTensor", "FunctionalTensor")  # torch.compile is only tracing
        return loss is not None and hasattr(loss, "device") and not is_traced and self._note_pass(loss.device)

    def _note_pass(self, device: Any) -> bool:
        """Returns whether it counts as a pass."""
        torch = sys.modules["torch"]
        if torch._C._current_graph_task_id() >= 0:  # within another pass, as with activation checkpointing
            return False
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # captured, and not yet run
            return False
        self._backward_passes.add(device)
        self._control.set(Flag.BATCHES)
        self._sampler.loop.before_backward()
        if self._applier:
            self._applier.before_backward()
        if self._early_stop:
            self._early_stop.before_backward()
        return True

    def _interrupt_steps(self, other_than: Meter | None = None) -> None:
        for meter in self._all_meters():
            if meter is not other_than:
                meter.interrupt()

    def _note_call_site(self, loader: Any) -> None:
        if self._sites.get(loader):  # noted in its base class's `__init__`, where more of the stack could be seen
            return
        site, dataset = inspection.call_site(loader), inspection.dataset_of(loader)
        if site.made_by and dataset is not None:  # a framework's sharded copy keeps the original's line
            datasets = (dataset, getattr(dataset, "__dict__", {}).get("dataset", dataset))
            for other, earlier in self._sites.items():
                if other is not loader and any(inspection.dataset_of(other) is each for each in datasets):
                    site = earlier
        self._sites.set(loader, site)
        self._places.add(site.created_at)

    def _let_go(self, loader: Any) -> None:
        """A loader may make an iterator for itself. It keeps that one alive, so its epoch must not keep the loader."""
        for _, epoch in self._epochs.items():
            if epoch.kept is loader:
                epoch.kept = None

    def _meter(self, loader: Any) -> Meter:
        """The loader's meter. A loader that is made anew for each epoch, with the same settings, gets the same one."""
        if meter := self._meter_of.get(loader):
            return meter
        site, inner = self._sites.get(loader) or inspection.call_site(), inspection.unwrapped(loader)
        kind = type(inner), type(getattr(inner, "sampler", None)), repr(inspection.settings_of(loader))
        alike = self._meters.setdefault((site, *kind), [])
        dataset = inspection.dataset_of(loader)
        others = [(inspection.dataset_of(other), its) for other, its in self._meter_of.items()]
        taken = [its for theirs, its in others if dataset is None or theirs is not dataset]
        if not (free := [meter for meter in alike if meter not in taken] or alike[_MOST_PER_LINE - 1 :]):
            ordinal = sum(each.facts.created_at == site.created_at for each in self._all_meters())
            facts = LoaderFacts(site.created_at, ordinal, type(inner).__name__, os.getpid(), made_by=site.made_by)
            facts.kind, facts.named_as, facts.sources = site.function or facts.kind, site.named_as, dict(site.sources)
            key = f"{os.getpid()}-{time.time_ns()}"
            alike += (
                free := [Meter(self._folder, key, facts, self._backward_passes, times_host=bool(self._early_stop))]
            )
        self._meter_of.set(loader, free[0])
        return free[0]

    def _open(self, meter: Meter, loader: Any, iterator: Any, began: Any) -> Any:
        self._control.set(Flag.BATCHES)
        self._sampler.start()
        epoch = meter.open(loader, (meter.clock, began, meter.clock.mark()))
        try:  # patch the iterator's class instead of wrapping the iterator, since frameworks check its type
            self._epochs.set(iterator, epoch)
            self._patches.wrap(type(iterator), "__next__", self._next)
        except TypeError:  # a generator, or another type that is not written in Python
            self._epochs.pop(iterator)
            iterator = _Iterator(iterator)
            self._epochs.set(iterator, epoch)
            self._patches.wrap(_Iterator, "__next__", self._next)
        return iterator

    def _worker_key(self) -> str | None:
        """The key of the loader whose worker this process is."""
        return process_config().get(self._folder)

    def _timer(self, key: str) -> BatchTimer:
        if key not in self._timers:
            worker = sys.modules["torch"].utils.data.get_worker_info()
            timer = self._timers[key] = BatchTimer(self._folder / f"{key}.{worker.id if worker else 'main'}.times")
            self._sampler.age_s += timer.times.wall_s  # a restarted worker need not be sampled as often
            self._sampler.start()
        return self._timers[key]


class _Iterator:
    """Wraps an iterator whose own class cannot be patched."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)


def _up_to_definition(cls: type, name: str) -> Iterator[type]:
    """The class and its bases, up to the one that defines `name`."""
    for base in cls.__mro__:
        yield base
        if name in vars(base):
            return
