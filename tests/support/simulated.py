"""Trial records with known speeds, for testing what is derived from them."""

import itertools
import math
import random
from datetime import UTC, datetime, timedelta

import numpy as np

from loaderbench.datasets.cache import digest
from loaderbench.results.folder import ResultFolder
from loaderbench.results.load import folder_of_long_runs

LOADERS = [
    *("pytorch", "torchdata", "webdataset", "ffcv", "deeplake", "hub", "squirrel"),
    *("litdata", "mosaic", "huggingface", "dali", "spdl", "s3torch"),
]
MACHINE = {
    "machine_id": "a1b2c3d4",
    "cpu": "Simulated CPU",
    "usable_cores": 8,
    "memory_gb": 32,
    "gpus": [],
    "architecture": "x86_64",
    "system": "Linux 6.1",
    "python": "3.11.9",
    "versions": {"loaderbench": "0.1.0", "torch": "2.14.1"},
}
DEFAULTS = {
    "loader": "pytorch",
    "dataset": "random",
    "dataset.samples": 2000,
    "workers": 2,
    "batch_size": 64,
    "gpus": 0,
    "ranks": 1,
    "filter": "none",
    "storage": "local",
    "network": "direct",
    "model": "none",
    "transform": "paper",
    "decoder": "pil",
    "protocol": "steady",
    "phase": "train",
    "sharding": "auto",
    "rect": False,
    "cache": "warm",
    "shuffle": True,
    "seed": 0,
    "device": "cpu",
}
_clock = itertools.count()


def trials(*speeds, status="ok", cells=None, **keys):
    """A row for each speed, as repeats of one configuration. `cells` sets columns that are not keys."""
    keys = DEFAULTS | keys
    config_id = digest(keys)[:12]
    rows = []
    for repeat, speed in enumerate(speeds):
        row = keys | {
            "schema_version": 1,
            "trial_id": digest([config_id, repeat, status, cells])[:16],
            "config_id": config_id,
            "repeat": repeat,
            "command": "run",
            "started_at": (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=next(_clock))).isoformat(),
            "machine_id": MACHINE["machine_id"],
            "dataset_fingerprint": digest([keys["dataset"], keys["phase"]])[:12],
            "status": status,
        }
        if speed is not None:
            row |= {"loader_version": "1.0.0", **_measurements(speed, keys)}
        rows.append(row | (cells or {}))
    return rows


def around(speed, count=5, spread=0.01):
    """Speeds whose geometric mean is exactly `speed`."""
    return [speed * math.exp(spread * (index - (count - 1) / 2)) for index in range(count)]


def in_rounds(*speeds, cells=None, **keys):
    """Like `trials`, but paired with the other candidates by round, and each a window of a quarter of an epoch."""
    rows = trials(*speeds, cells={"epochs_seen": 0.25} | (cells or {}), **keys)
    return [row | {"heat": f"round {row['repeat']}"} for row in rows]


def long_run(speed, status="ok", cells=None, **keys):
    """Of the configuration with these keys. Its pace is even, unless `cells` say otherwise."""
    seen = {"timed_as": "long", "loader_version": "1.0.0"}
    if speed:
        seen |= {"sustained_samples_per_s": speed, "early_samples_per_s": speed, "epochs_seen": 2.0, "stall_share": 0.0}
    return trials(speed, status=status, cells=seen | (cells or {}), **keys)


def _measurements(speed, keys):
    samples, wait = 4000, 1000 * keys["batch_size"] / speed
    seconds, stepping = samples / speed, 0.0 if keys["model"] == "none" else 0.8
    start_up = 0.1 * len(keys["loader"])
    cells = {
        "timed_as": keys["protocol"],
        "samples": samples,
        "seconds": seconds,
        "samples_per_s": speed,
        "init_s": start_up,
        "first_batch_s": 0.25,
        "total_s": start_up + 0.25 + seconds,
        "wait_p50_ms": wait * (1 - stepping) * 0.7,
        "wait_p99_ms": wait * (1 - stepping) * 3,
        "utilization": stepping,
        "total_samples": samples,
        "total_wait_s": seconds * (1 - stepping),
        "total_step_s": seconds * stepping,
        "cpu_s": seconds * (0.6 + 0.1 * len(keys["loader"])) * max(keys["workers"], 1),
        "peak_memory_mb": 400.0 + 45 * len(keys["loader"]) + 150 * keys["workers"],
        "needed_mb": 160.0,
        "duplicates": 0,
        "missing": 0,
    }
    if keys["storage"] != "local":
        cells |= {"requests": 2000, "transferred_mb": 240.0}
    if keys["rect"]:
        cells["padded_pixel_share"] = 0.21 if keys["sharding"] == "strided" else 0.08
    return cells


def save(path, rows, traces=False, long_runs=()):
    folder = ResultFolder(path)
    for row in long_runs:
        folder_of_long_runs(folder).save({"row": row, "config": {}, "machine": MACHINE}, None)
    folder.begin("loaderbench run experiment=simulated", MACHINE)
    for row in rows:
        speed = row.get("samples_per_s")
        breakdown = speed and {"rank": {"0": speed}, "class": {"1.10": speed / 4, "=cmd": speed * 3 / 4}}
        record = {"row": row, "config": {}, "machine": MACHINE | {"machine_id": row["machine_id"]}}
        folder.save(record | {"breakdown": breakdown}, _trace(row) if traces and speed else None)
    return path


def _trace(row):
    steps = 60
    waits = np.random.default_rng(row["repeat"] + len(row["loader"])).lognormal(0, 0.6, steps) * row["wait_p50_ms"]
    arrived = np.cumsum(waits / 1000 + 0.001)
    return {
        "rank": np.zeros(steps, int),
        "epoch": np.zeros(steps, int),
        "samples": np.full(steps, row["batch_size"]),
        "in_window": np.arange(steps) >= 10,
        "asked": arrived - waits / 1000,
        "arrived": arrived,
        "began": arrived,
        "done": arrived + 0.001,
    }


def study(loaders=LOADERS, repeats=3, noise=0.03, **fixed):
    """One axis varied at a time. FFCV cannot stream, and Hub fails on two ranks."""
    rng = random.Random(0)
    epochs, emulated = {"protocol": "epochs"}, {"model": "emulated", "model.step_ms": 50.0}
    variations = [
        {},
        *({"workers": workers} for workers in (0, 1)),
        *({"batch_size": size} for size in (16, 128)),
        emulated,
        {"ranks": 2},
        {"filter": '["0", "13"]'},
        {"protocol": "cutoff", "protocol.batches": 10},
        epochs,
        *(epochs | {"storage": "minio", "network": network} for network in ("aws", "wifi")),
        *(epochs | {"phase": "eval", "ranks": 2, "rect": True, "sharding": way} for way in ("strided", "contiguous")),
    ]
    rows = []
    for (index, loader), keys in itertools.product(enumerate(loaders), variations):
        keys = {"loader": loader} | keys | fixed
        if loader == "ffcv" and "storage" in keys:
            rows += trials(None, status="unsupported", cells={"message": "FFCV reads local files only."}, **keys)
        elif loader == "hub" and "ranks" in keys:
            rows += trials(*[None] * repeats, status="failed", cells={"message": "Rank 1 was killed."}, **keys)
        else:
            speed = _true_speed(index, DEFAULTS | keys)
            rows += trials(*(speed * rng.lognormvariate(0, noise) for _ in range(repeats)), **keys)
    return rows


def _true_speed(index, keys):
    scans = keys["loader"] in ("webdataset", "torchdata")
    speed = (700 + 130 * (index * 5 % 13)) * (0.55, 0.6, 1)[keys["workers"]] * (keys["batch_size"] / 64) ** 0.15
    speed *= keys["ranks"] ** 0.5 * {"direct": 1, "aws": 0.4 + 0.04 * index, "wifi": 0.2}[keys["network"]]
    speed *= (0.3 if scans else 0.98) if keys["filter"] != "none" else 1
    speed *= 1 + 0.05 * index if keys["protocol"] == "cutoff" else 1
    return 1 / (1 / speed + 0.0004) if keys["model"] != "none" else speed
