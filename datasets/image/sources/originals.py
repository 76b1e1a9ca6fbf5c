"""What the sources of real images share: originals go in, records come out, and what was odd is counted."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.sources.boxes import Annotations, settle_boxes
from loaderbench.datasets.image.sources.images import BadImage, Settled, TooLarge, settle
from loaderbench.datasets.image.sources.source import ImageSource
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.sources.bad_input import BadInput
from loaderbench.datasets.sources.source import Records


class Original(NamedTuple):
    """An image as the user has it: the file called `name`, unless its `content` is given."""

    name: str
    nbytes: int
    label: int = -1
    content: bytes | None = None
    annotations: Annotations | None = None
    problem: str = ""  # why it is bad, where the source knows already
    shard: int = 0  # of one in a tar or a Parquet file: that file's number, its own number in there, and the path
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
        if counts := [f"{number:,} {what}" for what, number in mended.items() if number]:
            notes.append(f"Annotations: {'; '.join(counts)}.")

    def good(
        self, originals: Iterable[Original], notes: list[str], fetch: Fetch, wanted: int | None, convert: bool = True
    ) -> Generator[tuple[Original, Settled], None, None]:
        """No more are fetched than are `wanted`. A bad one is refused at the end, so that each can be named."""
        count, bad, rest = 0, BadInput("images", self.skip_bad), iter(originals)
        read = partial(_read, self.max_pixels, convert)
        while count != wanted and (first := next(rest, None)):
            turn = fetch(islice(chain([first], rest), wanted and wanted - count))
            with closing(parallel_map(read, turn, lambda item: item.nbytes)) as results:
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
    boxes = settle_boxes(original.annotations, image, mended) if original.annotations else ()
    return Record(id, image.encoded, image.format, image.width, image.height, original.label, *boxes)
