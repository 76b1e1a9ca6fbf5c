"""Reads a profile.json, of this release or an earlier one, back into a `Profile`."""

import dataclasses
import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from loaderbench.errors import UsageError
from loaderbench.profile.fields import SCHEMA_VERSION, Profile

PROFILE_FILE = "profile.json"


def is_profile(path: Path) -> bool:
    """Whether the path is meant as a profile: a JSON file, or a folder with a profile.json."""
    return (path / PROFILE_FILE).is_file() or (path.is_file() and path.suffix == ".json")


def read_profile(path: Path) -> Profile:
    """A stored profile. A field that its release did not have gets its default, or None.

    Args:
        path: A profile's folder, or its profile.json.
    """
    file = path / PROFILE_FILE if path.is_dir() else path
    try:
        stored = json.loads(file.read_bytes())
        if stored["schema_version"] > SCHEMA_VERSION:
            raise UsageError(f"{file} is from a later release of loaderbench: upgrade to read it.")
        profile: Profile = _rebuilt(stored, Profile)
    except OSError as error:
        raise UsageError(f"Cannot read {file} ({error.strerror}): give a folder that `profile` wrote.") from None
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{file} is not a profile, or is damaged: give one that `profile` wrote.") from None
    return profile


def _rebuilt(value: Any, kind: Any) -> Any:
    """A value from JSON as the type `kind`. Raises TypeError or ValueError if it does not fit."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        if value is None and NoneType in arguments:
            return None
        only, *others = (each for each in arguments if each is not NoneType)
        return value if others else _rebuilt(value, only)
    if kind is Any or not isinstance(origin, type):
        return value
    if dataclasses.is_dataclass(origin):
        hints = get_type_hints(origin)
        stored = {name: _rebuilt(each, hints[name]) for name, each in {**value}.items() if name in hints}
        unknown = (each.name for each in dataclasses.fields(origin) if _may_be_unknown(each, hints[each.name]))
        return origin(**dict.fromkeys(unknown) | stored)
    in_json = list if issubclass(origin, tuple) else int | float if origin is float else origin
    if not issubclass(type(value), in_json):
        raise TypeError(f"{value!r} is no {origin.__name__}")
    if hasattr(origin, "_fields"):  # a named tuple
        return origin(*map(_rebuilt, value, get_type_hints(origin).values()))
    if origin is dict and arguments:
        return {key: _rebuilt(each, arguments[1]) for key, each in value.items()}
    if origin is tuple and arguments and ... not in arguments:
        return tuple(_rebuilt(each, its) for each, its in zip(value, arguments, strict=True))
    return origin(_rebuilt(each, arguments[0]) for each in value) if arguments else value


def _may_be_unknown(field: dataclasses.Field[Any], kind: Any) -> bool:
    """Whether None stands for the field if it was not stored: it is a figure or optional, and has no default."""
    has_no_default = field.default is field.default_factory is dataclasses.MISSING
    return has_no_default and (kind is float or NoneType in get_args(kind))
