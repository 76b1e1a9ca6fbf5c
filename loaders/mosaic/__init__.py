"""MosaicML Streaming: MDS shards, fetched ahead into a local cache and read from there sample by sample."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints
from loaderbench.errors import unknown
from loaderbench.loaders.adapter import Keys, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.formats import ShardedAdapter

SHUFFLES = ("py1e", "py1br", "py1s", "py2s", "naive")


class Mosaic(ShardedAdapter):
    package = Package(
        "mosaicml-streaming",
        modules=("streaming",),
        # What it imports. Its full list adds the clients of Azure, Google Cloud, Oracle Cloud and SFTP.
        requirements=(
            "numpy==2.1.3",
            "transformers==4.57.6",
            "brotli==1.2.0",
            "catalogue==2.0.10",
            "python-snappy==0.7.3",
            "xxhash==3.6.0",
            "zstd==1.5.7.2",
        ),
        without_dependencies=("mosaicml-streaming==0.13.0",),
        isolated=True,
        environment={"HF_HUB_OFFLINE": "1"},
    )
    supports = Support(filter="index", resume="exact", caches_downloads=True)
    positive_knobs = ("shuffle_buffer", "predownload")
    format = "mds-2"

    def check(self, knobs: Knobs) -> None:
        super().check(knobs)
        if knobs["shuffle_algo"] not in SHUFFLES:
            raise unknown("loader.shuffle_algo", knobs["shuffle_algo"], SHUFFLES)

    def layout(self, keys: Keys, nbytes: int) -> Knobs:
        # Its own shuffle mixes all shards, and a rank's workers read the same ones. So neither bears on the copy, and
        # a checkpoint stays valid with other workers.
        return super().layout({**keys, "workers": 0, "shuffle": False}, nbytes)

    def write_shards(self, data: Prepared, shards: list[Ints], folder: Path, knobs: Knobs) -> None:
        from streaming import MDSWriter

        schema = data.manifest.schema
        columns = {field.name: "int" if field.kind == "int" else "bytes" for field in schema.fields}
        # Its own encoding of arrays refuses an empty one, so any that may be empty are stored as bytes.
        if schema.payload.kind == "array" and data.manifest.nbytes.all():
            columns[schema.payload.name] = f"ndarray:{schema.payload.dtype}"
        arrays = [field for field in schema.fields if field.kind == "array" and columns[field.name] == "bytes"]
        with MDSWriter(out=str(folder), columns=columns, size_limit="64mb" if knobs["shard_size"] else None) as writer:
            for ids in shards:
                for row in map(data.row, ids.tolist()):
                    writer.write({**row, **{field.name: field.to_bytes(row[field.name]) for field in arrays}})
                writer.flush_shard()  # by itself it cuts only by bytes
                writer._reset_cache()

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        from loaderbench.loaders.mosaic.loader import MosaicDataset, MosaicLoader

        if not len(spec.ids()):
            return ()
        return MosaicLoader(MosaicDataset(spec), spec)

    def evening_out(self, spec: LoaderSpec) -> tuple[int, int]:
        return 0, -len(spec.ids()) % spec.world_size
