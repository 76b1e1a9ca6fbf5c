"""The ranks of a trial as the timed loop sees them, and the copies of a sweep that torchrun starts."""

import os
import pickle
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")


class Communicator:
    """A single rank. `GroupCommunicator` is the same over torch.distributed."""

    rank = 0
    size = 1

    def sync_step(self, has_batch: bool, wants_more: bool) -> tuple[bool, bool]:
        """Wait for every rank; say whether all have a batch, and whether any wants to go on."""
        return has_batch, wants_more

    def barrier(self) -> None:
        """Wait for every rank."""

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.all_gather(value)[0]


def torchrun_size() -> int | None:
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def join_sweeps() -> Communicator:
    return _StoreCommunicator() if (torchrun_size() or 1) > 1 else Communicator()


class _StoreCommunicator(Communicator):
    """Talks through torchrun's store and not a process group, which is the trial's to make and to break."""

    def __init__(self) -> None:
        import torch.distributed as dist

        # Preparing data may take one host hours longer than another. If a rank dies, torchrun ends the rest.
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(days=7)))
        self._store: Any = dist.PrefixStore(f"loaderbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        self._round = 0

    def barrier(self) -> None:
        self.all_gather(None)

    def all_gather(self, value: T) -> list[T]:
        self._round += 1
        self._store.set(f"{self._round}/{self.rank}", pickle.dumps(value))
        values = [pickle.loads(self._store.get(f"{self._round}/{rank}")) for rank in range(self.size)]
        self._store.delete_key(f"{self._round - 1}/{self.rank}")  # all have read it, or they would not be here
        return values
