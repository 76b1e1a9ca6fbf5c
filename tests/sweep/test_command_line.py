import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from commands import OWN_CODE, eventually, is_running, loaderbench, own, rows_of, start
from loaderbench.trial.server import Host

SMALL = "dataset.samples=50 dataset.image_size=16 gpus=0"


def test_a_sweep_runs_in_rounds_and_ends_with_its_answer(tmp_path):
    done = loaderbench(f"run -m {SMALL} workers=0,1 batch_size=4,8 protocol=epochs repeats=2", tmp_path)
    out = tmp_path / "results" / "latest"
    assert done.returncode == 0, done.stderr
    rows = sorted(rows_of(out), key=lambda row: row["started_at"])
    assert [row["repeat"] for row in rows] == list("00001111")
    assert len({row["config_id"] for row in rows[:4]}) == 4
    assert "pytorch" in done.stdout
    assert str(out.resolve() / "report.html") in done.stdout
    assert {"summary.csv", "machine.json", "report.html"} <= {path.name for path in out.iterdir()}
    assert list(out.glob("figures/*workers*.png"))
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("workers=0,-1", "at least 0"),
        ("filter=none,[133]", "did you mean 13"),
        ("dataset.samples=5 filter=[9]", "keeps nothing"),
        ("model=none,fasterrcnn", "is for detection"),
    ],
)
def test_a_wrong_call_ends_before_any_trial(command, tmp_path, keys, message):
    done = command(f"run -m {SMALL} {keys}")
    assert done.returncode == 2
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-P", "-X", "importtime", "-m", "loaderbench.cli.main", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "KEY=VALUE" in done.stdout
    assert "loaderbench" in imported
    assert not imported & {"torch", "hydra", "pandas", "numpy"}


@pytest.mark.slow
def test_the_watchdog_ends_a_hang_but_not_a_slow_trial(tmp_path):
    pids = tmp_path / "pids"
    keys = f"{own('hangs')},{OWN_CODE}:slow_but_alive protocol=epochs protocol.epochs=2 timeout_s=5 repeats=1 out=out"
    done = loaderbench(f"run -m {keys}", tmp_path, PID_FILE=str(pids))
    rows = {row["status"]: row for row in rows_of(tmp_path / "out")}
    assert (done.returncode, set(rows)) == (1, {"ok", "timeout"})
    assert "own_code.py" in (tmp_path / "out" / "logs" / f"{rows['timeout']['trial_id']}.log").read_text()
    assert not any(map(is_running, map(int, pids.read_text().split())))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_leaves_nothing_running_and_resumes(command, tmp_path, how):
    pids, keys = tmp_path / "pids", f"run {own('hangs_on_request')} protocol=epochs repeats=3 out=out"
    process = start(keys, tmp_path, PID_FILE=str(pids), HANG_AT_SEED="2")
    eventually(lambda: pids.exists() and len(pids.read_text().split()) == 3)
    os.killpg(process.pid, how)
    assert "Traceback" not in process.communicate()[1]
    eventually(lambda: not any(map(is_running, map(int, pids.read_text().split()))))
    assert not Path(pids.with_suffix(".scratch").read_text()).exists()
    kept = {path: path.read_text() for path in (tmp_path / "out" / "trials").iterdir()}
    assert len(kept) == 2

    assert command(keys).returncode == 0
    assert [row["status"] for row in rows_of(tmp_path / "out")] == ["ok"] * 3
    assert kept == {path: path.read_text() for path in kept}


def test_a_trial_waits_while_another_sweep_has_the_host(tmp_path):
    with Host() as host, host.exclusively():
        process = start(f"run {own('healthy')} protocol=epochs repeats=1 out=out", tmp_path)
        assert any("Waiting for another sweep" in line for line in process.stderr)
        assert not list((tmp_path / "out" / "trials").iterdir())
    process.communicate()
    assert process.returncode == 0


def test_prepare_builds_the_data_and_no_results(command, tmp_path):
    done = command(f"prepare -m {SMALL} loader=pytorch,webdataset data_dir=data")
    assert done.returncode == 0, done.stderr
    assert list((tmp_path / "data" / "formats").glob("*/*.tar"))
    assert not (tmp_path / "results").exists()


def test_a_csv_without_its_records_is_not_overwritten(tmp_path):
    (tmp_path / "trials.csv").write_text("mine")
    assert loaderbench(f"run {SMALL} out=.", tmp_path).returncode == 2
    assert (tmp_path / "trials.csv").read_text() == "mine"
