"""FFCV: one memory-mapped file, decoded and transformed by compiled code in threads."""

import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Mapping
from os import environ, pathsep
from pathlib import Path
from typing import Any

from loaderbench.datasets.image.manifest import ImageManifest
from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.adapter import OWN_OPERATORS, Adapter, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.own_operators import refuse_foreign_work, resizes

OPENCV_HEADERS = Path("/usr/include/opencv4")
OPENCV_MODULES = ("core", "imgproc")  # all that FFCV uses, for a fraction of the packages that libopencv-dev pulls in
_STRAY_PNG_SHARE = 0.001


def lacks() -> str | None:
    """The system packages that FFCV needs in order to compile, if any are missing."""
    present = {
        "g++": shutil.which("g++") is not None,
        "pkg-config": shutil.which("pkg-config") is not None,
        "python3-dev": Path(sysconfig.get_path("include"), "Python.h").exists(),
        "libturbojpeg0-dev": _known("libturbojpeg"),
    }
    if not _known("opencv4"):
        present |= {
            f"libopencv-{name}-dev": (OPENCV_HEADERS / f"opencv2/{name}.hpp").exists() for name in OPENCV_MODULES
        }
    missing = [name for name, found in present.items() if not found]
    if not missing:
        return None
    return f"FFCV compiles against system packages that are missing: run `sudo apt-get install {' '.join(missing)}`."


def build_environment(scratch: Path) -> Mapping[str, str]:
    """FFCV asks for the whole of OpenCV. Give it a header and a pkg-config file that name only the modules it uses."""
    if _known("opencv4"):
        return {}
    (scratch / "opencv2").mkdir()
    (scratch / "opencv2/opencv.hpp").write_text("".join(f"#include <opencv2/{name}.hpp>\n" for name in OPENCV_MODULES))
    (scratch / "opencv4.pc").write_text(
        "Name: OpenCV\nDescription: The modules that FFCV uses\nVersion: 4\n"
        f"Cflags: -I{OPENCV_HEADERS}\nLibs: {' '.join(f'-lopencv_{name}' for name in OPENCV_MODULES)}\n"
    )
    # Through CPPFLAGS, which comes first on the command line; FFCV also splits pkg-config's answer at any space.
    return {
        "CPPFLAGS": f"-I{shlex.quote(str(scratch))} {environ.get('CPPFLAGS', '')}",
        "PKG_CONFIG_PATH": pathsep.join(filter(None, [str(scratch), environ.get("PKG_CONFIG_PATH")])),
    }


def _known(library: str) -> bool:
    return bool(shutil.which("pkg-config")) and subprocess.run(["pkg-config", "--exists", library]).returncode == 0


class FFCV(Adapter):
    package = Package(
        "ffcv",
        modules=("ffcv",),
        requirements=("numba==0.68.1", "opencv-python-headless==5.1.0.95", "tqdm==4.70.2"),
        without_dependencies=("ffcv==1.0.2",),  # it asks for opencv-python, which needs libGL
        platforms=("linux",),
        lacks=lacks,
        build_environment=build_environment,
    )
    supports = Support(
        filter="index", remote=False, modalities=("image", "text", "audio", "video"), optimisations=OWN_OPERATORS
    )
    format = "beton-3"

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        from loaderbench.loaders.ffcv.loader import write_images, write_rows

        (write_images if isinstance(data.manifest, ImageManifest) else write_rows)(data, folder)

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        if isinstance(spec.manifest, ImageManifest):
            refuse_foreign_work("FFCV", spec.of_images().work)
        from loaderbench.loaders.ffcv.loader import FfcvLoader

        return FfcvLoader(spec)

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
