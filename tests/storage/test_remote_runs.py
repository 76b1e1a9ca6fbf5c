"""Through the command line, with PyTorch's loader on real MinIO."""

import itertools
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from loaderbench.results.folder import ResultFolder
from storing import closed_port, front, survivors

SAMPLES = 48
TINY = [f"dataset.samples={SAMPLES}", "dataset.image_size=32", "batch_size=4", "workers=1", "gpus=0", "repeats=1"]
SLOW_LINK = ["storage=minio", "network=custom", "network.rtt_ms=100"]


@contextmanager
def sweep(tmp_path, *overrides):
    command = [sys.executable, "-P", "-m", "loaderbench.cli.main", "run", "-m", "protocol=epochs", "protocol.epochs=1"]
    given = {override.partition("=")[0]: override for override in [*TINY, *overrides]}
    command += [*given.values(), f"data_dir={tmp_path / 'data'}", f"out={tmp_path / 'out'}"]
    with (tmp_path / "terminal").open("w") as terminal:
        process = subprocess.Popen(command, stdout=terminal, stderr=terminal, cwd=tmp_path)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def rows_of(process, tmp_path, status):
    assert process.wait(600) == status, (tmp_path / "terminal").read_text()
    rows = [record["row"] for record in ResultFolder(tmp_path / "out").records()]
    return sorted(rows, key=lambda row: row["started_at"])


def holders_of(secret, tmp_path):
    files = [tmp_path / "terminal", *filter(Path.is_file, (tmp_path / "out").rglob("*"))]
    assert tmp_path / "out/report.html" in files
    return [path for path in files if secret.encode() in path.read_bytes()]


def mid_epoch(process):
    """The sweep's descendants and their names, once a trial is reading through the proxy."""
    while process.poll() is None:
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
            proxies = [child for child in family if any(word.endswith("relay.py") for word in child.cmdline())]
            if any(socket.raddr for proxy in proxies for socket in proxy.net_connections()):
                names = {child: child.name() for child in family}
                time.sleep(0.4)
                return names
        time.sleep(0.05)
    pytest.fail("The sweep ended before any trial read from storage")


@pytest.mark.slow
def test_faults_while_reading_end_in_a_retry_or_a_cause(theirs, bucket, tmp_path):
    os.environ["AWS_SECRET_ACCESS_KEY"] = "planted-in-the-environment"
    keys = [f"storage.access_key={theirs.access_key}", f"storage.secret_key={theirs.secret_key}"]

    def on_images(faults):
        return lambda method, path: next(faults) if method == "GET" and path.endswith(".jpg") else None

    passing = itertools.chain([None, "busy", None, "cut", None, "busy"], itertools.repeat(None))
    lasting = itertools.chain([None] * 10, itertools.repeat("busy"))
    with ExitStack() as stack:
        endpoints = [stack.enter_context(front(theirs.endpoint, on_images(f))).endpoint for f in (passing, lasting)]
        where = ["storage=s3", f"storage.url=s3://{bucket}/ours", f"storage.endpoint={','.join(endpoints)}"]
        process = stack.enter_context(sweep(tmp_path, *where, *keys))
        rows = {row["storage.endpoint"]: row for row in rows_of(process, tmp_path, status=1)}
    retried, failed = (rows[endpoint] for endpoint in endpoints)
    assert (retried["status"], retried["samples"], retried["missing"]) == ("ok", SAMPLES, 0)
    assert retried["requests"] == SAMPLES + 3
    assert f"2 of {SAMPLES + 3} requests were answered 503" in retried["warnings"]
    assert failed["status"] == "failed"
    assert "replies were 503" in failed["message"]
    for secret in (theirs.access_key, theirs.secret_key, "planted-in-the-environment"):
        assert holders_of(secret, tmp_path) == []


@pytest.mark.slow
def test_a_store_that_cannot_be_used_makes_rows_with_the_cause(theirs, bucket, tmp_path):
    profiles = {"right": theirs.secret_key, "wrong": "a-wrong-secret-key"}
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
        "".join(
            f"[{name}]\naws_access_key_id={theirs.access_key}\naws_secret_access_key={secret}\n"
            for name, secret in profiles.items()
        )
    )
    with closed_port() as closed:
        where = ["storage=s3", "storage.url=s3://absent/ours", f"storage.endpoint={theirs.endpoint},{closed}"]
        with sweep(tmp_path, *where, "storage.profile=right,wrong") as process:
            rows = rows_of(process, tmp_path, status=1)
    assert {row["status"] for row in rows} == {"failed"}
    messages = {(row["storage.endpoint"], row["storage.profile"]): row["message"] for row in rows}
    assert "does not exist" in messages[theirs.endpoint, "right"]
    assert "Wrong secret key" in messages[theirs.endpoint, "wrong"]
    assert "Connection refused" in messages[closed, "right"]
    assert holders_of("a-wrong-secret-key", tmp_path) == []


@pytest.mark.slow
def test_a_server_that_dies_mid_epoch_fails_that_trial_alone(minio, tmp_path):
    with sweep(tmp_path, *SLOW_LINK, "cache=cold", "repeats=2") as process:
        (server,) = [child for child, name in mid_epoch(process).items() if name == "minio"]
        secret = server.environ()["MINIO_ROOT_PASSWORD"]
        server.kill()
        failed, after = rows_of(process, tmp_path, status=1)
    assert failed["status"] == "failed"
    assert "the MinIO server died" in failed["message"]
    assert "samples_per_s" not in failed
    assert (after["status"], after["samples"], after["requests"]) == ("ok", SAMPLES, SAMPLES)
    assert after["transferred_mb"] > after["needed_mb"]
    assert after["rtt_ms"] >= 100
    assert after["cached_share"] == 0 or "despite cache=cold" in after["warnings"]  # as on a tmpfs
    assert holders_of(secret, tmp_path) == []


def test_no_server_outlives_kill_9_of_the_sweep(minio, tmp_path):
    with sweep(tmp_path, *SLOW_LINK) as process:
        family = mid_epoch(process)
        assert "minio" in family.values()
        process.kill()
    assert survivors(list(family), seconds=30) == []
