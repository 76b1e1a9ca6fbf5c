"""Saves into runs/ at random steps, in random manners. The seed is its argument. Each file it finishes ends in END."""

import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import loaderbench

draw, runs, pool = random.Random(int(sys.argv[1])), Path("runs"), ThreadPoolExecutor(1)


def write(path):
    with path.open("wb", buffering=0) as file:
        for _ in range(5):
            file.write(b"." * 1000)
            time.sleep(0.01)
        file.write(b"END")


def atomic(path):
    write(temporary := path.with_suffix(".tmp"))
    temporary.replace(path)


def rotating(path):
    path.unlink(missing_ok=True)
    write(path)


def sharded(path):
    shutil.rmtree(folder := path.with_suffix(""), ignore_errors=True)
    folder.mkdir()
    for shard in "abc":
        write(folder / shard)


def nested(path):
    """It is in the middle of one file as it begins another."""
    with path.with_suffix(".index").open("wb", buffering=0) as index:
        index.write(b".")
        write(path)
        index.write(b"END")


def by_a_program(path):
    subprocess.run(["sh", "-c", f"(printf .; sleep 0.1; printf END) > {path}"], check=True)


PLACES = [
    lambda save, path: save(path),
    lambda save, path: threading.Thread(target=save, args=[path]).start(),
    lambda save, path: threading.Thread(target=save, args=[path], daemon=True).start(),
    lambda save, path: pool.submit(save, path),
    lambda save, path: multiprocessing.get_context("fork").Process(target=save, args=[path]).start(),
]

earlier = draw.sample(range(4), 4)
with (runs / "log.csv").open("a") as log:
    for step in loaderbench.watch(range(10_000), count=lambda batch: 1):
        time.sleep(0.003)
        print(step, file=log)
        if draw.random() < 0.4:
            name = f"earlier{earlier.pop()}" if earlier and draw.random() < 0.2 else f"{os.getpid()}-{step}"
            save = draw.choices([write, atomic, rotating, sharded, nested, by_a_program], [4, 4, 4, 4, 4, 1])[0]
            draw.choice(PLACES)(save, runs / f"{name}.ckpt")
