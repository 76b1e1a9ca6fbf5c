"""A Hugging Face stream of Parquet files in PyTorch's DataLoader, used directly."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import datasets
from by_hand import transform
from torch.utils.data import DataLoader


def decode(row: dict[str, Any]) -> dict[str, Any]:
    return {"image": transform(row["image"]["bytes"])}


def make(folder: Path, batch_size: int, workers: int, size: int, scratch: Path) -> Callable[[int], Iterable[Any]]:
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # as in the adapter, which would otherwise win by this alone
    stream = datasets.load_dataset(
        "parquet", data_dir=str(folder), split="train", streaming=True, cache_dir=str(scratch)
    )
    stream = stream.reshard().shuffle(seed=0).map(decode)
    loader = DataLoader(stream, batch_size, num_workers=workers, persistent_workers=True)

    def images(epoch: int) -> Iterable[Any]:
        stream.set_epoch(epoch)
        return (batch["image"] for batch in loader)

    return images
