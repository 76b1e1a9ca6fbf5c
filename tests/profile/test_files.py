"""`--try` harms no file from before the command, and neither it nor `--steps` leaves one half written."""

import ctypes
import gzip
import random
import sqlite3
import sys
import uuid
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from loaderbench.profile.recorder.channel import Activity
from loaderbench.profile.session import shutdown
from profiling import TORCH, contents, script

MIXED = Path(__file__).with_name("scripts") / "mixed_saves.py"


@pytest.fixture
def earlier(profiled):
    """What a week of training has left in runs/."""
    Path("runs/best").mkdir(parents=True)
    for name in ("last", "best/weights", "log.csv"):
        Path("runs", name).write_text("trained for a week\n")
    return contents("runs")


FILE_OPS = {
    "open('runs/last', 'w')": "overwrite runs/last",
    "pathlib.Path('runs/last').write_bytes(b'')": "overwrite runs/last",
    "open('runs/last', 'r+').write('x')": "write into runs/last",
    "open('runs/last', 'a+').truncate(0)": "write into runs/last",
    "os.truncate('runs/last', 0)": "write into runs/last",
    "os.unlink('runs/last')": "delete runs/last",
    "os.unlink('last', dir_fd=os.open('runs', os.O_RDONLY))": "delete runs/last",
    "shutil.rmtree('runs/best')": "delete runs/best/weights",
    "shutil.move('runs/best', 'runs/second')": "move runs/best/weights",
    "shutil.copy('train.py', 'runs/last')": "overwrite runs/last",
    "(open('runs/tmp', 'w').close(), os.replace('runs/tmp', 'runs/last'))": "replace runs/last",
    "(os.symlink('last', 'runs/link'), open('runs/link', 'w'))": "overwrite runs/last",
    "(os.mkdir('runs/new'), open('runs/new/weights', 'w').close(), open('runs/last', 'w'))": "overwrite runs/last",
    "os.system('KEY=secret rm -r runs')": "run rm",
    "subprocess.run(['cp', 'train.py', 'runs/last'])": "run cp",
    "subprocess.run([sys.executable, '-c', 'open(\"runs/last\", \"w\")'])": "overwrite runs/last",
    "threading.Thread(target=lambda: [open(f'runs/{name}', 'w').close() for name in ('new', 'last')]).start()": (
        "overwrite runs/last"
    ),
    "threading.Thread(target=os.unlink, args=['runs/last']).start()": "delete runs/last",
    "(os.fork() or os.unlink('runs/last'))": "delete runs/last",
}


@pytest.mark.parametrize(("op", "said"), FILE_OPS.items())
def test_try_stops_before_the_operation_whatever_the_file_is_called(profiled, earlier, op, said):
    done = profiled("--try --steps 5000", *script(f"train(5000, lambda step: step == 7 and {op})"))
    assert (done.status, contents("runs"), done.files["stopped_before"]) == (0, earlier, said)
    assert sorted(path.name for path in Path("runs").iterdir()) == ["best", "last", "log.csv"]
    assert f"stopped as it was about to {said}." in done.err
    assert 8 <= done.loaders[0]["batches"] < 5000


@pytest.mark.parametrize("when", ["lambda step: save()", "lambda step: None); save("])
def test_a_save_in_the_first_step_or_after_a_short_epoch_is_stopped_too(profiled, earlier, when):
    profiled("--try", *script(f"save = lambda: open('runs/last', 'w')\ntrain(3, {when})"))
    assert contents("runs") == earlier


def test_a_file_that_is_already_open_to_be_written_in_place_stops_it(profiled, earlier):
    done = profiled("--try", *script("file = open('runs/last', 'r+b', 0)\ntrain(99, lambda n: n and file.write(b'x'))"))
    assert (contents("runs"), done.files["stopped_before"]) == (earlier, "write into runs/last")
    assert "open it read-only" in done.err


def test_the_job_may_append_and_do_as_it_likes_with_its_own_files_and_the_answer_lists_them(profiled, earlier):
    text = """
log = open("runs/log.csv", "a")
def each(step):
    print(step, file=log), subprocess.check_output(["uname", "-a"])
    pathlib.Path("runs/tmp").write_text(str(step))
    os.replace("runs/tmp", "runs/new")
train(1000, each)
"""
    done = profiled("--try", *script(text))
    assert (done.loaders[0]["batches"], Path("runs/new").read_text()) == (30, "29")
    assert Path("runs/log.csv").read_text().splitlines() == ["trained for a week", *map(str, range(30))]
    assert (done.files["written"], done.files["stopped_before"]) == (["runs/log.csv", "runs/new"], None)
    assert "The job wrote runs/log.csv and runs/new." in done.err


def test_what_is_replaced_before_training_is_kept_unless_it_comes_out_the_same(profiled, earlier):
    text = """
shutil.rmtree("runs/best")
open("runs/last", "r+").truncate(0)
pathlib.Path("runs/log.csv").write_text("trained for a week\\n")
train(1000)
"""
    done = profiled("--try", *script(text))
    kept = contents(Path(done.files["backups"], *Path.cwd().parts[1:]))
    assert {path.name: text for path, text in kept.items()} == dict.fromkeys(
        ["last", "weights"], earlier[Path("runs/last")]
    )
    assert (done.loaders[0]["batches"], done.files["deleted"]) == (30, ["runs/best/weights"])
    assert f"is kept in {done.files['backups']}." in done.err


def test_rows_may_be_added_to_a_database_but_not_changed(profiled):
    with closing(sqlite3.connect("runs.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE runs AS SELECT 'earlier' AS name")
        text = """
import sqlite3
run = sqlite3.connect("runs.db", isolation_level=None).execute
train(99, lambda step: run("INSERT INTO runs VALUES (1)" if step < 2 else "UPDATE runs SET name = 2"))
"""
        assert profiled("--try", *script(text)).files["stopped_before"] == "write into runs.db"
        assert database.execute("SELECT * FROM runs").fetchall() == [("earlier",), (1,), (1,)]


def test_the_jobs_lock_and_temporary_folder_go_and_its_monitors_are_not_waited_for(profiled, monkeypatch):
    monkeypatch.setitem(shutdown._QUIET_S, Activity.SAVING, 10**6)
    monkeypatch.setitem(shutdown._QUIET_S, Activity.WRITING, 10**6)
    monkeypatch.setattr(shutdown.Shutdown, "_tell", lambda *_: None)
    monkeypatch.setattr(shutdown, "_LONGEST_S", 10**6)
    text = """
import tempfile
os.close(os.open("train.lock", os.O_CREAT | os.O_EXCL | os.O_WRONLY))
temporary, is_open = tempfile.TemporaryDirectory(dir="."), threading.Event()
pathlib.Path(temporary.name, "unpacked").touch()
def monitor():
    with open("gpu.log", "w") as log:
        while True:
            print("busy", file=log), is_open.set(), time.sleep(0.1)
def heartbeat():
    while True:
        pathlib.Path("status").write_text("alive"), time.sleep(0.1)
for each in (monitor, heartbeat):
    threading.Thread(target=each, daemon=True).start()
is_open.wait()
train(10**6)
"""
    done = profiled("--steps 10", *script(text))
    assert sorted(path.name for path in Path().iterdir()) == ["gpu.log", "out", "status", "train.py"]
    assert (Path("gpu.log").read_text()[:5], Path("status").read_text(), done.problems) == ("busy\n", "alive", [])


def test_a_fault_of_the_recorder_stops_the_script_and_leaves_no_file_unguarded(profiled, earlier):
    text = """
def each(step):
    if step == 3:
        sys.modules["loaderbench.profile.recorder.meter"].Meter.ask = lambda *_: 1 / 0
    if step == 7:
        open("runs/last", "w")
train(10**6, each)
"""
    done = profiled("--try", *script(text))
    assert (contents("runs"), "ZeroDivisionError" in done.err) == (earlier, True)


def test_buffered_logs_and_archives_are_whole_and_a_forked_process_writes_none_twice(profiled):
    text = """
import gzip, multiprocessing, zipfile
plain, packed, archive = open("plain", "w"), gzip.open("packed", "wt"), zipfile.ZipFile("archive", "w")
def child():
    log = open("child", "a")
    log.write("once")
    threading.Event().wait()
def each(step):
    print(step, file=plain), print(step, file=packed), archive.writestr(str(step), "")
    if step == 2:
        multiprocessing.get_context("fork").Process(target=child).start()
train(1000, each)
"""
    profiled("--steps 12", *script(text))
    steps = list(map(str, range(12)))
    assert Path("plain").read_text().split() == gzip.decompress(Path("packed").read_bytes()).decode().split() == steps
    assert (zipfile.ZipFile("archive").namelist(), Path("child").read_text()) == (steps, "once")


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=save).start()",
        "threading.Thread(target=save, daemon=True).start()",
        "pool.submit(save)",
        "threading.Thread(target=save, args=[threading.Event().wait]).start()",
        "multiprocessing.get_context('fork').Process(target=save).start()",
        "subprocess.Popen(['sh', '-c', 'sleep 0.4; printf 12 > a; (printf 1; sleep 3; printf 2) > b'])",
    ],
)
def test_a_save_that_is_under_way_elsewhere_finishes(profiled, start):
    text = f"""
import concurrent.futures, multiprocessing
pool = concurrent.futures.ThreadPoolExecutor()
def save(pause=time.sleep):
    for name in "ab":
        with open("tmp", "w", 1) as file:
            file.write("1"), pause(0.4), file.write("2")
        os.replace("tmp", name), pause(0.4)
train(1000, lambda step: step == 9 and {start})
"""
    done = profiled("--steps 10", *script(text))
    assert (Path("a").read_text(), Path("b").read_text(), done.problems) == ("12", "12", [])


def test_a_program_that_only_shares_the_jobs_log_is_not_saving(profiled, monkeypatch):
    monkeypatch.setitem(shutdown._QUIET_S, Activity.SAVING, 60)
    monkeypatch.setitem(shutdown._QUIET_S, Activity.BUSY, 0)
    text = "train(1000, lambda step: step == 5 and subprocess.Popen(['sh', '-c', 'sleep 30; touch waited']))"
    done = profiled("--steps 10", "sh", "-c", f"{' '.join(script(text))} > log 2>&1")
    assert (done.loaders[0]["batches"], Path("waited").exists()) == (10, False)


def test_a_thread_that_saves_for_ever_is_stopped_between_two_files(profiled, monkeypatch):
    monkeypatch.setattr("loaderbench.profile.session.shutdown._LONGEST_S", 0.5)
    text = """
def save():
    while True:
        with open("autosave", "wb", 0) as file:
            file.write(bytes(2**21)), time.sleep(0.05), file.write(b"END")
threading.Thread(target=save, daemon=True).start()
train(10**6)
"""
    done = profiled("--steps 10", *script(text))
    assert (Path("autosave").read_bytes()[-3:], done.problems) == (b"END", [])


def test_the_jobs_shared_memory_is_released_and_nobody_elses(profiled):
    ours, closed, mapped, theirs = (Path("/dev/shm", f"test-{uuid.uuid4().hex}") for _ in range(4))
    theirs.write_bytes(b"another job's")
    text = f"""
import mmap
from multiprocessing.shared_memory import SharedMemory
kept = SharedMemory({ours.name!r}, create=True, size=10), SharedMemory({theirs.name!r})
SharedMemory({closed.name!r}, create=True, size=10).close()
file = open({str(mapped)!r}, "x+b", 0)
file.write(bytes(10))
memory = mmap.mmap(file.fileno(), 0)
train(1000)
"""
    try:
        assert profiled("--steps 5", *script(text)).loaders[0]["batches"] == 5
        assert [path.exists() for path in (ours, closed, mapped, theirs)] == [False, False, False, True]
    finally:
        for path in (ours, closed, mapped, theirs):
            path.unlink(missing_ok=True)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))])
def test_mixed_saves_stopped_at_a_random_moment(profiled, seed):
    for number in range(4):
        Path(f"runs/earlier{number}").mkdir(parents=True)
        for name in (".ckpt", ".index", "/a", "/b", "/c"):
            Path(f"runs/earlier{number}{name}").write_text("trained for a week. END")
    before, is_try = contents("runs"), seed % 2
    done = profiled(f"--steps {random.Random(seed).randint(5, 60)} {'--try' * is_try}", sys.executable, MIXED, seed)
    after = contents("runs")
    assert after.pop(Path("runs/log.csv")).split() == [b"%d" % step for step in range(done.loaders[0]["batches"])]
    assert [path for path, text in after.items() if not text.endswith(b"END")] == []
    assert {len(list(folder.iterdir())) for folder in Path("runs").iterdir() if folder.is_dir()} == {3}
    assert not is_try or before.items() <= after.items()


@pytest.mark.slow
def test_a_distributed_checkpoint_stays_and_an_asynchronous_one_finishes(profiled):
    text = """
import torch.distributed.checkpoint as dcp
for number, _ in enumerate(DataLoader(range(1000)), 1):
    step()
    if number == 10:
        dcp.async_save({name: torch.full([5_000_000], float(sys.argv[1])) for name in "abcd"}, checkpoint_id="runs")
"""
    import torch.distributed.checkpoint as dcp

    for options, value in [("--steps 10", 1), ("--try --steps 12", 2)]:
        profiled(options, *script(text, start=TORCH), value)
        state = {name: torch.zeros(5_000_000) for name in "abcd"}
        dcp.load(state, checkpoint_id="runs", no_dist=True)
        assert all(tensor.eq(1).all() for tensor in state.values())


def test_training_without_a_loader_is_guarded_from_its_first_backward_pass(profiled, earlier):
    done = profiled("--try", *script("while True:\n    step()\n    torch.save(weight, 'runs/last')", start=TORCH))
    assert (contents("runs"), done.files["stopped_before"]) == (earlier, "overwrite runs/last")


@pytest.mark.slow
def test_the_race_cannot_spoil_a_cache_by_any_way_of_writing(profiled, monkeypatch):
    """Each way is tried in every sample, and its error swallowed. Only the script's own 10 samples may be written."""
    monkeypatch.setattr("loaderbench.profile.session.shutdown._RUN_S", 0.05)
    text = """
import contextlib, ctypes, tempfile
tempfile.tempdir = None  # as where no import has looked for it yet, which dill and torchvision do
mapped, held, log = np.memmap("mapped", "uint8", "w+", shape=9999), open("held", "w+b", 0), open("log", "ab", 0)
os.mkdir("cache")
def load(index):
    for write in (
        lambda: np.save(f"cache/{index}", index), lambda: torch.save(index, f"cache/{index}.pt"),
        lambda: mapped.__setitem__(index, 1), lambda: held.write(b"."), lambda: log.write(b"."),
        lambda: open("appended", "ab", 0).write(b"."), lambda: os.system(f"touch cache/{index}.sh 2>/dev/null"),
    ):
        with contextlib.suppress(OSError):
            write()
    time.sleep(0.01)
    return index
for _ in DataLoader(range(9999), None, collate_fn=load):
    step()
"""
    done = profiled("--try --steps 10", *script(text, start=TORCH))
    assert done.race, done.err
    assert np.fromfile("mapped", "uint8").sum() == 10
    assert [Path(name).stat().st_size for name in ("held", "log", "appended")] == [10] * 3
    assert len(list(Path("cache").glob("*.npy"))) == len(list(Path("cache").glob("*.pt"))) == 10
    has_landlock = ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) > 0
    assert len(list(Path("cache").glob("*.sh"))) == 10 or not has_landlock
