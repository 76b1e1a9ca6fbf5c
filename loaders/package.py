"""How a library is installed, imported and kept from calling out."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Package:
    distribution: str  # whose version is the row's `loader_version`
    modules: tuple[str, ...]  # imported before the clock starts
    requirements: tuple[str, ...] = ()  # for `loaderbench install`; none if it comes with loaderbench
    isolated: bool = False  # its pins clash with ours, so it gets an environment of its own
    environment: Mapping[str, str] = field(default_factory=dict)  # set before the first import
    calls_home: bool = False  # no switch stops it, so it is left no route but to the storage
