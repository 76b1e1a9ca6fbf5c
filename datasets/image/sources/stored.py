"""What folders, tars and Parquet share: they may lie in a bucket, and may be read in place instead of copied."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loaderbench.console import progress
from loaderbench.datasets.image.sources.images import Settled
from loaderbench.datasets.image.sources.source import Original, Originals
from loaderbench.datasets.in_place import read_shards, seeded_sample
from loaderbench.datasets.location import Origin
from loaderbench.datasets.sources import patterns
from loaderbench.datasets.sources.bucket import bucket_and_key
from loaderbench.datasets.sources.source import Contents, Recipe, fair_order, require_path
from loaderbench.datasets.sources.tree import Disk, Tree, is_url

BYTES_PER_PIXEL = 16  # no format takes more
METADATA_BYTES = 1 << 24


class FoundImages(NamedTuple):
    origin: Origin
    classes: list[str]
    originals: list[Original]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Stored(Originals):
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
        has_gaps = self.skip_bad and len(originals) < len(found.originals)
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
