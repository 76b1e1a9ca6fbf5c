"""`dataset.short_side`: a second copy of prepared images, in which the larger ones are scaled down."""

import io
import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin

from loaderbench.console import progress
from loaderbench.datasets.cache import build_intact, digest, require_space
from loaderbench.datasets.image import geometry
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.image.manifest import ImageManifest
from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.sources.images import QUALITY, encode
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.prepared import Prepared, write_prepared

_ORIGINAL = "original.json"  # not in the manifest, since the fingerprint must not depend on where the data lies


def shrunk(data: Prepared, short_side: int, made_from: dict[str, Any]) -> Prepared:
    """Its folder lies beside that of `data`. It is `data` itself if no image is larger."""
    manifest = data.manifest
    assert isinstance(manifest, ImageManifest)
    scales = np.minimum(1, short_side / np.minimum(manifest.heights, manifest.widths))
    if scales.min() == 1:
        return data

    def build(folder: Path) -> None:
        nbytes = int((manifest.nbytes * scales).sum())  # more than by area, since detail gets denser
        require_space(folder, nbytes, f"A copy at dataset.short_side={short_side}", "lower dataset.samples")
        originals = (manifest.record(id, data.payload(id)) for id in range(len(data)))
        records = parallel_map(partial(_shrink, short_side), originals, lambda record: len(record.image))
        metadata = {**manifest.metadata, "short_side": short_side, "common_size": manifest.common_size}
        with closing(records), progress(f"Storing images at {short_side} px", len(data)) as advance:

            def counted(record: Record) -> Record:
                advance(1)
                return record

            write_prepared(folder, manifest.schema, manifest.classes, map(counted, records), metadata)
        (folder / _ORIGINAL).write_text(json.dumps(data.folder.name), encoding="utf-8")

    folder = data.folder.with_name(
        f"{made_from['dataset']}-{digest(data.folder.name, manifest.fingerprint, short_side)}"
    )
    build_intact(folder, build, made_from | {"original": data.folder.name})
    return Prepared.open(folder)


def original_of(data: Prepared) -> Prepared:
    """The images as the source has them."""
    if "short_side" not in data.manifest.metadata:
        return data
    return Prepared.open(data.folder.with_name(json.loads((data.folder / _ORIGINAL).read_text(encoding="utf-8"))))


def _shrink(short_side: int, record: Record) -> Record:
    own = Size(record.height, record.width)
    if min(own) <= short_side:
        return record
    size = Size(*(round(side * short_side / min(own)) for side in own))
    image = Image.open(io.BytesIO(record.image))
    options = {"quality": QUALITY, "subsampling": max(0, JpegImagePlugin.get_sampling(image))}
    resized = image.resize(size[::-1], Image.Resampling.BILINEAR)
    encoded = encode(resized, "jpeg", **options) if record.format == "jpeg" else encode(resized, "png")
    boxes = geometry.move_boxes(record.boxes, geometry.whole(own), size, flip=False)
    return replace(record, image=encoded, height=size.height, width=size.width, boxes=boxes)
