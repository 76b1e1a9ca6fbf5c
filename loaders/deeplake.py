"""Deep Lake 4: a columnar dataset, filtered by its query language and read by PyTorch's DataLoader."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from loaderbench.datasets.location import S3Access
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Field, Ints, Sample
from loaderbench.loaders.adapter import Adapter, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.credentials import as_in_boto3, refuse_special_access
from loaderbench.loaders.shared.formats import chunks_of
from loaderbench.loaders.shared.torch_loader import EpochSampler, data_loader

COMMIT_BYTES = 64 * 2**20  # what is appended stays in memory until it is committed
ROW_BYTES = 500  # about what a row takes there, however small its payload


def _lacks() -> str | None:
    """pyproject.toml leaves Deep Lake out on the same versions of Python."""
    if sys.version_info < (3, 14):
        return None
    return "Deep Lake 4 has no build for Python 3.14 or later: make an environment with Python 3.13."


class DeepLake(Adapter):
    package = Package("deeplake", modules=("deeplake",), calls_home=True, lacks=_lacks)
    supports = Support(filter="query", ordered=True, resume="exact", caches_downloads=True)
    format = "deeplake4"

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        import deeplake

        fields = data.manifest.schema.fields
        dataset = deeplake.create(str(folder.absolute()))
        for field in fields:
            dataset.add_column(field.name, _column_type(field))
        for ids in chunks_of(data, COMMIT_BYTES, ROW_BYTES):
            rows = [data.row(id) for id in ids.tolist()]
            dataset.append({field.name: [row[field.name] for row in rows] for field in fields})
            dataset.commit()

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        refuse_special_access("Deep Lake", spec.location.s3)
        rows = _DeepLakeDataset(spec)
        return data_loader(rows, spec, sampler=EpochSampler(spec, _select(rows.dataset(), spec)))


class _DeepLakeDataset:
    """Like `dataset.pytorch()`, but it asks for a batch's rows together, so that Deep Lake fetches them at once."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.location, self.work = spec.location, spec.work
        self.opened: dict[S3Access | None, Any] = {}

    def __len__(self) -> int:
        return len(self.dataset())

    def __getitems__(self, ids: list[int]) -> list[Sample]:
        dataset, fields = self.dataset(), self.work.schema.fields
        names = [field.name for field in fields]
        try:
            columns = [_read(dataset[field.name], field, ids) for field in fields]
        except Exception:
            self.opened = {}  # asked again for a chunk that failed, Deep Lake may segfault and hide the cause
            raise
        return [self.work.process(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]

    def dataset(self) -> Any:
        import deeplake

        if (access := self.location.s3 and self.location.s3.current()) not in self.opened:
            creds = access and as_in_boto3(access, "aws_region")
            self.opened = {access: deeplake.open_read_only(self.location.root, creds=creds)}
        return self.opened[access]


def _column_type(field: Field) -> Any:
    from deeplake import types

    if field.kind == "bytes":
        return types.Image(sample_compression="jpeg") if field.media == "image" else types.Bytes()
    return types.Int64() if field.kind == "int" else types.Array(field.dtype, len(field.shape))


def _read(column: Any, field: Field, ids: list[int]) -> Any:
    if field.media == "image":
        return column.get_bytes(ids)
    if field.kind == "bytes":
        return [value or b"" for value in column[ids]]  # it gives None for no bytes
    return column[ids].tolist() if field.kind == "int" else map(field.as_array, column[ids])


def _select(dataset: Any, spec: LoaderSpec) -> Ints:
    """The rows to read. A row's number is its id."""
    labels = spec.manifest.schema.labels
    if labels is None or spec.classes is None or spec.subset is not None:
        return spec.ids()
    if labels.kind == "int":
        condition = f"{labels.name} IN ({', '.join(f'{label:d}' for label in spec.classes)})"
    else:
        condition = " OR ".join(f"CONTAINS({labels.name}, {label:d})" for label in spec.classes)
    return np.sort(np.asarray(dataset.query(f"SELECT id WHERE {condition}")["id"][:], np.int64))
