"""The limits of this process's cgroup. Standard library only."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS = Path("/proc/self")
# A limit, the bytes in use, and the entries of memory.stat for the cached files among them, under cgroup v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit over this process, and the bytes that are held against it."""
    for group in cgroup_folders("memory"):
        for limit_file, usage_file, cached in _MEMORY_FILES:
            limit, held = None, 0
            with suppress(OSError, ValueError):
                limit = int((group / limit_file).read_text())
                held = int((group / usage_file).read_text())
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                held -= sum(int(statistics.get(name, 0)) for name in cached)
            if limit is not None:
                yield limit, max(0, held)


def cgroup_folders(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it. Slurm limits the job, some levels above a task."""
    try:
        memberships, mounts = (os.fsdecode((_PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    # Version 1 has a hierarchy for each controller. Version 2 has one for all, without a name.
    own = {name: path for names, path in re.findall(r"(?m)^\d+:(.*?):(.*)", memberships) for name in names.split(",")}
    for root, place, kind, options in re.findall(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)", mounts):
        name = "" if kind == "cgroup2" else controller
        if name in own and name in ("", *options.split(",")) and Path(own[name]).is_relative_to(root):
            group = Path(own[name]).relative_to(root)  # a container sees only its own part of the hierarchy
            yield from (place / level for level in (group, *group.parents))
