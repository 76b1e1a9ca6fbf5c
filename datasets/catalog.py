"""The datasets by name, and the one way to get any of them prepared.

To add one, subclass `ImageSource` with its keys as fields, add conf/dataset/NAME.yaml, and name the class in `SOURCES`.
image/sources/generated.py has the shortest examples. For real images subclass `Originals`, which checks and converts.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

from loaderbench import user_code
from loaderbench.console import progress
from loaderbench.datasets.cache import build_intact, digest, require_space
from loaderbench.datasets.modality import Modality, find_modality
from loaderbench.datasets.prepared import Prepared, write_index, write_prepared
from loaderbench.datasets.schema import Schema
from loaderbench.datasets.sources.source import LAYOUT, Contents, Forecast, Recipe, Source
from loaderbench.datasets.sources.tree import Tree
from loaderbench.errors import UsageError, unknown

log = logging.getLogger(__name__)

SOURCES = {
    "random": "loaderbench.datasets.image.sources.generated:Random",
    "cifar10": "loaderbench.datasets.image.sources.cifar10:Cifar10",
    "coco": "loaderbench.datasets.image.sources.coco:Coco",
    "random_boxes": "loaderbench.datasets.image.sources.generated:RandomBoxes",
    "random_photos": "loaderbench.datasets.image.sources.generated:RandomPhotos",
    "folder": "loaderbench.datasets.image.sources.folder:ImageFolder",
    "shards": "loaderbench.datasets.image.sources.shards:Shards",
    "parquet": "loaderbench.datasets.image.sources.parquet:Parquet",
    "yolo": "loaderbench.datasets.image.sources.yolo:Yolo",
    "text": "loaderbench.datasets.text.corpus:Corpus",
    "random_text": "loaderbench.datasets.text.source:RandomText",
    "audio": "loaderbench.datasets.audio.sources:Recordings",
    "random_audio": "loaderbench.datasets.audio.sources:RandomAudio",
    "video": "loaderbench.datasets.video.sources:Videos",
    "random_video": "loaderbench.datasets.video.sources:RandomVideo",
}


def check(name: str, knobs: Mapping[str, Any]) -> None:
    """Refuse wrong knobs, without reading any data."""
    source(name, knobs)


def prepare(name: str, knobs: Mapping[str, Any], split: str, data_dir: Path, bucket: Tree | None = None) -> Prepared:
    """The prepared copy of one split, built first unless the same input has an intact one.

    `bucket` is the way to a `dataset.path` in S3.
    """
    chosen = source(name, knobs)
    recipe = chosen.recipe_from(bucket, str(split)) if bucket else chosen.recipe(str(split), data_dir)
    for note in recipe.notes:
        log.warning("%s", note, extra={"once": True})
    folder = folder_of(name, recipe, data_dir)
    given = {key: value for key, value in knobs.items() if value is not None}
    made_from: dict[str, Any] = {"dataset": name, "knobs": given, "split": split}
    unscaled = made_from | {"knobs": {key: value for key, value in given.items() if key != "short_side"}}
    build_intact(folder, lambda partial: _build(partial, name, chosen, recipe.read()), unscaled)
    for note in json.loads((folder / "notes.json").read_text(encoding="utf-8")):
        log.warning("%s", note)
    data = Prepared.open(folder)
    if origin := data.manifest.origin:
        log.info("%s", origin.summary)
    modality = find_modality(data.manifest.schema.modality)
    if summary := modality.summary(data.manifest):
        log.info("dataset=%s has %s.", name, summary, extra={"once": True})
    return modality.stored_as(data, knobs, made_from)


def folder_of(name: str, recipe: Recipe, data_dir: Path) -> Path:
    return data_dir / "datasets" / f"{name}-{digest(LAYOUT, recipe.key)}"


def forecast(name: str, knobs: Mapping[str, Any], split: str) -> Forecast | None:
    return source(name, knobs).forecast(split)


def modality_of(name: str) -> Modality | None:
    modality = kind(name).modality
    return find_modality(modality) if modality else None


def is_generated(name: str) -> bool:
    return name in SOURCES and kind(name).is_generated


def paper_classes(name: str) -> tuple[str, ...]:
    """What `filter=paper` keeps."""
    if classes := kind(name).paper_classes:
        return classes
    raise UsageError(f"The paper has no filter for dataset={name}: name the classes, as in filter=[dog,truck].")


def kind(name: str) -> type[Source]:
    if name not in SOURCES:
        raise unknown("dataset", name, SOURCES)
    return cast(type[Source], user_code.load(SOURCES[name]))


def source(name: str, knobs: Mapping[str, Any]) -> Source:
    known = [field.name for field in fields(kind(name))]
    for knob in knobs:
        if knob not in known:
            raise unknown("key", f"dataset.{knob}", (f"dataset.{other}" for other in known))
    return kind(name)(**{knob: value for knob, value in knobs.items() if value is not None})


def _build(folder: Path, name: str, chosen: Source, contents: Contents) -> None:
    schema = contents.schema or chosen.schema
    if contents.columns is None:
        _copy(folder, name, schema, contents)
    else:
        write_index(folder, schema, contents.classes, contents.columns, contents.metadata)
    (folder / "notes.json").write_text(json.dumps(contents.notes), encoding="utf-8")


def _copy(folder: Path, name: str, schema: Schema, contents: Contents) -> None:
    remedy = "lower dataset.samples" + ", or set dataset.in_place=true" * hasattr(kind(name), "in_place")
    require_space(folder, contents.nbytes, f"Preparing dataset={name}", remedy)
    modality = find_modality(schema.modality)
    log.info("Preparing %s%s", name, f": {contents.count:,} {modality.samples}" if contents.count else "")
    with closing(contents.records), progress(f"Preparing {name}", contents.count) as advance:

        def counted() -> Iterator[Any]:
            for record in contents.records:
                yield record
                advance(1)

        write_prepared(folder, schema, contents.classes, counted(), contents.metadata)
