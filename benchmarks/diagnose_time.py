"""`diagnose` on 1,000 photographs that it has not seen, with and without a model, and then resumed.

Targets, on two cores: the finding within 45 s of the start, the end within 100 s, and no trial measured twice.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FINDING_S, END_S = 45, 100


def timed(keys: list[str]) -> tuple[float, float]:
    """Runs the command and shows its answer. Returns the seconds until its first line, and until its end."""
    began, program = time.monotonic(), Path(sys.executable).with_name("loaderbench")
    with subprocess.Popen([program, "diagnose", *keys], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        first = process.stdout.readline()
        finding_s = time.monotonic() - began
        print(first + process.stdout.read())
    if process.returncode or not first.startswith("This job is bound by"):
        raise RuntimeError(f"diagnose ended with status {process.returncode}")
    return finding_s, time.monotonic() - began


def records(out: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in out.rglob("trials/*.json")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?", help="a folder of photographs; by default they are generated")
    parser.add_argument("--models", default="none,emulated")
    arguments, missed = parser.parse_args(), False
    data = ["dataset=folder", f"dataset.path={arguments.photos}"] if arguments.photos else ["dataset=random_photos"]
    for model in arguments.models.split(","):
        with tempfile.TemporaryDirectory() as temporary:
            out = Path(temporary, "out")
            keys = [*data, "dataset.samples=1000", f"model={model}", f"out={out}", f"data_dir={temporary}/data"]
            (finding_s, end_s), before = timed(keys), records(out)
            print(f"model={model}: the finding after {finding_s:.0f} s, and the end after {end_s:.0f} s", flush=True)
            (_, again_s), after = timed(keys), records(out)
        is_kept = before.items() <= after.items()
        print(
            f"Resumed: {again_s:.0f} s, {len(after) - len(before)} new trials, the old {'kept' if is_kept else 'LOST'}"
        )
        missed |= finding_s > FINDING_S or end_s > END_S or not is_kept
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
