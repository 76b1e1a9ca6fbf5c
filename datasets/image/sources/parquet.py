"""Images in a column of Parquet files, as the Hugging Face Hub has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from typing import Any

from loaderbench.console import progress
from loaderbench.datasets.image.sources.originals import Original
from loaderbench.datasets.image.sources.stored import Found, Stored
from loaderbench.datasets.location import Origin
from loaderbench.datasets.sources import files, parquet
from loaderbench.datasets.sources.label_file import LABEL_COLUMNS
from loaderbench.datasets.sources.labels import UNLABELLED, in_order
from loaderbench.datasets.sources.parquet import Footer
from loaderbench.datasets.sources.sampling import shuffled
from loaderbench.datasets.sources.shard_files import ShardFiles, find_shards
from loaderbench.datasets.sources.sheets import column_name
from loaderbench.datasets.sources.source import Recipe
from loaderbench.datasets.sources.tree import Tree
from loaderbench.errors import UsageError, unknown

EXPECTED = "expected a Parquet file, a folder such as PATH/data/train-00000-of-00002.parquet, or a pattern"
SPREAD = 16  # files, from whose row groups a sample is drawn


@dataclass(frozen=True, kw_only=True)
class Parquet(Stored):
    name, expected = "parquet", EXPECTED

    field: str | None = None
    labels: str | None = None

    def recipe_from(self, tree: Tree, split: str) -> Recipe:
        shards = find_shards(tree, self.path, split, self.name, EXPECTED)
        if shards.root == self.path:
            _require_one_subset(shards)
        key = tree.state_of(shards.paths), self.settings, self.field, self.labels, self.in_place and shards.root
        return Recipe(key, lambda: self.contents(tree, self._find(tree, shards)), shards.notes)

    def _find(self, tree: Tree, shards: ShardFiles) -> Found:
        wanted = self.wanted_of_shards(tree)
        footers = _footers(tree, shards.paths, wanted)
        if not footers:
            raise UsageError(f"There is no row in {self.path}: {EXPECTED}.")
        first = next(iter(footers))
        column, label_column = self._image_column(first, footers[first]), self._label_column(first, footers[first])
        names = _class_names(footers[first], label_column)
        for path, footer in footers.items():
            is_alike = all(
                footer.kinds.get(name) == footers[first].kinds.get(name) for name in (column, label_column or "")
            )
            if not is_alike or _class_names(footer, label_column) != names:
                raise UsageError(f"{path} has other columns or classes than {first}: narrow dataset.path to one kind.")

        groups = _row_groups(footers, wanted)
        rows = list(islice(_rows(tree, footers, groups, column, label_column), wanted))
        values = {row[-1] for row in rows} - {None, ""} - ({-1} if names else set())  # the Hub's mark for a hidden one
        if not values:
            classes, label_values, label_column = [UNLABELLED], [], None
        elif names and all(isinstance(value, int) for value in values):
            classes, label_values = names, list[Any](range(len(names)))
        else:
            by_text = {str(value): value for value in values}
            classes = in_order(set(by_text))
            label_values = [by_text[text] for text in classes]
        numbers = {value: label for label, value in enumerate(label_values)}
        originals = []
        for shard, position, nbytes, value in rows:
            label = numbers.get(value, -1) if label_column else 0
            problem = f"its {label_column} is {value!r}, which is no class" if label < 0 else ""
            originals.append(Original(f"row {position + 1}", nbytes, label, None, None, problem, shard, position))

        how = f"their labels from {label_column}" if label_column else "no labels, so they are one class"
        notes = [f"Read the images from the column {column} of {self.path}, and {how}."]
        if wanted:
            notes.append(f"The sample is from {sum(map(len, groups.values())):,} row groups, chosen at random.")
        origin = Origin(
            shards.root,
            "parquet",
            [path[len(shards.root) + 1 :] for path in groups],
            sum(map(tree.size, groups)),
            column=column,
            label_column=label_column,
            label_values=label_values,
            row_groups=[footers[path].rows for path in groups],
        )
        return Found(origin, classes, originals, notes)

    def _image_column(self, path: str, footer: Footer) -> str:
        found = [name for name in footer.nbytes if _feature(footer, name).get("_type") not in ("Audio", "Video", "Pdf")]
        if not found:
            raise UsageError(
                f"No column of {path} holds the bytes of images: it has {', '.join(footer.kinds)}. Text is for "
                "dataset=text."
            )
        if self.field and self.field not in found:
            raise unknown("dataset.field", self.field, found)
        found = [name for name in found if _feature(footer, name).get("_type") == "Image"] or found
        if found[1:] and not self.field:
            raise UsageError(f"In {path}, {' and '.join(found)} may each be the image: set dataset.field to one.")
        return self.field or found[0]

    def _label_column(self, path: str, footer: Footer) -> str | None:
        scalars = [name for name, kind in footer.kinds.items() if kind == "scalar"]
        if self.labels and self.labels not in scalars:
            raise unknown("dataset.labels", self.labels, scalars)
        found = (
            [name for name in scalars if name == (self.labels or "label")]
            or [name for name in scalars if _class_names(footer, name)]
            or [name for name in scalars if column_name(name) in LABEL_COLUMNS]
        )
        if found[1:]:
            raise UsageError(f"In {path}, {' and '.join(found)} may each be the label: set dataset.labels to one.")
        return found[0] if found else None


def _require_one_subset(shards: ShardFiles) -> None:
    """The Hub keeps a dataset's subsets side by side, each with splits of its own."""
    homes = set()
    for path in shards.paths:
        parts = path[len(shards.root) + 1 :].split("/")
        if (at := next((at for at, part in enumerate(parts) if files.split_in(part)), None)) is not None:
            homes.add("/".join([shards.root, *parts[:at]]))
    if len(homes) > 1:
        first, second, *_ = sorted(homes)
        raise UsageError(f"{first} and {second} may be different subsets: set dataset.path to one, or to a pattern.")


def _feature(footer: Footer, column: str | None) -> dict[str, Any]:
    feature = footer.features.get(column or "")
    return feature if isinstance(feature, dict) else {}


def _class_names(footer: Footer, column: str | None) -> list[str]:
    return list(map(str, _feature(footer, column).get("names") or ()))


def _footers(tree: Tree, paths: Sequence[str], wanted: int | None) -> dict[str, Footer]:
    """Of the files that have rows: all, or for a sample enough seeded ones."""
    order, footers = [paths[index] for index in shuffled(len(paths)).tolist()], dict[str, Footer]()
    step = SPREAD if wanted else max(len(order), 1)
    for turn in (order[start : start + step] for start in range(0, len(order), step)):
        footers |= zip(turn, tree.map(partial(parquet.footer, tree), turn), strict=True)
        if wanted and sum(sum(footer.rows) for footer in footers.values()) >= wanted:
            break
    return {path: footers[path] for path in paths if path in footers and any(footers[path].rows)}


def _row_groups(footers: dict[str, Footer], wanted: int | None) -> dict[str, list[int]]:
    """By file: all, or for a sample enough seeded ones. Less than a row group cannot be fetched."""
    every = [(path, group) for path, footer in footers.items() for group, rows in enumerate(footer.rows) if rows]
    chosen, count = [], 0
    for index in shuffled(len(every)).tolist():
        if wanted and count >= wanted:
            break
        chosen.append(index)
        count += footers[every[index][0]].rows[every[index][1]]
    groups: dict[str, list[int]] = {}
    for path, group in (every[index] for index in sorted(chosen)):
        groups.setdefault(path, []).append(group)
    return groups


def _rows(
    tree: Tree, footers: dict[str, Footer], groups: dict[str, list[int]], column: str, label_column: str | None
) -> Iterator[tuple[int, int, int, Any]]:
    """Each one's file, position, even share of its row group's bytes, and label."""
    with progress("Reading labels", len(groups)) as advance:
        labels = tree.map(partial(_labels, tree, label_column), groups.items())
        for shard, ((path, own), cells) in enumerate(zip(groups.items(), labels, strict=True)):
            footer, values = footers[path], iter(cells)
            starts = [0, *accumulate(footer.rows)]
            for group in own:
                nbytes = max(1, footer.nbytes[column][group] // footer.rows[group])
                yield from ((shard, row, nbytes, next(values, None)) for row in range(*starts[group : group + 2]))
            advance(1)


def _labels(tree: Tree, column: str | None, of: tuple[str, list[int]]) -> list[Any]:
    cells = parquet.cells(tree, of[0], column, of[1]) if column else []
    return [_label(cell) for cell in cells]


def _label(cell: Any) -> Any:
    """As JSON can hold it. A gap makes pandas write whole numbers as floats."""
    if isinstance(cell, float):
        return None if cell != cell else int(cell) if cell.is_integer() else cell
    return cell if cell is None or isinstance(cell, int | str) else str(cell)
