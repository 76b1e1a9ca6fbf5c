"""YAML files as Hydra finds and lists them, and their keys under the names that the command line uses.

Only this module imports Hydra's private ones. Its public `compose` merges every job anew, which takes 0.4 s each.
"""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from loaderbench.config.overrides import marked
from loaderbench.config.schema import TEXT_KEYS
from loaderbench.errors import UsageError
from loaderbench.loaders.registry import adapter_names
from loaderbench.storage.secrets import SECRET_NAME, SIGNED_URL, USER_INFO

__all__ = [
    "COMMON",
    "GROUPS",
    "Callbacks",
    "ConfigLoaderImpl",
    "DefaultsList",
    "Repository",
    "YamlFolder",
    "create_config_search_path",
    "create_defaults_list",
    "keys_of",
    "one_line",
]

GROUPS = ("loader", "dataset", "model", "transform", "protocol", "storage", "network", "barrier")
COMMON = re.compile(r"^(common|hydra\.sweeper\.params)(\.|$)")  # keys for every grid of a preset


class YamlFolder(FileConfigSource):
    """Also reads a byte-order mark, and `loader: NAME` among the keys, as best.yaml has it."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        try:
            text = file.read_text(encoding="utf-8-sig")
            header = self._get_header_dict(text) | {"text": text}
            values: Any = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
        except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError) as error:
            raise UsageError(f"Cannot read {file}: {one_line(error)}") from None
        if not isinstance(values, dict) or not isinstance(values.get("defaults", []), list):
            raise UsageError(f"{file} must hold keys and values, and its `defaults` a list.")
        if values.get("loader") == "custom":  # these say "custom" only to show that they are not ours
            theirs = [(key, "custom") for key in ("dataset", "transform", "decoder")]
            values = dict(item for item in values.items() if item not in theirs)
        if header["package"] == "_global_" or config_path.rpartition("/")[0] in ("", "experiment"):
            for group in (group for group in GROUPS if isinstance(values.get(group), str)):
                if re.search(rf"[' /]{group}':", repr(values.get("defaults"))):
                    raise UsageError(f"{file} chooses {group} twice: in `defaults`, and as {values[group]!r}.")
                values.setdefault("defaults", []).append({f"override /{group}": values.pop(group)})
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header)


class Repository(CachingConfigRepository):
    """Reads each file once. An experiment's keys are global even without the header, and an adapter needs no file."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(ConfigRepository(search_path))
        sources = self.get_sources()
        sources[:] = [YamlFolder(one.provider, one.path) if one.scheme() == "file" else one for one in sources]

    def load_config(self, config_path: str) -> ConfigResult | None:
        found = super().load_config(config_path)
        group, _, name = config_path.partition("/")
        if found and group == "experiment":
            found.header["package"] = found.header["package"] or "_global_"
        if not found and group == "loader" and name in adapter_names():
            return ConfigResult("main", "", OmegaConf.create(), {"package": None})
        return found


def keys_of(file: ConfigResult, package: str = "") -> dict[str, Any]:
    spelled = yaml.load(file.header.get("text") or "", yaml.BaseLoader)
    return dict(_flat(package, OmegaConf.to_container(file.config), spelled))


def _flat(key: str, value: Any, spelled: Any) -> Iterator[tuple[str, Any]]:
    """`spelled` is the same YAML with every value as text, or the class 010 would be 8."""
    name = COMMON.sub("", key).lstrip("+")
    if isinstance(value, Mapping):
        for inner, each in value.items():
            yield from _flat(f"{key}.{inner}".lstrip("."), each, (spelled or {}).get(inner))
    elif key == "grids" and isinstance(value, list) and all(isinstance(grid, Mapping) for grid in value):
        yield key, tuple(dict(_flat("", grid, spelled and spelled[at])) for at, grid in enumerate(value))
    elif (name.startswith("storage.") and SECRET_NAME.search(name)) or _has_login(str(value)):
        raise UsageError(f"{name} holds a credential, which has no place in a file: give it in the environment.")
    else:
        yield key, marked(name, spelled if name in TEXT_KEYS and value is not None and spelled else value)


def _has_login(text: str) -> bool:
    return bool(SIGNED_URL.search(text) or USER_INFO.search(text))


def one_line(error: Exception) -> str:
    return " ".join(str(error).partition("Config search path")[0].replace('in "<file>", ', "at ").split())
