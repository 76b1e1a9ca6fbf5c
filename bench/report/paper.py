"""The paper's set-up, and how a set of results departs from it."""

import tomllib
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from loaderbench.results.grouping import Configuration

PAPER: dict[str, Any] = tomllib.loads((resources.files("loaderbench.report") / "paper.toml").read_text("utf-8"))


def differences(used: Sequence[Configuration]) -> list[str]:
    return sorted({difference for configuration in used for difference in _differences(configuration)}, key=str.lower)


def _differences(configuration: Configuration) -> Iterator[str]:
    keys, images = configuration.keys, PAPER["training_images"]
    if keys.get("dataset") not in images:
        yield "another dataset"
    elif keys.get("dataset.samples", images[keys["dataset"]]) != images[keys["dataset"]]:
        yield "another number of images"
    if not keys.get("gpus"):
        yield "CPU ranks"
    if keys.get("model") not in PAPER["models"]:
        yield {"none": "no model", "emulated": "an emulated model"}.get(keys.get("model", ""), "another model")
    if keys.get("transform", "paper") != "paper":
        yield "other transforms"
    if keys.get("network", "direct") != "direct":
        yield "a simulated link"
    if "storage.endpoint" in keys and keys.get("storage") == "s3":
        yield "another S3 endpoint"
