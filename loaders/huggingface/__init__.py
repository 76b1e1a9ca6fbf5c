"""Hugging Face datasets over Parquet files, read through PyTorch's DataLoader."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loaderbench.datasets.prepared import Prepared
from loaderbench.errors import Unavailable, Unsupported
from loaderbench.loaders.adapter import Adapter, Knobs, LoaderSpec, Package, Resume, Support


class HuggingFace(Adapter):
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
    supports = Support(filter="query", resume="lossy", in_place="parquet")
    positive_knobs = ("row_group_size", "shuffle_buffer", "interleave")
    order_knobs = ("streaming", "reshard", "shuffle_buffer", "interleave")
    format = "parquet"
    format_knobs = ("shard_size", "row_group_size")

    def shuffle_buffer(self, workers: int, knobs: Knobs) -> int:
        return max(workers, 1) * int(knobs["shuffle_buffer"]) if knobs["streaming"] else 0

    def resume(self, spec: LoaderSpec) -> Resume:
        return "lossy" if spec.knobs["streaming"] and spec.shuffle else "exact"  # its state leaves out the buffer

    def caution(self, spec: LoaderSpec) -> str | None:
        if not spec.knobs["streaming"] or spec.location.s3 or spec.manifest.origin:
            return None
        return "It streams, where its guide maps an Arrow copy of local data: measure loader.streaming=false too."

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        from loaderbench.loaders.huggingface.parquet import write_parquet

        write_parquet(data, folder, knobs["shard_size"], knobs["row_group_size"])

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        if find_spec("datasets.distributed") is None:
            raise Unavailable("Another `datasets` on sys.path hides Hugging Face's: run Python with -P or elsewhere.")
        from loaderbench.loaders.huggingface.loader import mapped, streamed

        if spec.location.s3 and not spec.knobs["streaming"]:
            raise Unsupported("With loader.streaming=false it would download everything first, then read a local copy.")
        if spec.manifest.origin and not spec.knobs["streaming"]:
            raise Unsupported("With loader.streaming=false it would copy everything first, which in place rules out.")
        if not len(spec.ids()):
            return ()
        return streamed(spec) if spec.knobs["streaming"] else mapped(spec)
