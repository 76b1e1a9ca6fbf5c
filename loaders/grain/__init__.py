"""Google's Grain over ArrayRecord files, which it reads by index in spawned workers."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.adapter import Adapter, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.formats import cut, to_record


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

        for number, ids in enumerate(cut(np.arange(len(data)), knobs["shard_size"])):
            # Grain's guide asks for one record to a group, for random access.
            path = str(folder / f"{number:07d}.array_record")
            with closing(ArrayRecordWriter(path, "group_size:1,uncompressed")) as writer:
                for id in ids.tolist():
                    writer.write(to_record(data.manifest.schema, data.row(id)))

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        from loaderbench.loaders.grain.loader import GrainLoader

        return GrainLoader(spec)

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        # A worker's queue and the thread that empties it each hold `prefetch` batches, and one more in hand.
        each = 2 * int(knobs["prefetch"]) + 2 if knobs["spawn_workers"] else int(knobs["prefetch"]) + 1
        return workers * each + 2 * bool(workers)  # the thread that pins holds two more
