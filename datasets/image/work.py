"""The work that every loader does on images: decode, crop, flip, normalise and stack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch.utils.data import default_collate
from torchvision.transforms.v2 import functional

from loaderbench import user_code as factory
from loaderbench.datasets.image import geometry
from loaderbench.datasets.image.decoders import DECODERS, Picture, header_of, load_reduced, resized, size_of
from loaderbench.datasets.image.geometry import Crop, Size
from loaderbench.datasets.image.record import NO_BOXES, NO_LABELS, SCHEMAS, Boxes, Task
from loaderbench.datasets.schema import Batch, Ints, Row, Sample, Schema, Work

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)
CUTOUT = 8
IMAGENET_CENTRE = 224 / 256


@dataclass(frozen=True)
class ImageWork(Work):
    """Call `process` on each row and `collate` on each batch. Random choices come from torch's generator.

    A batch has `id` (int64, N) and `image` (float32, NCHW); then `label` (int64, N) for classification, or `boxes` and
    `labels` (a tensor per image) for detection. A library with operators of its own reads the fields and does the same:

    ==========  ===============================================  ========================
    transform   with `augment`                                   without
    ==========  ===============================================  ========================
    paper       centre crop, flip, normalise, zero a square      centre crop, normalise
    imagenet    random-area crop, flip, normalise                87.5% centre, normalise
    none        centre crop, scale to 0..1                       the same
    detection   box-safe crop, flip (not under `none`)           the whole image
    ==========  ===============================================  ========================

    The crop is resized to `size`. With `rect` the whole image is fitted within `size`, and padded to its batch.
    With `finishes_on_device`, `image` is uint8 until `finish` normalises it, and `blank` stands for the zeros.
    """

    task: Task
    size: Size
    transform: str = "paper"
    decoder: str = "pil"
    augment: bool = True
    rect: bool = False
    factory: str | None = None
    record_rng_draw: bool = False  # by each sample's random `draw`, `verify` sees workers that share a seed
    finishes_on_device: bool = False
    reduced_decode: bool = False
    skips_payload: bool = False  # each image is one black pixel

    @property
    def schema(self) -> Schema:
        return SCHEMAS[self.task]

    @cached_property
    def is_random(self) -> bool:
        return self.augment and self.transform != "none"

    @property
    def mean_and_std(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """What is subtracted from pixels of 0..1, and what they are then divided by."""
        return (np.zeros_like(MEAN), np.ones_like(STD)) if self.transform == "none" else (MEAN, STD)

    @cached_property
    def _scale_and_shift(self) -> tuple[NDArray[Any], NDArray[Any]]:
        mean, std = self.mean_and_std
        return (1 / (255 * std))[:, None, None], (mean / std)[:, None, None]

    @cached_property
    def blank(self) -> NDArray[np.uint8]:
        """Each channel's value in a cutout or in padding, in the images that are handed over."""
        return np.rint(255 * self.mean_and_std[0] * self.finishes_on_device).astype(np.uint8)[:, None, None]

    def decode(self, payload: bytes | torch.Tensor) -> Picture:
        if isinstance(payload, torch.Tensor):  # by the library's own decoder
            return payload
        if not self.reduced_decode:
            return DECODERS[self.decoder](payload)
        header = header_of(payload)
        return load_reduced(header, *self._choose(size_of(header), NO_BOXES)[1:])[0]

    def for_ids(self) -> "ImageWork":
        return replace(self, skips_payload=not self.factory)  # a user's transform makes draws that only it knows

    def process(self, row: Row) -> Sample:
        encoded, is_labelled = row["image"], self.task == "classification"
        boxes, box_labels = (NO_BOXES, NO_LABELS) if is_labelled else (row["boxes"], row["box_labels"])
        if self.factory:
            image, boxes, box_labels = self._apply_custom(self.decode(encoded), boxes, box_labels)
        elif self.skips_payload:
            self._draws()
            image = torch.zeros(3, 1, 1, dtype=torch.uint8 if self.finishes_on_device else torch.float32)
        else:
            image, boxes = self._apply(encoded, boxes)
        sample: Sample = {"id": int(row["id"]), "image": image}
        if is_labelled:
            sample["label"] = int(row["label"])
        else:
            sample["boxes"] = torch.from_numpy(np.array(boxes, np.float32).reshape(-1, 4))
            sample["labels"] = torch.from_numpy(np.array(box_labels, np.int64))
        if self.record_rng_draw:
            sample["draw"] = int(torch.randint(2**62, ()))
        return sample

    def collate(self, samples: Sequence[Sample]) -> Batch:
        columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        if self.rect:
            columns["size"] = [torch.tensor(image.shape[1:]) for image in columns["image"]]
            largest = Size(*torch.stack(columns["size"]).amax(0).tolist())
            columns["image"] = [self._padded(image, largest) for image in columns["image"]]
        ragged = ("boxes", "labels")
        return {name: values if name in ragged else default_collate(values) for name, values in columns.items()}

    def finish(self, batch: Batch) -> Batch:
        return {**batch, "image": self.normalised(batch["image"])} if self.finishes_on_device else batch

    def normalised(self, images: torch.Tensor) -> torch.Tensor:
        """From uint8 to the float32 that the host would have made, on the images' device."""
        scale, shift = _constants_on(self, images.device)
        return images.float().mul_(scale).sub_(shift)

    def crop(self, image: Size, boxes: Boxes, draws: Sequence[float]) -> Crop:
        """The part of the image to keep, given four uniform draws."""
        if self.task == "detection" and self.is_random:
            return geometry.box_safe(image, boxes, draws)
        if self.task == "detection" or self.rect or (image == self.size and self.transform != "imagenet"):
            return geometry.whole(image)
        if self.transform != "imagenet":
            return geometry.centre(image, self.size)
        return (
            geometry.random_area(image, draws) if self.augment else geometry.centre(image, self.size, IMAGENET_CENTRE)
        )

    def _draws(self) -> list[float]:
        """Five uniform draws, if any are needed."""
        return torch.rand(5).tolist() if self.is_random else []

    def _choose(self, image: Size, boxes: Boxes) -> tuple[list[float], Crop, Size]:
        """The draws, the part to keep, and the size that it gets."""
        draws = self._draws()
        return draws, self.crop(image, boxes, draws), geometry.fit_within(image, self.size) if self.rect else self.size

    def _resized(self, encoded: bytes, boxes: Boxes) -> tuple[Picture, list[float], Crop, Size]:
        """The kept part at its final size, and the choices behind it. SPDL's own operators replace this."""
        picture, scale = header_of(encoded) if self.reduced_decode else self.decode(encoded), 1.0
        draws, crop, size = self._choose(size_of(picture), boxes)
        if self.reduced_decode:
            picture, scale = load_reduced(cast(Image, picture), crop, size)
        return resized(picture, crop, size, scale), draws, crop, size

    def _apply(self, encoded: bytes, boxes: Boxes) -> tuple[torch.Tensor, Boxes]:
        picture, draws, crop, size = self._resized(encoded, boxes)
        flip = self.is_random and draws[4] < 0.5
        # From here on numpy, which uses one thread whatever a model in the same process has set.
        pixels = picture.numpy() if isinstance(picture, torch.Tensor) else np.asarray(picture).transpose(2, 0, 1)
        dtype = np.uint8 if self.finishes_on_device else np.float32
        image: NDArray[Any] = (pixels[:, :, ::-1] if flip else pixels).astype(dtype, order="C")
        if not self.finishes_on_device:
            image *= self._scale_and_shift[0]
            image -= self._scale_and_shift[1]
        if self.task == "detection":
            boxes = geometry.move_boxes(boxes, crop, size, flip)
        elif self.is_random and self.transform == "paper":
            top = int(draws[0] * max(0, size.height - CUTOUT + 1))
            left = int(draws[1] * max(0, size.width - CUTOUT + 1))
            image[:, top : top + CUTOUT, left : left + CUTOUT] = self.blank
        return torch.from_numpy(image), boxes

    def _padded(self, image: torch.Tensor, size: Size) -> torch.Tensor:
        padded = image.new_empty(3, *size).copy_(torch.from_numpy(self.blank))
        padded[:, : image.shape[1], : image.shape[2]] = image
        return padded

    def _apply_custom(self, picture: Picture, boxes: Boxes, box_labels: Ints) -> tuple[torch.Tensor, Boxes, Ints]:
        if isinstance(picture, torch.Tensor):  # one transform must serve every decoder, since `tune` tries each
            picture = functional.to_pil_image(picture)
        if self.task == "classification":
            return _custom_transform(self)(picture), boxes, box_labels
        image, moved, kept = _custom_transform(self)(picture, torch.tensor(boxes), torch.tensor(box_labels))
        return image, moved.numpy(), kept.numpy()


IMAGENET = ImageWork("classification", Size(224, 224))  # what a model assumes of a user's own loader


@cache  # a copy to a GPU from pageable memory would make each step wait for the one before
def _constants_on(work: ImageWork, device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(values).to(device) for values in work._scale_and_shift)


@cache  # kept outside the object, so that spawned workers can be sent a Work whatever the user's function holds
def _custom_transform(work: ImageWork) -> Callable[..., Any]:
    assert work.factory is not None
    transform: Callable[..., Any] = factory.load(work.factory)(work)
    return transform
