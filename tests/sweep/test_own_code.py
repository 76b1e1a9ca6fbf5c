import hashlib
import json
import shutil

import pytest
import yaml

import loaderbench
from commands import rows_of
from loaderbench.results.load import read_long_runs
from loaderbench.user_code import source_hash
from sources import write


def written(root, files):
    for name, text in files.items():
        write(root / name, text.encode())


def test_a_single_file_keeps_its_own_hash(tmp_path):
    file = write(tmp_path / "alone.py", b"import json, torch, loaderbench.adapters\nimport not_installed\n")
    assert source_hash(f"{file}:make", f"{file}:count") == hashlib.sha256(file.read_bytes()).hexdigest()[:12]


@pytest.mark.parametrize(
    ("statement", "edited"),
    [
        ("import near", "near.py"),
        ("import near", "far.py"),
        ("def make(spec):\n    from near import x", "far.py"),
        ("from kit import tool", "kit/tool.py"),
        ("import kit.tool", "kit/__init__.py"),
        ("import kit.tool", "kit/inner/deep.py"),
        ("from bare.thing import x", "bare/thing.py"),
        ("import importlib\nimportlib.import_module('near')", "near.py"),
        ("import above", "../above.py"),
    ],
)
def test_the_hash_follows_imports_and_nothing_else(tmp_path, statement, edited):
    files = {"mine.py": statement, "near.py": "import far", "far.py": "import near", "unused.py": "", "../above.py": ""}
    files |= {"kit/__init__.py": "", "kit/tool.py": "from .inner import deep", "kit/inner/deep.py": "from .. import x"}
    written(home := tmp_path / "a" / "src", files | {"bare/thing.py": ""})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    before = source_hash(f"{home}/mine.py:make")
    written(home, {"unused.py": "edited = 1"})
    assert source_hash(f"{home}/mine.py:make") == source_hash(f"{tmp_path}/b/src/mine.py:make") == before
    written(home, {edited: "edited = 1"})
    assert source_hash(f"{home}/mine.py:make") != before


def test_an_installed_package_is_followed_if_it_holds_the_factory(tmp_path, monkeypatch):
    files = {"ours/__init__.py": "", "ours/data.py": "import theirs, ours.io", "ours/io.py": "", "theirs.py": ""}
    written(site := tmp_path / "site-packages", files)
    monkeypatch.syspath_prepend(site)
    before = source_hash("ours.data:make")
    written(site, {"theirs.py": "edited = 1"})
    assert source_hash("ours.data:make") == before
    written(site, {"ours/io.py": "edited = 1"})
    assert source_hash("ours.data:make") != before


BODIES = {
    "loader=custom loader.factory": "def make(spec):\n    import {name}\n    return [[1, 2]]",
    "model=custom model.factory": "def make(spec):\n    import {name}\n    return len",
    "transform=custom transform.factory": "import torch, {name}\nmake = lambda work: lambda _: torch.zeros(3, 2, 2)",
    "loader.adapter": "import {name}\nfrom loaderbench.loaders.pytorch import PyTorch as make",
    "loader=custom loader.factory={own}:loader loader.count": "import {name}\nmake = len",
    "loader=custom loader.factory={own}:loader loader.code={helper} +loader.unused": "",
    "loader=custom loader.audit=false loader.factory": "__import__('{name}'.lower())\nmake = lambda spec: [[1]]",
}


@pytest.mark.parametrize("key", BODIES)
def test_resuming_after_an_edit_measures_anew_and_sets_the_old_trial_aside(trials, results, tmp_path, key):
    name = f"helper_{list(BODIES).index(key)}"
    files = {f"{name}.py": "", f"{name}_user.py": BODIES[key].format(name=name), "own.py": "loader = lambda _: [[1]]"}
    written(tmp_path, files)
    key = key.format(own=tmp_path / "own.py", helper=tmp_path / f"{name}.py")
    keys = f"workers=0 dataset.samples=9 {key}={tmp_path}/{name}_user.py:make"
    (before,) = trials(keys)
    assert (before["status"], trials(keys)) == ("ok", [before])
    written(tmp_path, {f"{name}.py": "edited = 1"})
    (after,) = trials(keys)
    assert after["started_at"] > before["started_at"]
    assert [record["row"] for record in results.records()] == [after]
    assert list(loaderbench.load_results(results.path / "superseded" / "1")["started_at"]) == [before["started_at"]]


def test_a_record_that_lists_no_files_is_judged_by_its_id(trials, results, tmp_path):
    file = write(tmp_path / "mine.py", b"make = lambda spec: [[1]]")
    (before,) = trials(keys := f"loader=custom loader.factory={file}:make")
    (record,) = results.path.glob("trials/*.json")
    record.write_text(
        json.dumps({key: value for key, value in json.loads(record.read_text()).items() if key != "code"})
    )
    assert trials(keys) == [before]
    file.write_text("make = lambda spec: [[1, 2]]")
    assert trials(keys) == [record["row"] for record in results.records()] != [before]


SLEEPER = """
import time

def make(spec):
    import pace
    for _ in range(3):
        time.sleep(0.02)
        yield [0] * pace.SAMPLES * spec.knobs.get("factor", 1)
"""


def test_compare_sees_what_an_edit_did_to_a_resumed_folder(command, tmp_path):
    written(tmp_path, {"mine.py": SLEEPER, "pace.py": "SAMPLES = 1000"})
    run = "run gpus=0 loader=custom loader.factory=mine.py:make protocol=epochs protocol.epochs=1 repeats=3 out=out"
    said = command(run).stdout
    assert ("own data" in said, "local disk" in said, "decoder" in said) == (True, False, False)
    written(tmp_path, {"pace.py": "SAMPLES = 2"})
    shutil.copytree(tmp_path / "out", tmp_path / "old")
    assert "Your code has changed since 3 of the trials ran" in command(run).stderr
    assert [row["samples"] for row in rows_of(tmp_path / "out")] == ["6"] * 3
    assert command("compare old out").returncode == 1


def test_a_users_knob_is_tuned_and_reaches_training(command, tmp_path):
    written(tmp_path, {"tuned.py": SLEEPER.replace("import pace", "").replace("pace.SAMPLES", "2")})
    keys = "gpus=0 loader=custom loader.factory=tuned.py:make +loader.factor=1,500 workers=0 protocol=epochs"
    done = command(f"tune {keys} protocol.epochs=1 repeats=3 tune.baseline.loader.factor=2 out=out")
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["loader.factor"] == 500, done
    assert [len(batch) for batch in loaderbench.open_loader(tmp_path / "out" / "best.yaml")] == [1000] * 3


def test_an_old_long_run_is_set_aside_with_its_trials(trials, results, tmp_path):
    file = write(tmp_path / "step.py", b"make = lambda spec: len")
    trials(keys := f"workers=0 dataset.samples=9 model=custom model.factory={file}:make")
    shutil.copytree(results.path / "trials", results.path / "long_runs" / "trials")
    file.write_text("make = lambda spec: id")
    trials(keys)
    assert (len(read_long_runs([results.path])), len(read_long_runs([results.path / "superseded" / "1"]))) == (0, 1)
