"""From overrides to the configurations of a sweep."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_cache_path

from loaderbench.config.files import COMMON
from loaderbench.config.groups import GROUPS, REQUIRED, Composition, Groups
from loaderbench.config.overrides import (
    DEFAULT,
    MOST_VALUES,
    Added,
    Grid,
    Interpolation,
    most_values,
    parse,
    references,
)
from loaderbench.config.rules import check, normalised
from loaderbench.config.schema import checked
from loaderbench.errors import UsageError, unknown
from loaderbench.settings import RUN_KEYS, Choice, Config, RunOptions


def preset_grids(preset: Mapping[str, Any], groups: Groups, most_values: int) -> list[Grid]:
    """A preset has `grids`, a list of keys with their values as typed on the command line, and keys `common` to all."""
    grids: Any = preset.get("grids") or ({},)
    if not isinstance(grids, tuple) or preset.get("common"):
        raise UsageError("In a preset, `common` must hold keys and values, and `grids` a list of such.")
    common = {name: value for key, value in preset.items() if key != "grids" and (name := COMMON.sub("", key))}
    overrides = ([_override(key, value, groups) for key, value in (common | keys).items()] for keys in grids)
    return [parse(each, True, groups.options, most_values) for each in overrides]


def _override(key: str, value: Any, groups: Groups) -> str:
    if isinstance(value, list):
        raise UsageError(
            f'In a preset, write {key} as on the command line and in quotes, such as "0,2" or "[dog,truck]".'
        )
    if isinstance(value, Interpolation) and "${" not in value.replace("${oc.env:", ""):  # it may hold several values
        value = groups.resolve({key: value}, {})[key]
    return f"{key}={'null' if value is None else value}"


_PLAIN_KEYS = [field.name for field in fields(Config) if field.name not in GROUPS]
_MOST_ALIKE = 10  # combinations that turn out to be one configuration; past this they are not even listed


class Stage(NamedTuple):
    """The sweep that was typed, or a preset that `then` has follow it."""

    configs: list[Config]
    options: RunOptions


def expand(overrides: Sequence[str], sweep: bool, groups: Groups) -> Stage:
    """Every distinct configuration, checked. What is typed replaces the same key in each grid of a preset."""
    return stages_of(overrides, sweep, groups, follows=False)[0]


def stages_of(overrides: Sequence[str], sweep: bool, groups: Groups, follows: bool = True) -> list[Stage]:
    """The same, and the presets that follow. Each gets the typed keys, and one of them at least must read each key."""
    is_preset = any(override.lstrip("+").startswith("experiment=") for override in overrides)
    typed, most = parse(overrides, sweep or is_preset, groups.options), most_values(overrides)
    chain, followed = [_parts(typed, groups, most)], []
    shared = {key: values for key, values in typed.items() if key != "then"}
    while follows and (preset := chain[-1][0].grid.get("then", [None])[0]) not in (None, DEFAULT):
        if preset in followed:
            raise UsageError(f"then={preset} leads back to itself: end the last preset with then=null.")
        followed.append(preset)
        chain.append(_parts(shared | {"experiment": [preset]}, groups, most))
    parts = [part for own in chain for part in own]
    _check_typed(typed, parts)
    stages = [Stage(*_configs(own)) for own in chain]
    configs = [config for stage in stages for config in stage.configs]
    if all(config.storage.name == "local" for config in configs):
        _check_local(configs, parts, typed)
    return stages


def _check_typed(typed: Grid, parts: Sequence["_Part"]) -> None:
    added = {key for part in parts for key, values in part.grid.items() if isinstance(values, Added)}
    in_files = {key for part in parts for key in part.composed.keys}
    keys = typed.keys() - {name for part in parts for name in part.variables}
    _check_keys(keys, added | in_files, [part.composed for part in parts], parts[0].groups)


def _check_local(configs: Sequence[Config], parts: Sequence["_Part"], typed: Grid) -> None:
    """Keys for remote storage must not go unread."""
    has_bucket = any(config.storage.knobs for config in configs)
    is_shaped = any(part.composed.names["network"] != "direct" for part in parts)
    if is_shaped and ("network" in typed or "storage" not in typed or has_bucket):
        remedy = "dataset.in_place=true, or a storage.url to upload to" if has_bucket else "storage=minio"
        raise UsageError(f"network shapes the link to remote storage: add {remedy}.")
    given = [key for key, values in typed.items() if key.startswith("storage.") and set(values) - {None, DEFAULT}]
    if given and not has_bucket:
        raise UsageError(f"{given[0]} belongs to storage=minio or s3, or to dataset.path=s3://…, not to storage=local.")


def config_from_keys(keys: Mapping[str, Any], groups: Groups) -> Config:
    """One configuration from typed values, as `Config.keys` gives them: a user's own knobs need no `+`."""
    typed: Grid = {key: Added([value]) for key, value in keys.items()}
    _check_typed(typed, parts := _parts(typed, groups, MOST_VALUES))
    (config,), _ = _configs(parts)
    return config


def options_from_keys(keys: Mapping[str, Any], groups: Groups) -> RunOptions:
    defaults = {key: groups.defaults[key] for key in RUN_KEYS.values()}
    return _run_options({key: checked(key, keys.get(key, default), default) for key, default in defaults.items()})


@dataclass(frozen=True)
class _Part:
    """The configurations of a grid that share one choice of options."""

    composed: Composition
    grid: Grid  # over the files' keys
    variables: Iterable[str]  # keys of the user's own that interpolations refer to
    groups: Groups

    def defaults(self) -> dict[str, Any]:
        """A knob applies to the options that own it, and is dropped for the rest."""
        names, groups = self.composed.names, self.groups
        owned = {f"{g}.{knob}": default for g in GROUPS for knob, default in groups.knobs(g, names[g]).items()}
        if names["loader"] == "custom":
            added = [*self.composed.keys, *(key for key, values in self.grid.items() if isinstance(values, Added))]
            owned |= {key: None for key in added if key.startswith("loader.") and key not in owned}
        if "protocol.seconds" in owned and self.grid.get("repeats") == ["auto"]:
            owned["protocol.seconds"] = groups.race_window_s
        return owned | {key: default for key, default in groups.defaults.items() if key not in GROUPS}

    def size(self) -> int:
        return math.prod(len(self.grid.get(key, [None])) for key in {*self.defaults(), *self.variables})

    def __iter__(self) -> Iterator[tuple[Config, dict[str, Any]]]:
        """Each configuration, with the keys that say how its sweep is run."""
        defaults, names = self.defaults(), self.composed.names
        axes = {key: self.grid[key] for key in self.variables if self.grid.get(key, [DEFAULT]) != [DEFAULT]}
        for key, default in defaults.items():
            axes[key] = [self._checked(key, value, default) for value in self.grid.get(key, [DEFAULT])]
        knobs = [key.partition(".") for key in defaults if "." in key and key not in self.groups.defaults]
        for values in product(*axes.values()):
            keys = dict(zip(axes, values, strict=True))
            resolved = self.groups.resolve(keys, self.composed.choices)
            keys |= {key: self._checked(key, resolved[key], defaults[key]) for key in resolved.keys() & defaults}
            own: dict[str, dict[str, Any]] = {group: {} for group in GROUPS}
            for group, _, knob in knobs:
                own[group][knob] = keys[f"{group}.{knob}"]
            chosen = {group: Choice(names[group], own[group]) for group in GROUPS}
            config = normalised(chosen | {key: keys[key] for key in _PLAIN_KEYS}, self.groups.has_gpus)
            yield config, {key: keys[key] for key in RUN_KEYS.values()}

    def _checked(self, key: str, value: Any, default: Any) -> Any:
        group, value = key.partition(".")[0], default if value is DEFAULT else value
        if value == REQUIRED or (value is None and default == REQUIRED):
            owner = f"{group}={self.composed.choices[group]}" if group in GROUPS else "The configuration"
            raise UsageError(f"{owner} needs {key}.")
        is_custom = (group, self.composed.names["loader"]) == ("loader", "custom")
        return value if isinstance(value, Interpolation) else checked(key, value, default, is_custom)


def _parts(typed: Grid, groups: Groups, most: int) -> list[_Part]:
    """The experiment and the user's own groups are composed first, since they may hold grids."""
    outer = {key: values for key, values in typed.items() if key not in GROUPS and groups.is_group(key)}
    presets, parts, typed_over = [], [], []
    for chosen in _choices(outer, groups, most):
        start = groups.compose(chosen, partial=True)
        presets += [(chosen, start, grid) for grid in preset_grids(start.preset, groups, most)]
    written = [grid for *_, grid in presets]
    shared = {key: values for grid in written for key, values in grid.items() if key in RUN_KEYS.values()}
    added = {key for grid in [typed, *written] for key, values in grid.items() if isinstance(values, Added)}
    typed = {key: Added(values) if key in added else values for key, values in typed.items()}
    for chosen, start, preset in presets:
        grid = {key: values for key, values in (shared | preset | typed).items() if key not in outer}
        for options in _choices(grid, groups, most):
            composed = groups.compose([*chosen, *options])
            if composed.preset != start.preset:
                raise UsageError("An option that a sweep chooses cannot hold a sweep of its own.")
            parts.append((composed, {key: [value] for key, value in composed.keys.items()} | grid))
        typed_over += [start, *(groups.compose([*chosen, *one], True) for one in _choices(preset, groups, most))]

    running = [composed for composed, _ in parts]
    in_files = {key for composed in running for key in composed.keys}
    values = (value for grid in [typed, *written] for each in grid.values() for value in each)
    variables = _variables(added | in_files, groups.references | references(values), groups)
    for composed in running:
        for key in composed.knobs.keys() - variables:
            _check_keys([key], {key}, [composed], groups, f"In {composed.knobs[key]}.yaml: ")
    # The knobs in a file may belong to an option that was typed over.
    _check_keys(in_files.union(*written) - variables, added | in_files, running + typed_over, groups)
    return [_Part(composed, grid, sorted(variables), groups) for composed, grid in parts]


def _choices(grid: Grid, groups: Groups, most: int) -> Iterator[tuple[str, ...]]:
    """Each choice of options in a grid, as overrides for Hydra."""
    keys = dict.fromkeys([*(group for group in GROUPS if group in grid), *filter(groups.is_group, grid)])
    if (count := math.prod(len(grid[key]) for key in keys)) > most:
        raise UsageError(f"The sweep has {count:,} choices of options, above the limit of {most:,}: raise max_trials.")

    def override(key: str, option: Any) -> str:
        if key not in GROUPS and option in (DEFAULT, None):
            return f"~{key}"
        name = groups.defaults[key] if option is DEFAULT else option
        is_several = isinstance(name, list) and key not in GROUPS
        return f"{'+' * isinstance(grid[key], Added)}{key}={name if is_several else str(name)!r}"

    return product(*([override(key, option) for option in grid[key]] for key in keys))


def _variables(keys: set[str], referred: set[str], groups: Groups) -> set[str]:
    """The keys that interpolations read. Beside one such as `site.root`, others of `site` may go unused."""
    tops = {name.partition(".")[0] for name in referred} - {"hydra", *groups.defaults}
    split = ((key, *key.partition(".")) for key in keys - groups.defaults.keys())
    return {key for key, top, dot, rest in split if top in tops or (top != "hydra" and {key, dot + rest} & referred)}


def _check_keys(
    keys: Iterable[str], added: set[str], compositions: Sequence[Composition], groups: Groups, where: str = ""
) -> None:
    """Nothing may go unread: a knob must belong to at least one of the options in the sweep."""
    chosen = {group: list(dict.fromkeys(one.names[group] for one in compositions)) for group in GROUPS}
    knobs = [f"{group}.{knob}" for group in GROUPS for name in chosen[group] for knob in groups.knobs(group, name)]
    valid = dict.fromkeys([*groups.defaults, "experiment", *knobs])
    for key in sorted(keys):
        group, _, knob = key.partition(".")
        is_custom = group == "loader" and "custom" in chosen["loader"]
        if key in valid or groups.is_group(key) or (is_custom and key in added):
            continue
        refusal = str(unknown("key", key, valid))
        if group == "hydra":
            refusal = f"{key} is not read from a file: set `out` for the folder, and a launcher on the command line."
        elif is_custom:
            refusal += f" For a knob of your own loader, write +{key}=."
        elif group in GROUPS and (owners := groups.owners(group, knob)):
            refusal = f"{key} belongs to {group}={' or '.join(owners)}, not to {group}={','.join(chosen[group])}."
        raise UsageError(where + refusal)


def _configs(parts: Sequence[_Part]) -> tuple[list[Config], RunOptions]:
    _, first = next(iter(parts[0]))
    options, combinations = _run_options(first), sum(part.size() for part in parts)
    too_many = UsageError(
        f"The sweep has up to {options.fewest_rounds * combinations:,} trials, "
        f"above the limit of {options.max_trials:,}: raise max_trials."
    )
    if combinations > _MOST_ALIKE * max(options.max_trials, MOST_VALUES):
        raise too_many
    configs: dict[str, Config] = {}
    for config, keys in (each for part in parts for each in part):
        if differing := [key for key in first if keys[key] != first[key]]:
            raise UsageError(f"{differing[0]} is the same for a whole sweep: give it one value.")
        configs.setdefault(config.id, config)
        if len(configs) * options.fewest_rounds > options.max_trials:
            raise too_many
    for config in configs.values():
        check(config)
    return list(configs.values()), options


def _run_options(keys: Mapping[str, Any]) -> RunOptions:
    values: dict[str, Any] = {name: None if keys[key] == "auto" else keys[key] for name, key in RUN_KEYS.items()}
    out, data_dir = values.pop("out"), values.pop("data_dir")
    return RunOptions(**values, out=out and Path(out), data_dir=Path(data_dir or user_cache_path("loaderbench")))
