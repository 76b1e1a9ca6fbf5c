"""The scratch folder through which the script's processes and the profiler talk, and the messages in it.

options.json              `RecorderOptions`
control                   `Control`: flags that all processes share, and the recorder's first error
KEY.loader                `LoaderFacts` of one loader in one process
KEY.ring                  its `Totals`, and a ring buffer of its latest `StepRecord`s
KEY.WORKER.times          `LoadTimes` of one of its workers
PID-TIME.samples          `ProcessSamples`: the stacks that were sampled in one process
journal                   `Journal`: what the job did to files, under `--steps` and `--try`
PID.status                `StopStatus` of a process, while the job is being stopped
PID.applied, fix-messages what `--apply` has done, as `applying.py` describes
N.request, N.PID.reply    one run of the race and its `TimedRun`; an empty request asks the process to clean up
"""

import json
import math
import mmap
import os
import struct
import threading
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
FOLDER_VARIABLE = "LOADERBENCH_PROFILE"
READING, COLLATING = "read and decode", "collate"  # the two stages that are not transforms
BLOCKING_CALLS = ("sleep", "read", "readinto", "readline", "pread", "recv", "recv_into", "open", "stat", "select")
DataLoaderArgs = dict[str, Any]  # the arguments that a race varies, such as num_workers


@dataclass(frozen=True)
class RecorderOptions:
    profiler_pid: int
    steps: int | None = None  # stop the script after so many batches of its training loader
    race: bool = False
    loader: str | None = None  # FILE:LINE or FILE:FUNCTION of the training loader, if the user has named it
    backups: str | None = None  # the folder for copies of the files that the script replaces before it trains
    memory_mb: float | None = None  # the most that a fix may keep, if the user has said so
    plan: dict[str, Any] | None = None  # the fields of the `Plan` that `--apply` applies


@dataclass
class LoaderFacts:
    """What is known of a loader in one process, apart from its times."""

    created_at: str  # FILE:LINE
    ordinal: int  # among the loaders that this line makes
    kind: str  # its class's name
    pid: int
    rank: int = 0
    made_by: str | None = None  # the library that made it on the script's behalf
    settings: DataLoaderArgs | None = None  # None if it is not a DataLoader
    has_own_iter: bool = False  # a subclass overrides DataLoader's `__iter__`
    is_iterable: bool = False  # its dataset is an IterableDataset
    epoch_batches: int | None = None  # as its sampler declares
    longest_list: tuple[str, int] | None = None  # an attribute of the dataset, and its length
    torch_threads: int = 1
    in_background: bool = False  # read by another thread than the main one
    grad_enabled: bool = False
    trains: bool = False  # in one of its steps autograd recorded something, or a CUDA graph was replayed
    on_gpu: bool = False
    untimed_device: str | None = None  # the step runs on an accelerator whose own clock is not read
    blocking_copy: bool = False  # Accelerate waits for the GPU as it copies each batch
    uncounted: str | None = None  # the shape of a batch whose samples could not be counted
    same_order: bool = False  # its sampler shuffles by `set_epoch`, and the epoch never changed
    repeats: bool = False  # all workers deliver the same data
    unsharded: bool = False  # no split by worker was found in the code of its iterable dataset
    shared_file: str | None = None  # the dataset reads this through a handle that forked workers share
    shared_generator: str | None = None  # the dataset's random generator, of which each worker gets the same copy
    memory_cache: str | None = None  # an attribute in which the dataset keeps the samples that it has loaded
    lacks_main_guard: bool = False  # a worker that is not forked would run the whole script again
    has_set_epoch: bool = False  # the dataset has a `set_epoch`, which persistent workers would not see
    own_files: list[str] = field(default_factory=list)  # the script's modules, in which its transforms may be made
    sources: dict[str, Any] = field(default_factory=dict)  # a `SettingSource` for each setting that has a known one
    named_as: str | None = None  # FILE:FUNCTION, if it is the calls of the function that `--loader` names

    def is_named(self, name: str) -> bool:
        """A function's calls under `no_grad` are validation's, unless their steps train."""
        return is_at(self.created_at, name) or (self.named_as == name and (self.grad_enabled or self.trains))


def is_at(created_at: str, name: str) -> bool:
    """Whether the user's FILE:LINE means this place. Leading folders may be left out."""
    return f"/{created_at}".endswith(f"/{name.removeprefix('./')}")


@dataclass(slots=True)
class Totals:
    """Sums over a loader's batches. The times leave out its first step, and any step whose end was not seen."""

    epochs: int = 0
    batches: int = 0
    samples: int = 0
    first_epoch_batches: int = 0
    first_epoch_ended: bool = False
    first_step_trained: bool = False
    first_start_s: float = 0.0  # the wait for the very first batch
    timed_batches: int = 0
    timed_samples: int = 0
    wait_s: float = 0.0
    step_s: float = 0.0
    starts: int = 0  # of epochs after the first
    start_s: float = 0.0  # their part of `wait_s`
    copy_s: float = 0.0  # Accelerate's copies to the device, a part of `step_s`


class HostTimes(NamedTuple):
    """How a step used the host's cores."""

    wall_s: float = 0.0
    busy_s: float = 0.0  # the training thread ran, or waited for a core
    others_s: float = 0.0  # CPU time of the other threads
    queued_s: float = 0.0  # the part of `busy_s` in which it waited for a core


class StepRecord(NamedTuple):
    """A step, and the wait for its batch."""

    arrived: float  # on the monotonic clock, which all processes share
    wait_s: float
    step_s: float
    samples: int
    starts_epoch: bool
    trained: bool
    interrupted: bool  # the script also validated or saved in it
    host: HostTimes = HostTimes()  # measured only under `--steps` and `--try`


@dataclass
class BatchFacts:
    """What the making of one batch took."""

    dataset: str  # its class's name
    samples: int = 0  # 0 if the dataset yields whole batches
    decoder: str | None = None
    decoded_values: int = 0
    decoded_bytes: int = 0
    read_bytes: int | None = None
    files: int = 0
    folder: str | None = None  # of one of those files
    native_threads: int = 0
    batch_values: int = 0
    batch_bytes: int = 0
    float64_bytes: int = 0


class Skid(NamedTuple):
    """An operator whose samples land on another line, or with an empty `landing_file` outside the user's code."""

    file: str
    line: int
    function: str
    landing_file: str
    landing_line: int
    share: float  # of the batch's CPU time


@dataclass
class LoadTimes:
    """Loading time of one worker number, across restarts. The seconds are scaled up from the timed batches."""

    pid: int
    batches: int = 0
    wall_s: float = 0.0
    cpu_s: float = 0.0
    queued_s: float = 0.0  # ready to run, and waiting for a core
    squares: float = 0.0  # of the batches' times
    transforms: list[str] = field(default_factory=list)  # in the dataset's Composes, also if no sample met them
    probes: list[dict[str, Any]] = field(default_factory=list)  # `BatchFacts`
    skids: list[list[Skid]] = field(default_factory=list)  # for each traced batch


class Role(IntEnum):
    """What a sampled thread was doing."""

    # Making batches:
    FETCH = 1  # in torch's fetcher, which runs the dataset and the collate function
    FIRST_FETCH = 2  # the same for a worker's first batch, which may open files or fill a buffer
    NEXT = 3  # elsewhere in a loader's `iter()` or `next()`
    PRODUCER = 4  # in another thread or process that hands on its results
    # The training loop. These add up to its time:
    METERED = 5  # in a loader's `iter()` or `next()`
    WAIT = 6  # elsewhere on the way to its next batch
    STEP = 7  # other work than the model's
    MODEL = 8
    DEVICE = 9  # waiting for the GPU
    PAUSE = 10
    FUNCTION = 11  # STEP once more, by the function that the loop has called
    # A script that has shown neither a batch nor a backward pass:
    UNKNOWN = 12  # all its time
    CALLED_IN_LOOP = 13


class Kind(IntEnum):
    CPU = 0
    WAITING = 1
    DELEGATED = 2  # it waits while native threads compute for it


class Site(NamedTuple):
    """All that is kept of a sampled stack. `file` is empty if only torch or the standard library was running."""

    role: Role
    key: str = ""  # of the loader
    file: str = ""
    line: int = 0
    function: str = ""
    entry: str = ""  # the library function that this line has called
    leaf: str = ""  # the innermost one
    stage: str = ""
    kind: Kind = Kind.CPU
    is_handover: bool = False  # at a queue, a pipe or a lock
    fetched_at: str = ""  # for a WAIT, FILE:LINE at which the loop asks for its batch


SiteSums = dict[Site, tuple[float, int]]  # the seconds, and the number of samples


def add_samples(sums: SiteSums, site: Site, seconds: float, count: int = 1) -> None:
    before_s, before = sums.get(site, (0.0, 0))
    sums[site] = before_s + seconds, before + count


@dataclass
class LoopTimes:
    """A process's training loop after its warm-up. A step lasts from one backward pass to the next."""

    rank: int = 0
    on_gpu: bool = False
    passes: int = 0  # with those of the warm-up
    steps: int = 0
    ended: float = 0.0
    # After equal numbers of steps, from the first one's start on: the time, and the seconds waited for data so far.
    marks: list[tuple[float, float]] = field(default_factory=list)


@dataclass
class ProcessSamples:
    pid: int
    parent: int
    sites: list[tuple[Site, float, int]]  # with the seconds, and the number of samples
    transforms: dict[str, list[str]]  # by a loader's key, the names of all that were seen in its Compose
    loop: dict[str, Any]  # `LoopTimes`


class Activity(IntEnum):
    """How likely it is that a process that is being stopped is still saving."""

    IDLE = 0
    BUSY = 1  # a thread runs with no sign of a save, or has saved and now waits
    SAVING = 2  # a running thread has changed files, or is one that Python would join at exit
    WRITING = 3  # a running thread still has a file open that it changed


@dataclass(frozen=True)
class StopStatus:
    """What a process tells the profiler as it stops."""

    key: str | None  # of its training loader
    ranks_on_host: int  # as its launcher says, or 1
    at_last_step: bool
    blocked_op: str | None  # what it was kept from doing, such as "overwrite /runs/last.pt"
    activity: int
    unfinished: list[str]  # the files that running threads have open for writing
    exit_would_wait: bool  # a saving thread is not a daemon
    flushed: bool


@dataclass(frozen=True)
class StepModel:
    """The script's training step for each batch, as the race emulates it."""

    host_s: float
    busy_s: float  # the part of `host_s` that needs a core
    is_parallel: bool = False  # it computes on all of torch's threads
    device_s: float = 0.0
    burst: int = 1  # batches that are fetched at once, as for gradient accumulation

    @property
    def seconds(self) -> float:
        return max(self.host_s, self.device_s)


@dataclass(frozen=True)
class TimedRun:
    """The result of one short epoch of the race."""

    batch_s: float = math.nan  # a whole epoch's time for each batch, including its start and its end
    step_s: float = math.nan  # the emulated step with no loader beside it; only the first run measures it
    knows_epoch: bool = False  # False if the epoch's length is unknown: `batch_s` is then the steady pace
    error: str | None = None
    different_samples: bool = False  # the error is that these settings change the data
    would_write: bool = False  # the error is that the dataset tried to write a file


class Flag(IntEnum):
    # Set by the script's processes:
    TRAINING = 0  # training has begun, so `--try` protects the pre-existing files from here on
    STOP_WANTED = 1
    # Set by the profiler, in this order:
    STOPPING = 2  # no thread may take another step
    FLUSHING = 3  # no thread may begin another file
    RACING = 4  # any process that starts from here on belongs to the race
    # Set by the script's processes, also if they are only watched:
    BATCHES = 5  # a batch or a backward pass has been seen, so the job is no longer preparing its data


class Control:
    """What all processes of one profile share: the scratch folder, the options, and flags in shared memory.

    The profiler sets the folder up by giving the options. That allocates the flags, so they work on a full disk too.
    """

    _BLOCKED_STEP, _ERROR, _SIZE = slice(8, 16), 16, 1024  # offsets, after the flags

    def __init__(self, folder: Path, options: RecorderOptions | None = None) -> None:
        self._memory = _mapped(folder / "control", self._SIZE if options else 0)
        if options:
            (folder / "journal").touch()
            write(folder / "options.json", options)
        self.folder, self.options = folder, RecorderOptions(**read(folder / "options.json"))

    def set(self, flag: Flag) -> None:
        self._memory[flag] = 1

    def is_set(self, flag: Flag) -> bool:
        return self._memory[flag] == 1

    def mark_blocked_step(self, began: float) -> None:
        """A rank was blocked in the step that began then, so what any rank has saved since is a partial checkpoint."""
        self._memory[self._BLOCKED_STEP] = struct.pack("d", self.blocked_step_began() or began)

    def blocked_step_began(self) -> float:
        """0 if no rank was blocked."""
        return float(struct.unpack("d", self._memory[self._BLOCKED_STEP])[0])

    def report(self, error: BaseException) -> None:
        """Keeps the first error of the recorder's own."""
        if not self.error():
            text = f"{type(error).__name__}: {error}".encode("ascii", "replace")[: self._SIZE - self._ERROR]
            self._memory[self._ERROR : self._ERROR + len(text)] = text

    def error(self) -> str:
        return self._memory[self._ERROR :].rstrip(b"\0").decode("ascii")


_TOTALS, _STEP = struct.Struct("qqqq??dqqddqdd"), struct.Struct("dddq???dddd")
_CAPACITY = 8192  # steps. If the profiler reads too late it misses some, but the totals stay exact


class StepRing:
    """A loader's totals and latest steps in shared memory: writing costs no system call, and survives `kill -9`."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self._memory = _mapped(path, _TOTALS.size + _CAPACITY * _STEP.size if create else 0)

    def put_totals(self, t: Totals) -> None:
        # Not `pack_into`, which first zeroes its target: a reader could see that.
        self._memory[: _TOTALS.size] = _TOTALS.pack(
            t.epochs, t.batches, t.samples, t.first_epoch_batches, t.first_epoch_ended, t.first_step_trained,
            t.first_start_s, t.timed_batches, t.timed_samples, t.wait_s, t.step_s, t.starts, t.start_s, t.copy_s,
        )  # fmt: skip

    def put_step(self, index: int, *step: float) -> None:
        _STEP.pack_into(self._memory, _offset(index), *step)

    def totals(self) -> Totals:
        return Totals(*_TOTALS.unpack(self._memory[: _TOTALS.size]))

    def steps(self, begin: int, end: int) -> list[StepRecord]:
        rows = (_STEP.unpack_from(self._memory, _offset(index)) for index in range(max(begin, end - _CAPACITY), end))
        return [StepRecord._make((*row[:-4], HostTimes(*row[-4:]))) for row in rows]


def _mapped(path: Path, new_size: int) -> mmap.mmap:
    if new_size:  # not a sparse file: on a full disk, touching its pages would kill the job with SIGBUS
        path.write_bytes(bytes(new_size))
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _offset(index: int) -> int:
    return _TOTALS.size + index % _CAPACITY * _STEP.size


class Journal:
    """The last thing that the job did to each path, in any of its processes."""

    OWN = "own"  # the job created the file or replaced all of it
    CHANGED = "changed"  # it added to a pre-existing file, or moved one here
    DELETED = "deleted"  # it deleted a pre-existing file
    TRANSIENT = "transient"  # shared memory, a lock or a temporary folder, which a normal exit would remove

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
    """Writes a message atomically, as JSON."""
    temporary = path.with_name(f"{os.getpid()}-{threading.get_ident()}.tmp")
    temporary.write_text(json.dumps(value, default=vars), encoding="ascii")
    temporary.replace(path)


def read(path: Path) -> Any:
    """A message, or None if it has not been written yet."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None


def put_in_place(path: Path, message: object) -> None:
    """Writes in place, since this runs in workers and replacing a file takes milliseconds on some file systems."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, json.dumps(vars(message)).encode())
    finally:
        os.close(descriptor)


def get_in_place(path: Path, kind: type[T]) -> T | None:
    """None before the first write, or in the middle of one."""
    try:  # `raw_decode` ignores the tail of a longer text that was there before
        return kind(**json.JSONDecoder().raw_decode(path.read_text(encoding="ascii"))[0])
    except (FileNotFoundError, TypeError, ValueError):
        return None
