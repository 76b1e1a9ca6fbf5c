"""Whether `profile --apply` gives what `--try` promised, and most of what a fix by hand gives."""

import argparse
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from loaderbench.datasets.image.sources.generated import RandomPhotos
from loaderbench.formatting import amount, factor
from loaderbench.processes import free_port
from loaderbench.profile.analysis.answer import gain_text
from loaderbench.profile.stored import read_profile

SCRIPTS, BIN = Path(__file__).resolve().with_name("scripts"), Path(sys.executable).parent
BY_HAND = ("imagenet", "resize_first", "frame", "arrays")
CASES = (*BY_HAND, "no_workers", "trainer", "spawn", "ranks", "a_tenth_fits")
OF_HAND, OF_PROMISE, ANSWER_S, ROUNDS = 0.8, 0.2, 90, 2


def write_data(folder: Path, sources: list[Path]) -> None:
    if sources:
        pictures = [Image.open(each).convert("RGB") for each in sources[:64]]
    else:
        source = RandomPhotos()
        pictures = [Image.open(io.BytesIO(source.generate(n, np.random.default_rng(n)).image)) for n in range(64)]
    for name, count, side in (("photos", 992, 0), ("large", 248, 2000)):
        (place := folder / name / "class").mkdir(parents=True)
        for number, picture in enumerate(pictures):
            (ImageOps.contain(picture, (side, side)) if side else picture).save(place / f"{number}.jpg", quality=90)
        for number in range(len(pictures), count):
            (place / f"{number}.jpg").write_bytes((place / f"{number % len(pictures)}.jpg").read_bytes())
    (folder / "volumes").mkdir()
    np.savez_compressed(
        scan := io.BytesIO(), scan=np.random.default_rng(0).integers(300, size=(96,) * 3, dtype="int16")
    )
    for number in range(96):
        (folder / "volumes" / f"{number}.npz").write_bytes(scan.getvalue())


def command_of(case: str, folder: Path) -> list[object]:
    if case == "trainer":  # needs `make build/frameworks`
        return [SCRIPTS.parents[1] / "build" / "frameworks" / "bin" / "python", SCRIPTS / "tokenising.py"]
    script = [SCRIPTS / "pipelines.py", case if case in (*BY_HAND, "no_workers") else "resize_first", folder]
    if case == "ranks":
        address = "--master-addr", "127.0.0.1", "--master-port", free_port()
        return [BIN / "torchrun", "--nproc-per-node", 2, *address, *script]
    return [sys.executable, *script, *["spawn"] * (case == "spawn")]


def run(*words: object) -> str:
    contained = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(list(map(str, words)), env=os.environ | contained, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def holds(case: str, folder: Path) -> bool:
    script, tried, began = command_of(case, folder), folder / case, time.monotonic()
    memory = ["--memory", "7MB"] * (case == "a_tenth_fits")
    run(BIN / "loaderbench", "profile", "--try", *memory, "--out", tried, "--", *script)
    seconds, profile = time.monotonic() - began, read_profile(tried)
    if not profile.advice:
        print(f"{case}: no advice after {seconds:.0f} s", flush=True)
        return case == "a_tenth_fits" and seconds <= ANSWER_S  # there is little to gain
    applying = [BIN / "loaderbench", "profile", "--apply", tried, "--out", folder / "applied", "--"]
    commands = {"as written": script, "applied": [*applying, *script]}
    commands |= {"by hand": [*script, "by_hand"]} if case in BY_HAND else {}
    runs = defaultdict(list)
    for name, words in itertools.chain(*(list(commands.items())[:: (-1) ** turn] for turn in range(ROUNDS))):
        runs[name].append(float(run(*words).split()[-1]))
    speed = {name: statistics.geometric_mean(speeds) for name, speeds in runs.items()}
    advice, gain = profile.advice[0], speed["applied"] / speed["as written"]
    error, of_hand = gain / advice.gain - 1, speed["applied"] / speed.get("by hand", speed["applied"])
    print(f"{case}: after {seconds:.0f} s (target {ANSWER_S}): {advice.change}. {' '.join(advice.effects)}")
    print("  samples/s: " + ", ".join(f"{name} {' and '.join(map(amount, each))}" for name, each in runs.items()))
    hand = f"; {of_hand:.0%} of the gain by hand (target {OF_HAND:.0%})" * (case in BY_HAND)
    print(
        f"  promised {gain_text(advice)}, gave {factor(gain)}×: {error:+.0%} (target {OF_PROMISE:.0%}){hand}",
        flush=True,
    )
    return abs(error) <= OF_PROMISE and of_hand >= OF_HAND and seconds <= ANSWER_S


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: the first four")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs to use instead of generated ones")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch), sorted(arguments.photos.rglob("*.jpg")) if arguments.photos else [])
        results = [holds(case, Path(scratch)) for case in arguments.cases or BY_HAND]
    sys.exit(int(not all(results)))
