"""Mosaic's StreamingDataset under PyTorch's DataLoader, used directly."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from by_hand import transform
from streaming import StreamingDataset
from torch.utils.data import DataLoader


class Images(StreamingDataset):
    def __getitem__(self, index: int) -> tuple[Any, int, int]:
        row = super().__getitem__(index)
        return transform(row["image"]), row["label"], row["id"]


def make(folder: Path, batch_size: int, workers: int, size: int, scratch: Path) -> Callable[[int], Iterable[Any]]:
    dataset = Images(local=str(folder), shuffle=True, batch_size=batch_size)
    loader = DataLoader(dataset, batch_size, num_workers=workers, persistent_workers=True)
    return lambda epoch: (images for images, _, _ in loader)
