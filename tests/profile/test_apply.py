"""From `--try` to `--apply` and fix.py, on a script in processes of its own."""

import ast
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from loaderbench.cli.profile import main
from loaderbench.errors import UsageError
from loaderbench.processes import free_port
from loaderbench.profile.fixes.handover import fix_source
from loaderbench.profile.fixes.plan import Fixes, Plan
from loaderbench.profile.session.race import RaceResult, SettingsRace, Winner, _checked
from loaderbench.results.statistics import Interval
from pipelines import COUNT, write_files

SCRIPT = Path(__file__).with_name("scripts") / "slow_photos.py"
OLD = Path(__file__).parents[1] / "release" / "profile-1"


@pytest.fixture
def command(profiled, monkeypatch):
    """The search is replaced by one run without fixes and one with them. test_race.py has the real one."""

    def run(race):
        before, offer = _checked(race._run(race._baseline)), race._audit()
        fixed = race._baseline.with_fixes(keep="transforms", kept_steps=offer.kept_steps, uint8=True)
        gain = Interval(before.batch_s / _checked(race._run(fixed)).batch_s)
        return RaceResult(gain, [Winner({}, gain, fixed.fixes)], offer=offer, batch_s=before.batch_s)

    monkeypatch.setattr("loaderbench.profile.session.shutdown._RUN_S", 0.1)
    monkeypatch.setattr(SettingsRace, "run", run)
    write_files(Path.cwd())
    return [sys.executable, shutil.copy(SCRIPT, "train.py"), "photos"]


def output_and_work(run):
    Path("resized").write_text("")
    out = run()
    return sorted(out.split()), len(Path("resized").read_text())


def alone(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout


def tried(profiled, *words):
    done = profiled("--try --steps 10", *words)
    assert done.advice, done.err
    Path("out").rename("tried")
    return done


def is_kept(work):
    """Each photograph was resized once, and a few again to check them."""
    return COUNT <= work < 1.5 * COUNT


@pytest.mark.slow
def test_the_advice_is_applied_with_no_edit_or_with_one_line_and_only_to_this_job(profiled, command):
    done = tried(profiled, *command)
    (advice,) = done.advice
    assert (advice["kind"], advice["changes_data"], advice["kept_share"]) == ("pipeline", False, 1)
    assert re.match(r"keep each picture after Shrink \(train.py:1[5-8]\)", advice["change"])  # its slowest line
    assert "The batches are the same, and augmentation stays random." in done.err
    assert f"Use it with: loaderbench profile --apply out -- {done.command} …" in done.answer

    Path("resized").write_text("")
    applied = profiled("--apply tried", *command)
    expected, work = sorted(applied.out.split()), len(Path("resized").read_text())
    assert (len(set(expected)), is_kept(work), applied.applied["gain"] > 1) == (3, True, True)

    shutil.copy("tried/fix.py", ".")
    source = Path("train.py").read_text()
    Path("edited.py").write_text(source.replace("transforms\n", "transforms\nimport fix\n", 1))
    assert output_and_work(lambda: alone(*command)) == (expected, 3 * COUNT)
    out, work = output_and_work(lambda: alone(sys.executable, "edited.py", "photos", "spawn"))
    assert (out, is_kept(work)) == (expected, True)

    with pytest.raises(UsageError, match=r"a profile of `python\S* train.py`, not of `python\S* edited.py`"):
        main(["--apply", "tried", "--", sys.executable, "edited.py"])
    shutil.copytree("photos", "others")
    Path("checkpoint").write_text("trained for a week")
    with pytest.raises(
        UsageError, match=r"differs from the profiled one in its folder. It was stopped before it trained"
    ):
        main(["--apply", "tried", "--", sys.executable, "train.py", "others"])
    assert Path("checkpoint").read_text() == "trained for a week"

    Path("train.py").write_text(source.replace("torch.ones(1, requires_grad=True).sum().backward()", "1 / 0"))
    crashed = profiled("--apply tried", sys.executable, "train.py", "others")
    assert (crashed.status, crashed.applied) == (1, None)
    assert "The advice was not applied: its dataset differs from the profiled one in its folder." in crashed.err


@pytest.mark.slow
def test_advice_for_a_named_loader_is_applied_though_another_trains_first(profiled, command):
    warm_up = "for _ in torch.utils.data.DataLoader(range(3)): torch.ones(1, requires_grad=True).sum().backward()"
    Path("train.py").write_text(SCRIPT.read_text().replace("torch.manual_seed(0)", warm_up))
    assert profiled("--try --steps 10 --loader train.py:29", *command).advice
    Path("out").rename("tried")
    Path("resized").write_text("")
    assert profiled("--apply tried", *command).applied["gain"] > 1
    assert is_kept(len(Path("resized").read_text()))


@pytest.mark.slow
def test_two_ranks_share_what_they_keep(profiled, command, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    address = "--master-addr", "127.0.0.1", "--master-port", free_port()
    ranks = Path(sys.executable).with_name("torchrun"), "--nproc-per-node", 2, *address, *command[1:]
    tried(profiled, *ranks)
    out, work = output_and_work(lambda: profiled("--apply tried", *ranks).out)
    assert (out, is_kept(work)) == (sorted(alone(*ranks).split()), True)


@pytest.mark.slow
def test_nothing_is_left_after_kill_9(tmp_path):
    write_files(tmp_path)
    start = "import sys, slow_photos, torch\nfrom loaderbench.profile.fixes import mender, plan\n"
    start += "mender.differences = lambda *_: []\n"
    start += "mender.Mender(plan.Plan('torch.utils.data:DataLoader', {}, {}, plan.Fixes('transforms', 1))).install()\n"
    environment = os.environ | {"PYTHONPATH": str(SCRIPT.parent), "PAUSE_S": "60"}
    words = [sys.executable, "-c", f"{start}slow_photos.main('photos')"]
    with subprocess.Popen(words, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        (worker,) = psutil.Process(job.pid).children()
        (kept,) = (each for each in Path(f"/proc/{job.pid}/fd").iterdir() if "kept-samples" in str(each.readlink()))
        assert (kept.stat().st_size > COUNT * 32 * 32 * 3, kept.stat().st_nlink) == (True, 0)  # it has no name
        job.send_signal(signal.SIGKILL)
    for _ in range(600):  # torch's worker ends by itself, and with it the last descriptor
        if not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE:
            break
        psutil.wait_procs([worker], 0.1)
    else:
        pytest.fail("The worker lives on")


def test_the_file_imports_nothing_of_loaderbench_and_keeps_a_description_as_text():
    plan = Plan("torch.utils.data:DataLoader", {"class": "0"}, {"num_workers": 2}, Fixes("files"))
    source = fix_source([("keep\nraise SystemExit", plan), ("other\rraise SystemExit", plan)])
    assert "loaderbench" not in source
    assert not any(isinstance(node, ast.Raise) for node in ast.parse(source).body)
    ruff = [Path(sys.executable).with_name("ruff"), "check", "--isolated", "--select=F", "-"]
    assert subprocess.run(ruff, input=source, text=True, capture_output=True).stdout == "All checks passed!\n"


@pytest.mark.parametrize(
    ("change", "name", "message"),
    [
        ({}, "missing", "Cannot read missing"),
        ({"advice": [], "race": None}, "old", "no race of --try was run"),
        ({}, "old:7", "counted from 1, and no 7"),
        ({}, "old:0", "counted from 1, and no 0"),
        ({}, "old", "does not say how to apply its advice: run --try again"),
    ],
)
def test_what_cannot_be_applied_is_refused_before_the_job_starts(profiled, change, name, message):
    stored = json.loads((OLD / "profile.json").read_text()) | {"command": "python train.py"} | change
    Path("old").mkdir()
    Path("old/profile.json").write_text(json.dumps(stored))
    Path("train.py").write_text("open('started', 'w')")
    with pytest.raises(UsageError, match=message):
        main(["--apply", name, "--", sys.executable, "train.py"])
    assert not Path("started").exists()
