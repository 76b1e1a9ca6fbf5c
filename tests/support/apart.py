"""Tries an adapter in a contained process of its own, so that pytest never imports the library."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from libraries import require
from loaderbench.loaders.registry import find_adapter


@contextmanager
def process_for(name):
    """Yields `call(function, *arguments)`. The function must come from a module in this folder."""
    require(name)
    package = find_adapter(name).package
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, initializer=_contain, initargs=(package.environment,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result(timeout=300)


def _contain(environment):
    os.environ.update(environment)
    root = Path(__file__).resolve().parents[2]
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root]
    multiprocessing.set_start_method(None, force=True)  # the platform's own, as in a trial
