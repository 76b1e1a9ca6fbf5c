"""The one rule behind all five barriers (Wang, Catterall and Mortier: Probabilistic Synchronous Parallel, 2017)."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Self

from loaderbench.errors import UsageError, unknown

BARRIERS = ("bsp", "ssp", "asp", "pbsp", "pssp")


@dataclass(frozen=True)
class Barrier:
    """
    A rank may begin its next step when each of its `peers` has completed `threshold` steps or more.

    Waiting for a batch is part of a step, as under DDP: one is completed when the batch for the next has arrived.
    The peers are drawn once per step, when the rank has its batch, and kept while it waits: drawing again until the
    sample passes would let every rank through sooner or later. A peer that has finished or left blocks nobody.
    Nothing can deadlock, since the rank that is furthest behind passes whatever it draws.
    """

    staleness: int  # s: how many steps a peer may be behind
    sample: int | None  # β: how many peers are looked at; None for all

    @classmethod
    def named(cls, name: str, staleness: int = 4, sample: int = 10) -> Self:
        """Each barrier takes from `staleness` and `sample` only what it has."""
        if name not in BARRIERS:
            raise unknown("barrier", name, BARRIERS)
        if staleness < 0 or sample < 0:
            raise UsageError(f"A barrier's staleness and sample must be 0 or more, not {staleness} and {sample}.")
        looks_at = {"asp": 0, "pbsp": sample, "pssp": sample}.get(name)
        return cls(staleness if name in ("ssp", "pssp") else 0, looks_at)

    def peers(self, rank: int, ranks: int, rng: Random) -> Sequence[int]:
        """Whom `rank` looks at before one step: other ranks, drawn without replacement."""
        if self.sample is None or self.sample >= ranks - 1:
            return [peer for peer in range(ranks) if peer != rank]
        drawn, count, random = {rank}, self.sample, rng.random  # faster than `rng.sample`, and a replay draws millions
        while len(drawn) <= count:
            drawn.add(int(random() * ranks))
        drawn.remove(rank)
        return list(drawn)

    def threshold(self, completed: int) -> int:
        """The fewest steps that each peer must have completed, for a rank that has completed `completed`."""
        return completed - self.staleness


_FINISHED = 2**62  # further than any rank gets, so it blocks nobody
_POLL_S = (0.0002, 0.002)


class StalenessBarrier:
    """Waiting for a batch is part of a step, as under DDP, so a rank's counter goes up when its next batch arrives."""

    def __init__(self, barrier: Barrier, store: Any, rank: int, ranks: int, seed: int) -> None:
        """`store` is one of torch.distributed's."""
        self.barrier, self._store, self._rank, self._ranks = barrier, store, rank, ranks
        self._rng = Random(f"{seed}/{rank}")
        self._epoch = self._completed = 0
        self._is_warm = False
        self.reads = 0

    def restart(self) -> None:
        """Before the ranks meet to start an epoch."""
        self._epoch, self._completed, self._is_warm = self._epoch + 1, 0, False
        self._publish(0)

    def sync_step(self, has_batch: bool, wants_more: bool) -> tuple[bool, bool]:
        """As `Communicator.sync_step`, except that no rank has a say in when another stops."""
        if not has_batch:
            self.all_are_warm()
            self._publish(_FINISHED)
            return False, False
        self._completed += 1
        self._publish(self._completed)
        threshold, pause = self.barrier.threshold(self._completed), _POLL_S[0]
        for peer in self.barrier.peers(self._rank, self._ranks, self._rng):
            while self._read(peer) < threshold:
                time.sleep(pause)
                pause = min(2 * pause, _POLL_S[1])
        return True, wants_more

    def all_are_warm(self) -> bool:
        """Say that this rank's warm-up is over, and learn whether every rank's is."""
        news, self._is_warm = int(not self._is_warm), True
        return bool(self._store.add(f"warm/{self._epoch}", news) == self._ranks)

    def _publish(self, completed: int) -> None:
        self._store.set(f"progress/{self._epoch}/{self._rank}", str(completed))

    def _read(self, peer: int) -> int:
        self.reads += 1
        return int(self._store.get(f"progress/{self._epoch}/{peer}"))
