"""The contract of a source, a frozen dataclass of its knobs that makes a recipe for each split, and what all share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from loaderbench.datasets.extras import EXTRAS, require_extra
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.schema import Ints, Schema
from loaderbench.datasets.sources import tables
from loaderbench.datasets.sources.tree import Tree, is_url
from loaderbench.errors import UsageError, unknown
from loaderbench.formatting import listed_below

Records = Generator[Any, None, None]  # rows, unless the modality has a form of its own

LAYOUT = 4  # raise it when the same input would be prepared differently, so that older copies are not used
UNLABELLED = "unlabelled"  # the one class of data without labels
MOST_NAMED = 100  # bad samples in a message
SUFFIXES = {  # by the dataset that reads them. Such a file that cannot be read is named, and never passed over
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".flv", ".wmv"),
    "audio": (
        *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".sph", ".caf"),
        *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".ac3", ".mka", ".webm", ".weba", ".wv", ".ape"),
    ),
    "shards": (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"),
    "parquet": (".parquet", ".pq"),
    "text": (*tables.FORMATS, ".txt", ".bin", ".npy"),
}
_NOT_READ = {
    (".zip", ".7z", ".rar"): "is an archive: unpack it",
    (".xlsx", ".xls", ".ods"): "is a workbook: save it as CSV",
    (".arrow",): "is Arrow, which only dataset=text reads: convert its split's folder with "
    "`datasets.load_from_disk(FOLDER).to_parquet('train.parquet')`",
}


@dataclass(frozen=True)
class Contents:
    """`count` and `nbytes` are forecasts. `notes` may grow while `records` runs."""

    classes: Sequence[str]
    count: int | None
    nbytes: int
    records: Records
    notes: list[str] = field(default_factory=list)
    metadata: Mapping[str, Any] = field(default_factory=dict)  # for the manifest, as JSON
    columns: Mapping[str, Any] | None = None  # the manifest's, for data that stays in place and so has no records
    schema: Schema | None = None  # in place of the source's, where it depends on the data

    @classmethod
    def in_place(
        cls, classes: Sequence[str], columns: Mapping[str, Any], notes: list[str], metadata: Mapping[str, Any]
    ) -> "Contents":
        return cls(classes, None, 0, (record for record in list[Any]()), notes, metadata, columns)


class Forecast(NamedTuple):
    """What is known of a split before anything is read or downloaded."""

    samples: int
    nbytes: int
    extent: float  # of a typical sample, for `Modality.costs`: its side in pixels, or its length
    download: int = 0
    documents_each: float = 1  # with packing, the documents in a block, since `dataset.samples` counts documents


class Recipe(NamedTuple):
    """`key` is quick to get, and changes whenever the contents might. `read` is called only for a new key."""

    key: object
    read: Callable[[], Contents]
    notes: Sequence[str] = ()  # on other splits and files, which may change while the contents stay the same


class Segment(NamedTuple):
    """A part of a recording or a video, in seconds."""

    start: float
    end: float  # infinite for "to the end"

    def within(self, seconds: float) -> "Segment | None":
        """The part of a file that lasts `seconds`, or None for all of it. Raises ValueError if it lies beyond."""
        length, fits = (
            self.end - self.start,
            self.start < seconds and (math.isinf(self.end) or self.end < seconds + 0.1),
        )
        # Sets such as UrbanSound8K and Kinetics come cut already, and give each file's place in its original.
        if abs(length - seconds) <= (0.02 if fits else max(0.1, 0.05 * seconds)):
            return None
        if not fits:
            raise ValueError(
                f"it lasts {seconds:,.2f} s, but its segment is from {self.start:g} to {self.end:g} s "
                "(if the files are cut already, set dataset.whole_files=true)"
            )
        return None if self.start == 0 and self.end >= seconds else Segment(self.start, min(self.end, seconds))


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """The fields are the knobs in `conf/dataset/NAME.yaml`. A knob that is null there takes its default from here."""

    modality: ClassVar[str | None] = None  # its name in `MODALITIES`, for what is settled before any data is read
    is_generated: ClassVar[bool] = False  # so it can have any number of samples
    paper_classes: ClassVar[tuple[str, ...]] = ()

    split: str | None = None
    samples: int | None = None

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @abstractmethod
    def recipe(self, split: str, data_dir: Path) -> Recipe: ...

    def recipe_from(self, tree: Tree, split: str) -> Recipe:
        """For a `dataset.path` in a bucket."""
        raise NotImplementedError

    def forecast(self, split: str) -> Forecast | None:
        """None for a user's own data."""
        return None

    def count_from(self, available: int, where: object, samples: str = "images") -> int:
        """How many of the available samples to take."""
        if self.samples and self.samples > available:
            raise UsageError(f"dataset.samples is {self.samples:,}, but {where} has only {available:,} {samples}.")
        return self.samples or available


@dataclass(frozen=True, kw_only=True)
class GeneratedSource(Source):
    """Made-up samples. Each has a seed of its own, so they are generated on all cores."""

    is_generated = True
    counts: ClassVar[dict[str, int]]  # by split
    classes: ClassVar[list[str]] = [str(label) for label in range(20)]

    seed: int = 0

    @property
    def settings(self) -> object:
        """The knobs that shape the samples."""
        return None

    @abstractmethod
    def typical(self) -> tuple[int, float]:
        """A sample's bytes, and its `Forecast.extent`."""

    @abstractmethod
    def generate(self, id: int, rng: np.random.Generator) -> Any:
        """One record."""

    def forecast(self, split: str) -> Forecast:
        if split not in self.counts:
            raise unknown("dataset.split", split, self.counts)
        count, (nbytes, extent) = self.samples or self.counts[split], self.typical()
        return Forecast(count, count * nbytes, extent)

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        if self.modality in EXTRAS:
            require_extra(self.modality)
        count, nbytes, *_ = self.forecast(split)
        records = parallel_map(partial(self._seeded, split), range(count), lambda _: nbytes // count)
        return Recipe((self.seed, split, count, self.settings), lambda: Contents(self.classes, count, nbytes, records))

    def _seeded(self, split: str, id: int) -> Any:
        return self.generate(id, np.random.default_rng([self.seed, split == "val", id]))


class BadInput:
    """Collects what cannot be read of a user's data: to be named before any trial, or with `skip_bad` to be counted."""

    def __init__(self, samples: str, skip: bool) -> None:
        """`samples` is what to call them."""
        self.samples, self.skip = samples, skip
        self.count, self.named = 0, list[tuple[str, str]]()

    @property
    def will_refuse(self) -> bool:
        """Once true, the remaining samples are only checked, so that the refusal can name each bad one."""
        return bool(self.count) and not self.skip

    def add(self, file: object, problem: object, is_past_limit: bool = False, line: str = "") -> None:
        place = f"{file}{line}"
        if is_past_limit and not self.skip:
            raise UsageError(f"{place}: {problem}; raise it, or set dataset.skip_bad=true.")
        self.count += 1
        if self.count <= MOST_NAMED:
            self.named.append((str(file), f"{place}: {problem}"))

    def settle(self, good: int, notes: list[str]) -> None:
        """After the last sample: refuse, or add a note."""
        if self.count and not (self.skip and good):
            remedy = "mend or remove them" + ("" if self.skip else ", or set dataset.skip_bad=true")
            raise UsageError(
                f"{self.count:,} of the {self.samples} cannot be read; {remedy}:{self._listed(MOST_NAMED)}"
            )
        if self.count:
            notes.append(f"Skipped {self.count:,} of the {self.samples}, which cannot be read:{self._listed(5)}")

    def _listed(self, most: int) -> str:
        return listed_below([text for _, text in sorted(self.named, key=lambda each: each[0])], most, self.count)


def require_path(dataset: str, path: str, expected: str) -> None:
    """Refuse a `dataset.path` that is not on this host's disks."""
    if not path:
        raise UsageError(f"dataset={dataset} needs dataset.path: {expected}.")
    if is_url(path):
        raise UsageError(f"Only dataset=folder, shards and parquet read from a bucket: copy {path} to a disk.")
    try:
        Path(path).stat()
    except OSError as error:
        raise UsageError(f"Cannot read dataset.path {path} ({error.strerror}): {expected}.") from None


def hint_for(paths: Iterable[str]) -> str:
    """A further sentence for a refusal, on what these files are if they are not what was expected."""
    present = {tables.suffix_of(path): path for path in paths}
    for suffixes, remedy in _NOT_READ.items():
        if path := next((present[suffix] for suffix in suffixes if suffix in present), None):
            return f" {path} {remedy}."
    for dataset, suffixes in SUFFIXES.items():
        if suffix := next((suffix for suffix in suffixes if suffix in present), None):
            return f" Its {suffix} files are for dataset={dataset}{', text, audio or video' * (dataset == 'parquet')}."
    return ""


def in_order(classes: Iterable[str]) -> list[str]:
    """Sorted, with numbers first and by their value: 2 before 10."""
    return sorted(classes, key=lambda name: (len(name) if name.isdigit() else math.inf, name))


def shuffled(count: int) -> Ints:
    # The legacy generator, because numpy promises that its stream never changes.
    return np.random.RandomState(0).permutation(count).astype(np.int64)


def fair_order(labels: ArrayLike) -> Ints:
    """A seeded, stratified order: one sample of each class first, and from then on every class keeps its share.

    So any beginning is a fair sample, and a filter that scans keeps the same share in any window that is timed.
    """
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = shuffled(len(classes))
    classes = classes[order]
    place_in_class = np.empty(len(classes))
    place_in_class[np.argsort(classes, kind="stable")] = np.arange(len(classes)) - np.repeat(
        sizes.cumsum() - sizes, sizes
    )
    return order[np.argsort(place_in_class / sizes[classes], kind="stable")]
