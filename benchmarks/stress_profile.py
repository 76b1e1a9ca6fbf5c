"""`profile` of a script that crashes or is killed, and under Ctrl-C and kill -9, also in the middle of a race.

Targets: no process is left, running or frozen. While `profile` lives there is an answer, and no file is left; where it
alone is killed, a script that it was only watching runs to its end.
"""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from leftovers import Scene

SCRIPT = Path(__file__).resolve().with_name("scripts") / "mishaps.py"
BLOWS = {
    "Ctrl-C": lambda pid: os.killpg(pid, signal.SIGINT),
    "SIGTERM": lambda pid: os.kill(pid, signal.SIGTERM),
    "kill -9": lambda pid: os.kill(pid, signal.SIGKILL),
}
CASES = [
    *(("", mishap, None) for mishap in ("none", "raises", "killed", "lost_worker")),
    ("--steps 40", "none", None),
    *((options, "none", blow) for options in ("", "--try") for blow in BLOWS),
]


def problems(options: str, mishap: str, blow: str | None) -> list[object]:
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        scene = Scene(root)
        profile = scene.start("profile", "--out", "out", *options.split(), "--", sys.executable, SCRIPT, mishap)
        if blow:
            sign = "tmp/*/2.request" if options else "under_way"  # a race's third run
            while not any(root.glob(sign)) and profile.poll() is None:
                time.sleep(0.02)
            BLOWS[blow](profile.pid)
        profile.wait()
        found = scene.leftovers(files=blow != "kill -9")
        if blow == "kill -9":
            return found + ["the script did not finish"] * (not options and not (root / "finished").exists())
        answer = root / "out" / "profile.json"
        return found + ["no answer"] * (not answer.exists() or not json.loads(answer.read_text())["loaders"])


def main() -> int:
    missed = False
    for options, mishap, blow in CASES:
        found = problems(options, mishap, blow)
        print(f"profile {options:10} {blow or mishap:12} {found or 'ok'}", flush=True)
        missed |= bool(found)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
