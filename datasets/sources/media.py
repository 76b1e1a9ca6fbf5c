"""A user's audio or video files, in class folders or listed in a manifest. Each is checked, and keeps its bytes."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple
from unicodedata import normalize

from loaderbench.datasets.extras import require_extra
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.sources import files, tables
from loaderbench.datasets.sources.bad_input import BadInput
from loaderbench.datasets.sources.class_folders import SUFFIXES, ClassFolders
from loaderbench.datasets.sources.labels import in_order
from loaderbench.datasets.sources.sampling import fair_order
from loaderbench.datasets.sources.sheets import column_name
from loaderbench.datasets.sources.source import Contents, Recipe, Records, Source
from loaderbench.errors import UsageError

PATH_COLUMNS = ("file_name", "path", "audio_filepath", "fname", "file_path", "file", "audio", "video")
LABEL_COLUMNS = ("label", "class", "category")
_MANIFESTS = ("metadata.csv", "metadata.jsonl", "manifest.csv", "manifest.jsonl")
_LONGEST_LINE = 1_000_000
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


class BadFile(Exception):
    """The message says what is wrong with it."""


class TooLong(BadFile):
    def __init__(self, seconds: float, limit: float) -> None:
        super().__init__(seconds, limit)  # so that it can be pickled

    def __str__(self) -> str:
        return "it lasts {:,.1f} s, above the limit of {:,g} (dataset.max_seconds)".format(*self.args)


class _File(NamedTuple):
    path: str
    label: int = 0
    problem: str = ""  # with its line of the manifest, which `path` then names


@dataclass(frozen=True, kw_only=True)
class MediaFiles(Source):
    modality: ClassVar[str]
    sample: ClassVar[str]  # what to call one

    path: str = ""
    skip_bad: bool = False
    max_seconds: int = 600

    def __post_init__(self) -> None:
        files.require_path(self.modality, self.path, self._expected)

    @abstractmethod
    def probe(self, file: IO[bytes]) -> Mapping[str, int]:
        """The row's `suffix` and further ints, from decoding all of it, unless its header is past the limit."""

    @property
    def _expected(self) -> str:
        file = f"{self.sample}{SUFFIXES[self.modality][0]}"
        return f"expected PATH/CLASS/{file}, PATH/train/CLASS/{file}, files straight in PATH, or a CSV or JSONL of them"

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        require_extra(self.modality)
        manifest, settings = Path(self.path), (self.samples, self.skip_bad, self.max_seconds)
        if manifest.is_dir():
            folders = ClassFolders.find(manifest, split, data_dir, SUFFIXES[self.modality])
            beside = (Path(folder.path, name) for folder in folders.homes()[::-1] for name in folder.files)
            if not (named := next((file for file in beside if file.name.lower() in _MANIFESTS), None)):
                key = folders.state(), folders.classes, settings
                read = partial(folders.read, self._pick, self.sample, self._expected)
                return Recipe(key, lambda: self._contents(*read()), folders.found(self.sample))
            manifest = named
        elif tables.suffix_of(manifest.name) not in tables.KINDS:
            raise UsageError(f"dataset.path {self.path} is neither a folder nor a manifest: {self._expected}.")
        found, classes, notes = _read_manifest(manifest, split)
        state = files.checksum((list(map(tuple, found)), [files.stamp(file.path) for file in found])).hex()
        return Recipe((state, classes, notes, settings), lambda: self._contents(found, classes, notes))

    def _pick(self, folder: str, names: list[str], label: int) -> Iterator[_File]:
        return (_File(f"{folder}/{name}", label) for name in names if name.lower().endswith(SUFFIXES[self.modality]))

    def _contents(self, found: Sequence[_File], classes: list[str], notes: list[str]) -> Contents:
        count = self.count_from(len(found), self.path, f"{self.sample}s")
        found = [found[index] for index in fair_order([file.label for file in found])]
        nbytes = sum(files.stamp(file.path)[0] for file in found[:count])
        return Contents(classes, count, nbytes, self._rows(found, notes), notes)

    def _rows(self, found: Sequence[_File], notes: list[str]) -> Records:
        bad, count = BadInput(f"{self.sample}s", self.skip_bad), 0
        with closing(parallel_map(self._read, found, lambda file: files.stamp(file.path)[0])) as results:
            for file, row in zip(found, results, strict=True):
                if isinstance(row, BadFile):
                    bad.add(file.path, row, isinstance(row, TooLong))
                    continue
                if not bad.will_refuse:
                    yield {"id": count, "label": file.label, **row}
                count += 1
                if count == self.samples:
                    break
        bad.settle(count, notes)
        self.count_from(count, self.path, f"{self.sample}s")

    def _read(self, file: _File) -> Mapping[str, Any] | BadFile:
        try:
            if file.problem:
                raise BadFile(file.problem)
            with Path(file.path).open("rb") as stream:
                if not stream.peek(1):
                    raise BadFile("the file is empty")
                facts = self.probe(stream)
                stream.seek(0)
                return {self.schema.payload.name: stream.read(), **facts}
        except (OSError, ValueError) as error:
            return BadFile(getattr(error, "strerror", None) or str(error))
        except BadFile as error:
            return error


def _read_manifest(manifest: Path, split: str) -> tuple[list[_File], list[str], list[str]]:
    """The split's files, the classes of all splits, and notes."""
    lines = [(entry, _cells(manifest, entry)) for entry in tables.entries(manifest, _LONGEST_LINE, PATH_COLUMNS)]
    columns = {column_name(key): key for entry, _ in lines for key in entry.values}
    path, label = (_first_of(own, columns) for own in (PATH_COLUMNS, LABEL_COLUMNS))
    if not path:
        cause = next(
            (entry.problem for entry, _ in lines if entry.problem), f"its columns are {list(columns.values())}"
        )
        raise UsageError(f"{manifest} names no files in a column such as file_name or path: {cause}.")
    for _, cells in lines:
        cells[label] = normalize("NFC", cells.get(label, ""))
    classes = in_order({cells[label] for _, cells in lines} - {""}) or [manifest.parent.name]
    if any(_NOT_UTF8.search(name) for name in classes):
        raise UsageError(f"{manifest}: {tables.NOT_UTF8}.")
    if splits := {cells.get("split", "") for _, cells in lines} - {""}:
        chosen = files.choose_split(split, splits)
        lines = [(entry, cells) for entry, cells in lines if cells.get("split", "") in (chosen, "")]
    elif split != manifest.parent.name:
        files.require_phase(split, manifest)
    labels, found = {name: index for index, name in enumerate(classes)}, []
    for entry, cells in lines:
        needed = [path, *filter(None, [label]), *(["split"] if splits else [])]
        problems = [entry.problem, "the line is too long" * entry.is_too_long]
        problems += [f"it has no {columns[name]}" for name in needed if not cells.get(name)]
        problems += ["it has an offset, and only whole files are read" * bool(cells.get("offset", "").strip("0."))]
        if problem := next(filter(None, problems), ""):
            found.append(_File(f"{manifest}{entry.place}", problem=problem))
        else:
            found.append(_File(str(manifest.parent / cells[path].replace("\\", "/")), labels.get(cells[label], 0)))
    unlabelled = f"as one class: it has no column {' or '.join(LABEL_COLUMNS)}"
    how = f"labelled by its column {columns[label]}" if label else unlabelled
    return found, classes, [f"Read the files that {manifest} lists, {how}."]


def _first_of(names: Sequence[str], columns: Collection[str]) -> str:
    return next((name for name in map(column_name, names) if name in columns), "")


def _cells(manifest: Path, entry: tables.Entry) -> dict[str, str]:
    values = {column_name(key): value for key, value in entry.values.items() if value is not None}
    for name in map(column_name, PATH_COLUMNS):
        content = values.get(name)
        if isinstance(content.get("bytes") if isinstance(content, dict) else content, bytes):
            raise UsageError(f"The column {name} of {manifest} holds the files, not their paths: write them out first.")
    return {key: _as_text(value) for key, value in values.items() if value == value}


def _as_text(value: object) -> str:
    """pandas has NaN for a gap, and then writes the column's other numbers as 1.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
