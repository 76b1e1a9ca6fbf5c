import pytest

from loaderbench.report.paper import findings
from loaderbench.results.grouping import configurations
from simulated import MACHINE, around, trials

GPU = {"device": "cuda", "model": "resnet18"}
EPOCHS = {"protocol": "epochs", "loader": "deeplake"}
AWS = EPOCHS | {"storage": "minio", "network": "aws", "network.mbps": 1000.0}
WIFI = EPOCHS | {"storage": "minio", "network": "wifi", "network.mbps": 1000.0}
FILTER = {"filter": "paper"}


def finding(words, *measured):
    rows = [row for speed, keys in measured for row in trials(*around(speed), **keys)]
    (found,) = [f for f in findings(configurations(rows), {MACHINE["machine_id"]: 2}) if words in f.claim]
    return found


def race(*speeds, **keys):
    return [(speed, {"loader": name, **keys}) for speed, name in zip(speeds, ["pytorch", "ffcv", "hub"], strict=True)]


@pytest.mark.parametrize(
    ("words", "measured", "verdict"),
    [
        ("Bigger", [(100, {})], "not measured"),
        ("Bigger", [(100, {}), (150, {"batch_size": 128})], "holds"),
        ("Bigger", [(100, {}), (90, {"batch_size": 128})], "does not hold"),
        ("Bigger", [(100, {}), (104, {"batch_size": 128})], "inconclusive"),
        ("Bigger", [(100, {"model": "emulated"}), (200, {"model": "emulated", "batch_size": 128})], "not comparable"),
        ("workers", [(100, {"workers": 1}), (100, {})], "holds"),
        ("workers", [(100, {"workers": 1}), (190, {})], "does not hold"),
        ("workers", [(100, {}), (100, {"workers": 4})], "not comparable"),
        ("Two GPUs", [(100, GPU | {"gpus": 1}), (140, GPU | {"gpus": 2, "ranks": 2})], "holds"),
        ("Two GPUs", [(100, GPU | {"gpus": 1}), (195, GPU | {"gpus": 2, "ranks": 2})], "does not hold"),
        ("Two GPUs", [(100, GPU | {"gpus": 1}), (159, GPU | {"gpus": 2, "ranks": 2})], "inconclusive"),
        ("Two GPUs", [(100, {}), (140, {"ranks": 2})], "not comparable"),
        ("ranking", race(1, 2, 3) + race(1, 2, 3, model="resnet18"), "holds"),
        ("ranking", race(1, 2, 3) + race(3, 2, 1, model="resnet18"), "does not hold"),
        ("ranking", race(1, 2, 3) + race(1, 1.001, 1.002, model="resnet18"), "inconclusive"),
        ("ranking", race(1, 2, 3) + race(1, 2, 3, model="emulated", cells={"utilization": 1}), "not comparable"),
        ("costs little", race(9, 9, 9) + race(9, 9, 8.5, **FILTER), "holds"),
        ("costs little", race(9, 9, 9) + race(9, 9, 2, **FILTER), "does not hold"),
        ("costs little", [(90, EPOCHS), (40, EPOCHS | FILTER)], "does not hold"),
        ("costs little", [(9000, EPOCHS), (4000, EPOCHS | FILTER)], "not comparable"),
        ("slows webdataset", [(9, {"loader": "webdataset"}), (2, {"loader": "webdataset"} | FILTER)], "holds"),
        (
            "slows torchdata",
            [(9, {"loader": "torchdata"}), (9, {"loader": "torchdata", "cells": {"filtered_by": "index"}} | FILTER)],
            "not comparable",
        ),
        ("13%", [(100, EPOCHS), (90, AWS)], "holds"),
        ("13%", [(100, EPOCHS), (30, AWS)], "does not hold"),
        ("13%", [(100, EPOCHS), (90, AWS | {"network.mbps": 50.0})], "not comparable"),
        ("13%", [(9000, EPOCHS), (300, AWS)], "not comparable"),
        ("WiFi", [(100, EPOCHS), (80, AWS), (40, WIFI)], "holds"),
        ("WiFi", [(100, EPOCHS), (80, AWS), (10, WIFI)], "does not hold"),
    ],
)
def test_a_finding_follows_the_results(words, measured, verdict):
    assert finding(words, *measured).verdict == verdict


def test_a_finding_names_what_differs_from_the_paper():
    found = finding("13%", (100, EPOCHS), (90, AWS))
    assert {"a simulated link", "CPU ranks", "no model"} <= set(found.differences)
