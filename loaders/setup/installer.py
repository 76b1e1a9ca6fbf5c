"""Installing a library with pip, leaving the user's torch as it is."""

import importlib
import logging
import os
import shlex
import subprocess
import sys
import venv
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

from loaderbench.datasets.cache import build_once
from loaderbench.errors import Unavailable
from loaderbench.loaders.adapter import Package
from loaderbench.loaders.setup import environments
from loaderbench.loaders.setup.environments import Installation, locate

log = logging.getLogger(__name__)

KEPT = ("torch", "torchvision")
SHOWN_LINES = 25


class InstallFailed(Exception):
    """pip failed. The message ends with the last lines of its output."""


def install(name: str, package: Package) -> Installation:
    """Install what is missing. Raises `Unavailable` if this machine cannot, and `InstallFailed` if pip does not."""
    try:
        found = locate(name, package)
    except Unavailable:
        if not environments.pins(package) or environments.obstacle(package):
            raise
    else:
        log.info("%s %s is already installed.", package.distribution, found.version)
        return found
    if find_spec("pip") is None:
        raise Unavailable(f"This environment has no pip: run `{shlex.quote(sys.executable)} -m ensurepip`.")
    if package.isolated:
        log.info("Installing %s into an environment of its own…", package.distribution)
        _create_environment(package, lambda python: _fill(python, package, environments.pins(package), KEPT))
    else:
        log.info("Installing %s…", package.distribution)
        _fill(Path(sys.executable), package, environments.absent(package), (*KEPT, "numpy"))
    importlib.invalidate_caches()
    found = locate(name, package)
    log.info("Installed %s %s.", package.distribution, found.version)
    return found


def _create_environment(package: Package, fill: Callable[[Path], object]) -> Path:
    """Make the environment, and call `fill` with its interpreter. It gets its name only when that has succeeded."""

    def build(folder: Path) -> None:
        venv.create(folder, symlinks=True)
        # Unlike a bare path, `addsitedir` also reads the `.pth` files there, which editable installs consist of.
        lines = (f"import site; site.addsitedir({ours!a})\n" for ours in environments.our_site_folders())
        (environments.site_folder(folder) / "loaderbench-borrowed.pth").write_text("".join(lines), encoding="ascii")
        fill(environments.interpreter(folder))

    for folder in environments.places(package):
        if _writable(folder.parent):
            return build_once(folder, build)
    raise Unavailable(f"Neither {sys.prefix} nor {folder.parent} is writable: set XDG_CACHE_HOME to a place that is.")


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _fill(python: Path, package: Package, wanted: Sequence[Requirement], kept: Collection[str]) -> None:
    alone = {Requirement(text) for text in package.without_dependencies}
    with TemporaryDirectory(prefix="loaderbench-install-") as scratch:
        constraints = Path(scratch, "constraints.txt")
        constraints.write_text(
            "".join(f"{name}=={version}\n" for name in kept if (version := environments.version_of(name)))
        )
        variables = package.build_environment(Path(scratch)) if package.build_environment else {}
        if first := [str(pin) for pin in wanted if pin not in alone]:
            _pip(python, ["--constraint", str(constraints), *first], variables)
        if last := [str(pin) for pin in wanted if pin in alone]:
            _pip(python, ["--no-deps", *last], variables)


def _pip(python: Path, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    # Without bytecode, every trial would compile the library again where Python may not write it.
    command = [str(python), "-P", "-m", "pip", "install", "--compile", "--no-input", "--disable-pip-version-check"]
    done = subprocess.run(
        [*command, *arguments],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        tail = "\n".join(done.stdout.splitlines()[-SHOWN_LINES:])
        raise InstallFailed(f"pip ended with status {done.returncode}:\n{tail}")
