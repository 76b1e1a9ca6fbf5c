"""The scratch folder through which the script's processes and the profiler talk.

options.json              what the recorder is asked to do
control                   the flags that all processes share, and the recorder's first fault
KEY.loader, KEY.ring      a loader's `Facts`; its `Totals` and latest steps
KEY.WORKER.stages         a worker's `Stages`
journal                   what the job did to files, under `--steps` and `--try`
PID.status                a process's `Status`, while the job is being stopped
N.request, N.PID.reply    a turn of the race, or the end
"""

import json
import mmap
import os
import struct
import threading
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

FOLDER_VARIABLE = "LOADERBENCH_PROFILE"
READING, COLLATING = "read and decode", "collate"
Settings = dict[str, Any]  # the arguments of a DataLoader that are raced


@dataclass(frozen=True)
class Options:
    profiler_pid: int
    steps: int | None = None  # of the training loader, after which the script ends
    race: bool = False
    loader: str | None = None  # FILE:LINE of the training loader, where the user has named it
    backups: str | None = None  # the folder for the files that the script replaces before it trains


@dataclass
class Facts:
    """What is known of a loader in one process, beside its times."""

    created_at: str
    ordinal: int  # among the loaders of that line
    kind: str
    pid: int
    rank: int = 0
    made_by: str | None = None  # the library that made it on the script's behalf
    settings: Settings | None = None
    is_iterable: bool = False
    epoch_batches: int | None = None  # as its sampler declares
    longest_list: tuple[str, int] | None = None  # an attribute of the dataset, and its length
    torch_threads: int = 1
    in_background: bool = False  # read by another thread than the main one
    grad_enabled: bool = False
    builds_graph: bool = False  # a step trained: autograd recorded something, or a CUDA graph was replayed
    on_gpu: bool = False
    untimed_device: str | None = None  # the step runs on an accelerator whose own clock is not read
    blocking_copy: bool = False  # Accelerate waits for the GPU as it copies each batch
    uncounted: str | None = None  # what a batch looked like whose samples could not be counted
    same_order: bool = False  # its sampler shuffles by `set_epoch`, and all epochs of training had the same
    repeats: bool = False  # all workers deliver the same data
    unsharded: bool = False  # an iterable dataset in whose code no split by worker was found
    shared_file: str | None = None  # the dataset reads it through a handle that forked workers share
    shared_generator: str | None = None  # an attribute of the dataset, of which each worker gets the same copy
    memory_cache: str | None = None  # an attribute in which the dataset keeps the samples that it has loaded
    lacks_main_guard: bool = False  # a worker that is not forked would run the whole script again
    keeps_epoch: bool = False  # the dataset has a `set_epoch`, which persistent workers would not see

    def is_named(self, name: str) -> bool:
        return is_at(self.created_at, name)


def is_at(created_at: str, name: str) -> bool:
    return f"/{created_at}".endswith(f"/{name.removeprefix('./')}")


@dataclass(slots=True)
class Totals:
    """A step is timed with the wait before it. A loader's first step is left out, as is one whose end was not seen."""

    epochs: int = 0
    batches: int = 0
    samples: int = 0
    first_epoch_batches: int = 0
    first_epoch_ended: bool = False
    first_step_trained: bool = False
    first_start_s: float = 0.0
    timed_batches: int = 0
    timed_samples: int = 0
    wait_s: float = 0.0
    step_s: float = 0.0
    starts: int = 0  # of later epochs
    start_s: float = 0.0  # their part of `wait_s`
    copy_s: float = 0.0  # Accelerate's copies to the device, a part of `step_s`


class HostStep(NamedTuple):
    wall_s: float = 0.0
    busy_s: float = 0.0  # the main thread ran, or waited for a core
    others_s: float = 0.0  # CPU time of the other threads


class Step(NamedTuple):
    arrived: float  # on the monotonic clock, which all processes share
    wait_s: float
    step_s: float
    samples: int
    starts_epoch: bool
    trained: bool
    interrupted: bool  # the script also validated or saved in it
    host: HostStep = HostStep()  # only under `--steps` and `--try`


@dataclass
class Stages:
    """Of one worker and those that had its number before. The seconds are scaled up from the sampled batches."""

    pid: int
    batches: int = 0
    cpu_s: float = 0.0
    queued_s: float = 0.0  # ready to run, and waiting for a core
    seconds: dict[str, float] = field(default_factory=dict)


class Activity(IntEnum):
    """What a process that is being stopped still does."""

    IDLE = 0
    BUSY = 1  # a thread runs with no sign of a save, or has saved and now waits
    SAVING = 2  # such a thread has changed files, or Python would wait for it at exit
    WRITING = 3  # and it has one of them open


@dataclass(frozen=True)
class Status:
    """What a process tells the profiler as it stops."""

    key: str | None  # of its training loader
    obstacle: str | None  # to a race
    ranks_on_host: int  # as its launcher says, or 1
    at_last_step: bool
    held: str | None  # what it was about to do to a file, such as "overwrite /runs/last.pt"
    activity: int
    unfinished: list[str]  # the files that running threads have open
    exit_would_wait: bool  # a thread that saves is no daemon
    flushed: bool


class Flag(IntEnum):
    TRAINING = 0  # it has begun, so under `--try` the files from before the command are protected
    STOP_WANTED = 1  # by a process of the script's
    STOPPING = 2  # no thread takes another step. This flag and the following are the profiler's
    FLUSHING = 3  # no thread begins another file
    RACING = 4  # a process that starts from now on is the race's


class Control:
    """Shared memory that exists before the command starts, so that it still works when the disk is full."""

    _HELD_AT, _FAULT, _SIZE = slice(8, 16), 16, 1024

    def __init__(self, folder: Path, create: bool = False) -> None:
        self._memory = _mapped(folder / "control", self._SIZE if create else 0)

    def set(self, flag: Flag) -> None:
        self._memory[flag] = 1

    def is_set(self, flag: Flag) -> bool:
        return self._memory[flag] == 1

    def hold_step(self, began: float) -> None:
        """A rank was held in the step that began then, so what all ranks have saved since is incomplete."""
        self._memory[self._HELD_AT] = struct.pack("d", self.held_step() or began)

    def held_step(self) -> float:
        return float(struct.unpack("d", self._memory[self._HELD_AT])[0])

    def report(self, error: BaseException) -> None:
        if not self.fault():
            text = f"{type(error).__name__}: {error}".encode("ascii", "replace")[: self._SIZE - self._FAULT]
            self._memory[self._FAULT : self._FAULT + len(text)] = text

    def fault(self) -> str:
        return self._memory[self._FAULT :].rstrip(b"\0").decode("ascii")


_TOTALS, _STEP = struct.Struct("qqqq??dqqddqdd"), struct.Struct("dddq???ddd")
_CAPACITY = 8192  # steps. If they are read too late, the totals are still exact


class Ring:
    """Shared memory: writing costs no system call, and what was written outlives a process that is killed."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self._memory = _mapped(path, _TOTALS.size + _CAPACITY * _STEP.size if create else 0)

    def put_totals(self, t: Totals) -> None:
        # Packed apart, since `pack_into` first clears its target, which a reader could see.
        self._memory[: _TOTALS.size] = _TOTALS.pack(
            t.epochs, t.batches, t.samples, t.first_epoch_batches, t.first_epoch_ended, t.first_step_trained,
            t.first_start_s, t.timed_batches, t.timed_samples, t.wait_s, t.step_s, t.starts, t.start_s, t.copy_s,
        )  # fmt: skip

    def put_step(self, index: int, *step: float) -> None:
        _STEP.pack_into(self._memory, _offset(index), *step)

    def totals(self) -> Totals:
        return Totals(*_TOTALS.unpack(self._memory[: _TOTALS.size]))

    def steps(self, begin: int, end: int) -> list[Step]:
        rows = (_STEP.unpack_from(self._memory, _offset(index)) for index in range(max(begin, end - _CAPACITY), end))
        return [Step._make((*row[:-3], HostStep(*row[-3:]))) for row in rows]


def _mapped(path: Path, new_size: int) -> mmap.mmap:
    if new_size:  # written out, since a full disk under a sparse file would kill the job with SIGBUS
        path.write_bytes(bytes(new_size))
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _offset(index: int) -> int:
    return _TOTALS.size + index % _CAPACITY * _STEP.size


class Journal:
    """The last thing that the job did to each path, in any of its processes."""

    OWN = "own"  # it made the file or replaced all of it, so the contents are its own
    CHANGED = "changed"  # it added to an earlier file, or moved one here
    DELETED = "deleted"  # an earlier file
    TRANSIENT = "transient"  # its shared memory, a lock or a temporary folder, which its exit would have removed

    def __init__(self, folder: Path) -> None:
        self._path, self._read, self._lock = folder / "journal", 0, threading.Lock()
        self._entries: dict[str, str] = {}

    def add(self, path: str, state: str) -> None:
        with self._path.open("ab", buffering=0) as file:  # one write, so lines of several processes do not mix
            file.write(f"{json.dumps([path, state])}\n".encode())

    def entries(self) -> dict[str, str]:
        with self._lock, self._path.open("rb") as file:
            file.seek(self._read)
            for line in file:
                if line.endswith(b"\n"):
                    self._read += len(line)
                    self._entries.update([json.loads(line)])
        return self._entries


def write(path: Path, value: object) -> None:
    """A message appears whole or not at all."""
    temporary = path.with_name(f"{os.getpid()}-{threading.get_ident()}.tmp")
    temporary.write_text(json.dumps(value, default=vars), encoding="ascii")
    temporary.replace(path)


def read(path: Path) -> Any:
    """None until it has been written."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None


def put_stages(path: Path, stages: Stages) -> None:
    """In place, since replacing a file takes milliseconds on some file systems."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, json.dumps(vars(stages)).encode())
    finally:
        os.close(descriptor)


def get_stages(path: Path) -> Stages | None:
    """None until they have been written, or just while they are. The end of a longer text may follow them."""
    try:
        return Stages(**json.JSONDecoder().raw_decode(path.read_text(encoding="ascii"))[0])
    except (FileNotFoundError, TypeError, ValueError):
        return None
