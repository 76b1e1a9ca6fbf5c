"""What a purge, a full disk or an editor does to data_dir is noticed, and mended before anything is measured."""

import os
import shutil

import pytest

import tiny
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets import cache as inventory
from loaderbench.datasets import catalog
from loaderbench.datasets.cache import Inventory
from loaderbench.datasets.image.sources.coco import indexed
from loaderbench.datasets.sources.tree import MAX_DEPTH
from loaderbench.errors import UsageError
from loaderbench.sweep.plan import in_rounds

IMAGE = "images/0000/0000003.jpg"
DAMAGE = {
    IMAGE: lambda path: os.truncate(path, 100),
    "images/0000/0000004.jpg": os.unlink,
    "images": shutil.rmtree,
    "manifest.npz": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "manifest.json": lambda path: path.write_text(path.read_text().replace('"13"', '"31"')),
    "notes.json": os.unlink,
}


def prepare(data_dir):
    return catalog.prepare("random", {"samples": 20, "image_size": 8}, "train", data_dir)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".npz"}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_prepared_copy_is_named_and_built_again(tmp_path, caplog, name):
    folder = prepare(tmp_path).folder
    before = contents(folder)
    DAMAGE[name](folder / name)
    assert len(list(prepare(tmp_path).rows())) == 20
    assert contents(folder) == before
    assert f"Building {folder} again. Missing or changed: {name}" in caplog.text


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 40)])
def test_a_copy_that_cannot_be_checked_is_not_trusted(tmp_path, damage):
    folder = prepare(tmp_path).folder
    (folder / IMAGE).unlink()
    damage(folder.with_suffix(".inventory"))
    assert (prepare(tmp_path).folder / IMAGE).exists()


def test_a_copy_that_was_moved_touched_or_browsed_is_kept(tmp_path, caplog):
    (prepare(tmp_path / "old").folder / ".DS_Store").touch()
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    assert (prepare(tmp_path / "new").folder / ".DS_Store").exists()
    assert "again" not in caplog.text


def test_an_image_that_is_cut_during_a_run_gets_into_no_format(tmp_path):
    data = prepare(tmp_path)
    os.truncate(data.folder / IMAGE, 100)
    with pytest.raises(OSError, match=f"{IMAGE} has changed"):
        list(data.rows())


def test_a_large_folder_is_checked_whole_by_several_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "PART", 2)
    folder = tiny.image_folder(tmp_path)
    listed = Inventory.take(folder)
    for name in ("ant/0.jpg", "eel/19.jpg"):
        (folder / name).unlink()
    assert listed.damaged(folder) == ["ant/0.jpg", "eel/19.jpg"]


def test_a_cut_index_of_annotations_is_built_again(tmp_path):
    text = b'{"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "x"}], "annotations": []}'
    indexed("mine.json", "key", lambda: text, False, tmp_path)
    os.truncate(next(tmp_path.glob("indexes/*/arrays.npz")), 100)
    assert indexed("mine.json", "key", lambda: text, False, tmp_path).file_names == ["a.jpg"]


def test_purged_shards_are_written_again_before_a_trial(trials, sweep, caplog):
    keys = "dataset=random dataset.samples=48 dataset.image_size=9 loader=webdataset loader.shard_size=2 workers=0"
    known = set(sweep.options.data_dir.glob("formats/*/*.tar"))
    trials(keys)
    shards = sorted(set(sweep.options.data_dir.glob("formats/*/*.tar")) - known)
    for shard in shards[:10]:
        shard.unlink()
    (row,) = trials(f"{keys} seed=1")
    assert (len(shards), row["status"], row["samples"], row["missing"]) == (24, "ok", 96, 0)
    assert f"{shards[0].name} and 9 more" in caplog.text


@pytest.mark.parametrize("name", ["folder", "shards"])
def test_folders_nested_absurdly_deep_are_refused(tmp_path, name):
    tiny.image_folder(tmp_path.joinpath("set", *["a"] * 300), 1)
    with pytest.raises(UsageError, match=f"in {tmp_path}/set are nested more than {MAX_DEPTH} deep"):
        catalog.prepare(name, {"path": str(tmp_path / "set")}, "train", tmp_path / "data")


def test_a_planned_trial_needs_only_the_prepared_copy(sweep, results, tmp_path):
    """A launcher's hosts may see data_dir and not the user's own folder."""
    keys = f"dataset=folder dataset.path={tiny.image_folder(tmp_path / 'set')} gpus=0 workers=0 protocol=epochs"
    plans = sweep.plan(expand(keys.split(), False, Groups())[0])
    shutil.rmtree(tmp_path / "set")
    assert sweep.run(in_rounds("run", plans, 1), results)[0]["status"] == "ok"
