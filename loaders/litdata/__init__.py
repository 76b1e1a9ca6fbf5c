"""Lightning's LitData: binary chunks, mapped in place or downloaded ahead of the reader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints
from loaderbench.errors import Unsupported, UsageError
from loaderbench.loaders.adapter import Keys, Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.credentials import refuse_special_access
from loaderbench.loaders.shared.formats import ShardedAdapter
from loaderbench.loaders.shared.own_operators import may_default_to_own_decoder
from loaderbench.loaders.shared.torch_loader import loader_options


class LitData(ShardedAdapter):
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
    format = "litdata-2"

    def normalise(self, keys: Keys) -> Keys:
        if keys["decoder"] == "native" or may_default_to_own_decoder(keys):
            return {"decoder": "native"}
        return {"loader.item_shuffle_window": 256} if keys["loader.item_shuffle_window"] is None else {}

    def check(self, knobs: Knobs) -> None:
        super().check(knobs)
        if type(window := knobs["item_shuffle_window"] or 0) is not int or window < 0:
            raise UsageError(f"loader.item_shuffle_window must be a whole number from 0 on, not {window!r}.")

    def layout(self, keys: Keys, nbytes: int) -> Knobs:
        return {**super().layout(keys, nbytes), **({"native": True} if keys["decoder"] == "native" else {})}

    def write_shards(self, data: Prepared, shards: list[Ints], folder: Path, knobs: Knobs) -> None:
        from loaderbench.loaders.litdata.loader import write_chunks

        write_chunks(data, shards, folder, typed_images=knobs.get("native", False))

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        from loaderbench.loaders.litdata.loader import LitDataLoader, open_dataset

        refuse_special_access("LitData", spec.location.s3)
        count = len(spec.ids())
        if spec.world_size > 1 and count < spec.world_size * spec.batch_size:
            raise Unsupported(
                f"LitData gives ranks whole batches only, and {count} samples do not make one batch of "
                f"{spec.batch_size} for each of {spec.world_size} ranks: lower batch_size."
            )
        if not count:
            return ()
        loader: Iterable[Any] = LitDataLoader(open_dataset(spec), **loader_options(spec))
        return loader

    def decoder(self, spec: LoaderSpec) -> str:
        return "litdata" if spec.work.decoder == "native" else spec.work.decoder

    def evening_out(self, spec: LoaderSpec) -> tuple[int, int]:
        return (len(spec.ids()) % (spec.world_size * spec.batch_size) if spec.world_size > 1 else 0), 0
