"""A modality that no adapter has heard of, defined in toy_modality.py, runs through them as they are."""

from dataclasses import replace

import pytest

import toy_modality
from commands import BROKEN
from libraries import require, require_minio
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets import catalog
from loaderbench.errors import UsageError
from loaderbench.settings import Choice
from loaderbench.sweep.plan import in_rounds

LIBRARIES = ["pytorch", "webdataset", "deeplake", "litdata"]


@pytest.fixture
def run(sweep, results, monkeypatch):
    monkeypatch.setitem(catalog.SOURCES, "tunes", f"{toy_modality.__file__}:Tunes")

    def run(overrides, command="verify"):
        configs, _ = expand(f"gpus=0 batch_size=8 protocol=epochs decoder=pil {overrides}".split(), True, Groups())
        plans = sweep.plan([replace(config, dataset=Choice("tunes")) for config in configs])
        return sweep.run(in_rounds(command, plans, 1), results)

    return run


@pytest.mark.parametrize("part", ["basics", "ranks", "remote"])
@pytest.mark.parametrize("name", LIBRARIES)
def test_its_conformance_cases_pass(run, tmp_path, name, part):
    require(name)
    if part == "remote":
        require_minio()
    for case in toy_modality.Music().conformance_cases(part, tmp_path):
        keys = " ".join(f"{key}={value}" for key, value in case.keys.items())
        (row,) = run(f"loader={name} {keys}", case.command)
        assert (row["status"], row["duplicates"], row["missing"]) == ("ok", 0, 0), row["message"]


@pytest.mark.parametrize("name", ["grain", "hub", "huggingface", "lance", "mosaic", "spdl", "squirrel", "torchdata"])
def test_the_other_libraries_that_declare_any_modality_carry_it(run, name):
    require(name)
    (row,) = run(f"loader={name} workers=0 filter=[calm,grave]")
    assert (row["status"], row["duplicates"], row["missing"]) == ("ok", 0, 0), row["message"]


def test_the_s3_connector_refuses_samples_that_share_an_object(run):
    require("s3torch")
    require_minio()
    (row,) = run("loader=s3torch storage=minio workers=0")
    assert row["status"] == "unsupported"
    assert "one object per sample" in row["message"]


def test_a_timed_run_counts_its_samples_and_bytes(run):
    (row,) = run("workers=0 filter=[grave] protocol.epochs=1", "run")
    kept = [tune for tune in map(toy_modality.tune, range(41)) if 2 in tune["moods"]]
    assert (row["status"], row["samples"]) == ("ok", len(kept))
    assert row["needed_mb"] == pytest.approx(sum(tune["notes"].nbytes for tune in kept) / 1e6)
    assert (row["unit"], row["units"]) == ("notes", sum(len(tune["notes"]) for tune in kept))


def test_its_content_is_audited(run):
    (row,) = run(f"workers=0 loader.adapter={BROKEN}:ShiftsNotes")
    assert row["status"] == "invalid"
    assert row["message"].endswith("differs from the source in notes.")


def test_an_adapter_that_does_not_declare_it_is_not_tried(run):
    (row,) = run(f"loader.adapter={BROKEN}:KnowsOnlyImages")
    assert row["status"] == "unsupported"
    assert row["message"] == f"pytorch cannot carry {toy_modality.SCHEMA.modality} data."


@pytest.mark.parametrize("choice", ["model=resnet18", "phase=eval rect=true"])
def test_choices_that_are_for_images_are_refused(run, choice):
    with pytest.raises(UsageError, match=f"{choice.split()[-1]} does not apply to dataset=tunes"):
        run(choice)
