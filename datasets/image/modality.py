"""Images, as the harness sees them."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from loaderbench.datasets import catalog
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.image.manifest import ImageManifest
from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.shrunk import shrunk
from loaderbench.datasets.image.sources.source import ImageSource
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.modality import Case, Footprint, Modality
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Row, Schema, Work
from loaderbench.datasets.sources.source import Forecast
from loaderbench.errors import Unsupported, UsageError

MIXED_SIZE = Size(224, 224)
_STORED_MARGIN = 256 / 224  # as ImageNet is usually stored
_TASKS = {"model=resnet18": "classification", "model=fasterrcnn": "detection", "transform=imagenet": "classification"}

# For the conformance cases. 101 samples in batches of 8 and shards of 17: nothing divides.
_NOISE = {"dataset": "random", "dataset.samples": 101, "dataset.image_size": 32}
_BOXES = {"dataset": "random_boxes", "dataset.samples": 101}
_SOME_NOISE = _NOISE | {"filter": ["0", "3", "4", "7", "13", "15", "18"]}
_SOME_BOXES = _BOXES | {"filter": "paper"}
_ONE_SHARD = {"loader.shard_size": 1000}
_LEFT_MIDWAY = {"protocol": "cutoff", "protocol.batches": 3, "loader.jit_cache": False}


class Images(Modality):
    unit = samples = "images"
    decoders, transforms = ("pil", "torchcodec", "turbojpeg", "native"), ("paper", "imagenet", "none", "custom")
    models, can_rect = ("resnet18", "fasterrcnn"), True
    remedies = (("smaller images",), ("cheaper transforms", "images stored at their final size"))
    optimisations = ("normalize=device", "reduced_decode=true", "decoder=native")
    manifest = ImageManifest

    def work(self, config: "Config", manifest: Manifest) -> Work:
        from loaderbench.datasets.image.work import ImageWork

        return ImageWork(
            task=cast(ImageManifest, manifest).task,
            size=image_size(config.dataset.name, config.dataset.knobs, manifest),
            transform=config.transform.name,
            decoder=config.decoder,
            augment=config.phase == "train",
            rect=config.rect,
            factory=config.transform.knobs.get("factory"),
            finishes_on_device=config.normalize == "device",
            reduced_decode=bool(config.reduced_decode),
        )

    def audit(self) -> "type[ContentAudit]":
        from loaderbench.datasets.image.audit import ImageAudit

        return ImageAudit

    def conformance_cases(self, part: str, folder: Path) -> list[Case]:
        return _conformance_cases(part, folder)

    def rows(
        self, schema: Schema, classes: Sequence[str], records: Iterable[Record], fingerprint: Callable[[bytes], None]
    ) -> Iterator[Row]:
        """Stored results carry these fingerprints, so neither what is hashed nor its order may change."""
        fingerprint(json.dumps([schema.task, list(classes)]).encode())
        boxes, box_labels = bytearray(), bytearray()
        for record in records:
            facts = {"label": record.label, "width": record.width, "height": record.height}
            is_png = record.format == "png"
            fingerprint(bytes(array("q", [*facts.values(), len(record.image), is_png, len(record.boxes)])))
            fingerprint(record.image)
            boxes += record.boxes.astype(np.float32).tobytes()
            box_labels += record.box_labels.astype(np.int64).tobytes()
            yield {field.name: getattr(record, field.name) for field in schema.fields} | facts | {"suffix": is_png}
        fingerprint(bytes(boxes + box_labels))

    def check(self, config: "Config", manifest: Manifest) -> None:
        schema = manifest.schema
        for choice in (f"model={config.model.name}", f"transform={config.transform.name}"):
            if (task := _TASKS.get(choice, schema.task)) != schema.task:
                raise UsageError(f"{choice} is for {task}, and dataset={config.dataset.name} is for {schema.task}.")

    def require_optimisations(self, config: "Config", manifest: Manifest) -> None:
        if (side := config.dataset.knobs.get("short_side")) and "short_side" not in manifest.metadata:
            why = "in place no copy is made" if manifest.origin else "no image is larger"
            raise Unsupported(f"dataset.short_side={side} would do nothing: {why}.")
        if config.transform.name == "custom" and (config.normalize or config.reduced_decode):
            optimisation = "normalize=device" if config.normalize else "reduced_decode=true"
            raise Unsupported(f"A custom transform resizes and converts by itself, so {optimisation} cannot act on it.")
        if config.reduced_decode and config.decoder != "pil":
            raise Unsupported(f"decoder={config.decoder} cannot decode at a reduced size: that takes decoder=pil.")
        if config.reduced_decode and not _can_be_reduced(config, cast(ImageManifest, manifest)):
            raise Unsupported("reduced_decode=true would do nothing: no JPEG is twice the size at which it is used.")
        if config.decoder == "turbojpeg" and cast(ImageManifest, manifest).is_png.all():
            raise Unsupported("decoder=turbojpeg would do nothing: no image is a JPEG.")

    def pixel_optimisations(self, config: "Config", manifest: Manifest) -> list[dict[str, Any]]:
        optimisations: list[dict[str, Any]] = [
            {"reduced_decode": True} | ({} if config.decoder == "pil" else {"decoder": "pil"})
        ]
        knobs = config.dataset.knobs
        if "short_side" in knobs and (config.transform.name != "custom" or knobs.get("image_size")):
            side = max(image_size(config.dataset.name, knobs, manifest))
            optimisations.append({"dataset.short_side": round(side * _STORED_MARGIN)})
        return optimisations

    def stored_as(self, data: Prepared, knobs: Mapping[str, Any], made_from: dict[str, Any]) -> Prepared:
        side = knobs.get("short_side")
        return shrunk(data, side, made_from) if side and not data.manifest.origin else data

    def footprint(self, config: "Config", manifest: Manifest | None) -> Footprint | None:
        if config.transform.name == "custom":  # it chooses the size and the type
            return None
        height, width = image_size(config.dataset.name, config.dataset.knobs, manifest)
        pixel_bytes = 3 if config.normalize else 3 * 4  # RGB, as uint8 or float32
        return Footprint(height * width * pixel_bytes, f"images of {width}×{height}", "dataset.image_size")

    def costs(self, config: "Config", data: Forecast) -> tuple[float, float]:
        step_s = 0.02 + 4e-6 * data.extent**2 if config.model.name == "resnet18" else 1.0
        return 2.5e-4 + 4e-8 * data.nbytes / data.samples, step_s

    def objective(self, schema: Schema) -> "Objective":
        from loaderbench.datasets.image.models import Classification, Detection

        return Detection() if schema.task == "detection" else Classification()


def image_size(name: str, knobs: Mapping[str, Any], manifest: Manifest | None) -> Size:
    """The size of the images in a batch. It makes no source, since a trial's host may lack `dataset.path`."""
    if side := knobs.get("image_size") or cast(type[ImageSource], catalog.kind(name)).default_side:
        return Size(side, side)
    return (isinstance(manifest, ImageManifest) and manifest.common_size) or MIXED_SIZE


def _can_be_reduced(config: "Config", manifest: ImageManifest) -> bool:
    """In place, this goes by the images that were checked."""
    size = image_size(config.dataset.name, config.dataset.knobs, manifest)
    tall, wide = manifest.heights >= 2 * size.height, manifest.widths >= 2 * size.width
    is_large = tall | wide if config.rect else tall & wide
    return bool(np.any(is_large if manifest.origin else is_large & ~manifest.is_png))


def _conformance_cases(part: str, folder: Path) -> list[Case]:
    """The configurations of images that every adapter must get right."""
    mixed = {"dataset": "folder", "dataset.image_size": 40}
    small = mixed | {"dataset.path": folder / "jpeg", "dataset.image_size": 20}
    return {
        "basics": lambda: [
            Case(data | {"workers": workers})
            for data in (_NOISE, _SOME_NOISE, _BOXES, _SOME_BOXES)
            for workers in (0, 2)
        ],
        "corners": lambda: [
            Case(
                mixed | {"dataset.path": _varied_images(folder / "jpeg", ["jpeg"]), "loader.persistent_workers": False}
            ),
            Case(mixed | {"dataset.path": _varied_images(folder / "mixed", ["jpeg", "png"]), "shuffle": False}),
            Case(mixed | {"dataset.path": folder / "jpeg", "transform": "imagenet"}, may_decline=True),
            Case(small | {"normalize": "device", "dataset.short_side": 24, "workers": 1}),
            Case(small | {"reduced_decode": True, "workers": 0}),
            Case(mixed | {"dataset.path": folder / "mixed", "decoder": "native"}),
            Case(_BOXES | {"decoder": "native", "normalize": "device", "workers": 0}),
            Case(_NOISE | {"dataset.samples": 3}),
            Case(_NOISE | _ONE_SHARD),
            Case(_NOISE | _LEFT_MIDWAY, "run"),
        ],
        "ranks": lambda: [
            Case(_SOME_NOISE | {"ranks": 2}),
            Case(_BOXES | {"ranks": 3, "workers": 0}),
            Case(_NOISE | _ONE_SHARD | {"ranks": 2}),
            Case(_NOISE | {"ranks": 3, "workers": 1}, "run"),
            Case(_SOME_NOISE | {"ranks": 3, "workers": 1, "phase": "eval", "batch_size": 20}),  # a rank gets nothing
            Case(_BOXES | {"ranks": 2, "phase": "eval", "rect": True}, may_decline=True),
        ],
        "remote": lambda: [
            # More objects than one listing returns.
            Case(_NOISE | {"storage": "minio", "dataset.samples": 1013, "loader.shard_size": 1, "transform": "none"}),
            Case(_SOME_BOXES | {"storage": "minio", "workers": 0}),
            Case(_SOME_NOISE | {"storage": "minio", "ranks": 2, "workers": 1}),
        ],
    }[part]()


def _varied_images(root: Path, formats: Sequence[str]) -> Path:
    """Smooth pictures of many sizes, some of them grey."""
    if not root.is_dir():
        for index in range(43):
            corners = np.random.default_rng(index).integers(0, 256, (3, 3, 3), dtype=np.uint8)
            image = Image.fromarray(corners).resize(
                (30 + index % 7 * 9, 30 + index % 5 * 13), Image.Resampling.BILINEAR
            )
            path = root / f"class-{index % 3}" / f"{index}.{formats[index % len(formats)]}"
            path.parent.mkdir(parents=True, exist_ok=True)
            (image if index % 5 else image.convert("L")).save(path, quality=95)
    return root


if TYPE_CHECKING:
    from loaderbench.datasets.audit import ContentAudit
    from loaderbench.datasets.objective import Objective
    from loaderbench.settings import Config
