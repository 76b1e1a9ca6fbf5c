"""Preparing in real processes: two at once, interrupted, and killed."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from loaderbench.datasets.parallel import CHUNK_BYTES, parallel_map
from loaderbench.errors import UsageError

SCRIPT = """
import logging, pathlib, signal, sys
from loaderbench.datasets import catalog
logging.basicConfig(level="INFO", stream=sys.stdout)
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    catalog.prepare("random", {"samples": int(sys.argv[2]), "image_size": 16}, "train", pathlib.Path(sys.argv[1]))
except KeyboardInterrupt:
    sys.exit(130)
"""

needs_a_pool = pytest.mark.skipif(len(psutil.Process().cpu_affinity()) < 2, reason="one core starts no workers")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def folders(tmp_path):
    return [path.suffix for path in (tmp_path / "datasets").iterdir() if path.is_dir()]


@pytest.fixture
def start(tmp_path):
    started = []

    def start(samples):
        command = [sys.executable, "-P", "-c", SCRIPT, str(tmp_path), str(samples)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@needs_a_pool
@pytest.mark.parametrize("ending", ["ctrl-c", "kill -9"])
def test_an_interrupted_build_leaves_no_worker_no_noise_and_nothing_that_looks_whole(tmp_path, start, ending):
    process = start(500_000)
    wait_until(lambda: any(tmp_path.glob("datasets/*/images/0001")))
    workers = psutil.Process(process.pid).children()
    if ending == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.kill()
    assert process.communicate(timeout=60)[1] == ""
    assert len(workers) >= 2
    wait_until(lambda: all(map(has_ended, workers)))
    assert folders(tmp_path) == ([] if ending == "ctrl-c" else [".partial"])


def test_of_two_runs_one_builds(tmp_path, start):
    runs = [start(3000), start(3000)]
    assert sum("Preparing random" in run.communicate(timeout=120)[0] for run in runs) == 1
    assert ([run.returncode for run in runs], folders(tmp_path)) == ([0, 0], [""])


def test_results_keep_their_order_and_the_input_is_not_read_far_ahead():
    numbers = iter(range(100_000))
    results = parallel_map(str, numbers, lambda _: CHUNK_BYTES)
    assert [next(results) for _ in range(200)] == [str(number) for number in range(200)]
    results.close()
    assert next(numbers) < 300


@needs_a_pool
def test_a_worker_that_dies_is_reported():
    with pytest.raises(UsageError, match="died"):
        list(parallel_map(os._exit, [1, 1, 1], lambda _: CHUNK_BYTES))
