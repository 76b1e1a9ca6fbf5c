"""Training scripts whose pipeline is slow: `pipelines.py NAME FOLDER [by_hand] [spawn]`. Under torchrun it has ranks.

`by_hand` mends it as a person would who knows the cause. It prints the samples/s from the second epoch on.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import datasets, transforms

SECONDS = 4
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Rows(Dataset):
    def __init__(self) -> None:
        self.columns = [f"feature{number}" for number in range(40)]
        self.table = pd.DataFrame(np.random.default_rng(1).random((6000, 40)), columns=self.columns)
        self.table[["target", "source"]] = 0, "survey"

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Any:
        values = self.table.iloc[index][self.columns].to_numpy("float32")
        return torch.tensor(values), self.table.target.iat[index]


class Volumes(Dataset):
    def __init__(self, folder: Path, by_hand: bool) -> None:
        self.files = sorted(folder.glob("*.npz"))
        self.inflated = [np.load(file)["scan"] for file in self.files] if by_hand else []

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        scan = self.inflated[index] if self.inflated else np.load(self.files[index])["scan"]
        corner = np.random.randint(64, size=3)
        return torch.from_numpy(scan[tuple(slice(at, at + 32) for at in corner)].astype("float32")), index


class KeptPhotos(Dataset):
    """Decoded once, and handed on as bytes."""

    def __init__(self, folder: Path, fixed: list[Any], drawn: list[Any]) -> None:
        self.photos = list(datasets.ImageFolder(folder, transforms.Compose(fixed)))
        self.drawn = transforms.Compose([*drawn, transforms.PILToTensor()])

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> Any:
        return self.drawn(self.photos[index][0]), self.photos[index][1]


def photos(folder: Path, fixed: list[Any], crop: Any, by_hand: bool) -> Dataset:
    drawn = [crop, transforms.RandomHorizontalFlip()]
    if by_hand:
        return KeptPhotos(folder, fixed, drawn)
    last = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return datasets.ImageFolder(folder, transforms.Compose([*fixed, *drawn, *last]))


def dataset_of(name: str, folder: Path, by_hand: bool) -> tuple[Dataset, int]:
    """With its batch size."""
    if name == "frame":
        rows = Rows()
        arrays = torch.tensor(rows.table[rows.columns].to_numpy("float32")), torch.tensor(rows.table.target.to_numpy())
        return torch.utils.data.TensorDataset(*arrays) if by_hand else rows, 128
    if name == "arrays":
        return Volumes(folder / "volumes", by_hand), 4
    if name == "resize_first":
        return photos(folder / "large", [transforms.Resize(256)], transforms.RandomCrop(224), by_hand), 16
    return photos(folder / "photos", [], transforms.RandomResizedCrop(224), by_hand), 16


def main(name: str, folder: str, *options: str) -> None:
    torch.set_num_threads(1)
    dataset, batch_size = dataset_of(name, Path(folder), "by_hand" in options)
    sampler, workers = None, 0 if name == "no_workers" else 2
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        sampler, workers = DistributedSampler(dataset), 1
    context = "spawn" if "spawn" in options else None
    settings = {"num_workers": workers, "persistent_workers": workers > 0, "multiprocessing_context": context}
    loader = DataLoader(dataset, batch_size, shuffle=not sampler, sampler=sampler, **settings)
    weight, mean, std = torch.ones(1, requires_grad=True), *(torch.tensor(each)[:, None, None] for each in (MEAN, STD))
    samples, began, is_over = 0, 0.0, torch.zeros(1)
    for epoch in range(1000):
        if sampler:
            sampler.set_epoch(epoch)
        for inputs, _ in loader:
            if inputs.dtype == torch.uint8:
                inputs = inputs.float().div_(255).sub_(mean).div_(std)
            weight.sum().backward()
            if sampler:
                torch.distributed.all_reduce(weight.grad)
            time.sleep(0.005)  # stands for an accelerator's step
            samples += len(inputs)
        samples, began = (samples, began) if epoch else (0, time.monotonic())
        is_over[0] = time.monotonic() > began + SECONDS
        if sampler:
            torch.distributed.all_reduce(is_over)
        if is_over:
            break
    print(samples / (time.monotonic() - began))


if __name__ == "__main__":
    main(*sys.argv[1:])
