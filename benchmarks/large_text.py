"""Preparing text at ten times the usual size: the time per document must stay within 20%, and memory nearly level.

Usage: python benchmarks/large_text.py [TOKENIZER]
"""

import json
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from loaderbench.datasets.text.source import RandomText

USUAL = 100_000
MOST_SLOWER = 1.2
MOST_BYTES_A_DOCUMENT = 64  # the manifest holds two numbers for each, and copies them while it is saved
PREPARE = """
import sys, time, pathlib
from loaderbench.datasets import catalog
from loaderbench.datasets.text import tokenizer
tokenizer.load_tokenizer(tokenizer.read_definition(sys.argv[3]))
began = time.monotonic()
catalog.prepare("text", {"path": sys.argv[1], "tokenizer": sys.argv[3]}, "train", pathlib.Path(sys.argv[2]))
# Not ru_maxrss, which begins at the parent's.
print(time.monotonic() - began, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def prepare(documents: int, repeats: int, tokenizer: str) -> tuple[float, float]:
    """Microseconds a document and peak megabytes, with each document's text so many times over."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "corpus.jsonl")
        texts = RandomText(samples=USUAL // 10).documents("train", Path(folder)).read().records
        lines = [json.dumps({"text": text.decode() * repeats}) + "\n" for text in texts]
        with file.open("w") as stream:
            stream.writelines(islice(cycle(lines), documents))
        command = [sys.executable, "-P", "-c", PREPARE, file, folder, tokenizer]
        seconds, peak_kb = map(float, subprocess.check_output(command).split())
        each_us, peak_mb = 1e6 * seconds / documents, peak_kb / 1000
        print(
            f"{documents:>9,} documents, {file.stat().st_size / 1e6:5,.0f} MB: {each_us:5.1f} µs each, {peak_mb:.0f} MB"
        )
        return each_us, peak_mb


def main(tokenizer: str = "bytes") -> int:
    usual_us, usual_mb = sorted(prepare(USUAL, 1, tokenizer) for _ in range(3))[1]
    large_us, large_mb = prepare(10 * USUAL, 1, tokenizer)
    _, long_mb = prepare(USUAL, 10, tokenizer)
    growth = 1e6 * (large_mb - usual_mb) / (9 * USUAL)
    print(
        f"Ten times the documents: {large_us / usual_us:.2f}× the time for each, and {growth:.0f} bytes for each more"
    )
    print(f"Ten times the text in each: {long_mb / usual_mb:.2f}× the memory")
    return int(large_us > MOST_SLOWER * usual_us or growth > MOST_BYTES_A_DOCUMENT or long_mb > 1.2 * usual_mb)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
