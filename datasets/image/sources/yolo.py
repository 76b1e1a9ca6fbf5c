"""A detection set in YOLO's format: a text file of boxes for each image, and a data.yaml of splits and classes."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from loaderbench.datasets.image.sources import images
from loaderbench.datasets.image.sources.source import Annotations, Original, Originals, rarest_labels
from loaderbench.datasets.sources import splits
from loaderbench.datasets.sources.class_folders import ClassFolders
from loaderbench.datasets.sources.source import Contents, Recipe, fair_order, hint_for, require_path
from loaderbench.datasets.sources.tables import decode
from loaderbench.datasets.sources.tree import MISSING, Disk, Folder, stamp
from loaderbench.errors import UsageError

EXPECTED = "expected PATH/data.yaml, or PATH/images/train/a.jpg with PATH/labels/train/a.txt"
NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels/classes.txt")
MOST_CLASSES = 100_000
FURTHEST = 1.5  # a box may pass the edge, which is 1; far beyond it, the numbers are pixels


@dataclass(frozen=True, kw_only=True)
class Yolo(Originals):
    task = "detection"
    default_side = 640

    def __post_init__(self) -> None:
        require_path("yolo", self.path, EXPECTED)

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        path, disk = Path(self.path), Disk(data_dir)
        home, file = (path, _description(path, data_dir)) if path.is_dir() else (path.parent, path)
        described = _load(file) if file else {}
        if file and (keys := [key for key, value in described.items() if splits.is_split(str(key)) and value]):
            chosen = splits.choose_split(split, keys)
            paths = list(dict.fromkeys(_listed(file, described, chosen, disk)))
            others = ", ".join(_counted(file, described, name, disk) for name in keys if name != chosen)
            found = f"Found the {len(paths):,} images of the split {chosen} by {file}"
            notes = [f"{found}, and left out {others}." if others else f"{found}."]
        else:
            layout = ClassFolders.of(
                disk.folder(str(home)) or Folder(str(home)), split, images.SUFFIXES, as_classes=True
            )
            if layout.split is None:
                splits.require_phase(split, home)
            paths, notes = list(filter(_is_image, layout.root.paths())), layout.summary("image")
        if not paths:
            raise UsageError(f"There is no image in {path}: {EXPECTED}.{hint_for(disk.listing(home)[1])}")
        texts = list(map(_label_file, paths))
        if not any(texts):
            raise UsageError(f"No image has a file of boxes, starting with {paths[0]}: {EXPECTED}.")
        names, has_keypoints = _names(described, home), "kpt_shape" in described
        key = disk.state_of([*paths, *filter(None, texts)]), names, has_keypoints, self.settings
        return Recipe(key, lambda: self._contents(paths, texts, names, has_keypoints), notes)

    def _contents(self, paths: list[str], texts: list[str], names: list[str], has_keypoints: bool) -> Contents:
        originals = [_original(*pair, len(names), has_keypoints) for pair in zip(paths, texts, strict=True)]
        labels = [one.annotations.labels if one.annotations else np.zeros(0, np.int64) for one in originals]
        every, notes = np.concatenate(labels), []
        if not names:
            names = list(map(str, range(int(every.max(initial=0)) + 1)))
            notes.append(f"{self.path} does not name its classes, so they are called by their numbers.")
        if bare := texts.count(""):
            notes.append(f"{bare:,} of the {len(texts):,} images have no file of boxes, and are kept without any.")
        count = self.count_from(len(originals), self.path)
        order = fair_order(rarest_labels(every, np.cumsum([0, *map(len, labels)])))
        originals = [originals[index] for index in order.tolist()]
        nbytes = sum(one.nbytes for one in originals[:count])
        return Contents(names, count, nbytes, self.records(originals, notes), notes)


def _description(folder: Path, data_dir: Path) -> Path | None:
    names = [name for name in Disk(data_dir).listing(folder)[1] if name.lower().endswith((".yaml", ".yml"))]
    names = [name for name in names if name == "data.yaml"] or [n for n in names if "names" in _load(folder / n)]
    if names[1:]:
        raise UsageError(f"Both {names[0]} and {names[1]} may describe {folder}: set dataset.path to one of them.")
    return folder / names[0] if names else None


def _load(file: Path) -> dict[str, Any]:
    """Every value is read as text, or YAML would turn a class called `no` or `010` into a boolean or a number."""
    try:
        described = yaml.load(decode(file.read_bytes()), yaml.BaseLoader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"Cannot read {file} ({cause}): {EXPECTED}.{hint_for([str(file)])}") from None
    if not isinstance(described, dict):
        raise UsageError(f"{file} has no keys such as train and names: {EXPECTED}.")
    return {key: value for key, value in described.items() if value not in ("null", "~")}


def _names(described: dict[str, Any], home: Path) -> list[str]:
    names = described.get("names")
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise UsageError(f"The names of the classes in {home} must be numbered from 0, without gaps.")
        names = [names[str(label)] for label in range(len(names))]
    if isinstance(names, list):
        return list(map(str, names))
    file = next(filter(Path.is_file, (home / name for name in NAME_FILES)), None)
    return [line.strip() for line in _lines(file) if line.strip()] if file else []


def _listed(file: Path, described: dict[str, Any], split: str, disk: Disk) -> Iterator[str]:
    """A split is a folder, a text file that lists images, or several of those."""
    entries = described[split]
    for entry in map(str, entries if isinstance(entries, list) else [entries]):
        homes = [file.parent / str(described.get("path", "")), file.parent]
        if not (place := _located(entry, homes)):
            raise UsageError(f"{file} has {entry} for {split}, which is not in {file.parent}: correct it.")
        if folder := disk.folder(str(place)):
            yield from filter(_is_image, folder.paths())
        else:
            lines = filter(None, map(str.strip, _lines(place)))
            yield from (str(_located(line, [place.parent, *homes]) or place.parent / line) for line in lines)


def _counted(file: Path, described: dict[str, Any], split: str, disk: Disk) -> str:
    try:
        return f"{len(set(_listed(file, described, split, disk))):,} of {split}"
    except UsageError:
        return f"{split}, which is not there"


def _located(entry: str, homes: list[Path]) -> Path | None:
    """The path as it is written, if that exists. Otherwise its longest tail that does.

    Exports keep paths from other machines, and Roboflow's begin with a `../` too many.
    """
    whole = entry.replace("\\", "/")
    parts = [part for part in whole.split("/") if part not in ("", ".")]
    ends = ("/".join(parts[start:]) for start in range(len(parts)) if ".." not in parts[start:])
    places = [homes[0] / whole, *(home / end for end in ends for home in homes if end.count("/") or len(parts) < 3)]
    return next((Path(os.path.normpath(place)) for place in places if stamp(place) != MISSING), None)


def _is_image(path: str) -> bool:
    return path.lower().endswith(images.SUFFIXES)


def _label_file(path: str) -> str:
    """Under `labels` in place of the last `images`, or else beside the image. Empty if there is none."""
    beside = f"{path.rpartition('.')[0]}.txt"
    return next(filter(Disk().is_file, ("/labels/".join(beside.rsplit("/images/", 1)), beside)), "")


def _lines(file: Path) -> list[str]:
    try:
        return decode(file.read_bytes()).splitlines()
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None


def _original(path: str, text: str, classes: int, has_keypoints: bool) -> Original:
    original, rows = Original(path, stamp(path)[0]), []
    for number, line in enumerate(_lines(Path(text)) if text else [], start=1):
        try:
            rows += [_box(line, classes, has_keypoints)] if line.strip() else []
        except ValueError as error:
            return original._replace(problem=f"line {number} of {text} {error}")
    table = np.array(rows, np.float64).reshape(-1, 5)
    boxes, labels = table[:, 1:].astype(np.float32), table[:, 0].astype(np.int64)
    return original._replace(annotations=Annotations(boxes, labels, np.zeros(len(rows), np.bool_), None))


def _box(line: str, classes: int, has_keypoints: bool) -> list[float]:
    """The class and the corners, from a centre and a size or from an outline."""
    try:
        label, *values = map(float, line.replace(",", ".").split())
    except ValueError:
        raise ValueError("is not a class and numbers") from None
    if not (label.is_integer() and 0 <= label < (classes or MOST_CLASSES)):
        raise ValueError(f"has the class {label:g}" + (f", but there are {classes} from 0" if classes else ""))
    values = values[:4] if has_keypoints or len(values) == 5 else values  # the fifth is a confidence
    if len(values) < 4 or len(values) % 2 or not math.isfinite(sum(values)):
        raise ValueError("has neither a box of four numbers nor an outline")
    if max(map(abs, values)) > FURTHEST:
        raise ValueError("is in pixels, and not in shares of the image's width and height")
    if len(values) > 4:
        return [label, min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    x, y, width, height = values
    return [label, x - width / 2, y - height / 2, x + width / 2, y + height / 2]
