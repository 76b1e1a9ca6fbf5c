"""What a training script does with `open_loader`. Each function runs where its library does."""

import io
import random
import warnings
from dataclasses import replace
from itertools import islice

import torch

import loaderbench
from loaderbench.loaders.registry import find_adapter


def read(loader, batches=None):
    return [batch["id"].tolist() for batch in islice(loader, batches)]


def saved(loader):
    """Through a file, as torch loads it by default: plain data only."""
    torch.save(loader.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def started(keys, state=None):
    random.seed(0)
    torch.manual_seed(0)
    loader = loaderbench.open_loader(keys)
    if state:
        loader.load_state_dict(state)
    return loader


def stops_and_restarts(keys, peeks=True):
    """The first three epochs, and what restarts at several places of the second one deliver of it and the third."""
    found = {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        with started(keys) as loader:
            first, states, second = read(loader), {"start": saved(loader)}, []
            for batch in loader:
                second.append(batch["id"].tolist())
                states["third batch" if len(second) == 3 else "last batch"] = saved(loader)
            found["unbroken"] = [first, second, read(loader)]
            loader.set_epoch(1)
            found["set back"] = read(loader)
        for place, state in states.items():
            with started(keys, state) as loader:
                if place == "third batch" and peeks:
                    next(iter(loader))
                else:
                    loader.set_epoch(1)
                found[place] = [read(loader), read(loader)]
        with started(keys, states["third batch"]) as loader:
            found["fourth and fifth"] = read(loader, 2)
            loader.load_state_dict(saved(loader))
            found["fifth batch"] = [read(loader), read(loader)]
    return found, [str(warning.message) for warning in caught]


def by_its_own_state(keys):
    """As for an adapter that cannot be given a subset. This process ends with the test."""
    adapter = type(find_adapter(keys["loader"]))
    adapter.supports = replace(adapter.supports, subsets=False)
    return stops_and_restarts(keys, peeks=False)
