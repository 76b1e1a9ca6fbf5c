import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from loaderbench.datasets import catalog
from loaderbench.datasets.image.modality import image_size
from loaderbench.errors import UsageError
from sources import prepare
from tiny import records


@pytest.mark.parametrize("name", catalog.SOURCES)
def test_each_yaml_file_holds_the_knobs_and_defaults_of_its_source(name, tmp_path):
    knobs = yaml.safe_load((files("loaderbench.conf") / "dataset" / f"{name}.yaml").read_text())
    required = {knob: str(tmp_path) for knob, value in knobs.items() if value == "???"}
    configured, bare = catalog.source(name, knobs | required), catalog.source(name, required)
    if bare.modality == "image":
        assert configured.image_size in (None, bare.default_side)
        configured = replace(configured, image_size=None)
    assert configured == bare
    assert set(knobs) == set(vars(bare))


@pytest.mark.parametrize(
    ("name", "knobs", "message"),
    [
        ("cifar", {}, "did you mean cifar10"),
        ("random", {"sample": 5}, "did you mean dataset.samples"),
        ("folder", {"path": None}, "needs dataset.path"),
        ("shards", {}, "needs dataset.path"),
    ],
)
def test_wrong_knobs_are_refused(name, knobs, message):
    with pytest.raises(UsageError, match=message):
        catalog.check(name, knobs)


def test_only_the_papers_datasets_have_its_filter():
    assert catalog.paper_classes("cifar10") == ("dog", "truck")
    with pytest.raises(UsageError, match="name the classes"):
        catalog.paper_classes("folder")


def test_random_is_the_papers(tmp_path):
    data = prepare(tmp_path, "random", samples=45)
    manifest = data.manifest
    assert manifest.labels.tolist() == [id % 20 for id in range(45)]
    assert manifest.nbytes.mean() == pytest.approx(40_000, rel=0.05)
    assert image_size("random", {}, manifest) == (records(data)[0].height, records(data)[0].width) == (256, 256)
    assert manifest.select(manifest.labels_named(catalog.paper_classes("random"))).tolist() == [0, 13, 20, 33, 40]
    assert len({record.image for record in records(data)}) == 45


@pytest.mark.parametrize("name", ["random", "random_boxes", "random_photos"])
def test_generated_data_depends_on_seed_and_split_alone(name, tmp_path):
    def fingerprint(place, split="train", seed=0):
        return prepare(tmp_path / place, name, split, samples=3, seed=seed).manifest.fingerprint

    assert fingerprint("a") == fingerprint("b")
    assert len({fingerprint("a"), fingerprint("a", "val"), fingerprint("a", seed=1)}) == 3
    with pytest.raises(UsageError, match="choose from train, val"):
        fingerprint("a", "test")


def test_random_photos_have_the_sizes_and_bytes_of_photographs(tmp_path):
    data = prepare(tmp_path, "random_photos", samples=20)
    assert {max(record.width, record.height) for record in records(data)} == {500}
    assert {record.width > record.height for record in records(data)} == {True, False}
    assert 80_000 < data.manifest.nbytes.mean() < 120_000
    assert image_size("random_photos", {}, data.manifest) == (224, 224)


def test_random_boxes_vary_and_lie_within_their_images(tmp_path):
    data = prepare(tmp_path, "random_boxes", samples=23)
    assert len({record.width / record.height for record in records(data)}) > 20
    assert {len(record.boxes) for record in records(data)} >= {0, 1, 5}
    for record in records(data):
        assert (record.boxes[:, :2] >= 0).all()
        assert (record.boxes[:, 2:] > record.boxes[:, :2]).all()
        assert (record.boxes[:, 2:] <= np.array([record.width, record.height])).all()
    assert 0 < len(data.manifest.select(data.manifest.labels_named(catalog.paper_classes("random_boxes")))) < 23
    assert image_size("random_boxes", {}, data.manifest) == (64, 64)


def test_data_larger_than_the_free_disk_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with pytest.raises(UsageError, match=r"1\.0 GB free.*data_dir.*dataset\.samples"):
        prepare(tmp_path, "random")
    assert not [path for path in (tmp_path / "cache" / "datasets").iterdir() if path.is_dir()]


def test_no_source_imports_torch():
    script = "import sys; from loaderbench.datasets import catalog as c; [*map(c.kind, c.SOURCES)]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert "loaderbench.datasets.image.sources.coco" in modules
    assert "torch" not in modules
