"""What the sources of images share. Real images are checked and converted, and their boxes fitted to them."""

import io
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loaderbench.console import progress
from loaderbench.datasets.image.record import SCHEMAS, Boxes, Record, Task
from loaderbench.datasets.image.sources.images import BadImage, Settled, TooLarge, settle
from loaderbench.datasets.in_place import read_shards, seeded_sample
from loaderbench.datasets.location import Origin
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.schema import Ints, Schema
from loaderbench.datasets.sources import patterns
from loaderbench.datasets.sources.bucket import bucket_and_key
from loaderbench.datasets.sources.source import BadInput, Contents, Recipe, Records, Source, fair_order, require_path
from loaderbench.datasets.sources.tree import Disk, Tree, is_url

ROUNDING = 0.02  # COCO rounds position and size apart, so a box at the edge can seem to pass it by this much
BYTES_PER_PIXEL = 16  # no format takes more
METADATA_BYTES = 1 << 24


@dataclass(frozen=True, kw_only=True)
class ImageSource(Source):
    """Its records are `Record`s."""

    modality = "image"
    task: ClassVar[Task] = "classification"
    default_side: ClassVar[int | None] = None  # None leaves it to the images

    image_size: int | None = None

    @property
    def schema(self) -> Schema:
        return SCHEMAS[self.task]

    @property
    def side(self) -> int:
        """Of the images in a batch, for a source that has a `default_side`."""
        return self.image_size or self.default_side or 0


class Annotations(NamedTuple):
    """One image's boxes as (x1, y1, x2, y2), with the (width, height) that they were drawn on; 0 where not stated."""

    boxes: Boxes
    labels: Ints
    is_crowd: NDArray[np.bool_]
    size: tuple[int, int] | None  # None if the boxes are in shares of the upright image's


def _settle_boxes(annotations: Annotations, image: Settled, changes: Counter[str]) -> tuple[Boxes, Ints]:
    """Clip boxes to the image, and drop crowds and what has no area. Each change is counted in `changes`."""
    boxes, size = annotations.boxes, (image.width, image.height)
    if annotations.size is None:
        boxes = boxes * np.array(size * 2, np.float32)
    elif all(annotations.size) and annotations.size != size:
        if image.orientation >= 5 and annotations.size == size[::-1]:
            boxes = _turned(boxes, image)
        else:
            changes["images of another size than stated"] += 1
    clipped = boxes.clip(0, size * 2).astype(np.float32)
    has_area = (clipped[:, 2:] > clipped[:, :2]).all(1)
    kept = has_area & ~annotations.is_crowd
    changes["crowd boxes dropped"] += int(annotations.is_crowd.sum())
    changes["boxes without area dropped"] += int((~has_area & ~annotations.is_crowd).sum())
    changes["boxes clipped to the image"] += int((abs(clipped[kept] - boxes[kept]) > ROUNDING).any(1).sum())
    return clipped[kept], annotations.labels[kept]


def rarest_labels(labels: Ints, starts: Ints) -> Ints:
    """For each image the least frequent of its classes, or -1: the one to stand for it in a fair sample."""
    owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    order = np.lexsort((np.bincount(labels)[labels], owners))
    images, first = np.unique(owners[order], return_index=True)
    rarest = np.full(len(starts) - 1, -1, np.int64)
    rarest[images] = labels[order[first]]
    return rarest


def _turned(boxes: Boxes, image: Settled) -> Boxes:
    """Boxes that were drawn on the stored pixels follow them through EXIF's quarter turn."""
    turned = boxes[:, [1, 0, 3, 2]]
    if image.orientation in (6, 7):
        turned[:, [0, 2]] = image.width - turned[:, [2, 0]]
    if image.orientation in (7, 8):
        turned[:, [1, 3]] = image.height - turned[:, [3, 1]]
    return turned


class Original(NamedTuple):
    """An image as the user has it: the file called `name`, unless its `content` is given."""

    name: str
    nbytes: int
    label: int = -1
    content: bytes | None = None
    annotations: Annotations | None = None
    problem: str = ""  # why it is bad, where the source knows already
    shard: int = 0  # for an image in a tar or Parquet: that file's number, the image's number in it, and its path
    position: int = 0
    within: str = ""

    @property
    def identity(self) -> tuple[str, int, int]:
        return self.name, self.shard, self.position


Fetch = Callable[[Iterable[Original]], Iterable[Original]]


@dataclass(frozen=True, kw_only=True)
class Originals(ImageSource):
    """A source of real images. Each is checked, and conversions and dropped boxes are counted."""

    path: str = ""
    short_side: int | None = None  # for a further copy, made from the prepared one
    skip_bad: bool = False
    max_pixels: int = 100_000_000

    @property
    def settings(self) -> object:
        """The knobs that belong in a recipe's key."""
        return self.samples, self.skip_bad, self.max_pixels

    def records(self, originals: Iterable[Original], notes: list[str], fetch: Fetch = iter) -> Records:
        """The first `samples` good ones, or all. `fetch` adds their content."""
        count = 0
        changes: Counter[str] = Counter()
        with closing(self.good(originals, notes, fetch, self.samples)) as good:
            for original, image in good:
                yield _record(count, original, image, changes)
                count += 1
        if converted := changes.pop("converted", 0):
            notes.append(f"Converted {converted:,} of {count:,} images to upright 8-bit JPEG or PNG, for all loaders.")
        if scaled := changes.pop("scaled", 0):
            notes.append(
                f"{scaled:,} of them use fewer than their 16 bits, and are scaled from the 8 to 14 that they use."
            )
        if counts := [f"{number:,} {what}" for what, number in changes.items() if number]:
            notes.append(f"Annotations: {'; '.join(counts)}.")

    def good(
        self, originals: Iterable[Original], notes: list[str], fetch: Fetch, wanted: int | None, convert: bool = True
    ) -> Generator[tuple[Original, Settled], None, None]:
        """The readable ones, of which no more are fetched than `wanted`. Bad ones are refused together at the end."""
        count, bad, rest = 0, BadInput("images", self.skip_bad), iter(originals)
        read = partial(_read, self.max_pixels, convert)
        while count != wanted and (first := next(rest, None)):
            batch = fetch(islice(chain([first], rest), wanted and wanted - count))
            with closing(parallel_map(read, batch, lambda item: item.nbytes)) as results:
                for original, image in results:
                    if isinstance(image, BadImage):
                        place = f"{original.name} in {original.within}" if original.within else original.name
                        bad.add(place, image, isinstance(image, TooLarge))
                        continue
                    if not bad.will_refuse:
                        yield original, image
                    count += 1
        bad.settle(count, notes)
        if wanted:
            self.count_from(count, self.path or "the dataset")


def _read(max_pixels: int, convert: bool, original: Original) -> tuple[Original, Settled | BadImage]:
    light = original._replace(content=None)
    if original.problem:
        return light, BadImage(original.problem)
    try:
        with io.FileIO(original.name) if original.content is None else io.BytesIO(original.content) as file:
            return light, settle(file.read(), max_pixels, convert)
    except (OSError, ValueError) as error:
        return light, BadImage(getattr(error, "strerror", error))
    except BadImage as error:
        return light, error


def _record(id: int, original: Original, image: Settled, changes: Counter[str]) -> Record:
    changes["converted"] += image.converted
    changes["scaled"] += image.has_spare_bits
    boxes = _settle_boxes(original.annotations, image, changes) if original.annotations else ()
    return Record(id, image.encoded, image.format, image.width, image.height, original.label, *boxes)


class FoundImages(NamedTuple):
    origin: Origin
    classes: list[str]
    originals: list[Original]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Stored(Originals):
    """Folders, tars and Parquet: they may lie in a bucket, and may be read in place instead of copied."""

    name: ClassVar[str]
    expected: ClassVar[str]

    in_place: bool = False

    def __post_init__(self) -> None:
        if is_url(self.path):
            bucket_and_key(self.path)
        elif not patterns.is_pattern(self.path):
            require_path(self.name, self.path, self.expected)

    @property
    def settings(self) -> object:
        return super().settings, self.in_place

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        return self.recipe_from(Disk(data_dir), split)

    @abstractmethod
    def recipe_from(self, tree: Tree, split: str) -> Recipe: ...

    def wanted_of_shards(self, tree: Tree) -> int | None:
        """How many samples to look for, where looking through all shards would defeat taking a sample."""
        if not self.samples or not (tree.is_remote or self.in_place):
            return None
        return 2 * self.samples + 10 if self.skip_bad else self.samples

    def contents(self, tree: Tree, found: FoundImages) -> Contents:
        count = self.count_from(len(found.originals), self.path)
        order = fair_order([original.label for original in found.originals])
        if found.origin.layout != "files":  # shards keep their order
            order = np.concatenate([np.sort(order[:count]), np.sort(order[count:]) if self.skip_bad else order[:0]])
        originals = [found.originals[index] for index in order.tolist()]
        tree.require_readable(one.name for one in originals[:count])
        if self.in_place:
            return self._index(tree, found, originals, count)
        records = self.records(originals, found.notes, partial(self._fetch, tree, found.origin))
        return Contents(found.classes, count, sum(one.nbytes for one in originals[:count]), records, found.notes)

    def _fetch(self, tree: Tree, origin: Origin, originals: Iterable[Original]) -> Iterator[Original]:
        """Add their content, except for files on a disk, which the decoding processes read themselves."""
        if origin.layout == "files":
            yield from tree.map(partial(_downloaded, tree), originals) if tree.is_remote else originals
            return
        originals = list(originals)
        places = ((one.shard, one.position) for one in originals if not one.problem)
        payloads = read_shards(tree, origin, places, self.max_pixels * BYTES_PER_PIXEL + METADATA_BYTES)
        for one in originals:
            content = None if one.problem else next(payloads)
            problem = one.problem or ("it holds no image's bytes" if content is None else "")
            yield one._replace(content=content, problem=problem, within=f"{origin.root}/{origin.shards[one.shard]}")

    def _index(self, tree: Tree, found: FoundImages, originals: list[Original], count: int) -> Contents:
        """Bad images can be left out only if all are checked. Otherwise a seeded sample and suspects are."""
        origin, notes, has_shards = found.origin, found.notes, found.origin.layout != "files"
        if self.skip_bad:
            to_check = originals
        else:
            originals = originals[:count]
            ids = set(seeded_sample(count, _column(originals, "shard") if has_shards else None).tolist())
            to_check = [one for id, one in enumerate(originals) if id in ids or one.problem or not one.nbytes]
        checked: dict[object, Settled] = {}
        fetch, wanted = partial(self._fetch, tree, origin), self.samples if self.skip_bad else None
        with progress("Checking", min(count, len(to_check))) as advance:
            for one, image in self.good(to_check, notes, fetch, wanted, convert=False):
                checked[one.identity] = image
                advance(1)
        if self.skip_bad:
            originals = [one for one in originals if one.identity in checked]
        if has_shards:
            originals.sort(key=lambda one: one.identity[1:])
        if unconverted := sum(image.converted for image in checked.values()):
            notes.append(
                f"{unconverted:,} of the {len(checked):,} images that were checked are not upright 8-bit JPEG or "
                "PNG. In place they are not converted, so decoders may differ on them, or refuse them."
            )
        columns = _columns(originals, origin, [checked.get(one.identity) for one in originals])
        has_gaps = origin.has_gaps or (self.skip_bad and len(originals) < len(found.originals))
        unchecked = len(originals) - len(checked)
        origin = replace(
            origin, samples=len(originals), unchecked=unchecked, unconverted=unconverted, has_gaps=has_gaps
        )
        if not has_shards or self.samples:
            origin = replace(origin, nbytes=int(columns["nbytes"].sum()))
        return Contents.in_place(found.classes, columns, notes, {"origin": asdict(origin)})


def _downloaded(tree: Tree, original: Original) -> Original:
    return original if original.problem else original._replace(content=tree.read(original.name))


def _column(originals: list[Original], name: str) -> NDArray[np.int64]:
    return np.fromiter((getattr(one, name) for one in originals), np.int64, len(originals))


def _columns(originals: list[Original], origin: Origin, images: list[Settled | None]) -> dict[str, NDArray[Any]]:
    """The size of an image that was not checked is 0 by 0."""
    has_shards = origin.layout != "files"
    columns: dict[str, NDArray[Any]] = {
        name: _column(originals, name) for name in ("label", "nbytes", *["shard", "position"] * has_shards)
    }
    columns["width"] = np.array([image.width if image else 0 for image in images], np.int64)
    columns["height"] = np.array([image.height if image else 0 for image in images], np.int64)
    columns["suffix"] = np.array([one.name.lower().endswith(".png") for one in originals], np.int64)
    names = [os.fsencode(one.name if has_shards else one.name[len(origin.root) + 1 :]) for one in originals]
    columns["name"] = np.frombuffer(b"".join(names), np.uint8)
    columns["name.starts"] = np.cumsum([0, *map(len, names)])
    return columns
