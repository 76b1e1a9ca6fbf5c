"""Squirrel: gzipped MessagePack shards, read in sequence by the workers of PyTorch's DataLoader."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints
from loaderbench.loaders.adapter import Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.credentials import for_s3fs
from loaderbench.loaders.shared.formats import ShardedAdapter

if TYPE_CHECKING:
    from loaderbench.loaders.shared.shards import RowFilter, ShardAssignment


class Squirrel(ShardedAdapter):
    package = Package(
        "squirrel-core",
        modules=("squirrel.driver", "s3fs"),
        # boto3 is here because s3fs may lower botocore, and the two must match.
        requirements=(
            "squirrel-core==0.20.2",
            "pandas==2.3.3",
            "urllib3==1.26.20",
            "s3fs==2026.9.0",
            "boto3==1.43.117",
        ),
        isolated=True,
    )
    supports = Support(filter="scan")
    format = "squirrel-2"

    def shuffle_buffer(self, workers: int, knobs: Knobs) -> int:
        return max(workers, 1) * int(knobs["shuffle_buffer"])

    def write_shards(self, data: Prepared, shards: list[Ints], folder: Path, knobs: Knobs) -> None:
        from squirrel.driver import MessagepackDriver

        store = MessagepackDriver(str(folder)).store
        for number, ids in enumerate(shards):
            store.set([data.row(id) for id in ids.tolist()], key=f"{number:07d}")

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        from loaderbench.loaders.shared.shards import ShardStream

        keys = [key.removesuffix(".gz") for key in spec.files if key.endswith(".gz")]
        return ShardStream(spec, keys, _samples).loader()


def _samples(spec: LoaderSpec, assignment: "ShardAssignment", row_filter: "RowFilter", seed: str) -> Any:
    from squirrel.driver import MessagepackDriver

    # Made here, in the worker: s3fs does not survive a fork.
    access = spec.location.s3
    driver = MessagepackDriver(spec.location.root, storage_options=for_s3fs(access) if access else {})
    # Threads would fetch nothing ahead, since the store hands them a shard as a lazy generator.
    rows = driver.get_iter(keys_iterable=assignment.shards, max_workers=1)
    if not row_filter.keeps_all:
        rows = rows.filter(row_filter.keeps)
    rows = rows.to(assignment.take)
    if spec.shuffle:
        rows = rows.shuffle(spec.knobs["shuffle_buffer"], seed=seed)
    return rows.map(spec.work.process)
