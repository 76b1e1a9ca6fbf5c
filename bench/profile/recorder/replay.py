"""A turn of the race: a short epoch of the script's dataset with other settings, under a stand-in for its step."""

import gc
import hashlib
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from loaderbench.profile.recorder import descriptors, sandbox
from loaderbench.profile.recorder.channel import Facts, Settings
from loaderbench.profile.recorder.equivalence import DifferentSamples, Equivalence
from loaderbench.profile.recorder.hazards import SharedHandles
from loaderbench.profile.recorder.inspection import settings_of
from loaderbench.profile.recorder.meter import Meter
from loaderbench.timing import counting

_FEWEST_BATCHES, _FEWEST_ROUNDS = 8, 4  # a round is a batch from each worker
_PATIENCE_S = 120  # for a batch: a dataset that was never meant for workers may hang in them
_BLOCK = bytes(16384)


@dataclass(frozen=True)
class StepModel:
    """The script's step, for each batch."""

    host_s: float
    busy_s: float  # the part of it that needs a core
    is_parallel: bool = False  # on all of torch's threads
    device_s: float = 0.0
    burst: int = 1  # batches that are fetched at once, as for gradient accumulation

    @property
    def seconds(self) -> float:
        return max(self.host_s, self.device_s)


@dataclass(frozen=True)
class Turn:
    batch_s: float = math.nan  # an epoch's time for each batch, with its start and its end
    step_s: float = math.nan  # the step alone, without a loader beside it
    knows_epoch: bool = False  # otherwise `batch_s` is the steady pace
    error: str | None = None
    is_wrong: bool = False  # the error is that these settings deliver other samples


def _obstacle(loader: Any, facts: Facts) -> str | None:
    if facts.in_background:
        return "a background thread reads the loader, so the step's time is not known"
    if facts.repeats:
        return "its workers repeat one another's data, so more of them would only seem faster"
    if settings_of(loader) is None:
        return f"{facts.kind} is not a DataLoader"
    if facts.memory_cache:
        return "the dataset keeps its samples in memory, so its first steps do not stand for later epochs"
    if facts.lacks_main_guard:
        return 'each worker would run the whole script again: put it under `if __name__ == "__main__":`'
    if facts.shared_file and loader.num_workers > 1:
        return "its workers share a position in a file, so its own samples cannot be relied on"
    owner = next(cls for cls in type(loader).__mro__ if "__iter__" in vars(cls))
    if owner.__module__.partition(".")[0] not in ("torch", "torchdata"):
        return f"{facts.kind} has an `__iter__` of its own, which other settings may not reach"
    return None


class EmulatedStep:
    """Sleeps where the script's step did, and computes where it did: on a CPU, workers take their cores from the step.

    It first computes by the clock, beside the script's present workers, and then repeats that amount of work.
    """

    def __init__(self, model: StepModel, device: int | None) -> None:
        self.model, self._device = model, device
        if device is not None:  # the script's stream may be waiting for good for a rank that was held
            cuda = sys.modules["torch"].cuda
            cuda.set_device(device)
            cuda.set_stream(cuda.Stream(device))
        self._work = _matrix_product() if model.is_parallel else lambda: hashlib.sha256(_BLOCK)
        self._units_per_batch: float | None = None
        self._usual_copy_s = 0.0
        self._batches = self._units = 0
        self._copy_s = self._owed_units = self._overslept_s = self._device_free = 0.0

    def calibrate(self) -> None:
        """From all the steps so far."""
        self._usual_copy_s = self._copy_s / self._batches
        if self._device is None:  # a GPU's step takes no longer when workers share the host's cores
            self._units_per_batch = self._units / self._batches

    def __call__(self, batch: Any, count: int = 1) -> None:
        model, copy_s = self.model, self._copy(batch)
        self._batches += count
        # The measured step includes the copy that the present settings need.
        saved_s = self._usual_copy_s * count if self._usual_copy_s and batch is not None else copy_s
        free_before, began = self._device_free, time.monotonic()
        self._device_free = max(free_before, began) + model.device_s * count - saved_s
        busy_s = max(0.0, model.busy_s * count - saved_s)
        if self._units_per_batch is None:
            while time.monotonic() < began + busy_s:
                self._work()
                self._units += 1
            self._overslept_s += time.monotonic() - began - busy_s
        else:
            self._owed_units += self._units_per_batch * count
            while self._owed_units >= 1:
                self._work()
                self._owed_units -= 1
        self._sleep(model.host_s * count - saved_s - busy_s)
        if (ahead_s := free_before - time.monotonic()) > 0 and model.device_s:  # the host leads by a step at most
            time.sleep(ahead_s)

    def alone(self, seconds: float) -> float:
        count, began = max(3, round(seconds / max(self.model.seconds, 1e-4))), time.monotonic()
        for _ in range(count):
            self(None)
        return max((time.monotonic() - began) / count, self.model.device_s)

    def _sleep(self, seconds: float) -> None:
        if (wanted := seconds - self._overslept_s) <= 0:
            self._overslept_s = min(-wanted, 0.002)
            return
        began = time.monotonic()
        time.sleep(wanted)
        self._overslept_s = time.monotonic() - began - wanted

    def _copy(self, batch: Any) -> float:
        if self._device is None:
            return 0.0
        began = time.monotonic()
        for tensor in filter(sys.modules["torch"].is_tensor, counting.leaves(batch)):
            tensor.to(f"cuda:{self._device}")
        seconds = time.monotonic() - began
        self._copy_s += seconds
        return seconds


def _matrix_product() -> Callable[[], object]:
    torch = sys.modules["torch"]
    matrix = torch.ones(256, 256, device="cpu")
    return lambda: torch.mm(matrix, matrix)


class _Indices:
    """Each pass takes the script's next indices for as long as `goes_on`, so no turn finds another's files cached."""

    def __init__(self, fresh: Iterator[Any]) -> None:
        self._fresh = fresh
        self.goes_on: Callable[[int], bool] = bool
        self.was_cut = False

    def __iter__(self) -> Iterator[Any]:
        self.was_cut = False
        for given in itertools.count():
            if not self.goes_on(given):
                self.was_cut = True
                return
            yield next(self._fresh)


class Racer:
    """Runs turns on one process's training loader.

    Args:
        loader: The script's.
        epoch_batches: The length of its epoch, if that is known.
        device: The GPU that its batches go to.
        handles: The files that were open before it first ran.
    """

    key: str | None = None  # of its recording
    obstacle: str | None = None  # why it cannot be raced

    def __init__(
        self, loader: Any, epoch_batches: int | None, device: int | None, handles: SharedHandles | None = None
    ) -> None:
        self._loader, self._epoch_batches, self._device, self._handles = loader, epoch_batches, device, handles
        self._fresh = self._all_indices()
        self._step: EmulatedStep | None = None
        self._equivalence: Equivalence | None = None

    @classmethod
    def of(cls, meter: Meter, loader: Any, epoch_batches: int | None) -> "Racer":
        stream = getattr(meter.clock, "stream", None)
        racer = cls(loader, epoch_batches, None if stream is None else stream.device_index, meter.handles)
        racer.key, racer.obstacle = meter.key, _obstacle(loader, meter.facts)
        return racer

    def turn(
        self, settings: Settings, seconds: float, step: dict[str, Any] | None = None, folder: str | None = None
    ) -> Turn:
        """The first turn brings the `step` and the scratch `folder`, and has the script's present settings."""
        try:
            if folder:
                sandbox.seal(Path(folder))
                os.register_at_fork(after_in_child=partial(_prepare_worker, self._handles))
            if step:
                self._step = EmulatedStep(StepModel(**step), self._device)
                self._equivalence = Equivalence(self._loader, self._clone, self._fresh, self._handles)
            assert self._step
            assert self._equivalence
            self._equivalence.check(settings["num_workers"])
            batch_s = self._epoch(settings, seconds, self._step)
            if step:
                self._step.calibrate()
            return Turn(batch_s, self._step.alone(seconds / 2) if step else math.nan, bool(self._epoch_batches))
        except Exception as error:
            # A worker's error comes with its traceback.
            text = str(error).strip().rpartition("\n")[2].rpartition(f"{sandbox.RaceWouldWrite.__name__}: ")[2]
            return Turn(error=text or type(error).__name__, is_wrong=isinstance(error, DifferentSamples))

    def _epoch(self, settings: Settings, seconds: float, step: EmulatedStep) -> float:
        indices = _Indices(self._fresh)
        loader = self._clone(indices, **settings)
        is_iterable = isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset)
        # Workers deliver in rounds and the step takes bursts, so the pace is read between like moments.
        period, burst = math.lcm(max(1, loader.num_workers), step.model.burst), step.model.burst
        most = math.inf if is_iterable else self._epoch_batches or math.inf
        fewest = max(_FEWEST_BATCHES, _FEWEST_ROUNDS * period)
        if loader.persistent_workers:  # they are timed in a later epoch
            indices.goes_on = lambda given: given < loader.num_workers
            list(loader)
        arrivals: list[float] = []
        indices.goes_on = lambda given: (
            given < most
            and (given < fewest or given % period > 0 or not arrivals or time.monotonic() < arrivals[0] + seconds)
        )
        began = time.monotonic()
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
        """A plain DataLoader with all else as the script has it. Its constructor would refuse some of that."""
        clone = object.__new__(sys.modules["torch"].utils.data.DataLoader)
        sampler = "sampler" if self._loader.batch_sampler is None else "batch_sampler"
        timeout = _PATIENCE_S if changes["num_workers"] else 0
        vars(clone).update(vars(self._loader), **changes, **{sampler: indices}, _iterator=None, timeout=timeout)
        return clone

    def _all_indices(self) -> Iterator[Any]:
        while True:
            indices = iter(self._loader._index_sampler)
            yield next(indices)  # an empty sampler ends here
            yield from indices


def _prepare_worker(handles: SharedHandles | None) -> None:
    """Undoes what a forked worker inherits only because the script's process has loaded batches itself."""
    gc.freeze()  # collecting a pinned batch of an earlier turn would abort it
    for file in descriptors.open_files() if handles else ():
        if handles and file.access == os.O_RDONLY and file not in handles.files:  # the dataset opened it on first use
            with suppress(OSError):
                file.reopen(file.path, os.O_RDONLY)
