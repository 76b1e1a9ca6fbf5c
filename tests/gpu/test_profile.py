"""`profile` of a script on a real GPU, against a kernel of known length."""

import json
import sys
from pathlib import Path

import pytest

import known_kernels
from commands import loaderbench

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["real"], indirect=True)]


def profiled(options, habit, load_ms, folder):
    script = f"{sys.executable} {Path(__file__).with_name('known_steps.py')} {habit} {load_ms}"
    support = {"PYTHONPATH": str(Path(known_kernels.__file__).parent)}
    done = loaderbench(f"profile {options} --out out -- {script}", folder, **support)
    found = json.loads((folder / "out" / "profile.json").read_text())
    assert (done.returncode, found["problems"]) == (0, []), done.stderr
    return found


@pytest.mark.parametrize("habit", ["plain", "stream", "graph"])
@pytest.mark.parametrize(("load_ms", "share"), [(10, 0), (50, 0.6)], ids=["fed", "starved"])
def test_only_the_gpus_idle_time_is_a_wait(device, tmp_path, habit, load_ms, share):
    (loader,) = profiled("--steps 100", habit, load_ms, tmp_path)["loaders"]
    assert (loader["device"], loader["batches"]) == ("cuda", 100)
    assert loader["wait_share"] == pytest.approx(share, abs=0.03)
    assert loader["step_ms"] == pytest.approx(20, rel=0.08)


def test_the_race_finds_the_workers_that_feed_it(device, tmp_path):
    advice = profiled("--try", "plain", 50, tmp_path)["advice"][0]
    assert "num_workers=4" in advice["change"]
    assert advice["gain"] == pytest.approx(2.5, rel=0.1)
