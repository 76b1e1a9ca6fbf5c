"""A user's own text: tables, a .txt file for each document, or token ids."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.sources import splits, tables
from loaderbench.datasets.sources.source import BadInput, Contents, Recipe, Records, hint_for, require_path
from loaderbench.datasets.sources.tables import TableRow, column_name
from loaderbench.datasets.sources.tree import Disk
from loaderbench.datasets.text.source import Document, TextSource
from loaderbench.errors import UsageError

EXPECTED = (
    "expected a .jsonl, .json, .parquet, .arrow, .csv, .tsv or .txt file, token ids in a .bin or .npy file, or a "
    "folder of them"
)
_FORMATS = tables.FORMATS | {".txt": "txt", ".bin": "bin", ".npy": "npy"}
# Of several formats in a folder the first is read. A plain .json comes last, as it often only describes the data.
_PRECEDENCE = ("parquet", "arrow", "jsonl", "json.gz", "csv", "txt", "bin", "npy", "json")
_TURN_KEYS = ("content", "value", "text")  # of a chat's turn, in OpenAI's form and ShareGPT's, or of a part of one
_MASK = "attention_mask"  # 0 where token ids were padded
_ABSENT = object()  # the value of a field that a row lacks
_PROBED_ROWS = 1000  # in which each field must occur
_LLMC_MAGIC, _LLMC_HEADER_BYTES = (20240520).to_bytes(4, "little"), 1024  # llm.c's files of uint16


@dataclass(frozen=True, kw_only=True)
class Corpus(TextSource):
    path: str = ""
    field: str = "text"  # or a JSON list of several
    encoding: str | None = None
    token_dtype: str | None = None
    skip_bad: bool = False
    max_characters: int = 10_000_000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_path("text", self.path, EXPECTED)

    @property
    def _fields(self) -> list[str]:
        return json.loads(self.field) if self.field.startswith('["') else [self.field]

    def documents(self, split: str, data_dir: Path) -> Recipe:
        disk = Disk(data_dir)
        paths, notes = self._files(disk)
        groups = splits.group_files(self.path, paths, _format_of(paths[0]) == "txt") if paths != [self.path] else {}
        by_column = None
        if set(groups) - {""}:
            paths, found = splits.choose_files(self.path, groups, split)
            notes += found
        elif _format_of(paths[0]) not in ("txt", "bin", "npy") and self._has_split_column(paths[0]):
            by_column = split
        else:
            splits.require_phase(split, self.path)
        knobs = self.field, self.encoding, self.token_dtype, self.samples, self.skip_bad, self.max_characters

        def read() -> Contents:
            own: list[str] = []
            nbytes = 0 if self.samples else sum(map(disk.size, paths))
            return Contents([], self.samples, nbytes, self._documents(paths, by_column, own), own)

        return Recipe((disk.state_of(paths), by_column, knobs), read, notes)

    def _files(self, disk: Disk) -> tuple[list[str], list[str]]:
        """Those of one format, and a note on any others."""
        top, by_format = disk.folder(self.path), defaultdict(list)
        for path in top.paths() if top else [self.path]:
            by_format[_format_of(path)].append(path)
        if not (present := [format for format in _PRECEDENCE if format in by_format]):
            raise UsageError(f"There is no text in {self.path}: {EXPECTED}.{hint_for(by_format[''])}")
        format, *others = present
        note = f"Read the .{format} files in {self.path}, and left out the .{' and .'.join(others)} files."
        return by_format[format], [note] if others else []

    def _rows(self, path: str) -> Iterator[TableRow]:
        fields = self._fields
        columns = [] if all(map(str.isdigit, fields)) else [*fields, *(name.partition(".")[0] for name in fields)]
        return tables.read_rows(Disk(), path, columns, self.max_characters, self.encoding, also=["split", _MASK])

    def _has_split_column(self, path: str) -> bool:
        return any(splits.split_in(_split_of(row)) for row in islice(self._rows(path), 1))

    def _documents(self, paths: list[str], by_column: str | None, notes: list[str]) -> Records:
        """`by_column` is the split to take, where a column tells the splits apart."""
        bad, count = BadInput("documents", self.skip_bad), 0
        if _format_of(paths[0]) in ("bin", "npy"):
            documents: Iterator[Document] = (tokens for path in paths for tokens in self._token_file(path, notes))
        else:
            documents = self._of_rows(paths, by_column, bad, notes)
        for document in islice(documents, self.samples):
            count += 1
            if not bad.will_refuse:
                yield document
        bad.settle(count, notes)
        # With packing, `tune` sets dataset.samples from the number of blocks, which may exceed that of documents.
        if not self.packing:
            self.count_from(count, self.path, "documents")

    def _of_rows(self, paths: list[str], by_column: str | None, bad: BadInput, notes: list[str]) -> Iterator[Document]:
        too_long = f"it is longer than the limit of {self.max_characters:,} characters (dataset.max_characters)"
        fields, chosen, kind = self._fields, None, None
        if by_column:
            present = {_split_of(row) for path in paths for row in self._rows(path)} - {""}
            chosen = splits.choose_values(by_column, present)
            notes += [f"Left out the rows whose split is {name}." for name in sorted(present - chosen)]
        self._require_fields(paths)
        for path in paths:
            for row in self._rows(path):
                try:
                    if row.problem or row.is_too_long:
                        raise ValueError(row.problem or too_long)
                    if chosen and not _split_of(row):
                        raise ValueError("it has no split")
                    if chosen and _split_of(row) not in chosen:
                        continue
                    document = _document(row.values, fields if row.place else ["text"])
                    if len(document) and not isinstance(document, kind := kind or type(document)):
                        raise ValueError("some rows hold text, and others token ids")
                except ValueError as error:
                    bad.add(
                        path, tables.NOT_UTF8 if isinstance(error, UnicodeError) else error, row.is_too_long, row.place
                    )
                    continue
                if isinstance(document, bytes) and len(document) > self.max_characters < len(document.decode()):
                    bad.add(path, too_long, True, row.place)
                else:
                    yield document

    def _require_fields(self, paths: list[str]) -> None:
        """A field that no row has is a mistake in `dataset.field`, and not in the rows."""
        missing, first = set(self._fields), None
        rows = ((path, row) for path in paths if _format_of(path) != "txt" for row in self._rows(path) if row.values)
        for path, row in islice(rows, _PROBED_ROWS):
            first = first or (path, row)
            if not (missing := {name for name in missing if _value(row.values, name) is _ABSENT}):
                return
        if first:
            path, (place, values, *_) = first
            is_numbered = all(map(str.isdigit, values))  # no line has the fields, so none was taken for a header
            names = ", ".join(repr(str(name)[:40]) for name in (values.values() if is_numbered else values))
            raise UsageError(
                f"{path}{place}: it has no field {min(missing)!r}, only {names}. Name one or several in dataset.field"
                f"{', by their numbers from 1 if there is no header' * is_numbered}."
            )

    def _token_file(self, path: str, notes: list[str]) -> Iterator[NDArray[Any]]:
        """A flat file is cut into sequences. The rows of a two-dimensional array are sequences already."""
        try:
            tokens = np.load(path, mmap_mode="r") if _format_of(path) == "npy" else self._flat_tokens(path, notes)
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"Cannot read {path} as token ids: {getattr(error, 'strerror', None) or error}.") from None
        if tokens.dtype.kind not in "iu" or tokens.ndim not in (1, 2):
            raise UsageError(f"{path} holds {tokens.dtype} of the shape {tokens.shape}, which are no token ids.")
        if tokens.ndim == 2:
            return map(np.array, tokens)
        return (np.array(tokens[at : at + self.sequence_length]) for at in range(0, len(tokens), self.sequence_length))

    def _flat_tokens(self, path: str, notes: list[str]) -> NDArray[Any]:
        """As nanoGPT and Megatron write them. Nothing in the file gives the type."""
        data: NDArray[np.uint8] = np.memmap(path, np.uint8, "r")
        data = data[_LLMC_HEADER_BYTES:] if bytes(data[:4]) == _LLMC_MAGIC else data
        tokens: NDArray[Any] = data.view(self.token_dtype or "uint16")
        if not self.token_dtype:
            # Read as uint16, ids below a million in a wider type are every second value, with small ones between.
            low, high = tokens[:2000:2], tokens[1:2000:2]
            if len(high) and (not high.any() or high.max() < 16 <= low.max() // 256):
                raise UsageError(f"The token ids in {path} seem wider than uint16: set dataset.token_dtype.")
            if (note := "Read the token ids as uint16; dataset.token_dtype names another type.") not in notes:
                notes.append(note)
        return tokens


def _format_of(path: str) -> str:
    name = path.lower()
    if name.rpartition("/")[2].startswith("cache-") and name.endswith(".arrow"):  # left by Hugging Face's `map`
        return ""
    format = _FORMATS.get(tables.suffix_of(name), "")
    if format in ("json", "bin", "npy") and not name.endswith(format):  # compressed
        return "json.gz" if format == "json" else ""
    return format


def _split_of(row: TableRow) -> str:
    cell = _value(row.values, "split")
    return "" if cell is _ABSENT else splits.split_of_cell("split", cell)


def _value(values: Any, name: str) -> Any:
    """A field, in any spelling such as `Text` for `text`. `messages.content` is one within another, or in each item."""
    if isinstance(values, list):
        found = [_value(item, name) for item in values]
        return _ABSENT if found and all(each is _ABSENT for each in found) else found
    if not isinstance(values, Mapping):
        return _ABSENT
    if name in values:
        return values[name]
    if len(alike := [value for key, value in values.items() if column_name(key) == column_name(name)]) == 1:
        return alike[0]
    outer, dot, inner = name.partition(".")
    return _value(_value(values, outer), inner) if dot else _ABSENT


def _document(values: Mapping[str, Any], names: Sequence[str]) -> Document:
    parts = [_value(values, name) for name in names]
    if all(map(_is_null, parts)):
        if parts[0] is _ABSENT:
            raise ValueError(f"it has no field {names[0]!r}, only {', '.join(map(repr, values)) or 'braces'}")
        raise ValueError(f"its {names[0]!r} is null, not text")
    if any(isinstance(part, list) and part and type(part[0]) is int for part in parts):
        lists = [part for part in parts if not _is_null(part)]
        tokens = np.array([id for part in lists for id in (part if isinstance(part, list) else [None])])
        if tokens.dtype.kind != "i" or tokens.min() < 0:
            raise ValueError(f"its {' or '.join(map(repr, names))} has values that are no token ids")
        mask = values.get(_MASK)
        return tokens[np.flatnonzero(mask)] if isinstance(mask, list) and len(mask) == len(tokens) else tokens
    return "\n".join(_text(part, name) for name, part in zip(names, parts, strict=True)).encode()


def _text(value: Any, name: str) -> str:
    """A list, such as a chat, has a line for each item."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(_text(_content(item), name) for item in value)
    if _is_null(value):
        return ""
    if type(value) not in (bytes, int, float):
        remedy = (
            f": name one of its keys, as in dataset.field={name}.{next(iter(value))}"
            if isinstance(value, dict) and value
            else ""
        )
        raise ValueError(f"its {name!r} is a {type(value).__name__}, not text{remedy}")
    return value.decode() if isinstance(value, bytes) else str(value)


def _content(item: Any) -> Any:
    return next((item[key] for key in _TURN_KEYS if key in item), item) if isinstance(item, dict) else item


def _is_null(value: Any) -> bool:
    return value is None or value is _ABSENT or value != value  # pandas has NaN for a gap
