"""Globs, ranges and choices in `dataset.path`."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from fnmatch import fnmatchcase

from braceexpand import braceexpand

from loaderbench.datasets.sources.tree import Folder, Tree
from loaderbench.errors import UsageError

_SIGNS = re.compile(r"[{*?\[]")
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")
LONGEST_RANGE = 1_000_000


def is_pattern(path: str) -> bool:
    return bool(_SIGNS.search(path))


def fixed_folder(pattern: str) -> str:
    """The deepest folder that holds everything the pattern can match."""
    return _SIGNS.split(pattern)[0].rpartition("/")[0]


def expanded(pattern: str) -> Iterator[str]:
    """Its braces expanded as the shell and WebDataset do: `{000..099}`, `{a,b}`."""
    # braceexpand holds a whole range in memory.
    if any(abs(int(last) - int(first)) > LONGEST_RANGE for first, last in _RANGE.findall(pattern)):
        raise UsageError(f"A range in {pattern} has more than {LONGEST_RANGE:,} numbers: correct it, or use a *.")
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:
        return iter([pattern])  # an unbalanced brace is a part of a name


def matching_files(tree: Tree, pattern: str, expected: str) -> list[str]:
    """The files that a path or pattern names, each once. Every alternative in its braces must match something."""
    paths = []
    for glob in [pattern] if tree.is_file(pattern) else expanded(pattern):
        if not (found := [glob] if tree.is_file(glob) else tree.glob(glob)):
            raise UsageError(f"No file matches {glob}: {expected}.")
        paths += found
    return list(dict.fromkeys(paths))


def matches(top: Folder, glob: str) -> Iterator[str | Folder]:
    """What matches beneath `top`: files as their paths, and folders."""
    return _matches(top, glob[len(top.path) + 1 :].split("/"))


def narrowed(top: Folder, pattern: str, expected: str) -> Folder:
    """`top` with only the files that match, or lie in a folder that does."""
    paths: set[str] = set()
    for glob in expanded(pattern):
        if not (found := list(matches(top, glob))):
            raise UsageError(f"No file matches {glob}: {expected}.")
        paths.update(path for one in found for path in ([one] if isinstance(one, str) else one.paths()))
    return Folder.from_paths(top.path, paths)


def _matches(folder: Folder, parts: list[str]) -> Iterator[str | Folder]:
    first, *rest = parts
    if first == "**":
        for inner in folder.walk():
            yield from _matches(inner, rest or ["*"])
        return
    for name in _named(list(folder.folders), first):
        yield from _matches(folder.folders[name], rest) if rest else [folder.folders[name]]
    if not rest:
        yield from (f"{folder.path}/{name}" for name in _named(folder.files, first))


def _named(names: list[str], part: str) -> list[str]:
    """The sorted `names` that match. An exact name comes first, since it may hold brackets itself."""
    at = bisect_left(names, part)
    if names[at : at + 1] == [part]:
        return [part]
    return [name for name in names if fnmatchcase(name, part)] if is_pattern(part) else []
