"""FFCV's file, its loader and its pipeline. The loader is made to shard exactly, report errors and stop when asked."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from queue import Empty
from typing import Any, cast

import numba
import numpy as np
import torch
from ffcv import libffcv, transforms
from ffcv.fields import BytesField, IntField, JSONField, RGBImageField, rgb_image
from ffcv.fields.bytes import BytesDecoder
from ffcv.libffcv import imdecode, resize_crop
from ffcv.loader import Loader, OrderOption
from ffcv.loader.epoch_iterator import EpochIterator
from ffcv.memory_allocator import MemoryAllocator
from ffcv.pipeline import compiler
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.reader import Reader
from ffcv.writer import MIN_PAGE_SIZE, DatasetWriter, handle_sample
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path

from loaderbench.datasets.image import geometry
from loaderbench.datasets.image.decoders import with_pillow
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.image.manifest import ImageManifest
from loaderbench.datasets.image.work import CUTOUT, IMAGENET_CENTRE
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Batch, Ints, Sample
from loaderbench.loaders.adapter import ImageSpec, LoaderSpec
from loaderbench.loaders.ffcv import needs_pillow
from loaderbench.loaders.shared.formats import from_record, to_record
from loaderbench.loaders.shared.own_operators import resizes
from loaderbench.loaders.shared.patches import patched
from loaderbench.loaders.shared.torch_loader import pinned

log = logging.getLogger(__name__)

FILE = "data.beton"
CUSTOM_FIELDS = {"image": RGBImageField}  # what `EncodedImageField` writes is read by the stock field
ARRAYS = "arrays"  # the field that holds all of a row's arrays, as JSON: FFCV's own arrays have one fixed shape
ROW = "row"  # the only field of data that FFCV has no operations for
COMPRESSED, RAW = 0, 1  # an image's `mode`
_ROOM_FOR_INTS = 1024  # in a record, beside the payload


# The modules whose compiled code numba can keep on disk. The image decoders call C through pointers, so it cannot.
STORABLE = ("ffcv.transforms.", "ffcv.fields.basics", "ffcv.memory_managers.os_cache")

_centre = numba.njit(geometry.centre, fastmath=False)  # fast arithmetic could round a side the other way


class EncodedImageField(RGBImageField):  # type: ignore[misc]
    """The stock field takes pixels, and would encode them again."""

    def encode(self, destination: Any, image: tuple[bytes, Size, bool], malloc: Callable[[int], Any]) -> None:
        encoded, size, is_raw = image
        stored = np.asarray(with_pillow(encoded)).ravel() if is_raw else np.frombuffer(encoded, np.uint8)
        destination["mode"] = RAW if is_raw else COMPRESSED
        destination["height"], destination["width"] = size
        destination["data_ptr"], storage = malloc(len(stored))
        storage[:] = stored


def write_rows(data: Prepared, folder: Path) -> None:
    manifest = data.manifest
    records = ([np.frombuffer(to_record(manifest.schema, row), np.uint8)] for row in data.rows())
    _write(folder, {ROW: BytesField()}, records, len(data), _ROOM_FOR_INTS + int(manifest.nbytes.max()))


def write_images(data: Prepared, folder: Path) -> None:
    manifest = cast(ImageManifest, data.manifest)
    is_raw = manifest.is_png & (not needs_pillow(manifest))
    ints = [field.name for field in manifest.schema.fields if field.kind == "int"]
    arrays = [field.name for field in manifest.schema.fields if field.kind == "array"]

    def values(id: int) -> list[Any]:
        """The values of the fields that follow the image."""
        row = manifest.row(id, b"")
        return [row[name] for name in ints] + ([{name: row[name].tolist() for name in arrays}] if arrays else [])

    fields = {"image": EncodedImageField()} | {name: IntField() for name in ints}
    nbytes = np.where(is_raw, 3 * manifest.heights * manifest.widths, manifest.nbytes)
    if arrays:
        fields[ARRAYS] = JSONField()
        nbytes += [len(json.dumps(values(id))) for id in range(len(data))]
    sizes = map(Size, manifest.heights, manifest.widths)
    samples = ([(data.payload(id), size, is_raw[id]), *values(id)] for id, size in enumerate(sizes))
    _write(folder, fields, samples, len(data), int(nbytes.max()))


def _write(folder: Path, fields: dict[str, Any], samples: Iterable[list[Any]], count: int, largest: int) -> None:
    """`from_indexed_dataset`, in this process: that method waits for ever for a worker that met a full disk."""
    page_size = max(4 * MIN_PAGE_SIZE, 1 << largest.bit_length())  # FFCV's default, unless a sample would not fit
    writer = DatasetWriter(str(folder / FILE), fields, page_size)
    writer.num_samples = count
    writer.prepare()
    try:
        metadata = np.zeros(count, writer.metadata_type)
        allocator = MemoryAllocator(writer.fname, writer.data_region_start, page_size)
        with allocator:
            for id, sample in enumerate(samples):
                handle_sample(sample, id, metadata.dtype.names, metadata, allocator, fields)
        writer.metadata_sm.buf[:] = metadata.tobytes()
        writer.finalize(allocator.allocations)
    finally:
        writer.metadata_sm.close()
        writer.metadata_sm.unlink()


class FfcvLoader(Loader):  # type: ignore[misc]
    """A batch's `image` is one of FFCV's buffers: it is valid until the next batch is asked for."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.spec = spec
        self.running: _EpochThread | None = None
        count = _thread_count(spec.workers)
        self.threads = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
        _keep_opencv_to_one_thread()
        pipelines: dict[str, Any]
        if isinstance(spec.manifest, ImageManifest):
            self.decoder = _decoder(spec.of_images(), self.threads)
            pipelines = {"image": [self.decoder, *_finishing_steps(spec.of_images())]}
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
            list(self._run(_CompileThread, self.first_traversal_order[:1]))

    def next_traversal_order(self) -> Ints:
        """Ranks shuffle alike and take turns. `distributed=True` would pad, and refuses quasi-random order."""
        order: Ints = super().next_traversal_order()
        return order[self.spec.rank :: self.spec.world_size].copy()

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        self.next_epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        order = self.next_traversal_order()
        self.next_epoch += 1
        return self._run(_EpochThread, order)

    def close(self) -> None:
        self._stop()
        self.threads.shutdown()

    def _run(self, kind: type["_EpochThread"], order: Ints) -> Iterator[Batch]:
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


class _EpochThread(EpochIterator):  # type: ignore[misc]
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


class _CompileThread(_EpochThread):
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
    """Otherwise each resize uses all cores. FFCV links the system's OpenCV, which `cv2.setNumThreads` misses."""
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


# The shared work as an FFCV pipeline: its stock operations, and decoders for the crops and the data that it lacks.


def _decoder(spec: ImageSpec, threads: Executor) -> Any:
    """The step from the file to uint8 images of the target's size, in NHWC."""
    work = spec.work
    if work.task == "detection" or needs_pillow(spec.manifest):
        return DecodeBySample(spec, threads)
    if not resizes(spec):
        return rgb_image.SimpleRGBImageDecoder()
    if work.transform == "imagenet" and work.augment:
        return rgb_image.RandomResizedCropRGBImageDecoder(work.size)
    return CentreCropDecoder(work.size, IMAGENET_CENTRE if work.transform == "imagenet" else 1.0)


def _finishing_steps(spec: ImageSpec) -> list[Any]:
    """The steps from decoded images to the batch."""
    normalises_last = spec.work.decoder == "native" and not spec.work.finishes_on_device
    work = replace(spec.work, finishes_on_device=True) if normalises_last else spec.work
    augment = work.is_random and work.task == "classification"
    mean, std = work.mean_and_std
    steps = [transforms.RandomHorizontalFlip()] if augment else []
    if not work.finishes_on_device:
        steps.append(transforms.NormalizeImage(mean * 255, std * 255, np.float32))
    if augment and work.transform == "paper":
        steps.append(transforms.Cutout(min(CUTOUT, *work.size), tuple(work.blank.ravel().tolist())))
    steps.append(transforms.ToTensor())
    if spec.device != "cpu":
        steps.append(transforms.ToDevice(torch.device(spec.device)))
    steps.append(ToTorchImageOnDevice(channels_last=spec.knobs["channels_last"]))
    return [*steps, NormaliseOnDevice(work.normalised)] if normalises_last else steps


class NormaliseOnDevice(transforms.ModuleWrapper):  # type: ignore[misc]
    """Normalises after the copy to the device, as FFCV's examples do, but with torch: its own step needs CuPy."""

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, Any]:
        return replace(previous_state, dtype=torch.float32), None


class ToTorchImageOnDevice(transforms.ToTorchImage):  # type: ignore[misc]
    """The stock one makes its NCHW copy on the host, so a batch would come back from the device."""

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, Any]:
        state, memory = super().declare_state_and_memory(previous_state)
        return state, memory and replace(memory, device=state.device)


class CentreCropDecoder(rgb_image.CenterCropRGBImageDecoder):  # type: ignore[misc]
    """The stock one cuts a square whatever the target's shape, and rounds its side down."""

    @property
    def get_crop_generator(self) -> Callable[..., geometry.Crop]:
        target_height, target_width = self.output_size

        def crop(height: int, width: int, _: None, share: float) -> geometry.Crop:
            found: geometry.Crop = _centre(Size(height, width), Size(target_height, target_width), share)
            return found

        return crop


class DecodeBySample(rgb_image.SimpleRGBImageDecoder):  # type: ignore[misc]
    """Crops around boxes, or reads PNG: FFCV's compiled steps can do neither.

    Its C functions still decode JPEG data and resize, in threads and without the GIL. `targets` is the last batch's.
    """

    def __init__(self, spec: ImageSpec, threads: Executor) -> None:
        super().__init__()
        self.work, self.threads = spec.work, threads
        self.is_png = spec.manifest.is_png
        self.rng = np.random.default_rng([spec.seed, spec.rank, int(torch.randint(2**62, ()))])
        self.targets: dict[str, list[torch.Tensor]] = {}
        if self.work.task == "detection":
            self.box_addresses = Reader(spec.location.url(FILE), CUSTOM_FIELDS).metadata["f2"]["ptr"]

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, Any]:
        shape, dtype = (*self.work.size, 3), np.dtype(np.uint8)
        return replace(previous_state, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)

    def generate_code(self) -> Callable[..., Any]:
        def decode(indices: NDArray[np.int64], images: NDArray[np.uint8], _: Any, storage: Any) -> NDArray[np.uint8]:
            draws = self.rng.random((len(indices), 5)).tolist()
            targets = list(self.threads.map(lambda *sample: self._fill(storage, *sample), indices, draws, images))
            if self.work.task == "detection":
                self.targets = {"boxes": [boxes for boxes, _ in targets], "labels": [labels for _, labels in targets]}
            return images

        decode.is_python = True  # type: ignore[attr-defined]
        return decode

    def _fill(self, storage: Any, index: int, draws: list[float], image: NDArray[np.uint8]) -> tuple[Any, Any]:
        work = self.work
        detection = work.task == "detection"
        arrays = JSONField.unpack(self.memory_read(self.box_addresses[index], storage)) if detection else {}
        boxes = np.array(arrays.get("boxes", []), np.float32).reshape(-1, 4)
        pixels = self._decode(storage, index)
        crop = work.crop(Size(*pixels.shape[:2]), boxes, draws)
        resize_crop(pixels, crop.top, crop.top + crop.height, crop.left, crop.left + crop.width, image)
        if not detection:
            return None, None
        if flip := work.is_random and draws[4] < 0.5:
            image[:] = image[:, ::-1]
        moved = geometry.move_boxes(boxes, crop, work.size, flip)
        return torch.from_numpy(moved), torch.from_numpy(np.array(arrays["box_labels"], np.int64))

    def _decode(self, storage: Any, index: int) -> NDArray[np.uint8]:
        field = self.metadata[index]
        encoded = self.memory_read(field["data_ptr"], storage)
        height, width = int(field["height"]), int(field["width"])
        if field["mode"] == RAW:
            return np.asarray(encoded).reshape(height, width, 3)
        if self.is_png[index]:
            return np.asarray(with_pillow(encoded.tobytes()))
        pixels = np.empty((height, width, 3), np.uint8)
        imdecode(encoded, pixels, height, width, height, width)
        return pixels


class ProcessRows(BytesDecoder):  # type: ignore[misc]
    """The shared work, in threads, for data that FFCV has no operations for. The stock decoder pads to the longest."""

    def __init__(self, spec: LoaderSpec, threads: Executor, count: int) -> None:
        super().__init__()
        self.spec, self.threads, self.count = spec, threads, count

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, Any]:
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        def process(indices: NDArray[np.int64], _: None, records: Any, storage: Any) -> Batch:
            if not len(indices):
                return {}
            shares = np.array_split(records["ptr"][indices], self.count)  # a task costs more than a short sample
            done = self.threads.map(partial(self._process, storage), shares)
            batch = self.spec.work.collate(list(chain.from_iterable(done)))
            return pinned(self.spec.device, batch) if self.spec.pin_memory else batch

        process.is_python = True  # type: ignore[attr-defined]
        return process

    def _process(self, storage: Any, addresses: NDArray[np.uint64]) -> list[Sample]:
        work = self.spec.work
        return [work.process(from_record(work.schema, self.memory_read(at, storage).tobytes())) for at in addresses]
