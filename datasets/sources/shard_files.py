"""Files that hold many samples, tars or Parquet: which belong to a split, and which columns of Parquet to read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from loaderbench.datasets.sources import parquet, patterns, splits, tables
from loaderbench.datasets.sources.label_table import label_columns
from loaderbench.datasets.sources.parquet import Footer
from loaderbench.datasets.sources.source import SUFFIXES, UNLABELLED, hint_for, in_order
from loaderbench.datasets.sources.tree import Folder, Tree
from loaderbench.errors import UsageError, unknown

_NOUNS = {"shards": "tar file", "parquet": "Parquet file"}
_CONTAINERS = (".zip", ".7z", ".rar", ".arrow", ".parquet", ".tar")
_PAYLOAD_TYPES = {"Image", "Audio", "Video", "Pdf"}  # as Hugging Face datasets declares a column of bytes


class ShardFiles(NamedTuple):
    root: str  # a folder above them all
    paths: list[str]
    notes: list[str]


def find_shards(tree: Tree, path: str, split: str, dataset: str, expected: str) -> ShardFiles:
    """`path` is a file, a pattern or a folder, and `dataset` is `shards` or `parquet`."""
    if top := tree.folder(path):
        return _in_folder(tree, top, split, dataset, expected)
    root, paths = patterns.fixed_folder(path), patterns.matching_files(tree, path, expected)
    for found in paths:
        if (suffix := tables.suffix_of(found)) in _CONTAINERS and suffix not in SUFFIXES[dataset]:
            raise UsageError(f"{found} is no {_NOUNS[dataset]}.{hint_for([found])}")
    _require_split(tree, paths, dataset, split, path)
    groups = splits.group_files(root, paths)
    pooled = f"{path} matches several splits, which are read as one: {splits.counts_of(groups)}."
    return ShardFiles(root, paths, [pooled] if len(groups) > 1 else [])


def _require_split(tree: Tree, paths: list[str], dataset: str, split: str, place: str) -> None:
    """For files whose names tell no split. Parquet may still have a column that does."""
    is_named = dataset == "parquet" and split not in splits.SPLIT_NAMES
    if not (is_named and has_split_column({paths[0]: parquet.footer(tree, paths[0])})):
        splits.require_phase(split, place)


def _in_folder(tree: Tree, top: Folder, split: str, dataset: str, expected: str) -> ShardFiles:
    paths = [path for path in top.paths() if path.lower().endswith(SUFFIXES[dataset])]
    if not paths:
        raise UsageError(f"There is no {_NOUNS[dataset]} in {top.path}: {expected}.{hint_for(top.paths())}")
    groups = splits.group_files(top.path, paths)
    if set(groups) in ({""}, {"", "train"}):  # beside `bus.tar`, `train.tar` is no split
        _require_split(tree, paths, dataset, split, top.path)
        folders = {path.rpartition("/")[0] for path in paths}
        parts = splits.counts_of(groups) if "train" in groups else f"{len(paths):,} in {len(folders):,} folders"
        notes = [f"The files in {top.path} are read as one split: {parts}."] * (len(folders) > 1 or len(groups) > 1)
        paths.sort(key=lambda path: path.split("/"))
    else:
        paths, notes = splits.choose_files(top.path, groups, split)
    if dataset == "parquet":
        splits.require_one_subset(top.path, paths)
    return ShardFiles(top.path, paths, notes)


class ParquetColumns(NamedTuple):
    """Where Parquet files keep their samples."""

    payload: str
    label: str | None
    class_names: list[str]  # those that the files declare

    @classmethod
    def of(
        cls, footers: dict[str, Footer], modality: str, field: str | None, label: str | None, label_key: str
    ) -> "ParquetColumns":
        """`field` and `label` are the user's choices, of which the second is made by the key `label_key`."""
        first, footer = next(iter(footers.items()))
        payload, label = _payload_column(first, footer, modality, field), _label_column(first, footer, label, label_key)
        for path, other in footers.items():
            is_alike = all(other.kinds.get(name) == footer.kinds.get(name) for name in (payload, label or ""))
            if not is_alike or _class_names(other, label) != _class_names(footer, label):
                raise UsageError(f"{path} has other columns or classes than {first}: narrow dataset.path to one kind.")
        return cls(payload, label, _class_names(footer, label))

    def classes(self, values: Iterable[Any]) -> tuple[list[str], list[Any]]:
        """The classes, and the value in the label column that stands for each. There is none if no row has a label."""
        present = set(values) - {None, ""} - ({-1} if self.class_names else set())  # the Hub hides a label as -1
        if not present:
            return [UNLABELLED], []
        if self.class_names and all(isinstance(value, int) for value in present):
            return self.class_names, list(range(len(self.class_names)))
        by_text = {str(value): value for value in present}
        classes = in_order(by_text)
        return classes, [by_text[text] for text in classes]

    def note(self, path: str, noun: str, has_labels: bool) -> str:
        how = f"their labels from {self.label}" if has_labels else "no labels, so they are one class"
        return f"Read the {noun}s from the column {self.payload} of {path}, and {how}."


def has_split_column(footers: dict[str, Footer]) -> bool:
    return all(footer.kinds.get("split") == "scalar" for footer in footers.values())


def rows_in_split(tree: Tree, footers: dict[str, Footer], split: str, notes: list[str]) -> list[int]:
    """The numbers of the split's rows, counted through all files. Without a column of splits, those of all rows."""
    every = list(range(sum(sum(footer.rows) for footer in footers.values())))
    if not has_split_column(footers):
        return every
    cells = (parquet.cells(tree, path, "split", range(len(footer.rows))) for path, footer in footers.items())
    names = [splits.split_of_cell("split", cell) for of_file in cells for cell in of_file]
    if not any(names):
        return every
    chosen = splits.choose_values(split, set(names) - {""})
    own = [row for row in every if names[row] in chosen]
    notes.append(f"Found the split {' and '.join(sorted(chosen))} in {len(own):,} of {len(every):,} rows.")
    return own


def label_value(cell: Any) -> Any:
    """As JSON can hold it. A gap makes pandas write whole numbers as floats."""
    if isinstance(cell, float):
        return None if cell != cell else int(cell) if cell.is_integer() else cell
    return cell if cell is None or isinstance(cell, int | str) else str(cell)


def _payload_column(path: str, footer: Footer, modality: str, field: str | None) -> str:
    def kind(name: str) -> str:
        declared = _feature(footer, name).get("_type")
        return str(declared).lower() if declared in _PAYLOAD_TYPES else name if name in ("audio", "video") else ""

    found = [name for name in footer.nbytes if kind(name) in ("", modality)]
    if not found:
        other = next((kind(name) for name in footer.nbytes if kind(name) != "pdf"), "text")
        raise UsageError(
            f"No column of {path} holds the bytes of {modality} files: it has {', '.join(footer.kinds)}. "
            f"{other.capitalize()} is for dataset={other.replace('image', 'parquet')}."
        )
    if field and field not in found:
        raise unknown("dataset.field", field, found)
    found = list(filter(kind, found)) or found
    if found[1:] and not field:
        raise UsageError(f"In {path}, {' and '.join(found)} may each be the {modality}: set dataset.field to one.")
    return field or found[0]


def _label_column(path: str, footer: Footer, wanted: str | None, key: str) -> str | None:
    scalars = [name for name, kind in footer.kinds.items() if kind == "scalar"]
    if wanted and wanted not in scalars:
        raise unknown(key, wanted, scalars)
    found = (
        [name for name in scalars if name == (wanted or "label")]
        or [name for name in scalars if _class_names(footer, name)]
        or label_columns(scalars)
    )
    if found[1:]:
        raise UsageError(f"In {path}, {' and '.join(found)} may each be the label: set {key} to one.")
    return found[0] if found else None


def _feature(footer: Footer, column: str | None) -> dict[str, Any]:
    feature = footer.features.get(column or "")
    return feature if isinstance(feature, dict) else {}


def _class_names(footer: Footer, column: str | None) -> list[str]:
    return list(map(str, _feature(footer, column).get("names") or ()))
