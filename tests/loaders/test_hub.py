import subprocess
import sys
from pathlib import Path

import pytest

from libraries import require

# A transform that notes which process decoded each image.
NOTING = """
import os, torch

def make(work):
    def transform(image):
        if image.getbbox():  # and not the blank one by which the adapter sizes its buffer
            with open({notes!r}, "a") as notes:
                print(os.getpid(), file=notes)
        return torch.zeros(3, 16, 16)
    return transform
"""


def decoders(tmp_path, *overrides):
    require("hub")
    (tmp_path / "noting.py").write_text(NOTING.format(notes=str(tmp_path / "notes")))
    common = ["loader=hub", "transform=custom", "dataset.image_size=16", "batch_size=4", "repeats=1", "gpus=0"]
    places = f"transform.factory={tmp_path}/noting.py:make", f"out={tmp_path}/out", f"data_dir={tmp_path}/data"
    loaderbench = Path(sys.executable).with_name("loaderbench")
    done = subprocess.run([loaderbench, "run", *common, *places, *overrides], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return (tmp_path / "notes").read_text().split()


def test_each_rank_decodes_only_its_share(tmp_path):
    pids = decoders(tmp_path, "dataset.samples=24", "ranks=2", "workers=0", "protocol=epochs", "protocol.epochs=1")
    assert [pids.count(pid) for pid in set(pids)] == [12, 12]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /dev/shm")
def test_an_abandoned_shuffle_buffer_leaves_no_shared_memory(tmp_path):
    pids = decoders(tmp_path, "dataset.samples=200", "loader.shuffle_buffer=50", "protocol=cutoff")
    assert 50 < len(pids) < 200
    assert not [path for pid in set(pids) for path in Path("/dev/shm").glob(f"torch_{pid}_*")]
