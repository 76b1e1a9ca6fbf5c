import gc
import multiprocessing
from dataclasses import replace

import pytest

from commands import OWN_CODE
from loaderbench.errors import UsageError
from loaderbench.loaders.torchdata import TorchData
from specs import ids, written


def leave_and_resume_epochs(root):
    gc.set_threshold(50, 1, 1)  # so that new workers come across what earlier epochs left
    for knobs in ({"method": "process"}, {"method": "thread"}, {"method": "thread", "in_order": False}):
        loader = TorchData().open(replace(written("torchdata", root, workers=2, **knobs), batch_size=1))
        next(iter(loader))
        first, second = ids(loader), ids(loader)
        assert sorted(first) == sorted(second) == list(range(23))
        assert first != second
        batches = iter(loader)
        next(batches)
        loader.close()
        for worker in multiprocessing.active_children():
            worker.join(30)
            assert worker.exitcode == 0


def test_threads_and_processes_are_exact_after_a_broken_epoch_and_end_quietly(within, tmp_path):
    outcome = within("torchdata").outcome(leave_and_resume_epochs, tmp_path)
    assert outcome.status == "ok", outcome.log
    assert "Traceback" not in outcome.log


def test_a_killed_worker_is_named_though_the_library_waits_for_it(trials):
    (row,) = trials(f"loader=torchdata transform=custom transform.factory={OWN_CODE}:kills_its_worker")
    assert row["status"] == "failed"
    assert "A worker was ended by SIGKILL. This usually means that memory ran out" in row["message"]


def test_an_unknown_method_is_refused():
    with pytest.raises(UsageError, match="did you mean thread"):
        TorchData().check({"method": "threads"})


def test_a_worker_frees_nothing_that_the_step_left_in_a_cycle(trials):
    """On a GPU that is a pinned batch, and freeing it aborts the worker."""
    ours = f"transform=custom transform.factory={OWN_CODE}:collects model=custom model.factory={OWN_CODE}:litters"
    (row,) = trials(f"loader=torchdata workers=2 dataset=random dataset.samples=24 {ours}")
    assert row["status"] == "ok", row["message"]
