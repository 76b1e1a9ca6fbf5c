"""WebDataset: tar shards, read in sequence by the workers of PyTorch's DataLoader."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.adapter import Adapter, Knobs, Support
from loaderbench.loaders.package import Package
from loaderbench.loaders.parts.epochs import Epochs
from loaderbench.loaders.parts.torch_loader import data_loader
from loaderbench.loaders.spec import LoaderSpec


class WebDataset(Adapter):
    package = Package("webdataset", modules=("webdataset",))
    supports = Support(filter="scan")
    positive_knobs = ("shuffle_buffer",)
    format = "webdataset"
    format_knobs = ("shard_size",)

    def shuffle_buffer(self, workers: int, knobs: Knobs) -> int:
        return max(workers, 1) * int(knobs["shuffle_buffer"])

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        from webdataset import TarWriter

        size = knobs["shard_size"]
        # Not ShardWriter, which reads the folder's path as a URL and a format string, and also cuts by bytes.
        for number, start in enumerate(range(0, len(data), size)):
            with (folder / f"{number:07d}.tar").open("wb") as file, TarWriter(file, encoder=False, mtime=0) as tar:
                for id in range(start, min(start + size, len(data))):
                    record = data[id]
                    sample = {"__key__": f"{id:07d}", "png" if record.format == "png" else "jpg": record.image}
                    if data.manifest.task == "classification":
                        sample["cls"] = str(record.label).encode()
                    else:
                        objects = {"boxes": record.boxes.tolist(), "labels": record.box_labels.tolist()}
                        sample["json"] = json.dumps(objects).encode()
                    tar.write(sample)

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        from loaderbench.loaders.parts.webdataset_stream import Batches

        batches = Batches(spec)
        return Epochs.set_on(batches, data_loader(batches, spec, batch_size=None, collate_fn=None))
