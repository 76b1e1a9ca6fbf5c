"""The samples in one tar. By WebDataset's rule, files that share a name up to its first dot are one."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from loaderbench.datasets.image.sources import images
from loaderbench.datasets.sources import tars
from loaderbench.datasets.sources.tree import Tree, is_litter

LABEL_FILES = ("cls.txt", "cls", "class", "label", "json")
PREFERRED = ("cls", "cls.txt", "class", "label", "json")
LABEL_FIELDS = ("label", "cls", "class")
LABEL_BYTES = 1 << 20


class Sample(NamedTuple):
    name: str  # of its image, or else its key
    position: int  # of that among the tar's files
    nbytes: int | None  # None without an image
    label: str | None
    further: int = 0  # images, which are left out
    oddity: str = ""  # what WebDataset would stumble over


class _File(NamedTuple):
    position: int
    run: int  # of the files in a row that have one key
    name: str
    stem: str
    nbytes: int = 0
    kind: str = ""
    label: str | None = None


class _Part(NamedTuple):
    """A stretch of the tar in which no name comes twice."""

    pictures: list[_File]
    labels: list[_File]
    captioned: set[str]  # the keys of files such as `001.txt`, which are no image


def _is_in_litter(name: str) -> bool:
    return any(is_litter(part) for part in name.split("/") if part not in (".", ".."))


def scan(tree: Tree, shard: str, most: int | None) -> list[Sample]:
    """All, or the first `most`. Those are all that is read, unless their labels may come later."""
    parts, names, run, last_key = [_Part([], [], set())], set[str](), 0, ""
    pictures, has_others, next_look = 0, False, (most or 0) + 1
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
                parts[-1].pictures.append(_File(position, run, name, name.rpartition(".")[0], member.nbytes))
                pictures += 1
            elif kind := next((kind for kind in LABEL_FILES if name.lower().endswith(f".{kind}")), ""):
                label = _label(kind, member.read(LABEL_BYTES))
                parts[-1].labels.append(_File(position, run, name, name[: -len(kind) - 1], 0, kind, label))
            if name.rpartition(".")[0] == key and not name.lower().endswith(images.SUFFIXES):
                parts[-1].captioned.add(key)
            if most and pictures >= next_look:
                found = [sample for sample in _samples(parts) if sample.nbytes is not None]
                labelled = sum(sample.label is not None for sample in found[:most])
                if len(found) > most and (labelled == most or (has_others and not found[0].oddity)):
                    return found[:most]
                next_look += 1 + next_look // 4
    return _samples(parts)[:most]


def _samples(parts: list[_Part]) -> list[Sample]:
    found = sorted((sample for part in parts for sample in _samples_in(part)), key=lambda sample: sample.position)
    return [sample._replace(oddity="names come twice") for sample in found] if parts[1:] else found


def _samples_in(part: _Part) -> Iterator[Sample]:
    labels: dict[str, _File] = {}
    for file in sorted(part.labels, key=lambda file: PREFERRED.index(file.kind)):
        labels.setdefault(file.stem, file)
    stems, fields = part.captioned | {file.stem for file in part.pictures}, _fields(part.pictures)
    groups: dict[str, list[_File]] = defaultdict(list)
    for file in part.pictures:
        groups[_owner(file, labels, stems, fields)].append(file)
    sharing = Counter(map(_key, groups))
    for key, pictures in groups.items():
        # Of `001.jpg` and `001.png`, the second is more likely to be a mask.
        image = min(pictures, key=lambda file: (file.name.count("."), _suffix_rank(file.name)))
        text = labels.pop(key, None)
        oddity = "labels do not lie beside their images" if text and text.label and text.run != image.run else ""
        oddity = "several samples share a name up to its first dot" if sharing[_key(key)] > 1 else oddity
        yield Sample(image.name, image.position, image.nbytes, text and text.label, len(pictures) - 1, oddity)
    for key, text in labels.items():
        if text.label and _key(key) not in groups:
            yield Sample(key, text.position, None, text.label)


def _owner(file: _File, labels: dict[str, _File], stems: set[str], fields: set[str]) -> str:
    """The key of an image's sample. `cat.1.jpg` is one of its own, and `001.mask.png` is a part of `001`."""
    key = _key(file.name)
    prefixes = [file.name[: dot.start()] for dot in re.compile(r"\.").finditer(file.name, len(key))]
    for prefix in (file.name, *reversed(prefixes)):
        if prefix in labels and labels[prefix].label:
            return prefix
    return key if file.stem[len(key) :] in fields else next(prefix for prefix in prefixes if prefix in stems)


def _fields(pictures: list[_File]) -> set[str]:
    """What stands between key and suffix in many samples, as in `001.left.jpg` and `002.left.jpg`."""
    keys = {_key(file.name) for file in pictures}
    inner = Counter(file.stem[len(_key(file.name)) :] for file in pictures)
    return {text for text, count in inner.items() if count > max(1, len(keys) // 2) and not re.search(r"\d", text)}


def _key(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _suffix_rank(name: str) -> int:
    return images.SUFFIXES.index("." + name.lower().rpartition(".")[2])


def _label(kind: str, content: bytes) -> str | None:
    if kind != "json":
        return content.decode("utf-8-sig", "backslashreplace").strip() or None
    try:
        fields = json.loads(content)
        return next(str(fields[name]) for name in LABEL_FIELDS if isinstance(fields.get(name), str | int)) or None
    except (ValueError, AttributeError, StopIteration, RecursionError):
        return None
