"""The work that every loader does on video (choose a clip, decode, crop, resize and stack), and its audit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate
from torchvision.transforms.v2 import functional

from loaderbench.datasets.audit import ContentAudit, LayoutWatch
from loaderbench.datasets.image import geometry
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.schema import Batch, Row, Sample, Work
from loaderbench.datasets.video import decoders
from loaderbench.datasets.video.decoders import Pixels, in_sequence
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
    skips_payload: bool = False  # each clip is empty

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
        if self.skips_payload:
            return start, []
        indices = self.indices(start, int(row["frames"]))
        frames = self.decode(row["video"], indices, bool(row["seekable"]))
        if len(frames) != len(indices):
            raise ValueError(f"{self.decoder} found {len(frames)} of the {len(indices)} frames of clip {row['id']}")
        return start, frames

    def for_ids(self) -> "VideoWork":
        return replace(self, size=Size(1, 1), skips_payload=True)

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


_NEIGHBOUR_MARGIN = 0.1  # in 255ths: how much better a neighbouring frame may fit, as it can in a still scene
_ENOUGH_BITS = 50


class VideoLayout(LayoutWatch):
    work: VideoWork

    def problem_of(self, batch: Any, fields: Sequence[str] = ("id", "label", "start", "length", "video")) -> str | None:
        if problem := super().problem_of(batch, fields):
            return problem
        video, shape = batch["video"], (self.work.frames, 3, *self.work.size)
        if not isinstance(video, torch.Tensor) or (video.dtype, video.shape[1:]) != (torch.float32, shape):
            return f"Clips must be one float32 tensor of N × {' × '.join(map(str, shape))}."
        return None


class VideoAudit(ContentAudit):
    """A frame must be within `tolerance` of the source's on average, and no closer to the one before or after."""

    layout = VideoLayout
    work: VideoWork

    def compare(self, batch: Batch) -> None:
        for at, id in enumerate(map(int, batch["id"])):
            row, start = self.data.row(id), int(batch["start"][at])
            last, indices = self.work.last_start(row["frames"]), self.work.indices(start, row["frames"])
            self.augmentations.append((id, start, last + 1))
            clip = 255 * batch["video"][at].cpu().numpy()
            if int(batch["label"][at]) != row["label"]:
                self.problems.setdefault("label", f"Clip {id} has label {batch['label'][at]}, not {row['label']}.")
            if not 0 <= start <= last or (not self.work.augment and start != last // 2):
                self.problems.setdefault("start", f"Clip {id} starts at frame {start} of {row['frames']}.")
            elif int(batch["length"][at]) != len(indices) or clip[len(indices) :].any():
                self.problems.setdefault("length", f"Clip {id} must have {len(indices)} frames, and then zeros.")
            else:
                self._check_frames(id, row, indices, clip)

    def augmentation_problem(self, batches: Sequence[tuple[int, int, int]]) -> str | None:
        """A repeat is reported only when there are enough clips to rule out chance."""
        bits = sum(np.log2(choices) for choices in {id: choices for id, _, choices in batches}.values())
        if self.work.augment and bits >= _ENOUGH_BITS and len(set(batches)) <= len(batches) / 2:
            return "Every clip started at the same frame in both epochs: the start is fixed, or seeded alike."
        return None

    def _check_frames(self, id: int, row: Any, indices: range, clip: Any) -> None:
        near = sorted({index + step for index in indices for step in (-1, 0, 1)} - {-1, row["frames"]})
        source = dict(zip(near, map(self.work.resized, in_sequence(row["video"], near)), strict=True))
        for index, frame in zip(indices, clip, strict=False):
            own, *others = (np.abs(frame - source.get(index + step, source[index])).mean() for step in (0, -1, 1))
            if not own <= self.tolerance:
                self.problems.setdefault(
                    "frames", f"Frame {index} of clip {id} differs from the source by {own:.1f}/255."
                )
            elif min(others) < own - _NEIGHBOUR_MARGIN:
                self.problems.setdefault("frames", f"In place of frame {index}, clip {id} has its neighbour.")
