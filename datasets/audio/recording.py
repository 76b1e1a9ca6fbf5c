"""Checking a user's recording. What libsndfile reads whole keeps its bytes, and the rest becomes WAV or FLAC."""

import io
import math
import re
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.sources.media import BadFile, Loaded, TooLong
from loaderbench.datasets.sources.source import Segment

SUFFIXES = ("wav", "flac", "mp3", "ogg", "snd")  # of the prepared files
# Not all that FFmpeg knows: a playlist would open other files.
_CONTAINERS = "mov,matroska,wav,mp3,aac,asf,flac,ogg,amr,caf,aiff,ac3,wv,ape,nistsphere,avi"
_MP3_PADDING_BYTES = 4096  # more than the silent frames that an encoder leaves at the end
_UNKNOWN_SIZE = 2**31 - 2**12  # from here on a header's size stands for "to the end", as a pipe leaves it
_UNKNOWN_FRAMES = 2**62
_WHOLE = 0.9  # of the duration in a container's header, which is often a little off
_CUT = "Cut {} from their files, and stored them without further loss as WAV or FLAC, for all loaders."
_CONVERTED = "Converted {} to FLAC with FFmpeg, for all loaders, since libsndfile cannot read them whole."


class _NeedsFFmpeg(Exception):
    """The message says why libsndfile does not serve."""


def load_recording(file: IO[bytes], segment: Segment | None, max_seconds: float) -> Loaded:
    try:
        return _with_libsndfile(file, segment, max_seconds)
    except _NeedsFFmpeg as cause:
        if not find_spec("av"):
            raise BadFile(f"{cause}; if FFmpeg can read it, run `loaderbench install video`, which adds that") from None
        file.seek(0)
        return _with_ffmpeg(file, segment, max_seconds, str(cause))


def _with_libsndfile(file: IO[bytes], segment: Segment | None, max_seconds: float) -> Loaded:
    import soundfile

    sound = None
    try:
        with (sound := soundfile.SoundFile(file)):
            rate, suffix = sound.samplerate, sound.format.lower().replace("wavex", "wav")
            if _is_cut_off(sound.extra_info) or (sound.frames > _UNKNOWN_FRAMES and suffix != "flac"):
                raise BadFile("it is cut off, or its header gives no length")
            if not 0 < sound.frames <= _UNKNOWN_FRAMES:
                raise _NeedsFFmpeg("it has no samples, or its header gives no length")
            if segment and suffix == "mp3" and not _has_mp3_length(file) and find_spec("av"):
                raise _NeedsFFmpeg("no header gives its true length")
            segment = segment and segment.within(sound.frames / rate)
            first, last = (round(time * rate) for time in segment) if segment else (0, sound.frames)
            if last - first > max_seconds * rate:
                raise TooLong((last - first) / rate, max_seconds)
            if first:
                sound.seek(first)
            samples = sound.read(last - first, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        cause = f"not a whole WAV, FLAC, MP3 or Ogg file ({error.error_string.strip('. ')})"
        raise (_NeedsFFmpeg if sound is None else BadFile)(cause) from None
    if not len(samples) or not np.isfinite(samples).all():
        raise BadFile("some of its samples are not numbers" if len(samples) else "it has no samples")
    if suffix == "mp3" and not segment and _has_more_mp3_frames(file):
        raise _NeedsFFmpeg("only its beginning would be decoded, since no header gives its true length")
    if suffix == "mp3" and len(samples) < 0.99 * (last - first) and _has_mp3_length(file):
        raise BadFile(f"it is cut off after {(first + len(samples)) / sound.frames:.0%} of its length")
    if segment:
        is_kept = suffix in ("wav", "flac") and sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE"))
        return Loaded(_encoded(samples, rate, *((suffix, sound.subtype) if is_kept else ("flac", "PCM_16"))), _CUT)
    file.seek(0)
    return Loaded(_row(file.read(), suffix, samples, rate))


def _with_ffmpeg(file: IO[bytes], segment: Segment | None, max_seconds: float, cause: str) -> Loaded:
    import av

    try:
        with av.open(file, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore") as container:
            stream: Any = container.streams.best("audio")
            if stream is None or stream.codec_context is None:
                raise BadFile("it has no audio that can be decoded")
            # Other containers' durations are estimates from the bit rate.
            is_exact = container.format.name.startswith(("mov", "matroska")) and container.duration
            declared = (
                float(stream.duration * stream.time_base if stream.duration else container.duration / 1e6)
                if is_exact
                else 0
            )
            if segment and not declared:
                declared = float(
                    sum((one.duration or 0) * one.time_base for one in container.demux(stream) if one.size)
                )
                container.seek(0)
            segment = segment and segment.within(declared)
            samples, rate = _decoded(container, stream, segment or Segment(0, math.inf), max_seconds)
    except av.FFmpegError:
        raise BadFile(cause) from None
    if len(samples) < _WHOLE * rate * (segment.end - segment.start if segment else declared) - rate / 10:
        raise BadFile(f"it is cut off after {len(samples) / rate:.1f} s")
    return Loaded(_encoded(samples, rate, "flac", "PCM_16"), _CUT if segment else _CONVERTED)


def _decoded(container: Any, stream: Any, segment: Segment, max_seconds: float) -> tuple[NDArray[np.float32], int]:
    import av

    origin = float((stream.start_time or 0) * stream.time_base)
    is_sought = segment.start > 1 and container.format.name.startswith(("mov", "matroska"))
    if is_sought:  # to a second before the start, in which the decoder settles
        container.seek(int((origin + segment.start - 1) / stream.time_base), stream=stream)
    parts, resampler, rate, at, kept = [], None, 0, 0, 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":  # MP3s that were joined have tags between them
                raise
            continue
        for frame in frames:
            if not resampler:
                rate, at = frame.rate, round((frame.time - origin) * frame.rate) if is_sought else 0
                resampler = av.AudioResampler("flt", frame.layout, rate)
            for own in resampler.resample(frame):
                first, last = (max(0, round(min(time * rate - at, own.samples))) for time in segment)
                parts.append(own.to_ndarray().reshape(own.samples, -1)[first:last])
                at, kept = at + own.samples, kept + last - first
        if kept > max_seconds * rate:
            raise TooLong(
                max(kept / rate, min(segment.end, (container.duration or 0) / 1e6) - segment.start), max_seconds
            )
        if rate and at >= segment.end * rate:
            break
    if not kept:
        raise BadFile("it has no samples")
    return np.concatenate(parts), rate


def _encoded(samples: NDArray[np.float32], rate: int, suffix: str, subtype: str) -> dict[str, Any]:
    import soundfile

    file = io.BytesIO()
    try:
        soundfile.write(file, samples, rate, subtype, format=suffix)
    except soundfile.LibsndfileError as error:
        raise BadFile(f"it cannot be stored as {suffix.upper()} ({error.error_string.strip('. ')})") from None
    return _row(file.getvalue(), suffix, samples, rate)


def _row(content: bytes, suffix: str, samples: NDArray[np.float32], rate: int) -> dict[str, Any]:
    index = SUFFIXES.index(suffix if suffix in SUFFIXES else "snd")
    return {"audio": content, "suffix": index, "rate": rate, "channels": samples.shape[1], "frames": len(samples)}


def _is_cut_off(log: str) -> bool:
    """libsndfile reads what is left of a WAV or an Ogg, and says so only in its log."""
    sizes = re.search(r"^data *: (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    return bool(sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE) or "Junk after the last page" in log


def _has_more_mp3_frames(file: IO[bytes]) -> bool:
    """libsndfile reads no further than a Xing header says, or without one, than it guesses from the first bit rate."""
    rest = file.read(_MP3_PADDING_BYTES)
    return len(rest) == _MP3_PADDING_BYTES and bool(re.match(rb"\xff[\xe0-\xff]|ID3", rest))


def _has_mp3_length(file: IO[bytes]) -> bool:
    """Whether a Xing or Info header follows any ID3 tag."""
    position = file.tell()
    file.seek(0)
    tag = file.read(10)
    file.seek(10 + sum(byte << 7 * at for at, byte in enumerate(tag[:5:-1])) if tag.startswith(b"ID3") else 0)
    found = re.search(b"Xing|Info", file.read(64))
    file.seek(position)
    return bool(found)
