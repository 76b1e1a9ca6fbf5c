"""`spdl.io`: FFmpeg decodes, crops and scales each image in one call, without the GIL."""

import signal
import threading
from dataclasses import dataclass, fields

import spdl.io
from spdl.io.utils import get_ffmpeg_versions

from loaderbench.datasets.image.decoders import Picture
from loaderbench.datasets.image.geometry import Crop, Size
from loaderbench.datasets.image.record import Boxes
from loaderbench.datasets.image.work import ImageWork
from loaderbench.errors import Unavailable, Unsupported
from loaderbench.loaders.adapter import ImageSpec

# The pixels that one chroma sample of a JPEG covers, across and down.
_SUBSAMPLING = {"yuvj420p": (2, 2), "yuvj422p": (2, 1), "yuvj440p": (1, 2), "yuvj411p": (4, 1)}
_SHORTEST_SIDE = 8  # below it, FFmpeg's scaler gives other colours than libjpeg


@dataclass(frozen=True)
class SpdlWork(ImageWork):
    upsample_chroma: bool = True

    def _resized(self, encoded: bytes, boxes: Boxes) -> tuple[Picture, list[float], Crop, Size]:
        packets = spdl.io.demux_image(encoded)
        stored = Size(packets.height, packets.width)
        if min(stored) < _SHORTEST_SIDE:
            return super()._resized(encoded, boxes)
        draws, crop, size = self._choose(stored, boxes)
        filters = f"crop=w={crop.width}:h={crop.height}:x={crop.left}:y={crop.top}:exact=1"
        if self.upsample_chroma and packets.pix_fmt in _SUBSAMPLING:
            filters = _at_full_chroma(filters, stored, *_SUBSAMPLING[packets.pix_fmt])
        flags = "bilinear+full_chroma_int+full_chroma_inp"
        filters += f",scale=w={size.width}:h={size.height}:flags={flags},format=pix_fmts=rgb24"
        frames = spdl.io.decode_packets(packets, filter_desc=filters)
        return spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(2, 0, 1), draws, crop, size


def _at_full_chroma(crop: str, stored: Size, across: int, down: int) -> str:
    """Filters that upsample the chroma planes as libjpeg does, and then `crop`. Cropping first shifts the colours."""
    if stored.width % across == 0 and stored.height % down == 0:
        return f"scale=flags=bilinear,format=pix_fmts=yuvj444p,{crop}"
    # The last chroma sample reaches past the edge. That conversion would squeeze it in, so each plane is scaled apart.
    chroma = f"scale=w=iw*{across}:h=ih*{down}:flags=bilinear,setsar=1,{crop}"
    return (
        f"extractplanes=y+u+v[y][u][v];[y]setsar=1,{crop}[Y];[u]{chroma}[U];[v]{chroma}[V];"
        "[Y][U][V]mergeplanes=0x001020:yuvj444p"
    )


def with_own_decoder(spec: ImageSpec) -> SpdlWork:
    if spec.work.factory:
        raise Unsupported("spdl.io crops and scales as it decodes, so it cannot apply a custom transform.")
    _load_ffmpeg()
    shared = {field.name: getattr(spec.work, field.name) for field in fields(spec.work)}
    return SpdlWork(**shared, upsample_chroma=spec.knobs["upsample_chroma"] is not False)


def _load_ffmpeg() -> None:
    try:
        get_ffmpeg_versions()
    except RuntimeError:
        raise Unavailable("spdl.io needs FFmpeg's libraries: install ffmpeg, from apt or conda-forge.") from None
    # SPDL's logger has now taken over SIGTERM, on which a training script may save its checkpoint.
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
