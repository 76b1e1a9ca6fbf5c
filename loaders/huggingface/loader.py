"""The two ways in which Hugging Face datasets reads Parquet: as a stream, or through a memory-mapped Arrow copy."""

import gc
import glob
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow
from datasets.distributed import split_dataset_by_node
from torch.utils.data import BatchSampler, get_worker_info

from loaderbench.datasets.schema import Batch, Work
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import LoaderSpec
from loaderbench.loaders.huggingface.in_place import in_place
from loaderbench.loaders.huggingface.parquet import to_row
from loaderbench.loaders.shared.credentials import for_s3fs
from loaderbench.loaders.shared.epochs import Epochs, end_workers
from loaderbench.loaders.shared.patches import patched
from loaderbench.loaders.shared.torch_loader import EpochSampler, data_loader, loader_options

MANY_SHARDS_PER_RANK = 10  # from here on, one shard more or less hardly matters
LONG_ARRAY = 256  # values. From here on, an Arrow table for each row costs less than a Python list


@dataclass(frozen=True)
class Decode:
    """The shared work, as a `collate_fn`. In `map` it would also run on the rows that a rank then skips."""

    work: Work

    def rows(self, examples: Iterable[dict[str, Any]]) -> Batch:
        work, schema = self.work, self.work.schema
        return work.collate([work.process(to_row(schema, example)) for example in examples])

    def columns(self, columns: Mapping[str, Sequence[Any]]) -> Batch:
        return self.rows(dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

    def table(self, table: Any) -> Batch:
        name = self.work.schema.payload.name
        arrays = [cell.values.to_numpy() for cell in table[name]]
        return self.columns(table.drop_columns(name).to_pydict() | {name: arrays})

    def tables(self, tables: Sequence[Any]) -> Batch:
        return self.table(pyarrow.concat_tables(tables))


class Streaming(Epochs):
    def __init__(self, stream: Any, spec: LoaderSpec, options: dict[str, Any]) -> None:
        super().__init__(self._start)
        self.stream, self.spec = stream, spec
        self.loader: Any = self._loader(options)

    def _loader(self, options: dict[str, Any]) -> Iterable[Batch]:
        return data_loader(self.stream, self.spec, **options)

    def _start(self, epoch: int) -> Any:
        if self.spec.shuffle:  # a new epoch number reorders the shards, even of a stream that is not shuffled
            self.stream.set_epoch(epoch)
        return self.loader


class Resuming(Streaming):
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
    stream = in_place(spec, partial(_load, spec, True)) if spec.manifest.origin else _own_files(spec)
    whole_shards = spec.world_size == 1 or _shards_deal_evenly(stream.num_shards, spec)
    if spec.shuffle:
        stream = stream.shuffle(spec.seed, None, knobs["shuffle_buffer"], max_buffer_input_shards=knobs["interleave"])
    if spec.world_size > 1:
        stream = split_dataset_by_node(stream, spec.rank, spec.world_size, "shards" if whole_shards else "examples")

    options: dict[str, Any] = {"collate_fn": Decode(spec.work).rows}
    if _has_long_arrays(spec):
        stream, options = stream.with_format("arrow"), {"collate_fn": Decode(spec.work).tables}
    elif whole_shards:
        # Halves the library's cost per row. Ranks that take turns would then do so by batch, and some might get none.
        stream = stream.batch(spec.batch_size)
        options = {"collate_fn": Decode(spec.work).columns, "batch_size": None}
    if spec.workers and knobs["spawn_workers"]:
        options["multiprocessing_context"] = "spawn"
    elif spec.workers and spec.location.s3:
        _close_connections()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = knobs["epoch_end_sleep_s"]
    options["worker_init_fn"] = partial(_start_worker, knobs["epoch_end_sleep_s"])
    return (Resuming if spec.resumable else Streaming)(stream, spec, options)


def mapped(spec: LoaderSpec) -> Iterable[Batch]:
    table = _load(spec, streaming=False)
    sampler = EpochSampler(spec, np.arange(len(table)))
    if _has_long_arrays(spec):
        options = {"sampler": BatchSampler(sampler, spec.batch_size, drop_last=False), "batch_size": None}
        return data_loader(table.with_format("arrow"), spec, collate_fn=Decode(spec.work).table, **options)
    return data_loader(table, spec, sampler=sampler, collate_fn=Decode(spec.work).rows)


def _has_long_arrays(spec: LoaderSpec) -> bool:
    payload = spec.manifest.schema.payload
    return payload.shape == (None,) and spec.manifest.nbytes.mean() >= LONG_ARRAY * np.dtype(payload.dtype).itemsize


def _own_files(spec: LoaderSpec) -> Any:
    stream, knobs = _load(spec, streaming=True), spec.knobs
    if stream.num_shards != (written := sum(key.endswith(".parquet") for key in spec.files)):
        raise FileNotFoundError(f"Expected {written} Parquet files in {spec.location.root}, found {stream.num_shards}")
    return stream.reshard() if knobs["reshard"] and knobs["row_group_size"] < knobs["shard_size"] else stream


def _load(spec: LoaderSpec, streaming: bool, **options: Any) -> Any:
    s3, every = spec.location.s3, f"{glob.escape(spec.location.root)}/*.parquet"
    return datasets.load_dataset(
        "parquet",
        **options or {"data_files": every, "filters": _filters(spec)},  # one listing; each name costs several requests
        split="train",
        streaming=streaming,
        cache_dir=str(spec.scratch),
        storage_options=s3
        and for_s3fs(s3) | {"default_cache_type": "none"},  # or each of Arrow's reads gets 50 MB more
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
    """A forked worker would try to close those it inherits, on an event loop whose thread it does not have."""
    from s3fs import S3FileSystem

    S3FileSystem.clear_instance_cache()
    gc.collect()


def _start_worker(epoch_end_sleep_s: float, worker: int) -> None:
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = epoch_end_sleep_s
    pyarrow.set_cpu_count(1)
    # A worker's state is also loaded into the whole stream, before that is split, which raises IndexError.
    stream: Any = get_worker_info().dataset  # type: ignore[union-attr]
    prepare = stream._prepare_ex_iterable_for_iteration

    def prepare_without_state() -> Any:
        with patched(stream, "_starting_state_dict", None):
            return prepare()

    stream._prepare_ex_iterable_for_iteration = prepare_without_state
