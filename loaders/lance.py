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
from loaderbench.loaders.shared.formats import chunks_of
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
        rows = _LanceDataset(spec)
        start = {"multiprocessing_context": "spawn"} if spec.workers and spec.knobs["spawn_workers"] else {}
        return data_loader(rows, spec, sampler=EpochSampler(spec, _select(rows, spec)), **start)


class _LanceDataset:
    """Like its SafeLanceDataset, where each process opens the dataset; but arrays do not pass through Python lists."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.location, self.work = spec.location, spec.work
        self.opened: dict[int, tuple[S3Access | None, Any]] = {}  # by process: a worker must not free its parent's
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

        pid, access = os.getpid(), self.location.s3 and self.location.s3.current()
        if pid not in self.opened or self.opened[pid][0] != access:
            options = access and _storage_options(access, self.location.bucket_and_key("")[0])
            self.opened[pid] = access, lance.dataset(self.location.root, storage_options=options)
        return self.opened[pid][1]


def _column_type(field: Field) -> Any:
    """Arrays are stored flat."""
    import pyarrow as pa

    if field.kind == "array":
        return pa.large_list(pa.from_numpy_dtype(np.dtype(field.dtype)))
    return pa.int64() if field.kind == "int" else pa.large_binary()


def _record_batches(data: Prepared, schema: Any) -> Iterator[Any]:
    import pyarrow as pa

    for ids in chunks_of(data, WRITTEN_BYTES, WRITTEN_BYTES // WRITTEN_ROWS):
        rows = [data.row(id) for id in ids.tolist()]
        columns = {
            field.name: [row[field.name].ravel() if field.kind == "array" else row[field.name] for row in rows]
            for field in data.manifest.schema.fields
        }
        yield pa.RecordBatch.from_pydict(columns, schema)


def _values(field: Field, column: Any) -> Any:
    return map(field.as_array, column.to_numpy()) if field.kind == "array" else column.to_pylist()


def _select(rows: _LanceDataset, spec: LoaderSpec) -> Ints:
    """The rows to read. A row's number is its id."""
    labels = spec.manifest.schema.labels
    if labels is None or spec.classes is None or spec.subset is not None:
        return spec.ids()
    wanted = ", ".join(f"{label:d}" for label in spec.classes)
    condition = (
        f"`{labels.name}` IN ({wanted})" if labels.kind == "int" else f"array_has_any(`{labels.name}`, [{wanted}])"
    )
    return np.sort(np.asarray(rows.dataset().to_table(["id"], filter=condition)["id"], np.int64))


def _storage_options(access: S3Access, bucket: str) -> dict[str, str]:
    # In a host name, a bucket's dots would not match the store's certificate.
    is_virtual = not access.is_path_style and "." not in bucket
    options = as_in_boto3(access, "aws_region") | {"aws_virtual_hosted_style_request": str(is_virtual).lower()}
    switches = {"aws_skip_signature": access.anonymous, "aws_request_payer": access.requester_pays}
    options |= {name: "true" for name, is_on in switches.items() if is_on}
    if endpoint := options.pop("endpoint_url", None):
        if is_virtual:  # Lance does not add the bucket to an endpoint that it is given
            endpoint = endpoint.replace("://", f"://{bucket}.", 1)
        # Under both names, or an AWS_ENDPOINT_URL_S3 in the environment would win.
        options |= {"aws_endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
        options["allow_http"] = str(endpoint.startswith("http://")).lower()
    return options
