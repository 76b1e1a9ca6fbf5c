"""The command runs as if it were not watched. These scripts do without torch, so that they start at once."""

import ast
import json
import os
import re
import signal
import sys
import tempfile
import time
import venv
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
import pytest

from commands import eventually, is_running, loaderbench, start
from loaderbench.cli.profile import main
from loaderbench.errors import UsageError
from loaderbench.profile.analysis.summary import summarise
from loaderbench.profile.run import result_folder
from loaderbench.profile.session.collector import open_session
from profiling import TORCH, script


def test_output_arguments_and_exit_status_are_the_scripts(profiled):
    text = "train(10); print(sys.argv[1:]); print('warned', file=sys.stderr); sys.exit(7)"
    done = profiled("", *script(text), "--steps", "--", "a b", "--hub-token", "hf_abcdef")
    assert (done.status, done.exit_status) == (7, 7)
    assert done.out == "['--steps', '--', 'a b', '--hub-token', 'hf_abcdef']\n"
    assert done.err.splitlines() == ["warned", "", *done.answer]
    assert done.answer[1].startswith("train.py:4: ")
    assert done.command == f"{Path(sys.executable).name} train.py"
    assert [(loader["batches"], loader["samples"]) for loader in done.loaders] == [(10, 80)]


@pytest.mark.parametrize(("end", "status"), [("1 / 0", 1), ("os.kill(os.getpid(), 9)", 137), ("os._exit(3)", 3)])
def test_the_answer_comes_after_a_crash(profiled, end, status):
    done = profiled("", *script(f"train(100, lambda step: step == 9 and {end})"))
    assert (done.status, done.loaders[0]["batches"]) == (status, 10)
    assert "over 10 batches" in done.answer[1]
    assert done.answer[0].startswith(f"The script {'failed' if status == 3 else 'crashed'} with status {status}")


def test_a_crash_before_the_first_batch_is_called_one(profiled):
    assert profiled("", *script("1 / 0")).answer == ["The script crashed with status 1 before its first batch."]


KEYS = ["--wandb", "k3y-0001", "--db=postgres://me:k3y-0002@db/runs", "+hf.auth=k3y-0003", '{"key": "k3y-0004"}']


@pytest.mark.parametrize("launcher", [[], ["env", "LICENCE=k3y-0005"], ["sh", "-c", '"$@" k3y-0006', "sh"]])
def test_no_argument_reaches_the_output_even_through_an_error_or_a_files_name(profiled, launcher):
    text = """
def each(step):
    open(f"run,{sys.argv[4]}", "w").close()
    if step == 5:
        sys.modules["loaderbench.profile.recorder.meter"].Meter.ask = lambda *_: int(" ".join(sys.argv[1:]))
train(99, each)
"""
    done = profiled("--steps 20", *launcher, *script(text), *KEYS)
    assert "ValueError" in done.err
    assert "k3y" not in done.err + Path("out/profile.json").read_text()
    assert done.command.endswith(" train.py")


def test_no_argument_reaches_a_problem_that_names_a_file():
    with open_session() as session:
        session.unfinished_files.append(f"runs/{KEYS[3]}/last.pt")
        (problem,) = summarise(session, ["python", *KEYS]).problems
    assert problem.startswith("runs/***/last.pt was")


def test_a_full_temporary_folder_is_named(profiled, monkeypatch):
    text = """
def full(*_, **__):
    raise OSError(28, "No space left on device")
pathlib.Path.write_bytes = full
train(10)
print("done")
"""
    done = profiled("", *script(text))
    assert (done.out, len(done.answer)) == ("done\n", 1)
    assert done.answer[0].startswith(f"{Path(tempfile.gettempdir()).resolve()} is full")
    monkeypatch.setattr(Path, "write_bytes", lambda *_: Path("/dev/full").write_text("."))
    with pytest.raises(UsageError, match=r"No space left on device.*set TMPDIR"):
        main(["--", "true"])


def test_steps_ends_a_script_in_which_nothing_can_be_counted(profiled, monkeypatch):
    monkeypatch.setattr("loaderbench.profile.run._SILENCE_S", 1)
    done = profiled("--steps 5", *script("threading.Event().wait()"))
    assert (done.status, "without a batch or a backward pass" in done.err) == (0, True)


def test_every_signal_that_the_job_handles_reaches_it_once(tmp_path):
    names = ["SIGXCPU", "SIGALRM", "SIGPROF", "SIGVTALRM", "SIGPWR", "SIGRTMIN", "SIGABRT", "SIGWINCH", "SIGTSTP"]
    numbers = [int(getattr(signal, name)) for name in names]
    text = f"""
for number in {numbers}:
    signal.signal(number, lambda number, _: say(number))
say = lambda word: os.write(1, f"{{word}}\\n".encode())  # a handler may not enter `print` again
train(10**6, lambda step: say("ready") if step == 5 else os.path.exists("end") and sys.exit(3))
"""
    process = start(f"profile --out out -- {' '.join(script(text, tmp_path))}", tmp_path)
    assert process.stdout.readline() == "ready\n"
    for number in numbers:
        os.kill(process.pid, number)
        assert process.stdout.readline() == f"{number}\n"
    (tmp_path / "end").touch()
    assert (process.communicate(timeout=300)[0], process.returncode) == ("", 3)


def test_ctrl_c_in_a_script_that_then_saves_keeps_the_earlier_file_and_starts_no_race(tmp_path):
    (tmp_path / "last").write_text("trained for a week")
    text = "try:\n    train(10**6, lambda step: step == 5 and print(flush=True))\nfinally:\n    open('last', 'w')"
    process = start(f"profile --try --steps 999999 --out out -- {' '.join(script(text, tmp_path))}", tmp_path)
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    err = process.communicate(timeout=300)[1]
    assert (process.returncode, (tmp_path / "last").read_text()) == (130, "trained for a week")
    assert "Nothing was raced: it was interrupted." in err


@pytest.mark.slow
def test_the_race_tells_its_progress_and_ctrl_c_keeps_what_it_has_measured(tmp_path):
    text = "for _ in DataLoader(range(99999), None, collate_fn=lambda index: time.sleep(0.1) or index):\n    step()"
    process = start(f"profile --try --out out -- {' '.join(script(text, tmp_path, TORCH))}", tmp_path)
    for line in process.stderr:
        if (run := re.search(r"run (\d+), .*: about \d+ s left", line)) and int(run[1]) > 5:
            break
    os.killpg(process.pid, signal.SIGINT)
    err = process.communicate(timeout=300)[1]
    race = json.loads((tmp_path / "out" / "profile.json").read_text())["race"]
    assert (process.returncode, race["cut_short"], "Traceback" in err) == (130, "it was interrupted", False), err
    assert max(each["gain"] for each in race["tried"]) > 1.2
    assert not list((tmp_path / "tmp").iterdir())


@contextmanager
def late_probe(process):
    """The process that tells a signal to the group from one to loaderbench waits for a core."""
    (probe,) = (child for child in psutil.Process(process.pid).children() if child.cmdline()[0] == "/bin/sh")
    probe.suspend()
    eventually(lambda: probe.status() == psutil.STATUS_STOPPED)
    yield
    time.sleep(0.6)
    probe.resume()


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_reaches_the_script_once_and_the_answer_still_comes(tmp_path, send, number):
    text = f"""
got = []
signal.signal({number:d}, lambda *_: got.append(1))
def each(step):
    if step == 5:
        open("ready", "w").close()
    if got:
        time.sleep(1)
        sys.exit(40 + len(got) * (sys.argv[1:] == ["--debug"]))
train(100_000, each)
"""
    process = start(f"profile --out out -- {' '.join(script(text, tmp_path))} --debug", tmp_path)
    eventually((tmp_path / "ready").exists)
    with late_probe(process) if send is os.killpg else nullcontext():
        send(process.pid, number)
    _, err = process.communicate(timeout=300)
    assert (process.returncode, len(err.strip().splitlines())) == (41, 5), err
    assert json.loads((tmp_path / "out" / "profile.json").read_text())["command"].endswith("train.py")
    assert (tmp_path / "out" / "profile.html").exists()
    assert not list((tmp_path / "tmp").iterdir())


def test_steps_ends_the_whole_command_and_nothing_of_it_saves(profiled):
    text = """
save = lambda *_: open("saved", "w").close()
atexit.register(save)
signal.signal(signal.SIGTERM, save)
try:
    train(1000, lambda step: print(os.getpid()))
finally:
    save()
"""
    done = profiled("--steps 12", "sh", "-c", f"{' '.join(script(text))}; touch saved")
    pids = done.out.split()
    assert (done.status, done.loaders[0]["batches"], len(pids), done.problems) == (0, 12, 12, [])
    eventually(lambda: not is_running(int(pids[0])))
    assert not Path("saved").exists()


@pytest.mark.parametrize(
    "save", ["open('model.pkl', 'wb')", "__import__('pathlib').Path('model.pkl').write_bytes(b'')"]
)
def test_try_ends_the_script_before_it_opens_a_checkpoint(profiled, save):
    Path("model.pkl").write_text("trained for a week")
    done = profiled("--try", *script(f"train(1000, lambda step: step == 7 and {save})"))
    assert (done.loaders[0]["batches"], Path("model.pkl").read_text()) == (8, "trained for a week")
    assert done.answer[3] == "Nothing was raced: range is not a DataLoader."


def test_a_script_that_ends_early_or_a_wrong_line_is_told(profiled):
    done = profiled("--steps 5 --loader train.py:99", *script("train(10)"))
    assert done.loaders[0]["batches"] == 10
    assert "No loader was made at train.py:99. Those that were seen: train.py:4." in done.answer[3]


def test_a_script_without_a_loader_is_told_so(profiled):
    done = profiled("", sys.executable, "-c", "pass")
    assert (done.status, done.bottleneck, done.loaders) == (0, None, [])
    assert "No batch was seen" in done.err


def test_it_needs_nothing_of_the_scripts_environment_and_keeps_its_sitecustomize(profiled, monkeypatch, tmp_path):
    venv.create("bare", symlinks=True)
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('own')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "own"))
    script("train(3); print(*(m.__file__ for name, m in sys.modules.items() if name.startswith('loaderbench')))")
    done = profiled("", "bare/bin/python", "train.py")
    own, *ours = done.out.split()
    assert (own, done.loaders[0]["samples"]) == ("own", 24)
    for file in ours:
        ast.parse(Path(file).read_text(), feature_version=(3, 10))


def test_no_heavy_library_is_imported_where_there_are_some(profiled):
    done = profiled("", *script("train(3); print(*sys.modules)"))
    assert not {"numpy", "torch", "scipy", "psutil", "rich", "pandas"} & set(done.out.split())


def test_profiles_that_start_in_the_same_second_have_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({result_folder(None) for _ in range(3)}) == 3


def test_a_fault_in_the_answer_keeps_the_exit_status(profiled, monkeypatch, caplog):
    monkeypatch.setattr("loaderbench.profile.analysis.summary.summarise", lambda *_: 1 / 0)
    assert main(["--", *script("train(3); sys.exit(5)")]) == 5
    assert "could not be written" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give the command that trains"),
        ("--steps 0 -- true", "give 1 or more"),
        ("-- KEY=k3y-0001 python train.py", "'KEY=…' is not a program"),
        ("--loader train.py -- true", "such as train.py:42"),
        ("-- train.py", "try `-- python train.py`"),
        ("-- OMP_NUM_THREADS=1 python train.py", "set the variable before"),
        ("-- 'python train.py'", "without quotes"),
        ("--out /dev/null/out -- true", "choose another --out"),
    ],
)
def test_a_wrong_call_is_refused_and_leaves_nothing(tmp_path, arguments, message):
    done = loaderbench(f"profile {arguments}", tmp_path)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert not list(tmp_path.glob("results/*"))
