"""Hub 2.8.5, the last release before it became Deep Lake: chunked tensors, read through `Dataset.pytorch()`."""

import io
import random
from collections.abc import Iterable, Sequence
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Batch, Field, Ints, Work
from loaderbench.loaders.adapter import Knobs, LoaderSpec, Package, Support
from loaderbench.loaders.shared.credentials import as_in_boto3, refuse_special_access
from loaderbench.loaders.shared.epochs import Epochs
from loaderbench.loaders.shared.formats import ShardedAdapter, positions
from loaderbench.loaders.shared.patches import ranks_as_in

PREFETCH = 2  # DataLoader's default, which Hub gives no way to change
_BOX_BYTES = np.dtype(object).itemsize


class Hub(ShardedAdapter):
    package = Package(
        "hub",
        modules=("hub", "hub.integrations.pytorch.dataset"),
        requirements=("hub==2.8.5", "numpy==1.26.4", "numcodecs==0.15.1", "humbug==0.3.2", "pathos==0.3.5"),
        isolated=True,
        environment={"BUGGER_OFF": "true"},
        calls_home=True,
    )
    supports = Support(filter="scan")
    format = "hub-2"
    shard_mb = 4  # Hub's own

    def write_shards(self, data: Prepared, shards: list[Ints], folder: Path, knobs: Knobs) -> None:
        import hub
        from hub.constants import DEFAULT_MAX_CHUNK_SIZE

        schema = data.manifest.schema
        # Hub cuts by bytes, at half the maximum. A chunk past its default would not stay in a reader's cache.
        chunk_bytes = min(
            DEFAULT_MAX_CHUNK_SIZE, 2 * (knobs["shard_size"] or len(shards[0])) * ceil(data.manifest.nbytes.mean())
        )
        payloads: dict[str, Any] = {"max_chunk_size": chunk_bytes, "tiling_threshold": -1}  # tiling would re-encode
        if schema.payload.media == "image":
            payloads |= {"htype": "image", "sample_compression": "jpeg", "create_sample_info_tensor": False}
        else:
            payloads |= {"htype": "generic", "dtype": schema.payload.dtype or "uint8"}
        with hub.empty(str(folder), verbose=False) as dataset:
            for field in schema.fields:
                htype = "class_label" if field == schema.labels else "generic"
                numbers = {"htype": htype, "dtype": field.dtype or ("uint8" if field.kind == "bytes" else "int64")}
                dataset.create_tensor(field.name, **(payloads if field == schema.payload else numbers))
            for row in map(data.row, np.concatenate(shards).tolist()):
                dataset.append({field.name: _to_tensor(field, row[field.name]) for field in schema.fields})

    def open(self, spec: LoaderSpec) -> Iterable[Any]:
        refuse_special_access("Hub", spec.location.s3)
        if not len(spec.ids()):
            return ()
        return Epochs(partial(self._seeded, spec)) if spec.resumable else self._loader(spec)

    def _seeded(self, spec: LoaderSpec, epoch: int) -> Iterable[Any]:
        """Hub has no seed and no epochs, so a script that seeds Python would repeat its first order on a restart."""
        users = random.getstate()
        random.seed(f"{spec.seed} {epoch}")
        try:
            return self._loader(spec)
        finally:
            random.setstate(users)

    def _loader(self, spec: LoaderSpec) -> Iterable[Any]:
        from hub.constants import MB

        with ranks_as_in(spec):
            loader: Iterable[Any] = _view(spec).pytorch(
                transform=partial(_decode, spec.work),
                tobytes=[spec.manifest.schema.payload.name],
                num_workers=spec.workers,
                batch_size=spec.batch_size,
                collate_fn=partial(_collate, spec.work),
                pin_memory=spec.pin_memory,
                shuffle=spec.shuffle,
                buffer_size=spec.knobs["shuffle_buffer"] * _BOX_BYTES / MB,
                return_index=False,
            )
        return loader

    def queue_depth(self, workers: int, batch_size: int, knobs: Knobs) -> int:
        return workers * PREFETCH + ceil(int(knobs["shuffle_buffer"]) / batch_size) if workers else 0

    def evening_out(self, spec: LoaderSpec) -> tuple[int, int]:
        return len(spec.ids()) % spec.world_size, 0


def _image(encoded: bytes) -> Any:
    from hub.core.sample import Sample

    image = Image.open(io.BytesIO(encoded))
    shape = image.height, image.width, len(image.getbands())
    # A PNG is declared as JPEG too, or Hub would re-encode it to the tensor's one compression.
    return Sample(buffer=encoded, compression="jpeg", shape=shape, dtype="uint8")


def _view(spec: LoaderSpec) -> Any:
    import hub

    s3 = spec.location.s3
    creds = as_in_boto3(s3, "aws_region") if s3 else None
    if creds and s3 and s3.renews and s3.profile:
        creds["profile_name"] = s3.profile
    dataset = hub.load(spec.location.root, read_only=True, creds=creds, verbose=False)
    if spec.subset is not None:
        view = dataset[positions(spec).tolist()]  # ascending, or Hub would read each sample on its own
    elif spec.classes is not None and (labels := spec.manifest.schema.labels):
        query = " or ".join(f"{labels.name}.contains({label})" for label in spec.classes)
        view = dataset.filter(query, progressbar=False)
    else:
        return dataset
    rows = view.index.values[0]
    rows.value = list(rows.value)  # Hub shuffles a view's rows in place, but keeps them in a tuple
    return view


def _to_tensor(field: Field, value: Any) -> Any:
    if field.kind != "bytes":
        return value
    return _image(value) if field.media == "image" else np.frombuffer(value, np.uint8)


def _from_tensor(field: Field, value: Any) -> Any:
    if isinstance(value, bytes):
        return field.from_bytes(value)
    if field.kind == "array":
        return field.as_array(value)
    return int(value[0]) if field.kind == "int" else bytes(value)


def _decode(work: Work, stored: dict[str, Any]) -> dict[str, Any]:
    """Hub limits its shuffle buffer in bytes. Boxed in an object array, every sample weighs the same, so it counts."""
    box = np.empty(1, object)
    box[0] = work.process({field.name: _from_tensor(field, stored[field.name]) for field in work.schema.fields})
    return {"box": box}


def _collate(work: Work, boxed: Sequence[dict[str, Any]]) -> Batch:
    return work.collate([each["box"][0] for each in boxed])
