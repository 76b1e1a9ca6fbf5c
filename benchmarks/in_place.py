"""How soon a user's own data is ready in place: a folder on the disk, and objects behind the `aws` link.

Targets: 450,000 files within 30 s, in memory that grows only with the index; of 100,000 objects, a trial within 60 s.
"""

import argparse
import io
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np
from harness import command, sheet
from PIL import Image

from loaderbench.storage.link import Proxy
from loaderbench.storage.minio import Server
from loaderbench.storage.relay import Shape
from loaderbench.storage.settings import OWN_BUCKET, Store
from loaderbench.storage.upload import open_bucket, upload

FOLDER_S, BUCKET_S = 30, 60
MOST_BYTES_A_FILE = 1000  # of memory; the files themselves have three times as many
AWS = Shape(17.3, 1.3, 14.8, 1000)
IN_PLACE = "dataset=folder dataset.in_place=true"
# A parent of its own, since a process is told only the largest peak among all its children.
WITH_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def folder_of(scratch: Path, count: int) -> Path:
    root, picture = scratch / f"files-{count}", io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(picture, "jpeg")
    if not root.exists():
        partial = scratch / "partial"
        for number in range(count):
            if number < 100:
                (partial / f"class{number}").mkdir(parents=True, exist_ok=True)
            (partial / f"class{number % 100}" / f"image_{number:08}.jpg").write_bytes(picture.getvalue())
        partial.rename(root)
    return root


def on_disk(root: Path, count: int) -> tuple[float, float]:
    """Prints a row. Returns the seconds of the first `prepare`, and its peak in bytes."""
    with tempfile.TemporaryDirectory() as data_dir:
        keys = [*IN_PLACE.split(), f"dataset.path={root}", f"data_dir={data_dir}", "gpus=0"]
        words = [sys.executable, "-P", "-c", WITH_PEAK, Path(sys.executable).with_name("loaderbench"), "prepare", *keys]
        runs = []
        for _ in ("first", "again"):
            began = time.monotonic()
            peak = 1024 * int(subprocess.check_output(words))
            runs.append((time.monotonic() - began, peak))
        index = sum(file.stat().st_size for file in Path(data_dir).rglob("*") if file.is_file())
    (seconds, peak), (again, _) = runs
    print(
        f"{count:,} files: {seconds:.1f} s, {peak / 1e6:.0f} MB, an index of {index / 1e6:.0f} MB; again {again:.1f} s"
    )
    return seconds, peak


def in_bucket(access_to: Server, key: str, count: int) -> float:
    """The listing goes through the link too, which `network=aws` would spare it."""
    with closing(Proxy(str(access_to.access.endpoint), AWS)) as link, tempfile.TemporaryDirectory() as scratch:
        keys = f"{IN_PLACE} dataset.path=s3://{OWN_BUCKET}/{key} storage.endpoint={link.endpoint} data_dir={scratch}"
        keys += " repeats=1 protocol=cutoff protocol.batches=2 batch_size=8 protocol.confirm_s=0"
        began, out = time.time(), Path(scratch) / "out"
        whole = command(f"run {keys}", out, **access_to.access.environment())
        seconds = datetime.fromisoformat(sheet(out / "trials.csv")[0]["started_at"]).timestamp() - began
    print(f"{count:,} objects: the trial starts after {seconds:.0f} s, and the command ends after {whole:.0f} s")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=450_000)
    parser.add_argument("--objects", type=int, default=100_000)
    parser.add_argument(
        "--keep", type=Path, help="a folder in which the data outlasts the run: making it takes minutes"
    )
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = parsed.keep or Path(temporary)
        (_, least), (seconds, most) = (on_disk(folder_of(scratch, n), n) for n in (parsed.objects, parsed.files))
        growth = (most - least) / (parsed.files - parsed.objects)
        print(f"Memory grows by {growth:.0f} bytes a file")
        with closing(Server(scratch)) as server:
            store, uploaded = Store("minio", OWN_BUCKET, "", None, None, None), scratch / f"key-{parsed.objects}"
            if not uploaded.exists():
                open_bucket(store, server.access)
                uploaded.write_text(upload(folder_of(scratch, parsed.objects), store, lambda: server.access))
            start = in_bucket(server, uploaded.read_text(), parsed.objects)
    missed = {"folder": seconds > FOLDER_S, "memory": growth > MOST_BYTES_A_FILE, "bucket": start > BUCKET_S}
    if any(missed.values()):
        print("MISSED:", "; ".join(name for name in missed if missed[name]))
    return int(any(missed.values()))


if __name__ == "__main__":
    sys.exit(main())
