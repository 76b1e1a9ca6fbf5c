"""The shared work as an FFCV pipeline: its stock operations, and decoders for the crops and the data that it lacks."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numba
import numpy as np
import torch
from ffcv import transforms
from ffcv.fields import JSONField, rgb_image
from ffcv.fields.bytes import BytesDecoder
from ffcv.libffcv import imdecode, resize_crop
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.reader import Reader
from numpy.typing import NDArray

from loaderbench.datasets.image import geometry
from loaderbench.datasets.image.decoders import with_pillow
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.image.work import CUTOUT, IMAGENET_CENTRE
from loaderbench.datasets.schema import Batch, Sample
from loaderbench.loaders.adapter import ImageSpec, LoaderSpec
from loaderbench.loaders.ffcv import needs_pillow
from loaderbench.loaders.ffcv.beton import CUSTOM_FIELDS, FILE, RAW
from loaderbench.loaders.shared.own_operators import resizes
from loaderbench.loaders.shared.records import to_row

_centre = numba.njit(geometry.centre, fastmath=False)  # fast arithmetic could round a side the other way


def decoder(spec: ImageSpec, threads: Executor) -> Any:
    """From the file to bytes of the target's size, in NHWC."""
    work = spec.work
    if work.task == "detection" or needs_pillow(spec.manifest):
        return DecodeBySample(spec, threads)
    if not resizes(spec):
        return rgb_image.SimpleRGBImageDecoder()
    if work.transform == "imagenet" and work.augment:
        return rgb_image.RandomResizedCropRGBImageDecoder(work.size)
    return CentreCropDecoder(work.size, IMAGENET_CENTRE if work.transform == "imagenet" else 1.0)


def finishing_steps(spec: ImageSpec) -> list[Any]:
    """From there to the batch."""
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
    """After the copy, as in FFCV's examples. By torch, since its own operation needs CuPy there."""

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
            if not self.spec.pin_memory:
                return batch
            with torch.cuda.device(self.spec.device):
                return {name: value.pin_memory() if torch.is_tensor(value) else value for name, value in batch.items()}

        process.is_python = True  # type: ignore[attr-defined]
        return process

    def _process(self, storage: Any, addresses: NDArray[np.uint64]) -> list[Sample]:
        work = self.spec.work
        return [work.process(to_row(work.schema, self.memory_read(at, storage).tobytes())) for at in addresses]
