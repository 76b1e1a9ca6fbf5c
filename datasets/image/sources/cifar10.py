"""CIFAR-10 (Krizhevsky, 2009), from its binary version. The Python version is pickles, which could run code."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.sources import images
from loaderbench.datasets.image.sources.source import ImageSource
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.sources import tars
from loaderbench.datasets.sources.download import Download, fetch
from loaderbench.datasets.sources.source import Contents, Forecast, Recipe, fair_order, require_path, shuffled
from loaderbench.datasets.sources.tree import stamp
from loaderbench.errors import UsageError, unknown

ARCHIVE = Download(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    170_052_171,
    "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
)
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
BATCHES = [f"data_batch_{number}.bin" for number in range(1, 6)]
SPLITS = ("train", "val")
SIDE = 32
ROW_BYTES = 1 + 3 * SIDE * SIDE  # a label, then the planes of red, green and blue
JPEG_BYTES = 1300
BATCH_BYTES = 10_000 * ROW_BYTES
EXPECTED = "expected the binary version of CIFAR-10: cifar-10-binary.tar.gz, or the folder that it unpacks to"


@dataclass(frozen=True, kw_only=True)
class Cifar10(ImageSource):
    paper_classes = ("dog", "truck")
    default_side = SIDE

    path: str = ""

    def __post_init__(self) -> None:
        if self.path:
            require_path("cifar10", self.path, EXPECTED)

    def forecast(self, split: str) -> Forecast:
        count = self.samples or (45_000 if split == "train" else 5_000)
        return Forecast(count, count * JPEG_BYTES, self.side, 0 if self.path else ARCHIVE.nbytes)

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        if split not in SPLITS:
            raise unknown("dataset.split", split, SPLITS)
        if not self.path:
            return Recipe((ARCHIVE.sha256, split, self.samples), lambda: self._read([fetch(ARCHIVE, data_dir)], split))
        found = _find(Path(self.path))
        return Recipe(([stamp(file) for file in found], split, self.samples), lambda: self._read(found, split))

    def _read(self, found: Sequence[Path], split: str) -> Contents:
        rows = np.concatenate(_unpack(found[0]) if len(found) == 1 else [_load(file) for file in found])
        train, val = np.split(shuffled(len(rows)), [len(rows) * 9 // 10])
        chosen = train if split == "train" else val
        chosen = chosen[fair_order(rows[chosen, 0])][: self.count_from(len(chosen), f"CIFAR-10's {split} split")]
        records = parallel_map(_encode, enumerate(rows[index].tobytes() for index in chosen), lambda _: ROW_BYTES)
        return Contents(CLASSES, len(chosen), len(chosen) * ROW_BYTES, records)


def _find(path: Path) -> list[Path]:
    """The five batches, or the archive that holds them."""
    if not path.is_dir():
        return [path]
    for folder in (path, path / "cifar-10-batches-bin"):
        if (folder / BATCHES[0]).exists():
            return [folder / name for name in BATCHES]
    if (archive := path / "cifar-10-binary.tar.gz").exists():
        return [archive]
    raise UsageError(f"There is no {BATCHES[0]} in {path}: {EXPECTED}.")


def _load(file: Path) -> NDArray[np.uint8]:
    try:
        with file.open("rb") as stream:
            return _rows(stream.read(BATCH_BYTES + 1), file)
    except OSError as error:
        raise UsageError(f"Cannot read {file} ({error.strerror}): {EXPECTED}.") from None


def _unpack(archive: Path) -> list[NDArray[np.uint8]]:
    batches = {}
    for member in tars.members(archive):
        if (name := PurePosixPath(member.name).name) in BATCHES:
            batches[name] = _rows(member.read(BATCH_BYTES + 1), f"{name} in {archive}")
    if missing := [name for name in BATCHES if name not in batches]:
        raise UsageError(f"There is no {missing[0]} in {archive}: {EXPECTED}.")
    return [batches[name] for name in BATCHES]


def _rows(batch: bytes, where: object) -> NDArray[np.uint8]:
    if not batch or len(batch) % ROW_BYTES or max(batch[::ROW_BYTES]) >= len(CLASSES):
        raise UsageError(f"{where} is truncated or damaged: {EXPECTED}.")
    return np.frombuffer(batch, np.uint8).reshape(-1, ROW_BYTES)


def _encode(numbered: tuple[int, bytes]) -> Record:
    id, row = numbered
    image = Image.fromarray(np.frombuffer(row, np.uint8, offset=1).reshape(3, SIDE, SIDE).transpose(1, 2, 0))
    return Record(id, images.encode(image, "jpeg", quality=images.QUALITY), "jpeg", SIDE, SIDE, row[0])
