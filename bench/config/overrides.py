"""Reading `KEY=VALUE` in Hydra's grammar, except that class names and paths stay text."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, QuotedString, RangeSweep
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from loaderbench.config.schema import TEXT_KEYS, exists, split, unquoted
from loaderbench.errors import UsageError
from loaderbench.storage.secrets import LOGIN, SECRET_NAME, scrub


class Interpolation(str):
    """A value that is still to be resolved. In any other, `${` is text."""


def marked(key: str, value: Any) -> Any:
    """Class names in brackets stay text, and so does a path that exists."""
    if not isinstance(value, str) or "${" not in value:
        return value
    is_text = value.startswith("[") if key == "filter" else key in TEXT_KEYS and exists(value)
    return value if is_text else Interpolation(value)


def references(values: Iterable[Any]) -> set[str]:
    """The keys that these values refer to. A relative one starts with a dot."""
    texts = " ".join(value for value in values if isinstance(value, Interpolation))
    return set(re.findall(r"\$\{(?:oc\.select:)? *([\w.-]+) *(?=[},$\[])", texts))


class Resolver:
    """Resolves as one job would, so that `${now:…}` is the same throughout a sweep."""

    def __init__(self) -> None:
        self._last = OmegaConf.create()
        self._known: dict[str, dict[str, Any]] = {}

    def __call__(self, keys: Mapping[str, Any], choices: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the interpolations among `keys`. `${loader}` is the name that `choices` has for it."""
        if not (pending := {key: value for key, value in keys.items() if isinstance(value, Interpolation)}):
            return {}
        for key, value in pending.items():
            named = re.sub(r"\$\{(\w+)\}", lambda ref: str(choices.get(ref[1], ref[0])), value)
            pending[key] = Interpolation(named.replace("${hydra:", "${hydra."))
        hydra = {f"hydra.runtime.choices.{group}": name for group, name in choices.items()}
        # OmegaConf takes milliseconds to build a config, so it gets only what may be needed, and each such part once.
        text = " ".join([*pending, *pending.values()])
        every = {**keys, **pending, **hydra, "hydra.runtime.cwd": str(Path.cwd())}
        needed = {key: value for key, value in every.items() if key.partition(".")[0] in text}
        if (name := repr(needed)) not in self._known:
            self._known[name] = self._resolved(needed, pending)
        return self._known[name]

    def _resolved(self, keys: Mapping[str, Any], pending: Mapping[str, Any]) -> dict[str, Any]:
        setup_globals()
        config, resolved = OmegaConf.create(), {}
        OmegaConf.copy_cache(self._last, config)
        self._last = config
        try:
            for key, value in keys.items():
                is_text = type(value) is str
                OmegaConf.update(config, key, value.replace("${", "\\${") if is_text else value)
            for key in pending:
                value = OmegaConf.select(config, key, throw_on_missing=True)
                resolved[key] = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
                _refuse_secrets(key, pending[key], str(resolved[key]))
        except (OmegaConfBaseException, RecursionError) as error:
            raise UsageError(f"Cannot resolve {key}={keys[key]}: {str(error).splitlines()[0].rstrip('.')}.") from None
        return resolved


def _refuse_secrets(key: str, written: str, resolved: str) -> None:
    is_named = any(map(SECRET_NAME.search, re.findall(r"oc\.env:\W*(\w+)", written)))
    if is_named or scrub(resolved) != resolved or any(login[2] for login in LOGIN.finditer(resolved)):
        raise UsageError(f"{key}={written} would put a credential into the result files: leave it in the environment.")


Grid = dict[str, list[Any]]  # the values that each key takes
DEFAULT: Any = object()  # the value of `~KEY`
MOST_VALUES = 10_000  # in a range, unless max_trials is higher


class Added(list[Any]):
    """The values of `+KEY=` or `++KEY=`: a group, a variable or a custom loader's knob that no file need list."""


def parse(overrides: Sequence[str], sweep: bool, options: Callable[[str], list[str]], most: int = MOST_VALUES) -> Grid:
    """`options` names a group's options, for `loader=glob(*)`. Of a key given twice, the last counts."""
    grid: Grid = {}
    most = most_values(overrides, most)
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.strip().lstrip("+")
        if not re.fullmatch(r"[\w./@-]+" if equals else r"~[\w./@-]+", key):
            raise UsageError(f"Expected KEY=VALUE or ~KEY, got {override!r}.")
        if not equals:
            grid[key[1:]] = [DEFAULT]
            continue
        if not text.strip():
            raise UsageError(f"{key} has no value.")
        values = [marked(key, value) for value in _values(key, text, sweep, options, most)]
        is_added = override.lstrip().startswith("+") or isinstance(grid.get(key), Added)
        grid[key] = Added(values) if is_added else values
        if not grid[key]:
            raise UsageError(f"{override} gives no value.")
        if len(grid[key]) > 1 and not sweep:
            raise UsageError(f"{override} gives several values: add -m to sweep over them.")
    return grid


def most_values(overrides: Sequence[str], least: int = MOST_VALUES) -> int:
    """Known ahead of the other keys, so that a range is refused before it is written out."""
    limits = (re.fullmatch(r"\+*max_trials *= *(\d[\d_]*\d) *", override) for override in overrides)
    return max([least, *(int(limit[1].replace("_", "")) for limit in limits if limit)])


def _values(key: str, text: str, sweep: bool, options: Callable[[str], list[str]], most: int) -> list[Any]:
    if key == "filter":
        return split(text)
    if key == "loader.code" and text != "null":
        paths = [text] if exists(text) else split(text.removeprefix("[").removesuffix("]"))
        return [os.pathsep.join(map(unquoted, paths))]
    if key in TEXT_KEYS:
        is_one = not sweep or "." not in key or exists(text)
        return [None if part == "null" else unquoted(part) for part in ([text] if is_one else split(text))]
    try:
        override = OverridesParser.create().parse_override(f"{key}={text}")
        if isinstance(glob := override.value(), Glob):
            return glob.filter(options(key))
        if isinstance(span := override.value(), RangeSweep):
            _check_range(f"{key}={text}", span, most)
        values = list(override.sweep_iterator()) if override.is_sweep_override() else [override.value()]
    except HydraException as error:
        raise UsageError(f"Cannot read {key}={text}: {str(error).splitlines()[0]}.") from None
    return [value.text if isinstance(value, QuotedString) else value for value in values]


def _check_range(override: str, span: RangeSweep, most: int) -> None:
    length = ((span.stop or 0) - (span.start or 0)) / span.step if span.step else math.inf
    if not math.isfinite(length):
        raise UsageError(f"{override} never ends.")
    if length > most:
        raise UsageError(
            f"{override} has {math.ceil(length):,} values, above the limit of {most:,} trials: raise max_trials."
        )
