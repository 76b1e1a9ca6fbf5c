"""Writing FFCV's file, with the samples' own bytes."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np
from ffcv.fields import BytesField, IntField, JSONField, RGBImageField
from ffcv.memory_allocator import MemoryAllocator
from ffcv.writer import MIN_PAGE_SIZE, DatasetWriter, handle_sample

from loaderbench.datasets.image.decoders import with_pillow
from loaderbench.datasets.image.manifest import ImageManifest
from loaderbench.datasets.image.record import Record
from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.ffcv import needs_pillow
from loaderbench.loaders.shared.records import to_record

FILE = "data.beton"
CUSTOM_FIELDS = {"image": RGBImageField}  # what `EncodedImageField` writes is read by the stock field
ARRAYS = "arrays"  # the field that holds all of a row's arrays, as JSON: FFCV's own arrays have one fixed shape
ROW = "row"  # the only field of data that FFCV has no operations for
COMPRESSED, RAW = 0, 1  # an image's `mode`
_ROOM_FOR_INTS = 1024  # in a record, beside the payload


class EncodedImageField(RGBImageField):  # type: ignore[misc]
    """The stock field takes pixels, and would encode them again."""

    def __init__(self, decodes_png: bool) -> None:
        super().__init__()
        self.decodes_png = decodes_png

    def encode(self, destination: Any, record: Record, malloc: Callable[[int], Any]) -> None:
        is_raw = self.decodes_png and record.format == "png"
        stored = np.asarray(with_pillow(record.image)).ravel() if is_raw else np.frombuffer(record.image, np.uint8)
        destination["mode"] = RAW if is_raw else COMPRESSED
        destination["height"], destination["width"] = record.height, record.width
        destination["data_ptr"], storage = malloc(len(stored))
        storage[:] = stored


def write_rows(data: Prepared, folder: Path) -> None:
    manifest = data.manifest
    records = ([np.frombuffer(to_record(manifest.schema, row), np.uint8)] for row in data.rows())
    _write(folder, {ROW: BytesField()}, records, len(data), _ROOM_FOR_INTS + int(manifest.nbytes.max()))


def write_images(data: Prepared, folder: Path) -> None:
    manifest = cast(ImageManifest, data.manifest)
    decodes_png = not needs_pillow(manifest)
    ints = [field.name for field in manifest.schema.fields if field.kind == "int"]
    arrays = [field.name for field in manifest.schema.fields if field.kind == "array"]

    def values(id: int) -> list[Any]:
        """Those after the image, in the order of the fields."""
        row = manifest.row(id, b"")
        return [row[name] for name in ints] + ([{name: row[name].tolist() for name in arrays}] if arrays else [])

    fields = {"image": EncodedImageField(decodes_png)} | {name: IntField() for name in ints}
    nbytes = np.where(manifest.is_png & decodes_png, 3 * manifest.heights * manifest.widths, manifest.nbytes)
    if arrays:
        fields[ARRAYS] = JSONField()
        nbytes += [len(json.dumps(values(id))) for id in range(len(data))]
    samples = ([manifest.record(id, data.payload(id)), *values(id)] for id in range(len(data)))
    _write(folder, fields, samples, len(data), int(nbytes.max()))


def _write(folder: Path, fields: dict[str, Any], samples: Iterable[list[Any]], count: int, largest: int) -> None:
    """`from_indexed_dataset`, in this process: that method waits for ever for a worker that met a full disk."""
    page_size = max(4 * MIN_PAGE_SIZE, 1 << largest.bit_length())  # FFCV's default, unless a sample would not fit
    writer = DatasetWriter(str(folder / FILE), fields, page_size)
    writer.num_samples = count
    writer.prepare()
    try:
        metadata = np.zeros(count, writer.metadata_type)
        allocator = MemoryAllocator(writer.fname, writer.data_region_start, page_size)
        with allocator:
            for id, sample in enumerate(samples):
                handle_sample(sample, id, metadata.dtype.names, metadata, allocator, fields)
        writer.metadata_sm.buf[:] = metadata.tobytes()
        writer.finalize(allocator.allocations)
    finally:
        writer.metadata_sm.close()
        writer.metadata_sm.unlink()
