"""A package's requirements, against what is installed and what this machine can build."""

import platform
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from loaderbench.loaders.package import Package


def version_of(distribution: str, folder: Path | None = None) -> str | None:
    """The version in this environment, or in that one folder of packages."""
    found = metadata.distributions(name=distribution, path=[str(folder)] if folder else sys.path)
    return next((each.version for each in found), None)


def pins(package: Package) -> list[Requirement]:
    """The requirements that apply to this machine."""
    parsed = map(Requirement, (*package.requirements, *package.without_dependencies))
    return [pin for pin in parsed if pin.marker is None or pin.marker.evaluate()]


def absent(package: Package) -> list[Requirement]:
    """Those of which this environment has no version at all."""
    return [pin for pin in pins(package) if version_of(pin.name) is None]


def unmet(package: Package) -> list[Requirement]:
    """Those of which this environment has no version, or another."""
    return [pin for pin in pins(package) if not ((version := version_of(pin.name)) and version in pin.specifier)]


def has_build(package: Package) -> bool:
    return not package.platforms or not {sys.platform, _this_platform()}.isdisjoint(package.platforms)


def obstacle(package: Package) -> str | None:
    """A sentence on why this machine cannot install the package, if it cannot."""
    if not has_build(package):
        return f"{package.distribution} has no build for {_this_platform()}, only for {', '.join(package.platforms)}."
    return package.lacks() if package.lacks else None


def _this_platform() -> str:
    return f"{sys.platform}-{platform.machine()}"
