"""Ranks that are processes, on one host or many."""

import os
from functools import reduce
from itertools import cycle
from operator import or_
from pathlib import Path

import torch
import torch.distributed as dist

from loaderbench.ranks.communicator import Communicator, T
from loaderbench.ranks.gloo import FOREVER, GlooGroup

_IS_DRY, _WANTS_MORE = 1, 2


class GroupCommunicator(Communicator):
    """The model and the loader get the default group: NCCL on GPUs, else gloo. Our own traffic has a gloo group."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size = rank, size
        self.store = dist.PrefixStore("loaderbench", store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=FOREVER)
        self._group = GlooGroup()
        self._flags = torch.zeros(2, dtype=torch.int32)
        self._view = self._flags.numpy()

    def sync_step(self, has_batch: bool, wants_more: bool) -> tuple[bool, bool]:
        self._view[:] = not has_batch, wants_more
        self._group.add_up(self._flags)
        return not self._view[0], bool(self._view[1])

    def barrier(self) -> None:
        self.sync_step(True, True)

    def all_gather(self, value: T) -> list[T]:
        return self._group.gather(value)


class HostCommunicator(GroupCommunicator):
    """Ranks on one host synchronise their steps through named pipes, which cost far less than gloo's threads."""

    def __init__(self, folder: Path, rank: int, size: int, device: torch.device) -> None:
        # A rank may be one step ahead of another, so odd and even steps have pipes of their own.
        paths = [[folder / f"steps-{parity}-{peer}" for peer in range(size)] for parity in range(2)]
        for of_step in paths:
            os.mkfifo(of_step[rank])
        super().__init__(dist.FileStore(str(folder / "rendezvous"), size), rank, size, device)
        super().sync_step(True, True)  # all pipes are there
        self._pipes = cycle([[os.open(path, os.O_RDWR) for path in of_step] for of_step in paths])

    def sync_step(self, has_batch: bool, wants_more: bool) -> tuple[bool, bool]:
        pipes, own = next(self._pipes), bytes([_IS_DRY * (not has_batch) | _WANTS_MORE * wants_more])
        for pipe in pipes:
            os.write(pipe, own)
        flags = b""
        while len(flags) < self.size:
            flags += os.read(pipes[self.rank], self.size - len(flags))
        anyone = reduce(or_, flags)
        return not anyone & _IS_DRY, bool(anyone & _WANTS_MORE)
