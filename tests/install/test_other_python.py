import json
import os
import subprocess
import sys

import pytest

from commands import rows_of
from hosting import files_of, plain_venv, put
from loaderbench.errors import Unavailable, UsageError
from loaderbench.loaders.adapter import Package
from loaderbench.loaders.setup import environments
from loaderbench.loaders.setup.environments import locate

# One that we have too, so that there is something to win against.
SHARED = Package("filelock", ("filelock",))
# What setuptools leaves of an editable install: a finder, at the end of the list.
EDITABLE = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {file!r}) if name == "filelock" else None
sys.meta_path.append(Finder)
"""


def evaluate(installation, code):
    command = [installation.python, "-P", "-c", code]
    return subprocess.check_output(command, env=os.environ | installation.environment, text=True).strip()


def fake_python(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("spelling", ["", "bin/python"])
def test_its_own_packages_win_and_ours_fill_in(tmp_path, spelling):
    found = locate("toy", SHARED, str(plain_venv(tmp_path / "their env", filelock="0.1") / spelling))
    assert found.version == "0.1"
    code = "import filelock, loaderbench.errors, packaging; print(filelock.__version__)"
    assert evaluate(found, code) == "0.1"


def test_its_editable_install_wins_too(tmp_path):
    checkout = tmp_path / "checkout.py"
    checkout.write_text("__version__ = 'checkout'")
    theirs = plain_venv(tmp_path / "theirs", filelock="0.1")
    (environments.site_folder(theirs) / "filelock.py").unlink()
    put(theirs, {"finder.py": EDITABLE.format(file=str(checkout)), "editable.pth": "import finder"})
    assert evaluate(locate("toy", SHARED, str(theirs)), "import filelock; print(filelock.__version__)") == "checkout"


def test_the_users_own_start_up_file_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.greeting = 'hello'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = locate("toy", SHARED, str(plain_venv(tmp_path / "theirs", filelock="0.1")))
    assert evaluate(found, "import sys, packaging; print(sys.greeting)") == "hello"


@pytest.mark.parametrize(
    ("versions", "error", "message"),
    [
        ({}, Unavailable, "has no filelock: run .* install filelock"),
        ({"filelock": "0.1", "torch": "0.1"}, Unavailable, "has torch 0.1 but no torchvision"),
        ({"filelock": "0.1", "loaderbench": "0.0.1"}, UsageError, "has loaderbench 0.0.1"),
    ],
)
def test_an_environment_that_would_measure_something_else_is_refused(tmp_path, versions, error, message):
    with pytest.raises(error, match=message):
        locate("toy", SHARED, str(plain_venv(tmp_path / "theirs", **versions)))


def test_another_minor_version_is_refused(tmp_path):
    python = fake_python(tmp_path / "python", f"echo '{json.dumps(['3.7', {}])}'")
    with pytest.raises(UsageError, match=rf"is Python 3\.7, .* with Python 3\.{sys.version_info.minor}"):
        locate("toy", SHARED, python)


def test_what_is_no_interpreter_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(UsageError, match="neither a Python interpreter nor"):
            locate("toy", SHARED, str(path))
    for script in ("exit 3", "echo 3", "true"):
        with pytest.raises(UsageError, match="does not run as Python"):
            locate("toy", SHARED, fake_python(tmp_path / script, script))


@pytest.mark.slow
def test_two_versions_are_compared_in_one_sweep(host, tmp_path):
    def library(version):
        return files_of("fits", version, code=f"open({str(tmp_path / 'imported')!r}, 'a').write(__version__ + ' ')")

    put(host.prefix, library("1.0"))
    theirs = plain_venv(tmp_path / "theirs")
    put(theirs, library("2.0"))
    small = "dataset.samples=16 dataset.image_size=16 batch_size=4 workers=0 repeats=1 protocol=epochs gpus=0"
    places = f"out={tmp_path / 'out'}", f"data_dir={tmp_path / 'data'}"
    done = host.loaderbench("run", "-m", "loader=fits", f"loader.python=null,{theirs}", *small.split(), *places)
    assert done.returncode == 0, done.stderr
    rows = {(row["loader.python"], row["loader_version"], row["status"]) for row in rows_of(tmp_path / "out")}
    assert rows == {("", "1.0", "ok"), (str(theirs), "2.0", "ok")}
    assert set((tmp_path / "imported").read_text().split()) == {"1.0", "2.0"}
