"""Adapters by name: the modules and folders beside this one, and those that other packages offer as entry points."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from loaderbench import user_code
from loaderbench.errors import UsageError, unknown
from loaderbench.loaders.adapter import Adapter, Knobs, Package, Spec, Support

ENTRY_POINT_GROUP = "loaderbench.adapters"
_NOT_LIBRARIES = {"adapter", "registry", "setup", "shared"}
_OUR_KNOBS = ("factory", "count", "units", "unit", "audit", "code")


class Custom(Adapter):
    """`loader=custom`: a function of the user's makes the loader, on the user's own data."""

    package = Package("loaderbench", modules=())
    supports = Support(filter=None, remote=False, subsets=False, modalities=("image",))

    def open(self, spec: Spec) -> Iterable[Any]:
        loader: Iterable[Any] = user_code.load(spec.knobs["factory"])(self.users_spec(spec))
        return loader

    def users_spec(self, spec: Spec) -> Spec:
        """The spec with only the knobs that the user added. A null one counts as not set, as in best.yaml."""
        added = {name: value for name, value in spec.knobs.items() if name not in _OUR_KNOBS and value is not None}
        return replace(spec, knobs=added)

    def code(self, knobs: Knobs) -> tuple[list[str], str | None]:
        """The user's functions and further files. A change in them makes it another loader."""
        return [*filter(None, [knobs["factory"], knobs.get("count"), knobs.get("units")])], knobs.get("code")


def adapter_names() -> list[str]:
    return [*_built_in(), *_plugged_in()]


@cache
def find_adapter(name: str, reference: str | None = None) -> Adapter:
    """The adapter of that name, or the class at `reference` (the key `loader.adapter`) in its place."""
    if name == "custom":  # no library, so it is not among the names
        return Custom()
    if reference:
        found = user_code.load(reference)
    elif name in _built_in():
        module = importlib.import_module(f"loaderbench.loaders.{name}")
        classes = (value for _, value in inspect.getmembers(module, inspect.isclass))
        (found,) = (cls for cls in classes if issubclass(cls, Adapter) and cls.__module__ == module.__name__)
    elif name in _plugged_in():
        found = _plugged_in()[name].load()
    else:
        raise unknown("loader", name, adapter_names())
    adapter = found()
    if not isinstance(adapter, Adapter):
        raise UsageError(f"{reference or name} must be a subclass of loaderbench's Adapter.")
    return adapter


@cache
def _built_in() -> list[str]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [module.name for module in modules if module.name not in _NOT_LIBRARIES]


@cache
def _plugged_in() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP) if point.name not in _built_in()}
