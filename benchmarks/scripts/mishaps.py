"""A loader-bound training loop, for `stress_profile.py`. It says when it is under way, and may then go wrong."""

import os
import signal
import sys
import time
from pathlib import Path

from torch.utils.data import DataLoader

STEPS, MISHAP_AT = 150, 20


def slowly(ids: list[int]) -> list[int]:
    time.sleep(0.02)
    if ids[0] == 2 * (MISHAP_AT + 8) and sys.argv[1] == "lost_worker":
        os.kill(os.getpid(), signal.SIGKILL)
    return ids


for step, _ in enumerate(DataLoader(range(2 * STEPS), 2, num_workers=2, collate_fn=slowly)):
    if step == MISHAP_AT:
        Path("under_way").touch()
        if sys.argv[1] == "raises":
            raise ValueError("planted")
        if sys.argv[1] == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.002)
Path("finished").touch()
