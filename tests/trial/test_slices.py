import os
import signal
import subprocess
import threading

import psutil
import pytest

from commands import OWN_CODE, eventually, is_running, left_by_trials, own, rows_of, start
from loaderbench.processes import can_list_quickly, descendants, freeze

pytestmark = pytest.mark.skipif(not can_list_quickly(), reason="Taking turns needs Linux's /proc/PID/task/TID/children")


def one_round(command, tmp_path, *names, keys=""):
    loaders = ",".join([own(names[0]), *(f"{OWN_CODE}:{name}" for name in names[1:])])
    command(f"run -m {loaders} gpus=0 batch_size=2 protocol.seconds=0.5 repeats=1 out=out {keys}")
    assert not left_by_trials()
    return rows_of(tmp_path / "out")


def by_loader(rows, column):
    return {row["loader.factory"].rpartition(":")[2]: row[column] for row in rows}


def test_candidates_that_compute_take_turns_each_on_its_own_clock(command, tmp_path):
    rows = one_round(command, tmp_path, "computes", keys="workers=0,1,2")
    assert len({row["heat"] for row in rows}) == 1
    assert sum(row["sliced"].lower() == "true" for row in rows) >= 2


def test_one_that_sleeps_would_gain_while_frozen_so_it_runs_in_one_piece(command, tmp_path):
    assert (
        by_loader(one_round(command, tmp_path, "computes", "sleeps_long"), "sliced")["sleeps_long"].lower() == "false"
    )


@pytest.mark.parametrize("keys", ["slices=false", "model=emulated model.step_ms=1"])
def test_no_turns_where_they_are_off_or_a_step_would_run_on(command, tmp_path, keys):
    assert {row["sliced"].lower() for row in one_round(command, tmp_path, "computes", keys=f"workers=0,1 {keys}")} == {
        "false"
    }


def test_the_audit_and_the_watchdog_still_work(command, tmp_path):
    names = "computes", "repeats_a_batch", "spins_for_ever"
    rows = one_round(command, tmp_path, *names, keys="timeout_s=2 protocol.seconds=1")
    assert by_loader(rows, "status") == dict(zip(names, ("ok", "invalid", "timeout"), strict=True))


@pytest.mark.parametrize("how", ["Ctrl-Z", "Ctrl-C", "kill -9", "kill -9 of the fork server too"])
@pytest.mark.slow
def test_no_frozen_process_is_left_behind(tmp_path, how):
    file, seconds = tmp_path / "pids", 1 if how == "Ctrl-Z" else 600
    keys = f"{own('computes')} workers=0,1,2 protocol.seconds={seconds} protocol.warmup_s=0 repeats=1 out=out"
    sweep = start(f"run -m {keys}", tmp_path, PID_FILE=str(file))
    eventually(lambda: file.exists() and len(file.read_text().split()) == 3)
    trials = [psutil.Process(int(pid)) for pid in file.read_text().split()]
    eventually(lambda: any(trial.status() == psutil.STATUS_STOPPED for trial in trials))
    if "server" in how:
        os.kill(trials[0].ppid(), signal.SIGKILL)
    os.killpg(sweep.pid, {"Ctrl-Z": signal.SIGSTOP, "Ctrl-C": signal.SIGINT}.get(how, signal.SIGKILL))
    eventually(lambda: not any(is_running(trial.pid) for trial in trials))
    if how == "Ctrl-Z":
        os.killpg(sweep.pid, signal.SIGCONT)
    assert "Traceback" not in sweep.communicate()[1]
    if how == "Ctrl-Z":
        assert [row["status"] for row in rows_of(tmp_path / "out")] == ["ok"] * 3


def test_a_child_is_stopped_too_if_its_parent_was_still_waiting_to_fork_it(monkeypatch):
    monkeypatch.setattr("loaderbench.processes._STOPPING_S", 60)
    others = {child.pid for child in psutil.Process().children()}
    parent = psutil.Popen(["sh", "-c", "read line; sleep 600; true"], stdin=subprocess.PIPE, start_new_session=True)

    def fork_and_stop():
        parent.stdin.close()
        eventually(parent.children)
        parent.suspend()

    late = threading.Timer(0.1, fork_and_stop)
    try:
        eventually(lambda: parent.status() == psutil.STATUS_SLEEPING)
        late.start()
        stopped = freeze(lambda: descendants(others), signalled=[parent.pid])
        late.join()
        (child,) = parent.children()
        assert stopped == [parent.pid, child.pid]
        eventually(lambda: child.status() == psutil.STATUS_STOPPED)
    finally:
        os.killpg(parent.pid, signal.SIGKILL)
        parent.wait()
