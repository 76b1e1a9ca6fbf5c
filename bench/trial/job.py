"""What passes between a sweep and a trial's processes. Their interpreters may differ, so it is all plain data."""

import os
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loaderbench.audit.resume import Leg
from loaderbench.datasets.location import Location, Origin
from loaderbench.datasets.modality import Footprint
from loaderbench.errors import Unavailable, Unsupported, UsageError
from loaderbench.results.columns import Cause, CodedWarning, Metrics
from loaderbench.settings import Config
from loaderbench.storage.access import StorageError
from loaderbench.storage.secrets import scrub
from loaderbench.timing.protocols import Method

THREADS_PER_WORKER = 1


@dataclass(frozen=True)
class Samples:
    """The prepared data that a configuration reads."""

    folder: Path
    fingerprint: str
    nbytes: int
    footprint: Footprint | None
    classes: tuple[int, ...] | None
    per_epoch: int
    unit: str
    origin: Origin | None = None  # where they lie, if `folder` has only their index


@dataclass(frozen=True)
class Data:
    """Those samples in a library's format, ready to be read."""

    samples: Samples
    location: Location
    files: tuple[str, ...]
    nbytes: int


@dataclass(frozen=True)
class TrialJob:
    config: Config
    data: Data | None  # None for a user's own loader
    method: Method
    seed: int  # differs between repeats
    leg: Leg | None = None  # of the resume audit


@dataclass(frozen=True)
class ConversionJob:
    config: Config
    prepared: Path
    folder: Path


@dataclass(frozen=True)
class Ranks:
    """Which of a trial's ranks run here. `rendezvous` is a key in torchrun's store, if the others run elsewhere."""

    size: int = 1
    here: tuple[int, ...] = (0,)
    rendezvous: str | None = None

    def on_this_host(self) -> int:
        return len(self.here) if self.rendezvous is None else int(os.environ["LOCAL_WORLD_SIZE"])


@dataclass(frozen=True, kw_only=True)
class Request:
    task: str  # names the function of `(job, context)` to call, as a factory is named
    job: bytes  # pickled, so that the server never opens it
    ranks: Ranks
    environment: Mapping[str, str]
    timeout_s: float
    watched: Path | None = None  # a folder whose growth counts as progress


@dataclass
class Outcome:
    status: str = "ok"
    message: str = ""
    metrics: Metrics = field(default_factory=Metrics)
    cause: Cause | None = None
    warnings: list[CodedWarning] = field(default_factory=list)
    breakdown: dict[str, dict[str, float]] = field(default_factory=dict)
    trace: dict[str, Any] | None = None
    predictions: Mapping[str, Any] | None = None
    spans: list[tuple[float, float]] = field(default_factory=list)  # the windows, on the host's monotonic clock
    log: str = ""  # what the processes printed; it reaches a file only once credentials are masked
    code: dict[str, str] = field(default_factory=dict)  # the hashes of the user's own files, by their paths
    window_bytes: int = 0  # of the payloads delivered in them; 0 if those are not a library's
    had_neighbours: bool = False  # it took turns, or ran while other trials held memory
    returned: Any = None  # what the resume audit needs for its next request; never recorded


# Libraries and the kernel give no error codes, so the cause is read from their messages, and only here.
_SIGNS: dict[Cause, str] = {
    "shared_memory": r"shared memory|bus error|SIGBUS|/dev/shm|</torch_",
    "open_files": r"too many open files|items of ancdata",
    "disk_full": r"no space left|quota exceeded",
    "out_of_memory": r"SIGKILL|signal: killed|out of memory|cannot allocate memory|MemoryError",
    "lost_connection": r"connection (closed|reset)|gloo.*connect|DistNetworkError",
}
_REMEDIES: dict[Cause | None, str] = {
    "shared_memory": (
        "Shared memory is probably too small: enlarge /dev/shm (docker run --shm-size), or lower workers or batch_size."
    ),
    "open_files": "The limit on open files is too low: raise it with `ulimit -n 65536`.",
    "disk_full": "A disk is full: free some space, or point data_dir and TMPDIR elsewhere.",
    "out_of_memory": "This usually means that memory ran out: lower workers, batch_size or loader.prefetch.",
}
_LONGEST = 400


def of_error(error: BaseException, prefix: str = "") -> Outcome:
    if isinstance(error, Unsupported | Unavailable):
        return Outcome("unsupported" if isinstance(error, Unsupported) else "unavailable", str(error))
    if isinstance(error, StorageError):
        return Outcome("failed", str(error), cause="storage")
    if isinstance(error, UsageError):
        return Outcome("failed", str(error))
    said = scrub(str(error))  # before the cut, which may leave too little of a secret to recognise
    lines = [line.strip() for line in said.splitlines() if line.strip()] or [""]
    # A worker's error comes wrapped in its whole traceback, whose last line is the cause.
    text = f"{type(error).__name__}: {lines[0]}" + (f" … {lines[-1]}" if len(lines) > 1 else "")
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"
    return _failure(prefix + text, f"{text} {error.__cause__ or ''}")


def of_lost_batch(log: str) -> Outcome | None:
    """A worker that cannot hand a batch over only prints why, and its loader then waits for ever."""
    if found := re.search(r'queues\.py", line \d+, in _feed\n(?: .*\n)*(.+)', log):
        return _failure(f"A worker could not hand over a batch: {found[1]}", found[1], "lost_batch")
    return None


def of_exit(who: str, code: int) -> Outcome:
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code} before it was done"
    return _failure(f"{who} {how}.", how, "crashed" if code < 0 else "exited")


def _failure(message: str, evidence: str, otherwise: Cause | None = None) -> Outcome:
    cause = next((cause for cause, sign in _SIGNS.items() if re.search(sign, evidence, re.IGNORECASE)), otherwise)
    if cause in _REMEDIES:
        message = f"{message.rstrip('.')}. {_REMEDIES[cause]}"
    return Outcome("failed", message, cause=cause)
