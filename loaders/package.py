"""How a library is installed, imported and kept from calling out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, eq=False)
class Package:
    distribution: str  # whose version is the row's `loader_version`
    modules: tuple[str, ...]  # imported before the clock starts
    requirements: tuple[str, ...] = ()  # `name==version`, for `loaderbench install`; none if it comes with loaderbench
    isolated: bool = False  # its pins clash with ours, so it gets an environment of its own
    environment: Mapping[str, str] = field(default_factory=dict)  # set before the first import
    calls_home: bool = False  # no switch stops it, so it is left no route but to the storage
    without_dependencies: tuple[str, ...] = ()  # further requirements, installed last and with `--no-deps`
    platforms: tuple[str, ...] = ()  # where a build exists, as `linux` or `linux-x86_64`; none means everywhere
    lacks: Callable[[], str | None] | None = None  # a sentence: what is missing to build it, and the command to get it
    build_environment: Callable[[Path], Mapping[str, str]] | None = None  # variables for pip, given a scratch folder
