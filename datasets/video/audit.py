"""Whether each clip shows the frames that it says, as decoding the file from its beginning gives them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loaderbench.datasets.audit import ContentAudit, LayoutWatch
from loaderbench.datasets.schema import Batch
from loaderbench.datasets.video.decoders import in_sequence
from loaderbench.datasets.video.work import VideoWork

_NEIGHBOUR_MARGIN = 0.1  # in 255ths: by so much a neighbouring frame may fit better, as in a still scene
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
        """Silent when chance could explain it."""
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
