"""The winner as it is handed to the real job: best.yaml, and the lines that build it without loaderbench."""

from pathlib import Path
from typing import Any

import yaml

from loaderbench.datasets import catalog
from loaderbench.datasets.schema import Schema
from loaderbench.formatting import as_typed, printable
from loaderbench.loaders.adapter import Spec
from loaderbench.results.folder import replacing
from loaderbench.results.grouping import without
from loaderbench.settings import Config
from loaderbench.sweep.support import adapter_of
from loaderbench.trial import environment

BEST = "best.yaml"
_BENCHMARK_ONLY = ("model", "protocol", "network", "barrier", "cache", "storage.count")
_AUGMENTATIONS = {
    "paper": "a random horizontal flip and a random 8×8 cutout, after a centre crop",
    "imagenet": "a random resized crop and a random horizontal flip",
}
_NOTES = {
    ("decoder", "torchcodec"): "Decode with torchcodec, and resize the uint8 tensor.",
    ("decoder", "turbojpeg"): "Decode with simplejpeg.decode_jpeg, and resize the uint8 tensor.",
    ("reduced_decode", True): "Call Pillow's image.draft() with the size that you need, before the image is loaded.",
    ("normalize", "device"): "Return uint8 images, and convert and normalise each batch on the device.",
    ("device_prefetch", True): "Copy each batch to the GPU on a side stream.",
    ("allocator", "retain"): f"Start Python with {' '.join(map('='.join, environment.ENVIRONMENT.items()))}",
}


def write_best(config: Config, schema: Schema | None, data_dir: Path, folder: Path) -> None:
    """`schema` is the data's, or None for a user's own loader."""
    notes = ["For loaderbench.open_loader.", *describe_best(config, schema)]
    comments = "".join(f"# {printable(' '.join(note.split()))}\n" for note in notes)
    keys = for_training(config) | {"data_dir": str(data_dir.resolve())}
    with replacing(folder / BEST) as temporary:
        temporary.write_text(comments + yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")


def for_training(config: Config) -> dict[str, Any]:
    """The configuration's keys, without those that only stood in for the real job or shortened the benchmark."""
    shortcuts = list(_BENCHMARK_ONLY)
    if not catalog.is_generated(config.dataset.name):  # generated data has no other size than this
        shortcuts.append("dataset.samples")
    is_our_minio = config.storage.name == "minio" and not config.storage.knobs.get("endpoint")
    if is_our_minio and adapter_of(config).supports.local:
        shortcuts.append("storage")
    return {key: value for key, value in without(config.keys(), shortcuts).items() if value is not None}


def describe_best(config: Config, schema: Schema | None) -> list[str]:
    """The augmentation that best.yaml applies, and the notable keys that it leaves out."""
    keys, kept = config.keys(), for_training(config)
    usual = {"dataset.samples": None, "model": "none", "storage": "local", "network": "direct", "cache": "warm"}
    changed = (key for key, value in usual.items() if key not in kept and keys.get(key) != value)
    left_out = " ".join(f"{key}={as_typed(keys[key])}" for key in changed)
    sentences = [f"Augmentation: {_augmentation(config, schema)}."]
    return sentences + [f"{BEST} leaves out what only served the benchmark: {left_out}."] * bool(left_out)


def _augmentation(config: Config, schema: Schema | None) -> str:
    transform = config.transform.name
    if schema is None:
        return "only what your own loader does"
    if transform == "custom":
        return f"only what {config.transform.knobs['factory']} does"
    if config.phase == "eval":
        return "none, as phase=eval"
    if schema.modality == "video":
        return "each clip starts at a random frame"
    if transform not in _AUGMENTATIONS:
        return f"none (transform={transform})"
    if schema.task == "detection":
        return f"a random crop that keeps the boxes, and a random horizontal flip (transform={transform})"
    return f"{_AUGMENTATIONS[transform]} (transform={transform})"


def snippet(config: Config) -> str:
    """Empty where the library's adapter has none."""
    spec = Spec(
        batch_size=config.batch_size,
        workers=config.workers,
        world_size=config.ranks,
        seed=config.seed,
        shuffle=config.shuffle,
        device="cuda" if config.gpus else "cpu",
        knobs=config.loader.knobs,
    )
    code = adapter_of(config).snippet(spec)
    keys = config.keys()
    notes = [note for (key, value), note in _NOTES.items() if keys.get(key) == value]
    notes += [f"Store the images at {side} px on the short side."] if (side := keys.get("dataset.short_side")) else []
    return code and "".join(f"# {line}\n" for line in ["The same without loaderbench:", *notes]) + code
