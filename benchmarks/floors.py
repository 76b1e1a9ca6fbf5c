"""The least that a job can do with a folder: list, read or decode its files once, on all cores.

Usage: python benchmarks/floors.py list|read|decode FOLDER
"""

import json
import os
import sys
from multiprocessing import get_context
from pathlib import Path


def decode(path: Path) -> None:
    """Each library is imported only for its own files."""
    match path.suffix.lower():
        case ".jpg":
            from PIL import Image

            Image.open(path).load()
        case ".wav":
            import soundfile

            soundfile.read(path, dtype="float32")
        case ".mp4":
            import av

            with av.open(path) as container:
                for _ in container.decode(video=0):
                    pass
        case _:
            raise ValueError(f"No decoder for {path}")


def decode_line(line: bytes) -> None:
    json.loads(line)["text"].encode()


def read(path: Path) -> None:
    path.read_bytes()


def size(path: Path) -> int:
    return path.stat().st_size


def main(job: str, folder: str) -> None:
    paths = [Path(place, name) for place, _, names in os.walk(folder) for name in names]
    with get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        if job == "decode" and paths[0].suffix == ".jsonl":
            pool.map(decode_line, paths[0].read_bytes().splitlines())
        else:
            pool.map({"list": size, "read": read, "decode": decode}[job], paths)


if __name__ == "__main__":
    main(*sys.argv[1:])
