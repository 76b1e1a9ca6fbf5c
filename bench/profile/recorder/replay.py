"""One timed run of the race: a short epoch of the script's dataset with some change, under an emulated step."""

import gc
import hashlib
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderbench.profile.fixes.plan import Fixes, Plan
from loaderbench.profile.recorder import file_ops, guard, inspection
from loaderbench.profile.recorder.channel import DataLoaderArgs, StepModel, TimedRun
from loaderbench.profile.recorder.equivalence import DifferentSamples, Equivalence, SharedHandles
from loaderbench.profile.recorder.meter import ThreadClocks
from loaderbench.timing import counting

if TYPE_CHECKING:  # it needs torch
    from loaderbench.profile.fixes.audit import Audit

_FEWEST_BATCHES, _FEWEST_PERIODS = 8, 4  # in a run. A period has a batch from each worker
_TIMEOUT_S = 120  # for a batch: a dataset that was never meant for workers may hang in them
_WARM_LOADERS = 5  # that are kept between runs, where workers take seconds to start
_BLOCK = bytes(16384)  # hashing it is the unit of single-threaded work


class Replayer:
    """Runs one process's training loader again, with the settings that the profiler asks for.

    Args:
        loader: The script's.
        epoch_batches: The length of its epoch, if that is known.
        gpu: The index of the GPU that its batches go to.
        handles: The files that were open before it first ran.
        key: The name of its recording.
    """

    def __init__(
        self, loader: Any, epoch_batches: int | None, gpu: int | None, handles: SharedHandles, key: str | None = None
    ) -> None:
        self._loader, self._epoch_batches, self._gpu, self._handles, self.key = loader, epoch_batches, gpu, handles, key
        self._fresh = self._endless_indices()
        self._equivalence = Equivalence(loader, self._clone, self._fresh, handles)
        self._step: _EmulatedStep | None = None
        self._audit: Audit | None = None
        self._warm: dict[str, tuple[Any, _Indices]] = {}  # by candidate

    def answer(self, request: dict[str, Any]) -> object:
        """The result of a timed run, or if that is asked for, the `Offer` of fixes."""
        if "memory_mb" not in request:
            return self.run(**request)
        from loaderbench.profile.fixes.audit import Audit

        self._audit = Audit(self._loader, self._fresh, request["memory_mb"])
        return self._audit.offer()

    def run(
        self,
        settings: DataLoaderArgs,
        seconds: float,
        step: dict[str, Any] | None = None,
        folder: str | None = None,
        fixes: dict[str, Any] | None = None,
        kept_share: float = 1.0,
    ) -> TimedRun:
        """Checks that these settings give the same samples, and then times them.

        Args:
            settings: In the first run, the script's own: the emulated step is calibrated beside those.
            seconds: About how long to time them.
            step: A `StepModel`'s fields, in the first run only.
            folder: The scratch folder, in the first run only. From then on, nothing else can be written.
            fixes: The fields of `Fixes`, if there are any. They need an offer first.
            kept_share: The part of the dataset that would fit into memory.
        """
        try:
            if folder:
                guard.enter_sandbox(Path(folder))
                os.register_at_fork(after_in_child=partial(_prepare_worker, self._handles))
            if step:
                self._step = _EmulatedStep(StepModel(**step), self._gpu)
            assert self._step
            self._check(settings, fixes)
            batch_s = self._timed(settings, fixes, kept_share, seconds, self._step)
            if step:
                self._step.calibrate()
            return TimedRun(batch_s, self._step.alone(seconds / 2) if step else math.nan, bool(self._epoch_batches))
        except Exception as error:
            # A worker's error quotes its whole traceback, of which the last line is kept.
            text = str(error).strip().rpartition("\n")[2].rpartition(f"{guard.RaceWouldWrite.__name__}: ")[2]
            return TimedRun(
                error=text or type(error).__name__,
                different_samples=isinstance(error, DifferentSamples),
                would_write=text.endswith(guard.COULD_SPOIL),
            )

    def _check(self, settings: DataLoaderArgs, fixes: dict[str, Any] | None) -> None:
        own, workers = self._loader, settings["num_workers"]
        is_shuffled = type(own.sampler).__name__ != "SequentialSampler" and not inspection.has_iterable_dataset(own)
        if "in_order" in settings and not (is_shuffled and getattr(own, "in_order", False)):
            raise ValueError("it is only for a loader that shuffles and keeps its order, in torch 2.6 or later")
        self._equivalence.check(workers)
        if self._audit and own.num_workers < min(workers, 2) and self._audit.copies_generator:
            raise DifferentSamples(
                "each worker would draw the same numbers from the dataset's own generator, in every epoch: "
                "seed it in a `worker_init_fn`, from get_worker_info().seed"
            )
        # A worker that lasts one epoch starts from the dataset as the script holds it. Others keep what they did to it.
        lasts, own_last = (bool(it["persistent_workers"] or not it["num_workers"]) for it in (settings, vars(own)))
        if self._audit and (lasts != own_last or (lasts and workers != own.num_workers)) and self._audit.works_in_place:
            raise DifferentSamples(
                "the dataset's changes to its own arrays would add up differently: copy a sample before changing it"
            )
        if self._audit and fixes:
            self._audit.verify(Fixes(**fixes))

    def _timed(
        self,
        settings: DataLoaderArgs,
        fixes: dict[str, Any] | None,
        share: float,
        seconds: float,
        step: "_EmulatedStep",
    ) -> float:
        """The seconds for each batch. An epoch that is over too soon to be timed well is repeated."""
        name = repr((settings, fixes))
        loader, indices = self._warm.pop(name) if name in self._warm else self._started(settings, fixes, share)
        began, epochs = time.monotonic(), list[float]()
        while not epochs or time.monotonic() < began + seconds / 2:
            epochs.append(self._epoch(loader, indices, seconds, step))
        if loader.persistent_workers and not inspection.forks_workers(loader):
            self._warm = dict([*self._warm.items(), (name, (loader, indices))][-_WARM_LOADERS:])
        return sum(epochs) / len(epochs)

    def _started(self, settings: DataLoaderArgs, fixes: dict[str, Any] | None, share: float) -> tuple[Any, "_Indices"]:
        """A loader as it would be from the second epoch on."""
        planned = Fixes(**fixes or {})
        kept = self._audit.kept.get(planned.keep or "") if self._audit else None
        indices = _Indices(kept.mixed_into(self._fresh, share) if kept else self._fresh)
        loader = self._clone(indices, **settings)
        if fixes:
            from loaderbench.profile.fixes.mender import Mender

            Mender(Plan("", {}, {}, planned), _give_up, kept.store if kept else None).begin_epoch(loader)
        if loader.persistent_workers:
            indices.goes_on = lambda given: given < loader.num_workers
            list(loader)
        return loader, indices

    def _epoch(self, loader: Any, indices: "_Indices", seconds: float, step: "_EmulatedStep") -> float:
        """Times a shortened epoch, and extrapolates to the seconds for each batch of a whole one."""
        # Workers deliver in rounds and the step may take bursts, so the pace is measured over whole periods of both.
        period, burst = math.lcm(max(1, loader.num_workers), step.model.burst), step.model.burst
        most = math.inf if inspection.has_iterable_dataset(loader) else self._epoch_batches or math.inf
        fewest = max(_FEWEST_BATCHES, _FEWEST_PERIODS * period)
        arrivals: list[float] = []
        indices.goes_on = lambda given: (
            given < most
            and (given < fewest or given % period > 0 or not arrivals or time.monotonic() < arrivals[0] + seconds)
        )
        began = time.monotonic()
        if mender := getattr(loader._dataset_kind, "mender", None):  # its look at the dataset is part of the price
            mender.begin_epoch(loader)
        for batch in loader:
            arrivals.append(time.monotonic())
            if len(arrivals) % burst == 0:
                step(batch, burst)
        total_s, count = time.monotonic() - began + len(arrivals) % burst * step.model.seconds, len(arrivals)
        if not indices.was_cut or count == most or count <= 2 * period:  # it was a whole epoch
            self._epoch_batches = self._epoch_batches or count
            return total_s / count
        last = (count - 1) // period * period
        pace_s = (arrivals[last] - arrivals[period]) / (last - period)
        if not self._epoch_batches:
            return pace_s
        return (total_s + (self._epoch_batches - count) * pace_s) / self._epoch_batches

    def _clone(self, indices: Iterable[Any], **changes: Any) -> Any:
        """A plain DataLoader with the script's other attributes. Its constructor would refuse some combinations."""
        clone = object.__new__(sys.modules["torch"].utils.data.DataLoader)
        sampler = "sampler" if self._loader.batch_sampler is None else "batch_sampler"
        timeout = _TIMEOUT_S if changes["num_workers"] else 0
        vars(clone).update(vars(self._loader), **changes, **{sampler: indices}, _iterator=None, timeout=timeout)
        return clone

    def _endless_indices(self) -> Iterator[Any]:
        while True:
            indices = iter(self._loader._index_sampler)
            yield next(indices)  # raises for an empty sampler, which would otherwise loop for ever
            yield from indices


class _Indices:
    """A sampler that ends when `goes_on` says so. Each run gets new indices, so none finds another's files cached."""

    def __init__(self, fresh: Iterator[Any]) -> None:
        self._fresh = fresh
        self.goes_on: Callable[[int], bool] = bool  # is given the number of batches so far
        self.was_cut = False

    def __iter__(self) -> Iterator[Any]:
        self.was_cut = False
        for given in itertools.count():
            if not self.goes_on(given):
                self.was_cut = True
                return
            yield next(self._fresh)


def _give_up(message: str) -> None:
    """A fix that gives itself up has lost the race."""
    raise ValueError(message)


def _prepare_worker(handles: SharedHandles) -> None:
    """Undoes what a forked worker inherits only because the script's process has already loaded batches itself."""
    gc.freeze()  # collecting a pinned batch of an earlier run would abort the worker
    for file in file_ops.open_files():
        if file.access == os.O_RDONLY and file not in handles.files:  # the dataset opened it on first use
            with suppress(OSError):
                file.reopen(file.path, os.O_RDONLY)


class _EmulatedStep:
    """Sleeps as long as the script's step did and computes as long, so that it competes with workers for the cores.

    In the first run it computes by the clock, beside the script's own workers. Later runs repeat that amount of work,
    which takes longer if more workers take its cores.
    """

    def __init__(self, model: StepModel, gpu: int | None) -> None:
        self.model, self._gpu = model, gpu
        if gpu is not None:  # a new stream, since the script's may wait for ever for a rank that was blocked
            cuda = sys.modules["torch"].cuda
            cuda.set_device(gpu)
            cuda.set_stream(cuda.Stream(gpu))
        self._work = _matrix_product() if model.is_parallel else lambda: hashlib.sha256(_BLOCK)
        self._queues = gpu is None and not model.is_parallel  # the model's times leave out waiting for a core
        self._units_per_batch: float | None = None
        self._usual_copy_s = 0.0
        self._batches = self._units = 0
        self._copy_s = self._owed_units = self._overslept_s = self._device_free = 0.0

    def calibrate(self) -> None:
        """Fixes the work and the copy time of a step, as the means of all steps so far."""
        self._usual_copy_s = self._copy_s / self._batches
        if self._gpu is None:  # a GPU's step takes no longer when workers share the host's cores
            self._units_per_batch = self._units / self._batches

    def __call__(self, batch: Any, count: int = 1) -> None:
        model, copy_s = self.model, self._copy(batch)
        self._batches += count
        # The model's times include the copy under the script's own settings. That is replaced by the real copy above.
        saved_s = self._usual_copy_s * count if self._usual_copy_s and batch is not None else copy_s
        free_before, began = self._device_free, time.monotonic()
        self._device_free = max(free_before, began) + model.device_s * count - saved_s
        busy_s = max(0.0, model.busy_s * count - saved_s)
        if self._units_per_batch is None:
            clock = time.thread_time if self._queues else time.monotonic
            until = clock() + busy_s
            while clock() < until:
                self._work()
                self._units += 1
            self._overslept_s += clock() - until
        else:
            self._owed_units += self._units_per_batch * count
            while self._owed_units >= 1:
                self._work()
                self._owed_units -= 1
        self._sleep(model.host_s * count - saved_s - busy_s)
        if (ahead_s := free_before - time.monotonic()) > 0 and model.device_s:  # the host leads by one step at most
            time.sleep(ahead_s)

    def alone(self, seconds: float) -> float:
        """The time of a step with no loader beside it, measured for about so many seconds."""
        count, began = max(3, round(seconds / max(self.model.seconds, 1e-4))), time.monotonic()
        for _ in range(count):
            self(None)
        return max((time.monotonic() - began) / count, self.model.device_s)

    def _sleep(self, seconds: float) -> None:
        """Makes up for the last sleep's overshoot, so that short steps keep their mean."""
        if (wanted := seconds - self._overslept_s) <= 0:
            self._overslept_s = min(-wanted, 0.002)
            return
        began = ThreadClocks.now()
        time.sleep(wanted)
        slept = ThreadClocks.now().since(began)
        self._overslept_s = slept.wall_s - slept.queued_s * self._queues - wanted

    def _copy(self, batch: Any) -> float:
        if self._gpu is None:
            return 0.0
        began = time.monotonic()
        for tensor in filter(sys.modules["torch"].is_tensor, counting.leaves(batch)):
            tensor.to(f"cuda:{self._gpu}")
        seconds = time.monotonic() - began
        self._copy_s += seconds
        return seconds


def _matrix_product() -> Callable[[], object]:
    torch = sys.modules["torch"]
    matrix = torch.ones(256, 256, device="cpu")
    return lambda: torch.mm(matrix, matrix)
