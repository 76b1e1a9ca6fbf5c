import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from loaderbench.storage.pagecache import Pages, cached_share
from storing import config, folder_of


@pytest.fixture
def folder(tmp_path):
    folder = folder_of(tmp_path / "set", count=20, size=100_000)
    kind = subprocess.run(["stat", "-f", "-c", "%T", folder], capture_output=True, text=True).stdout.strip()
    if kind in ("", "tmpfs"):
        pytest.skip("The temporary folder is not on a disk of a Linux machine")
    return folder


def share_at_start(stores, wanted, folder):
    with stores.link(wanted, folder, stores.place(wanted, folder)) as link:
        assert link.warnings() == []
        return link.metrics()["cached_share"]


@pytest.mark.parametrize("storage", ["local", "minio"])
def test_each_state_is_reached_from_the_other(stores, folder, storage, request):
    if storage == "minio":
        request.getfixturevalue("minio")
    states = ["cold", "warm", "warm", "cold", "warm"]
    assert [share_at_start(stores, config(storage, cache=state), folder) for state in states] == [0, 1, 1, 0, 1]


def test_warm_notices_an_eviction_by_somebody_else(stores, folder):
    share_at_start(stores, config(), folder)
    pages = Pages(folder)
    assert pages.evict() == 0
    share_at_start(stores, config(), folder)
    assert cached_share(pages.files) == 1


def test_the_share_is_of_pages(folder):
    pages = Pages(folder)
    pages.evict()
    for path, _ in pages.files[:5]:
        Path(path).read_bytes()
    assert cached_share(pages.files) == pytest.approx(0.25, abs=0.01)


def test_cold_data_really_comes_from_the_disk(stores, folder):
    cold = config(cache="cold")
    with stores.link(cold, folder, stores.place(cold, folder)) as link:
        start = time.monotonic()
        size = sum(len(path.read_bytes()) for path in folder.rglob("*.bin"))
        if link.disk:
            link.disk.close()  # takes a last reading
        fetched = link.fetched(start, time.monotonic())
    if fetched is None:
        pytest.skip("No single block device holds the temporary folder")
    assert fetched >= size


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="There is no /dev/shm")
def test_data_that_cannot_be_evicted_is_warned_of(stores, request):
    folder = folder_of(Path(tempfile.mkdtemp(dir="/dev/shm")))
    request.addfinalizer(lambda: shutil.rmtree(folder))
    cold = config(cache="cold")
    with stores.link(cold, folder, stores.place(cold, folder)) as link:
        assert link.metrics() == {"cached_share": 1}
        assert "100% of the data stayed in memory" in link.warnings()[0].text
