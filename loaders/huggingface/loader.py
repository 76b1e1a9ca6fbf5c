"""Writing and reading both forms of a Hugging Face dataset: a mapped Arrow file, and a stream of Parquet files."""

import gc
import glob
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Features, Image, List, Value
from datasets.distributed import split_dataset_by_node
from datasets.iterable_dataset import ArrowExamplesIterable
from torch.utils.data import BatchSampler, get_worker_info

from loaderbench.datasets.location import Origin
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Batch, Field, Ints, Row, Schema, Work
from loaderbench.errors import Unsupported, UsageError
from loaderbench.loaders.adapter import LoaderSpec
from loaderbench.loaders.shared.credentials import for_s3fs
from loaderbench.loaders.shared.epochs import Epochs, end_workers
from loaderbench.loaders.shared.formats import cut
from loaderbench.loaders.shared.patches import patched
from loaderbench.loaders.shared.torch_loader import EpochSampler, data_loader, loader_options

ARROW_FILE = "data.arrow"
MANY_SHARDS_PER_RANK = 10  # from here on, one shard more or less hardly matters
LONG_ARRAY = 256  # values. From here on, an Arrow table for each row costs less than a Python list


def write_arrow(data: Prepared, folder: Path, batch_rows: int) -> None:
    """The file that `load_dataset` makes of local data on its first call, and maps on each later one."""
    schema = _arrow_schema(data)
    with pa.ipc.new_stream(str(folder / ARROW_FILE), schema) as writer:
        for ids in cut(np.arange(len(data)), batch_rows):
            writer.write_table(_table(data, ids, schema))


def write_parquet(data: Prepared, shards: list[Ints], folder: Path, row_group_size: int) -> None:
    """As on the Hugging Face Hub. Files and row groups are of even size, since ranks and workers are assigned them."""
    schema, shards = _arrow_schema(data), np.array_split(np.concatenate(shards), len(shards))
    groups = math.ceil(len(shards[0]) / row_group_size)
    for number, shard in enumerate(shards):
        # Like the library's own writer, spend nothing on compressing what is compressed.
        path = folder / f"data-{number:05d}.parquet"
        with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
            for ids in cut(shard, None, groups):
                writer.write_table(_table(data, ids, schema))


def _arrow_schema(data: Prepared) -> Any:
    return Features({field.name: _feature(field) for field in data.manifest.schema.fields}).arrow_schema


def _table(data: Prepared, ids: Ints, schema: Any) -> Any:
    rows, fields = [data.row(id) for id in ids.tolist()], data.manifest.schema.fields
    return pa.table({field.name: [_to_cell(field, row[field.name]) for row in rows] for field in fields}, schema)


def _to_row(schema: Schema, example: dict[str, Any]) -> Row:
    """From the Python objects that the library delivers."""
    for field in schema.fields:
        if field.kind == "array":
            example[field.name] = field.as_array(example[field.name])
        elif field.media == "image":
            example[field.name] = example[field.name]["bytes"]
    return example


def _feature(field: Field) -> Any:
    if field.kind == "bytes":
        return Image(decode=False) if field.media == "image" else Value("binary")
    feature = Value(field.dtype or "int64")
    for length in reversed(field.shape):
        feature = List(feature, length or -1)
    return feature


def _to_cell(field: Field, value: Any) -> Any:
    if field.kind == "array":
        return value.tolist()
    return {"bytes": value, "path": None} if field.media == "image" else value


@dataclass(frozen=True)
class _Collator:
    """The shared work, as a `collate_fn`. In `map` it would also run on the rows that a rank then skips."""

    work: Work

    def rows(self, examples: Iterable[dict[str, Any]]) -> Batch:
        work, schema = self.work, self.work.schema
        return work.collate([work.process(_to_row(schema, example)) for example in examples])

    def columns(self, columns: Mapping[str, Sequence[Any]]) -> Batch:
        return self.rows(dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

    def table(self, table: Any) -> Batch:
        name = self.work.schema.payload.name
        arrays = [cell.values.to_numpy() for cell in table[name]]
        return self.columns(table.drop_columns(name).to_pydict() | {name: arrays})

    def tables(self, tables: Sequence[Any]) -> Batch:
        return self.table(pa.concat_tables(tables))


class _StreamLoader(Epochs):
    def __init__(self, stream: Any, spec: LoaderSpec, options: dict[str, Any]) -> None:
        super().__init__(self._start, close=lambda: end_workers(self.loader))
        self.stream, self.spec = stream, spec
        self.loader: Any = self._loader(options)

    def _loader(self, options: dict[str, Any]) -> Iterable[Batch]:
        return data_loader(self.stream, self.spec, **options)

    def _start(self, epoch: int) -> Any:
        if self.spec.shuffle:  # a new epoch number reorders the shards, even of a stream that is not shuffled
            self.stream.set_epoch(epoch)
        return self.loader


class _StatefulStreamLoader(_StreamLoader):
    """In torchdata's StatefulDataLoader, which gathers the workers' states, as the library's guide has it."""

    state_is_per_rank = True
    _is_restored = False

    def _loader(self, options: dict[str, Any]) -> Any:
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(self.stream, **loader_options(self.spec) | options)

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        super().seek(epoch)
        if state and state["workers"] != self.spec.workers:
            raise UsageError(f"Hugging Face datasets resumes only with the workers={state['workers']} that it had.")
        if state or self._is_restored:  # a stream starts from its loaded state whenever the epoch's number is the same
            end_workers(self.loader)
            self.stream.load_state_dict({})
            self.loader.load_state_dict(state["loader"] if state else {})
        self._is_restored = bool(state)

    def state_dict(self) -> dict[str, Any]:
        return {"workers": self.spec.workers, "loader": self.loader.state_dict()}


def streamed(spec: LoaderSpec) -> Iterable[Batch]:
    knobs = spec.knobs
    stream = _in_place(spec, partial(_load, spec)) if spec.manifest.origin else _own_files(spec)
    whole_shards = spec.world_size == 1 or _shards_deal_evenly(stream.num_shards, spec)
    if spec.shuffle:
        stream = stream.shuffle(spec.seed, None, knobs["shuffle_buffer"], max_buffer_input_shards=knobs["interleave"])
    if spec.world_size > 1:
        stream = split_dataset_by_node(stream, spec.rank, spec.world_size, "shards" if whole_shards else "examples")

    options: dict[str, Any] = {"collate_fn": _Collator(spec.work).rows}
    if _has_long_arrays(spec):
        stream, options = stream.with_format("arrow"), {"collate_fn": _Collator(spec.work).tables}
    elif whole_shards:
        # This halves the library's cost per row. Not when ranks share shards: they would take turns by whole batches.
        stream = stream.batch(spec.batch_size)
        options = {"collate_fn": _Collator(spec.work).columns, "batch_size": None}
    if spec.workers and knobs["spawn_workers"]:
        options["multiprocessing_context"] = "spawn"
    elif spec.workers and spec.location.s3:
        _close_connections()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = knobs["epoch_end_sleep_s"]
    options["worker_init_fn"] = partial(_start_worker, knobs["epoch_end_sleep_s"])
    return (_StatefulStreamLoader if spec.resumable else _StreamLoader)(stream, spec, options)


def mapped(spec: LoaderSpec) -> Iterable[Batch]:
    table = datasets.Dataset.from_file(spec.location.url(ARROW_FILE))
    sampler = EpochSampler(spec, _select(table, spec))
    if _has_long_arrays(spec):
        options = {"sampler": BatchSampler(sampler, spec.batch_size, drop_last=False), "batch_size": None}
        return data_loader(table.with_format("arrow"), spec, collate_fn=_Collator(spec.work).table, **options)
    return data_loader(table, spec, sampler=sampler, collate_fn=_Collator(spec.work).rows)


def _select(table: Any, spec: LoaderSpec) -> Ints:
    """The rows to read. A row's number is its id."""
    labels = spec.manifest.schema.labels
    if labels is None or spec.classes is None or spec.subset is not None:
        return spec.ids()
    classes = frozenset(spec.classes)
    kept = table.select_columns(["id", labels.name]).filter(
        lambda cells: [cell in classes if labels.kind == "int" else not classes.isdisjoint(cell) for cell in cells],
        input_columns=labels.name,
        batched=True,
        keep_in_memory=True,  # or it would write a cache file beside the data
    )
    return np.array(kept["id"][:], np.int64)


def _has_long_arrays(spec: LoaderSpec) -> bool:
    payload = spec.manifest.schema.payload
    return payload.shape == (None,) and spec.manifest.nbytes.mean() >= LONG_ARRAY * np.dtype(payload.dtype).itemsize


def _own_files(spec: LoaderSpec) -> Any:
    stream, knobs = _load(spec), spec.knobs
    if stream.num_shards != (written := sum(key.endswith(".parquet") for key in spec.files)):
        raise FileNotFoundError(f"Expected {written} Parquet files in {spec.location.root}, found {stream.num_shards}")
    has_several_groups = len(spec.manifest) > written * knobs["row_group_size"]
    return stream.reshard() if knobs["reshard"] and has_several_groups else stream


def _load(spec: LoaderSpec, **options: Any) -> Any:
    s3, every = spec.location.s3, f"{glob.escape(spec.location.root)}/*.parquet"
    return datasets.load_dataset(
        "parquet",
        **options or {"data_files": every, "filters": _filters(spec)},  # one listing; each name costs several requests
        split="train",
        streaming=True,
        cache_dir=str(spec.scratch),
        # With its cache, s3fs would fetch 50 MB more at each of Arrow's reads.
        storage_options=s3 and for_s3fs(s3) | {"default_cache_type": "none"},
    )


def _filters(spec: LoaderSpec) -> list[tuple[str, str, list[int]]] | None:
    if spec.classes is None and spec.subset is None:
        return None
    labels = spec.manifest.schema.labels
    if spec.classes and spec.subset is None and labels and labels.kind == "int":
        return [(labels.name, "in", list(spec.classes))]
    return [("id", "in", spec.ids().tolist())]  # a Parquet filter cannot look inside a list of labels


def _shards_deal_evenly(shards: int, spec: LoaderSpec) -> bool:
    if spec.classes is not None:  # a filter may empty any of them
        return False
    return shards % spec.world_size == 0 or shards >= MANY_SHARDS_PER_RANK * spec.world_size


def _close_connections() -> None:
    """A forked worker would try to close inherited connections on an event loop whose thread it does not have."""
    from s3fs import S3FileSystem

    S3FileSystem.clear_instance_cache()
    gc.collect()


def _start_worker(epoch_end_sleep_s: float, worker: int) -> None:
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = epoch_end_sleep_s
    pa.set_cpu_count(1)
    # A worker's state is also loaded into the whole stream, before that is split, which raises IndexError.
    stream: Any = get_worker_info().dataset  # type: ignore[union-attr]
    prepare = stream._prepare_ex_iterable_for_iteration

    def prepare_without_state() -> Any:
        with patched(stream, "_starting_state_dict", None):
            return prepare()

    stream._prepare_ex_iterable_for_iteration = prepare_without_state


# A user's own Parquet files as a stream. The library reads them; their rows have no ids, so those are added.

_FEATURES = datasets.Features(
    {"id": datasets.Value("int64"), "image": datasets.Image(decode=False), "label": datasets.Value("int64")}
)
_SCHEMA = _FEATURES.arrow_schema
_UNWANTED = -1


def _in_place(spec: LoaderSpec, load: Callable[..., Any]) -> Any:
    origin, filters = spec.manifest.origin, None
    assert origin is not None
    if spec.classes is not None and spec.subset is None and origin.label_column:
        if origin.has_gaps:
            raise Unsupported("In place, its filter cannot also leave out bad rows or another split: make a copy.")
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
    numbered = _TablesWithIds(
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
class _TablesWithIds:
    """Wraps the library's reader of tables. Rows beyond the last id lie past `dataset.samples`, and are left out."""

    read: Callable[..., Iterator[tuple[Any, pa.Table]]]
    ids: dict[str, dict[int, Ints]]
    column: str
    labels: Ints

    def __deepcopy__(self, memo: object) -> "_TablesWithIds":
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
