"""Frames by their index, as upright RGB. No header's count or frame rate is believed, since many are wrong."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # height × width × 3
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf"  # not all that FFmpeg knows: a playlist would open other files


def open_video(video: bytes | IO[bytes]) -> tuple[Any, Any]:
    """PyAV's container and its video stream, which is None if it has none."""
    import av

    file = io.BytesIO(video) if isinstance(video, bytes) else video
    container = av.open(file, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore")
    stream: Any = container.streams.best("video")
    if stream is not None and stream.codec_context is not None:
        stream.codec_context.thread_count = 1
    return container, stream


def to_pixels(frame: Any) -> Pixels:
    pixels: Pixels = frame.to_ndarray(format="rgb24", threads=1)
    return np.rot90(pixels, round(frame.rotation / 90))


def in_sequence(content: bytes, indices: Sequence[int]) -> Iterator[Pixels]:
    """Decodes from the first frame on, which is slow and cannot go wrong. `indices` ascend."""
    container, stream = open_video(content)
    with container:
        wanted = set(indices)
        for index, frame in zip(range(indices[-1] + 1), container.decode(stream), strict=False):
            if index in wanted:
                yield to_pixels(frame)


def by_seeking(content: bytes, indices: Sequence[int]) -> Iterator[Pixels]:
    """Scans the packets for their times, as torchcodec does, and decodes from the keyframe before each wanted frame."""
    container, stream = open_video(content)
    with container:
        packets = [packet for packet in container.demux(stream) if packet.size]
        times = shown_at(packets)
        keyframes = sorted((one.pts, at) for at, one in enumerate(packets) if one.is_keyframe and one.pts is not None)

        def start_of(time: int) -> int:
            before = bisect_right(keyframes, time, key=lambda keyframe: keyframe[0])
            return keyframes[before - 1][1] if before else 0

        for start, group in groupby((times[index] for index in indices if index < len(times)), start_of):
            wanted = set(group)
            stream.codec_context.flush_buffers()
            for frame in (frame for packet in [*packets[start:], None] for frame in stream.decode(packet)):
                if frame.pts in wanted:
                    yield to_pixels(frame)
                    wanted.remove(frame.pts)
                if not wanted:
                    break


def shown_at(packets: Sequence[Any]) -> list[int]:
    """Each frame's presentation time, according to the packets."""
    return sorted(packet.pts for packet in packets if packet.pts is not None and not packet.is_discard)


def with_torchcodec(content: bytes, indices: Sequence[int]) -> Iterator[Pixels]:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(content, dimension_order="NHWC", num_ffmpeg_threads=1)
    yield from decoder.get_frames_at([index for index in indices if index < len(decoder)]).data.numpy()
