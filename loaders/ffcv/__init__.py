"""FFCV: one memory-mapped file, decoded and transformed by compiled code in threads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loaderbench.datasets.image.manifest import ImageManifest
from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.adapter import OWN_OPERATORS, Adapter, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.ffcv import build
from loaderbench.loaders.shared.own_operators import refuse_foreign_work, resizes

_STRAY_PNG_SHARE = 0.001


class FFCV(Adapter):
    package = Package(
        "ffcv",
        modules=("ffcv",),
        requirements=("numba==0.68.1", "opencv-python-headless==5.1.0.95", "tqdm==4.70.2"),
        without_dependencies=("ffcv==1.0.2",),  # it asks for opencv-python, which needs libGL
        platforms=("linux",),
        lacks=build.lacks,
        build_environment=build.build_environment,
    )
    supports = Support(
        filter="index", remote=False, modalities=("image", "text", "audio", "video"), optimisations=OWN_OPERATORS
    )
    format = "beton-3"

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        from loaderbench.loaders.ffcv.beton import write_images, write_rows

        (write_images if isinstance(data.manifest, ImageManifest) else write_rows)(data, folder)

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        if isinstance(spec.manifest, ImageManifest):
            refuse_foreign_work("FFCV", spec.of_images().work)
        from loaderbench.loaders.ffcv.loader import RankLoader

        return RankLoader(spec)

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        return int(knobs["prefetch"]) + 1

    def decoder(self, spec: LoaderSpec) -> str:
        manifest = spec.manifest
        if not isinstance(manifest, ImageManifest):
            return super().decoder(spec)
        if not needs_pillow(manifest):
            return "ffcv"
        return "pil" if manifest.is_png.all() else "ffcv+pil"

    def pixel_tolerance(self, spec: LoaderSpec) -> float:
        # It resizes by area, where the shared work is bilinear: up to 7.5 on COCO's images, and 12.5 on CIFAR-10's.
        return 14.0 if isinstance(spec.manifest, ImageManifest) and resizes(spec.of_images()) else 2.0


def needs_pillow(manifest: ImageManifest) -> bool:
    """Whether there are PNGs to decode while loading, which FFCV's compiled steps cannot do.

    A stray one, as in ImageNet, is stored as pixels instead. More would save FFCV work that the others do.
    """
    return bool(manifest.is_png.mean() > _STRAY_PNG_SHARE)
