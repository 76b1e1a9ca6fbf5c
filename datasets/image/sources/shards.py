"""A user's WebDataset tars, in which files that share a name up to its first dot are one sample."""

import json
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from loaderbench.console import progress
from loaderbench.datasets.image.sources import images
from loaderbench.datasets.image.sources.source import FoundImages, Original, Stored
from loaderbench.datasets.location import Origin
from loaderbench.datasets.sources import splits, tars
from loaderbench.datasets.sources.shard_files import ShardFiles, find_shards
from loaderbench.datasets.sources.source import UNLABELLED, Recipe, in_order, shuffled
from loaderbench.datasets.sources.tables import decode
from loaderbench.datasets.sources.tree import Tree, is_litter
from loaderbench.errors import UsageError

log = logging.getLogger(__name__)

EXPECTED = "expected a tar file, a folder of them, or a pattern such as train-{000..099}.tar"
SPREAD = 16  # shards, over which a sample is spread
LONG_SCAN_BYTES = 10**9
LABEL_FILES = ("cls.txt", "cls", "class", "label", "json")
PREFERRED = ("cls", "cls.txt", "class", "label", "json")
LABEL_FIELDS = ("label", "cls", "class")
LABEL_BYTES = 1 << 20


class TarSample(NamedTuple):
    name: str  # of its image, or else its key
    position: int  # of that file within the tar
    nbytes: int | None  # None without an image
    label: str | None
    further: int = 0  # the number of its other images, which are left out
    anomaly: str = ""  # why WebDataset could not read it in place


class _TarFile(NamedTuple):
    position: int
    run: int  # numbers each stretch of neighbouring files that share a key
    name: str
    stem: str
    nbytes: int = 0
    kind: str = ""
    label: str | None = None


class _Part(NamedTuple):
    """A stretch of the tar in which no name comes twice."""

    image_files: list[_TarFile]
    labels: list[_TarFile]
    captioned: set[str]  # the keys of files such as `001.txt`, which are no image


@dataclass(frozen=True, kw_only=True)
class Shards(Stored):
    name, expected = "shards", EXPECTED

    def recipe_from(self, tree: Tree, split: str) -> Recipe:
        shards = find_shards(tree, self.path, split, self.name, EXPECTED)
        key = tree.state_of(shards.paths), self.settings, shards.root if self.in_place else None
        return Recipe(key, lambda: self.contents(tree, self._find(tree, shards)), shards.notes)

    def _find(self, tree: Tree, shards: ShardFiles) -> FoundImages:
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
        by_folder = Counter(f"/{sample.name.rpartition('/')[0]}/" for sample in samples)
        groups = splits.group_files("", list(by_folder), are_samples=True)
        if len(named := {name: sum(by_folder[one] for one in own) for name, own in groups.items() if name}) > 1:
            counts = ", ".join(f"{count:,} of {name}" for name, count in named.items())
            notes.append(f"The folders within the tars name several splits, which are read as one: {counts}.")

        classes = in_order({sample.label for sample in samples if sample.label})
        labels: dict[str | None, int] = {name: label for label, name in enumerate(classes)} or {None: 0}
        notes += [] if classes else [f"The samples in {self.path} have no labels, so they are read as one class."]
        originals = [_original(one, shard, labels) for shard, own in enumerate(scans.values()) for one in own]
        anomalies = (f"in {path}, {sample.anomaly}" for path, own in scans.items() for sample in own if sample.anomaly)
        keys = [path[len(shards.root) + 1 :] for path in scans]
        origin = Origin(shards.root, "tars", keys, sum(map(tree.size, scans)), next(anomalies, ""))
        return FoundImages(origin, classes or [UNLABELLED], originals, notes)


def _original(sample: TarSample, shard: int, labels: dict[str | None, int]) -> Original:
    name, problem = sample.name, ""
    if sample.nbytes is None:
        problem = "the sample has no image"
    elif sample.label not in labels:
        name, problem = name.rpartition(".")[0], "the sample has no label, but others have"
    label = labels.get(sample.label, -1)
    return Original(name, sample.nbytes or 0, label, problem=problem, shard=shard, position=sample.position)


def _all_samples(tree: Tree, paths: Sequence[str]) -> dict[str, list[TarSample]]:
    if (nbytes := sum(map(tree.size, paths))) > LONG_SCAN_BYTES and tree.is_remote:
        log.info("Tars have no index, so all %.1f GB are read for one: dataset.samples reads less", nbytes / 1e9)
    scans = {}
    with progress("Reading labels", len(paths)) as advance:
        for path, samples in zip(paths, tree.map(partial(scan, tree, most=None), paths), strict=True):
            scans[path] = samples
            advance(1)
    return scans


def _first_samples(tree: Tree, paths: Sequence[str], wanted: int) -> dict[str, list[TarSample]]:
    """About equally many from each of `SPREAD` seeded shards, and from further shards only if those run out."""
    fresh = [paths[index] for index in shuffled(len(paths)).tolist()]
    scans: dict[str, list[TarSample]] = {}
    unfinished: list[str] = []
    while (missing := wanted - sum(map(len, scans.values()))) > 0 and (fresh or unfinished):
        width = min(SPREAD, missing) - len(unfinished)
        turn, fresh = unfinished + fresh[: max(width, 0)], fresh[max(width, 0) :]
        most = [len(scans.get(path, ())) + math.ceil(missing / len(turn)) for path in turn]
        scans |= zip(turn, tree.map(partial(_scan_first, tree), zip(turn, most, strict=True)), strict=True)
        unfinished = [path for path, asked in zip(turn, most, strict=True) if len(scans[path]) == asked]
    return scans


def _scan_first(tree: Tree, order: tuple[str, int]) -> list[TarSample]:
    return scan(tree, *order)


def _is_in_litter(name: str) -> bool:
    return any(is_litter(part) for part in name.split("/") if part not in (".", ".."))


def scan(tree: Tree, shard: str, most: int | None) -> list[TarSample]:
    """All samples, or the first `most`. Reading stops after those, unless their labels may come later in the tar."""
    parts, names, run, last_key = [_Part([], [], set())], set[str](), 0, ""
    image_files, has_others, next_look = 0, False, (most or 0) + 1
    with closing(tars.members(shard, tree)) as members:
        for position, member in enumerate(members):
            name, key = member.name, _key(member.name)
            if _is_in_litter(name):
                continue
            if name in names:  # tars that were joined
                parts.append(_Part([], [], set()))
                names.clear()
            names.add(name)
            has_others |= key == last_key
            run, last_key = run + (key != last_key), key
            if name.lower().endswith(images.SUFFIXES):
                parts[-1].image_files.append(_TarFile(position, run, name, name.rpartition(".")[0], member.nbytes))
                image_files += 1
            elif kind := next((kind for kind in LABEL_FILES if name.lower().endswith(f".{kind}")), ""):
                label = _label(kind, member.read(LABEL_BYTES))
                parts[-1].labels.append(_TarFile(position, run, name, name[: -len(kind) - 1], 0, kind, label))
            if name.rpartition(".")[0] == key and not name.lower().endswith(images.SUFFIXES):
                parts[-1].captioned.add(key)
            if most and image_files >= next_look:
                found = [sample for sample in _samples(parts) if sample.nbytes is not None]
                labelled = sum(sample.label is not None for sample in found[:most])
                if len(found) > most and (labelled == most or (has_others and not found[0].anomaly)):
                    return found[:most]
                next_look += 1 + next_look // 4
    return _samples(parts)[:most]


def _samples(parts: list[_Part]) -> list[TarSample]:
    found = sorted((sample for part in parts for sample in _samples_in(part)), key=lambda sample: sample.position)
    return [sample._replace(anomaly="names come twice") for sample in found] if parts[1:] else found


def _samples_in(part: _Part) -> Iterator[TarSample]:
    labels: dict[str, _TarFile] = {}
    for file in sorted(part.labels, key=lambda file: PREFERRED.index(file.kind)):
        labels.setdefault(file.stem, file)
    stems, fields = part.captioned | {file.stem for file in part.image_files}, _fields(part.image_files)
    groups: dict[str, list[_TarFile]] = defaultdict(list)
    for file in part.image_files:
        groups[_owner(file, labels, stems, fields)].append(file)
    sharing = Counter(map(_key, groups))
    for key, image_files in groups.items():
        # Of `001.jpg` and `001.png`, the second is more likely to be a mask.
        image = min(image_files, key=lambda file: (file.name.count("."), _suffix_rank(file.name)))
        text = labels.pop(key, None)
        anomaly = "labels do not lie beside their images" if text and text.label and text.run != image.run else ""
        anomaly = "several samples share a name up to its first dot" if sharing[_key(key)] > 1 else anomaly
        yield TarSample(image.name, image.position, image.nbytes, text and text.label, len(image_files) - 1, anomaly)
    for key, text in labels.items():
        if text.label and _key(key) not in groups:
            yield TarSample(key, text.position, None, text.label)


def _owner(file: _TarFile, labels: dict[str, _TarFile], stems: set[str], fields: set[str]) -> str:
    """The key of an image's sample. `cat.1.jpg` is one of its own, and `001.mask.png` is a part of `001`."""
    key = _key(file.name)
    prefixes = [file.name[: dot.start()] for dot in re.compile(r"\.").finditer(file.name, len(key))]
    for prefix in (file.name, *reversed(prefixes)):
        if prefix in labels and labels[prefix].label:
            return prefix
    return key if file.stem[len(key) :] in fields else next(prefix for prefix in prefixes if prefix in stems)


def _fields(image_files: list[_TarFile]) -> set[str]:
    """The parts between key and suffix that most samples have, as in `001.left.jpg` and `002.left.jpg`."""
    keys = {_key(file.name) for file in image_files}
    inner = Counter(file.stem[len(_key(file.name)) :] for file in image_files)
    return {text for text, count in inner.items() if count > max(1, len(keys) // 2) and not re.search(r"\d", text)}


def _key(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _suffix_rank(name: str) -> int:
    return images.SUFFIXES.index("." + name.lower().rpartition(".")[2])


def _label(kind: str, content: bytes) -> str | None:
    if kind != "json":
        return decode(content).strip() or None
    try:
        fields = json.loads(content)
        return next(str(fields[name]) for name in LABEL_FIELDS if isinstance(fields.get(name), str | int)) or None
    except (ValueError, AttributeError, StopIteration, RecursionError):
        return None
