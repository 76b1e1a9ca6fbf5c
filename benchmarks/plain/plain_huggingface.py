"""Hugging Face datasets, as in its guides to local images (a mapped Arrow table) and to streaming."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import datasets
from by_hand import transform
from torch.utils.data import DataLoader


def transforms(examples: dict[str, Any]) -> dict[str, Any]:
    return examples | {"image": [transform(image) for image in examples["image"]]}


def make(folder: Path, batch_size: int, workers: int, size: int, scratch: Path) -> Callable[[int], Iterable[Any]]:
    dataset = datasets.Dataset.from_file(str(folder / "data.arrow"))
    dataset = dataset.cast_column("image", datasets.Image()).with_transform(transforms)
    loader = DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, persistent_workers=True)
    return lambda epoch: (batch["image"] for batch in loader)


def stream(folder: Path, batch_size: int, workers: int, size: int, scratch: Path) -> Callable[[int], Iterable[Any]]:
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # or each epoch would end in a sleep of 5 s
    dataset = datasets.load_dataset(
        "parquet", data_files=f"{folder}/*.parquet", split="train", streaming=True
    ).reshard()
    dataset = dataset.cast_column("image", datasets.Image()).shuffle(seed=0, buffer_size=1000)
    dataset = dataset.map(lambda example: {"image": transform(example["image"])})
    loader = DataLoader(dataset, batch_size, num_workers=workers, persistent_workers=True)

    def batches(epoch: int) -> Iterable[Any]:
        dataset.set_epoch(epoch)
        return (batch["image"] for batch in loader)

    return batches
