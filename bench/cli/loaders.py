"""`loaderbench loaders`: what each library supports, and whether it is here."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from loaderbench.console import tabulated
from loaderbench.errors import Unavailable
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.loaders.setup.environments import locate

COLUMNS = ("name", "version", "available", "detection", "filter", "ranks", "local", "remote", "resume")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loaderbench loaders", description="What each library supports, and whether it is installed."
    )
    parser.add_argument("--json", action="store_true", help="print a list with an object per library")
    as_json = parser.parse_args(argv).json
    libraries = [_describe(name) for name in adapter_names()]
    print(json.dumps(libraries, indent=2) if as_json else _table(libraries))
    return 0


def _describe(name: str) -> dict[str, Any]:
    library = {"name": name, "distribution": None, "version": None, "available": False, "remedy": None}
    try:
        adapter = find_adapter(name)
    except Exception as error:  # another package's broken adapter must not hide the rest
        return library | {"remedy": f"Its adapter does not load ({error!r}): mend or uninstall the package it is from."}
    library |= {"distribution": adapter.package.distribution} | asdict(adapter.supports)
    try:
        return library | {"available": True, "version": locate(name, adapter.package).version}
    except Unavailable as error:
        return library | {"remedy": str(error)}


def _table(libraries: list[dict[str, Any]]) -> str:
    rows = [COLUMNS, *([_cell(library.get(column)) for column in COLUMNS] for library in libraries)]
    remedies = [f"{library['name']}: {library['remedy']}" for library in libraries if library["remedy"]]
    return "\n".join([*map(str.rstrip, tabulated(rows)), "", *remedies]).rstrip()


def _cell(value: bool | str | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value or "-"
