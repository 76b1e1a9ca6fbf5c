"""Calling a test's function in the interpreter of a library, contained as a trial would be."""

import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

import tiny
from loaderbench import conf
from loaderbench.datasets.errors import Unavailable
from loaderbench.datasets.geometry import Size
from loaderbench.datasets.location import Location
from loaderbench.loaders.registry import find_adapter
from loaderbench.loaders.setup.environments import locate
from loaderbench.loaders.spec import LoaderSpec
from loaderbench.trial.containment import contained

CALL = "import pickle, runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](*pickle.load(sys.stdin.buffer))"


def installed(name):
    try:
        return locate(name, find_adapter(name).package)
    except Unavailable as error:
        pytest.skip(str(error))


def call(name, function, *arguments):
    variables = contained(find_adapter(name).package, None) | {"PYTHONPATH": str(Path(__file__).parent)}
    return subprocess.run(
        [installed(name).python, "-P", "-c", CALL, function.__code__.co_filename, function.__name__],
        input=pickle.dumps(arguments),
        env=os.environ | variables,
        capture_output=True,
        timeout=240,
    )


def written(name, root, **knobs):
    """The spec of 23 tiny images in the library's format. Only for the function that `call` runs."""
    from loaderbench.datasets.work import Work

    folder = Path(tempfile.mkdtemp(dir=root))
    data = tiny.prepared(Path(tempfile.mkdtemp(dir=root)))
    knobs = yaml.safe_load((Path(conf.__file__).parent / "loader" / f"{name}.yaml").read_text()) | knobs
    find_adapter(name).write(data, folder, knobs)
    return LoaderSpec(
        batch_size=4,
        workers=2,
        knobs=knobs,
        location=Location(str(folder)),
        files=tuple(sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())),
        manifest=data.manifest,
        work=Work("classification", Size(32, 32)),
        scratch=Path(tempfile.mkdtemp(dir=root)),
    )
