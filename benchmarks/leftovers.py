"""What a command leaves behind, for the stress benchmarks."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

MARK = "LOADERBENCH_STRESS"  # every process of the command inherits it


class Scene:
    """A folder in which loaderbench runs, in a process group of its own."""

    def __init__(self, root: Path) -> None:
        self.root, self._shared_memory = root, set(Path("/dev/shm").iterdir())
        (root / "tmp").mkdir()

    def start(self, *words: object) -> psutil.Popen:
        return psutil.Popen(
            [Path(sys.executable).with_name("loaderbench"), *map(str, words)],
            cwd=self.root,
            env=os.environ | {MARK: str(self.root), "TMPDIR": str(self.root / "tmp")},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def processes(self) -> list[psutil.Process]:
        everyone = psutil.process_iter(["environ"])
        return [process for process in everyone if (process.info["environ"] or {}).get(MARK) == str(self.root)]

    def files(self) -> list[Path]:
        temporary = [*self.root.glob("tmp/*"), *self.root.glob("out/**/*.tmp")]
        return [*set(Path("/dev/shm").iterdir()) - self._shared_memory, *temporary]

    def leftovers(self, files: bool = True) -> list[object]:
        """Orphans get some seconds: a DataLoader's workers look for their parent every five."""
        deadline = time.monotonic() + 12
        while (left := [*self.processes(), *(self.files() if files else [])]) and time.monotonic() < deadline:
            time.sleep(0.1)
        return left
