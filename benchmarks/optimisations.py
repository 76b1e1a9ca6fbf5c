"""The optimisations in a plain DataLoader loop without loaderbench's loading or timing, in alternating rounds.

Give it a folder of classes of JPEGs. Target: the last recipe is at least twice as fast as the first.
"""

import argparse
import ctypes
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import simplejpeg
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms.v2 import functional

from loaderbench.formatting import times
from loaderbench.results.statistics import LogStats

SIZE, STORED = 224, 256
MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]
RECIPES = {
    "stock": (),
    "allocator": ("allocator",),
    "allocator, turbojpeg, uint8": ("allocator", "turbojpeg", "uint8"),
    "the same, stored at 256 px": ("allocator", "turbojpeg", "uint8", "small"),
}


def normalised(images: torch.Tensor) -> torch.Tensor:
    return images.float().mul_(1 / (255 * STD)).sub_(MEAN / STD)


def measure(folder: Path, optimisations: tuple[str, ...]) -> tuple[float, float]:
    """Images a second in the second epoch, and page faults an image over both."""
    torch.set_num_threads(1)
    if "allocator" in optimisations:  # M_TRIM_THRESHOLD and M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
        ctypes.CDLL(None).mallopt(-4, 0)

    def load(path: str) -> torch.Tensor:
        if "turbojpeg" in optimisations and simplejpeg.is_jpeg(encoded := Path(path).read_bytes()):
            image = torch.from_numpy(simplejpeg.decode_jpeg(encoded)).permute(2, 0, 1)
        else:
            image = Image.open(path)
            image = image if image.mode == "RGB" else image.convert("RGB")
        image = functional.center_crop(image, [min(functional.get_size(image))])
        image = functional.to_image(functional.resize(image, [SIZE, SIZE])).as_subclass(torch.Tensor).contiguous()
        image = image.flip(2) if torch.rand(()) < 0.5 else image
        return image if "uint8" in optimisations else normalised(image)

    loader = DataLoader(ImageFolder(folder, loader=load), 64, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(2):
        began = time.perf_counter()
        count = sum(len(normalised(images) if "uint8" in optimisations else images) for images, _ in loader)
        seconds = time.perf_counter() - began
    del loader  # its workers' faults count once they have ended
    faults = sum(resource.getrusage(who).ru_minflt for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return count / seconds, faults / (2 * count)


def store_smaller(folder: Path, copy: Path) -> None:
    for path, _ in ImageFolder(folder).samples:
        image, target = Image.open(path).convert("RGB"), copy / Path(path).relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        smaller = functional.resize(image, [STORED]) if min(image.size) > STORED else image
        smaller.save(target, "jpeg", quality=95)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in RECIPES}
    with tempfile.TemporaryDirectory() as copy:
        store_smaller(arguments.folder, Path(copy))
        for repeat in range(arguments.rounds):
            for name in sorted(RECIPES, reverse=bool(repeat % 2)):
                folder = Path(copy) if "small" in RECIPES[name] else arguments.folder
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
                    found[name].append(fresh.submit(measure, folder, RECIPES[name]).result())
    for name, own in found.items():
        speeds, faults = zip(*own, strict=True)
        gain = LogStats.of([speed / stock for speed, (stock, _) in zip(speeds, found["stock"], strict=True)]).interval
        print(f"{name:30} {fmean(speeds):6,.0f} images/s  {times(gain):20} {fmean(faults):4.0f} faults an image")
    return int(gain.value < 2)


if __name__ == "__main__":
    sys.exit(main())
