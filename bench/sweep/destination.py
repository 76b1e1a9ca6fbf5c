"""Where a sweep's results go."""

from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from loaderbench.datasets.errors import UsageError
from loaderbench.results.folder import ResultFolder, replacing
from loaderbench.results.machine import describe_machine

RESULTS = Path("results")


def check_destination(out: Path | None) -> None:
    if out and out.exists() and not out.is_dir():
        raise UsageError(f"out={out} is a file: name a folder.")
    if out and (out / "trials.csv").exists() and not (out / "trials").is_dir():
        raise UsageError(
            f"{out} has a trials.csv without the records behind it, which would be lost: choose another `out`."
        )


def open_destination(out: Path | None, command: str) -> ResultFolder:
    try:
        folder = ResultFolder(out or _new_dated_folder())
        (folder.path / "trials").mkdir(parents=True, exist_ok=True)
        folder.begin(command, describe_machine())
    except OSError as error:
        raise UsageError(f"Cannot write to {out or RESULTS} ({error.strerror}): set `out` to another folder.") from None
    if folder.path.parent == RESULTS.resolve() and folder.path.name != "latest":
        with suppress(OSError), replacing(RESULTS / "latest") as link:
            link.symlink_to(folder.path.name)
    return folder


def _new_dated_folder() -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for path in (RESULTS.resolve() / (f"{stamp}_{number}" if number else stamp) for number in count()):
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        if not path.exists():
            break
    raise UsageError(f"{RESULTS} is not a folder: set `out`.")
