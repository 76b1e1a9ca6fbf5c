"""The server that loaderbench starts itself."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import storing
from loaderbench.datasets.cache import Inventory
from loaderbench.errors import Unavailable
from loaderbench.storage import minio as program
from loaderbench.storage import upload
from loaderbench.storage.stores import StorageError, Stores
from sources import write
from storing import config, folder_of, survivors

HOLDER = """
import sys
from pathlib import Path
sys.path.append(sys.argv[1])
from storing import config
from loaderbench.storage.stores import Stores

folder, wanted = Path(sys.argv[2]), config("minio")
with Stores(folder.parent / "data") as stores, stores.link(wanted, folder, stores.place(wanted, folder)):
    print("ready", flush=True)
    input()
"""


@pytest.fixture
def folder(tmp_path):
    return folder_of(tmp_path / "set")


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """No MinIO and no installer. Returns a function that puts a shell script on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(program, "_prefixes", lambda: (tmp_path / "environment", tmp_path / "cache"))

    def script(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    return script


def test_signed_reads_pass_a_shaped_link_and_nothing_is_left(minio, tmp_path, folder):
    wanted = config("minio", "custom", shape={"rtt_ms": 5, "mbps": 100})
    with Stores(tmp_path / "data") as stores, stores.link(wanted, folder, stores.place(wanted, folder)) as link:
        assert link.location.read("1/4.bin") == (folder / "1/4.bin").read_bytes()
        metrics = link.metrics()
        listening = {socket.laddr.ip for socket in link.server.process.net_connections() if socket.status == "LISTEN"}
        processes = [link.server.process, *link.server.process.children(), psutil.Process(link.proxy.process.pid)]
    assert set(metrics) == {"requests", "transferred_mb", "rtt_ms", "server_cpu_s", "proxy_cpu_s", "cached_share"}
    assert (metrics["requests"], round(metrics["transferred_mb"] * 100)) == (1, 1)
    assert listening - {"::1"} == {"127.0.0.1"}
    assert survivors(processes, seconds=0) == []


def test_a_dead_server_is_named_and_started_again_with_its_objects(minio, stores, folder, caplog):
    wanted = config("minio")
    with stores.link(wanted, folder, stores.place(wanted, folder)) as link:
        assert link.trouble() is None
        link.server.process.kill()
        assert survivors([link.server.process]) == []
        assert "MinIO server died (killed by signal 9)" in link.trouble()
    with caplog.at_level("INFO", "loaderbench"):
        caplog.clear()
        assert stores.place(wanted, folder).read("manifest.json") == b"{}"
    assert "Uploading" not in caplog.text


def test_objects_that_the_disk_has_lost_are_uploaded_again(minio, tmp_path):
    folder, data_dir = folder_of(tmp_path / "set", count=6, size=300_000), tmp_path / "data"
    with Stores(data_dir) as stores:
        stores.place(config("minio"), folder)
    parts, heads = (sorted(data_dir.glob(f"minio/**/*.bin/{name}")) for name in ("*/part.1", "xl.meta"))
    parts[0].unlink()
    os.truncate(parts[1], 1000)
    heads[2].unlink()
    os.truncate(heads[3], 50)
    for path in filter(Path.is_file, data_dir.glob("minio/*/objects/.minio.sys/**/*")):
        os.truncate(path, 10)
    with Stores(data_dir) as stores:
        location = stores.place(config("minio"), folder)
        for path in folder.rglob("*.bin"):
            assert location.read(str(path.relative_to(folder))) == path.read_bytes()


def test_a_folder_that_was_built_again_is_uploaded_again(minio, stores, folder):
    stores.place(config("minio"), folder)
    shutil.rmtree(folder)
    (folder_of(folder) / "another-name.bin").write_bytes(b"new")
    assert stores.place(config("minio"), folder).read("another-name.bin") == b"new"


def test_two_sweeps_have_a_server_each(minio, stores, folder):
    first = stores.place(config("minio"), folder)
    with Stores(stores.data_dir) as others:
        second = others.place(config("minio"), folder)
        assert second.read("0/0.bin") == first.read("0/0.bin")
    assert first.s3.endpoint != second.s3.endpoint
    assert first.s3.secret_key != second.s3.secret_key
    assert first.read("manifest.json") == b"{}"


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_kill_9(minio, folder, kill):
    command = [sys.executable, "-P", "-c", HOLDER, Path(storing.__file__).parent, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as holder:
        assert holder.stdout.readline() == b"ready\n"
        started = psutil.Process(holder.pid).children(recursive=True)
        assert "minio" in [process.name() for process in started]
        kill(holder.pid, signal.SIGKILL)
    assert survivors(started) == []


def test_without_minio_the_remedy_is_named(bare_machine, stores, folder):
    with pytest.raises(Unavailable, match="loaderbench install minio"):
        stores.place(config("minio"), folder)
    with pytest.raises(Unavailable, match="micromamba"):
        program.install_minio()


def test_an_installer_that_fails_is_quoted(bare_machine):
    bare_machine("conda", "echo no such channel >&2; exit 1")
    with pytest.raises(Unavailable, match="no such channel"):
        program.install_minio()


def test_a_server_that_does_not_start_is_quoted_without_its_keys(bare_machine, stores, folder):
    bare_machine("minio", 'echo "bad drive, $MINIO_ROOT_PASSWORD"; exit 3')
    with pytest.raises(StorageError, match=r"exit status 3: bad drive, \*\*\*\)"):
        stores.place(config("minio"), folder)


def test_small_files_arrive_whole_in_bundles(minio, stores, tmp_path, monkeypatch):
    folder = folder_of(tmp_path / "set", count=120, size=100)
    singly, send_file = [], upload._Copy._send_file
    monkeypatch.setattr(upload._Copy, "_send_file", lambda *call: (singly.append(call[1]), send_file(*call)))
    location = stores.place(config("minio"), folder)
    assert singly == ["manifest.json"]
    assert location.s3.client().list_objects_v2(Bucket="loaderbench")["KeyCount"] == 122
    for path in folder.rglob("*7.bin"):
        assert location.read(str(path.relative_to(folder))) == path.read_bytes()


def test_a_folder_that_we_did_not_make_never_becomes_the_servers_home(minio, stores, folder):
    theirs = [write(stores.data_dir / "minio/0" / name, b"mine") for name in ("log", "objects/.minio.sys/format.json")]
    assert stores.place(config("minio"), folder).read("manifest.json") == b"{}"
    assert sorted(filter(Path.is_file, (stores.data_dir / "minio/0").rglob("*"))) == theirs
    assert [file.read_bytes() for file in theirs] == [b"mine"] * 2


def test_an_upload_without_an_inventory_is_made_again_around_a_users_file(minio, tmp_path, folder):
    with Stores(tmp_path / "data") as stores:
        stores.place(config("minio"), folder)
    (inventory,) = tmp_path.glob("data/minio/0/inventories/*/*")
    uploaded = tmp_path / "data/minio/0/objects/loaderbench" / inventory.name
    own = write(uploaded / "notes.txt", b"mine")
    os.truncate(uploaded / "0/0.bin/xl.meta", 5000)
    inventory.unlink()
    with Stores(tmp_path / "data") as stores:
        assert stores.place(config("minio"), folder).read("0/0.bin") == (folder / "0/0.bin").read_bytes()
    assert own.exists()
    assert "notes.txt" not in dict(Inventory.load(inventory))


def test_installing_deletes_only_what_its_own_installer_left(bare_machine, tmp_path):
    bare_machine("conda", '/bin/mkdir -p "$5/half"; exit 1')
    with pytest.raises(Unavailable, match="could not install"):
        program.install_minio()
    assert not any(prefix.exists() for prefix in program._prefixes())
    theirs = [write(prefix / "notes.txt", b"mine") for prefix in program._prefixes()]
    with pytest.raises(Unavailable, match="is in the way"):
        program.install_minio()
    assert all(file.exists() for file in theirs)
