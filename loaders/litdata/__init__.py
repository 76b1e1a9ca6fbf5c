"""Lightning's LitData: binary chunks, mapped in place or downloaded ahead of the reader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loaderbench.datasets.prepared import Prepared
from loaderbench.errors import Unsupported
from loaderbench.loaders.adapter import Adapter, Keys, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.litdata import blocks
from loaderbench.loaders.shared.torch_loader import loader_options


class LitData(Adapter):
    package = Package(
        "litdata",
        modules=("litdata",),
        requirements=("litdata==0.2.76", "lightning-utilities==0.15.3", "obstore==0.12.1"),
        environment={
            "LITDATA_DISABLE_VERSION_CHECK": "1",
            "LITDATA_POSIX_MAX_WORKERS": "0",  # or it starts fewer workers than the row says when memory is short
        },
    )
    supports = Support(filter="index", resume="lossy", optimisations=("decoder=native",), caches_downloads=True)
    positive_knobs = ("max_pre_download",)
    order_knobs = ("item_shuffle_window",)
    format, native_format = "litdata-2", "litdata-images-1"
    format_knobs = ("shard_size",)

    def layout(self, keys: Keys, nbytes: int) -> Knobs:
        return {"native": True} if keys["decoder"] == "native" else {}

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        from litdata import Image
        from litdata.streaming import Cache

        # The writer behind optimize(). Used directly it spawns nothing, and a sample's position is its id.
        tokens = blocks.item_loader(data.manifest)
        # For tokens it counts those, not samples.
        size = knobs["shard_size"] * (tokens.state_dict()["block_size"] if tokens else 1)
        chunks = Cache(str(folder), chunk_size=size, item_loader=tokens)
        payload = data.manifest.schema.payload
        for row in data.rows():
            typed = {payload.name: Image(bytes=row[payload.name])} if knobs.get("native") else {}
            chunks[row["id"]] = blocks.to_block(payload, row) if tokens else {**row, **typed}
        chunks.done()
        chunks.merge()

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        from loaderbench.loaders.litdata.stream import Loader, open_stream

        count = len(spec.ids())
        if spec.world_size > 1 and count < spec.world_size * spec.batch_size:
            raise Unsupported(
                f"LitData gives ranks whole batches only, and {count} samples do not make one batch of "
                f"{spec.batch_size} for each of {spec.world_size} ranks: lower batch_size."
            )
        if not count:
            return ()
        loader: Iterable[Any] = Loader(open_stream(spec), **loader_options(spec))
        return loader

    def decoder(self, spec: LoaderSpec) -> str:
        return "litdata" if spec.work.decoder == "native" else spec.work.decoder

    def evening_out(self, spec: LoaderSpec) -> tuple[int, int]:
        return (len(spec.ids()) % (spec.world_size * spec.batch_size) if spec.world_size > 1 else 0), 0
