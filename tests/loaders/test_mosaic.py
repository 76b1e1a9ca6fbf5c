import os
import re
import signal
import sys
import threading
from pathlib import Path

import pytest

from loaderbench.loaders.registry import find_adapter
from specs import written


def die_in_mid_epoch(root):
    import psutil

    batches = iter(find_adapter("mosaic").open(written("mosaic", root, workers=2)))
    next(batches)
    print(*re.findall("/dev/shm/.*", Path("/proc/self/maps").read_text()), flush=True)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise as soon as a worker is dead
    for child in psutil.Process().children(recursive=True):  # Python's resource tracker too, as a watchdog would
        child.kill()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm")
def test_no_shared_memory_outlives_a_kill(within, tmp_path):
    outcome = within("mosaic").outcome(die_in_mid_epoch, tmp_path)
    assert "ended by SIGKILL" in outcome.message, outcome.log
    numbers = set(re.findall(r"/dev/shm/(\d+)_shard_states", outcome.log))
    assert len(numbers) == 1
    assert not list(Path("/dev/shm").glob(f"{numbers.pop()}_*"))


def close_in_mid_epoch(root):
    loader = find_adapter("mosaic").open(written("mosaic", root, workers=0))
    before, batches = set(threading.enumerate()), iter(loader)
    next(batches)
    assert set(threading.enumerate()) - before
    loader.close()
    assert not set(threading.enumerate()) - before


def test_closing_in_mid_epoch_leaves_no_thread_that_writes_to_the_cache(within, tmp_path):
    outcome = within("mosaic").outcome(close_in_mid_epoch, tmp_path)
    assert outcome.status == "ok", outcome.log
