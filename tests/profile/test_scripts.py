"""Unmodified training scripts, in processes of their own."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from libraries import missing
from loaderbench.profile.race import Outcome, Race
from loaderbench.results.statistics import Interval

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def frameworks(monkeypatch):
    """A Python that has Lightning, Accelerate and Transformers, and no loaderbench."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    if not (python := Path(__file__).parents[2] / "build" / "frameworks" / "bin" / "python").exists():
        missing("Lightning and Transformers are not installed: run `make build/frameworks`")
    return python


@pytest.fixture
def short_race(monkeypatch):
    """The search is replaced by one turn each for no workers and four. test_race.py has the real one."""

    def run(race):
        more = race._present.with_workers(4, False)
        before, after = race._checked(race._present), race._checked(more)
        gain = Interval(before.batch_s / after.batch_s)
        return Outcome(gain, [(more.changes_from(race._present), gain)], step_s=race._step.model.seconds)

    monkeypatch.setattr("loaderbench.profile.session._TURN_S", 0.1)
    monkeypatch.setattr(Race, "run", run)


def training_line(script):
    lines = (SCRIPTS / script).read_text().splitlines()
    return f"{SCRIPTS / script}:{next(n for n, line in enumerate(lines, start=1) if line.endswith('# training'))}"


@pytest.mark.slow
def test_a_seeded_script_has_the_same_losses_bit_for_bit_with_forked_spawned_and_no_workers(profiled):
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    command = [sys.executable, SCRIPTS / "plain.py", *map(json.dumps, [{}, {"num_workers": 2}, spawned])]
    alone, done = subprocess.run(command, capture_output=True, text=True, check=True), profiled("", *command)
    assert done.out == alone.stdout
    assert len(set(done.out.split())) == 3 * 26
    assert sorted(loader["settings"]["num_workers"] for loader in done.loaders) == [0, 1, 2]
    for loader in done.loaders:
        assert (loader["batches"], loader["samples"], "jitter" in loader["stages"]) == (26, 100, True)


@pytest.mark.slow
def test_torchrun_with_a_slow_rank(profiled, short_race, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]
    torchrun = Path(sys.executable).with_name("torchrun")
    done = profiled("--try --steps 40", torchrun, "--nproc-per-node", 2, *address, SCRIPTS / "ranks.py")
    assert (done.status, done.problems, done.slowest_rank) == (0, [], 1), done.err
    assert done.answer[0].startswith("Rank 1 holds up the others")
    for rank, loader in enumerate(done.loaders):
        assert (loader["rank"], loader["batches"]) == (rank, 40)
        least, most = json.loads(Path(f"{rank}.json").read_text())
        assert least - 0.02 < loader["wait_share"] < most + 0.02
    assert done.findings[0]["figure"] == "An epoch has 100 batches on rank 0 and 101 on rank 1."
    assert done.advice[0]["change"] == "num_workers=4"
    assert not Path("model.pt").exists()


def test_try_comes_before_the_first_checkpoint_and_names_the_line(profiled, short_race):
    done = profiled("--try", sys.executable, SCRIPTS / "slow_storage.py")
    assert (done.status, done.bottleneck, done.loaders[0]["batches"]) == (0, "loader", 20)
    assert done.race["step_ms"] >= 10
    assert f"At {SCRIPTS}/slow_storage.py:13, set num_workers=4: training runs " in done.answer[3]
    assert not Path("model").exists()


def test_lightning(profiled, frameworks):
    done = profiled("", frameworks, SCRIPTS / "with_lightning.py")
    assert (done.status, done.problems) == (0, []), done.err
    training, validation = done.loaders
    assert training["created_at"] == training_line("with_lightning.py")
    assert (training["epochs"], training["batches"], training["samples"]) == (2, 20, 160)
    assert validation["batches"] == 2 + 2 * 3  # with the check before training
    assert "collate" in training["stages"]


def test_transformers_trainer(profiled, frameworks, short_race):
    done = profiled("--try", frameworks, SCRIPTS / "with_trainer.py")
    assert (done.status, done.problems) == (0, []), done.err
    (loader,) = done.loaders
    assert (loader["created_at"], loader["batches"], loader["samples"]) == (training_line("with_trainer.py"), 16, 32)
    assert loader["load_ms"] >= 40
    assert done.answer[3].startswith("In TrainingArguments, set dataloader_num_workers=4: ")
    assert not list(Path("checkpoints").rglob("*"))
