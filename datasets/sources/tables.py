"""The one reader of tables: delimited text as people save it, JSON, Parquet and Arrow. Rows are streamed."""

import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count
from pathlib import PurePath
from typing import IO, Any, NamedTuple

from charset_normalizer import from_bytes

from loaderbench.datasets.extras import require_extra
from loaderbench.datasets.location import StoreError
from loaderbench.datasets.sources.tree import Tree
from loaderbench.errors import UsageError

log = logging.getLogger(__name__)

FORMATS = {  # by suffix
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".psv": "csv",
}
NOT_UTF8 = "it is not UTF-8 text: save the file as UTF-8, or name its encoding in dataset.encoding"
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_UNICODE, _WESTERN = ["utf_8", "utf_16"], ["cp1252", "latin_1"]  # Excel's plain "CSV" is cp1252; latin_1 fits any bytes
_HEAD = 2**18  # bytes or characters at the start of a file, which settle its encoding and its dialect
_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_BATCH_ROWS = 256
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_FILE_NAME = re.compile(r".*?\.[A-Za-z]\w{1,3}(?=\s|$)")
_BETWEEN_ITEMS = re.compile(r"[\s,\[\]]*")
_NOT_ACCENTS = re.compile(rb"[\x80-\xff]{3,}|[\x80-\xde][\x80-\xff]|[\x81-\x83].")


class TableRow(NamedTuple):
    """A row's values by column, or the problem with it. Without a header the columns are called 1, 2 and so on."""

    place: str  # such as `, line 3`; empty where the problem is the whole file's
    values: Mapping[str, Any] = {}
    problem: str = ""
    is_too_long: bool = False


class Line(NamedTuple):
    """A row of delimited text, with the number of the line on which it starts."""

    number: int
    cells: list[str]
    problem: str = ""
    is_too_long: bool = False


def suffix_of(name: str) -> str:
    """In lower case, and beneath any compression: `.jsonl` for `A.JSONL.gz`."""
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix


def column_name(cell: str) -> str:
    """The form in which headers are compared, so that `File Name` is `file_name`."""
    return re.sub(r"[\s_-]", "", cell.lower())


def encoding_of(content: bytes) -> str:
    """The first that fits of the encodings in which Excel saves."""
    # chunk_size=0 turns off the library's test for prose, which short labels and source code fail at random.
    found = from_bytes(content, steps=1, chunk_size=0, cp_isolation=_UNICODE + _WESTERN, preemptive_behaviour=False)
    return found[0].encoding


def decode(content: bytes) -> str:
    return content.decode(encoding_of(content)).removeprefix("\ufeff")


def read_rows(
    tree: Tree,
    path: str,
    columns: Collection[str],
    longest: int,
    encoding: str | None,
    *,
    also: Collection[str] = (),
    lists_files: bool = False,
) -> Iterator[TableRow]:
    """The rows of a table, which may be compressed. Any other text file is one row, with the column `text`.

    Args:
        tree: Where the file lies.
        path: Its suffix tells the format.
        columns: The names by which a header is recognised.
        longest: The most characters in a row.
        encoding: `dataset.encoding`.
        also: Further columns to read of Parquet and Arrow, beside `columns`.
        lists_files: It is a table of file names and labels. Then any text file is a table, whose cells may be set
            apart by spaces, and all columns are read.
    """
    format = FORMATS.get(suffix_of(path), "csv" if lists_files else "txt")
    try:
        if format in ("parquet", "arrow"):
            yield from _of_columns(tree, path, format, () if lists_files else columns, also)
            return
        with _open_text(tree, path, encoding, format, -1 if lists_files else _HEAD) as text:
            if format == "txt":
                whole = text.read(longest + 1)
                yield TableRow("", is_too_long=True) if len(whole) > longest else TableRow("", {"text": whole})
            elif format == "csv":
                usual = "\t" if suffix_of(path) == ".tsv" else ","
                yield from _by_column(*read_delimited(text, columns, longest, usual, lists_files), columns)
            else:
                yield from _of_json(text, longest)
    except StoreError:
        raise
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        if "requires too much memory" in str(error):
            raise UsageError(f"{path} has a long Zstandard window: unpack it with `zstd -d --long=31`.") from None
        yield TableRow("", problem=str(getattr(error, "strerror", None) or error).rstrip("."))


def read_delimited(
    text: IO[str], columns: Collection[str], longest: int, usual_delimiter: str = ",", lists_files: bool = False
) -> tuple[list[str], Iterator[Line]]:
    """The header, which is empty if no line has any of `columns`, and the rows below it that are not empty."""
    lines: Iterator[str] = iter(lambda: text.readline(2 * longest), "")
    if lists_files:  # fixed-width exports pad their cells with NUL
        lines = (line.replace("\0", "") for line in lines)
    head, size = [], 0
    while size < _HEAD and (line := next(lines, "")):
        head.append(line)
        size += len(line)
    at, delimiter = _find_header(head, set(map(column_name, columns)), usual_delimiter, lists_files)
    above = at if at is not None else int(bool(head and re.fullmatch(r"sep=.\s*", head[0])))
    head = head[above:]
    delimiter = delimiter or _find_delimiter(head) or (" " if lists_files else usual_delimiter)
    if delimiter == " ":
        rows: Iterator[Line] = (Line(n, _split_at_spaces(line)) for n, line in enumerate(chain(head, lines), above + 1))
    else:
        is_padded = lists_files or (at is not None and f"{delimiter} " in head[0])
        rows = _split(head, lines, above, delimiter, is_padded, longest)
    header = [] if at is None else [cell.strip() for cell in next(rows).cells]
    return header, _below(header, rows)


@contextmanager
def _open(tree: Tree, path: str) -> Iterator[Any]:
    suffix = PurePath(path.lower()).suffix
    with tree.open(path, read_ahead=True) as file:
        if suffix in (".zst", ".zstd"):
            require_extra("text", "pyarrow")
            import pyarrow

            yield pyarrow.input_stream(file, compression="zstd")
        else:
            openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
            yield openers[suffix](file) if suffix in openers else file


@contextmanager
def _open_text(tree: Tree, path: str, encoding: str | None, format: str, head_bytes: int) -> Iterator[IO[str]]:
    with _open(tree, path) as stream:
        head = stream.read(head_bytes)
    if head.startswith(WORKBOOK_SIGNATURES):
        raise ValueError("it is a workbook or an archive: save it as CSV")
    if len(head) == head_bytes:  # no character of any encoding goes on after an even byte that is below "0"
        head = head[: next((end for end in range(len(head), 0, -2) if head[end - 1] < ord("0")), 0)]
    if not encoding:
        encoding = json.detect_encoding(head) if format.startswith("json") else encoding_of(head)  # JSON is Unicode
        if encoding in _WESTERN:
            _require_western(path, head, is_document=format == "txt")
    # Bytes that do not fit come through as surrogates, so that the caller can name their line.
    with _open(tree, path) as stream, io.TextIOWrapper(stream, _without_mark(encoding), "surrogateescape") as text:
        yield text


def _require_western(path: str, head: bytes, is_document: bool) -> None:
    """Any bytes pass for Windows-1252, so refuse what would be garbled: accents stand alone, unlike other scripts."""
    if 2 * sum(map(len, _NOT_ACCENTS.findall(head))) > len(re.findall(rb"[\x80-\xff]", head)):
        if is_document:  # one bad sample, and not a whole table
            raise ValueError(NOT_UTF8)
        raise UsageError(
            f"The encoding of {path} is not UTF-8, and may not be Windows-1252: save it as UTF-8, or set "
            "dataset.encoding, for example to shift_jis, gbk, cp1251 or cp1252."
        )
    log.warning("Text that is not UTF-8 is read as Windows-1252; dataset.encoding names another.", extra={"once": True})


def _without_mark(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise UsageError(f"dataset.encoding={encoding} is unknown: give one such as shift_jis or cp1251.") from None
    return "utf-8-sig" if column_name(encoding) == "utf8" else encoding


def _find_header(head: list[str], wanted: set[str], usual: str, lists_files: bool) -> tuple[int | None, str]:
    """The first line that has the most of the wanted columns, and its delimiter. Titles may stand above it."""
    best, widest = (0, False), 0
    found: tuple[int | None, str] = None, ""
    for number, line in enumerate(head[:_TITLE_LINES]):
        widest_above = widest
        for delimiter in [each for each in _DELIMITERS if each in line] or [usual]:
            cells = [cell for cell in (cell.strip().strip('"') for cell in line.split(delimiter)) if cell]
            known, widest = len(wanted.intersection(map(column_name, cells))), max(widest, len(cells))
            # One wanted word may also be a value, such as a class called `image`, or a title.
            is_data = any(map(_FILE_NAME.fullmatch, cells)) if lists_files else widest_above >= max(2, len(cells))
            is_title = len(cells) == 1 and (lists_files or delimiter in line)
            if known > is_data and (known, not is_title) > best:
                best, found = (known, not is_title), (number, delimiter)
    return found


def _find_delimiter(head: list[str]) -> str:
    """Without a header: the one that most lines have. Of several a tab, or else the first, since text comes later."""
    lines = [_QUOTED.sub("", line) for line in head[:_TITLE_LINES] if line.strip()]

    def fit(delimiter: str) -> tuple[int, bool, int]:
        places = [line.index(delimiter) for line in lines if delimiter in line]
        return len(places), delimiter == "\t", -sum(places)

    best = max(_DELIMITERS, key=fit)
    return best if 2 * fit(best)[0] >= len(lines) else ""


def _has_literal_quotes(head: list[str], delimiter: str) -> bool:
    """Files with tabs or pipes often quote nothing. Then each line is a whole row, and some cell has a stray quote."""
    width = head[0].count(delimiter) + 1 if head else 0
    rows = [line.split(delimiter) for line in head if '"' in line]
    if delimiter not in "\t|" or width < 2 or any(len(row) != width for row in rows):
        return False
    return any('"' in cell and not _QUOTED.fullmatch(cell.strip()) for row in rows for cell in row)


def _split(
    head: list[str], rest: Iterable[str], above: int, delimiter: str, is_padded: bool, longest: int
) -> Iterator[Line]:
    quoting: Any = csv.QUOTE_NONE if _has_literal_quotes(head, delimiter) else csv.QUOTE_MINIMAL
    may_be_literal = delimiter in "\t|" and not any('"' in line for line in head)
    reader = csv.reader(
        chain(head, rest), delimiter=delimiter, quoting=quoting, skipinitialspace=is_padded, strict=True
    )
    while True:
        start, others_limit = above + reader.line_num + 1, csv.field_size_limit(longest)
        try:
            cells = next(reader, None)
            if cells is None:
                return
            spanned = above + reader.line_num - start
            if may_be_literal and 0 < spanned * (len(cells) - 1) == "".join(cells).count(delimiter):
                raise csv.Error("they enclose whole rows")
            found = [Line(start, cells)]
        except csv.Error as error:
            if "field limit" in str(error):
                yield Line(start, [], is_too_long=True)
                raise ValueError(f"nothing can be read beyond the long cell in line {start}") from None
            # An open quote swallows the lines after it, which may be rows of their own: each is counted.
            swallowed = range(start + 1, above + reader.line_num + 1)
            found = [Line(start, [], f"its quotes do not match ({error})")]
            found += [Line(number, [], f"it lies within the open quote of line {start}") for number in swallowed]
        finally:
            csv.field_size_limit(others_limit)
        yield from found


def _split_at_spaces(line: str) -> list[str]:
    """`PATH LABEL`, as in Caffe's lists. Spaces before the file's suffix are part of its name."""
    name = _FILE_NAME.match(line)
    return [name[0], *line[name.end() :].split()] if name else line.split()


def _below(header: list[str], rows: Iterator[Line]) -> Iterator[Line]:
    for row in rows:
        # Files that were joined end to end repeat their header. A single cell may as well be a document.
        is_header = len(header) > 1 and [cell.strip("\ufeff ") for cell in row.cells] == header
        if header and "".join(row.cells[len(header) :]).strip():
            yield Line(row.number, row.cells, f"it has {len(row.cells)} cells, and the header {len(header)}")
        elif row.problem or row.is_too_long or (any(map(str.strip, row.cells)) and not is_header):
            yield row


def _by_column(header: list[str], rows: Iterator[Line], columns: Collection[str]) -> Iterator[TableRow]:
    names: list[str] = []
    for name in header:
        if name in names and column_name(name) in map(column_name, columns):
            raise ValueError(f"it has several columns called {name}")
        names.append(name if name and name not in names else f"Unnamed: {len(names)}")  # as pandas calls it
    for number, cells, problem, is_too_long in rows:
        values = dict(zip(names or map(str, count(1)), cells, strict=False))
        yield TableRow(f", line {number}", {} if problem else values, problem, is_too_long)


def _of_json(text: IO[str], longest: int) -> Iterator[TableRow]:
    """JSON Lines, unless it starts like an array or an indented object."""
    blank = 0
    while (first := text.readline(min(longest, _HEAD))).isspace():  # only its start, as an array may be one line
        blank += first.count("\n")
    if "\0" in first:
        raise ValueError(NOT_UTF8)
    if first.lstrip().startswith("[") or first.strip() == "{":
        yield from _of_json_items(first, text, longest)
        return
    first += "" if first.endswith("\n") else text.readline(longest + 1 - len(first))
    for number, line in enumerate(chain([first], iter(lambda: text.readline(longest + 1), "")), start=blank + 1):
        place = f", line {number}"
        if not line or line.isspace():
            continue
        if len(line) > longest:
            yield TableRow(place, is_too_long=True)
            while line and not line.endswith("\n"):
                line = text.readline(longest)
            continue
        try:
            yield _of_object(place, json.loads(line.lstrip("\ufeff")))  # the mark of a file that was joined on
        except (ValueError, RecursionError) as error:
            yield TableRow(place, problem=f"not JSON ({getattr(error, 'msg', error)})")


def _of_json_items(buffer: str, text: IO[str], longest: int) -> Iterator[TableRow]:
    """The items of an array, one at a time: `json.load` would hold several times the file in memory."""
    decoder, at, number = json.JSONDecoder(), 0, 1
    closing, last = "]" if buffer.lstrip().startswith("[") else "}", buffer.rstrip()[-1]
    while True:
        at = _BETWEEN_ITEMS.match(buffer, at).end()  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(buffer, at)
        except (ValueError, RecursionError):  # it may only need more text
            if len(buffer) - at > longest:
                raise ValueError(f"item {number} is not JSON, or is longer than {longest:,} characters") from None
            if more := text.read(max(_HEAD, len(buffer) - at)):
                buffer, at, last = buffer[at:] + more, 0, more.rstrip()[-1:] or last
                continue
            if at < len(buffer) or last != closing:
                raise ValueError(f"item {number} is not JSON, or the file is cut off") from None
            return
        yield _of_object(f", item {number}", value)
        number += 1


def _of_object(place: str, value: object) -> TableRow:
    return TableRow(place, value) if isinstance(value, dict) else TableRow(place, problem="not a JSON object")


def _of_columns(
    tree: Tree, path: str, format: str, columns: Collection[str], also: Collection[str]
) -> Iterator[TableRow]:
    require_extra("text", "pyarrow")
    from pyarrow import ipc, parquet

    with tree.open(path) as file:
        if format == "parquet":
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            names = table.schema_arrow.names
        else:
            file.seek(8 if file.read(6) == b"ARROW1" else 0)  # Arrow's file format is its stream after a signature
            table = ipc.open_stream(file)
            names = table.schema.names
        # If none of the columns is there, all are read, so that a message can say what there is.
        if set(map(column_name, names)).intersection(map(column_name, columns)):
            names = [name for name in names if column_name(name) in map(column_name, [*columns, *also])]
        batches = table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False) if format == "parquet" else table
        rows = chain.from_iterable(batch.select(names).to_pylist() for batch in batches)
        yield from (TableRow(f", row {number}", values) for number, values in enumerate(rows, start=1))
