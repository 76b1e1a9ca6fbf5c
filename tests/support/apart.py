"""Tries an adapter in a contained process of its own, so that pytest never imports the library."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import metadata, resources
from pathlib import Path
from tempfile import mkdtemp

import pytest
from omegaconf import OmegaConf

import tiny
from loaderbench.datasets.geometry import Size
from loaderbench.datasets.location import Location
from loaderbench.loaders.registry import find_adapter
from loaderbench.loaders.spec import LoaderSpec


@contextmanager
def process_for(name):
    """Yields `call(function, *arguments)`. The function must come from a module in this folder."""
    package = find_adapter(name).package
    try:
        metadata.version(package.distribution)
    except metadata.PackageNotFoundError:
        pytest.skip(f"{package.distribution} is not installed: run `loaderbench install {name}`")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=_contain, initargs=(package.environment,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result(timeout=300)


def _contain(environment):
    os.environ.update(environment)
    root = Path(__file__).resolve().parents[2]
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root]
    multiprocessing.set_start_method(None, force=True)  # the platform's own, as in a trial


def written(name, folder, count, **knobs):
    """The spec of `count` small images, written in the library's format."""
    from loaderbench.datasets.work import Work

    defaults = OmegaConf.create((resources.files("loaderbench.conf") / "loader" / f"{name}.yaml").read_text())
    knobs = {**defaults, **knobs}
    data = tiny.prepared(folder / "prepared", count=count)
    (folder / name).mkdir()
    find_adapter(name).write(data, folder / name, knobs)
    return LoaderSpec(
        batch_size=4,
        workers=0,
        knobs=knobs,
        location=Location(str(folder / name)),
        files=tuple(sorted(path.name for path in (folder / name).iterdir())),
        manifest=data.manifest,
        work=Work("classification", Size(32, 32)),
        scratch=Path(mkdtemp(dir=folder)),
    )


def ids(loader):
    return [id for batch in loader for id in batch["id"].tolist()]
