"""The optimisations that `tune` and `diagnose` try on a configuration."""

from collections.abc import Mapping
from typing import Any

from loaderbench.config.groups import Groups
from loaderbench.config.schema import NULL_MEANS
from loaderbench.datasets import catalog
from loaderbench.datasets.modality import find_modality
from loaderbench.datasets.prepared import Prepared
from loaderbench.formatting import as_typed
from loaderbench.settings import Config
from loaderbench.sweep.plan import Plan
from loaderbench.sweep.support import reads_dataset

KeyChanges = Mapping[str, Any]  # new values by flat key


def keeping_pixels(config: Config, groups: Groups) -> dict[str, list[Any]]:
    """The optimisations that keep the pixels, with their values. Planning tells which of them can run."""
    values: dict[str, list[Any]] = {}
    if reads_dataset(config) and (modality := catalog.modality_of(config.dataset.name)):
        usable = modality.usable_decoders()
        values["decoder"] = [
            name for name in groups.search(config.loader.name).get("decoder", usable) if name in usable
        ]
        values["normalize"] = [None, "device"]
    return values | {"device_prefetch": [None, True], "allocator": [None, "retain"]}


def changing_pixels(plan: Plan) -> list[KeyChanges]:
    if plan.samples is None:
        return []
    manifest = Prepared.open(plan.samples.folder).manifest
    return list(find_modality(manifest.schema.modality).pixel_optimisations(plan.config, manifest))


def changes_between(old: Config, new: Config) -> str:
    """The keys that differ in `new`, as they would be typed."""
    before = old.keys()
    changed = ((key, value) for key, value in new.keys().items() if value != before.get(key))
    return " ".join(as_override(key, value) for key, value in changed)


def as_override(key: str, value: object) -> str:
    """Such as `workers=4`. A default that is stored as null gets its name: `normalize=host`."""
    return f"{key}={as_typed(NULL_MEANS.get(key) if value is None else value)}"
