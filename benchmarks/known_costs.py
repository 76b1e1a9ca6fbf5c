"""Loaders whose CPU time is known, for `costs.py`. Each burns it by its own thread's clock, so load changes nothing."""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

_BLOCK = bytes(16_384)  # hashing this much releases the GIL


def burn(ms: float) -> None:
    end = time.thread_time() + ms / 1000
    while time.thread_time() < end:
        hashlib.sha1(_BLOCK)


class Batches(Dataset[Any]):
    """An item is a batch of next to no bytes. The knobs `worker_ms` and `sleep_ms` are for each of its samples."""

    def __init__(self, spec: Any) -> None:
        self.size, self.knobs = spec.batch_size, dict(spec.knobs)

    def __len__(self) -> int:
        return int(self.knobs.get("batches", 100_000))

    def __getitem__(self, index: int) -> Any:
        burn(self.size * self.knobs.get("worker_ms", 0))
        time.sleep(self.size * self.knobs.get("sleep_ms", 0) / 1000)
        return np.zeros(self.size, np.uint8)


class Received:
    """Burns the knob `consumer_ms` for each sample, on the training thread."""

    def __init__(self, loader: DataLoader[Any], spec: Any) -> None:
        self.loader, self.ms = loader, spec.knobs.get("consumer_ms", 0)
        self.num_workers, self.prefetch_factor = loader.num_workers, loader.prefetch_factor

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            burn(len(batch) * self.ms)
            yield batch


def in_processes(spec: Any) -> Iterable[Any]:
    """The knob `start_ms` is burnt as each worker starts: once if they are `persistent`, and else in each epoch."""
    loader = DataLoader(
        Batches(spec),
        batch_size=None,
        num_workers=spec.workers,
        prefetch_factor=spec.knobs.get("prefetch"),
        persistent_workers=spec.knobs.get("persistent", False),
        collate_fn=lambda batch: batch,
        worker_init_fn=lambda _: burn(spec.knobs.get("start_ms", 0)),
    )
    return Received(loader, spec)


def in_threads(spec: Any) -> Iterator[Any]:
    batches = Batches(spec)
    with ThreadPoolExecutor(spec.workers) as pool:
        ahead = deque(pool.submit(batches.__getitem__, 0) for _ in range(2 * spec.workers))
        while True:
            batch = ahead.popleft().result()
            ahead.append(pool.submit(batches.__getitem__, 0))
            burn(len(batch) * spec.knobs.get("consumer_ms", 0))
            yield batch


def busy_step(spec: Any) -> Callable[[Any], object]:
    """A model that keeps all of torch's threads busy."""
    matrix = torch.ones(600, 600)
    return lambda batch: matrix @ matrix


def sleeping_transform(spec: Any) -> Callable[[Any], torch.Tensor]:
    """Makes a library's workers wait rather than compute, so that a small host can run many at full speed."""
    image = torch.zeros(3, *spec.size)

    def transform(_: Any) -> torch.Tensor:
        time.sleep(0.0005)
        return image

    return transform
