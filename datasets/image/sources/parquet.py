"""Images in a column of Parquet files, as the Hugging Face Hub has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from typing import Any

from loaderbench.console import progress
from loaderbench.datasets.image.sources.source import FoundImages, Original, Stored
from loaderbench.datasets.location import Origin
from loaderbench.datasets.sources import parquet
from loaderbench.datasets.sources.parquet import Footer
from loaderbench.datasets.sources.shard_files import (
    ParquetColumns,
    ShardFiles,
    find_shards,
    has_split_column,
    label_value,
    rows_in_split,
)
from loaderbench.datasets.sources.source import Recipe, shuffled
from loaderbench.datasets.sources.tree import Tree
from loaderbench.errors import UsageError

EXPECTED = "expected a Parquet file, a folder such as PATH/data/train-00000-of-00002.parquet, or a pattern"
SPREAD = 16  # files, from whose row groups a sample is drawn


@dataclass(frozen=True, kw_only=True)
class Parquet(Stored):
    name, expected = "parquet", EXPECTED

    field: str | None = None
    labels: str | None = None

    def recipe_from(self, tree: Tree, split: str) -> Recipe:
        shards = find_shards(tree, self.path, split, self.name, EXPECTED)
        key = tree.state_of(shards.paths), self.settings, self.field, self.labels, self.in_place and shards.root, split
        return Recipe(key, lambda: self.contents(tree, self._find(tree, shards, split)), shards.notes)

    def _find(self, tree: Tree, shards: ShardFiles, split: str) -> FoundImages:
        wanted = self.wanted_of_shards(tree)
        footers = _footers(tree, shards.paths, wanted)
        if not footers:
            raise UsageError(f"There is no row in {self.path}: {EXPECTED}.")
        if wanted and has_split_column(footers):  # the split's rows may lie anywhere
            wanted, footers = None, _footers(tree, shards.paths, None)
        columns = ParquetColumns.of(footers, "image", self.field, self.labels, "dataset.labels")
        groups = _row_groups(footers, wanted)
        rows = list(islice(_rows(tree, footers, groups, columns.payload, columns.label), wanted))
        classes, label_values = columns.classes(row[-1] for row in rows)
        label_column = columns.label if label_values else None
        numbers = {value: label for label, value in enumerate(label_values)}
        originals = []
        for shard, position, nbytes, value in rows:
            label = numbers.get(value, -1) if label_column else 0
            problem = f"its {label_column} is {value!r}, which is no class" if label < 0 else ""
            originals.append(Original(f"row {position + 1}", nbytes, label, None, None, problem, shard, position))

        notes = [columns.note(self.path, "image", bool(label_column))]
        if not wanted:
            originals = [originals[row] for row in rows_in_split(tree, footers, split, notes)]
        if wanted:
            notes.append(f"The sample is from {sum(map(len, groups.values())):,} row groups, chosen at random.")
        origin = Origin(
            shards.root,
            "parquet",
            [path[len(shards.root) + 1 :] for path in groups],
            sum(map(tree.size, groups)),
            column=columns.payload,
            label_column=label_column,
            label_values=label_values,
            has_gaps=len(originals) < len(rows),
            row_groups=[footers[path].rows for path in groups],
        )
        return FoundImages(origin, classes, originals, notes)


def _footers(tree: Tree, paths: Sequence[str], wanted: int | None) -> dict[str, Footer]:
    """Of the files that have rows: all of them, or a seeded choice that has the `wanted` rows."""
    order, footers = [paths[index] for index in shuffled(len(paths)).tolist()], dict[str, Footer]()
    step = SPREAD if wanted else max(len(order), 1)
    for turn in (order[start : start + step] for start in range(0, len(order), step)):
        footers |= zip(turn, tree.map(partial(parquet.footer, tree), turn), strict=True)
        if wanted and sum(sum(footer.rows) for footer in footers.values()) >= wanted:
            break
    return {path: footers[path] for path in paths if path in footers and any(footers[path].rows)}


def _row_groups(footers: dict[str, Footer], wanted: int | None) -> dict[str, list[int]]:
    """By file: all row groups, or a seeded choice that has the `wanted` rows. No less than one can be fetched."""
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
    """Each row's file, position, even share of its row group's bytes, and label."""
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
    return list(map(label_value, cells))
