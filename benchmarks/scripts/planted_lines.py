"""Twenty small training scripts, each with one slow line, and five healthy ones. The argument names the one to run.

A comment marks each planted line with its script's name and its kind. A script imports only what it needs.
"""

import io
import json
import os
import re
import socket
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from stopwatch import Samples, collate, other_work, planted, rest, step, train
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


def random_bytes(count: int) -> bytes:
    return np.random.default_rng(0).integers(0, 16, count, "uint8").tobytes()


def own_indices() -> Iterator[int]:
    worker = torch.utils.data.get_worker_info()
    return iter(range(worker.id, 10**6, worker.num_workers) if worker else range(10**6))


# Python code


def checksum(count: int) -> int:
    with planted():
        total = sum([number * number % 7 for number in range(count)])  # nested_helpers: cpu
    other_work(waiting_ms=1)
    return total


def features(index: int) -> int:
    return checksum(80_000) + index


class NestedHelpers(Samples):
    def __getitem__(self, index: int) -> int:
        return features(index)


class Words(IterableDataset):
    def __iter__(self) -> Iterator[int]:
        text = "the quick brown fox " * 8000
        for _ in own_indices():
            other_work(1.5)
            with planted():
                words = [word.upper()[::-1] for word in text.split()]  # stream_of_words: cpu
                count = len(words)
            yield count


class Indices(Samples):
    def __getitem__(self, index: int) -> int:
        other_work(0.6, 0.4)
        return index


def padding_collate(samples: list[int]) -> object:
    with planted():
        rows = torch.tensor([[sample] * 40_000 for sample in samples])  # collate_computes: cpu
    return collate([row[:8].clone() for row in rows])


def waiting_collate(samples: list[int]) -> object:
    with planted():
        time.sleep(0.03)  # collate_sleeps: waiting
    return collate(samples)


# C code that holds the GIL


class Membership(Samples):
    def __init__(self) -> None:
        self.excluded = list(range(-600_000, 0))

    def __getitem__(self, index: int) -> int:
        with planted():
            is_excluded = index in self.excluded  # in_a_list: cpu
            label = 0 if is_excluded else index
            label += 1
        other_work(waiting_ms=1)
        return label


class Power(Samples):
    def __getitem__(self, index: int) -> int:
        other_work(1)
        with planted():
            key = (index % 2 + 6) ** 80_000  # operator_spawned: cpu
        return key % 10


class Pattern(Samples):
    text = "ab " * 60_000

    def __getitem__(self, index: int) -> int:
        with planted():
            found = re.search(r"\w+\s\d", self.text)  # regular_expression: cpu
        other_work(1, 1)
        return int(found is None)


class Records(IterableDataset):
    line = json.dumps([number / 7 for number in range(20_000)])

    def __iter__(self) -> Iterator[float]:
        for _ in own_indices():
            with planted():
                first = json.loads(self.line)[0]  # json_stream: cpu
            other_work(waiting_ms=1.5)
            yield first


class Sorted(Samples):
    values = np.random.default_rng(0).random(30_000).tolist()

    def __getitem__(self, index: int) -> float:
        other_work(1.2, 1.2)
        with planted():
            median = sorted(self.values)[15_000]  # sorts_on_two_ranks: cpu
        return median / 2


# C code that frees the GIL


class Compressed(Samples):
    packed = zlib.compress(random_bytes(1_000_000), 1)

    def __getitem__(self, index: int) -> int:
        with planted():
            value = zlib.decompress(self.packed)[index % 1000]  # inflates: cpu
        other_work(0.4)
        return value


class Quantiles(Samples):
    values = np.random.default_rng(0).random(700_000)

    def __getitem__(self, index: int) -> float:
        other_work(1, 1)
        with planted():
            ordered = np.sort(self.values)  # numpy_sorts: cpu
        return ordered[index % 1000]


class Photographs(Samples):
    def __init__(self) -> None:
        from PIL import Image

        Image.frombytes("RGB", (700, 700), random_bytes(3 * 700 * 700)).save("photo.jpg", quality=95)
        self.open = Image.open

    def __getitem__(self, index: int) -> int:
        with planted():
            image = self.open("photo.jpg").convert("RGB")  # decodes_spawned: cpu
        other_work(1)
        return image.width


class Blur:
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        with planted():
            blurred = torch.nn.functional.avg_pool2d(image, 15, 1)  # transform: cpu
        return blurred[0, 0, :4].clone()


class Transformed(Samples):
    def __init__(self) -> None:
        self.image, self.transforms = torch.rand(1, 160, 160), [torch.nn.Identity(), Blur()]

    def __getitem__(self, index: int) -> torch.Tensor:
        other_work(waiting_ms=1)
        image = self.image
        for transform in self.transforms:
            image = transform(image)
        return image


class Table(Samples):
    def __init__(self) -> None:
        import pandas as pd

        self.frame = pd.DataFrame({"name": [f"row {number}" for number in range(100_000)]}, dtype=object)

    def __getitem__(self, index: int) -> int:
        with planted():
            rows = self.frame[self.frame["name"] == f"row {index}"]  # pandas_lookup: cpu
        other_work(1.5)
        return len(rows)


# Sleeps and reads


class Sleepy(Samples):
    def __getitem__(self, index: int) -> int:
        other_work(1.5)
        with planted():
            time.sleep(0.002)  # sleeps: waiting
        other_work(waiting_ms=0.3)
        return index


class SleepyStream(IterableDataset):
    def __iter__(self) -> Iterator[int]:
        for index in own_indices():
            with planted():
                threading.Event().wait(0.008)  # stream_spawned: waiting
            other_work(0.8)
            yield index


def slow_server(descriptor: int, seconds: float) -> None:
    """In a process of its own, it answers each byte after a delay, as remote storage does."""
    with io.FileIO(descriptor, "r+") as channel:
        while channel.read(1):
            time.sleep(seconds)
            channel.write(b"x")


def connect(seconds: float) -> socket.socket:
    ours, theirs = socket.socketpair()
    if not os.fork():
        ours.close()
        slow_server(theirs.detach(), seconds)
        os._exit(0)
    return ours


class Remote(Samples):
    connection = None

    def __getitem__(self, index: int) -> int:
        self.connection = self.connection or connect(0.006)
        with rest():
            self.connection.send(b"?")
        with planted():
            answer = self.connection.recv(1)  # reads_a_socket: waiting
        other_work(1.5)
        return answer[0]


class SlowFile(Samples):
    def __init__(self) -> None:
        self.file = connect(0.005).makefile("rwb", buffering=0)

    def read(self) -> bytes:
        with rest():
            self.file.write(b"?")
        with planted():
            return self.file.read(1)  # reads_on_two_ranks: waiting

    def __getitem__(self, index: int) -> int:
        other_work(1)
        return self.read()[0]


class CachedFile(Samples):
    def __init__(self) -> None:
        Path("blob").write_bytes(bytes(24_000_000))

    def __getitem__(self, index: int) -> int:
        with planted():
            first = Path("blob").read_bytes()[0]  # reads_the_page_cache: cpu
        other_work(waiting_ms=1)
        return first


class Rare(Samples):
    def __getitem__(self, index: int) -> int:
        other_work(0.5, 0.5)
        if index % 16 == 5:
            with planted():
                time.sleep(0.05)  # one_sample_in_16: waiting
        return index


def short_epochs() -> None:
    train(torch.utils.data.Subset(Quantiles(), range(96)), workers=1)


PLANTED = {
    "nested_helpers": lambda: train(NestedHelpers()),
    "stream_of_words": lambda: train(Words(), 1),
    "collate_computes": lambda: train(Indices(), 1, collate_fn=padding_collate),
    "collate_sleeps": lambda: train(Indices(), collate_fn=waiting_collate),
    "in_a_list": lambda: train(Membership(), 2),
    "operator_spawned": lambda: train(Power(), 1, "spawn"),
    "regular_expression": lambda: train(Pattern()),
    "json_stream": lambda: train(Records()),
    "sorts_on_two_ranks": lambda: train(Sorted()),
    "inflates": lambda: train(Compressed(), 2),
    "numpy_sorts": short_epochs,
    "decodes_spawned": lambda: train(Photographs(), 1, "spawn"),
    "transform": lambda: train(Transformed()),
    "pandas_lookup": lambda: train(Table(), 1),
    "sleeps": lambda: train(Sleepy()),
    "stream_spawned": lambda: train(SleepyStream(), 2, "spawn"),
    "reads_a_socket": lambda: train(Remote(), 2),
    "reads_on_two_ranks": lambda: train(SlowFile()),
    "reads_the_page_cache": lambda: train(CachedFile()),
    "one_sample_in_16": lambda: train(Rare(), 2),
}


# Healthy scripts: the model is what takes the time


def fit(model: torch.nn.Module, loader: DataLoader, seconds: float = 3) -> None:
    optimiser, until = torch.optim.AdamW(model.parameters()), time.monotonic() + seconds
    for inputs, targets in loader:
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if loss.item() < 0 or time.monotonic() > until:
            return


def tensors_in_memory() -> None:
    layers = [torch.nn.Linear(64, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 10)]
    data = TensorDataset(torch.rand(50_000, 64), torch.randint(10, (50_000,)))
    fit(torch.nn.Sequential(*layers), DataLoader(data, 32, shuffle=True))


def workers_keep_up() -> None:
    for number, _ in enumerate(DataLoader(Sleepy(), 4, num_workers=2)):
        step(0.03)
        if number == 100:
            return


def stream_keeps_up() -> None:
    for number, _ in enumerate(DataLoader(SleepyStream(), 2, num_workers=2)):
        step(0.03)
        if number == 100:
            return


def validates_and_logs() -> None:
    training, validation = DataLoader(range(160), 4, shuffle=True), DataLoader(range(16), 4)
    with Path("log.txt").open("w") as log:
        for epoch in range(3):
            for batch in training:
                step(0.02)
                print(epoch, batch.float().mean().item(), file=log, flush=True)
            with torch.no_grad():
                for _ in validation:
                    time.sleep(0.02)


def no_loader() -> None:
    """A model that is written as a function, and batches that are slices."""
    data, first, second = torch.rand(4096, 512), torch.rand(512, 1024), torch.rand(1024, 512)
    optimiser = torch.optim.SGD([first.requires_grad_(), second.requires_grad_()], 1e-9)

    def predict(inputs: torch.Tensor) -> torch.Tensor:
        return torch.tanh(inputs @ first) @ second

    for number in range(150):
        inputs = data[number % 16 * 256 :][:256]
        loss = (predict(inputs) - inputs).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


HEALTHY = {
    each.__name__: each for each in (tensors_in_memory, workers_keep_up, stream_keeps_up, validates_and_logs, no_loader)
}

if __name__ == "__main__":
    (PLANTED | HEALTHY)[sys.argv[1]]()
