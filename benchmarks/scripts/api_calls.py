"""Calls the Python function that its first argument names, as a user's script would."""

import json
import os
import sys
from pathlib import Path

import loaderbench


def load_results(folder: str) -> None:
    loaderbench.load_results(folder)


def measure(photographs: str, out: str) -> None:
    """Leaves its window where a command's trial would."""
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    data = datasets.ImageFolder(
        photographs, transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()])
    )
    found = loaderbench.measure(DataLoader(data, 8, shuffle=True, num_workers=2))
    Path(out, "trials").mkdir()
    Path(out, "trials", "measure.json").write_text(json.dumps({"row": {"seconds": found.seconds}}))


def open_loader(*keys: str) -> None:
    """Up to the first batch."""
    with loaderbench.open_loader({}, overrides=keys) as loader:
        next(iter(loader))


globals()[sys.argv[1]](*sys.argv[2:])
os._exit(0)  # unloading torch is no part of the call
