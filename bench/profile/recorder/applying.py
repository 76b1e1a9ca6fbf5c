"""`--apply`, inside the script: mends the loader that a plan is for, and refuses a job that trains on another."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.profile.fixes.plan import Plan
from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.channel import Control
from loaderbench.profile.recorder.early_stop import Stopper
from loaderbench.profile.recorder.guard import FileGuard

if TYPE_CHECKING:  # it needs torch
    from loaderbench.profile.fixes.mender import Mender

STATUS, MESSAGES = "applied", "fix-messages"  # files in the scratch folder


class Applier:
    """Each process that has met a loader writes PID.applied: what differs from the plan's dataset, if anything."""

    def __init__(self, control: Control, plan: Plan) -> None:
        self._control, self._plan = control, plan
        self._mender: Mender | None = None
        self._published: list[str] | None = None
        # Importing the fixes imports torch, which must wait until the script has set up its environment and done so.
        module = plan.loader.partition(":")[0]
        self.module = "torch" if module.startswith("torch.") else module

    def install(self, *_: object) -> None:
        from loaderbench.profile.fixes.mender import Mender

        self._mender = Mender(self._plan, partial(_tell, self._control.folder)).install()

    def publish(self) -> None:
        if self._mender and (differences := self._mender.differences) != self._published:
            self._published = differences
            channel.write(self._control.folder / f"{os.getpid()}.{STATUS}", differences)

    def before_backward(self) -> None:
        """Parks a job that begins to train without the plan's loader. An exception might have it save a checkpoint."""
        if self._published and not self._control.options.loader:
            stopper = Stopper(self._control, FileGuard(self._control.folder), lambda: None)
            stopper.start()
            stopper.park(is_loop=True)


def _tell(folder: Path, message: str) -> None:
    """At once, since the job may run for days, and again in the answer."""
    with suppress(OSError):
        os.write(2, f"loaderbench: {message}\n".encode())
        with (folder / MESSAGES).open("a", encoding="utf-8") as file:
            file.write(f"{message}\n")
