import gc
import json
import math
import shlex
import time
from types import SimpleNamespace

import pytest

from loaderbench.cli.profile import main
from loaderbench.profile.analysis import answer
from loaderbench.profile.recorder.meter import ThreadClocks
from profiling import Clock


@pytest.fixture
def no_collection():
    """A collection writes to all that earlier tests left, and may wait for their workers to end."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def every_step_counts(monkeypatch):
    """A test's stopwatch keeps a step in which the host stalled, so the meter must not leave it out as a one-off."""
    monkeypatch.setattr("loaderbench.profile.session.collector._LEAST_S", math.inf)
    monkeypatch.setattr("loaderbench.profile.session.collector._LEAST_PAUSE_S", math.inf)


@pytest.fixture
def clock(monkeypatch, no_collection):
    """For loaders without workers, whose times then come out exactly. Stacks cannot be sampled by this clock."""
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "sleep", clock.sleep)
    # Nor does the real CPU time count, or the real wait for a core.
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)
    monkeypatch.setattr(ThreadClocks, "now", lambda: ThreadClocks(clock.now, 0.0, 0.0, 0.0))
    monkeypatch.setattr("loaderbench.profile.recorder.sampler.Sampler.start", lambda _: None)
    return clock


@pytest.fixture
def profiled(tmp_path, monkeypatch, capfd):
    """`loaderbench profile` in `tmp_path`, from this process and without its page, to save seconds."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("loaderbench.profile.analysis.page.write_page", lambda *_: None)
    monkeypatch.setattr("loaderbench.profile.session.shutdown._PATIENCE_S", 120)
    said, text = [], answer.text
    monkeypatch.setattr(answer, "text", lambda *arguments: said.append(text(*arguments)) or said[-1])

    def run(options, *command):
        status = main([*shlex.split(options), "--out", "out", "--", *map(str, command)])
        out, err = capfd.readouterr()
        found = json.loads((tmp_path / "out" / "profile.json").read_text())
        assert err.endswith(f"\n{said[-1]}\n")
        return SimpleNamespace(status=status, out=out, err=err, answer=said[-1].splitlines(), **found)

    return run
