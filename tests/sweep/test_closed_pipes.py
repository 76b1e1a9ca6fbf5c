"""`loaderbench … | head -1`: the reader is gone before anything is written."""

import os
import subprocess
from contextlib import ExitStack, redirect_stderr, redirect_stdout

import pytest

from commands import BIN, rows_of
from loaderbench.cli.main import COMMANDS


@pytest.fixture
def closed_pipe():
    def opened():
        reader, writer = os.pipe()
        os.close(reader)
        return stack.enter_context(os.fdopen(writer, "w", buffering=1))

    with ExitStack() as stack:
        yield opened


@pytest.mark.parametrize("arguments", ["--help", "loaders", "nonsense"])
def test_the_exit_status_is_the_commands_own(closed_pipe, arguments):
    done = subprocess.run([BIN / "loaderbench", arguments], stdout=closed_pipe(), stderr=closed_pipe())
    assert done.returncode == (2 if arguments == "nonsense" else 0)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_quietly(command, closed_pipe, name):
    with redirect_stdout(closed_pipe()), pytest.raises(SystemExit, match="0"):
        command(f"{name} --help")


def test_a_sweep_goes_on_to_its_report(command, closed_pipe, tmp_path):
    keys = "dataset.samples=16 dataset.image_size=8 batch_size=8 workers=0 gpus=0 protocol=epochs repeats=2"
    with redirect_stdout(closed_pipe()), redirect_stderr(closed_pipe()):
        done = command(f"run {keys} out=out")
    assert done.returncode == 0
    assert [row["status"] for row in rows_of(tmp_path / "out")] == ["ok", "ok"]
    assert (tmp_path / "out/report.html").exists()
