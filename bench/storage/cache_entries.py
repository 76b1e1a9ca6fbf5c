"""What `data_dir` holds, whether it is still of use, and its removal.

`data_dir` may hold the user's own things too, so a name proves nothing. A folder is an entry only if we recorded that
we made it, and only the files in its inventory are ever removed.
"""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from loaderbench.datasets import cache, catalog
from loaderbench.datasets.cache import Inventory, digest, file_sizes
from loaderbench.datasets.sources import patterns
from loaderbench.datasets.sources.source import LAYOUT
from loaderbench.datasets.sources.tree import is_url, stamp
from loaderbench.errors import Unavailable, UsageError
from loaderbench.storage import minio
from loaderbench.storage.settings import OWN_BUCKET

_NAMED_LIKE_OURS = re.compile(r"(.+-[0-9a-f]{16})((\.[0-9a-f]+)?\.(partial|kept))?")
_UPLOADED = re.compile(r"(.+-[0-9a-f]{16})-[0-9a-f]{8}")
# The folders of `data_dir`, and what the record of an entry in each must say.
_RECORDED = {"datasets": {"dataset", "knobs", "split"}, "formats": {"fingerprint"}, "indexes": {"source", "key"}}
_SHOWN_KNOBS = ("samples", "labels", "tokenizer", "short_side")

Kind = Literal["copy", "index", "format", "unfinished", "minio", "download"]

_CHANGED = "its source, or how it is prepared, has changed"


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    kind: Kind
    source: str
    nbytes: int
    last_use: float
    is_stale: bool | None  # None where that cannot be told from here
    why: str = ""

    def exclusively(self) -> AbstractContextManager[bool]:
        """Whether no run uses it. If so, none can begin to until the block ends."""
        if self.kind == "download":
            return nullcontext(True)
        if self.kind == "minio":
            return _without_server(self.path.parents[2])
        return cache.exclusively(self.path.with_name(self.source) if self.kind == "unfinished" else self.path)

    def remove(self) -> list[str]:
        """Returns the files that were kept, because we did not write them or they have been changed."""
        folder = self.path
        if self.kind == "unfinished":
            cache.remove_unfinished(folder.with_name(self.source))
            return []
        file = minio.inventory_of(folder, folder.parents[1]) if self.kind == "minio" else cache.inventory_of(folder)
        if not (inventory := Inventory.load(file)):  # another prune was quicker
            return []
        kept = inventory.remove_from(folder, keep=inventory.damaged(folder))
        if self.kind == "minio":
            minio.remove_object(folder.with_name(f"{folder.name}.complete"))
        else:
            cache.record_of(folder).unlink(missing_ok=True)
        file.unlink()  # last, so that a removal that broke off is seen as damage
        return kept


def cache_entries(data_dir: Path) -> list[CacheEntry]:
    """Finding what is stale looks at each source's files, as a run would."""
    indexes = list(map(_coco_index, _finished(data_dir / "indexes")))
    copies = [_copy(folder, data_dir) for folder in _finished(data_dir / "datasets")]
    for index in indexes:  # looking at a copy's source opens its index, which must not count as a use
        with suppress(OSError):
            os.utime(cache.record_of(index.path), (index.last_use, index.last_use))
    copies = [_unless_superseded(copy, copies) for copy in copies]
    by_fingerprint: dict[str, list[CacheEntry]] = {}
    for copy in copies:
        by_fingerprint.setdefault(_fingerprint(copy.path), []).append(copy)
    found = [*copies, *(_format(folder, by_fingerprint) for folder in _finished(data_dir / "formats")), *indexes]
    found += _uploads(data_dir, {one.path.name: one for one in found})
    found += _unfinished(data_dir)
    for file in sorted(filter(Path.is_file, data_dir.glob("downloads/*"))):
        if (status := file.stat()).st_size:
            found.append(CacheEntry(file, "download", file.name, status.st_size, status.st_mtime, False))
    return found


def unproven(data_dir: Path, entries: list[CacheEntry]) -> list[Path]:
    """The folders that are named like ours but are no entry, so that users learn why their space is not freed."""
    named = [folder for parent in _RECORDED for folder in _named(data_dir / parent, _NAMED_LIKE_OURS)]
    for home in _named(data_dir / "minio", re.compile(r"\d+")):
        named += _named(home / "objects" / OWN_BUCKET, _UPLOADED) if minio.is_our_home(home) else [home]
    return sorted(set(named) - {entry.path for entry in entries})


def _named(parent: Path, name: re.Pattern[str]) -> list[Path]:
    return sorted(one for one in parent.glob("*") if name.fullmatch(one.name) and one.is_dir() and not one.is_symlink())


def _finished(parent: Path) -> Iterator[Path]:
    for folder in _named(parent, _NAMED_LIKE_OURS):
        if cache.made_from(folder).keys() >= _RECORDED[parent.name] and Inventory.load(cache.inventory_of(folder)):
            yield folder


def _unfinished(data_dir: Path) -> Iterator[CacheEntry]:
    for parent in _RECORDED:
        for folder in _named(data_dir / parent, _NAMED_LIKE_OURS):
            name = _NAMED_LIKE_OURS.sub(r"\1", folder.name)
            if folder == cache.unfinished(folder.with_name(name)):
                with suppress(FileNotFoundError):  # its build has just ended
                    nbytes = sum(file_sizes(folder, follow_links=False).values())
                    yield CacheEntry(folder, "unfinished", name, nbytes, folder.stat().st_mtime, True, "unfinished")


def _entry(folder: Path, kind: Kind, source: str, is_stale: bool | None, why: str = "") -> CacheEntry:
    nbytes = sum(size for _, size in Inventory.load(cache.inventory_of(folder)) or ())
    return CacheEntry(folder, kind, source, nbytes, stamp(cache.record_of(folder))[1] / 1e9, is_stale, why)


def _copy(folder: Path, data_dir: Path) -> CacheEntry:
    made_from = cache.made_from(folder)
    name, knobs, split = made_from["dataset"], made_from["knobs"], made_from["split"]
    shown = [f"{knob}={knobs[knob]}" for knob in _SHOWN_KNOBS if knob in knobs]
    source = " ".join(filter(None, [name, knobs.get("path"), split, *shown]))
    kind: Kind = "index" if knobs.get("in_place") else "copy"
    if is_url(knobs.get("path", "")):
        return _entry(folder, kind, source, None, "its bucket is not asked")
    if "path" in knobs and _is_gone(knobs["path"]):
        return _entry(folder, kind, source, True, "its source is gone")
    try:
        logging.disable(logging.WARNING)
        current = catalog.folder_of(name, catalog.source(name, knobs).recipe(split, data_dir), data_dir)
    except (UsageError, Unavailable, OSError):
        return _entry(folder, kind, source, None, "its source cannot be read")
    finally:
        logging.disable(logging.NOTSET)
    is_stale = current.name != made_from.get("original", folder.name)  # a resized copy is as stale as its original
    return _entry(folder, kind, source, is_stale, _CHANGED * is_stale)


def _is_gone(path: str) -> bool:
    try:
        Path(path).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError) and not patterns.is_pattern(path)
    return False


def _unless_superseded(copy: CacheEntry, copies: list[CacheEntry]) -> CacheEntry:
    """Where the source cannot be looked at, a later copy for the same request shows that it has changed."""
    if copy.is_stale is None:
        request = _request_of(copy)
        if any(other.last_use > copy.last_use and _request_of(other) == request for other in copies):
            return replace(copy, is_stale=True, why="a newer one was made")
    return copy


def _request_of(copy: CacheEntry) -> dict[str, Any]:
    """The dataset, knobs and split that were asked for."""
    return {key: value for key, value in cache.made_from(copy.path).items() if key in _RECORDED["datasets"]}


def _format(folder: Path, copies: dict[str, list[CacheEntry]]) -> CacheEntry:
    """A format depends on the content alone, so it outlives a copy whose source files were only touched."""
    name = folder.name.rpartition("-")[0]
    if not (own := copies.get(cache.made_from(folder)["fingerprint"])):
        return _entry(folder, "format", name, True, "its copy is gone")
    best = min(own, key=lambda copy: (False, None, True).index(copy.is_stale))
    return _entry(folder, "format", f"{name} of {best.source}", best.is_stale, best.why)


def _coco_index(folder: Path) -> CacheEntry:
    made_from = cache.made_from(folder)
    source = made_from["source"]
    is_stale = source.startswith("/") and made_from["key"] != digest(LAYOUT, (source, stamp(source)))
    return _entry(folder, "index", source, is_stale, _CHANGED * is_stale)


def _uploads(data_dir: Path, originals: dict[str, CacheEntry]) -> Iterator[CacheEntry]:
    """The copies in our MinIO, each as stale as what it was uploaded from."""
    for home in filter(minio.is_our_home, sorted(data_dir.glob("minio/*"))):
        for folder in _named(home / "objects" / OWN_BUCKET, _UPLOADED):
            if inventory := Inventory.load(minio.inventory_of(folder, home / "objects")):
                name, nbytes = _UPLOADED.sub(r"\1", folder.name), sum(size for _, size in inventory)
                gone = CacheEntry(folder, "minio", name, nbytes, stamp(folder)[1] / 1e9, True, "its copy is gone")
                yield replace(originals.get(name, gone), path=folder, kind="minio", nbytes=nbytes)


@contextmanager
def _without_server(home: Path) -> Iterator[bool]:
    with minio.claim(home) or nullcontext() as claimed:
        yield claimed is not None


def _fingerprint(folder: Path) -> str:
    try:
        return str(json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["fingerprint"])
    except (OSError, ValueError, TypeError, KeyError):
        return ""
