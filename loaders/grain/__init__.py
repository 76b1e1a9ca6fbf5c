"""Google's Grain over ArrayRecord files, which it reads by index in spawned workers."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.adapter import Adapter, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.records import to_record


class Grain(Adapter):
    package = Package(
        "grain",
        modules=("grain",),
        requirements=("grain==0.2.19", "array-record==0.10.0"),
    )
    # ArrayRecord reads local files and Google Cloud Storage, and no S3.
    supports = Support(filter="index", remote=False, ordered=True, resume="exact")
    format = "arrayrecord"
    format_knobs = ("shard_size",)

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        size = knobs["shard_size"]
        for number, start in enumerate(range(0, len(data), size)):
            # One record to a group is what it asks for random access.
            path = str(folder / f"{number:07d}.array_record")
            with closing(ArrayRecordWriter(path, "group_size:1,uncompressed")) as writer:
                for id in range(start, min(start + size, len(data))):
                    writer.write(to_record(data.manifest.schema, data.row(id)))

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        from loaderbench.loaders.grain.loader import RankLoader

        return RankLoader(spec)

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        # A worker's queue and the thread that empties it each hold `prefetch` batches, and one more in hand.
        return workers * (2 * int(knobs["prefetch"]) + 2 if knobs["spawn_workers"] else int(knobs["prefetch"]) + 1)
