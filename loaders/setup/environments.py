"""Which interpreter runs a library, and which version it has."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata

from loaderbench.datasets.errors import Unavailable
from loaderbench.loaders.package import Package


@dataclass(frozen=True)
class Installation:
    python: str
    version: str
    environment: Mapping[str, str] = field(default_factory=dict)  # variables to add when starting `python`


def locate(name: str, package: Package, python: str | None = None) -> Installation:
    """Find the library without importing it. `python` is the user's choice of interpreter (`loader.python`)."""
    try:
        return Installation(sys.executable, metadata.version(package.distribution))
    except metadata.PackageNotFoundError:
        raise Unavailable(f"{package.distribution} is not installed: run `loaderbench install {name}`.") from None
