"""What the scripts here share: a stopwatch of their own, which knows nothing of the profiler, and a training loop.

A script times its planted line in `with planted():`, and the rest of its loading in `with rest():` or `other_work`.
Each process adds its times to a file, from which profile_lines.py takes the planted line's true share.
"""

import functools
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

weight = torch.nn.Parameter(torch.ones(1))
_seconds = {"planted": 0.0, "rest": 0.0}


class _Timed:
    def __init__(self, part: str) -> None:
        self._part = part

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        _seconds[self._part] += time.perf_counter() - self._began


planted, rest = functools.partial(_Timed, "planted"), functools.partial(_Timed, "rest")


def other_work(computing_ms: float = 0, waiting_ms: float = 0) -> None:
    """Loading that is not the planted line's."""
    with rest():
        until = time.thread_time() + computing_ms / 1000
        while time.thread_time() < until:
            sum(range(200))
        if waiting_ms:
            time.sleep(waiting_ms / 1000)


@functools.cache
def _times_file(pid: int) -> int:
    return os.open(Path(f"{os.environ.get('RANK', 0)}.{pid}.times"), os.O_WRONLY | os.O_CREAT)


def collate(samples: list) -> object:
    """Stacks the samples. It also writes down this process's times, since a worker runs no exit hook."""
    with rest():
        batch = np.array(samples)
        os.pwrite(_times_file(os.getpid()), f"{_seconds['planted']:20f} {_seconds['rest']:20f}".encode(), 0)
    return batch


def step(seconds: float = 0.005) -> None:
    """Sleeping stands for a GPU's work."""
    (weight * 2).sum().backward()
    time.sleep(seconds)
    if dist.is_initialized():
        dist.all_reduce(weight.grad)


class Samples(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 10**6


def train(dataset: object, workers: int = 0, start: str | None = None, seconds: float = 3, **options: object) -> None:
    """Trains for about so many seconds after the first batch. Ranks take the first one's time, so they end together."""
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    options = {"batch_size": 4, "collate_fn": collate} | options
    loader, until = (
        torch.utils.data.DataLoader(dataset, num_workers=workers, multiprocessing_context=start, **options),
        0,
    )
    while True:
        for _ in loader:
            step()
            until = until or time.monotonic() + seconds
            is_over = torch.tensor(time.monotonic() > until)
            if dist.is_initialized():
                dist.broadcast(is_over, 0)
            if is_over:
                return
