"""A user's images, recordings or videos with their labels: from class folders, from tables beside them, or both."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, NamedTuple

from loaderbench.datasets.sources import patterns, splits, tables
from loaderbench.datasets.sources.class_folders import ClassFolders, LabelledFile, LabelledFiles
from loaderbench.datasets.sources.label_table import FileIndex, LabelTable, RelativePaths, are_alike, is_manifest
from loaderbench.datasets.sources.source import UNLABELLED, Segment, Source, hint_for, in_order
from loaderbench.datasets.sources.tree import Folder, Tree, checksum, is_url
from loaderbench.errors import Unavailable, UsageError

FOLDERS = "folders"  # as `dataset.labels`: no table is read
_MOST_TABLES = 20  # of one format in one folder: more are a file for each sample
_TABLE_FOLDERS = re.compile(r"labels?|annotations?|meta(data)?|manifests?|.*(list|split)s?|imagesets", re.IGNORECASE)
_TABLE_NAMES = re.compile(r"label|annot|class|truth|train|val|test|dev|meta|manifest|list", re.IGNORECASE)


class Located(NamedTuple):
    """What is known of a split before its labels are read."""

    root: str  # a folder above all its files
    key: object  # changes whenever `read` might give something else
    read: Callable[[], LabelledFiles]
    notes: list[str]


class _Listed(NamedTuple):
    """A sample as a table's row gives it."""

    path: str
    label: str
    segment: Segment | None = None
    problem: str = ""


class _Selection(NamedTuple):
    """What a table says of one split."""

    table: LabelTable
    samples: list[_Listed]
    classes: set[str]  # those of its other splits too
    where: str  # how the labels were found
    split: str | None = None  # if the samples are only one of several
    unmatched: int = 0  # rows that name no file


@dataclass(frozen=True, kw_only=True)
class LabelledSource(Source):
    """`path` is a folder, whose tables may label its files; or a manifest, a table in which each row is a sample."""

    noun: ClassVar[str]  # what to call a sample
    suffixes: ClassVar[tuple[str, ...]]
    expected: ClassVar[str]

    path: str = ""
    labels: str | None = None
    label_column: str | None = None
    root: str | None = None
    encoding: str | None = None
    whole_files: bool = False

    def samples_in(self, tree: Tree) -> Callable[[Folder], Iterable[str]]:
        """The function that gives the paths of the samples directly in a folder."""
        return lambda folder: (f"{folder.path}/{name}" for name in folder.files if name.lower().endswith(self.suffixes))

    def require_table(self, path: str) -> None:
        # Parquet of images has a dataset of its own.
        if (
            not _is_table(path)
            or tables.suffix_of(path) == ".arrow"
            or (self.modality == "image" and path.endswith(".parquet"))
        ):
            raise UsageError(f"dataset.path {path} is not a folder or a table: {self.expected}.{hint_for([path])}")

    def locate(self, tree: Tree, split: str, top: Folder | None) -> Located:
        """`top` is what `folder` returned."""
        if not top:
            self.require_table(self.path)
            if self.labels:
                raise UsageError(
                    f"dataset.path is a table, which gives the labels: leave out dataset.labels={self.labels}."
                )
            return self._by_manifest(tree, self.path, split)
        files = self._root_folder(tree, self._root(tree, top.path)) if self.root else top
        named, as_classes = self.split is not None, self.labels is not None
        layout = ClassFolders.of(files, split, self.suffixes, named=named, as_classes=as_classes)
        beside = _TablesBeside(self, tree, layout, top)
        if not layout.counts.has_suffixes and (manifests := list(filter(_is_manifest, beside.paths(layout.split)))):
            return self._by_manifest(tree, manifests[-1], split, split == layout.split)  # its files lie elsewhere
        paths = list(dict.fromkeys(path for name in layout.splits for path in beside.paths(name)))
        if not paths and layout.split is None:
            splits.require_phase(split, self.path)
        if not paths and self.label_column:
            raise UsageError(f"dataset.label_column needs a table, and {self.path} has none: set dataset.labels.")
        knobs = split, self.labels, self.label_column, self.encoding, self.whole_files
        state = tree.state((folder.path, folder.files) for folder in layout.root.walk())
        key = state, layout.classes, paths and ([tree.for_path(path).state_of([path]) for path in paths], knobs)
        return Located(files.path, key, partial(beside.read, split), layout.summary(self.noun))

    def folder(self, tree: Tree) -> Folder | None:
        """The files at `path`, which may be a pattern. None if it is a single file."""
        if (top := tree.folder(self.path)) or tree.is_file(self.path):
            return top
        if patterns.is_pattern(self.path) and (top := tree.folder(patterns.fixed_folder(self.path))):
            return patterns.narrowed(top, self.path, self.expected)
        raise UsageError(f"There is nothing in {self.path}: {self.expected}.")

    def _root(self, tree: Tree, beside: str) -> str:
        """The folder that the names refer to, for a table in the folder `beside`."""
        root = _beneath(beside, self.root) if self.root else beside
        if is_url(root) != tree.is_remote:
            raise UsageError("dataset.root and dataset.path must both be on a disk, or both in a bucket.")
        return root

    def _root_folder(self, tree: Tree, root: str) -> Folder:
        if not (folder := tree.folder(root)):
            raise UsageError(f"There is no folder {root}: dataset.root is the one that the table's names refer to.")
        return folder

    def _by_manifest(self, tree: Tree, path: str, split: str, is_split: bool = False) -> Located:
        """`is_split` says that the manifest lies in the folder of the split."""
        table, home = self._manifest(tree, path), path.rpartition("/")[0]
        if not (table.splits or is_split or split in (home.rpartition("/")[2], splits.split_in(table.name))):
            splits.require_phase(split, path)
        notes: list[str] = []
        if not table.labels(self.label_column):
            notes += _no_label_column(table)
        found = _select(self, table, _split_values(table, None, split), is_manifest=True)
        classes = in_order(found.classes)
        files = _numbered(found.samples, classes)
        if classes == [UNLABELLED]:
            classes = [home.rpartition("/")[2]]
        notes.append(f"Read the {len(files):,} {self.noun}s that {path} lists ({_how(found)}).")
        paths = [file.path for file in files if not file.problem]
        state = checksum(tuple((*file[:3], tuple(file.segment or ())) for file in files)).hex(), tree.state_of(paths)
        root = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071 (commonpath would spoil s3://)
        return Located(root, (state, classes), lambda: LabelledFiles(files, classes, []), notes)

    def _manifest(self, tree: Tree, path: str) -> LabelTable:
        """Its names are paths, or else are looked for: bare names often refer to a folder beside the table."""
        root = self._root(tree, path.rpartition("/")[0])
        if table := LabelTable.read(tree, path, RelativePaths(tree, root, self.suffixes), self.encoding):
            return table
        above, _, name = root.rpartition("/")
        root = above if _TABLE_FOLDERS.fullmatch(name) and not self.root else root
        samples_in = self.samples_in(tree)
        paths = [found for folder in self._root_folder(tree, root).walk() for found in samples_in(folder)]
        if table := LabelTable.read(tree, path, FileIndex(paths), self.encoding):
            return table
        raise UsageError(f"{path} names no {self.noun} in {root}: check its rows, or set dataset.root to their folder.")


@dataclass(frozen=True)
class _TablesBeside:
    """The tables in and around a folder of samples."""

    source: LabelledSource
    tree: Tree
    layout: ClassFolders
    top: Folder  # at `dataset.path`, which is not the layout's if `dataset.root` is set
    notes: list[str] = field(default_factory=list)

    def paths(self, split: str | None) -> list[str]:
        """The tables that may label a split: in its folder, in those above it, and in folders for labels."""
        if given := self.source.labels:
            return [] if given == FOLDERS else [self._given(given)]
        above, phase = [self.top, *self.layout.down_to(split)], splits.phase_in(split)
        inner = [own for one in above for name, own in one.folders.items() if _TABLE_FOLDERS.fullmatch(name)]
        found = dict.fromkeys(path for folder in above + inner for path in _tables_in(folder))
        return [path for path in found if not phase or splits.phase_in(path.rpartition("/")[2]) in (None, phase)]

    def read(self, split: str) -> LabelledFiles:
        layout, samples_in = self.layout, self.source.samples_in(self.tree)
        by_folder = layout.read(samples_in, self.source.noun, self.source.expected)
        if not any(map(self.paths, layout.splits)):
            return by_folder
        paths = [file.path for file in by_folder.files]
        if layout.counts.filled(layout.root):  # a table may label the files beside the folders too
            paths += samples_in(layout.root)
        folders = {file.path: layout.classes[file.label] for file in by_folder.files if layout.has_classes}
        if found := self._selection(paths, folders, split):
            classes = sorted(found.classes) if found.classes & set(layout.classes) else in_order(found.classes)
            files = _numbered(_once_each(found, paths), classes)
            return LabelledFiles(files, classes, [*self.notes, _summary(found, files)])
        files, classes, notes = by_folder
        if layout.has_classes and len(wider := sorted(self._with_other_splits(set(layout.classes), split))) > len(
            classes
        ):
            numbers = [wider.index(name) for name in layout.classes]
            files, classes = [file._replace(label=numbers[file.label]) for file in files], wider
        return LabelledFiles(files, classes, self.notes + notes)

    def _given(self, name: str) -> str:
        path = _beneath(self.top.path, name)
        if is_url(path) and not self.tree.is_remote:
            raise UsageError(f"dataset.labels can be in a bucket only if dataset.path is: download {path}.")
        if not self.tree.for_path(path).is_file(path):
            raise UsageError(f"There is no file {path}: dataset.labels is a table of names and labels, or {FOLDERS}.")
        return path

    def _selection(self, paths: list[str], folders: dict[str, str], split: str) -> _Selection | None:
        """None where the folders give the labels of all files. `folders` has the class folder of each, if any."""
        layout, source = self.layout, self.source
        candidates = list(self._about(paths, layout.split, self.notes))
        if not folders:
            found = self._of_split(candidates, layout.split, split, self.notes)
            return found and found._replace(classes=self._with_other_splits(found.classes, split))
        is_chosen = bool(source.labels or source.label_column)
        try:
            found = self._of_split(candidates, layout.split, split, self.notes)
        except UsageError as error:
            # Class folders can do without a table's labels, but not without its splits or segments.
            gives_splits = layout.split is None and any(one.splits or splits.split_in(one.name) for one in candidates)
            if is_chosen or gives_splits or any(_may_cut(source, one) for one in candidates):
                raise
            if layout.split is None:
                splits.require_phase(split, layout.top.path)
            self.notes.append(f"The folders are the classes, and no table is used. {error}")
            return None
        if not found:
            return None
        if found.classes != {UNLABELLED}:
            if is_chosen:
                return found._replace(classes=self._with_other_splits(found.classes, split))
            self.notes.append(self._compared(found, folders))
        if not (is_chosen or found.split or self._selects(found.table)):
            return None
        samples = [
            one._replace(label=folders.get(one.path, "")) for one in found.samples if one.path in folders or one.problem
        ]
        return found._replace(samples=samples, classes=set(layout.classes), where="by their folders")

    def _selects(self, table: LabelTable) -> bool:
        """Whether a table says what the samples are, even if it gives no labels."""
        is_partial = table.is_manifest and len(table.matched_names) < len(table.index.paths)
        return is_partial or _may_cut(self.source, table)

    def _compared(self, found: _Selection, folders: dict[str, str]) -> str:
        """A note on a table beside class folders, or the refusal if they disagree."""
        path, pairs = found.table.path, [(folders.get(one.path), one.label) for one in found.samples if not one.problem]
        is_swapped = found.classes == set(self.layout.classes) and any(folder != label for folder, label in pairs)
        if are_alike([folder for folder, _ in pairs], [label for _, label in pairs]) and not is_swapped:
            return f"The folders are the classes, and {path} agrees on the {len(pairs):,} files that it lists."
        if not found.table.is_for_labels:
            return f"The folders are the classes. To use {found.where} of {path} instead, set dataset.labels={path}."
        raise UsageError(
            f"The folders of {self.layout.root.path} and {path} give different classes: set "
            f"dataset.labels={FOLDERS}, or dataset.labels={path}."
        )

    def _about(self, paths: Sequence[str], split: str | None, notes: list[str]) -> Iterator[LabelTable]:
        """The tables that name these files, which are those of the split in the folder `split`."""
        given, candidates = self.source.labels, self.paths(split)
        index = FileIndex(paths if candidates else [], split)
        for path in candidates:
            suffix, name = tables.suffix_of(path), path.rpartition("/")[2]
            try:
                table = LabelTable.read(self.tree, path, index, self.source.encoding)
            except (UsageError, Unavailable) as error:
                is_needed = not self.layout.has_classes or (split is None and splits.split_in(name))
                if given or (is_needed and suffix != ".json"):  # JSON is often COCO's, or a list of classes
                    raise UsageError(f"{error} To do without it, set dataset.labels={FOLDERS}.") from None
                notes.append(f"{path} is not used. {error}")
                continue
            if table and (given or table.is_about_the_files):
                if not (split and self._is_another_splits(table, split)):
                    yield table
            elif given:
                raise UsageError(f"{path} names none of the files, such as {paths[0]}: correct dataset.labels.")
            elif suffix != ".txt" and (not self.layout.has_classes or (split is None and splits.split_in(name))):
                notes.append(f"{path} is not used, as it names {'few' if table else 'none'} of the files.")

    def _is_another_splits(self, table: LabelTable, own: str) -> bool:
        """Splits often number their files alike, so `0.jpg` may be either's. Test sets seldom have labels."""
        given, phase, named = self.source.labels, splits.phase_in(own), splits.phase_in(table.name)
        if named == phase or (given and not named) or _split_values(table, own, own):
            return False
        for other, root in self.layout.splits.items():
            if other == own or not (given or table.path in self.paths(other)):
                continue
            is_less_likely = splits.phase_in(other) == "test" and phase != "test" and not named
            if not is_less_likely and any(map(FileIndex(list(root.paths()), other).find, table.matched_names)):
                if phase == "test" and not given:
                    return True
                either = f"set dataset.labels to it if it is for {own}, or else to {FOLDERS}"
                remedy = "leave out dataset.labels" if given else either
                raise UsageError(f"The names in {table.path} fit files of both {own} and {other}: {remedy}.")
        return False

    def _of_split(self, found: list[LabelTable], own: str | None, split: str, notes: list[str]) -> _Selection | None:
        """`own` is the split's folder. Without one, the tables may tell the splits apart."""
        given = self.source.labels
        if by_split := [one for one in found if not (own or given or one.splits) and splits.split_in(one.name)]:
            return self._of_split_tables(by_split, [one for one in found if one not in by_split], split, notes)
        if own is None and not any(table.splits for table in found):
            splits.require_phase(split, self.layout.top.path)
        if not found:
            return None
        usable = self._with_labels(found, notes) or [one for one in found if given or one.splits or self._selects(one)]
        return (
            _agreed([_select(self.source, one, _split_values(one, own, split)) for one in usable]) if usable else None
        )

    def _of_split_tables(
        self, by_split: list[LabelTable], shared: list[LabelTable], split: str, notes: list[str]
    ) -> _Selection:
        """`train.csv` beside `val.csv`. If they only list the files, a `shared` table may have the labels."""
        source, words = self.source, {table: splits.split_in(table.name) or "" for table in by_split}
        rest = set(by_split[0].index.paths).difference(path for one in by_split for own in one.matches for path in own)
        has_labels = not self.layout.has_classes and by_split[0].labels(source.label_column)
        if split == "train" and rest and not has_labels and "train" not in map(splits.phase_in, words.values()):
            samples = [_Listed(path, UNLABELLED) for path in sorted(rest)]  # only the held-out splits have lists
            found = _Selection(by_split[0], samples, {UNLABELLED}, "no label", "train: all that no list holds out")
            with_labels = [one for one in shared if one.labels(source.label_column)]
        else:
            chosen = splits.choose_split(split, set(words.values()))
            lists = [table for table in by_split if words[table] == chosen]
            with_labels = self._with_labels(lists, notes, or_else=shared)
            is_labelled = bool(with_labels) and with_labels[0] in lists
            found = _agreed(
                [_select(source, one, None, is_list=not is_labelled) for one in (with_labels if is_labelled else lists)]
            )
            found = found._replace(split=chosen if len(set(words.values())) > 1 or rest else None)
            if is_labelled:
                others = (one.labels(source.label_column) for one in by_split if splits.phase_in(one.name) != "test")
                found.classes.update(label for other in others if other for label in other[1] if label)
                return found
        if not with_labels:
            return found
        every, segments = _agreed([_select(source, one, None) for one in with_labels]), defaultdict(list)
        for one in found.samples:
            segments[one.path].append(one.segment)
        samples = [one._replace(segment=own or one.segment) for one in every.samples for own in segments[one.path]]
        samples += [one for one in found.samples + every.samples if one.problem]
        return every._replace(samples=samples, split=found.split)

    def _with_labels(
        self, found: list[LabelTable], notes: list[str], or_else: Sequence[LabelTable] = ()
    ) -> list[LabelTable]:
        for group in (found, or_else):
            if labelled := [table for table in group if table.labels(self.source.label_column)]:
                return labelled
        notes += _no_label_column(found[0])
        return []

    def _with_other_splits(self, classes: set[str], split: str) -> set[str]:
        """So that both phases number the classes alike. Another split's faults are reported when it is read."""
        for name, root in self.layout.splits.items():
            if name != self.layout.split and splits.phase_in(name) != "test":
                theirs = set(root.folders) if self.layout.counts.filled(root) else set()
                paths = [] if theirs else [path for path in root.paths() if path.lower().endswith(self.source.suffixes)]
                with suppress(UsageError):
                    if paths and (found := self._of_split(list(self._about(paths, name, [])), name, split, [])):
                        theirs = found.classes
                classes = classes | theirs if classes & theirs else classes
        return classes


def _is_table(path: str) -> bool:
    """Whether a file's name is that of a table, or of a list such as `train.txt`."""
    suffix = tables.suffix_of(path)
    return suffix in tables.FORMATS or (
        suffix in (".txt", ".lst") and bool(_TABLE_NAMES.search(path.rpartition("/")[2]))
    )


def _tables_in(folder: Folder) -> Iterator[str]:
    by_suffix = defaultdict(list)
    for name in folder.files:
        if name.lower().endswith((*tables.FORMATS, ".txt", ".lst")) and "submission" not in name.lower():
            suffix = tables.suffix_of(name)
            if tables.FORMATS.get(suffix) in ("csv", "jsonl") or _TABLE_NAMES.search(name):
                by_suffix[suffix].append(f"{folder.path}/{name}")
    return (path for paths in by_suffix.values() if len(paths) <= _MOST_TABLES for path in paths)


def _is_manifest(path: str) -> bool:
    return is_manifest(path.rpartition("/")[2])


def _beneath(folder: str, path: str) -> str:
    return path if path.startswith("/") or is_url(path) else f"{folder}/{path.rstrip('/')}"


def _may_cut(source: LabelledSource, table: LabelTable) -> bool:
    """Whether the table may name segments: by columns that are understood, or by several rows for a file."""
    return source.modality != "image" and not source.whole_files and bool(table.bounds or table.repeats_files)


def _split_values(table: LabelTable, own: str | None, split: str) -> set[str] | None:
    """The values in its column of splits that stand for the split's folder `own`, or without one for `split`."""
    present = set(table.splits or ()) - {""}
    if own is None and present:
        return splits.choose_values(split, present)
    return {value for value in present if splits.phase_in(value) == splits.phase_in(own)} or None


def _select(
    source: LabelledSource, table: LabelTable, values: set[str] | None, is_list: bool = False, is_manifest: bool = False
) -> _Selection:
    """The rows that have one of these `values` as their split, or all.

    The labels of a list are ignored. A row of a manifest that lacks its file, label or split is bad, and not left out.
    """
    where, labels = (not is_list and table.labels(source.label_column)) or (
        "no label",
        [UNLABELLED] * len(table.places),
    )
    samples = [_Listed(table.path + place, "", None, problem) for place, problem in table.broken]
    rows_of, unmatched, has_segments = defaultdict(list), 0, _may_cut(source, table)
    for row, (name, paths, label) in enumerate(zip(table.file_names, table.matches, labels, strict=True)):
        own = table.splits[row] if values and table.splits else None
        if own and values and own not in values:
            continue
        if paths[1:] and label and own != "":
            raise UsageError(
                f"In {table.path}, {name} may be {paths[0]} or {paths[1]}: give its folder and its suffix there, or "
                "set dataset.root."
            )
        try:
            if paths and label and own != "":
                samples.append(_Listed(paths[0], label, table.segment(row) if has_segments else None))
                rows_of[samples[-1].path, samples[-1].segment].append(row)
            elif is_manifest:
                lack = "split" if own == "" else "label" if not label else "file"
                raise ValueError(f"there is no file {name}" if lack == "file" and name else f"it has no {lack}")
            else:
                unmatched += bool(label and not paths)
        except ValueError as error:
            samples.append(_Listed(table.path + table.places[row], "", None, str(error)))
    for rows in rows_of.values():
        if rows[1:] and not source.whole_files:
            table.require_understood(rows, where)
    if not samples:
        raise UsageError(f"{table.path} ({where}) gives none of the files a label: correct dataset.labels.")
    split = " and ".join(sorted(values)) if values and values != set(table.splits or ()) else None
    return _Selection(table, samples, set(labels) - {""}, where, split, unmatched)


def _agreed(found: list[_Selection]) -> _Selection:
    first, *others = found
    if other := next((other for other in others if set(other.samples) != set(first.samples)), None):
        raise UsageError(
            f"Both {first.table.path} and {other.table.path} may hold the labels: set dataset.labels to one."
        )
    return first


def _once_each(found: _Selection, paths: list[str]) -> list[_Listed]:
    """In the order of `paths`. A sample that the table lists twice is one, and is bad if its labels differ."""
    kept: dict[tuple[str, Segment | None], _Listed] = {}
    for one in found.samples:
        first = kept.setdefault((one.path, one.segment), one)
        if first.label != one.label and not first.problem:
            problem = f"{found.table.path} labels it both {first.label} and {one.label}"
            kept[one.path, one.segment] = first._replace(problem=problem)
    order = {path: at for at, path in enumerate(paths)}
    return sorted(kept.values(), key=lambda one: order.get(one.path, len(order)))


def _numbered(samples: list[_Listed], classes: list[str]) -> list[LabelledFile]:
    numbers = {name: label for label, name in enumerate(classes)}
    return [LabelledFile(one.path, numbers.get(one.label, 0), one.problem, one.segment) for one in samples]


def _no_label_column(table: LabelTable) -> list[str]:
    if not (columns := ", ".join(table.other_columns)):
        return []
    return [
        f"No column of {table.path} is plainly the label: to use one of {columns}, name it in dataset.label_column."
    ]


def _how(found: _Selection) -> str:
    where = "no label, so one class" if found.classes == {UNLABELLED} else found.where
    return f"{where}, split {found.split}" if found.split else where


def _summary(found: _Selection, files: list[LabelledFile]) -> str:
    listed = {file.path for file in files}.intersection(found.table.index.paths)
    note = f"Labelled {len(listed):,} files from {found.table.path} ({_how(found)})"
    if unlisted := len(found.table.index.paths) - len(listed):
        note += f", and left out {unlisted:,} to which it gives no label{' in that split' * bool(found.split)}"
    return note + (f"; {found.unmatched:,} of its rows name no file here." if found.unmatched else ".")
