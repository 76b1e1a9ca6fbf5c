"""Which settings a search may try: the keys given several values, and the knobs that each loader's YAML lists."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.config.overrides import parse
from loaderbench.datasets.cores import usable_cores
from loaderbench.datasets.errors import UsageError
from loaderbench.settings import Choice, Config, RunOptions
from loaderbench.tune.search import Space

_SEARCHABLE = ("loader", "workers", "batch_size", "decoder")
_WORKERS = sorted({0, *(base * 2**power for base in (1, 3) for power in range(9))})


@dataclass(frozen=True)
class Axes:
    """One loader's. Values are in order, and spaced as they should be searched: 1, 2, 4, 8 is a log scale."""

    defaults: Config
    values: Mapping[str, Sequence[Any]]

    @property
    def space(self) -> Space:
        keys = self.defaults.keys()
        start = (
            values.index(keys[key]) if keys[key] in values else len(values) // 2 for key, values in self.values.items()
        )
        return Space(tuple(map(len, self.values.values())), tuple(start))

    def at(self, positions: Sequence[int]) -> Config:
        chosen = {key: values[at] for (key, values), at in zip(self.values.items(), positions, strict=True)}
        knobs = {key.removeprefix("loader."): chosen.pop(key) for key in list(chosen) if key.startswith("loader.")}
        loader = self.defaults.loader
        return replace(self.defaults, loader=Choice(loader.name, {**loader.knobs, **knobs}), **chosen)


def read_axes(overrides: Sequence[str], groups: Groups) -> tuple[dict[str, Axes], RunOptions]:
    """A key with one value is held there. Batch size changes training, so it is searched only if given several."""
    typed = parse(overrides, True, groups.options)
    swept = [key for key, values in typed.items() if len(values) > 1 and key != "loader"]
    for key in [*swept, *({"experiment"} & set(typed))]:
        if key.partition(".")[0] not in _SEARCHABLE:
            raise UsageError(f"A search is for one workload, which {key} would change: give it a single value.")
    asked, _ = expand([*overrides, "repeats=1"], True, groups)
    held = [override for override in overrides if override.partition("=")[0].strip().lstrip("+") not in swept]
    bases, options = expand(held, True, groups)
    axes = {}
    for base in bases:
        own = [config.keys() for config in asked if config.loader.name == base.loader.name]
        values = {key: found for key, found in _unasked(base, groups).items() if key not in typed}
        values |= {key: sorted({keys[key] for keys in own}, key=_order) for key in swept if key in own[0]}
        axes[base.loader.name] = Axes(base, {key: found for key, found in values.items() if len(found) > 1})
    return axes, options


def _unasked(base: Config, groups: Groups) -> dict[str, Sequence[Any]]:
    # Workers that wait for the network need no core of their own.
    most = max(2, usable_cores() // base.ranks) * (1.5 if base.storage.name == "local" else 4)
    values: dict[str, Sequence[Any]] = {"workers": [count for count in _WORKERS if count <= most]}
    if base.loader.name != "custom" and importlib.util.find_spec("torchcodec"):
        values["decoder"] = ["pil", "torchcodec"]
    return values | groups.search(base.loader.name)


def _order(value: Any) -> tuple[bool, Any]:
    return value is not None, value
