"""COCO 2017 (Lin et al., 2014), or any detection set in its format."""

import json
import logging
import math
import os
import posixpath
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from unicodedata import normalize
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.cache import build_intact, digest
from loaderbench.datasets.image.record import Boxes
from loaderbench.datasets.image.sources.source import Annotations, Original, Originals, rarest_labels
from loaderbench.datasets.schema import Ints
from loaderbench.datasets.sources import splits
from loaderbench.datasets.sources.download import Download, fetch
from loaderbench.datasets.sources.source import LAYOUT, MOST_NAMED, Contents, Forecast, Recipe, fair_order, require_path
from loaderbench.datasets.sources.tree import MISSING, Disk, checksum, stamp
from loaderbench.errors import UsageError
from loaderbench.formatting import byte_size, listed_below

log = logging.getLogger(__name__)

FAR = 1e9  # beyond any image, and within float32
EXPECTED = "expected PATH/annotations/instances_train2017.json, PATH/train/_annotations.coco.json, or the JSON file"
OTHER_TASKS = ("captions", "person_keypoints", "image_info", "stuff", "panoptic")
PROBES = 50
ANNOTATIONS = Download(
    "http://images.cocodataset.org/annotations/annotations_trainval2017.zip",
    252_907_541,
    "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
)
COUNTS = {"train2017": 118_287, "val2017": 5_000}
IMAGES = {
    "train2017": Download(
        "http://images.cocodataset.org/zips/train2017.zip",
        19_336_861_798,
        "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
    ),
    "val2017": Download(
        "http://images.cocodataset.org/zips/val2017.zip",
        815_585_330,
        "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05",
    ),
}


@dataclass(frozen=True, eq=False)
class CocoIndex:
    """What an annotation file says about boxes, as arrays. Parsing the file is slow, so this is cached.

    The boxes of image `i` are rows `box_starts[i]` to `box_starts[i + 1]`. `sizes` are (width, height) as stated.
    """

    classes: list[str]
    file_names: list[str]
    notes: list[str]
    sizes: Ints
    box_starts: Ints
    boxes: Boxes
    labels: Ints
    is_crowd: NDArray[np.bool_]

    def annotations(self, image: int) -> Annotations:
        rows = slice(self.box_starts[image], self.box_starts[image + 1])
        width, height = self.sizes[image].tolist()
        return Annotations(self.boxes[rows], self.labels[rows], self.is_crowd[rows], (width, height))


@dataclass(frozen=True, kw_only=True)
class Coco(Originals):
    task = "detection"
    paper_classes = ("pizza", "couch", "cat")
    default_side = 64

    max_annotation_mb: int = 1000

    def __post_init__(self) -> None:
        if self.path:
            require_path("coco", self.path, EXPECTED)

    def forecast(self, split: str) -> Forecast | None:
        if self.path:
            return None
        name = splits.choose_split(split, IMAGES)
        count, archive = self.samples or COUNTS[name], IMAGES[name].nbytes
        nbytes = archive * count // COUNTS[name]
        return Forecast(count, nbytes, self.side, archive + ANNOTATIONS.nbytes)

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        if self.path:
            file, notes = _annotation_file(Path(self.path), split, data_dir)
            recipe = self._own(file, data_dir)
            return recipe._replace(notes=[*notes, *recipe.notes])
        name = splits.choose_split(split, IMAGES)
        return Recipe((ANNOTATIONS.sha256, IMAGES[name].sha256, self.settings), lambda: self._official(name, data_dir))

    def _own(self, file: Path, data_dir: Path) -> Recipe:
        state = (file, stamp(file))
        if (nbytes := stamp(file)[0]) > self.max_annotation_mb * 1e6:
            raise UsageError(
                f"{file} has {byte_size(nbytes)}, more than the limit of {self.max_annotation_mb:,} MB: raise "
                "dataset.max_annotation_mb if there is memory for four times the file."
            )
        index = indexed(str(file), state, file.read_bytes, self.skip_bad, data_dir)
        paths, notes = _image_files(file, index.file_names)
        stamps = tuple(map(stamp, paths))
        missing = [f"images[{image}]: {paths[image]}" for image, own in enumerate(stamps) if own == MISSING]
        if missing and not self.skip_bad:
            raise UsageError(
                f"{len(missing):,} of the images that {file} lists are missing; add them, or set "
                f"dataset.skip_bad=true:{listed_below(missing, MOST_NAMED)}"
            )
        key = (state, checksum(stamps).hex(), self.settings)
        return Recipe(key, lambda: self._contents(index, paths, [own[0] for own in stamps], None), notes)

    def _official(self, split: str, data_dir: Path) -> Contents:
        """Straight from the archives: unpacking them would take another 20 GB."""
        member = f"annotations/instances_{split}.json"

        def read() -> bytes:
            with ZipFile(fetch(ANNOTATIONS, data_dir)) as annotations:
                return annotations.read(member)

        index = indexed(member, (ANNOTATIONS.sha256, split), read, self.skip_bad, data_dir)
        self.count_from(len(index.file_names), f"COCO's {split}")  # before the long download
        archive = ZipFile(fetch(IMAGES[split], data_dir))  # closes when the records are dropped
        names = [f"{split}/{name}" for name in index.file_names]
        return self._contents(index, names, [archive.getinfo(name).file_size for name in names], archive.read)

    def _contents(
        self, index: CocoIndex, names: Sequence[str], sizes: Sequence[int], read: Callable[[str], bytes] | None
    ) -> Contents:
        count = self.count_from(len(names), self.path or "COCO")
        # The file's order, unless a sample is taken.
        order = (
            fair_order(rarest_labels(index.labels, index.box_starts)).tolist() if self.samples else range(len(names))
        )

        def originals() -> Iterator[Original]:
            for image in order:
                content = read(names[image]) if read else None
                yield Original(names[image], sizes[image], content=content, annotations=index.annotations(image))

        notes = list(index.notes)
        nbytes = sum(sizes[image] for image in order[:count])
        return Contents(index.classes, count, nbytes, self.records(originals(), notes), notes)


# Finding the annotation file and the images


def _annotation_file(path: Path, split: str, data_dir: Path) -> tuple[Path, list[str]]:
    """The split's annotation file, with a note if it was chosen among several."""
    if not path.is_dir():
        splits.require_phase(split, path)
        return path, []
    folders, _ = Disk(data_dir).listing(path)
    places = [path, *(path / name for name in folders if name.lower() == "annotations" or splits.split_in(name))]
    found = [
        place / name
        for place in places
        for name in Disk(data_dir).listing(place)[1]
        if name.lower().endswith(".json") and not name.startswith(OTHER_TASKS) and "image_info" not in name
    ]
    found = [file for file in found if re.search("instances|annotations|coco", file.name)] or found
    if not found:
        raise UsageError(f"There is no annotation file in {path}: {EXPECTED}.")
    by_split: dict[str, list[Path]] = {}
    for file in found:
        in_split_folder = file.parent != path and splits.split_in(file.parent.name)
        by_split.setdefault(file.parent.name if in_split_folder else _short_name(file), []).append(file)
    file, *others = by_split[splits.choose_split(split, by_split)]
    if others:
        raise UsageError(f"Both {file} and {others[0]} may hold the annotations: set dataset.path to one of them.")
    rest = ", ".join(str(other.relative_to(path)) for other in found if other != file)
    return file, [f"Read the annotations in {file}, and left out {rest}."] if rest else []


def _image_files(annotations: Path, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The path of each image, under whichever of the usual folders holds the most of them, and notes."""
    bases = [annotations.parent]
    if annotations.parent.name.lower() == "annotations":
        bases.insert(0, annotations.parent.parent)
    short = _short_name(annotations)
    within = dict.fromkeys([short, f"images/{short}", splits.split_in(short) or short, "images", "data", ""])
    folders = [str(base / inner) for base in bases for inner in within if (base / inner).is_dir()]
    probes = names[:: 1 + len(names) // PROBES]
    best = max(folders, key=lambda folder: _fit(folder, probes))
    located = [_located(best, name) for name in names]
    # Were `a/1.jpg` and `b/1.jpg` both to become `1.jpg`, one would get the other's boxes.
    meant: dict[str, set[str]] = {path: set() for path, dropped in located if dropped}
    for name, (path, _) in zip(names, located, strict=True):
        meant.get(path, set()).add(name)
    paths = [
        _under(best, _ends(name)[0]) if dropped and len(meant[path]) > 1 else path
        for name, (path, dropped) in zip(names, located, strict=True)
    ]
    shortened = sum(len(own) == 1 for own in meant.values())
    note = f"Found {shortened:,} of the images in {best} by the ends of the names that {annotations} gives."
    return paths, [note] if shortened else []


def _short_name(file: Path) -> str:
    return file.stem.removeprefix("instances_")


def _fit(folder: str, names: Sequence[str]) -> tuple[int, int]:
    located = [_located(folder, name) for name in names]
    return len({path for path, _ in located if os.path.lexists(path)}), -sum(dropped for _, dropped in located)


def _located(folder: str, name: str) -> tuple[str, int]:
    """The longest tail of the name that exists, and how many folders were dropped: tools prefix their own."""
    ends = _ends(name)
    paths = ((_under(folder, end), dropped) for dropped, end in enumerate(ends))
    return next((one for one in paths if not ends[1:] or os.path.lexists(one[0])), (_under(folder, ends[0]), 0))


def _ends(name: str) -> list[str]:
    """The name's tails, longest first. None leads out of the dataset's folder."""
    parts = [part for part in posixpath.normpath(name).split("/") if part not in ("", "..")] or [""]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _under(folder: str, name: str) -> str:
    if name.isascii():
        return f"{folder}/{name}"
    # macOS may store an accent apart from its letter, and other systems then see another name.
    paths = [f"{folder}/{spelling}" for spelling in (name, normalize("NFC", name), normalize("NFD", name))]
    return next(filter(os.path.lexists, paths), paths[0])


# Indexing the annotation file


def indexed(name: str, key: object, read: Callable[[], bytes], skip_bad: bool, data_dir: Path) -> CocoIndex:
    """The index of the file called `name`, which is read only if its `key` is new."""

    def build(folder: Path) -> None:
        log.info("Indexing %s", name)
        index = _index(_parse(name, read), name, skip_bad)
        values = {field.name: getattr(index, field.name) for field in fields(index)}
        texts = {field: values.pop(field) for field in ("classes", "file_names", "notes")}
        (folder / "texts.json").write_text(json.dumps(texts), encoding="utf-8")
        np.savez(folder / "arrays.npz", **values)

    folder = data_dir / "indexes" / f"coco-{digest(LAYOUT, key, skip_bad)}"
    build_intact(folder, build, {"source": name, "key": digest(LAYOUT, key)})
    with np.load(folder / "arrays.npz") as arrays:
        return CocoIndex(**json.loads((folder / "texts.json").read_text(encoding="utf-8")), **arrays)


def _parse(name: str, read: Callable[[], bytes]) -> dict[str, Any]:
    def without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
        # Dropped as they are parsed: kept, they would take several times the file's size in memory.
        entry.pop("segmentation", None)
        entry.pop("keypoints", None)
        return entry

    try:
        document = json.loads(read(), object_hook=without_outlines)  # from bytes, it takes any byte-order mark
    except json.JSONDecodeError as error:
        place = f"line {error.lineno:,}, column {error.colno:,}"
        raise UsageError(f"{name} is broken JSON at {place} ({error.msg}): mend it or export it again.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 at byte {error.start:,}: save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    for section in ("images", "categories", "annotations"):
        if not isinstance(document, dict) or not isinstance(document.get(section), list):
            raise UsageError(f"{name} has no list {section!r}: expected COCO's format for object detection.")
        if not document[section] and section != "annotations":
            raise UsageError(f"{name} lists no {section}: there is nothing to measure.")
    return dict(document)


def _index(document: dict[str, Any], name: str, skip_bad: bool) -> CocoIndex:
    categories = _by_id(document, "categories", "name", name)
    for image in document["images"]:
        if isinstance(image, dict) and "file_name" not in image and "coco_url" in image:  # LVIS. Nothing is downloaded
            image["file_name"] = "/".join(str(image["coco_url"]).split("/")[-2:])
    images = _by_id(document, "images", "file_name", name)
    # Categories that share a name are one class, for a filter could not tell them apart.
    classes = {text: label for label, text in enumerate(dict.fromkeys(categories.values()))}
    places = {id: place for place, id in enumerate(images)}

    rows, skipped = array("d"), 0
    for number, annotation in enumerate(document["annotations"]):
        try:
            box = _box(annotation)
            owner = _referred(annotation, "image_id", places)
            label = classes[_referred(annotation, "category_id", categories)]
        except ValueError as error:
            if not skip_bad:
                raise UsageError(
                    f"{name}: annotations[{number}] {error}; mend it, or set dataset.skip_bad=true."
                ) from None
            skipped += 1
            continue
        rows.extend((owner, label, str(annotation.get("iscrowd")).lower() in ("1", "1.0", "true"), *box))

    table = np.frombuffer(rows).reshape(-1, 7)
    table = table[np.argsort(table[:, 0], kind="stable")]
    corner, extent = table[:, 3:5], table[:, 5:]
    with np.errstate(over="ignore"):
        corners = np.hstack([corner, corner + extent]).clip(-FAR, FAR)
    return CocoIndex(
        classes=list(classes),
        file_names=[file_name.replace("\\", "/") for file_name in images.values()],
        notes=[f"Skipped {skipped:,} of the annotations in {name}, which are broken."] if skipped else [],
        sizes=np.array([[_side(image.get(side)) for side in ("width", "height")] for image in document["images"]]),
        box_starts=np.searchsorted(table[:, 0], np.arange(len(images) + 1)),
        boxes=corners.astype(np.float32),
        labels=table[:, 1].astype(np.int64),
        is_crowd=table[:, 2].astype(np.bool_),
    )


def _id(value: object) -> str:
    """Ids are opaque, but 7, 7.0 and "7" are the same one."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _by_id(document: dict[str, Any], section: str, field: str, name: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    for number, entry in enumerate(document[section]):
        for needed in ("id", field):
            if not isinstance(entry, dict) or not isinstance(entry.get(needed), str | int | float):
                raise UsageError(f"{name}: {section}[{number}] has no {needed!r}; each needs 'id' and {field!r}.")
        if _id(entry["id"]) in texts:
            raise UsageError(f"{name}: {section}[{number}] repeats the id {entry['id']!r}; give each its own.")
        texts[_id(entry["id"])] = str(entry[field])
    return texts


def _referred(annotation: dict[str, Any], field: str, known: dict[str, Any]) -> Any:
    try:
        return known[_id(annotation.get(field))]
    except KeyError:
        raise ValueError(f"has the {field} {annotation.get(field)!r}, which the file does not list") from None


def _box(annotation: Any) -> list[float]:
    try:
        box = [float(value) for value in annotation["bbox"]] if isinstance(annotation["bbox"], list) else []
    except (KeyError, TypeError, ValueError, OverflowError):
        box = []
    if len(box) != 4 or not math.isfinite(sum(box)):
        raise ValueError("has no bbox of four numbers")
    return box


def _side(value: Any) -> int:
    try:
        return int(min(float(value), FAR))
    except (TypeError, ValueError, OverflowError):
        return 0
