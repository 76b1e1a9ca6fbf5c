"""Keeping the ranks of a user's job in step. Under DDP, a rank that takes one more step waits in it for ever."""

import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from loaderbench.datasets.schema import Ints
from loaderbench.errors import UsageError
from loaderbench.ranks.gloo import GlooGroup
from loaderbench.trial.resumable import Resumable

END: Any = object()  # in place of a batch, after the last


class Peers(GlooGroup):
    """The ranks of the user's job."""

    def all(self, flag: bool) -> bool:
        noes = torch.tensor([int(not flag)])
        self.add_up(noes)
        return not noes

    def gather_ids(self, ids: Ints, batch_size: int) -> Ints | None:
        """The ids of every rank's batch, or None if a rank has none."""
        own = np.full(batch_size, -1, np.int64)
        own[: len(ids)] = ids
        table = self.stack(own)
        return table[table >= 0] if (table[:, 0] >= 0).all() else None

    @contextmanager
    def on_this_host(self, scratch: Path) -> Iterator[Path]:
        """One scratch folder for a host's ranks, with torchrun's variables set meanwhile. Mosaic needs both."""
        here, rank = socket.gethostname(), dist.get_rank()
        everyone = enumerate(self.gather((here, scratch)))
        local = {number: folder for number, (host, folder) in everyone if host == here and folder.is_dir()}
        variables = {"RANK": rank, "WORLD_SIZE": self._size}
        variables |= {"LOCAL_RANK": list(local).index(rank), "LOCAL_WORLD_SIZE": len(local)}
        unset = {name: str(value) for name, value in variables.items() if name not in os.environ}
        os.environ.update(unset)
        try:
            yield local[min(local)]
        finally:
            for name in unset:
                os.environ.pop(name, None)


class InStep:
    """For a loader whose samples we cannot choose: ends each epoch when the first rank runs out of batches."""

    def __init__(self, loader: Resumable, peers: Peers) -> None:
        self._loader, self._peers = loader, peers

    def __iter__(self) -> Iterator[Any]:
        batches, has_stepped = iter(self._loader), self._loader.starts_midway
        while self._peers.all((batch := next(batches, END)) is not END):
            has_stepped = True
            yield batch
        if not has_stepped:
            raise too_many_ranks()
        if batch is not END:  # read to the end, since some loaders begin their next epoch only from there
            warn_of_dropped(1 + sum(1 for _ in batches), "batches")


def too_many_ranks() -> UsageError:
    return UsageError(f"One of the {dist.get_world_size()} ranks gets no samples: use fewer ranks.")


def warn_of_dropped(count: int, what: str) -> None:
    text = f"Rank {dist.get_rank()} dropped {count} of its {what} in an epoch, so that all ranks take as many steps."
    warnings.warn(text, stacklevel=2)
