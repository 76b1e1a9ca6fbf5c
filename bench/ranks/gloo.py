"""Our own traffic between ranks, in a gloo group apart from the model's, so that it never waits for a GPU."""

import pickle
from collections import deque
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

T = TypeVar("T")

# Gloo's own 30 minutes would end a job whose rank 0 validates for longer. A rank that dies closes its connections,
# which fails the wait at once.
FOREVER = timedelta(days=7)
_HELD = 4


class GlooGroup:
    """All ranks make it, and call its methods, together.

    It holds on to its last operations. Otherwise gloo's thread would free their tensors, for which it takes the GIL,
    and a loader's worker that is forked at that instant hangs for ever in Python 3.11 (CPython's gh-112275).
    """

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=FOREVER)
        self._size, self._held = dist.get_world_size(), deque[Any](maxlen=_HELD)

    def add_up(self, values: torch.Tensor) -> None:
        """In place."""
        self._finish(self._group.allreduce([values]))

    def stack(self, own: NDArray[Any]) -> NDArray[Any]:
        """A row for each rank. Their arrays must have one shape."""
        table = np.empty((self._size, *own.shape), own.dtype)
        self._finish(self._group.allgather([list(torch.from_numpy(table))], [torch.from_numpy(own)]))
        return table

    def gather(self, value: T) -> list[T]:
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = self.stack(np.array([len(own)])).max()
        return [pickle.loads(row.data) for row in self.stack(np.pad(own, (0, longest - len(own))))]

    def _finish(self, operation: Any) -> None:
        operation.wait()
        self._held.append(operation)
