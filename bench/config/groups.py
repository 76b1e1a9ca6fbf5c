"""The options of conf/ and of the user's folders, composed by Hydra.

Hydra works out which files a choice of options takes, in which order and under which package. Its own node and its
merging are left out, as they take 0.4 s a job: with flat keys, merging is the union of a few dicts.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ConfigDefault, GroupDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf.errors import OmegaConfBaseException

from loaderbench.config.files import (
    COMMON,
    GROUPS,
    DefaultsList,
    Repository,
    YamlFolder,
    create_config_search_path,
    create_defaults_list,
    keys_of,
    one_line,
)
from loaderbench.config.overrides import Resolver, parse, references
from loaderbench.datasets import catalog
from loaderbench.errors import UsageError, unknown
from loaderbench.loaders.registry import adapter_names, find_adapter

__all__ = ["CONF", "GROUPS", "REQUIRED", "Composition", "Groups"]

REQUIRED = "???"
CONF = YamlFolder("main", str(files("loaderbench.conf")))
_ONLY_KNOBS = {"network": "custom", "storage": "s3"}  # an option of these needs no code, only this one's knobs
_parsed = cache(OverridesParser.create().parse_override)


@dataclass
class Composition:
    """What the files say for one choice of options."""

    choices: Mapping[str, Any]  # each group's option, by the name of its file
    names: dict[str, str] = field(default_factory=dict)  # the options of ours that those extend, which are what runs
    keys: dict[str, Any] = field(default_factory=dict)  # what the user's files set
    knobs: dict[str, str] = field(default_factory=dict)  # those of the keys that an option's file sets, with that file
    preset: dict[str, Any] = field(default_factory=dict)  # `common` and `grids`


class Groups:
    def __init__(
        self, config_dir: Path | None = None, config_name: str | None = None, config_path: Path | None = None
    ) -> None:
        """The user's folders come before conf/. Without them, `config_name` may be the path of a file."""
        if config_name and not (config_dir or config_path) and Path(config_name).expanduser().is_file():
            config_path, config_name = Path(config_name).expanduser().parent, Path(config_name).name
        self.search_path = create_config_search_path(CONF.full_path())
        for option, folder in {"--config-path": config_path, "--config-dir": config_dir}.items():
            if folder and not (folder := folder.expanduser()).is_dir():
                raise UsageError(f"{option} {folder} is not a folder.")
            if folder:
                self.search_path.prepend(option, f"file://{folder.resolve()}", SearchPathQuery("main"))
        keys = dict(_shipped("config"))
        options = {group: one[group] for one in keys.pop("defaults") if one != "_self_" for group in one}
        self.defaults: dict[str, Any] = options | keys
        self.has_gpus: bool | None = None  # for the default of `gpus`, where trials will run on other hosts
        self.race_window_s = 1.0  # many short rounds decide sooner than a few long ones
        self.references: set[str] = set()  # the keys that the files read so far refer to
        self.resolve = Resolver()
        self._repository, self._primary = Repository(self.search_path), config_name or "config"
        self._keys: dict[tuple[str, str], dict[str, Any]] = {}
        self._shapes: dict[tuple[object, ...], DefaultsList] = {}
        self._listed: set[str] = set()
        if config_path and self._file(self._primary).provider == "main":
            raise UsageError(f"--config-path {config_path} has no {self._primary}.yaml: add --config-name.")

    def is_group(self, key: str) -> bool:
        return key in GROUPS or (key not in self.defaults and self._repository.group_exists(key.partition("@")[0]))

    def options(self, group: str) -> list[str]:
        ours = [*adapter_names(), "custom"] if group == "loader" else []
        return list(dict.fromkeys([*ours, *self._repository.get_group_options(group)]))

    def knobs(self, group: str, option: str) -> Mapping[str, Any]:
        """The knobs that one of our options owns, with their defaults."""
        knobs = {key: value for key, value in _shipped(f"{group}/{option}").items() if not key.startswith("search.")}
        if group == "loader" and option != "custom":
            return {**find_adapter(option).knobs, **knobs, "python": None, "adapter": None}
        if group == "dataset" and not knobs:  # a source that has no file in conf/
            return {entry.name: entry.default for entry in fields(catalog.kind(option))}
        if group in _ONLY_KNOBS and not _is_ours(group, option):
            return dict.fromkeys(self.knobs(group, _ONLY_KNOBS[group]))
        return knobs

    def owners(self, group: str, knob: str) -> list[str]:
        return [name for name in self.options(group) if _is_ours(group, name) and knob in self.knobs(group, name)]

    def search(self, loader: str) -> dict[str, list[Any]]:
        """The values that `tune` tries for a loader's keys."""
        keys = self._read(f"loader/{loader}", "")
        return {key.removeprefix("search."): values for key, values in keys.items() if key.startswith("search.")}

    def compose(self, overrides: Sequence[str], partial: bool = False) -> Composition:
        """`overrides` choose options, in Hydra's grammar. If `partial`, a group that is `???` may stay so."""
        # Our own options include no other file, so choices that differ only in those have lists of one shape.
        chosen = [(key.lstrip("+"), name.strip("'")) for key, _, name in (one.partition("=") for one in overrides)]
        ours = {key: name for key, name in chosen if key in GROUPS and self._is_shipped(key, name)}
        shape = (partial, *(key if key in ours else one for (key, _), one in zip(chosen, overrides, strict=True)))
        composed = self._shapes.get(shape) or self._defaults_list(overrides, partial)
        lists = [self._file(str(entry.config_path)).defaults_list for entry in composed.defaults]
        if "${" not in repr(lists):  # as in `tuned: ${dataset}`
            self._shapes[shape] = composed
        return self._merged(composed, ours)

    def _is_shipped(self, group: str, option: str) -> bool:
        return _is_ours(group, option) and self._file(f"{group}/{option}").provider == "main"

    def _defaults_list(self, overrides: Sequence[str], partial: bool) -> DefaultsList:
        try:
            self._listed = self._listed or self._complete_primary()
            plain = [one.lstrip("+") if one[1:].partition("=")[0] in self._listed else one for one in overrides]
            return create_defaults_list(self._repository, self._primary, list(map(_parsed, plain)), False, partial)
        except MissingConfigException as error:
            raise self._missing(error.missing_cfg_file or "") from None
        except RecursionError:
            raise UsageError("A defaults list includes its own file, directly or through another.") from None
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            hint = " Hydra's own groups are chosen on the command line." * ("'hydra/" in str(error))
            raise UsageError(one_line(error).rstrip(".") + "." + hint) from None

    def _complete_primary(self) -> set[str]:
        """Add our groups that its defaults list lacks, so that it need name only what it changes."""
        included = [self._file(path) for path in self._includes(self._primary)]
        groups = [entry for file in included for entry in file.defaults_list or [] if isinstance(entry, GroupDefault)]
        listed = {_group_of(entry) for entry in groups if not entry.override}
        chosen = {group: self.defaults.get(group) for group in (*GROUPS, "experiment") if group not in listed}
        # An override of such a group becomes its default, which an experiment may override in turn.
        moved = [entry for entry in groups if _group_of(entry) in chosen]
        chosen |= {_group_of(entry): entry.value for entry in moved}
        for file in included:
            file.defaults_list = entries = [entry for entry in file.defaults_list or [] if entry not in moved]
        if not any(entry.is_self() for entry in entries):
            entries.append(ConfigDefault(path="_self_"))
        for group, option in chosen.items():
            entries.insert(0 if group in GROUPS else len(entries), GroupDefault(group=f"/{group}", value=option))
        entries.sort(key=lambda entry: entry.is_override())
        return listed | set(chosen)

    def _includes(self, path: str) -> Iterator[str]:
        """The files that a defaults list names outright, and last its own."""
        for entry in self._file(path).defaults_list or []:
            if isinstance(entry, ConfigDefault) and not entry.is_self():
                inner = posixpath.join(posixpath.dirname(path), str(entry.path)).lstrip("/")
                yield from self._includes(inner) if "${" not in inner else ()
        yield path

    def _merged(self, composed: DefaultsList, ours: dict[str, str]) -> Composition:
        known = {**composed.overrides.known_choices, **ours}
        choices = {group: name for group, name in known.items() if name and name != REQUIRED}
        merged = Composition({group: self.defaults[group] for group in GROUPS} | choices)
        for entry in composed.defaults:
            slot = str(entry.override_key)
            path = f"{slot}/{ours[slot]}" if slot in ours else str(entry.config_path)
            (group, _, option), package = path.partition("/"), entry.package or ""
            is_base = group in GROUPS and package in (group, "") and _is_ours(group, option)
            if is_base and merged.names.setdefault(group, option) != option:
                raise UsageError(f"{group}={choices[group]} extends both {merged.names[group]} and {option}.")
            is_shipped = self._file(path).provider == "main" and (is_base or path == "config")
            for key, value in self._read(path, group if is_base and is_shipped else package).items():
                if is_shipped:  # its default holds again
                    merged.keys.pop(key, None)
                elif key == "grids" or COMMON.match(key):
                    merged.preset[key] = value
                elif self.is_group(key):
                    raise UsageError(f"In {path}.yaml, {key} must name an option in `defaults`, or hold its knobs.")
                elif key != "hydra.mode" and not (is_base and key.startswith("loader.search.")):
                    merged.keys[key] = value
                    merged.knobs |= {key: path} if group in GROUPS and key.startswith(f"{group}.") else {}
        for group in (group for group in GROUPS if group not in merged.names):
            if group in choices and group not in _ONLY_KNOBS:
                names = ", ".join(option for option in self.options(group) if _is_ours(group, option))
                raise UsageError(
                    f"{group}/{choices[group]}.yaml does not say what to run: begin it with `defaults: [NAME]`, "
                    f"where NAME is one of {names}."
                )
            merged.names[group] = merged.choices[group]
        return merged

    def _read(self, path: str, package: str) -> dict[str, Any]:
        if (path, package) not in self._keys:
            file = self._file(path)
            self._keys[path, package] = keys = keys_of(file, package)
            self.references |= references(keys.values())
            is_empty = all(key in ("common", "grids") and not (value and any(value)) for key, value in keys.items())
            if path.startswith("experiment/") and is_empty and not file.defaults_list:
                raise UsageError(f"{path}.yaml is empty: a preset needs at least one key.")
        return self._keys[path, package]

    def _file(self, path: str) -> ConfigResult:
        if found := self._repository.load_config(path):
            return found
        raise self._missing(path)

    def _missing(self, path: str) -> UsageError:
        group, _, option = path.rpartition("/")
        return unknown(group or "config", option, self.options(group))


def _group_of(entry: GroupDefault) -> str:
    return str(entry.group).lstrip("/") + (f"@{entry.package}" if entry.package else "")


def _is_ours(group: str, option: str) -> bool:
    """Whether there is code that runs it."""
    registered = {"loader": adapter_names(), "dataset": [*catalog.SOURCES]}
    return option in registered.get(group, ()) or CONF.is_config(f"{group}/{option}")


@cache
def _shipped(path: str) -> Mapping[str, Any]:
    return keys_of(CONF.load_config(path)) if CONF.is_config(path) else {}


_EVERY_LIBRARY = {"python": "the interpreter of another environment", "adapter": "file.py:Class, in place of ours"}


def knobs_help(overrides: Sequence[str], groups: Groups) -> str:
    """The knobs of each option that is named, with their values and the comments of its file."""
    typed = parse([one for one in overrides if one.partition("=")[0].lstrip("+") in GROUPS], True, groups.options)
    return "".join(f"{line}\n" for group in typed for option in typed[group] for line in _lines(group, option, groups))


def _lines(group: str, option: str, groups: Groups) -> Iterator[str]:
    composed = groups.compose([f"{group}={str(option)!r}"], partial=True)
    name = composed.names[group]
    text = CONF.is_config(f"{group}/{name}") and CONF.load_config(f"{group}/{name}").header["text"]
    comments = _EVERY_LIBRARY | dict(re.findall(r"^(\w+):.*?# (.*)", text or "", re.MULTILINE))
    knobs = groups.knobs(group, name)
    yield f"\n{group}={option} has {'these knobs:' if knobs else 'no knobs.'}"
    for knob, default in knobs.items():
        value = composed.keys.get(f"{group}.{knob}", default)
        shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else value
        yield f"  {f'{group}.{knob}={shown}':34}  {comments.get(knob, '')}".rstrip()
