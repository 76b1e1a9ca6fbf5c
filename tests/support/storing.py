"""Configurations, folders and a faulty store for the tests of storage."""

import os

from loaderbench.config.settings import Choice, Config


def config(storage="local", network="direct", cache="warm", shape=None, **knobs):
    groups = {name: Choice("none") for name in ("loader", "dataset", "model", "transform", "protocol")}
    scalars = {"workers": 0, "batch_size": 4, "gpus": 0, "ranks": 1, "filter": "none", "decoder": "pil"}
    scalars |= {"phase": "train", "sharding": "auto", "rect": False, "shuffle": True, "seed": 0}
    return Config(
        storage=Choice(storage, knobs), network=Choice(network, shape or {}), cache=cache, **groups, **scalars
    )


def folder_of(path, count=5, size=10_000):
    for index in range(count):
        file = path / str(index % 3) / f"{index}.bin"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(size))
    (path / "manifest.json").write_text("{}")
    return path
