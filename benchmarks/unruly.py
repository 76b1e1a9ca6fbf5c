"""The loader of `stress.py`: it litters in every trial, and goes wrong in some."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from random import Random
from typing import Any

STATUS = {None: "ok", "hang": "timeout"} | dict.fromkeys(("raise", "exit", "SIGSEGV", "SIGKILL"), "failed")
BATCHES, BATCH_S = 8, 0.03


def fault_of(seed: int, workers: int, batch_size: int) -> str | None:
    draws = Random(f"{seed}/{workers}/{batch_size}")
    return draws.choice([fault for fault in STATUS if fault]) if draws.random() < 0.2 else None


class Unruly:
    """The fault strikes in a worker, or without workers in the trial's own process."""

    def __init__(self, spec: Any) -> None:
        self.spec, self.fault = spec, fault_of(spec.seed, spec.workers, spec.batch_size)
        tempfile.mkstemp()
        subprocess.Popen(["cat"], stdin=os.pipe()[0], start_new_session=True)  # one that slept would rule out slices

    def __iter__(self) -> Iterator[Any]:
        from torch.utils.data import DataLoader

        size = self.spec.batch_size
        return iter(DataLoader(range(BATCHES * size), size, num_workers=self.spec.workers, collate_fn=self.batch))

    def batch(self, ids: list[int]) -> Any:
        import torch

        done = time.process_time() + BATCH_S
        while time.process_time() < done:  # only a trial that computes is frozen
            pass
        if self.fault and ids[0] == BATCHES // 2 * len(ids):
            self.go_wrong(self.fault)
        return {"id": torch.tensor(ids), "image": torch.zeros(len(ids), 3, 32, 32)}

    def go_wrong(self, fault: str) -> None:
        if fault == "hang":
            time.sleep(600)
        if fault == "exit":
            os._exit(3)
        if fault == "raise":
            raise ValueError("planted")
        os.kill(os.getpid(), signal.Signals[fault])
