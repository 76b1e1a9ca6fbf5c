"""The slow line and its facts, against loaders with a planted one. A comment at a line's end is its mark."""

import gc
import multiprocessing
import os
import queue
import sys
import threading
import time
import traceback
import zlib
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image
from pytest import approx  # noqa: PT013
from torch.utils.data import DataLoader
from torchdata import nodes
from torchvision import datasets, transforms

from loaderbench import watch
from loaderbench.profile.analysis import answer, line_text, source
from loaderbench.profile.recorder import sampler
from loaderbench.profile.recorder.channel import Flag
from loaderbench.profile.recorder.skid import SkidTrace
from loaderbench.profile.session.collector import open_session
from profiling import Slow, again_if_stalled, marked, profile_of, recording, train


class Made:
    def __init__(self, make, length=48):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def sleeps(index):
    time.sleep(0.004)
    time.sleep(0.016)  # sleeps
    return index


PACKED, NUMBERS = zlib.compress(bytes(range(256)) * 40_000), list(range(-800_000, 0))


def inflates(index):
    raw = zlib.decompress(PACKED)  # inflates
    return raw[index]


def sorts(index):
    ordered = sorted(NUMBERS, key=abs)  # sorts
    return ordered[index]


def looks_up(index):
    is_known = index in NUMBERS  # looks_up
    return index + is_known


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("make", "kind", "calls", "least"),
    [
        (sleeps, "waiting", "time.sleep", 0.6),
        (inflates, "cpu", "zlib.decompress", 0.7),
        (sorts, "cpu", "sorted", 0.6),
        (looks_up, "cpu", None, 0.6),
    ],
    ids=["a sleep", "C without the GIL", "C with the GIL", "an operator"],
)
@again_if_stalled
def test_the_planted_line_is_named_with_its_kind(make, kind, calls, least, workers):
    first = profile_of(DataLoader(Made(make, 40), 2, num_workers=workers)).loaders[0].lines[0]
    assert (first.line, first.function, first.kind, first.calls) == (marked(make.__name__), make.__name__, kind, calls)
    assert least < first.share <= (0.92 if make is sleeps else 1)
    assert first.code == first.context[first.line - first.context_from].strip()


def count_of(tables):
    table = tables.pop()
    return len(table)


def frees_in_a_helper(tables):
    count = count_of(tables)  # helper
    return abs(count)


def frees_in_a_comprehension(tables):
    counts = [0 for _ in [tables.pop()]]  # comprehension
    return sum(counts)


def frees_beneath_c(tables):
    count = max([tables], key=count_of)
    return list(count)


@pytest.mark.parametrize(
    ("load", "mark"),
    [(frees_in_a_helper, "helper"), (frees_in_a_comprehension, "comprehension"), (frees_beneath_c, None)],
)
def test_freeing_a_frames_objects_is_charged_to_the_line_that_called_it(load, mark):
    """Its samples land on the next line, except after a call into C, which hands over the GIL itself."""
    tables = [[[] for _ in range(300_000)]]
    trace = SkidTrace.start()
    load(tables)
    moved = [(skid.line, skid.landing_line) for skid in trace.stop() if skid.share > 0.5]
    assert moved == ([(marked(mark), marked(mark) + 1)] if mark else [])


@again_if_stalled
def test_a_collate_function_and_a_sampler_are_loading_too():
    def collate(samples):
        time.sleep(0.03)  # collate
        return samples

    def order():
        for index in range(25):
            time.sleep(0.01)  # sampler
            yield index

    (loader,) = profile_of(DataLoader(range(25), sampler=order(), collate_fn=collate)).loaders
    assert [each.line for each in loader.lines[:2]] == [marked("collate"), marked("sampler")]
    assert next(iter(loader.stages)) == loader.lines[0].stage == "collate"


@again_if_stalled
def test_workers_that_live_for_one_short_epoch_leave_their_samples():
    (loader,) = profile_of(DataLoader(Made(sleeps, 3), num_workers=1), epochs=6).loaders
    assert loader.lines[0].line == marked("sleeps")


def test_a_compressed_volume_gets_its_line_and_its_cause(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", volume=np.random.default_rng(0).integers(0, 300, (96, 96, 96), "int16"))

    def patch(_):
        volume = np.load(tmp_path / "a.npz")["volume"]  # volume
        return volume[:32, :32, :32].astype("float32")

    profile = profile_of(DataLoader(Made(patch), 2))
    _, line, cause, *_ = answer.lines(profile)
    assert f'test_lines.py:{marked("volume")}  volume = np.load(tmp_path / "a.npz")["volume"]  # volume    ' in line
    assert line.endswith("% of loading, CPU (zlib.decompress)")
    assert cause.startswith("Each sample inflates 1.8 MB to use 65.5 kB.")
    facts = profile.loaders[0].facts
    assert (facts.files_opened, facts.batch_bytes, facts.float64_share) == (1, 2 * 4 * 32**3, 0)
    assert facts.read_bytes == approx((tmp_path / "a.npz").stat().st_size, rel=0.05)
    assert facts.file_system


@pd.option_context("mode.string_storage", "python")  # or Arrow would hold the columns' names, and share the time
def test_a_row_of_a_data_frame_is_charged_to_pandas():
    frame = pd.DataFrame(np.zeros((50, 40))).add_prefix("x").assign(name="a")

    def row(index):
        return frame.iloc[index % 50][["x1", "x2"]].to_numpy("float64")  # row

    (loader,) = profile_of(DataLoader(Made(row, 1280), 32)).loaders
    assert (loader.lines[0].line, loader.lines[0].calls.partition(".")[0]) == (marked("row"), "pandas")


def test_an_idle_thread_does_not_move_the_blame_to_where_the_gil_is_released():
    reading, writing = os.pipe()
    threading.Thread(target=lambda: os.read(reading, 1), daemon=True).start()
    try:
        test_a_row_of_a_data_frame_is_charged_to_pandas()
    finally:
        os.close(writing)


def test_a_large_batch_of_float64_is_named():
    (loader,) = profile_of(DataLoader(Made(lambda _: np.zeros(10_000), 320), 32)).loaders
    assert "A batch holds 2.6 MB, 100% of it as float64." in line_text.fact_sentences(loader)


def test_torchvisions_stock_classes_are_named_by_the_lines_that_make_them(tmp_path, monkeypatch):
    monkeypatch.setattr("loaderbench.profile.recorder.inspection._own_files", lambda: [__file__])
    (tmp_path / "class").mkdir()
    Image.effect_noise((800, 600), 60).convert("RGB").save(tmp_path / "class" / "a.jpg")
    resize = transforms.Resize(400)  # resize
    photos = datasets.ImageFolder(tmp_path, transforms.Compose([resize, transforms.PILToTensor()]))  # folder
    (loader,) = profile_of(DataLoader(photos, 2, sampler=[0] * 60)).loaders
    stages = {each.line: each.stage for each in loader.lines}
    assert (stages[marked("resize")], stages[marked("folder")]) == ("Resize", "read and decode")
    assert (loader.facts.decoded_bytes, loader.facts.decoder) == (800 * 600 * 3, "PIL")


def test_installed_training_code_gives_its_datasets_line(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_set.py").write_text(
        "import threading\nclass Set:\n def __len__(self): return 20\n"
        " def read(self): threading.Event().wait(0.02)\n def __getitem__(self, index): return self.read() or index"
    )
    monkeypatch.syspath_prepend(folder)
    first = profile_of(DataLoader(__import__("installed_set").Set())).loaders[0].lines[0]
    assert (Path(first.file).name, first.line, first.kind) == ("installed_set.py", 4, "waiting")


@pytest.mark.parametrize(("library", "decoded"), [("cv2", 60 * 40 * 3), ("soundfile", 8000 * 8)])
def test_other_decoders_are_counted_and_put_back(tmp_path, library, decoded):
    cv2.imwrite(tmp_path / "a.png", np.zeros((60, 40, 3), "uint8"))
    soundfile.write(tmp_path / "a.wav", np.zeros(8000), 8000)
    read = {"cv2": lambda: cv2.imread(tmp_path / "a.png"), "soundfile": lambda: soundfile.read(tmp_path / "a.wav")[0]}
    before = cv2.imread, soundfile.SoundFile.read
    facts = profile_of(DataLoader(Made(lambda _: read[library]()[:20], 8), 2)).loaders[0].facts
    assert (facts.decoder, facts.decoded_bytes, facts.files_opened) == (library, decoded, 1)
    assert (cv2.imread, soundfile.SoundFile.read) == before


@pytest.mark.parametrize(("convert", "used"), [(np.asarray, 20 * 10 * 3), (lambda picture: picture, None)])
def test_the_size_used_is_that_of_the_whole_batch_or_is_not_given(tmp_path, convert, used):
    Image.new("RGB", (400, 300)).save(tmp_path / "a.png")

    def load(index):
        return convert(Image.open(tmp_path / "a.png").resize((20, 10))), np.zeros(1 - bool(used)), "name", index

    assert profile_of(DataLoader(Made(load, 160), 40, collate_fn=list)).loaders[0].facts.used_bytes == used


def test_the_time_to_open_a_file(tmp_path):
    """Opening a named pipe waits for its writer, as opening a file on a slow file system does."""
    os.mkfifo(pipe := tmp_path / "pipe")

    def load(index):
        threading.Timer(0.02, lambda: os.close(os.open(pipe, os.O_WRONLY))).start()
        with pipe.open("rb"):
            return index

    (loader,) = profile_of(DataLoader(Made(load, 24))).loaders
    assert (loader.facts.files_opened, loader.lines[0].kind) == (1, "waiting")
    assert 10 < loader.facts.open_ms <= loader.load_ms
    assert "ms for each." in line_text.fact_sentences(loader)[0]


def test_threads_that_a_library_starts_in_a_worker(tmp_path, profiled):
    text = """
import cv2, numpy as np, torch
def blur(index):
    return cv2.GaussianBlur(np.zeros((1500, 1500), "float32"), (31, 31), 0)[0, 0]
start = lambda _: cv2.setNumThreads(3)
list(torch.utils.data.DataLoader(range(40), None, collate_fn=blur, num_workers=1, worker_init_fn=start))
"""
    Path("train.py").write_text(text)
    (loader,) = profiled("", sys.executable, "train.py").loaders
    assert (loader["facts"]["thread_library"], loader["facts"]["native_threads"] in (1, 2)) == ("OpenCV", True)
    assert (loader["lines"][0]["calls"], loader["lines"][0]["kind"]) == ("cv2.GaussianBlur", "cpu")


def from_a_thread():
    ready = queue.Queue(2)

    def fill():
        for index in range(40):
            ready.put(sleeps(index))

    threading.Thread(target=fill).start()
    return (ready.get() for _ in range(40))


def from_a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        yield from pool.imap(sleeps, range(40))


def from_nodes():
    return nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(range(40)), sleeps, 1))


def from_grain():
    grain = pytest.importorskip("grain")
    return grain.MapDataset.range(40).map(sleeps).to_iter_dataset(grain.ReadOptions(1, 2))


@pytest.mark.parametrize(
    "make",
    [from_a_thread, lambda: watch(from_a_thread(), lambda _: 1), from_a_pool, from_nodes, from_grain],
    ids=["a thread", "a watched thread", "a pool", "nodes", "Grain"],
)
def test_batches_from_other_threads_and_processes_get_their_line_and_a_heartbeat_does_not(make):
    def beat():
        while not done:
            time.sleep(0.05)  # heartbeat

    done, heartbeat = False, threading.Thread(target=beat)
    heartbeat.start()
    try:
        profile = profile_of(make, 0.002)
    finally:
        done = True
        heartbeat.join()
    lines = [each.line for each in profile.worst.lines]
    assert (profile.wait_share > 0.4, lines[0], marked("heartbeat") in lines) == (True, marked("sleeps"), False)


SECRETS = '''
url = f"https://example.org/{name}?key=hunter2hunter2"
data = load("train", """a first line of hunter2
and a second""", column="x")
password = "hunter2"  # or hunter2
fetch(path)  # AKIAhunter2hunter2hunter2 is the old key
'''


def test_long_strings_and_secrets_are_left_out_of_quoted_source(tmp_path):
    (tmp_path / "data.py").write_text(SECRETS)
    assert source.masked_lines(str(tmp_path / "data.py")) == [
        "",
        'url = "…"',
        'data = load("train", "…"',
        ', column="x")',
        'password = "…"  # …',
        "fetch(path)  # … is the old key",
    ]


def test_a_profile_holds_no_long_string_of_its_slow_line():
    def load(index):
        return time.sleep(0.02) or len("sk-0123456789abcdefghij") + index

    profile = profile_of(DataLoader(Made(load, 20)))
    assert profile.loaders[0].lines[0].code == 'return time.sleep(0.02) or len("…") + index'
    assert "0123456789" not in str(asdict(profile))


def test_a_class_has_a_place_only_if_training_makes_it_once(tmp_path):
    (file := tmp_path / "data.py").write_text("train = T.Resize(1)\nval_steps = T.Resize(2)\nCrop(), Crop()\n")
    assert [source.place_of(name, [str(file)]) for name in ("Resize", "Crop")] == [(str(file), 1, "<module>"), None]


@pytest.fixture
def eager_collector():
    usual = gc.get_threshold()
    gc.set_threshold(5)
    yield
    gc.set_threshold(*usual)


@pytest.mark.usefixtures("eager_collector")
def test_the_scripts_garbage_is_never_collected_by_the_sampler():
    """A finalizer may block, as a DataLoader's does, or abort the process from another thread, as Tk's does."""
    by_sampler = set()

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            frame = sys._getframe(1)
            by_sampler.add(any(it.f_code is sampler.Sampler._run.__code__ for it, _ in traceback.walk_stack(frame)))

    def litters(index):
        Garbage()
        time.sleep(0.02)
        return index

    assert profile_of(DataLoader(Made(litters, 40))).loaders[0].lines
    assert (by_sampler, gc.get_threshold()[0]) == ({False}, 5)


@pytest.mark.usefixtures("eager_collector")
def test_the_scripts_own_settings_of_the_collector_hold():
    collector = sampler._Collector()
    collector.hold()
    read_meanwhile = gc.get_threshold()
    gc.set_threshold(900)
    collector.restore()
    assert gc.get_threshold()[0] == 900
    collector.hold()
    collector.restore()
    gc.set_threshold(*read_meanwhile)
    collector.sleep(0)
    collector.restore()
    assert gc.get_threshold()[0] == 900


def test_the_switch_interval_and_a_debuggers_trace_are_left_as_they_were():
    def tracer(*_):
        return None

    earlier, interval = sys.gettrace(), sys.getswitchinterval()
    sys.settrace(tracer)
    try:
        profile_of(DataLoader(Made(inflates, 8)))
        assert (sys.gettrace(), sys.getswitchinterval()) == (tracer, interval)
    finally:
        sys.settrace(earlier)


def test_ever_new_code_and_ever_new_workers_take_no_more_room(monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_SITES", 5)

    def anew(index):
        exec("\n" * index + "time.sleep(0.01)", {"time": time, "__name__": "__main__"})
        return index

    with recording() as session:
        train(DataLoader(Made(anew, 60)))
        train(DataLoader(Slow(2, 0.02), num_workers=1), epochs=4)
        session.update()
        assert len(session.recorder._sampler._sites) < 20
        assert len(list(session.folder.glob("*.samples"))) == 1


def test_a_thread_that_gets_the_ended_samplers_id_is_not_taken_for_the_recorders():
    """The guard lets the recorder's own threads change files."""
    with open_session() as session:
        own_threads, seen = set(), []
        ended = sampler.Sampler(session.control, lambda: None, own_threads)
        ended.start()
        while not own_threads:
            time.sleep(0.01)
        session.control.set(Flag.STOP_WANTED)
        ended.stop()
        ended.start()
        saver = threading.Thread(target=lambda: seen.append(threading.get_ident() in own_threads))
        saver.start()
        saver.join()
    assert (seen, own_threads) == ([False], set())
