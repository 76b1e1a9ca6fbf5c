"""PyTorch's DataLoader, its twin, and a copy that does 15% more work, for `races.py`."""

from collections.abc import Iterable, Iterator
from typing import Any

from loaderbench.loaders.pytorch import PyTorch
from loaderbench.loaders.shared.epochs import Epochs
from loaderbench.loaders.shared.torch_loader import EpochSampler, PlainFiles, data_loader

PLANTED = 0.15


class Original(PyTorch):
    pass


class Twin(PyTorch):
    pass


class Planted(PyTorch):
    """It loads some batches twice, and throws the second copy away."""

    def open(self, spec: Any) -> Iterable[Any]:
        loader = data_loader(PlainFiles(spec), spec, sampler=_Repeating(spec))
        return Epochs(lambda epoch: (batch for index, batch in enumerate(loader) if not _is_spare(index)))


class _Repeating(EpochSampler):
    def __iter__(self) -> Iterator[int]:
        ids, size, first, index = list(super().__iter__()), self.spec.batch_size, 0, 0
        while first < len(ids):
            yield from ids[:size] if _is_spare(index) else ids[first : first + size]
            first, index = first + size * (not _is_spare(index)), index + 1


def _is_spare(index: int) -> bool:
    share = PLANTED / (1 + PLANTED)
    return int((index + 1) * share) > int(index * share)
