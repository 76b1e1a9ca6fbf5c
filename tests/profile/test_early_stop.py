"""At which moment `--steps` and `--try` stop a script."""

import threading
import time
from pathlib import Path

import boto3
import h5py
import numpy as np
import pyarrow.dataset
import pyarrow.parquet
import pytest
import soundfile
import tokenizers
import torch
import torchvision
from torch.utils.data import DataLoader

from loaderbench.profile.recorder.early_stop import PATIENCE_S, EarlyStop, Stopper
from profiling import Slow, recording, train


class Stopped(BaseException):
    pass


@pytest.fixture
def stop_of(monkeypatch, tmp_path):
    """Runs a script, and gives where it stops: a loader's length and its batches so far, or a file operation."""

    def stop(_, meter):
        raise Stopped(*((meter.facts.epoch_batches, meter.totals.batches) if meter else ()))

    def park(_, blocked_op, is_loop):
        raise Stopped(blocked_op.replace(f"{tmp_path}/", ""))

    def run(script, **options):
        with recording(**options, backups=tmp_path / "kept"), pytest.raises(Stopped) as stopped:
            script()
        return stopped.value.args

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(EarlyStop, "_stop", stop)
    monkeypatch.setattr(Stopper, "park", park)
    return run


def backward():
    torch.ones(1, requires_grad=True).sum().backward()


def test_steps_are_the_training_loaders_across_its_epochs(stop_of):
    def script():
        list(DataLoader(Slow(50)))
        loader = DataLoader(Slow(8))
        while True:
            train(loader)
            with torch.no_grad():
                list(DataLoader(Slow(40)))

    assert stop_of(script, steps=20) == (8, 20)


@pytest.mark.parametrize(("length", "batches"), [(8, 7), (3, 30)])
def test_the_race_comes_before_the_first_epoch_ends_unless_that_is_too_short(stop_of, length, batches):
    assert stop_of(lambda: train(DataLoader(Slow(length)), epochs=99), race=True) == (length, batches)


def test_a_cache_is_saved_and_a_checkpoint_at_step_0_is_not(stop_of):
    def script():
        torch.save(next(iter(DataLoader(Slow(5)))), "cache.pt")
        for _ in DataLoader(Slow(100)):
            backward()
            torch.save({}, f="model")

    for name in ("cache.pt", "model"):
        Path(name).write_text("earlier")
    assert stop_of(script, race=True) == ("overwrite model",)
    assert (len(torch.load("cache.pt")), Path("model").read_text()) == (2, "earlier")


def test_a_pass_before_the_loader_that_was_named_may_rewrite_its_file(stop_of):
    def script():
        np.save("mean.npy", len(list(DataLoader(Slow(5)))))
        train(DataLoader(Slow(100)))

    Path("mean.npy").write_text("earlier")
    assert stop_of(script, race=True, loader=f"test_early_stop.py:{script.__code__.co_firstlineno + 2}") == (100, 30)
    assert np.load("mean.npy") == 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "write",
    [
        lambda: torch.save(1, "old.npy"),
        lambda: torch.jit.save(torch.jit.script(torch.nn.ReLU()), "old.npy"),
        lambda: torch.jit.trace(torch.relu, torch.ones(1)).save("old.npy"),
        lambda: np.save("old", 1),
        lambda: np.ones(3).tofile("old.npy"),
        lambda: np.memmap("old.npy", mode="w+", shape=1),
        lambda: torchvision.io.image.write_file("old.npy", torch.ones(1, dtype=torch.uint8)),
        lambda: h5py.File("old.npy", "w"),
        lambda: pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), Path("old.npy")),
        lambda: pyarrow.OSFile("old.npy", "wb"),
        lambda: pyarrow.dataset.write_dataset(pyarrow.table({"a": [1]}), ".", format="parquet"),
        lambda: soundfile.write("old.npy", np.zeros(9), 8000, format="WAV"),
        lambda: tokenizers.Tokenizer(tokenizers.models.BPE()).save("old.npy"),
    ],
)
def test_writers_that_open_their_file_in_c(stop_of, write):
    Path("old.npy").write_text("earlier")
    assert stop_of(lambda: (backward(), write()), race=True) == ("overwrite old.npy",)
    assert Path("old.npy").read_text() == "earlier"


def test_nothing_is_changed_in_a_bucket(stop_of):
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "c"}
    client = boto3.client("s3", endpoint_url="http://127.0.0.1:9", **keys)
    upload = lambda: (backward(), client.put_object(Bucket="runs", Key="last.pt"))  # noqa: E731
    assert stop_of(upload, race=True) == ("change s3://runs/last.pt",)


def test_backward_passes_are_the_steps_where_there_is_no_loader(stop_of):
    done = []
    assert stop_of(lambda: [(backward(), done.append(1)) for _ in range(99)], steps=20) == ()
    assert len(done) == 20


def test_a_loader_in_a_prefetching_thread_counts(stop_of):
    def script():
        batches, stops = iter(DataLoader(Slow(99))), []

        def fetch():
            try:
                next(batches)
            except Stopped as stop:
                stops.append(stop)

        while not stops:
            (thread := threading.Thread(target=fetch)).start()
            thread.join()
            backward()
        raise stops[0]

    assert stop_of(script, steps=20) == (99, 20)


@pytest.mark.parametrize(
    ("before", "step", "batches"),
    [(backward, lambda: None, 20), (lambda: None, lambda: time.sleep(0.05), 20)],
    ids=["captured as a graph", "waits for a device"],
)
def test_steps_in_which_autograd_records_nothing(stop_of, clock, before, step, batches):
    assert stop_of(lambda: (before(), [step() for _ in DataLoader(Slow(999))]), steps=20) == (999, batches)


def test_a_pass_that_only_computes_is_the_training_once_it_repeats_or_goes_on(stop_of, clock):
    loader = DataLoader(Slow(50))
    assert stop_of(lambda: [list(loader) for _ in range(9)], steps=20) == (50, 51)
    assert stop_of(lambda: list(DataLoader(Slow(999, 1))), steps=20) == (999, 20 + PATIENCE_S)
