"""`loaderbench install`: the optional libraries, what text, audio and video need, and MinIO."""

import argparse
import logging

from loaderbench.datasets.extras import EXTRAS, modules_of
from loaderbench.errors import Unavailable, unknown
from loaderbench.loaders.adapter import Package
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.loaders.setup.installer import InstallFailed, install

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    known = [*adapter_names(), *EXTRAS, "minio"]
    parser = argparse.ArgumentParser(
        prog="loaderbench install",
        description="Install optional libraries, leaving torch, torchvision and numpy as they are. "
        "A library whose pins clash gets a small environment of its own.",
    )
    parser.add_argument("names", nargs="+", metavar="NAME", help=f"all, or any of: {', '.join(known)}")
    parser.add_argument("--if-possible", action="store_true", help="skip what this machine cannot build or get")
    arguments = parser.parse_args(argv)
    for name in arguments.names:
        if name not in (*known, "all"):
            raise unknown("library", name, [*known, "all"])
    names = known if "all" in arguments.names else dict.fromkeys(arguments.names)
    succeeded = [_try_to_install(name, arguments.if_possible) for name in names]
    return 0 if all(succeeded) else 1


def _try_to_install(name: str, if_possible: bool) -> bool:
    try:
        if name == "minio":
            from loaderbench.storage.minio import install_minio

            install_minio()
        elif name in EXTRAS:
            install(name, Package(modules_of(name)[0], modules=(), requirements=EXTRAS[name]))
        else:
            install(name, find_adapter(name).package)
    except (Unavailable, InstallFailed) as error:
        if if_possible and isinstance(error, Unavailable):
            log.warning("Skipped %s: %s", name, error)
            return True
        log.error("Could not install %s: %s", name, error)
        return False
    return True
