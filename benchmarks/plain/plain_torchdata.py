"""torchdata's nodes, used directly."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from plain_pytorch import Files
from torch.utils.data import RandomSampler, default_collate
from torchdata import nodes


def load(files: Files, indices: list[int]) -> Any:
    return default_collate([files[index] for index in indices])


def make(folder: Path, batch_size: int, workers: int, size: int, scratch: Path) -> Callable[[int], Iterable[Any]]:
    files = Files(folder)
    node = nodes.Batcher(nodes.SamplerWrapper(RandomSampler(files)), batch_size, drop_last=False)
    node = nodes.ParallelMapper(node, partial(load, files), num_workers=workers, method="process")
    loader = nodes.Loader(nodes.Prefetcher(node, prefetch_factor=2 * workers))
    return lambda epoch: (images for images, _, _ in loader)
