"""Squirrel: gzipped MessagePack shards, read in sequence by the workers of PyTorch's DataLoader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.adapter import Adapter, Knobs, Support
from loaderbench.loaders.package import Package
from loaderbench.loaders.parts.epochs import Epochs
from loaderbench.loaders.parts.torch_loader import data_loader
from loaderbench.loaders.spec import LoaderSpec


class Squirrel(Adapter):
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
    format = "squirrel"
    format_knobs = ("shard_size",)

    def shuffle_buffer(self, workers: int, knobs: Knobs) -> int:
        return max(workers, 1) * int(knobs["shuffle_buffer"])

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        from squirrel.driver import MessagepackDriver

        def row(id: int) -> dict[str, Any]:
            record = data[id]
            if data.manifest.task == "classification":
                return {"id": id, "image": record.image, "label": record.label}
            return {"id": id, "image": record.image, "boxes": record.boxes, "labels": record.box_labels}

        store, size = MessagepackDriver(str(folder)).store, knobs["shard_size"]
        for number, start in enumerate(range(0, len(data), size)):
            store.set([row(id) for id in range(start, min(start + size, len(data)))], key=f"{number:07d}")

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        from loaderbench.loaders.parts.squirrel_stream import Samples

        samples = Samples(spec)
        return Epochs.set_on(samples, data_loader(samples, spec))
