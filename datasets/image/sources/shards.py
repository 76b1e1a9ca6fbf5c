"""A user's WebDataset tars."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from loaderbench.console import progress
from loaderbench.datasets.image.sources.originals import Original
from loaderbench.datasets.image.sources.stored import Found, Stored
from loaderbench.datasets.image.sources.tar_samples import Sample, scan
from loaderbench.datasets.location import Origin
from loaderbench.datasets.sources import files
from loaderbench.datasets.sources.labels import UNLABELLED, in_order
from loaderbench.datasets.sources.sampling import shuffled
from loaderbench.datasets.sources.shard_files import ShardFiles, find_shards
from loaderbench.datasets.sources.source import Recipe
from loaderbench.datasets.sources.tree import Tree
from loaderbench.errors import UsageError

log = logging.getLogger(__name__)

EXPECTED = "expected a tar file, a folder of them, or a pattern such as train-{000..099}.tar"
SPREAD = 16  # shards, over which a sample is spread
LONG_SCAN_BYTES = 10**9


@dataclass(frozen=True, kw_only=True)
class Shards(Stored):
    name, expected = "shards", EXPECTED

    def recipe_from(self, tree: Tree, split: str) -> Recipe:
        shards = find_shards(tree, self.path, split, self.name, EXPECTED)
        key = tree.state_of(shards.paths), self.settings, shards.root if self.in_place else None
        return Recipe(key, lambda: self.contents(tree, self._find(tree, shards)), shards.notes)

    def _find(self, tree: Tree, shards: ShardFiles) -> Found:
        """This pass finds the classes, and a second streams the images."""
        wanted, notes = self.wanted_of_shards(tree), []
        scans = _first_samples(tree, shards.paths, wanted) if wanted else _all_samples(tree, shards.paths)
        scans = {path: scans[path] for path in shards.paths if scans.get(path)}
        samples = [sample for own in scans.values() for sample in own]
        if all(sample.nbytes is None for sample in samples):
            raise UsageError(f"There is no image in {self.path}: expected samples such as 001.jpg with 001.cls.")
        if wanted:
            notes.append(f"The sample is from the beginnings of {len(scans):,} of the {len(shards.paths):,} tars.")
        if further := sum(sample.further for sample in samples):
            notes.append(f"Left out {further:,} images that share a sample with another, as 001.mask.png does 001.jpg.")
        by_folder = Counter(sample.name.rpartition("/")[0] for sample in samples)
        if len(splits := _splits_among(by_folder)) > 1:
            counts = ", ".join(f"{count:,} of {name}" for name, count in splits.items())
            notes.append(f"The folders within the tars name several splits, which are read as one: {counts}.")

        classes = in_order({sample.label for sample in samples if sample.label})
        labels: dict[str | None, int] = {name: label for label, name in enumerate(classes)} or {None: 0}
        notes += [] if classes else [f"The samples in {self.path} have no labels, so they are read as one class."]
        originals = [_original(one, shard, labels) for shard, own in enumerate(scans.values()) for one in own]
        odd = (f"in {path}, {sample.oddity}" for path, own in scans.items() for sample in own if sample.oddity)
        keys = [path[len(shards.root) + 1 :] for path in scans]
        origin = Origin(shards.root, "tars", keys, sum(map(tree.size, scans)), next(odd, ""))
        return Found(origin, classes or [UNLABELLED], originals, notes)


def _splits_among(by_folder: Counter[str]) -> Counter[str]:
    splits: Counter[str] = Counter()
    for folder, count in by_folder.items():
        if name := next(filter(files.is_split, folder.split("/")), None):
            splits[name] += count
    return splits


def _original(sample: Sample, shard: int, labels: dict[str | None, int]) -> Original:
    name, problem = sample.name, ""
    if sample.nbytes is None:
        problem = "the sample has no image"
    elif sample.label not in labels:
        name, problem = name.rpartition(".")[0], "the sample has no label, but others have"
    label = labels.get(sample.label, -1)
    return Original(name, sample.nbytes or 0, label, problem=problem, shard=shard, position=sample.position)


def _all_samples(tree: Tree, paths: Sequence[str]) -> dict[str, list[Sample]]:
    if (nbytes := sum(map(tree.size, paths))) > LONG_SCAN_BYTES and tree.is_remote:
        log.info("Tars have no index, so all %.1f GB are read for one: dataset.samples reads less", nbytes / 1e9)
    scans = {}
    with progress("Reading labels", len(paths)) as advance:
        for path, samples in zip(paths, tree.map(partial(scan, tree, most=None), paths), strict=True):
            scans[path] = samples
            advance(1)
    return scans


def _first_samples(tree: Tree, paths: Sequence[str], wanted: int) -> dict[str, list[Sample]]:
    """About equally many from each of some shards, which are seeded, and further ones only if those run out."""
    fresh = [paths[index] for index in shuffled(len(paths)).tolist()]
    scans: dict[str, list[Sample]] = {}
    unfinished: list[str] = []
    while (missing := wanted - sum(map(len, scans.values()))) > 0 and (fresh or unfinished):
        width = min(SPREAD, missing) - len(unfinished)
        turn, fresh = unfinished + fresh[: max(width, 0)], fresh[max(width, 0) :]
        most = [len(scans.get(path, ())) + math.ceil(missing / len(turn)) for path in turn]
        scans |= zip(turn, tree.map(partial(_scan_first, tree), zip(turn, most, strict=True)), strict=True)
        unfinished = [path for path, asked in zip(turn, most, strict=True) if len(scans[path]) == asked]
    return scans


def _scan_first(tree: Tree, order: tuple[str, int]) -> list[Sample]:
    return scan(tree, *order)
