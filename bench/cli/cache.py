"""List what data_dir holds, or remove what no run will use again."""

import argparse
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from loaderbench.errors import UsageError
from loaderbench.formatting import byte_size, counted, listed

if TYPE_CHECKING:
    from loaderbench.storage.cache_entries import CacheEntry

_DAY_S = 86_400


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "loaderbench cache", description=__doc__, epilog="What a running sweep uses is kept, and so are downloads."
    )
    parser.add_argument("action", choices=["list", "prune"], help="prune removes what is stale")
    parser.add_argument("key", nargs="?", metavar="data_dir=FOLDER", help="by default your cache folder")
    parser.add_argument("--older-than", type=float, metavar="DAYS", help="also prune what was not used for so long")
    parser.add_argument("--all", action="store_true", help="prune everything")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be pruned")
    parsed = parser.parse_intermixed_args(argv)
    key, _, value = (parsed.key or f"data_dir={user_cache_path('loaderbench')}").partition("=")
    if key != "data_dir" or not value:
        raise UsageError(f"Expected data_dir=FOLDER, got {parsed.key!r}.")
    if parsed.action == "list" and (parsed.all or parsed.dry_run or parsed.older_than is not None):
        parser.error("--older-than, --all and --dry-run go with prune")
    if not (parsed.older_than or 0) >= 0:
        parser.error("--older-than cannot be negative")
    data_dir = Path(value).expanduser().resolve()
    if parsed.key and not data_dir.is_dir():
        raise UsageError(f"There is no folder {data_dir}: correct data_dir.")
    from loaderbench.storage.cache_entries import cache_entries, unproven

    found = cache_entries(data_dir)
    if names := [str(folder.relative_to(data_dir)) for folder in unproven(data_dir, found)]:
        print(f"Left alone, with no proof that loaderbench made them: {listed(names, 10)}.", file=sys.stderr)
    if parsed.action == "list":
        _list(found, data_dir)
        return 0
    days = 0 if parsed.all else parsed.older_than
    before = 0 if days is None else time.time() - days * _DAY_S
    unwanted = [one for one in found if one.kind != "download" and (one.is_stale or one.last_use < before)]
    return _prune(unwanted, data_dir, parsed.dry_run)


def _list(found: list["CacheEntry"], data_dir: Path) -> None:
    from loaderbench.console import tabulated

    rows = [("kind", "size", "last use", "state", "source", "folder")]
    for one in sorted(found, key=lambda one: -one.last_use):
        used = datetime.fromtimestamp(one.last_use).strftime("%Y-%m-%d %H:%M")
        rows.append(
            (one.kind, byte_size(one.nbytes), used, _state(one), one.source, str(one.path.relative_to(data_dir)))
        )
    if found:
        print(*map(str.rstrip, tabulated(rows)), "", sep="\n")
    stale = sum(one.nbytes for one in found if one.is_stale)
    hint = f", of which {byte_size(stale)} is stale: `loaderbench cache prune` removes that" if stale else ""
    print(f"{data_dir} holds {byte_size(sum(one.nbytes for one in found))}{hint}.")


def _state(entry: "CacheEntry") -> str:
    state = {True: "stale", False: "current", None: "unknown"}[entry.is_stale]
    state += f" ({entry.why})" if entry.why else ""
    with suppress(OSError), entry.exclusively() as is_free:
        state += "" if is_free else ", in use"
    return state


def _prune(unwanted: list["CacheEntry"], data_dir: Path, is_dry: bool) -> int:
    freed = failures = 0
    for one in unwanted:
        what = f"{one.path.relative_to(data_dir)} ({byte_size(one.nbytes)}, {one.source})"
        try:
            with one.exclusively() as is_free:
                kept = one.remove() if is_free and not is_dry else []
        except OSError as error:
            print(f"Cannot remove {what}: {error.strerror}.", file=sys.stderr)
            failures += 1
            continue
        freed += one.nbytes * is_free
        if kept:
            what += f", except for {counted(len(kept), 'file')} that loaderbench did not write: {listed(kept)}"
        print(f"{'Would remove' if is_dry else 'Removed'} {what}" if is_free else f"Kept {what}, which is in use")
    print(f"{'Would free' if is_dry else 'Freed'} {byte_size(freed)} in {data_dir}.")
    return int(bool(failures))
