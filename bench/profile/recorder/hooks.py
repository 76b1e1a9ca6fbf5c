"""The recorder: it wraps loaders' methods, backward passes and writers, and keeps its own faults from the script."""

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

from loaderbench.profile.recorder import acts, channel, inspection, sandbox
from loaderbench.profile.recorder.acts import Act
from loaderbench.profile.recorder.channel import FOLDER_VARIABLE, Control, Facts, Flag, Options
from loaderbench.profile.recorder.clocks import Training
from loaderbench.profile.recorder.ending import Ending
from loaderbench.profile.recorder.file_hooks import FileHooks
from loaderbench.profile.recorder.inspection import Origin
from loaderbench.profile.recorder.meter import Epoch, Meter
from loaderbench.profile.recorder.patching import Function, ImportWatcher, Patches
from loaderbench.profile.recorder.stages import StageSampler, Stopwatch

T = TypeVar("T")

# With their subclasses. Where one wraps another, the outer one is timed.
LOADERS = (
    "torch.utils.data.dataloader:DataLoader",
    "torchdata.nodes.loader:Loader",
    "accelerate.data_loader:DataLoaderShard",
    "accelerate.data_loader:DataLoaderDispatcher",
    "loaderbench.profile.recorder.watched:Watched",
)
_FETCHERS = (
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch",
)
_BACKWARD, _REPLAY = "torch.autograd:_engine_run_backward", "torch.cuda.graphs:CUDAGraph.replay"
_COPY = "accelerate.data_loader:send_to_device"
_MOST_PER_LINE = 8  # further loaders of one line share a meter


def start_from_environment() -> None:
    folder = Path(os.environ[FOLDER_VARIABLE])
    Recorder(folder, Options(**channel.read(folder / "options.json"))).start(for_good=True)


class _Notes(Generic[T]):
    """A note on each of some objects, which neither changes them nor keeps them alive. They need not be hashable."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, owner: object) -> T | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else None

    def set(self, owner: object, note: T) -> None:
        entries, key = self._entries, id(owner)
        entries[key] = weakref.ref(owner, lambda _: entries.pop(key, None)), note

    def pop(self, owner: object) -> None:
        self._entries.pop(id(owner), None)

    def items(self) -> list[tuple[Any, T]]:
        return [(owner, note) for ref, note in list(self._entries.values()) if (owner := ref()) is not None]


class _Inside(threading.local):
    key: str | None = None  # of the loader whose code this thread is running
    meter: Meter | None = None  # from which this thread is waiting for a batch
    act: bool = False  # it is in the recorder, which opens files too


class Recorder:
    def __init__(self, folder: Path, options: Options) -> None:
        self._folder, self._options, self._is_on = folder, options, False
        self._control, self._patches, self._inside = Control(folder), Patches(), _Inside()
        self._files = FileHooks(folder, self._control, self._act)
        self._origins: _Notes[Origin] = _Notes()  # by loader
        self._places: set[str] = set()  # at which loaders were made
        self._inherited: list[object] = []
        self._for_good = False
        self._forget()

    def _forget(self) -> None:
        self._meters: dict[tuple[object, ...], list[Meter]] = {}
        self._meter_of: _Notes[Meter] = _Notes()  # by loader
        self._epochs: _Notes[Epoch] = _Notes()  # by iterator
        self._samplers: dict[str, StageSampler] = {}
        self._training, self._ending = Training(), None
        if self._options.steps and not self._is_racing():
            self._ending = Ending(
                self._folder,
                self._options,
                self._control,
                self._training,
                lambda: [epoch for _, epoch in self._epochs.items()],
                lambda name: any(channel.is_at(place, name) for place in list(self._places)),
            )

    def start(self, for_good: bool = False) -> None:
        """`for_good` is for a process of a profiled command, whose files are guarded until its very end."""
        self._is_on, self._for_good, self._imports = True, for_good, ImportWatcher()
        for target in LOADERS:
            self._when_there(target, lambda module, name: self._watch_family(getattr(module, name)))
        wrappers: dict[str, Function] = {_BACKWARD: self._backward, _REPLAY: self._replay, _COPY: self._copy}
        wrappers |= dict.fromkeys(_FETCHERS, self._fetch)
        for target, around in wrappers.items():
            self._when_there(target, partial(self._patches.wrap, around=around))
        self._files.install(self._options, self._patches, self._when_there)
        # Or torch.compile would trace these wrappers, and compile them as if they were the script's.
        self._when_there("torch._dynamo.trace_rules:add", lambda module, _: module.add("loaderbench"))
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._read_steps)
        self._attend()

    def stop(self) -> None:
        self._read_steps()
        self._is_on = False
        self._imports.close()
        self._files.remove()
        with suppress(AttributeError):  # a library has taken a patch away already
            self._patches.undo()
        self._forget()
        atexit.unregister(self._read_steps)

    def _attend(self) -> None:
        if self._ending and self._for_good:
            self._ending.stopper.start()

    def _read_steps(self) -> None:
        for meter in itertools.chain(*self._meters.values()):
            self._safely(meter.read_steps)

    def _is_racing(self) -> bool:
        return self._control.is_set(Flag.RACING)

    def _after_fork(self) -> None:
        # A child must not free its parent's CUDA events.
        self._inherited += [self._meters, self._epochs, self._ending, self._training]
        self._inside.meter = None
        self._forget()
        self._attend()

    def _safely(self, action: Callable[..., T], *args: Any) -> T | None:
        if not self._is_on:
            return None
        try:
            return action(*args)
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        """A job that is only watched goes on. One that was to be stopped is stopped now, while its files are safe."""
        self._control.report(error)
        if self._ending and self._for_good:
            self._ending.stopper.park()
        self._is_on = False

    # Putting the wrappers in place

    def _when_there(self, target: str, patch: Callable[[Any, str], None]) -> None:
        name, _, path = target.partition(":")
        *owners, attribute = path.split(".")

        def imported(module: ModuleType) -> None:
            with suppress(AttributeError, TypeError):  # another version of the library
                patch(reduce(getattr, owners, module), attribute)

        self._imports.when_imported(name, partial(self._safely, imported))

    def _watch_family(self, base: type[Any]) -> None:
        original = vars(base).get("__init_subclass__")

        def subclassed(cls: Any, /, **options: Any) -> None:
            (original.__get__(None, cls) if original else super(base, cls).__init_subclass__)(**options)
            self._safely(self._watch_class, cls)

        self._patches.set(base, "__init_subclass__", classmethod(subclassed))
        self._watch_class(base)

    def _watch_class(self, cls: type) -> None:
        for name, around in (("__init__", self._init), ("__iter__", self._iter)):
            # Not where it is inherited from a watched class: libraries look for where a method is defined.
            if not any(self._patches.has(base, name) for base in _up_to_definition(cls, name)):
                self._patches.wrap(cls, name, around)
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            self._watch_class(subclass)

    # The wrappers

    def _init(self, original: Function, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._safely(self._note_origin, loader)

    def _iter(self, original: Function, loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_racing():  # its loaders and workers are not the script's
            return original(loader, *args, **kwargs)
        outer = self._inside.key or self._worker_key()
        meter = None if outer else self._safely(self._meter, loader)
        began = meter and self._safely(meter.clock.mark)
        key = meter.key if meter else outer
        # Each process hands this dict on to its children, whichever way they are started.
        config, before = _process_config(), (self._inside.key, self._worker_key())
        self._inside.key = config[self._folder] = key
        try:
            iterator = original(loader, *args, **kwargs)
        finally:
            self._inside.key, config[self._folder] = before
        if self._ending and hasattr(iterator, "_shutdown_workers"):
            self._safely(self._ending.stopper.iterators.add, iterator)
        watched = meter and self._safely(self._open, meter, loader, iterator, began)
        return iterator if watched is None else watched

    def _next(self, original: Function, iterator: Any) -> Any:
        epoch = self._epochs.get(iterator)
        if epoch is None or self._inside.key or not self._is_on:
            return original(iterator)
        meter, ending = epoch.meter, self._ending
        self._safely(meter.ask, epoch)
        if ending:
            self._safely(ending.before_batch, epoch)
        self._inside.key, self._inside.meter = meter.key, meter
        try:
            batch = original(iterator)
            self._safely(meter.arrive, epoch, batch)
        except StopIteration:
            self._inside.key = None
            self._safely(meter.exhaust, epoch)
            self._interrupt_steps(meter)
            if ending:
                self._safely(ending.after_epoch, epoch)
            raise
        finally:
            self._inside.key = self._inside.meter = None
        if not meter.facts.grad_enabled:
            self._interrupt_steps(meter)
        if ending:
            self._safely(ending.after_batch, epoch)
        return batch

    def _fetch(self, original: Function, fetcher: Any, /, *args: Any) -> Any:
        key = None if self._is_racing() else self._inside.key or self._worker_key()
        stopwatch = self._safely(self._begin_batch, key, fetcher) if key and not Stopwatch.is_running else None
        if not stopwatch:
            return original(fetcher, *args)
        try:
            batch = original(fetcher, *args)
        finally:
            stopwatch.stop()
        self._safely(lambda: self._samplers[key or ""].add(stopwatch))
        return batch

    def _backward(self, original: Function, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._inside.key or self._is_racing()):
            self._safely(self._note_backward, outputs)
        return original(outputs, *args, **kwargs)

    def _replay(self, original: Function, graph: Any, /) -> Any:
        self._safely(self._note_pass, None)
        return original(graph)

    def _copy(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        meter = self._inside.meter
        began = meter and self._safely(meter.clock.mark)
        batch = original(*args, **kwargs)
        if meter:
            self._safely(meter.copied, began, not kwargs.get("non_blocking"))
        return batch

    def _act(self, act: Act) -> None:
        """Before the script, or the race, does anything to a file."""
        inside, ending, thread = self._inside, self._ending, threading.get_ident()
        if self._is_racing() and not (ending and thread in ending.stopper.script_threads):
            sandbox.refuse(act)
            return
        if inside.act or not self._is_on or (ending and thread in ending.stopper.own_threads):
            return
        if acts.is_save(act):
            self._interrupt_steps()
        if ending:
            inside.act = True
            try:
                self._safely(ending.before_act, act, bool(inside.key or self._worker_key()))
            finally:
                inside.act = False

    # What they do

    def _note_backward(self, outputs: Any) -> None:
        loss = outputs[0] if outputs else None
        is_traced = type(loss).__name__ in ("FakeTensor", "FunctionalTensor")  # by torch.compile
        if loss is not None and hasattr(loss, "device") and not is_traced:
            self._note_pass(loss.device)

    def _note_pass(self, device: Any) -> None:
        torch = sys.modules["torch"]
        if torch._C._current_graph_task_id() >= 0:  # within another pass, as with activation checkpointing
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # only recorded, for a CUDA graph
            return
        self._training.add(device)
        if self._ending:
            self._ending.before_backward()

    def _interrupt_steps(self, other_than: Meter | None = None) -> None:
        for meter in itertools.chain(*list(self._meters.values())):
            if meter is not other_than:
                meter.interrupt()

    def _note_origin(self, loader: Any) -> None:
        origin, dataset = inspection.origin(), inspection.dataset_of(loader)
        if origin.made_by and dataset is not None:  # frameworks build the user's loader anew, to shard it
            datasets = (dataset, getattr(dataset, "__dict__", {}).get("dataset", dataset))
            for other, earlier in self._origins.items():
                if other is not loader and any(inspection.dataset_of(other) is each for each in datasets):
                    origin = earlier
        self._origins.set(loader, origin)
        self._places.add(origin.created_at)

    def _meter(self, loader: Any) -> Meter:
        """A loader that is made anew for each epoch, with the same settings, keeps its meter."""
        if meter := self._meter_of.get(loader):
            return meter
        origin, inner = self._origins.get(loader) or inspection.origin(), inspection.unwrapped(loader)
        kind = type(inner), type(getattr(inner, "sampler", None)), repr(inspection.settings_of(loader))
        alike = self._meters.setdefault((origin, *kind), [])
        dataset = inspection.dataset_of(loader)
        others = [(inspection.dataset_of(other), its) for other, its in self._meter_of.items()]
        taken = [its for theirs, its in others if dataset is None or theirs is not dataset]
        if not (free := [meter for meter in alike if meter not in taken] or alike[_MOST_PER_LINE - 1 :]):
            ordinal = sum(
                each.facts.created_at == origin.created_at for each in itertools.chain(*self._meters.values())
            )
            facts = Facts(origin.created_at, ordinal, type(inner).__name__, os.getpid(), made_by=origin.made_by)
            key = f"{os.getpid()}-{time.time_ns()}"
            alike += (free := [Meter(self._folder, key, facts, self._training, times_host=bool(self._ending))])
        self._meter_of.set(loader, free[0])
        return free[0]

    def _open(self, meter: Meter, loader: Any, iterator: Any, began: Any) -> Any:
        epoch = meter.open(loader, (meter.clock, began, meter.clock.mark()))
        try:  # the script keeps the very iterator, since frameworks ask for its class
            self._epochs.set(iterator, epoch)
            self._patches.wrap(type(iterator), "__next__", self._next)
        except TypeError:  # a generator, or another type that is not written in Python
            self._epochs.pop(iterator)
            iterator = _Iterator(iterator)
            self._epochs.set(iterator, epoch)
            self._patches.wrap(_Iterator, "__next__", self._next)
        return iterator

    def _worker_key(self) -> str | None:
        return _process_config().get(self._folder)

    def _begin_batch(self, key: str, fetcher: Any) -> Stopwatch | None:
        if key not in self._samplers:
            worker = sys.modules["torch"].utils.data.get_worker_info()
            self._samplers[key] = StageSampler(self._folder / f"{key}.{worker.id if worker else 'main'}.stages")
        return self._samplers[key].begin(fetcher)


class _Iterator:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)


def _up_to_definition(cls: type, name: str) -> Iterator[type]:
    for base in cls.__mro__:
        yield base
        if name in vars(base):
            return


def _process_config() -> dict[Any, Any]:
    module = sys.modules.get("multiprocessing.process")
    return getattr(module and module.current_process(), "_config", {})
