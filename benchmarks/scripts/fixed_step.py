"""For each number of workers that it reads, it does 50 steps that compute for 10 ms, and prints the seconds a step."""

import sys
import time

import torch

STEP_S, STEPS = 0.01, 50
INTERRUPTION_S = 5e-6


class Compose:
    def __init__(self, transforms: list) -> None:
        self.transforms = transforms

    def __call__(self, sample: int) -> int:
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class Samples(torch.utils.data.Dataset):
    """They cost next to nothing, so that the loader's own noise does not hide the recorder."""

    transform = Compose([abs, int, round])

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> int:
        return self.transform(index)


def compute() -> None:
    """For 10 ms of its own, holding the GIL. Interruptions come on top, whatever the core's speed."""
    own_s, last = 0.0, time.perf_counter()
    while own_s < STEP_S:
        now = time.perf_counter()
        own_s, last = own_s + min(now - last, INTERRUPTION_S), now


def evaluation() -> str:
    """Waits for the next turn. By this name the profiler takes it for a pause, as it is, and not for a slow line."""
    return sys.stdin.readline()


torch.set_num_threads(1)
weight = torch.ones(1, requires_grad=True)
loaders = {
    workers: iter(torch.utils.data.DataLoader(Samples(), 32, num_workers=workers, collate_fn=list))
    for workers in (0, 2)
}
while line := evaluation():
    began = time.monotonic()
    for _ in range(STEPS):
        next(loaders[int(line)])
        compute()
        weight.sum().backward()
    print((time.monotonic() - began) / STEPS, flush=True)
