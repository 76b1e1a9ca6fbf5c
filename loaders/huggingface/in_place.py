"""A user's own Parquet files as a stream. The library reads them; their rows have no ids, so those are added."""

import glob
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import ArrowExamplesIterable

from loaderbench.datasets.location import Origin
from loaderbench.datasets.schema import Ints
from loaderbench.errors import Unsupported
from loaderbench.loaders.adapter import LoaderSpec

_FEATURES = datasets.Features(
    {"id": datasets.Value("int64"), "image": datasets.Image(decode=False), "label": datasets.Value("int64")}
)
_SCHEMA = _FEATURES.arrow_schema
_UNWANTED = -1


def in_place(spec: LoaderSpec, load: Callable[..., Any]) -> Any:
    origin, filters = spec.manifest.origin, None
    assert origin is not None
    if spec.classes is not None and spec.subset is None and origin.label_column:
        if origin.has_gaps:
            raise Unsupported("In place, its filter cannot leave out bad rows as well: leave out dataset.skip_bad.")
        filters = [(origin.label_column, "in", [origin.label_values[label] for label in spec.classes])]
    urls = [glob.escape(spec.location.url(key)) for key in spec.files]
    source = load(data_files=urls, columns=[origin.column, *filter(None, [origin.label_column])], filters=filters)
    source = source._ex_iterable  # no public hook tells which file a row is from
    if len(files := source.kwargs["files"]) != len(urls):
        raise FileNotFoundError(f"Expected {len(urls)} Parquet files in {spec.location.root}, found {len(files)}")

    ids = _ids_of_row_groups(spec, origin, is_filtered=bool(filters))
    parts = [
        (file, groups)
        for file, own in zip(files, ids, strict=True)
        for groups in ([(group,) for group in own] if spec.knobs["reshard"] else [tuple(own)])
        if groups
    ]
    numbered = _Numbered(
        source.generate_tables_fn, dict(zip(files, ids, strict=True)), origin.column, spec.manifest.columns["label"]
    )
    kwargs = {"files": [file for file, _ in parts], "row_groups_list": [groups for _, groups in parts]}
    tables = ArrowExamplesIterable(numbered, kwargs, sleep_on_threads_shutdown=True)
    return datasets.IterableDataset(tables, datasets.DatasetInfo(features=_FEATURES))


def _ids_of_row_groups(spec: LoaderSpec, origin: Origin, is_filtered: bool) -> list[dict[int, Ints]]:
    """For each file and each row group that is to be read, the id of each row that the library will give."""
    columns, found = spec.manifest.columns, []
    is_wanted = np.zeros(len(spec.manifest), np.bool_)
    is_wanted[spec.ids()] = True
    for shard, sizes in enumerate(origin.row_groups):
        own = np.arange(*columns["shard"].searchsorted([shard, shard + 1]))
        by_row = np.full(sum(sizes), _UNWANTED)
        by_row[columns["position"][own]] = own
        groups = {}
        for group, ids in enumerate(np.split(by_row, np.cumsum(sizes)[:-1])):
            is_kept = (ids != _UNWANTED) & is_wanted[ids]
            # Which row groups a filter can skip is for the library to find out.
            if is_filtered and (ids != _UNWANTED).any():
                groups[group] = ids[is_kept]
            elif is_kept.any():
                groups[group] = np.where(is_kept, ids, _UNWANTED)
        found.append(groups)
    return found


@dataclass(frozen=True, eq=False)
class _Numbered:
    """Wraps the library's reader of tables. Rows beyond the ids are those after the end of a sample."""

    read: Callable[..., Iterator[tuple[Any, pa.Table]]]
    ids: dict[str, dict[int, Ints]]
    column: str
    labels: Ints

    def __deepcopy__(self, memo: object) -> "_Numbered":
        return self  # the library copies a stream at each step of building it

    def __call__(self, files: Sequence[str], row_groups_list: Sequence[tuple[int, ...]]) -> Iterator[Any]:
        for file, groups in zip(files, row_groups_list, strict=True):
            rest = np.concatenate([self.ids[file][group] for group in groups])
            for key, table in self.read([file], [groups]):
                ids, rest = rest[: len(table)], rest[len(table) :]
                if (is_kept := ids != _UNWANTED).any():
                    images = table.column(self.column).slice(0, len(ids))
                    yield key, self._table(ids[is_kept], images if is_kept.all() else images.filter(is_kept))

    def _table(self, ids: Ints, images: pa.ChunkedArray) -> pa.Table:
        stored = images.chunk(0) if images.num_chunks == 1 else images.combine_chunks()
        stored = (stored.field("bytes") if pa.types.is_struct(stored.type) else stored).cast(pa.binary())
        image = pa.StructArray.from_arrays([stored, pa.nulls(len(ids), pa.string())], ["bytes", "path"])
        return pa.table([ids, image, self.labels[ids]], schema=_SCHEMA)
