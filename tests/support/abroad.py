"""Calling a test's function in the interpreter of a library, contained as a trial would be."""

import os
import pickle
import subprocess
from pathlib import Path

from libraries import require
from loaderbench.loaders.registry import find_adapter
from loaderbench.trial.containment import contained

CALL = "import pickle, runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](*pickle.load(sys.stdin.buffer))"


def call(name, function, *arguments):
    variables = contained(find_adapter(name).package, None) | {"PYTHONPATH": str(Path(__file__).parent)}
    return subprocess.run(
        [require(name).python, "-P", "-c", CALL, function.__code__.co_filename, function.__name__],
        input=pickle.dumps(arguments),
        env=os.environ | variables,
        capture_output=True,
        timeout=240,
    )
