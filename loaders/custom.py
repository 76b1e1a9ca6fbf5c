"""`loader=custom`: the user's own loader, which brings its own data."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from loaderbench import factory
from loaderbench.loaders.adapter import Adapter, Knobs, Support
from loaderbench.loaders.package import Package
from loaderbench.loaders.spec import Spec

_OUR_KNOBS = ("factory", "count", "units", "unit", "audit", "code")


class Custom(Adapter):
    package = Package("loaderbench", modules=())
    supports = Support(filter=None, remote=False, subsets=False, modalities=("image",))

    def open(self, spec: Spec) -> Iterable[Any]:
        loader: Iterable[Any] = factory.load(spec.knobs["factory"])(self.users_spec(spec))
        return loader

    def users_spec(self, spec: Spec) -> Spec:
        """With only the knobs that the user added. A null is a key that is not set, here as in best.yaml."""
        added = {name: value for name, value in spec.knobs.items() if name not in _OUR_KNOBS and value is not None}
        return replace(spec, knobs=added)

    def code(self, knobs: Knobs) -> tuple[list[str], str | None]:
        """What makes it this loader and no other: its functions, and further files."""
        return [*filter(None, [knobs["factory"], knobs.get("count"), knobs.get("units")])], knobs.get("code")
