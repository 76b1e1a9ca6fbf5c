import os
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
    assert "stale (its source has changed)" in line_of(old, listed)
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


def test_age_and_leftovers_count_and_nothing_else_is_touched(cache, photos, tmp_path):
    fresh, aged = (prepare(tmp_path, "folder", path=photos, samples=count).folder for count in (1, 2))
    os.utime(usage.record_of(aged), (1e9, 1e9))
    names = [f"datasets/folder-{'0' * 16}.partial/a", "datasets/mine/a", "downloads/val2017.zip"]
    partial, own, download = (write(tmp_path / "cache" / name, b"x") for name in names)
    released, alike = (write(tmp_path / f"cache/datasets/folder-{digit * 16}/a", b"x") for digit in "12")
    write(released.parent.with_suffix(".lock"), b"")
    cache("prune --older-than 30")
    assert [path.exists() for path in (fresh, aged, partial, released)] == [True, False, False, False]
    cache("prune --all")
    assert not fresh.exists()
    assert all(path.exists() for path in (own, alike, download, photos / "a/1.jpg"))


def test_the_copy_in_minio_goes_with_its_source_once_the_server_has_ended(cache, photos, tmp_path):
    require_minio()
    folder = prepare(tmp_path, "folder", path=photos).folder
    with Stores(tmp_path / "cache") as stores:
        stores.place(config("minio"), folder)
        touch(photos / "a/1.jpg")
        assert "Kept minio/" in cache("prune")
    assert "Removed minio/" in cache("prune")
    assert not list((tmp_path / "cache/minio/0/objects/loaderbench").iterdir())
