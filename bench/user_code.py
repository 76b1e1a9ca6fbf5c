"""The user's own code: importing a function of theirs by its name, and finding the files that it depends on."""

import ast
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from loaderbench.errors import UsageError

_INSTALLED = {"site-packages", "dist-packages"}
_walks: dict[tuple[Path, str | None], dict[Path, object]] = {}  # a sweep asks for each of its trials


def file_hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:12]


def imported() -> list[Path]:
    """The user's own files that this process has imported, however it found them."""
    modules = (module for name, module in list(sys.modules.items()) if not _is_never_own(name))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return [Path(file) for file in files if isinstance(file, str) and _INSTALLED.isdisjoint(file.split("/"))]


def reachable(start: Path, module: str | None) -> list[Path]:
    """`start`, and the user's files that its import statements lead to, also those that only a worker runs.

    If `start` was named as a `module`, its package is the user's own even where it is installed.
    """
    known = _walks.get((start, module))
    if known is None or any(_stamp(file) != stamp for file, stamp in known.items()):
        package = module and module.partition(".")[0]
        files = dict.fromkeys([start, *(_files_of(module, [], package) if module else [])])
        pending = list(files)
        while pending:
            found = [file for file in _imports_of(pending.pop(), start.parent, package) if file not in files]
            pending += dict.fromkeys(found)
            files |= dict.fromkeys(found)
        known = _walks[start, module] = {file: _stamp(file) for file in files}
    return list(known)


def _imports_of(file: Path, home: Path, package: str | None) -> Iterator[Path]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else iter(())
    except (SyntaxError, ValueError):
        return  # importing it will say what is wrong
    for node in nodes:
        names: list[str] = []
        match node:
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=0):
                names = [f"{module}.{alias.name}" for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level) if level <= len(file.parents):
                for alias in aliases:
                    yield from _files_under(file.parents[level - 1], [*(module or "").split("."), alias.name])
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                names = [name]
        for name in names:
            yield from _files_of(name, [home, file.parent], package)


def _files_of(module: str, folders: list[Path], package: str | None) -> Iterator[Path]:
    top, *inner = module.split(".")
    if not top.isidentifier() or _is_never_own(top):
        return
    places: list[Path] = []
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            found = spec.submodule_search_locations or ([spec.origin.removesuffix(".py")] if spec.origin else [])
            places = [Path(place) for place in found]
    if not places:  # scripts often put the folder above them on the path
        folders = [*folders, *(folder.parent for folder in folders)]
    own = [place for place in places if top == package or _INSTALLED.isdisjoint(place.parts)]
    for place in [*own, *(folder / top for folder in folders)]:
        yield from _files_under(place.parent, [place.name, *inner])


def _files_under(place: Path, parts: list[str]) -> Iterator[Path]:
    """Importing `a.b` runs `a` too."""
    for part in parts:
        place /= part
        yield from (file for file in (place / "__init__.py", place.parent / f"{place.name}.py") if file.is_file())


def _is_never_own(module: str) -> bool:
    top = module.partition(".")[0]
    return top in sys.stdlib_module_names or top in ("loaderbench", "__main__", "__mp_main__")


def _stamp(file: Path) -> object:
    with suppress(OSError):
        status = file.stat()
        return status.st_mtime_ns, status.st_size
    return None


def _split(reference: str) -> tuple[str, str]:
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise UsageError(f"Expected a factory such as path/to/file.py:make or package.module:make, got {reference!r}.")
    return place, name


def absolute(reference: str) -> str:
    """The same factory, named so that it is found from any working directory."""
    place, name = _split(reference)
    return f"{Path(place).expanduser().resolve()}:{name}" if place.endswith(".py") else reference


def source_hash(*references: str, further: str | None = None) -> str:
    """A hash of what `source_files` hold, wherever they lie. For a single file it is that file's own."""
    hashes = [file_hash(file) for file in source_files(*references, further=further)]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()[:12]


def source_files(*references: str, further: str | None = None) -> list[Path]:
    """The factories' files and the user's own that they import, found without running any of them.

    `further` lists other files, and folders of Python files, as PATH does.
    """
    places = [_split(reference)[0] for reference in references]
    starts = [(_file_of(place), None if place.endswith(".py") else place) for place in places]
    for path in map(Path, further.split(os.pathsep) if further else ()):
        starts += [(file, None) for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return list(dict.fromkeys(file for start in starts for file in reachable(*start)))


def _file_of(place: str) -> Path:
    file = Path(place)
    if not place.endswith(".py"):
        top, *inner = place.split(".")
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
        for part in inner:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
        if spec is None or spec.origin is None:
            raise UsageError(f"No module {place!r} is installed: install it, or name its file as path/to/file.py:make.")
        file = Path(spec.origin)
    if not file.is_file():
        raise UsageError(f"The factory's file {file} does not exist.")
    return file


def load(reference: str) -> Callable[..., Any]:
    place, name = _split(reference)
    module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise UsageError(f"{place} has no function {name!r}.")
    return function


def _import_file(file: Path) -> Any:
    # Its folder goes last on the path: its neighbours can be imported, but hide no installed package.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    found = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    if found and found.origin == str(file):
        return importlib.import_module(file.stem)  # under its own name, spawned workers can unpickle its classes
    name = f"_loaderbench_user_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
