"""What `tune` and `diagnose` make of the optimisations."""

import json

import pytest
import yaml

from commands import BROKEN, rows_of
from loaderbench.config.groups import Groups
from loaderbench.diagnose.ablation import Feeding
from loaderbench.diagnose.output import feeding_in_words
from loaderbench.formatting import times
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import Interval
from loaderbench.settings import Demand
from loaderbench.sweep.plan import plan_all
from loaderbench.tune.space import read_axes

SLOW = f"loader.adapter={BROKEN}:SlowOnLargeFiles gpus=0 workers=0 batch_size=8 protocol=epochs protocol.epochs=1"
HELD = "decoder=pil normalize=host allocator=default loader.prefetch=2 loader.persistent_workers=true"


@pytest.mark.parametrize(
    ("keys", "optimisations"),
    [
        ("dataset.samples=9", {"decoder": ["pil", "torchcodec", "turbojpeg"], "normalize": [None, "device"]}),
        ("PHOTOS reduced_decode=true normalize=host", {}),
        ("dataset=random_text dataset.samples=9", {}),
    ],
)
def test_only_optimisations_that_can_act_are_searched(data_dir, photos, keys, optimisations):
    (axes,) = read_axes(["gpus=0", "allocator=default", *keys.replace("PHOTOS", photos).split()], Groups())[0].values()
    values = axes.that_apply(lambda config: plan_all([config], data_dir)[0]).values
    assert {key: own for key, own in values.items() if key != "workers" and "." not in key} == optimisations


def test_pixels_change_only_if_asked_and_the_price_is_given(command, photos, tmp_path):
    keys = f"{photos} {SLOW} {HELD} repeats=2"
    assert command(f"tune {keys} out=kept").returncode == 0
    assert "dataset.short_side" not in yaml.safe_load((tmp_path / "kept" / "best.yaml").read_text())
    text = " ".join(command(f"tune {keys} tune.pipeline=true out=out").stdout.split())
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["dataset.short_side"] == 27
    searched = {row["dataset.short_side"] for row in rows_of(tmp_path / "out") if row["seed"] == "0"}
    assert searched == {"27", ""}  # the optimisation stays only for having beaten the same settings without it
    (verified,) = (row for row in rows_of(tmp_path / "out") if row["command"] == "verify")
    assert f"differ from the stock recipe's by {float(verified['pixel_difference']):.1f}/255" in text
    assert "add tune.pipeline=true" in command(f"tune {keys} reduced_decode=false,true").stderr


def test_diagnose_measures_its_remedies(command, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("loaderbench.diagnose.ablation._shares", lambda _: {"decode": 1.0})
    monkeypatch.setattr("loaderbench.diagnose.remedies.usable_cores", lambda: 1)
    monkeypatch.setattr("loaderbench.diagnose.remedies.keeping_pixels", lambda *_: {"decoder": ["pil", "native"]})
    done = command(f"diagnose {photos} {SLOW} repeats=2 out=out")
    best, *rest = json.loads((tmp_path / "out" / "diagnosis.json").read_text())["remedies"]
    assert (best["change"], best["changes_pixels"], best["gain"]["value"] > 1) == ("dataset.short_side=27", True, True)
    assert {remedy["change"] for remedy in rest} == {"workers=1", "reduced_decode=true"}
    text, gain = " ".join(done.stdout.split()), Interval(**best["gain"])
    assert "dataset.short_side=27" in text
    assert (f"dataset.short_side=27 {times(gain)}" in text) == (gain.verdict == "faster")


def test_accelerators_are_counted_by_the_loaders_speed_and_by_its_cost():
    loader = Speeds([{"status": "ok", "samples_per_s": 1800, "cpu_ms_per_sample": 2.0}])
    feeding = Feeding.of(loader, Demand(900), cores=18)
    assert (feeding.as_set, feeding.at_most, feeding.cores_each.value) == pytest.approx((2, 10, 1.8))
    assert "needs 1.80 cores for loading; this host has 18" in feeding_in_words(feeding)


def test_tune_counts_the_accelerators_that_its_winner_feeds(command):
    keys = "gpus=0 dataset.samples=16 dataset.image_size=16 workers=0 batch_size=8 protocol.seconds=0.05 repeats=1"
    done = command(f"tune {keys} {HELD} model=emulated model.step_ms=2 out=out")
    assert "(the model's step), each accelerator needs" in " ".join(done.stdout.split())
