"""Loaders, models and transforms as a user would write them, some of them ill."""

import errno
import gc
import itertools
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader


class Batches:
    def __init__(self, spec, count=30, before=lambda index: None):
        self.spec, self.count, self.before = spec, count, before

    def __iter__(self):
        size = self.spec.batch_size
        for index in range(self.count):
            self.before(index)
            first = (index * self.spec.world_size + self.spec.rank) * size
            yield {"id": torch.arange(first, first + size), "image": torch.zeros(size, 3, 8, 8)}


def healthy(spec):
    print("a line for the log")
    return Batches(spec)


def endless(spec):
    return Batches(spec, 10**9)


def pairs(spec):
    return DataLoader([(torch.zeros(3, 8, 8), 1)] * 17, spec.batch_size, num_workers=spec.workers)


def longer_on_rank_1(spec):
    return [torch.zeros(spec.batch_size, 1)] * (500 if spec.rank else 5)


def slow_but_alive(spec):
    return Batches(spec, 10, lambda index: time.sleep(0.4))


def note_pid(pid):
    with Path(os.environ["PID_FILE"]).open("a") as file:
        file.write(f"{pid}\n")


def hangs(spec):
    """With a grandchild that has left its process group."""
    Path(os.environ["PID_FILE"]).with_suffix(".scratch").write_text(os.environ["TMPDIR"])
    note_pid(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    note_pid(os.getpid())
    note_pid(os.getppid())
    return Batches(spec, before=lambda index: sleep_and_answer_late())


def sleep_and_answer_late():
    """As on a busy host, the request for its stacks takes a while to act."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    while not signal.sigpending():
        time.sleep(0.05)
    time.sleep(0.3)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
    time.sleep(600)


def hangs_on_request(spec):
    """Only in the trial whose seed the environment names."""
    return hangs(spec) if str(spec.seed) == os.environ.get("HANG_AT_SEED") else Batches(spec)


def raises(spec):
    return Batches(spec, before=lambda index: 1 / (3 - index))


def exits(spec):
    return Batches(spec, before=lambda index: sys.exit(0))


def dies_by(number, rank=0):
    def make(spec):
        return Batches(spec, before=lambda index: index == 3 and spec.rank == rank and os.kill(os.getpid(), number))

    return make


crashes, is_killed, second_rank_is_killed = dies_by(signal.SIGSEGV), dies_by(signal.SIGKILL), dies_by(signal.SIGKILL, 1)


def worker_dies_by(number):
    def make(spec):
        return DataLoader(range(99), num_workers=1, collate_fn=lambda batch: os.kill(os.getpid(), number))

    return make


worker_is_killed, worker_lacks_shared_memory = worker_dies_by(signal.SIGKILL), worker_dies_by(signal.SIGBUS)


def worker_cannot_hand_over(spec):
    return DataLoader(range(99), num_workers=1, collate_fn=lambda batch: (item for item in batch))


def kills_the_fork_server(spec):
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def runs_out_of_files(spec):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    return [Path(__file__).open() for _ in itertools.count()]


def fills_the_disk(spec):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def tells_of_its_process(spec):
    import multiprocessing

    libraries = sorted({"webdataset", "deeplake", "torchdata"} & set(sys.modules))
    print(multiprocessing.get_start_method(), torch.get_num_threads(), libraries, torch.cuda.is_initialized())
    sys.modules["webdataset"] = None  # what the next trial must not see
    return Batches(spec)


def net_that_differs_by_rank(spec):
    net = torch.nn.Sequential(
        torch.nn.BatchNorm2d(3),
        torch.nn.AdaptiveAvgPool2d(4),
        torch.nn.Flatten(),
        torch.nn.Linear(48, spec.num_classes),
    )
    net[0].running_mean += spec.rank
    net[3].bias.data += spec.rank * torch.arange(spec.num_classes)
    return net


def net_that_prints_its_weights(spec):
    net = net_that_differs_by_rank(spec)
    net.register_forward_pre_hook(lambda *_: print(f"{spec.rank} {net[3].weight.sum().item():.6f}\n", end=""))
    return net


def step_that_prints(spec):
    return lambda batch: print(tuple(batch["image"].shape[1:]), batch["image"].max().item())


def sevens(work):
    return lambda image: torch.full((3, 5, 6), 7.0)


def kills_its_worker(work):
    return lambda image: os.kill(os.getpid(), signal.SIGKILL)


class Pinned:
    """Like a pinned tensor, it aborts any process but its own that frees it."""

    def __init__(self):
        self.cycle, self.pid = self, os.getpid()

    def __del__(self):
        if os.getpid() != self.pid:
            os.abort()


def litters(spec):
    gc.disable()
    return lambda batch: Pinned()


def collects(work):
    return lambda image: torch.full((3, 5, 6), float(gc.collect()))


def held_back_on_rank_2(spec):
    """Rank 2 holds each batch until the others are `lead` ahead, or at their last, and prints how far they then are."""
    files = [Path(os.environ["TMPDIR"]) / f"asked-{rank}" for rank in range(3)]  # a byte for each batch

    def before(index):
        with files[spec.rank].open("ab") as file:
            file.write(b".")
        while spec.rank == 2:
            asked = [file.stat().st_size if file.exists() else 0 for file in files[:2]]
            if min(asked) > min(index + spec.knobs["lead"], 29):
                print(f"lead {max(asked) - index - 1}")
                break
            time.sleep(0.002)

    return Batches(spec, 30, before)


def computes(spec):
    if "PID_FILE" in os.environ:
        note_pid(os.getpid())
    return Batches(spec, 10**9, lambda index: sum(range(50_000)))


def sleeps(spec):
    return Batches(spec, 10**9, lambda index: time.sleep(0.01))


def sleeps_long(spec):
    return Batches(spec, 10**9, lambda index: time.sleep(0.1))


def repeats_a_batch(spec):
    return (batch for batch in computes(spec) for _ in range(2))


def spins_for_ever(spec):
    return Batches(spec, 10**9, lambda index: sum(range(50_000 if index < 100 else 10**13)))


def short_and_unsized(spec):
    return Batches(spec, 4, lambda index: time.sleep(0.002))


class Endless(Batches):
    def __len__(self):
        return 30


def longer_than_it_says(spec):
    return Endless(spec, 10**9)


def healthy_for_long(spec):
    return Batches(spec, 200, lambda index: time.sleep(0.001))
