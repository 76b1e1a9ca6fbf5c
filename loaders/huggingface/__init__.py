"""Hugging Face datasets in PyTorch's DataLoader: a mapped Arrow file on a disk, or else a stream of Parquet files."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints
from loaderbench.errors import Unavailable, Unsupported
from loaderbench.loaders.adapter import Keys, Knobs, LoaderSpec, Package, Resume, Support
from loaderbench.loaders.shared.formats import ShardedAdapter


class HuggingFace(ShardedAdapter):
    package = Package(
        "datasets",
        modules=("datasets", "s3fs"),
        requirements=(
            "datasets==5.2.0",
            "huggingface-hub==2.8.0",
            "pyarrow==27.0.0",
            "s3fs==2026.9.0",
            "aiobotocore==3.10.0",
        ),
        environment={
            "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
            "HF_DATASETS_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        },
    )
    supports = Support(filter="query", resume="exact", in_place="parquet")
    positive_knobs = ("row_group_size", "shuffle_buffer", "interleave")
    format = "huggingface"
    format_knobs = ("shard_size", "row_group_size")

    def normalise(self, keys: Keys) -> Keys:
        in_place, streaming = keys.get("dataset.in_place"), keys["loader.streaming"]
        if streaming is None:
            streaming = bool(in_place) or keys["storage"] != "local"
        if streaming and not in_place:
            return {"loader.streaming": True}
        # No shards are cut. In place, the value only keeps the id that stored results have.
        return {"loader.streaming": streaming, "loader.shard_size": 1000 if in_place else None, "loader.shard_mb": None}

    def layout(self, keys: Keys, nbytes: int) -> Knobs:
        return super().layout(keys, nbytes) if keys["loader.streaming"] else {"arrow": True}

    def shuffle_buffer(self, workers: int, knobs: Knobs) -> int:
        return max(workers, 1) * int(knobs["shuffle_buffer"]) if knobs["streaming"] else 0

    def resume(self, spec: LoaderSpec) -> Resume:
        return "lossy" if spec.knobs["streaming"] and spec.shuffle else "exact"  # its state leaves out the buffer

    def write_shards(self, data: Prepared, shards: list[Ints], folder: Path, knobs: Knobs) -> None:
        from loaderbench.loaders.huggingface.loader import write_arrow, write_parquet

        if knobs.get("arrow"):
            write_arrow(data, folder, knobs["row_group_size"])
        else:
            write_parquet(data, shards, folder, knobs["row_group_size"])

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        if find_spec("datasets.distributed") is None:
            raise Unavailable("Another `datasets` on sys.path hides Hugging Face's: run Python with -P or elsewhere.")
        from loaderbench.loaders.huggingface.loader import mapped, streamed

        if spec.location.s3 and not spec.knobs["streaming"]:
            raise Unsupported(
                "With loader.streaming=false it maps a local file, so it would download everything first."
            )
        if spec.manifest.origin and not spec.knobs["streaming"]:
            raise Unsupported("With loader.streaming=false it would copy everything first, which in place rules out.")
        if not len(spec.ids()):
            return ()
        return streamed(spec) if spec.knobs["streaming"] else mapped(spec)
