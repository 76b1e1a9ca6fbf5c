"""The work that every loader does on video: choose a clip, decode it, crop and resize its frames, and stack them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate
from torchvision.transforms.v2 import functional

from loaderbench.datasets.image import geometry
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.schema import Batch, Row, Sample, Work
from loaderbench.datasets.video import decoders
from loaderbench.datasets.video.decoders import Pixels
from loaderbench.datasets.video.sources import SCHEMA

DECODERS = {"pyav": decoders.by_seeking, "torchcodec": decoders.with_torchcodec}
_FIELDS = ("id", "label", "start", "length", "video")  # a library may add its own to a sample


@dataclass(frozen=True)
class VideoWork(Work):
    """A batch has `id`, `label`, `start` and `length` (int64), and `video` (float32 of 0..1, N × frames × 3 × H × W).

    A clip is every `stride`th frame from `start`, which is random with `augment`, and else in the middle. Where a file
    is too short, the frames beyond `length` are 0.
    """

    schema = SCHEMA

    frames: int
    stride: int
    size: Size
    decoder: str = "pyav"
    augment: bool = True

    def last_start(self, available: int) -> int:
        return max(0, available - 1 - (self.frames - 1) * self.stride)

    def indices(self, start: int, available: int) -> range:
        return range(start, available, self.stride)[: self.frames]

    def decode(self, payload: bytes, indices: Sequence[int] = (0,), is_seekable: bool = True) -> list[Pixels]:
        return list((DECODERS[self.decoder] if is_seekable else decoders.in_sequence)(bytes(payload), indices))

    def decode_row(self, row: Row) -> tuple[int, list[Pixels]]:
        """The clip's start, and its frames as they are stored."""
        last = self.last_start(int(row["frames"]))
        start = int(torch.randint(last + 1, ())) if self.augment else last // 2
        indices = self.indices(start, int(row["frames"]))
        frames = self.decode(row["video"], indices, bool(row["seekable"]))
        if len(frames) != len(indices):
            raise ValueError(f"{self.decoder} found {len(frames)} of the {len(indices)} frames of clip {row['id']}")
        return start, frames

    def process(self, row: Row) -> Sample:
        start, frames = self.decode_row(row)
        video = np.zeros((self.frames, 3, *self.size), np.float32)
        for place, pixels in zip(video, frames, strict=False):
            np.multiply(self.resized(pixels), np.float32(1 / 255), out=place)
        ints = {"id": int(row["id"]), "label": int(row["label"]), "start": start, "length": len(frames)}
        return {**ints, "video": torch.from_numpy(video)}

    def collate(self, samples: Sequence[Sample]) -> Batch:
        batch: Batch = {name: default_collate([each[name] for each in samples]) for name in _FIELDS}
        return batch

    def resized(self, pixels: Pixels) -> NDArray[np.uint8]:
        """The largest central square, at `size` and with the channels first."""
        top, left, height, width = geometry.centre(Size(*pixels.shape[:2]), self.size)
        square = torch.from_numpy(np.ascontiguousarray(pixels[top : top + height, left : left + width]))
        resized: NDArray[np.uint8] = functional.resize(square.permute(2, 0, 1), list(self.size)).numpy()
        return resized
