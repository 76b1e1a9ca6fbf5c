"""Lance: a columnar format made for random access, read a batch at a time in PyTorch's DataLoader."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from loaderbench.datasets.location import S3Access
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Field, Ints, Sample
from loaderbench.loaders.adapter import Adapter, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.credentials import as_in_boto3
from loaderbench.loaders.shared.torch_loader import EpochSampler, data_loader

WRITTEN_BYTES, WRITTEN_ROWS = 32 * 2**20, 4096  # the most that is handed to the writer at once


class Lance(Adapter):
    package = Package("pylance", modules=("lance",), requirements=("pylance==15.0.0",))
    supports = Support(filter="query", ordered=True, resume="exact")
    format = "lance"
    format_knobs = ("shard_size",)

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        import lance
        import pyarrow as pa

        schema = pa.schema([(field.name, _column_type(field)) for field in data.manifest.schema.fields])
        batches = pa.RecordBatchReader.from_batches(schema, _record_batches(data, schema))
        lance.write_dataset(batches, str(folder.absolute()), max_rows_per_file=knobs["shard_size"])

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        rows = _Rows(spec)
        start = {"multiprocessing_context": "spawn"} if spec.workers and spec.knobs["spawn_workers"] else {}
        return data_loader(rows, spec, sampler=EpochSampler(spec, _select(rows, spec)), **start)


class _Rows:
    """Like its SafeLanceDataset, where each process opens the dataset; but arrays do not pass through Python lists."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.root, self.work = spec.location.root, spec.work
        self.options = _storage_options(spec.location.s3) if spec.location.s3 else None
        self.opened: dict[int, Any] = {}
        self.length: int = self.dataset().count_rows()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"opened": {}}

    def __len__(self) -> int:
        return self.length

    def __getitems__(self, ids: list[int]) -> list[Sample]:
        table, fields = self.dataset().take(ids), self.work.schema.fields
        names = [field.name for field in fields]
        columns = [_values(field, table[field.name]) for field in fields]
        return [self.work.process(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]

    def dataset(self) -> Any:
        import lance

        if os.getpid() not in self.opened:
            self.opened[os.getpid()] = lance.dataset(self.root, storage_options=self.options)
        return self.opened[os.getpid()]


def _column_type(field: Field) -> Any:
    """Arrays are stored flat."""
    import pyarrow as pa

    if field.kind == "array":
        return pa.large_list(pa.from_numpy_dtype(np.dtype(field.dtype)))
    return pa.int64() if field.kind == "int" else pa.large_binary()


def _record_batches(data: Prepared, schema: Any) -> Iterator[Any]:
    import pyarrow as pa

    numbers = np.cumsum(np.maximum(data.manifest.nbytes, WRITTEN_BYTES // WRITTEN_ROWS)) // WRITTEN_BYTES
    for ids in np.split(np.arange(len(data)), np.flatnonzero(np.diff(numbers)) + 1):
        rows = [data.row(id) for id in ids.tolist()]
        columns = {
            field.name: [row[field.name].ravel() if field.kind == "array" else row[field.name] for row in rows]
            for field in data.manifest.schema.fields
        }
        yield pa.RecordBatch.from_pydict(columns, schema)


def _values(field: Field, column: Any) -> Any:
    return map(field.as_array, column.to_numpy()) if field.kind == "array" else column.to_pylist()


def _select(rows: _Rows, spec: LoaderSpec) -> Ints:
    """The rows to read. A row's number is its id."""
    labels = spec.manifest.schema.labels
    if labels is None or spec.classes is None or spec.subset is not None:
        return spec.ids()
    wanted = ", ".join(f"{label:d}" for label in spec.classes)
    condition = (
        f"`{labels.name}` IN ({wanted})" if labels.kind == "int" else f"array_has_any(`{labels.name}`, [{wanted}])"
    )
    return np.sort(np.asarray(rows.dataset().to_table(["id"], filter=condition)["id"], np.int64))


def _storage_options(access: S3Access) -> dict[str, str]:
    options = as_in_boto3(access, "aws_region")
    if endpoint := options.pop("endpoint_url", None):
        options |= {"aws_endpoint": endpoint, "allow_http": str(endpoint.startswith("http://")).lower()}
    return options | {"aws_virtual_hosted_style_request": str(not access.is_path_style).lower()}
