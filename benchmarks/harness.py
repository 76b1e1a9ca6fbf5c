"""Running real trials from a benchmark."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets.progress import console
from loaderbench.results.folder import ResultFolder
from loaderbench.settings import RunOptions
from loaderbench.sweep.plan import in_rounds
from loaderbench.sweep.records import Row
from loaderbench.sweep.sweep import Sweep


@contextmanager
def trials() -> Iterator[Callable[[str], list[Row]]]:
    """Yields a function that runs the sweep of some overrides, always afresh, and returns its rows."""
    groups = Groups()
    options = RunOptions(repeats=1, timeout_s=120, max_trials=10**4, out=None, data_dir=user_cache_path("loaderbench"))
    with Sweep(options) as sweep:

        def run(overrides: str) -> list[Row]:
            configs, asked = expand(["gpus=0", "repeats=1", *overrides.split()], True, groups)
            console.quiet = True
            with tempfile.TemporaryDirectory() as out:
                rows = sweep.run(in_rounds("run", sweep.plan(configs), asked.repeats), ResultFolder(Path(out)))
            if wrong := [row["message"] for row in rows if row["status"] != "ok"]:
                raise RuntimeError(wrong[0])
            return rows

        yield run
