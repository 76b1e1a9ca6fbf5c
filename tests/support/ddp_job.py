"""A user's DDP training loop, as a task for the ranks of a fork server."""

import ctypes
import os
import signal
import warnings
from itertools import islice
from threading import Thread
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import loaderbench
from loaderbench.api.ddp import Peers
from loaderbench.trial.job import Outcome


def run(job, context):
    (keys,) = job
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):  # torch.multiprocessing.spawn sets none
        del os.environ[name]
    model, epochs = DistributedDataParallel(torch.nn.Linear(1, 1)), [[], []]
    with warnings.catch_warnings(record=True, action="always") as caught, loaderbench.open_loader(keys) as loader:
        for epoch in epochs:
            for batch in loader:
                model(batch["image"].mean((1, 2, 3))[:, None]).sum().backward()
                epoch.append(batch["id"].tolist())
        length = loader._length
    said = [str(warning.message) for warning in caught]
    return Outcome(metrics={"ranks": context.comm.all_gather((epochs, length, said))})


def until_killed(job, context):
    keys, folder = job
    train(keys, folder / f"unbroken-{context.comm.rank}.pt")
    train(keys, folder / f"broken-{context.comm.rank}.pt", killed_at=13)


def restart(job, context):
    keys, folder = job
    checkpoint = torch.load(folder / "broken-0.pt")  # rank 0's state serves all
    rest = train(keys, folder / f"restarted-{context.comm.rank}.pt", checkpoint)
    return Outcome(metrics={"ranks": context.comm.all_gather(rest)})


def train(keys, file, checkpoint=None, killed_at=None):
    """Three epochs with a checkpoint every eleven steps, and one at the end."""
    model, seen = DistributedDataParallel(torch.nn.Linear(1, 1)), []
    with loaderbench.open_loader(keys) as loader:
        if checkpoint:
            model.load_state_dict(checkpoint["model"])
            loader.load_state_dict(checkpoint["loader"])
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                model(batch["image"].mean((1, 2, 3))[:, None]).sum().backward()
                seen.append((epoch, batch["id"].tolist()))
                if len(seen) % 11 == 0:
                    torch.save({"model": model.state_dict(), "loader": loader.state_dict(), "seen": seen}, file)
                if len(seen) == killed_at:
                    os.kill(os.getpid(), signal.SIGKILL)
    torch.save({"seen": seen}, file)
    return seen


def go_on(job, context):
    """From a state, if there is one, for so many steps or to the epoch's end."""
    keys, state, steps = job
    with loaderbench.open_loader(keys) as loader:
        if state:
            loader.load_state_dict(state)
        seen = [batch["id"].tolist() for batch in islice(loader, steps)]
        return Outcome(metrics={"ranks": context.comm.all_gather(seen), "state": loader.state_dict()})


def rank_0_peeks(job, context):
    (keys,) = job
    with loaderbench.open_loader(keys) as loader:
        if context.comm.rank == 0:
            next(iter(loader))
        loader.set_epoch(0)
        return Outcome(metrics={"ranks": context.comm.all_gather([batch["id"].tolist() for batch in loader])})


def rank_0_skips_an_epoch(job, context):
    (keys,) = job
    with loaderbench.open_loader(keys) as loader:
        loader.set_epoch(int(context.comm.rank == 0))
        return Outcome(metrics={"batches": len(list(loader))})


def gloo_timeouts(job, context):
    (keys,) = job
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group, loaderbench.open_loader(keys):
        return Outcome(metrics={"timeouts": [call.kwargs["timeout"] for call in new_group.call_args_list]})


def gil_taken_by_gloo(job, context):
    """A native thread gets a new thread state each time that it takes the GIL, and those are numbered."""

    def next_number():
        api, found = ctypes.pythonapi, []
        api.PyThreadState_Get.restype = ctypes.c_void_p
        thread = Thread(target=lambda: found.append(api.PyThreadState_GetID(ctypes.c_void_p(api.PyThreadState_Get()))))
        thread.start()
        thread.join()
        return found[0]

    peers, before = Peers(), next_number()
    for _ in range(100):
        answers = peers.all(context.comm.rank == 0), peers.gather_ids(np.array([context.comm.rank]), 2).tolist()
        answers += peers.gather("long" * context.comm.rank), context.comm.all_gather(None)
    return Outcome(metrics={"taken": next_number() - before - 1, "answers": answers})


def longer_on_rank_1(spec):
    ids = torch.arange(40).reshape(10, 4) + 100 * spec.rank
    return [{"id": row, "image": torch.zeros(4, 3, 2, 2)} for row in ids[: 3 + 2 * spec.rank]]
