"""What the sources of images share. Real images are checked and converted, and their boxes fitted to them."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.image.record import SCHEMAS, Boxes, Record, Task
from loaderbench.datasets.image.sources.images import BadImage, Settled, TooLarge, settle
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.schema import Ints, Schema
from loaderbench.datasets.sources.source import BadInput, Records, Source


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


ROUNDING = 0.02  # COCO rounds position and size apart, so a box at the edge can seem to pass it by this much


class Annotations(NamedTuple):
    """One image's boxes as (x1, y1, x2, y2), with the (width, height) that they were drawn on; 0 where not stated."""

    boxes: Boxes
    labels: Ints
    is_crowd: NDArray[np.bool_]
    size: tuple[int, int] | None  # None if the boxes are in shares of the upright image's


def settle_boxes(annotations: Annotations, image: Settled, mended: Counter[str]) -> tuple[Boxes, Ints]:
    """Clip boxes to the image, and drop crowds and what has no area. Each change is counted in `mended`."""
    boxes, size = annotations.boxes, (image.width, image.height)
    if annotations.size is None:
        boxes = boxes * np.array(size * 2, np.float32)
    elif all(annotations.size) and annotations.size != size:
        if image.orientation >= 5 and annotations.size == size[::-1]:
            boxes = _turned(boxes, image)
        else:
            mended["images of another size than stated"] += 1
    clipped = boxes.clip(0, size * 2).astype(np.float32)
    has_area = (clipped[:, 2:] > clipped[:, :2]).all(1)
    kept = has_area & ~annotations.is_crowd
    mended["crowd boxes dropped"] += int(annotations.is_crowd.sum())
    mended["boxes without area dropped"] += int((~has_area & ~annotations.is_crowd).sum())
    mended["boxes clipped to the image"] += int((abs(clipped[kept] - boxes[kept]) > ROUNDING).any(1).sum())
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
        mended: Counter[str] = Counter()
        with closing(self.good(originals, notes, fetch, self.samples)) as good:
            for original, image in good:
                yield _record(count, original, image, mended)
                count += 1
        if converted := mended.pop("converted", 0):
            notes.append(f"Converted {converted:,} of {count:,} images to upright 8-bit JPEG or PNG, for all loaders.")
        if scaled := mended.pop("scaled", 0):
            notes.append(
                f"{scaled:,} of them use fewer than their 16 bits, and are scaled from the 8 to 14 that they use."
            )
        if counts := [f"{number:,} {what}" for what, number in mended.items() if number]:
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
        encoded = Path(original.name).read_bytes() if original.content is None else original.content
        return light, settle(encoded, max_pixels, convert)
    except (OSError, ValueError) as error:
        return light, BadImage(getattr(error, "strerror", error))
    except BadImage as error:
        return light, error


def _record(id: int, original: Original, image: Settled, mended: Counter[str]) -> Record:
    mended["converted"] += image.converted
    mended["scaled"] += image.has_spare_bits
    boxes = settle_boxes(original.annotations, image, mended) if original.annotations else ()
    return Record(id, image.encoded, image.format, image.width, image.height, original.label, *boxes)
