"""Running real trials from a benchmark."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.console import console
from loaderbench.profile.analysis.summary import summarise
from loaderbench.profile.fields import Profile
from loaderbench.profile.run import run_command
from loaderbench.profile.session.collector import open_session
from loaderbench.results.columns import TrialRow
from loaderbench.results.folder import ResultFolder
from loaderbench.settings import RunOptions
from loaderbench.sweep.plan import in_rounds
from loaderbench.sweep.sweep import Sweep


@contextmanager
def trials() -> Iterator[Callable[[str], list[TrialRow]]]:
    """Yields a function that runs the sweep of some overrides, always afresh, and returns its rows."""
    groups = Groups()
    options = RunOptions(repeats=1, timeout_s=120, max_trials=10**4, out=None, data_dir=user_cache_path("loaderbench"))
    with Sweep(options) as sweep:

        def run(overrides: str) -> list[TrialRow]:
            configs, asked = expand(["gpus=0", "repeats=1", *overrides.split()], True, groups)
            console.quiet = True
            with tempfile.TemporaryDirectory() as out:
                rows = sweep.run(in_rounds("run", sweep.plan(configs), asked.repeats), ResultFolder(Path(out)))
            if wrong := [row["message"] for row in rows if row["status"] != "ok"]:
                raise RuntimeError(wrong[0])
            return rows

        yield run


def command(arguments: str, out: Path, **environment: str) -> float:
    """Runs loaderbench as a user would, and returns the seconds that it took."""
    began, program = time.monotonic(), Path(sys.executable).with_name("loaderbench")
    words = [program, *arguments.split(), "gpus=0", f"out={out}"]
    done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return time.monotonic() - began


def profiled(*words: object, race: bool = False) -> Profile:
    """What `loaderbench profile` finds, without its page."""
    with open_session(race=race) as session:
        if run_command(list(map(str, words)), session):
            raise RuntimeError(f"{words} failed")
        return summarise(session)


def sheet(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
