"""A user's own videos, and made-up ones."""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, takewhile
from typing import IO, Any

import numpy as np

from loaderbench.datasets.schema import Field, Row, Schema
from loaderbench.datasets.sources.media import BadFile, Loaded, MediaSource, TooLong
from loaderbench.datasets.sources.source import SUFFIXES, GeneratedSource, Segment
from loaderbench.datasets.video.decoders import Pixels, by_seeking, open_video, shown_at, to_pixels
from loaderbench.errors import UsageError

SCHEMA = Schema(
    Field("video", "bytes", media="video"),
    Field("label", "int"),
    (Field("frames", "int"), Field("seekable", "int")),
    modality="video",
    task="video_classification",
    suffixes=("mp4", "mkv", "avi", "video"),
)
RATE = 30
_SUFFIXES = {"mov": 0, "matroska": 1, "avi": 2}  # by FFmpeg's name for the container
_WHOLE = 0.9  # of the duration in the header, which is often a little off
_CLOCK_ERROR = 6e-4  # seconds: Matroska rounds times to milliseconds
_CUT = "Cut {} from their files, and encoded them again as H.264, for all loaders."
_UNEVEN = 1.5  # between the longest and the shortest time from frame to frame, beyond what rounding does


@dataclass(frozen=True, kw_only=True)
class Videos(MediaSource):
    """Beside the schema's fields, the manifest says whether a file `has_count` in its header and `has_even_rate`.

    One that is not `seekable` is decoded from its beginning. `suits_torchcodec` is false for those, and for AVI with
    B-frames and MPEG streams, of which it gives other frames than those asked for.
    """

    modality, noun, schema, suffixes = "video", "clip", SCHEMA, SUFFIXES["video"]
    expected = (
        "expected PATH/CLASS/a.mp4, PATH/train/CLASS/a.mp4, files straight in PATH, a CSV or JSONL of them, or Parquet"
    )

    frames: int = 16
    stride: int = 2
    image_size: int = 112

    def load(self, file: IO[bytes], segment: Segment | None) -> Loaded:
        import av

        try:
            cut = segment and self._cut(file, segment)
            file = io.BytesIO(cut) if cut else file
            facts = self._probe(file)
        except av.FFmpegError as error:
            raise BadFile(f"not a whole MP4, MKV, WebM or AVI file ({error.strerror})") from None
        file.seek(0)
        return Loaded({"video": file.read(), **facts}, _CUT if cut else "")

    def _cut(self, file: IO[bytes], segment: Segment) -> bytes | None:
        """The frames shown from its start until before its end, or None if that is the whole file.

        They are encoded again, since a segment seldom starts at a keyframe.
        """
        container, stream = _opened(file)
        with container:
            origin, rate = float((stream.start_time or 0) * stream.time_base), stream.average_rate or RATE
            seconds = (
                float(stream.duration * stream.time_base) if stream.duration else (container.duration or math.inf) / 1e6
            )
            if not (part := segment.within(seconds)):
                return None
            if math.inf > part.end - part.start > self.max_seconds:
                raise TooLong(part.end - part.start, self.max_seconds)
            start, end = (origin + time - _CLOCK_ERROR for time in part)
            if part.start and container.format.name.startswith(("mov", "matroska")):  # others may seek past the time
                container.seek(int(start / stream.time_base), stream=stream)
                timed = ((frame.time, frame) for frame in container.decode(stream))
            else:
                is_counted = container.format.name == "avi"  # its timestamps are unsound with B-frames
                frames = enumerate(container.decode(stream))
                timed = (
                    (origin + at / rate if is_counted or one.time is None else one.time, one) for at, one in frames
                )
            wanted = (to_pixels(frame) for time, frame in takewhile(lambda one: one[0] < end, timed) if time >= start)
            even = (pixels[: len(pixels) // 2 * 2, : pixels.shape[1] // 2 * 2] for pixels in wanted)  # as H.264 needs
            if (first := next(even, None)) is None:
                raise BadFile(f"it has no frame from {part.start:g} to {part.end:g} s")
            return encode(chain([first], even), options={"crf": "18", "preset": "veryfast"}, rate=rate)

    def _probe(self, file: IO[bytes]) -> Mapping[str, int]:
        container, stream = _opened(file)
        with container:
            packets = self._whole_packets(container, stream)
            times, last = [], None
            for last in (frame for packet in [*packets, None] for frame in stream.decode(packet)):
                times.append(last.pts)
            if last is None:
                raise BadFile("it has no frames")
            suffix, has_count = _SUFFIXES.get(container.format.name.split(",")[0], 3), stream.frames > 0
            is_seekable = times == shown_at(packets) and len(set(times)) == len(times)
            is_reordered = times != [packet.pts for packet in packets]
            file.seek(0)
            is_seekable = is_seekable and _is_found(file.read(), len(times) - 1, to_pixels(last))
        gaps = np.diff(sorted(time for time in times if time is not None))
        is_even = not is_seekable or not len(gaps) or gaps.max() <= _UNEVEN * gaps.min()
        facts = {"suffix": suffix, "has_count": has_count, "has_even_rate": bool(is_even)}
        facts["suits_torchcodec"] = is_seekable and (suffix < 2 or (suffix == 2 and not is_reordered))
        return {"frames": len(times), "seekable": int(is_seekable), **facts}

    def _whole_packets(self, container: Any, stream: Any) -> list[Any]:
        """The video's packets. A file that was cut off raises no error: it only ends sooner than its header says."""
        if (declared := (container.duration or 0) / 1e6) > self.max_seconds:
            raise TooLong(declared, self.max_seconds)
        packets = [packet for packet in container.demux() if packet.size]
        timed = [(one.pts if one.pts is not None else one.dts or 0, one) for one in packets]
        start = min((at * one.time_base for at, one in timed), default=0)
        end = max(((at + (one.duration or 0)) * one.time_base for at, one in timed), default=0)
        if end - start > self.max_seconds:
            raise TooLong(float(end - start), self.max_seconds)
        declared = max(declared, stream.frames / stream.average_rate if stream.average_rate else 0)
        if max(end, end - start) < _WHOLE * declared:
            raise BadFile(f"it is cut off after {float(end):.1f} of {float(declared):.1f} s")
        return [packet for packet in packets if packet.stream.index == stream.index]


def _opened(file: IO[bytes]) -> tuple[Any, Any]:
    file.seek(0)
    container, stream = open_video(file)
    if stream is None or stream.codec_context is None:
        container.close()
        raise BadFile("it has no video that can be decoded")
    return container, stream


def _is_found(content: bytes, index: int, expected: Pixels) -> bool:
    """Whether seeking gives the right frame. Some files mark frames as keyframes that are not."""
    import av

    try:
        return np.array_equal(next(by_seeking(content, [index]), ()), expected)
    except av.FFmpegError:
        return False


@dataclass(frozen=True, kw_only=True)
class RandomVideo(GeneratedSource):
    """A texture that drifts, as H.264 in MP4. Each has `source_frames`, and a keyframe every `keyframe_interval`."""

    modality, schema = "video", SCHEMA
    counts = {"train": 1000, "val": 100}  # noqa: RUF012

    source_frames: int = 96
    source_size: int = 128
    keyframe_interval: int = 30
    frames: int = 16
    stride: int = 2
    image_size: int = 112

    def __post_init__(self) -> None:
        if self.source_size % 2:
            raise UsageError(f"dataset.source_size must be even for H.264, not {self.source_size}.")

    @property
    def settings(self) -> object:
        return self.source_frames, self.source_size, self.keyframe_interval

    def typical(self) -> tuple[int, float]:
        nbytes = self.source_frames * self.source_size**2 * (0.02 + 0.25 / self.keyframe_interval)
        return 2000 + round(nbytes), self.source_size

    def generate(self, id: int, rng: np.random.Generator) -> Row:
        options = {"g": str(self.keyframe_interval), "sc_threshold": "0", "preset": "veryfast"}
        content = encode(drifting(rng, self.source_frames, self.source_size), options=options)
        facts = {"suffix": 0, "has_count": True, "has_even_rate": True, "suits_torchcodec": True}
        return {
            "id": id,
            "label": id % len(self.classes),
            "video": content,
            "frames": self.source_frames,
            "seekable": 1,
            **facts,
        }


def drifting(rng: np.random.Generator, count: int, side: int) -> Iterable[Pixels]:
    """No frame is like its neighbours, and no channel like another."""
    texture = np.kron(rng.integers(0, 256, (side // 4 + 1, side // 4 + 1, 3), np.uint8), np.ones((8, 8, 1), np.uint8))
    return (np.roll(texture, (index, 2 * index), (0, 1))[:side, :side] for index in range(count))


def encode(
    pictures: Iterable[Pixels],
    format: str = "mp4",
    codec: str = "libx264",
    options: Mapping[str, str] | None = None,
    times: Sequence[int] | None = None,
    rate: Fraction | int = RATE,
) -> bytes:
    """On one thread, so that the same pictures give the same bytes. `times` are in frames at `rate`."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format, options={"fflags": "bitexact"}) as container:
        stream: Any = container.add_stream(codec, rate, dict(options or {}))
        stream.pix_fmt, stream.codec_context.thread_count = "yuv420p", 1
        for index, pixels in enumerate(pictures):
            if not index:
                stream.height, stream.width, _ = pixels.shape
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels)).reformat(format="yuv420p", threads=1)
            frame.pts, frame.time_base = times[index] if times else index, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
