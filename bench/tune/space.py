"""Which settings a search may try: the keys given several values, and the knobs that each loader's YAML lists."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.config.overrides import Added, parse, references
from loaderbench.cores import usable_cores
from loaderbench.errors import UsageError
from loaderbench.results.grouping import PIXEL_OPTIMISATIONS, SAME_PIXELS
from loaderbench.settings import Config, RunOptions
from loaderbench.sweep.optimisations import keeping_pixels
from loaderbench.sweep.plan import Plan, RunnablePlan
from loaderbench.tune.search import Space

_SEARCHABLE = ("loader", "workers", "batch_size", "decoder", *SAME_PIXELS)
_WORKERS = sorted({0, *(base * 2**power for base in (1, 3) for power in range(9))})


@dataclass(frozen=True)
class Axes:
    """The keys to search for one loader. Values are in order, and evenly spaced for the search, as 1, 2, 4, 8."""

    defaults: Config
    values: Mapping[str, Sequence[Any]]
    optimisations: tuple[str, ...] = ()  # keys that the user did not type, and which may not apply to this job

    @property
    def space(self) -> Space:
        keys = self.defaults.keys()
        start = (
            values.index(keys[key]) if keys[key] in values else len(values) // 2 for key, values in self.values.items()
        )
        optimisations = (axis for axis, key in enumerate(self.values) if key in self.optimisations)
        return Space(tuple(map(len, self.values.values())), tuple(start), tuple(optimisations))

    def at(self, positions: Sequence[int]) -> Config:
        chosen = {key: values[at] for (key, values), at in zip(self.values.items(), positions, strict=True)}
        return self.defaults.with_keys(chosen)

    def that_apply(self, plan: Callable[[Config], Plan]) -> "Axes":
        """Without the optimisations that this library, data or machine rules out."""
        values = dict(self.values)
        for key in self.optimisations:
            plans = {value: plan(self.defaults.with_keys({key: value})) for value in values[key]}
            values[key] = [value for value, own in plans.items() if isinstance(own, RunnablePlan)]
        return replace(self, values={key: found for key, found in values.items() if len(found) > 1})


def read_axes(overrides: Sequence[str], groups: Groups, pipeline: bool = False) -> tuple[dict[str, Axes], RunOptions]:
    """A key with one value is held there. Batch size changes training, so it is searched only if given several."""
    typed = parse(overrides, True, groups.options)
    swept = [key for key, values in typed.items() if len(values) > 1 and key != "loader"]
    _require_one_workload([*swept, *({"experiment"} & set(typed))], "give it a single value", pipeline)
    asked, _ = expand([*overrides, "repeats=1", "budget_s=null"], True, groups)
    bases, options = expand(_held(overrides, groups), True, groups)
    if len(bases) > len({base.loader.name for base in bases}):
        raise UsageError("A search is for one workload, and starts from one configuration of each loader.")
    referred = groups.references | references(value for values in typed.values() for value in values)
    axes = {}
    for base in bases:
        own = [config.keys() for config in asked if config.loader.name == base.loader.name]
        values = {key: found for key, found in _unasked(base, groups).items() if key not in typed}
        values |= {key: sorted({keys[key] for keys in own}, key=_order) for key in swept if key in own[0]}
        values = {key: found for key, found in values.items() if len(found) > 1}
        optimisations = tuple(key for key in keeping_pixels(base, groups) if key in values and key not in typed)
        axes[base.loader.name] = Axes(base, values, optimisations)
        if tied := sorted(referred & set(values)):
            raise UsageError(f"In a search, no key can follow ${{{tied[0]}}}: give {tied[0]} one value.")
    return axes, options


def read_baseline(
    overrides: Sequence[str], own: Sequence[str], loaders: Sequence[str], groups: Groups, pipeline: bool = False
) -> Config:
    """The user's present settings: `own`, over the first loader's defaults and the keys that the search holds."""
    typed = parse(own, True, groups.options)
    _require_one_workload(typed, "type it without tune.baseline", pipeline)
    if several := [key for key, values in typed.items() if len(values) > 1]:
        raise UsageError(f"tune.baseline.{several[0]} is your present setting: give it one value.")
    # The searched loaders are expanded too, or a knob that only they have would be refused as unknown.
    everyone = [f"loader={','.join([str(loader), *loaders])}" for loader in typed.get("loader", [])]
    configs, _ = expand([*_held(overrides, groups), *own, *everyone], True, groups)
    if strays := [key for key in typed if key not in configs[0].keys()]:  # noqa: SIM118
        raise UsageError(f"tune.baseline.{strays[0]} is no knob of {configs[0].loader.name}: set tune.baseline.loader.")
    return configs[0]


def _require_one_workload(keys: Iterable[str], remedy: str, pipeline: bool) -> None:
    for key in keys:
        if key in PIXEL_OPTIMISATIONS and not pipeline:
            raise UsageError(f"{key} changes the pixels: add tune.pipeline=true, or {remedy}.")
        if key.partition(".")[0] not in _SEARCHABLE and key not in PIXEL_OPTIMISATIONS:
            raise UsageError(f"A search is for one workload, which {key} would change: {remedy}.")


def _held(overrides: Sequence[str], groups: Groups) -> list[str]:
    """The overrides that the search keeps fixed. A user's own knob has no default, so its first value serves."""
    typed = parse(overrides, True, groups.options)
    swept = {key: values for key, values in typed.items() if values[1:] and key != "loader"}
    held = [override for override in overrides if override.partition("=")[0].strip().lstrip("+") not in swept]
    own = {key: values[0] for key, values in swept.items() if isinstance(values, Added) and "." in key}
    return held + [f"+{key}={json.dumps(value, ensure_ascii=False)}" for key, value in own.items()]


def _unasked(base: Config, groups: Groups) -> dict[str, Sequence[Any]]:
    # Workers that wait for the network need no core of their own.
    most = max(2, usable_cores() // base.ranks) * (1.5 if base.storage.name == "local" else 4)
    values: dict[str, Sequence[Any]] = {"workers": [count for count in _WORKERS if count <= most]}
    return values | groups.search(base.loader.name) | keeping_pixels(base, groups)


def _order(value: Any) -> tuple[bool, bool, Any]:
    return value is not None, isinstance(value, str), value
