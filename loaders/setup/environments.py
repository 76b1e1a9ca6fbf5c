"""Which interpreter runs a library: ours, that of its own environment, or one that the user names."""

import json
import os
import platform
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from platformdirs import user_cache_path

from loaderbench.datasets.cache import digest
from loaderbench.errors import Unavailable, UsageError
from loaderbench.loaders.adapter import Package

_BORROW = str(Path(__file__).with_name("borrow"))
_PROBE = """
import json, sys
versions = {}
if sys.version_info >= (3, 8):
    from importlib import metadata
    for name in sys.argv[1:]:
        versions[name] = next((each.version for each in metadata.distributions(name=name)), None)
print(json.dumps(["%d.%d" % sys.version_info[:2], versions]))
"""


@dataclass(frozen=True)
class Installation:
    python: str
    version: str
    environment: Mapping[str, str] = field(default_factory=dict)  # variables to add when starting `python`


@cache
def locate(name: str, package: Package, python: str | None = None) -> Installation:
    """Find the library without importing it. `python` is the user's choice of interpreter (`loader.python`).

    Raises `Unavailable` when the library is not there, and `UsageError` when `python` is no interpreter that fits.
    """
    if python:
        python = resolve(python)
        return Installation(python, own_version(python, package.distribution), lending())
    if package.isolated and (folder := _find(package)):
        version = version_of(package.distribution, site_folder(folder))
        if version := version or version_of(package.distribution):
            return Installation(str(interpreter(folder)), version)
    # A library that shares our environment may be in any version. An isolated one works only with its pins.
    wanting = _unmet(package) if package.isolated else absent(package)
    version = version_of(package.distribution)
    if version and not wanting:
        return Installation(sys.executable, version)
    raise Unavailable(_remedy(name, package, wanting[0].name if version else package.distribution))


def _remedy(name: str, package: Package, missing: str) -> str:
    command = f"`loaderbench install {name}`" if pins(package) else f"`pip install {package.distribution}`"
    if (reason := obstacle(package)) is None:
        return f"{missing} is not installed: run {command}."
    return f"{reason} Then run {command}." if has_build(package) else reason


def our_site_folders() -> list[str]:
    """Where this interpreter's packages are, in the order that it searches them."""
    folders = {*site.getsitepackages(), site.getusersitepackages()}
    return [folder for folder in sys.path if folder in folders]


def interpreter(environment: Path) -> Path:
    return environment / "bin" / "python"


def site_folder(environment: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


def _find(package: Package) -> Path | None:
    return next((folder for folder in places(package) if folder.is_dir()), None)


def places(package: Package) -> list[Path]:
    """Where its own environment may be. Other pins, or another environment to borrow from, give other names."""
    identity = digest(package.requirements, package.without_dependencies, our_site_folders(), sys.version_info[:2])
    roots = Path(sys.prefix, "share", "loaderbench"), user_cache_path("loaderbench")
    return [root / "environments" / f"{package.distribution}-{identity}" for root in roots]


def version_of(distribution: str, folder: Path | None = None) -> str | None:
    """The version in this environment, or in that one folder of packages."""
    found = metadata.distributions(name=distribution, path=[str(folder)] if folder else sys.path)
    return next((each.version for each in found), None)


def pins(package: Package) -> list[Requirement]:
    """The requirements that apply to this machine."""
    parsed = map(Requirement, (*package.requirements, *package.without_dependencies))
    return [pin for pin in parsed if pin.marker is None or pin.marker.evaluate()]


def absent(package: Package) -> list[Requirement]:
    """The requirements of which this environment has no version at all."""
    return [pin for pin in pins(package) if version_of(pin.name) is None]


def _unmet(package: Package) -> list[Requirement]:
    """The requirements of which this environment has no version, or another."""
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


def resolve(python: str) -> str:
    """An interpreter, given as a path, a command or a folder. Links are not followed: they select the environment."""
    path = Path(python).expanduser()
    found = shutil.which(interpreter(path) if path.is_dir() else os.path.expanduser(python))  # noqa: PTH111
    if found is None:
        raise UsageError(f"loader.python={python} is neither a Python interpreter nor a virtual environment's folder.")
    return str(Path(found).absolute())


def own_version(python: str, distribution: str) -> str:
    """The library's version in the user's interpreter. Raises if that interpreter cannot borrow our other packages."""
    minor, theirs = _probe(python, distribution, "torch", "torchvision", "loaderbench")
    ours = "{}.{}".format(*sys.version_info)
    if minor != ours:
        raise UsageError(
            f"loader.python={python} is Python {minor}, which cannot share compiled packages with loaderbench's "
            f"Python {ours}: make that environment with Python {ours}."
        )
    pip = shlex.join([python, "-m", "pip"])
    if theirs["loaderbench"] not in (None, version_of("loaderbench")):
        raise UsageError(
            f"loader.python={python} has loaderbench {theirs['loaderbench']}, and trials need this one "
            f"({version_of('loaderbench')}): run `{pip} uninstall loaderbench`."
        )
    if not (version := theirs[distribution]):
        raise Unavailable(f"loader.python={python} has no {distribution}: run `{pip} install {distribution}`.")
    if theirs["torch"] not in (None, version_of("torch")) and not theirs["torchvision"]:
        raise Unavailable(
            f"loader.python={python} has torch {theirs['torch']} but no torchvision built for it: "
            f"run `{pip} install torch=={theirs['torch']} torchvision`."
        )
    return version


def lending() -> dict[str, str]:
    """Variables that make an interpreter find our packages behind its own."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [_BORROW, os.environ.get("PYTHONPATH")])),
        "LOADERBENCH_LENT": os.pathsep.join(our_site_folders()),
    }


def _probe(python: str, *distributions: str) -> tuple[str, dict[str, str | None]]:
    try:
        answer = subprocess.run(
            [python, "-c", _PROBE, *distributions],
            env=os.environ | {"PYTHONSAFEPATH": "1"},  # `-P`, which an older Python would reject
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
            check=True,
        )
        minor, versions = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, TypeError, IndexError):
        raise UsageError(f"loader.python={python} does not run as Python: give an interpreter that does.") from None
    return minor, versions
