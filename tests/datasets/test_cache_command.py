import os
import shutil
import subprocess
import sys

import pytest

from layouts import put
from libraries import require_minio
from loaderbench.datasets import cache as usage
from loaderbench.storage.stores import Stores
from sources import overwrite_unnoticeably, prepare, write
from storing import config


@pytest.fixture
def photos(tmp_path):
    put(tmp_path / "photos", ["a/1.jpg", "b/1.jpg"])
    return tmp_path / "photos"


@pytest.fixture
def cache(command, tmp_path):
    def run(arguments):
        done = command(f"cache {arguments} data_dir={tmp_path / 'cache'}")
        assert done.returncode == 0, done
        return done.stdout

    return run


def line_of(folder, text):
    (line,) = (line for line in text.splitlines() if folder.name in line)
    return line


def touch(file):
    overwrite_unnoticeably(file, file.read_bytes())


def test_a_touched_file_leaves_a_stale_copy_which_is_told_apart_and_pruned(cache, command, photos, tmp_path):
    old = prepare(tmp_path, "folder", path=photos).folder
    touch(photos / "a/1.jpg")
    done = command(f"prepare dataset=folder dataset.path={photos} loader=webdataset data_dir={tmp_path / 'cache'}")
    assert done.returncode == 0, done
    new = prepare(tmp_path, "folder", path=photos).folder
    (tars,) = filter(lambda path: path.is_dir(), (tmp_path / "cache/formats").iterdir())
    listed = cache("list")
    assert "stale (its source, or how it is prepared, has changed)" in line_of(old, listed)
    assert all(word in line_of(own, listed) for own in (new, tars) for word in ("current", str(photos), " kB"))
    assert old.name in cache("prune --dry-run")
    assert old.exists()
    cache("prune")
    assert [folder.exists() for folder in (old, new, tars)] == [False, True, True]
    photos.rename(tmp_path / "moved")
    assert "its source is gone" in line_of(tars, cache("list"))


def test_a_smaller_copy_is_stale_only_once_its_source_has_changed(cache, photos, tmp_path):
    small = prepare(tmp_path, "folder", path=photos, short_side=8).folder
    assert all(word in line_of(small, cache("list")) for word in ("current", "short_side=8"))
    touch(photos / "a/1.jpg")
    assert "stale" in line_of(small, cache("list"))


def test_what_another_process_uses_is_kept_until_it_ends(cache, photos, tmp_path):
    script = (
        "import pathlib, sys; from loaderbench.datasets import catalog;"
        "data = catalog.prepare('folder', {'path': sys.argv[1]}, 'train', pathlib.Path(sys.argv[2]));"
        "print(data.folder.name, flush=True); sys.stdin.read()"
    )
    arguments = [sys.executable, "-P", "-c", script, photos, tmp_path / "cache"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as user:
        folder = tmp_path / "cache" / "datasets" / user.stdout.readline().strip()
        other = prepare(tmp_path, "random", samples=1, image_size=8).folder
        assert "in use" in line_of(folder, cache("list"))
        assert "in use" in line_of(folder, cache("prune --all"))
        assert (folder.exists(), other.exists()) == (True, False)
        user.kill()
    cache("prune --all")
    assert not folder.exists()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def kill_a_build(folder):
    script = (
        "import os, pathlib, sys; from loaderbench.datasets.cache import build_intact;"
        "build_intact(pathlib.Path(sys.argv[1]), lambda partial: [(partial / 'half').touch(), os._exit(0)])"
    )
    subprocess.run([sys.executable, "-P", "-c", script, folder], check=True)
    (partial,) = folder.parent.glob(f"{folder.name}.*.partial")
    return partial


def test_age_and_leftovers_count_and_nothing_else_is_touched(cache, photos, tmp_path):
    fresh, aged = (prepare(tmp_path, "folder", path=photos, samples=count).folder for count in (1, 2))
    os.utime(usage.record_of(aged), (1e9, 1e9))
    partial = kill_a_build(tmp_path / f"cache/datasets/folder-{'0' * 16}")
    own, download = (write(tmp_path / "cache" / name, b"x") for name in ("datasets/mine/a", "downloads/val2017.zip"))
    cache("prune --older-than 30")
    assert [path.exists() for path in (fresh, aged, partial)] == [True, False, False]
    cache("prune --all")
    assert not fresh.exists()
    assert all(path.exists() for path in (own, download, photos / "a/1.jpg"))


def test_nothing_is_pruned_for_its_name_or_for_another_folders_marks(command, photos, tmp_path):
    data_dir, name = tmp_path / "cache", f"mine-{'1' * 16}"
    ours = prepare(tmp_path, "folder", path=photos).folder
    partial = kill_a_build(data_dir / "formats" / name)
    shutil.copytree(partial, partial.with_name(f"{name}.0123abcd.partial"))
    for copy in (shutil.copytree(ours, ours.with_name(f"backup-{'2' * 16}")), ours.with_name(f"link-{'3' * 16}")):
        for suffix in (".inventory", ".source", ".lock"):
            write(copy.with_suffix(suffix), b"" if suffix == ".lock" else ours.with_suffix(suffix).read_bytes())
    copy.symlink_to(photos)
    for file in (f"{name}/a", f"{name}.lock", f"{name}.inventory", f"{name}.source", f"{name}.partial/a"):
        write(data_dir / "datasets" / file, b"mine")
    write(data_dir / f"minio/0/objects/loaderbench/{name}-0123abcd/a/xl.meta", b"mine")
    prefixes = (f"{ours}/", f"{ours}.", str(partial), str(partial.with_name(f"{name}.building")))
    theirs = {path: content for path, content in files_in(tmp_path).items() if not str(path).startswith(prefixes)}
    done = command(f"cache prune --all data_dir={data_dir}")
    assert (done.returncode, ours.exists(), partial.exists()) == (0, False, False), done
    assert theirs.items() <= files_in(tmp_path).items()
    assert all(left in done.stderr for left in (f"datasets/{name}", "datasets/backup-", "minio/0"))


def test_what_a_user_put_into_our_folder_outlasts_pruning(cache, photos, tmp_path):
    folder = prepare(tmp_path, "folder", path=photos).folder
    mine = [write(folder / name, b"mine") for name in ("labels.csv", "deep/down/notes.txt", "manifest.json")]
    moved = (folder / "images").rename(tmp_path / "moved")
    (folder / "images").symlink_to(moved)
    before = files_in(moved)
    assert "except for 4 files" in cache("prune --all")
    assert [file.read_bytes() for file in mine] == [b"mine"] * 3
    assert files_in(moved) == before != {}
    assert not (folder / "manifest.npz").exists()


@pytest.mark.parametrize("lost", ["manifest.npz", "../{}.inventory"])
def test_what_a_user_put_into_our_folder_outlasts_rebuilding(photos, tmp_path, caplog, lost):
    folder = prepare(tmp_path, "folder", path=photos).folder
    write(folder / "images/labels.csv", b"mine")
    (folder / lost.format(folder.name)).unlink()
    assert len(prepare(tmp_path, "folder", path=photos)) == 2
    (aside,) = folder.parent.glob("*.kept")
    assert (aside / "images/labels.csv").read_bytes() == b"mine"
    assert str(aside) in caplog.text


def test_a_build_removes_only_what_a_killed_one_left(tmp_path):
    folder = tmp_path / f"set-{'0' * 16}"
    partial, own = kill_a_build(folder), write(folder.with_suffix(".partial") / "a", b"mine")
    usage.build_intact(folder, lambda new: write(new / "whole", b""))
    assert (partial.exists(), own.exists(), (folder / "whole").exists()) == (False, True, True)


def test_the_copy_in_minio_goes_with_its_source_once_the_server_has_ended(cache, photos, tmp_path):
    require_minio()
    folder = prepare(tmp_path, "folder", path=photos).folder
    with Stores(tmp_path / "cache") as stores:
        stores.place(config("minio"), folder)
        touch(photos / "a/1.jpg")
        assert "Kept minio/" in cache("prune")
    assert "Removed minio/" in cache("prune")
    assert not list((tmp_path / "cache/minio/0/objects/loaderbench").iterdir())
