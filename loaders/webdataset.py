"""WebDataset: tar shards, read in sequence by the workers of PyTorch's DataLoader."""

import json
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Field, Ints, Row, Schema
from loaderbench.loaders.adapter import Keys, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.formats import ShardedAdapter

if TYPE_CHECKING:
    from loaderbench.loaders.shared.shards import RowFilter, ShardAssignment


class WebDataset(ShardedAdapter):
    package = Package("webdataset", modules=("webdataset",))
    supports = Support(filter="scan", in_place="tars")
    positive_knobs = ("shuffle_buffer",)
    format = "webdataset-2"

    def normalise(self, keys: Keys) -> Keys:
        # A user's own tars are not cut. The value only keeps the id that stored results have.
        return {"loader.shard_size": 500, "loader.shard_mb": None} if keys.get("dataset.in_place") else {}

    def shuffle_buffer(self, workers: int, knobs: Knobs) -> int:
        return max(workers, 1) * int(knobs["shuffle_buffer"])

    def write_shards(self, data: Prepared, shards: list[Ints], folder: Path, knobs: Knobs) -> None:
        def write(number: int) -> None:
            _write_tar(data, shards[number], folder / f"{number:07d}.tar")

        list(parallel_map(write, range(len(shards))))

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        from loaderbench.loaders.shared.shards import ShardStream

        shards = [key for key in spec.files if key.endswith(".tar") or spec.manifest.origin]
        return ShardStream(spec, shards, _batches).loader(batch_size=None, collate_fn=None)


def _batches(spec: LoaderSpec, assignment: "ShardAssignment", row_filter: "RowFilter", seed: str) -> Any:
    import webdataset as wds
    from webdataset.tariterators import group_by_keys, tar_file_expander

    fields = {field.name: field for field in spec.manifest.schema.fields}
    rows = [
        lambda: _streams(spec, assignment.shards),
        tar_file_expander,
        partial(group_by_keys, lcase=False),
        wds.map(partial(_to_row, fields)),
    ]
    return wds.DataPipeline(
        *([lambda: _rows_in_place(spec, assignment.shards)] if spec.manifest.origin else rows),
        None if row_filter.keeps_all else wds.select(row_filter.keeps),
        assignment.take,
        wds.shuffle(spec.knobs["shuffle_buffer"], seed=seed) if spec.shuffle else None,
        wds.map(spec.work.process),
        wds.batched(spec.batch_size, collation_fn=spec.work.collate, partial=True),
    )


def _streams(spec: LoaderSpec, shards: Iterable[str]) -> Iterator[dict[str, Any]]:
    """In place of `url_opener`, which knows no s3:// and would need a handler registered for the whole process."""
    for key in shards:
        with closing(spec.location.open(key)) as stream:
            yield {"url": key, "stream": stream}


def _rows_in_place(spec: LoaderSpec, shards: Iterable[str]) -> Iterator[Row]:
    """A user's tars hold no ids, so each image's is looked up by its name in the manifest."""
    from webdataset.tariterators import group_by_keys, tar_file_expander

    manifest, numbers = spec.manifest, {key: number for number, key in enumerate(spec.files)}
    for shard in shards:
        first, end = manifest.columns["shard"].searchsorted([numbers[shard], numbers[shard] + 1])
        ids = {manifest.key(id): id for id in range(first, end)}
        for files in group_by_keys(tar_file_expander(_streams(spec, [shard])), lcase=False):
            for extension, stored in files.items():
                if (id := ids.pop(f"{files['__key__']}.{extension}", None)) is not None:
                    yield {"__key__": files["__key__"], **manifest.row(id, stored)}
            if not ids:  # `dataset.samples` may end within a tar
                break


def _write_tar(data: Prepared, ids: Ints, path: Path) -> None:
    """Writes the bytes that WebDataset's `TarWriter` would, whose buffering costs more than a small sample does."""
    header = tarfile.TarInfo()
    header.mode, header.uname, header.gname = 0o444, "bigdata", "bigdata"
    with path.open("wb", buffering=2**20) as tar:
        for id in ids.tolist():
            for name, content in sorted(
                _to_files(data.manifest.schema, data.row(id), data.manifest.suffix(id)).items()
            ):
                header.name, header.size = f"{id:07d}.{name}", len(content)
                tar.writelines([header.tobuf(tarfile.USTAR_FORMAT), content, bytes(-len(content) % tarfile.BLOCKSIZE)])
        tar.write(bytes(2 * tarfile.BLOCKSIZE))  # the end of the archive
        tar.write(bytes(-tar.tell() % tarfile.RECORDSIZE))


def _to_files(schema: Schema, row: Row, suffix: str) -> dict[str, bytes]:
    """The content of `FIELD.EXTENSION` for each field. Arrays beside the payload share `json`, which is faster."""
    files, arrays = {}, {}
    for field in schema.fields[1:]:
        if field.kind == "array" and field != schema.payload:
            arrays[field.name] = row[field.name].tolist()
        else:
            extension = suffix if field == schema.payload else "cls" if field.kind == "int" else "bin"
            files[f"{field.name}.{extension}"] = field.to_bytes(row[field.name])
    return files | ({"json": json.dumps(arrays).encode()} if arrays else {})


def _to_row(fields: Mapping[str, Field], files: dict[str, Any]) -> Row:
    row: dict[str, Any] = {"id": int(files["__key__"])}
    for extension, stored in files.items():
        if extension == "json":
            row |= {name: fields[name].as_array(values) for name, values in json.loads(stored).items()}
        elif field := fields.get(extension.partition(".")[0]):
            row[field.name] = field.from_bytes(stored)
    return row
