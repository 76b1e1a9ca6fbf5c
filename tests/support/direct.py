"""Opening an adapter without a trial. Only for a function that `abroad.call` runs."""

import tempfile
from dataclasses import replace
from pathlib import Path

import tiny
from abroad import written
from loaderbench.config.groups import Groups
from loaderbench.datasets.location import Location
from loaderbench.loaders.adapter import PLAIN_FILES
from loaderbench.loaders.registry import find_adapter


def spec_of(name, root, **knobs):
    """Like `abroad.written`, also for the libraries that read plain files."""
    if find_adapter(name).format != PLAIN_FILES:
        return written(name, root, **knobs)
    data = tiny.prepared(Path(tempfile.mkdtemp(dir=root)))
    return replace(
        written("webdataset", root),
        knobs=Groups().knobs("loader", name) | knobs,
        location=Location(str(data.folder)),
        files=tuple(data.manifest.key(id) for id in range(len(data))),
    )


def ids_of(loader):
    return [id for batch in loader for id in batch["id"].tolist()]
