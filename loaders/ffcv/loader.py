"""FFCV's loader, made to share samples exactly, to report errors and to stop when asked."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import Empty
from typing import Any

import numba
import numpy as np
import torch
from ffcv import libffcv
from ffcv.loader import Loader, OrderOption
from ffcv.loader.epoch_iterator import EpochIterator
from ffcv.pipeline import compiler
from filelock import FileLock
from platformdirs import user_cache_path

from loaderbench.datasets.image.manifest import ImageManifest
from loaderbench.datasets.schema import Batch, Ints
from loaderbench.loaders.adapter import LoaderSpec
from loaderbench.loaders.ffcv.beton import ARRAYS, CUSTOM_FIELDS, FILE, ROW
from loaderbench.loaders.ffcv.steps import ProcessRows, decoder, finishing_steps
from loaderbench.loaders.shared.patches import patched

log = logging.getLogger(__name__)

# Its image decoders call C through pointers, which numba cannot store.
STORABLE = ("ffcv.transforms.", "ffcv.fields.basics", "ffcv.memory_managers.os_cache")


class RankLoader(Loader):  # type: ignore[misc]
    """A batch's `image` is one of FFCV's buffers: it is valid until the next batch is asked for."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.spec = spec
        self.running: Epoch | None = None
        count = _thread_count(spec.workers)
        self.threads = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
        _keep_opencv_to_one_thread()
        pipelines: dict[str, Any]
        if isinstance(spec.manifest, ImageManifest):
            self.decoder = decoder(spec.of_images(), self.threads)
            pipelines = {"image": [self.decoder, *finishing_steps(spec.of_images())]}
            if any(field.kind == "array" for field in spec.manifest.schema.fields):
                pipelines[ARRAYS] = None  # the image's decoder reads them
        else:
            self.decoder = ProcessRows(spec, self.threads, count)
            pipelines = {ROW: [self.decoder]}
        shuffled = OrderOption.QUASI_RANDOM if spec.knobs["quasi_random"] else OrderOption.RANDOM
        # An FFCV user waits for the compiler at every start, so a measurement does. An audit need not.
        with _compiling(cache=spec.knobs["jit_cache"] or getattr(spec.work, "record_rng_draw", False)):
            super().__init__(
                spec.location.url(FILE),
                spec.batch_size,
                num_workers=count,
                os_cache=spec.knobs["os_cache"],
                order=shuffled if spec.shuffle else OrderOption.SEQUENTIAL,
                seed=spec.seed,
                indices=spec.ids(),
                pipelines=pipelines,
                custom_fields=CUSTOM_FIELDS,
                drop_last=False,
                batches_ahead=spec.knobs["prefetch"],
            )
            # FFCV compiles at the first batch, which would put many seconds of start-up into a timed epoch.
            list(self._run(Rehearsal, self.first_traversal_order[:1]))

    def next_traversal_order(self) -> Ints:
        """Ranks shuffle alike and take turns. `distributed=True` would pad, and refuses quasi-random order."""
        order: Ints = super().next_traversal_order()
        return order[self.spec.rank :: self.spec.world_size].copy()

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        self.next_epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        order = self.next_traversal_order()
        self.next_epoch += 1
        return self._run(Epoch, order)

    def close(self) -> None:
        self._stop()
        self.threads.shutdown()

    def _run(self, kind: type["Epoch"], order: Ints) -> Iterator[Batch]:
        self._stop()
        if len(order):
            self.running = epoch = kind(self, order)
            yield from epoch
            if epoch.error:
                raise epoch.error

    def _stop(self) -> None:
        if self.running:
            self.running.stop()
            self.running = None


class Epoch(EpochIterator):  # type: ignore[misc]
    """The thread that fills the queue."""

    error: Exception | None = None

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:  # FFCV lets the thread die, and its consumer wait for ever
            self.error = error
            self.output_queue.put(None)

    def run_pipeline(self, number: int, indices: Ints, *slot: Any) -> Batch:
        if self.terminate_event.is_set():
            raise StopIteration
        batch = dict(zip(self.loader.pipeline_specs, super().run_pipeline(number, indices, *slot), strict=True))
        if ROW in batch:
            return dict(batch[ROW])
        # Copied, since callers keep them and FFCV reuses the buffers.
        batch |= {name: batch[name][:, 0].clone() for name in ("id", "label") if name in batch}
        return batch | getattr(self.loader.decoder, "targets", {})

    def stop(self) -> None:
        """Wait for the batch under way: compiled code that outlives the interpreter can crash it."""
        self.terminate_event.set()
        while self.is_alive():
            with suppress(Empty):
                self.output_queue.get_nowait()
            self.join(0.005)
        self.close()


class Rehearsal(Epoch):
    """Takes a batch of no samples through every step, which compiles them and decodes nothing."""

    def run_pipeline(self, number: int, indices: Ints, *slot: Any) -> Batch:
        if not (read := self.loader.decoder.memory_read).signatures:  # without os_cache, it waits for its first call
            read.compile((numba.uint64, numba.typeof(self.storage_state)))
        return super().run_pipeline(number, np.empty(0, np.int64), *slot)


def _thread_count(workers: int) -> int:
    """FFCV reads 0 as all cores, and raises at more threads than that."""
    most: int = numba.config.NUMBA_NUM_THREADS
    if workers > most:
        log.warning("FFCV runs at most a thread for each core, so workers=%d means %d here.", workers, most)
    return min(max(workers, 1), most)


def _keep_opencv_to_one_thread() -> None:
    """Or each resize spreads over all cores. This is the system's OpenCV, which `cv2.setNumThreads` does not reach."""
    libffcv.lib["_ZN2cv13setNumThreadsEi"](1)


@contextmanager
def _compiling(cache: bool) -> Iterator[None]:
    """Steer FFCV's compiler, which is global and takes no options.

    Steps marked `is_python` stay as they are. With `cache`, the machine code of FFCV's own steps is kept on disk.
    """
    stock = compiler.Compiler.compile

    def compile(code: Callable[..., Any], signature: Any = None) -> Any:
        if getattr(code, "is_python", False):
            return code
        if not (cache and code.__module__.startswith(STORABLE)):
            return stock(code, signature)
        with patched(compiler, "njit", partial(numba.njit, cache=True)):
            return stock(code, signature)

    with ExitStack() as stack:
        # FFCV sets torch's thread count to its own, which would change the speed of a model on the CPU.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(patched(compiler.Compiler, "compile", compile))
        if cache:
            folder = user_cache_path("loaderbench", ensure_exists=True) / "numba"
            stack.enter_context(FileLock(folder.with_suffix(".lock")))  # two writers can cross numba's index
            stack.enter_context(patched(numba.config, "CACHE_DIR", numba.config.CACHE_DIR or str(folder)))
        yield
