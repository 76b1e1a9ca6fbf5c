"""Data on a disk that is read where it lies."""

import pytest

from layouts import CLASSES, DATASETS, READERS, image, lay_out
from libraries import require
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets import in_place
from loaderbench.datasets.location import Location
from loaderbench.errors import UsageError
from loaderbench.sweep.runner import note_unchecked
from loaderbench.trial.job import Outcome
from sources import prepare, write, write_tar
from tiny import encode, picture


@pytest.fixture(params=DATASETS)
def layout(request):
    require(READERS[request.param])
    return request.param


def keys(root, layout):
    return f"dataset={DATASETS[layout]} dataset.path={root} dataset.in_place=true dataset.image_size=32"


def index(root, layout, **knobs):
    return prepare(root.parent, DATASETS[layout], path=root, in_place=True, **knobs)


def test_its_own_library_delivers_each_sample_and_the_others_are_told_the_remedy(trials, tmp_path, layout):
    root = lay_out(tmp_path / "set [1]", layout)
    own = f"dataset={DATASETS[layout]} 'dataset.path={root}' dataset.in_place=true"
    rows = trials(f"{own} loader=pytorch,webdataset,huggingface", "verify")
    for row in rows:
        if row["loader"] == READERS[layout]:
            assert (row["status"], row["missing"], row["duplicates"]) == ("ok", 0, 0), row
        else:
            assert row["status"] == "unsupported"
            assert "leave out dataset.in_place" in row["message"]


@pytest.mark.parametrize("layout", ["tars", "parquet"], indirect=True)
@pytest.mark.parametrize("more", ["filter=[ant,cat] dataset.samples=14", "phase=eval dataset.split=train ranks=2"])
def test_samples_filters_and_ranks_work_as_on_a_copy(trials, tmp_path, layout, more):
    more += " workers=0"
    (row,) = trials(f"{keys(lay_out(tmp_path / 'set', layout), layout)} loader={READERS[layout]} {more}", "verify")
    assert (row["status"], row["missing"], row["duplicates"]) == ("ok", 0, 0), row


def test_the_index_has_the_labels_and_none_of_the_images(tmp_path, layout):
    data = index(lay_out(tmp_path / "set", layout), layout)
    source = in_place.reference(data.folder, data.manifest, Location(str(tmp_path / "set")))
    found = {source.payload(id): data.manifest.classes[label] for id, label in enumerate(data.manifest.labels)}
    assert found == {image(n): CLASSES[n % 3] for n in range(24)}
    kept = b"".join(file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file())
    assert not any(picture[-200:] in kept for picture in found)


def test_only_a_sample_is_checked_unless_bad_ones_are_to_be_skipped(tmp_path, layout, monkeypatch):
    monkeypatch.setattr(in_place, "CHECKED", 6)
    assert index(lay_out(tmp_path / "good", layout), layout).manifest.origin.unchecked == 18
    with pytest.raises(UsageError, match="6 of the images cannot be read"):
        index(lay_out(tmp_path / "bad", layout, content=lambda n: b"<html>"), layout)
    some = lay_out(tmp_path / "some", layout, content=lambda n: image(n) if n % 5 else b"<html>")
    origin = index(some, layout, skip_bad=True).manifest.origin
    assert (origin.samples, origin.unchecked) == (19, 0)


def test_a_row_says_what_was_not_checked_and_a_bad_file_there_fails_it(trials, tmp_path, monkeypatch):
    monkeypatch.setattr(in_place, "CHECKED", 6)
    root = lay_out(tmp_path / "set", "files")
    (row,) = trials(f"{keys(root, 'files')} workers=0 cache=cold")
    assert (row["status"], row["samples"]) == ("ok", 48)
    assert "18 of the 24 images were not checked" in row["warnings"]
    manifest = index(root, "files").manifest
    write(root / manifest.key(manifest.heights.argmin()), b"<html>")
    (row,) = trials(f"{keys(root, 'files')} workers=0")
    assert row["status"] == "failed"
    assert "dataset.skip_bad=true checks all" in row["message"]


def test_a_failure_points_to_images_that_were_not_converted(tmp_path):
    write(tmp_path / "set/a/0.jpg", encode(picture(0), "gif"))
    outcome = Outcome("failed", "The decoder gave up.")
    note_unchecked(outcome, index(tmp_path / "set", "files").manifest.origin, "run")
    assert "there are 1 or more: leave out dataset.in_place" in outcome.message


@pytest.mark.parametrize("names", [["a.1.jpg", "a.2.jpg"], ["1.jpg", "2.jpg", "1.cls", "2.cls"]])
def test_tars_that_webdataset_would_misread_are_unsupported(trials, tmp_path, names):
    path = write_tar(tmp_path / "a.tar", {name: image(0) if "jpg" in name else b"0" for name in names})
    (row,) = trials(f"{keys(path, 'tars')} loader=webdataset")
    assert (row["status"], "would misread" in row["message"]) == ("unsupported", True)


@pytest.mark.parametrize("more", ["storage=minio", "phase=eval rect=true"])
def test_what_needs_a_copy_is_unsupported(trials, tmp_path, more):
    (row,) = trials(f"{keys(tmp_path, 'files')} {more}")
    assert (row["status"], "leave out dataset.in_place" in row["message"]) == ("unsupported", True)


def test_false_is_the_same_configuration_as_leaving_it_out(tmp_path):
    given = ["dataset=folder", f"dataset.path={tmp_path}", "dataset.in_place=false,null"]
    assert len(expand(given, True, Groups())[0]) == 1
