import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from commands import loaderbench, rows_of

PAGE = (Path(__file__).parents[2] / "docs" / "adapters.md").read_text()


@pytest.mark.slow
def test_the_adapter_in_the_docs_installs_and_conforms(tmp_path):
    files = re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL)
    assert sum(text.count("\n") for _, text in files) < 60
    (tmp_path / "source").mkdir()
    for name, text in files:
        (tmp_path / "source" / name).write_text(text)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path / "source"], check=True)

    command = [sys.executable, "-P", "-m", "loaderbench.conformance", "sqlite"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, capture_output=True, text=True
    )
    assert done.stdout == "sqlite conforms.\n", done.stderr
    assert done.stderr.count(": ok") >= 10

    (sweep,) = re.findall(r"^loaderbench (.*)", PAGE, re.MULTILINE)
    small = "gpus=0 dataset.samples=12 dataset.image_size=16 protocol=epochs repeats=1 out=out"
    assert loaderbench(f"{sweep} {small}", tmp_path, PYTHONPATH=str(tmp_path / "site")).returncode == 0
    assert sorted(row["loader"] for row in rows_of(tmp_path / "out")) == ["pytorch", "pytorch", "sqlite", "sqlite"]
