"""One table that names files: which of its columns give the file, the label, the split and the segment."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from unicodedata import normalize

from loaderbench.datasets.sources import splits, tables
from loaderbench.datasets.sources.source import SUFFIXES, Segment
from loaderbench.datasets.sources.tables import column_name
from loaderbench.datasets.sources.tree import Tree, is_url
from loaderbench.errors import UsageError, unknown
from loaderbench.formatting import listed

# Headers, as `column_name` spells them.
_FILE_COLUMNS = {
    *("filename", "file", "filepath", "path", "fname", "image", "imageid", "imagename", "imagepath", "img", "imgname"),
    *("audio", "audiofilepath", "audiopath", "wav", "video", "videoid", "videopath"),
}
_VAGUE_FILE_COLUMNS = {"id", "idcode", "name"}
_LABEL_COLUMNS = {
    *("label", "labels", "labelname", "labelid", "class", "classname", "classid", "category", "categoryid"),
    *("target", "species", "breed", "diagnosis", "predictionstring"),
}
_NEVER_LABELS = re.compile(
    r"unnamed:\d+|index|url|width|height|size|text|caption|prompt|description|sentence|transcript(ion)?|duration.*"
)
_LISTS_OF_LABELS = {"labels", "tags", "classes", "categories", "genres"}
_BOUNDS = {"start": "start", "begin": "start", "onset": "start", "offset": "offset", "end": "end", "stop": "end"}
_TIME_WORDS = {"t", "time", "timestamp", "seg", "segment", "clip", "event", "in", "s", "sec", "secs", "seconds"}
_MILLISECONDS = {"ms", "msec", "milliseconds"}
_DATE_WORDS = {"date", "day", "month", "year"}

_LONGEST_ROW = 1_000_000
_PROBES = 2000  # rows that are tried in each column, to find the one that names the files
_LIST_OF_CLASSES = re.compile(r"class|categor|map|names", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0+)?")
_NUMBERS = re.compile(r"[-\d.,:|\[\]() ]*")
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d*[.,]?\d*(?:e[-+]?\d+)?) ?s?", re.IGNORECASE)


class FileIndex:
    """Finds a file by what a table calls it: with or without its folders and suffix, or as a number without zeros."""

    def __init__(self, paths: Sequence[str], split: str | None = None) -> None:
        self.paths, self._phase = paths, splits.phase_in(split)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._folders = {_folded(folder.rpartition("/")[2]) for folder in {path.rpartition("/")[0] for path in paths}}
        for path in paths:
            name = _folded(path.rpartition("/")[2])
            self._by_name[name].append(path)
            self._by_stem[_as_number(name.rpartition(".")[0])].append(path)

    def has_suffix(self, cell: str) -> bool:
        """Whether the cell names a file with its suffix, which a label or a row's number does not do by chance."""
        return _folded(_parts(cell)[-1]) in self._by_name

    def find(self, cell: str) -> list[str]:
        """The paths that fit best."""
        *folders, name = _parts(cell)
        phases = set(map(splits.phase_in, folders)) - {None}
        if not name or (self._phase and phases and self._phase not in phases):  # another split's file of this name
            return []
        found = self._by_name.get(_folded(name)) or self._by_stem.get(_as_number(_folded(name))) or []
        if folders and (folder := _folded(folders[-1])) in self._folders:
            found = [path for path in found if _folded(path.split("/")[-2]) == folder]
        if len(found) < 2:
            return found
        fits = [_fit(path, folders, name) for path in found]
        best = max(fits)
        return [path for path, fit in zip(found, fits, strict=True) if fit == best]


class RelativePaths(FileIndex):
    """Takes a table's names as paths, absolute or beneath `root`, so that no folder needs to be listed."""

    def __init__(self, tree: Tree, root: str, suffixes: tuple[str, ...]) -> None:
        super().__init__([])
        self._tree, self._root, self._suffixes = tree, root, suffixes

    def path_of(self, cell: str) -> str:
        name = cell.replace("\\", "/").removeprefix("./")
        return name if name.startswith("/") or is_url(name) else f"{self._root}/{name}"

    def has_suffix(self, cell: str) -> bool:
        return cell.lower().endswith(self._suffixes)

    def find(self, cell: str) -> list[str]:
        path = self.path_of(cell)
        is_sample = is_url(path) == self._tree.is_remote and not cell.lower().endswith(SUFFIXES["text"])
        return [path] if cell and is_sample and self._tree.is_file(path) else []


@dataclass(frozen=True, eq=False)
class LabelTable:
    path: str
    columns: dict[str, list[str]]  # by header; by number from 1 if there is none
    places: list[str]  # of each row, such as `, line 3`
    broken: list[tuple[str, str]]  # the place and the problem of each row that cannot be read
    index: FileIndex
    file_column: str
    has_header: bool

    @classmethod
    def read(cls, tree: Tree, path: str, index: FileIndex, encoding: str | None) -> "LabelTable | None":
        """None if it names none of the files in `index`."""
        columns, places, broken = _read_columns(tree, path, encoding)
        has_header = not all(map(str.isdecimal, columns))
        if (file_column := _file_column(path, columns, index)) is None:
            return None
        if not has_header and (at := _header_in_other_words(columns, file_column, index)) is not None:
            rows = list(zip(*columns.values(), strict=True))
            kept = [number for number in range(at + 1, len(rows)) if rows[number] != rows[at]]
            names = {
                old: new if rows[at].count(new) == 1 and new else f"Unnamed: {old}"
                for old, new in zip(columns, rows[at], strict=True)
            }
            columns = {names[old]: [cells[number] for number in kept] for old, cells in columns.items()}
            places, file_column, has_header = [places[number] for number in kept], names[file_column], True
        return cls(path, columns, places, broken, index, file_column, has_header)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def file_names(self) -> list[str]:
        return self.columns[self.file_column]

    @cached_property
    def matches(self) -> list[list[str]]:
        """The paths that each row may mean."""
        return list(map(self.index.find, self.file_names))

    @cached_property
    def matched_names(self) -> set[str]:
        return {name for name, paths in zip(self.file_names, self.matches, strict=True) if paths}

    @cached_property
    def other_columns(self) -> list[str]:
        """Those that are not empty, and give neither the file nor the split."""
        return [
            name
            for name, cells in self.columns.items()
            if any(cells) and name not in (self.file_column, self._split_column)
        ]

    @property
    def repeats_files(self) -> bool:
        return len(self.matched_names) < sum(map(bool, self.matches))

    @property
    def is_manifest(self) -> bool:
        """Whether its name says that it lists the whole dataset."""
        return is_manifest(self.name)

    @property
    def is_about_the_files(self) -> bool:
        """Numbered classes or epochs also fit `0.jpg`, so a table of numbers must list more of the files to count."""
        names = self.matched_names
        share, is_split = len(names) / len(self.index.paths), splits.split_in(self.name)
        if not all(map(_WHOLE_NUMBER.fullmatch, names)):
            return bool(is_split or self.is_manifest or self.is_for_labels or share > 0.5)
        is_headed = column_name(self.file_column) in _FILE_COLUMNS | _VAGUE_FILE_COLUMNS
        is_meant = not self.has_header or self.is_for_labels or is_headed
        if is_meant and is_split:
            return bool(names)
        return share >= 0.5 if is_meant and not _LIST_OF_CLASSES.search(self.name) else share == 1

    @property
    def is_for_labels(self) -> bool:
        """Whether it is plainly a table of labels, and does not merely have a column that could serve."""
        if not self.has_header:
            return len(self.other_columns) == 1
        return bool(label_columns(self.columns)) or self._one_hot() is not None

    # Splits

    @cached_property
    def _split_column(self) -> str | None:
        others = self.columns.keys() - {self.file_column, *label_columns(self.columns)}
        return splits.split_column({name: cells for name, cells in self.columns.items() if name in others})

    @cached_property
    def splits(self) -> list[str] | None:
        """Each row's split."""
        if (column := self._split_column) is None:
            return None
        return [splits.split_of_cell(column, cell) for cell in self.columns[column]]

    # Labels

    def labels(self, wanted: str | None) -> tuple[str, list[str]] | None:
        """Where the labels were found, and each row's, which may be empty. None if no column is plainly the label."""
        column = self._named(wanted) if wanted else self._label_column() if self.has_header else self._after_the_file()
        if column is None:
            return self._one_hot()
        cells = [normalize("NFC", cell) for cell in self.columns[column]]
        if column_name(column) == "predictionstring":  # a class and its box, in Kaggle's ImageNet
            cells = [cell.partition(" ")[0] for cell in cells]
        if all(_WHOLE_NUMBER.fullmatch(cell) for cell in cells if cell):  # a gap makes pandas write 3.0
            cells = [_WHOLE_NUMBER.sub(r"\1", cell) for cell in cells]
        if re.search("[\ud800-\udfff]", "".join(set(cells))):
            raise UsageError(f"{self.path}: {tables.NOT_UTF8}.")
        if not wanted and (several := _with_several_labels(column, set(cells))):
            raise UsageError(
                f"In {self.path}, the column {column} has several labels in a cell, as in {several!r}, but a "
                f"sample has one class. To take each cell as a class, set dataset.label_column={column}."
            )
        return f"column {column}", cells

    def _named(self, wanted: str) -> str:
        for name in self.columns:
            if column_name(name) == column_name(wanted):
                return name
        raise unknown(f"dataset.label_column in {self.path}:", wanted, self.columns)

    def _label_column(self) -> str | None:
        if known := label_columns(self.other_columns):
            if not all(are_alike(self.columns[known[0]], self.columns[other]) for other in known[1:]):
                raise self._ambiguous(known)
            return min(known, key=self._is_numeric)  # names are of more use than ids
        rest = [
            name for name in self.other_columns if not (_NEVER_LABELS.fullmatch(column_name(name)) or _bound_of(name))
        ]
        return rest[0] if len(rest) == 1 and self._repeats(rest[0]) else None

    def _after_the_file(self) -> str | None:
        """Without a header the label follows the file, unless that is a transcript, or the first of several numbers."""
        after = [name for name in self.other_columns if int(name) > int(self.file_column)] or self.other_columns[-1:]
        if not after:
            return None
        if self._is_numeric(after[0]) and (numbers := list(filter(self._is_numeric, after)))[1:]:
            raise self._ambiguous([f"column {name}" for name in numbers])
        cells = self.columns[after[0]]
        is_prose = 2 * sum(not re.fullmatch(r"[\w.-]{,30}", cell) for cell in cells) > len(cells)
        return None if is_prose and not (self._repeats(after[0]) or self._is_numeric(after[0])) else after[0]

    def _one_hot(self) -> tuple[str, list[str]] | None:
        """A column for each class, as Roboflow writes them."""
        names = [name for name in self.other_columns if not name.startswith("Unnamed: ")]
        if len(names) < 2 or not all(map(self._is_numeric, names)):
            return None
        marks = list(
            zip(*([_WHOLE_NUMBER.sub(r"\1", cell) for cell in self.columns[name]] for name in names), strict=True)
        )
        if any(sorted(row) != ["0"] * (len(names) - 1) + ["1"] for row in marks):
            return None
        return "a column for each class", [names[row.index("1")] for row in marks]

    def _ambiguous(self, columns: list[str]) -> UsageError:
        return UsageError(f"In {self.path}, {listed(columns)} may each be the label: set dataset.label_column to one.")

    def _repeats(self, column: str) -> bool:
        return 2 * len(set(self.columns[column])) <= len(self.places)

    def _is_numeric(self, column: str) -> bool:
        return all(map(_NUMBERS.fullmatch, self.columns[column]))

    # Segments

    @cached_property
    def bounds(self) -> dict[str, str]:
        """The columns that give a segment's `start`, `end` and `duration`. A duration alone describes a whole file."""
        found: dict[str, str] = {}
        unclear = []  # such as `start_frame` or `speech_end`
        for name in self.other_columns:
            words = set(splits.words_in(name))
            if (bound := _bound_of(name)) and bound not in found:
                found[bound] = name
            elif words & _BOUNDS.keys() and not words & _DATE_WORDS and self._is_numeric(name):
                unclear.append(name)
        if unclear and not found.keys() >= {"start", "end"}:
            raise self._not_understood(f"the column {unclear[0]} may mark a part of each file, but is not understood")
        if "offset" in found:  # after an onset, it is the end
            found.setdefault("end" if "start" in found else "start", found.pop("offset"))
        return found if found.keys() - {"duration"} else {}

    def segment(self, row: int) -> Segment | None:
        """None for a whole file. Raises ValueError with the row's problem."""
        times = {
            bound: _seconds(name, cell) for bound, name in self.bounds.items() if (cell := self.columns[name][row])
        }
        start = times.get("start", 0)
        end = times.get("end", start + times.get("duration", math.inf))
        if end <= start:
            raise ValueError(f"its segment starts at {start:g} s, and ends at {end:g} s")
        return Segment(start, end) if times else None

    def require_understood(self, rows: Sequence[int], label_column: str) -> None:
        """Rows that name one sample but differ in numbers describe parts of it: boxes, or times in other words."""
        differing = [
            name
            for name in self.other_columns
            if len(cells := {self.columns[name][row] for row in rows}) > 1
            and all(map(_NUMBERS.fullmatch, cells))
            and not re.fullmatch(r".*(id|index)|unnamed:\d+", column_name(name))
            and f"column {name}" != label_column
            and name not in label_columns(self.columns)
        ]
        if differing:
            name = self.file_names[rows[0]]
            raise self._not_understood(f"the rows for {name} differ in {listed(differing)}, which may mark parts of it")

    def _not_understood(self, cause: str) -> UsageError:
        return UsageError(
            f"In {self.path}, {cause}. Only segments of audio or video are read, from the columns start and end in "
            "seconds; to read whole files, set dataset.whole_files=true."
        )


def is_manifest(name: str) -> bool:
    return name.lower().partition(".")[0] in ("metadata", "manifest")


def label_columns(names: Iterable[str]) -> list[str]:
    """Those whose header says that they are the label. `label` itself rules out the others."""
    known = [name for name in names if column_name(name) in _LABEL_COLUMNS]
    return [name for name in known if column_name(name) == "label"] or known


def are_alike(these: Sequence[object], those: Sequence[object]) -> bool:
    """Whether two labellings differ only in what they call the classes."""
    return len(set(zip(these, those, strict=True))) == len(set(these)) == len(set(those))


def as_text(value: object) -> str:
    """A cell of any format. pandas writes NaN for a gap, and then the column's whole numbers as floats."""
    if isinstance(value, dict):  # Hugging Face's Audio or Image
        return as_text(value.get("path"))
    if isinstance(value, list):
        return "|".join(map(as_text, value))
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _read_columns(
    tree: Tree, path: str, encoding: str | None
) -> tuple[dict[str, list[str]], list[str], list[tuple[str, str]]]:
    columns: dict[str, list[str]] = {}
    places, broken = list[str](), []
    headers = _FILE_COLUMNS | _VAGUE_FILE_COLUMNS | _LABEL_COLUMNS
    for row in tables.read_rows(tree.for_path(path), path, headers, _LONGEST_ROW, encoding, lists_files=True):
        if row.problem or row.is_too_long:
            broken.append((row.place, row.problem or "it is too long"))
            if not row.place:
                raise UsageError(f"Cannot read {path}: {row.problem}.")
            continue
        if any(
            isinstance(cell.get("bytes") if isinstance(cell, dict) else cell, bytes) for cell in row.values.values()
        ):
            return {}, [], []  # it holds the samples themselves
        for name in row.values:
            if name not in columns:
                columns[name] = [""] * len(places)
        for name, cells in columns.items():
            cells.append(as_text(row.values.get(name)))
        places.append(row.place)
    if len(broken) > len(places):
        raise UsageError(f"Cannot read {path}{broken[0][0]}: {broken[0][1]}.")
    return columns, places, broken


def _file_column(path: str, columns: dict[str, list[str]], index: FileIndex) -> str | None:
    """Labels and row numbers can look like names without a suffix, so suffixes count most, and then the header."""
    probes = {name: cells[:: 1 + len(cells) // _PROBES] for name, cells in columns.items()}

    def fit(column: str) -> tuple[int, ...]:
        found = {cell: paths for cell in set(probes[column]) if (paths := index.find(cell))}
        name = column_name(column)
        by_header = name in _FILE_COLUMNS, name in _VAGUE_FILE_COLUMNS, not _NEVER_LABELS.fullmatch(name)
        certain = sum(len(paths) == 1 for paths in found.values())
        return bool(found), any(map(index.has_suffix, found)), *by_header, certain, len(found)

    fits = {name: fit(name) for name in columns if column_name(name) not in _LABEL_COLUMNS}
    best = max(fits, key=fits.__getitem__, default=None)
    if best is None or not fits[best][0]:
        return None
    for other in (name for name in fits if name != best and fits[name] == fits[best]):
        if list(map(index.find, probes[best])) != list(map(index.find, probes[other])):
            raise UsageError(
                f"In {path}, the columns {best} and {other} may each name the files: head one of them `filename`."
            )
    return best


def _header_in_other_words(columns: dict[str, list[str]], file_column: str, index: FileIndex) -> int | None:
    """The nearest row above the first file that has a word in the files' column, and is no title."""
    names = columns[file_column]
    first = next(row for row, name in enumerate(names) if index.find(name))
    for row in reversed(range(first)):
        filled = sum(bool(cells[row]) for cells in columns.values())
        if not re.search(r"\d|\.\w{3}$", names[row]) and filled >= min(2, len(columns)):
            return row
    return None


def _with_several_labels(column: str, cells: set[str]) -> str | None:
    """A cell that lists classes, as `scab rust` does beside `scab` and `rust`. `hot dog` beside `dog` does not."""
    parts = {cell: re.split(r"\s*[,;|]\s*", cell) for cell in sorted(cells)}
    uses = Counter(part for own in parts.values() for part in set(own))
    word_uses = Counter(word for cell in cells for word in set(re.split(r"[\s,;]+", cell)))
    for cell, own in parts.items():
        if own[1:] and ("|" in cell or cell.startswith("[") or all(uses[part] > 1 for part in own)):
            return cell
        words = own if own[1:] else cell.split()
        if words[1:] and all(word in cells or word.isdigit() for word in words):
            return cell
        if words[1:] and column_name(column) in _LISTS_OF_LABELS and all(word_uses[word] > 1 for word in words):
            return cell
    return None


def _bound_of(column: str) -> str | None:
    """`start` for a header such as `time_start` or `begin (ms)`, and likewise `end`, `offset` and `duration`."""
    words = set(splits.words_in(re.sub("time(?!stamp)", " time ", column))) - _TIME_WORDS - _MILLISECONDS
    return (_BOUNDS | {"duration": "duration"}).get(words.pop()) if len(words) == 1 else None


def _seconds(column: str, cell: str) -> float:
    """From 1.5, 1,5 or 0:01.5."""
    if not (time := _TIME.fullmatch(cell)) or not re.match(r"[.,]?\d", time[3]):
        raise ValueError(f"its {column} is {cell!r}, which is no time")
    seconds = 3600 * int(time[1] or 0) + 60 * int(time[2] or 0) + float(time[3].replace(",", "."))
    return seconds / 1000 if _MILLISECONDS.intersection(splits.words_in(column)) else seconds


def _fit(path: str, folders: list[str], name: str) -> tuple[int, bool]:
    """How many of the last folders are the same, and whether the name is, letter case included."""
    *own, own_name = path.split("/")
    same = [_folded(a) == _folded(b) for a, b in zip(reversed(own), reversed(folders), strict=False)]
    return [*same, False].index(False), name in (own_name, own_name.rpartition(".")[0])


def _parts(cell: str) -> list[str]:
    return cell.replace("\\", "/").split("/")


def _folded(name: str) -> str:
    return (name if name.isascii() else normalize("NFC", name)).lower()


def _as_number(stem: str) -> str:
    """A spreadsheet turns 00123 into 123, or 123.0."""
    number = _WHOLE_NUMBER.fullmatch(stem)
    return number[1].lstrip("0") or "0" if number else stem
