"""PyTorch's DataLoader, used directly."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from by_hand import transform
from torch.utils.data import DataLoader


class Files:
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("images/*/*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int, int]:
        return transform(self.paths[index].read_bytes()), index % 20, index


def make(folder: Path, batch_size: int, workers: int, size: int, scratch: Path) -> Callable[[int], Iterable[Any]]:
    loader = DataLoader(Files(folder), batch_size, shuffle=True, num_workers=workers, persistent_workers=True)
    return lambda epoch: (images for images, _, _ in loader)
