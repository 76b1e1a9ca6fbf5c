"""Opening an adapter without a trial. Writing imports the library, so this is for what `apart` runs."""

from pathlib import Path
from tempfile import mkdtemp

import tiny
from loaderbench.config.groups import Groups
from loaderbench.datasets.image.geometry import Size
from loaderbench.datasets.location import Location
from loaderbench.loaders.adapter import PLAIN_FILES, LoaderSpec
from loaderbench.loaders.registry import find_adapter


def written(name, root, count=23, workers=0, data=None, **knobs):
    """The spec of prepared `data`, or of `count` tiny images, in the library's format."""
    from loaderbench.datasets.image.work import ImageWork

    root.mkdir(exist_ok=True)
    adapter, knobs = find_adapter(name), Groups().knobs("loader", name) | knobs
    knobs |= {"streaming": True} if knobs.get("streaming", False) is None else {}  # the only mode that also reads S3
    data = data or tiny.prepared(Path(mkdtemp(dir=root)), count=count)
    folder = data.folder
    if adapter.format != PLAIN_FILES:
        keys = {"workers": workers, "ranks": 1, "shuffle": True, "decoder": "pil"}
        keys |= {f"loader.{knob}": value for knob, value in knobs.items()}
        layout = adapter.layout(keys, int(data.manifest.nbytes.sum()))
        adapter.write(data, folder := Path(mkdtemp(dir=root)), {**knobs, **layout})
    return LoaderSpec(
        batch_size=4,
        workers=workers,
        knobs=knobs,
        location=Location(str(folder)),
        files=tuple(sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())),
        manifest=data.manifest,
        work=ImageWork(data.manifest.task, Size(32, 32)),
        scratch=Path(mkdtemp(dir=root)),
    )


def ids(loader):
    """Read only once the epoch has ended, so that a reused buffer shows."""
    return [id for batch in list(loader) for id in batch["id"].tolist()]
