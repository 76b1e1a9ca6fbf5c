"""What `data_dir` holds, whether it is still of use, and its removal."""

import fcntl
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loaderbench.datasets import cache, catalog
from loaderbench.datasets.cache import Inventory, digest
from loaderbench.datasets.sources import files, patterns
from loaderbench.datasets.sources.source import LAYOUT
from loaderbench.errors import Unavailable, UsageError
from loaderbench.storage.settings import OWN_BUCKET

# `data_dir` may hold the user's own things too. Only folders that are named and marked like ours are ever touched.
_OURS = re.compile(r"(.+-[0-9a-f]{16})(\.partial)?")
_UPLOADED = re.compile(r"(.+-[0-9a-f]{16})-[0-9a-f]{8}")
_TELLING_KNOBS = ("samples", "labels", "tokenizer", "short_side")


@dataclass(frozen=True)
class Holding:
    folder: Path
    kind: str  # copy, index, format, minio or download
    source: str
    nbytes: int
    last_use: float
    is_stale: bool | None  # None where that cannot be told from here
    why: str = ""

    def alone(self) -> AbstractContextManager[bool]:
        """Whether no run uses it. If so, none can begin to until the block ends."""
        if self.kind == "minio":
            return _unclaimed(self.folder.parents[2])
        return cache.alone(self.folder.with_name(self.folder.name.removesuffix(".partial")))

    def remove(self) -> None:
        """One that breaks off leaves nothing that passes for whole."""
        folder, name = self.folder, self.folder.name
        with suppress(FileNotFoundError):  # another prune was quicker
            if self.kind == "minio":
                shutil.rmtree(folder.with_name(f"{name}.complete"), ignore_errors=True)
                (folder.parents[2] / "inventories" / OWN_BUCKET / name).unlink(missing_ok=True)
            elif folder.suffix != ".partial":
                shutil.rmtree(partial := folder.with_name(f"{name}.partial"), ignore_errors=True)
                folder = folder.rename(partial)
                for suffix in ("inventory", "source"):
                    folder.with_name(f"{name}.{suffix}").unlink(missing_ok=True)
            shutil.rmtree(folder)


def holdings(data_dir: Path) -> list[Holding]:
    """Finding what is stale looks at each source's files, as a run would."""
    indexes = list(map(_annotations, _folders(data_dir / "indexes")))
    copies = [_copy(folder, data_dir) for folder in _folders(data_dir / "datasets")]
    for index in indexes:  # looking at a copy's source reads them, which is no use
        with suppress(OSError):
            os.utime(cache.record_of(index.folder), (index.last_use, index.last_use))
    copies = [_unless_superseded(copy, copies) for copy in copies]
    by_fingerprint: dict[str, list[Holding]] = {}
    for copy in copies:
        by_fingerprint.setdefault(_manifest(copy.folder).get("fingerprint", ""), []).append(copy)
    found = copies + [_format(folder, by_fingerprint) for folder in _folders(data_dir / "formats")]
    found += indexes
    found += _uploads(data_dir, {one.folder.name: one for one in found})
    for file in sorted(filter(Path.is_file, data_dir.glob("downloads/*"))):
        if (status := file.stat()).st_size:
            found.append(Holding(file, "download", file.name, status.st_size, status.st_mtime, False))
    return found


def _folders(parent: Path) -> list[Path]:
    named = (one for one in parent.glob("*") if _OURS.fullmatch(one.name) and one.is_dir() and not one.is_symlink())
    return sorted(filter(_is_marked, named))


def _is_marked(folder: Path) -> bool:
    """The first release left no inventory, but the lock under which it was built."""
    marks = (folder.with_name(f"{folder.name}.{suffix}") for suffix in ("inventory", "lock"))
    return folder.suffix == ".partial" or any(mark.exists() for mark in marks)


def _holding(folder: Path, kind: str, source: str, is_stale: bool | None, why: str = "") -> Holding:
    if folder.suffix == ".partial":
        is_stale, why = True, "unfinished"
    inventory = Inventory.load(folder.with_name(f"{folder.name}.inventory"))
    nbytes = sum(sum(listing.sizes) for listing in inventory.listings) if inventory else _size(folder)
    last_use = (files.stamp(cache.record_of(folder))[1] or files.stamp(folder)[1]) / 1e9
    return Holding(folder, kind, source, nbytes, last_use, is_stale, why)


def _copy(folder: Path, data_dir: Path) -> Holding:
    made_from = cache.made_from(folder)
    if not made_from.keys() >= {"dataset", "knobs", "split"}:
        return _holding(folder, "copy", folder.name.rpartition("-")[0], True, "of an earlier release")
    name, knobs, split = made_from["dataset"], made_from["knobs"], made_from["split"]
    told = [f"{knob}={knobs[knob]}" for knob in _TELLING_KNOBS if knob in knobs]
    source = " ".join(filter(None, [name, knobs.get("path"), split, *told]))
    kind = "index" if knobs.get("in_place") else "copy"
    if files.is_url(knobs.get("path", "")):
        return _holding(folder, kind, source, None, "its bucket is not asked")
    if "path" in knobs and _is_gone(knobs["path"]):
        return _holding(folder, kind, source, True, "its source is gone")
    try:
        logging.disable(logging.WARNING)
        current = catalog.folder_of(name, catalog.source(name, knobs).recipe(split, data_dir), data_dir)
    except (UsageError, Unavailable, OSError):
        return _holding(folder, kind, source, None, "its source cannot be read")
    finally:
        logging.disable(logging.NOTSET)
    is_stale = current.name != made_from.get("original", folder.name)  # a copy of a copy goes with that
    return _holding(folder, kind, source, is_stale, "its source has changed" * is_stale)


def _is_gone(path: str) -> bool:
    try:
        Path(path).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError) and not patterns.is_pattern(path)
    return False


def _unless_superseded(holding: Holding, copies: list[Holding]) -> Holding:
    """Where the source is not looked at, a later copy that was made from the same tells as much."""
    if holding.is_stale is None and (own := _request_of(holding)):
        later = (other for other in copies if other.last_use > holding.last_use)
        if any(_request_of(other) == own for other in later):
            return replace(holding, is_stale=True, why="a newer one was made")
    return holding


def _request_of(copy: Holding) -> dict[str, Any]:
    """The dataset, knobs and split that were asked for."""
    return {key: value for key, value in cache.made_from(copy.folder).items() if key != "original"}


def _format(folder: Path, copies: dict[str, list[Holding]]) -> Holding:
    """A format goes by the content, so it outlives a copy whose files were only touched."""
    name, fingerprint = folder.name.rpartition("-")[0], cache.made_from(folder).get("fingerprint")
    if not fingerprint:
        return _holding(folder, "format", name, None, "of an earlier release")
    if not (own := copies.get(fingerprint)):
        return _holding(folder, "format", name, True, "its copy is gone")
    best = min(own, key=lambda copy: (False, None, True).index(copy.is_stale))
    return _holding(folder, "format", f"{name} of {best.source}", best.is_stale, best.why)


def _annotations(folder: Path) -> Holding:
    made_from = cache.made_from(folder)
    if not (source := made_from.get("source")):
        return _holding(folder, "index", "coco", True, "of an earlier release")
    is_stale = source.startswith("/") and made_from.get("key") != digest(LAYOUT, (source, files.stamp(source)))
    return _holding(folder, "index", source, is_stale, "its source has changed" * is_stale)


def _uploads(data_dir: Path, originals: dict[str, Holding]) -> Iterator[Holding]:
    for folder in sorted(data_dir.glob(f"minio/*/objects/{OWN_BUCKET}/*")):
        if named := _UPLOADED.fullmatch(folder.name):
            gone = Holding(folder, "minio", named[1], 0, files.stamp(folder)[1] / 1e9, True, "its copy is gone")
            yield replace(originals.get(named[1], gone), folder=folder, kind="minio", nbytes=_size(folder))


@contextmanager
def _unclaimed(home: Path) -> Iterator[bool]:
    """By a server, which locks its folder."""
    with (home / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_free = False
        else:
            is_free = True
        yield is_free


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "manifest.json").read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}


def _size(folder: Path) -> int:
    return sum(files.stamp(f"{place}/{name}")[0] for place, _, names in os.walk(folder) for name in names)
