"""What the sources of a user's audio and video share: each file is checked once, and cut if a table names a segment."""

import io
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

from loaderbench.datasets.extras import require_extra
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.sources import parquet
from loaderbench.datasets.sources.class_folders import LabelledFile, LabelledFiles
from loaderbench.datasets.sources.labels import LabelledSource
from loaderbench.datasets.sources.shard_files import ParquetColumns, ShardFiles, find_shards, label_value, rows_in_split
from loaderbench.datasets.sources.source import (
    SUFFIXES,
    BadInput,
    Contents,
    Recipe,
    Records,
    Segment,
    fair_order,
    require_path,
)
from loaderbench.datasets.sources.tree import Disk, Tree
from loaderbench.errors import UsageError

_SEGMENT_LISTS = ("/segments", ".stm", ".rttm")  # Kaldi's and NIST's


class BadFile(ValueError):
    """The message says what is wrong with it."""


class TooLong(BadFile):
    def __init__(self, seconds: float, limit: float) -> None:
        super().__init__(seconds, limit)  # so that it can be pickled

    def __str__(self) -> str:
        return "it lasts {:,.1f} s, above the limit of {:,g} (dataset.max_seconds)".format(*self.args)


class Loaded(NamedTuple):
    row: dict[str, Any]  # without its id and label
    change: str = ""  # if the payload is not the user's file: a note, with `{}` for the number of such samples


class _Task(NamedTuple):
    file: LabelledFile
    nbytes: int
    content: bytes | None = None  # of a row of Parquet


@dataclass(frozen=True, kw_only=True)
class MediaSource(LabelledSource):
    modality: ClassVar[str]

    field: str | None = None
    skip_bad: bool = False
    max_seconds: int = 600

    def __post_init__(self) -> None:
        require_path(self.modality, self.path, self.expected)

    @abstractmethod
    def load(self, file: IO[bytes], segment: Segment | None) -> Loaded:
        """Decode all of the file or the segment, unless that is past the limit. Raises `BadFile`."""

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        require_extra(self.modality)
        disk, settings = Disk(data_dir), (self.samples, self.skip_bad, self.max_seconds)
        top = self.folder(disk)
        paths = list(top.paths()) if top else [self.path]
        if not self.whole_files and (listing := next((path for path in paths if path.endswith(_SEGMENT_LISTS)), None)):
            raise UsageError(
                f"{listing} marks parts of the {self.noun}s, in a format that is not read: give dataset.path a CSV "
                "with the columns file, start and end, or set dataset.whole_files=true."
            )
        if self._is_parquet(disk, paths):
            shards = find_shards(disk, self.path, split, "parquet", self.expected)
            key = disk.state_of(shards.paths), split, self.field, self.label_column, settings
            return Recipe(key, lambda: self._of_parquet(disk, shards, split), shards.notes)
        located = self.locate(disk, split, top)
        return Recipe((located.key, settings), lambda: self._of_files(disk, located.read()), located.notes)

    def _is_parquet(self, tree: Tree, paths: list[str]) -> bool:
        """Whether the samples are cells of Parquet. Parquet without a column of bytes is a table of names."""
        if self.root or any(path.lower().endswith(self.suffixes) for path in paths):
            return False
        first = next((path for path in paths if path.lower().endswith(SUFFIXES["parquet"])), None)
        return bool(first and parquet.footer(tree, first).nbytes)

    def _of_files(self, tree: Tree, found: LabelledFiles) -> Contents:
        count = self.count_from(len(found.files), self.path, f"{self.noun}s")
        uses = Counter(file.path for file in found.files)  # the segments of a file share its size
        files = (found.files[index] for index in fair_order([file.label for file in found.files]))
        tasks = [_Task(file, tree.size(file.path) // uses[file.path]) for file in files]
        nbytes = sum(task.nbytes for task in tasks[:count])
        return Contents(found.classes, count, nbytes, self._rows(tasks, found.notes), found.notes)

    def _of_parquet(self, tree: Tree, shards: ShardFiles, split: str) -> Contents:
        footers = {path: footer for path in shards.paths if any((footer := parquet.footer(tree, path)).rows)}
        if not footers:
            raise UsageError(f"There is no row in {self.path}: {self.expected}.")
        columns = ParquetColumns.of(footers, self.modality, self.field, self.label_column, "dataset.label_column")

        def cells(column: str) -> list[Any]:
            return [
                cell
                for path, own in footers.items()
                for cell in parquet.cells(tree, path, column, range(len(own.rows)))
            ]

        places = [(path, row) for path, footer in footers.items() for row in range(sum(footer.rows))]
        values = list(map(label_value, cells(columns.label))) if columns.label else [None] * len(places)
        classes, label_values = columns.classes(values)
        numbers = {value: label for label, value in enumerate(label_values)} or dict.fromkeys(values, 0)
        notes = [columns.note(self.path, self.noun, bool(label_values))]
        own = rows_in_split(tree, footers, split, notes)
        count = self.count_from(len(own), self.path, f"{self.noun}s")
        order = [own[at] for at in fair_order([numbers.get(values[at], -1) for at in own])]
        each = sum(sum(footer.nbytes[columns.payload]) for footer in footers.values()) // len(places)

        def tasks() -> Iterator[_Task]:
            # Parquet is read forwards: first the sample, and then any rows that may have to replace bad ones.
            for part in (order[:count], order[count:]):
                for path, group in groupby(sorted(part), lambda at: places[at][0]):
                    rows = list(group)
                    payloads = parquet.payloads(tree, path, columns.payload, [places[at][1] for at in rows])
                    for at, content in zip(rows, payloads, strict=True):
                        problem = "" if content else "it holds no bytes"
                        if values[at] not in numbers:
                            problem = f"its {columns.label} is {values[at]!r}, which is no class"
                        file = LabelledFile(f"{path}, row {places[at][1] + 1}", numbers.get(values[at], 0), problem)
                        yield _Task(file, each, content)

        return Contents(classes, count, count * each, self._rows(tasks(), notes), notes)

    def _rows(self, tasks: Iterable[_Task], notes: list[str]) -> Records:
        bad, count, changes = BadInput(f"{self.noun}s", self.skip_bad), 0, Counter[str]()
        with closing(parallel_map(self._load, tasks, lambda task: task.nbytes)) as results:
            for file, loaded in results:
                if isinstance(loaded, BadFile):
                    bad.add(file.path, loaded, isinstance(loaded, TooLong))
                    continue
                if not bad.will_refuse:
                    yield {"id": count, "label": file.label, **loaded.row}
                count += 1
                changes[loaded.change] += 1
                if count == self.samples:
                    break
        bad.settle(count, notes)
        self.count_from(count, self.path, f"{self.noun}s")
        notes += [
            change.format(f"{number:,} of {count:,} {self.noun}s") for change, number in changes.items() if change
        ]

    def _load(self, task: _Task) -> tuple[LabelledFile, Loaded | BadFile]:
        file = task.file
        try:
            if file.problem:
                raise BadFile(file.problem)
            with io.BytesIO(task.content) if task.content else Path(file.path).open("rb") as stream:
                if not stream.read(1):
                    raise BadFile("the file is empty")
                stream.seek(0)
                return file, self.load(stream, file.segment)
        except BadFile as error:
            return file, error
        except (OSError, ValueError) as error:
            return file, BadFile(getattr(error, "strerror", None) or str(error))
