"""Whether each sample shows what the source holds: its pixels, label and boxes."""

import math
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from loaderbench.cores import usable_cores
from loaderbench.datasets.audit import ContentAudit, LayoutWatch
from loaderbench.datasets.image.shrunk import original_of
from loaderbench.datasets.image.work import CUTOUT, ImageWork
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Batch, Sample, Work

Pixels = NDArray[np.float32]  # channels first

_BOX_TOLERANCE = 0.05  # pixels
_SINGLE_IMAGE_SLACK = 2.0  # in 255ths: decoders differ most on the few most detailed images
_ZERO = 0.02  # a square cut out before normalising is filled with the mean, rounded to 8 bits
_ENOUGH_IMAGES = 32
_ENOUGH_BITS = 50
_SHARED_SEED = "Augmentation repeats between epochs, ranks or workers: they share a seed."


class ImageLayout(LayoutWatch):
    work: ImageWork

    def __call__(self, batch: Any) -> bool:
        super().__call__(batch)
        if self.work.rect and not self.problem:
            self.values += batch["image"].numel()
            self.own_values += 3 * int(batch["size"].prod(1).sum())
        return self.work.rect

    def problem_of(self, batch: Any, fields: Sequence[str] = ("id", "image")) -> str | None:
        work = self.work
        targets = ["label"] if work.task == "classification" else ["boxes", "labels"]
        if problem := super().problem_of(batch, [*fields, *targets]):
            return problem
        image = batch["image"]
        if not isinstance(image, torch.Tensor):
            return f"Images must be one tensor, not a {type(image).__name__}."
        size = image.shape[2:] if work.rect else work.size
        expected = "NCHW" if work.factory else f"(N, 3, {', '.join(map(str, size))})"
        dtype = "uint8" if work.finishes_on_device else "float32"
        if (
            image.dtype != getattr(torch, dtype)
            or image.ndim != 4
            or not (work.factory or image.shape[1:] == (3, *size))
        ):
            return f"Images must be {dtype} {expected}, not {image.dtype} {tuple(image.shape)}."
        return None


@dataclass
class Augmentation:
    """What can be told of the random choices behind one batch."""

    checksums: dict[int, int] = field(default_factory=dict)
    draws: list[int] = field(default_factory=list)
    choices: list[tuple[bool, int]] = field(default_factory=list)  # whether flipped, and where the cutout is


class ImageAudit(ContentAudit):
    """Allows for other decoders, and checks what can be known of random crops, flips and cutouts."""

    layout = ImageLayout
    work: ImageWork

    def __init__(self, data: Prepared, work: ImageWork, batch_size: int, tolerance: float) -> None:
        super().__init__(data, work, batch_size, tolerance)
        self.reference = replace(work, augment=False, decoder="pil", record_rng_draw=False, finishes_on_device=False)
        # The pixels that an optimisation changes are not the library's fault, so they are measured apart.
        self.stock, self.original = replace(self.reference, reduced_decode=False), original_of(data)
        self._from_stock: list[float] = []
        self._has_known_flips = work.task == "classification" and work.transform == "paper"
        if work.is_random and work.task == "classification" and not self._has_known_flips:
            self.reference = self.reference.for_ids()  # a random crop has no reference, so only labels are compared
        self._differences: list[float] = []
        self._at_hand = np.isin(np.arange(len(data)), data.at_hand())

    @classmethod
    def passes(cls, work: Work) -> list[Work]:
        """First with randomness off. A user's transform may not heed `augment`, so that pass does without it."""
        work = cast(ImageWork, work)
        plain = replace(work, augment=False, factory=None, transform="none" if work.factory else work.transform)
        return [plain, replace(work, record_rng_draw=work.is_random)] if work.is_random or work.factory else [work]

    def compare(self, batch: Batch) -> None:
        seen = Augmentation(draws=[int(draw) for draw in batch.get("draw", ())])
        self.augmentations.append(seen)
        if self.work.factory:
            return  # a user's transform has no reference
        batch = self.work.finish(batch)
        ids = {row: id for row, id in enumerate(map(int, batch["id"])) if self._at_hand[id]}
        # Pillow releases the GIL. The threads end with each batch, since the loader may fork before the next.
        with ThreadPoolExecutor(usable_cores()) as pool:
            references = list(pool.map(self.reference.process, map(self.data.row, ids.values())))
        for (row, id), expected in zip(ids.items(), references, strict=True):
            image = batch["image"][row].cpu().contiguous().numpy()
            self._check_target(id, batch, row, expected)
            if not self.work.is_random:
                self._check_pixels(id, self._difference(image, expected["image"].numpy()))
                self._from_stock.append(self._against_stock(id, image, expected["image"].numpy()))
                continue
            seen.checksums[id] = zlib.crc32(image.data)
            if self._has_known_flips:
                seen.choices.append(self._check_flip_and_cutout(id, image, expected["image"].numpy()))

    def found(self) -> list[str]:
        if self._differences and not (mean := fmean(self._differences)) <= self.tolerance:
            self.problems.setdefault(
                "pixels", f"The pixels differ from the source's by {mean:.1f}/255, above {self.tolerance:g}."
            )
        return super().found()

    def difference_from_stock(self) -> float | None:
        return fmean(self._from_stock) if self._from_stock else None

    def augmentation_problem(self, batches: Sequence[Augmentation]) -> str | None:
        """A repeat is reported only when there are enough samples to rule out chance."""
        if not self.work.is_random:
            return None
        draws = [draw for batch in batches for draw in batch.draws]
        if len(set(draws)) < len(draws):
            return _SHARED_SEED
        pictures = [picture for batch in batches for picture in batch.checksums.items()]
        if len(pictures) >= _ENOUGH_IMAGES and len(set(pictures)) == len(dict(pictures)):
            return "Every image came out the same in both epochs: augmentation is off, or seeded alike."
        flips = [flipped for batch in batches for flipped, _ in batch.choices]
        if len(flips) >= _ENOUGH_BITS and all(flips):
            return "Every image was flipped."
        if len(flips) >= _ENOUGH_BITS and not any(flips):
            return "No image was flipped."
        if draws:
            return None
        # A library's own operators record no draws. Two batches with the same flips and cutouts show a shared seed.
        bits = math.log2(2 * math.prod(max(1, side - CUTOUT) for side in self.work.size))
        choices = [tuple(batch.choices) for batch in batches if len(set(batch.choices)) * bits >= _ENOUGH_BITS]
        return _SHARED_SEED if len(set(choices)) < len(choices) else None

    def _against_stock(self, id: int, image: Pixels, expected: Pixels) -> float:
        if self.stock == self.reference and self.original is self.data:
            return self._differences[-1]
        stock = self.stock.process(self.original.row(id))["image"].numpy()
        height, width = map(min, stock.shape[1:], expected.shape[1:])  # with `rect`, a side may round the other way
        return self._difference(image, stock[:, :height, :width])

    def _check_target(self, id: int, batch: Batch, row: int, expected: Sample) -> None:
        name = "label" if self.work.task == "classification" else "labels"
        label, wanted = _listed(batch[name][row]), _listed(expected[name])
        if label != wanted:
            self.problems.setdefault("label", f"Sample {id} has {name} {label}, and the source {wanted}.")
        if self.work.task == "detection" and not self._boxes_fit(batch["boxes"][row].cpu(), expected["boxes"]):
            boxes = [_listed(boxes.round(decimals=1)[:3]) for boxes in (batch["boxes"][row], expected["boxes"])]
            self.problems.setdefault("boxes", f"Sample {id} has boxes {boxes[0]}, and the source {boxes[1]}.")

    def _boxes_fit(self, boxes: torch.Tensor, expected: torch.Tensor) -> bool:
        if boxes.shape != expected.shape or boxes.dtype != expected.dtype:
            return False
        if not self.work.is_random:
            return torch.allclose(boxes, expected, atol=_BOX_TOLERANCE)
        # A box-safe crop keeps every box within the image, and can only enlarge it.
        limit = torch.tensor(self.work.size[::-1] * 2) + _BOX_TOLERANCE
        grown = (boxes[:, 2:] - boxes[:, :2]) >= (expected[:, 2:] - expected[:, :2]) - _BOX_TOLERANCE
        return bool(((boxes >= -_BOX_TOLERANCE) & (boxes <= limit)).all() and grown.all())

    def _check_flip_and_cutout(self, id: int, image: Pixels, expected: Pixels) -> tuple[bool, int]:
        blank = np.abs(image).max(0) < _ZERO
        squares = _blank_squares(blank)
        if not squares.any():
            self.problems.setdefault("cutout", f"Sample {id} has no {CUTOUT}-pixel cutout.")
        plain, flipped = (self._difference(image, source, blank) for source in (expected, expected[:, :, ::-1]))
        self._check_pixels(id, min(plain, flipped))
        return flipped < plain, int(squares.argmax())

    def _difference(self, image: Pixels, expected: Pixels, ignored: NDArray[np.bool_] | None = None) -> float:
        """The mean, in 255ths. With `rect`, the image is padded beyond the expected part."""
        own = image[:, : expected.shape[1], : expected.shape[2]]
        if own.shape != expected.shape:
            return math.inf
        errors = own - expected
        if ignored is not None:
            np.copyto(errors, 0, where=ignored)
        return float((np.abs(errors, out=errors).mean((1, 2)) * self.work.mean_and_std[1]).mean() * 255)

    def _check_pixels(self, id: int, difference: float) -> None:
        self._differences.append(difference)
        if not difference <= self.tolerance + _SINGLE_IMAGE_SLACK:
            problem = f"Sample {id}'s pixels differ from the source's by {difference:.1f}/255."
            self.problems.setdefault("pixels", problem)


def _blank_squares(blank: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each place of a cutout's top left corner, whether all of its pixels are blank."""
    for axis, side in enumerate(blank.shape):
        blank = np.logical_and.reduce(np.moveaxis(sliding_window_view(blank, min(CUTOUT, side), axis), -1, 0).copy())
    return blank


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
