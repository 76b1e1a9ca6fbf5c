"""torchdata's nodes, as in its guide for migrating a map-style dataset."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from by_hand import transform
from torch.utils.data import RandomSampler, default_collate
from torchdata import nodes
from torchvision.datasets import ImageFolder


def load(files: ImageFolder, indices: list[int]) -> Any:
    return default_collate([files[index] for index in indices])


def make(folder: Path, batch_size: int, workers: int, size: int, scratch: Path) -> Callable[[int], Iterable[Any]]:
    files = ImageFolder(folder / "images", transform)
    # A thread shuffles while the workers are forked, and they must not inherit the default generator's lock.
    order = RandomSampler(files, generator=torch.Generator())
    node = nodes.Batcher(nodes.SamplerWrapper(order), batch_size, drop_last=False)
    node = nodes.ParallelMapper(node, partial(load, files), num_workers=workers, method="process")
    loader = nodes.Loader(nodes.Prefetcher(node, prefetch_factor=2 * workers))
    return lambda epoch: (images for images, _ in loader)
