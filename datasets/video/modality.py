"""Video, as the harness sees it."""

import logging
from ctypes.util import find_library
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from loaderbench.datasets.extras import import_extra
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.modality import Case, Footprint, Lengths, Modality
from loaderbench.datasets.schema import Schema, Work
from loaderbench.datasets.sources.source import Forecast
from loaderbench.datasets.video import decoders, sources
from loaderbench.errors import Unavailable, Unsupported

if TYPE_CHECKING:
    from loaderbench.datasets.audit import ContentAudit
    from loaderbench.datasets.objective import Objective
    from loaderbench.settings import Config

log = logging.getLogger(__name__)

_ANOMALIES = {
    "has_count": "without a frame count in the header",
    "has_even_rate": "with a variable frame rate",
    "seekable": "without sound timestamps, which are decoded from the beginning",
}


class Video(Modality):
    unit, samples = "frames", "clips"
    decoders, transforms, models = ("pyav", "torchcodec"), ("none",), ("video_cnn",)
    remedies = (("smaller videos", "more keyframes", "decoder=torchcodec"), ("videos stored at dataset.image_size",))

    def work(self, config: "Config", manifest: Manifest) -> Work:
        from loaderbench.datasets.video.work import VideoWork

        import_extra("video")
        if config.decoder == "torchcodec":
            if unsuited := int((manifest.columns["suits_torchcodec"] == 0).sum()):
                raise Unsupported(
                    f"torchcodec would give the wrong frames of {unsuited:,} of the clips, as it does of AVI with "
                    "B-frames and of MPEG streams: copy them into MP4, or use decoder=pyav."
                )
            _require_ffmpeg()
        knobs = config.dataset.knobs
        size = Size(knobs["image_size"], knobs["image_size"])
        return VideoWork(knobs["frames"], knobs["stride"], size, config.decoder, augment=config.phase == "train")

    def audit(self) -> "type[ContentAudit]":
        from loaderbench.datasets.video.work import VideoAudit

        return VideoAudit

    def objective(self, schema: Schema) -> "Objective":
        from loaderbench.datasets.video.model import VideoClassification

        return VideoClassification()

    def lengths(self, config: "Config", manifest: Manifest) -> Lengths:
        frames, stride = (config.dataset.knobs[name] for name in ("frames", "stride"))
        return Lengths(np.minimum(-(-manifest.columns["frames"] // stride), frames), frames)

    def usable_decoders(self) -> list[str]:
        return super().usable_decoders() if find_library("avcodec") else ["pyav"]

    def summary(self, manifest: Manifest) -> str:
        counts = {words: int((manifest.columns[name] == 0).sum()) for name, words in _ANOMALIES.items()}
        kinds = [
            f"classes: {len(manifest.classes):,}",
            *(f"{count:,} {words}" for words, count in counts.items() if count),
        ]
        return f"{len(manifest):,} clips of {manifest.columns['frames'].sum():,} frames in all ({'; '.join(kinds)})"

    def check(self, config: "Config", manifest: Manifest) -> None:
        lengths, frames = self.lengths(config, manifest)
        if short := int((lengths != frames).sum()):
            text = "%s of the clips are too short for %d frames at a stride of %d, and are padded."
            log.warning(text, f"{short:,}", frames, config.dataset.knobs["stride"], extra={"once": True})

    def footprint(self, config: "Config", manifest: Manifest | None) -> Footprint | None:
        frames, side = (config.dataset.knobs[name] for name in ("frames", "image_size"))
        return Footprint(frames * side**2 * 3 * 4, f"clips of {frames} frames of {side}×{side}", "dataset.frames")

    def costs(self, config: "Config", data: Forecast) -> tuple[float, float]:
        frames, side = (config.dataset.knobs[name] for name in ("frames", "image_size"))
        return 3e-3 + 4e-8 * frames * data.extent**2, 2e-7 * frames * side**2

    def conformance_cases(self, part: str, folder: Path) -> list[Case]:
        video = {"dataset": "video", "dataset.path": _mixed_videos(folder / "video"), "workers": 0}
        video |= {"dataset.frames": 3, "dataset.image_size": 16}
        return {
            "basics": [Case(video | {"workers": 2})],
            "remote": [Case(video | {"storage": "minio", "ranks": 2, "filter": ["0", "2"]})],
        }.get(part, [])


def _require_ffmpeg() -> None:
    """torchcodec looks for it only when it is given a video."""
    try:
        next(decoders.with_torchcodec(sources.encode([np.zeros((16, 16, 3), np.uint8)]), [0]))
    except (RuntimeError, OSError) as error:
        raise Unavailable(
            "torchcodec cannot decode video without FFmpeg's libraries: install `ffmpeg` with apt or conda, or use "
            "decoder=pyav."
        ) from error


def _mixed_videos(root: Path) -> Path:
    """In every container, with several keyframes each. Some are too short for a clip."""
    kinds = [
        ("mp4", "mp4", "libx264"),
        ("mkv", "matroska", "libx264"),
        ("webm", "webm", "libvpx"),
        ("avi", "avi", "mpeg4"),
    ]
    for index in range(0 if root.is_dir() else 37):
        suffix, format, codec = kinds[index % 4]
        path = root / str(index % 3) / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        pictures = sources.drifting(np.random.default_rng(index), 3 + index % 19, 32)
        path.write_bytes(sources.encode(pictures, format, codec, {"g": "5"}))
    return root
