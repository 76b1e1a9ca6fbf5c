"""`Profile`, whose fields are those of profile.json and keep their names. None stands for what is not known."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loaderbench.profile.recorder.channel import DataLoaderArgs

SCHEMA_VERSION = 1
NOTABLE = 0.05  # the share of the time from which waiting makes the loader the bottleneck
# With a finding of one of these codes, no further worker is advised.
WRONG_WITH_WORKERS = ("repeated_data", "unsharded_stream", "shared_file", "different_samples")
LOOP = "loop"  # the `kind` of a loader that is known only by the line at which the training loop waits for it
_OTHERS_SHARE, _IDLE_SHARE, _FULL_SHARE = 0.2, 0.2, 0.85  # of the cores
_LEAST_CPU_SHARE = 0.125  # of a worker's time, so that no more than 8 are advised for a core


class TimelineSpan(NamedTuple):
    """Some steps in a row. `from_s` and `to_s` count from the command's start."""

    from_s: float
    to_s: float
    wait_s: float
    step_s: float

    def then(self, later: "TimelineSpan") -> "TimelineSpan":
        return TimelineSpan(self.from_s, later.to_s, self.wait_s + later.wait_s, self.step_s + later.step_s)


@dataclass(frozen=True)
class WorkerProfile:
    worker: int
    memory_mb: list[tuple[float, float]]  # seconds since the command's start, and private memory
    growth_mb: float  # the most that one process with this number gained and kept


@dataclass(frozen=True)
class SlowLine:
    """A line of source, and the time that is spent in it and in the libraries that it calls."""

    file: str
    line: int
    function: str  # such as Patches.__getitem__
    code: str  # without long string literals, which may be secrets
    calls: str | None  # the library function beneath it, such as zlib.decompress
    share: float  # of a loader's loading time, or for `step_lines` of the training loop's whole time
    kind: str  # cpu or waiting
    stage: str | None = None  # the key of `stages` in which most of its time is spent
    context: list[str] = field(default_factory=list)  # the source around it, also without long strings
    context_from: int = 0  # the number of the first line of `context`


@dataclass(frozen=True)
class LoopFunction:
    """A function that the training loop calls, where no loader was seen. `--loader FILE:FUNCTION` can name it."""

    file: str
    function: str
    share: float  # of the loop's whole time


@dataclass(frozen=True)
class LoadingFacts:
    """What explains a loader's cost, from some of its batches."""

    # For each sample:
    decoded_bytes: float | None = None  # that Pillow, NumPy, OpenCV or soundfile produced
    used_bytes: float | None = None  # the values in the batch, at the decoded values' size
    decoder: str | None = None  # which of those libraries: PIL, numpy, cv2 or soundfile
    read_bytes: float | None = None  # through system calls, so without memory maps
    files_opened: float | None = None
    open_ms: float | None = None  # for each file
    file_system: str | None = None  # such as ext4 or nfs4
    # For each worker:
    native_threads: int | None = None  # that libraries started, and that compute
    thread_library: str | None = None
    # For each batch:
    batch_bytes: float | None = None
    float64_share: float | None = None  # of `batch_bytes`
    load_spread: float | None = None  # the standard deviation of the loading times, over their mean


@dataclass(frozen=True)
class LoaderProfile:
    """One loader on one rank. Rates and shares leave out its warm-up, which a job pays for once."""

    created_at: str  # FILE:LINE
    name: str  # the same, with a number if that line makes several loaders
    rank: int
    kind: str
    is_training: bool
    settings: DataLoaderArgs | None
    device: str  # whose waits these are: cpu or cuda
    untimed_device: str | None  # such as mps: the step runs there, but the times are the host's
    epochs: int
    batches: int
    samples: int | None
    samples_per_s: float | None
    batches_per_s: float | None
    wait_share: float | None
    start_share: float | None  # the part of `wait_share` at the starts of epochs
    pause_share: float | None  # validation and saving between two of its batches
    step_ms: float | None
    epoch_start_s: float  # the mean of the later epochs' starts, or the first's if there is no other
    epoch_starts_s: list[float]
    wait_p50_ms: float | None
    wait_p99_ms: float | None
    wait_max_ms: float | None
    load_ms: float | None  # the time that one worker takes for a batch
    load_cpu_share: float | None  # the share of `load_ms` in which the worker computes
    load_queued_share: float | None  # and in which it waits for a core. In the rest it waits for storage
    stages: dict[str, float]  # their shares of `load_ms`, the largest first
    workers: list[WorkerProfile]
    timeline: list[TimelineSpan]
    first_epoch_batches: int | None = None
    can_race: bool = False  # it is a plain DataLoader, which the loop's own thread reads
    is_sampled: bool = False  # no meter saw the loop's waits, so they are estimated from samples of its stack
    lines: list[SlowLine] = field(default_factory=list)  # slowest first
    facts: LoadingFacts = field(default_factory=LoadingFacts)

    @property
    def num_workers(self) -> int:
        return int((self.settings or {}).get("num_workers", 0))


@dataclass
class JobResources:
    """What the job used of the machine."""

    cores: int
    memory_limit_mb: float
    # Medians, while loaders ran:
    cores_busy: float | None = None
    others_share: float | None = None  # of the job's cores, taken by other programs
    idle_share: float | None = None
    # Peaks:
    threads: int = 0
    shared_memory_mb: float | None = None  # of all programs on this machine
    shared_memory_limit_mb: float | None = None
    open_files: int = 0  # of the process that is nearest to its limit
    open_files_limit: int | None = None

    @property
    def is_host_busy(self) -> bool:
        """Whether other programs took a good part of the cores, and left few idle."""
        return (self.others_share or 0) >= _OTHERS_SHARE and (self.idle_share or 0) <= _IDLE_SHARE

    @property
    def are_cores_full(self) -> bool:
        """Whether the job itself kept its cores busy."""
        return (self.cores_busy or 0) >= _FULL_SHARE * self.cores


def useful_workers(cores: float, cpu_share: float | None, queued_share: float | None) -> int:
    """How many workers one rank's cores can keep running, given `load_cpu_share` and `load_queued_share`.

    A worker needs no core while it waits for storage. Time spent waiting for a core must not be mistaken for that.
    """
    needs_core = (cpu_share or 1) / max(1 - (queued_share or 0), 1e-3)
    return max(1, round(cores / min(1.0, max(needs_core, _LEAST_CPU_SHARE))))


@dataclass(frozen=True)
class JobFiles:
    """What the job did to files. Paths within the command's folder are relative to it."""

    written: list[str]  # the first thousand
    written_count: int
    deleted: list[str]  # of those from before the command
    backups: str | None  # the folder with the earlier versions of what was replaced before training began
    stopped_before: str | None  # what the script was about to do to a file from before the command


@dataclass(frozen=True)
class ProfileFinding:
    code: str
    loader: str | None  # its name, or None for the machine
    figure: str  # a sentence on what was measured
    remedy: str


@dataclass(frozen=True)
class Advice:
    """A change that won the race. `gain`, `low` and `high` are factors on the speed: 1.5 is 50% faster."""

    change: str
    created_at: str
    gain: float
    low: float | None
    high: float | None
    kind: str = "setting"  # or pipeline, if it takes `--apply` or fix.py
    changes_data: bool = False
    pixel_difference: float | None = None  # the mean against the script's own pictures, in 255ths
    memory_mb: float | None = None  # that it keeps
    kept_share: float | None = None  # of the dataset, which is all that fits
    instruction: str = ""  # `change` with where to make it, as a sentence without its full stop
    from_second_epoch: bool = False
    effects: list[str] = field(default_factory=list)  # sentences on what else it changes, and what it does not
    plan: dict[str, Any] | None = None  # for `--apply`


@dataclass(frozen=True)
class AppliedAdvice:
    """What `--apply` did. `gain` is over the script's speed in the race, and so not from paired rounds."""

    change: str
    promised: float
    gain: float | None  # None if the job ended too soon
    messages: list[str]  # on what was given up as the job ran


@dataclass(frozen=True)
class Attempt:
    """A change that the race tried."""

    change: str
    gain: float | None  # in a single run
    error: str | None


@dataclass(frozen=True)
class RaceSummary:
    step_ms: float
    most_gain: float  # that a loader which cost nothing would give: the upper end of its interval
    loading_share: float  # of an epoch with the script's settings: waits, its start, and cores taken from the step
    includes_epoch_starts: bool
    tried: list[Attempt]
    cut_short: str | None  # why the race did not finish
    batches_per_s: float | None = None  # of the script as it is
    declined: list[str] = field(default_factory=list)  # sentences on the fixes that were not safe


@dataclass(frozen=True)
class Profile:
    schema_version: int
    command: str  # the program and its script, without arguments
    exit_status: int | None
    bottleneck: str | None  # loader or model
    wait_share: float | None  # of the whole job, which waits for any of its loaders on any rank
    slowest_rank: int | None  # the one whose waits for data hold up the others
    loaders: list[LoaderProfile]  # the training loader first, rank by rank
    resources: JobResources
    findings: list[ProfileFinding] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    race: RaceSummary | None = None
    problems: list[str] = field(default_factory=list)  # what was asked for and not done
    notes: list[str] = field(default_factory=list)
    was_stopped: bool = False  # by `--steps` or `--try`
    files: JobFiles | None = None  # only under those two
    step_lines: list[SlowLine] = field(default_factory=list)  # outside forward, backward and the optimiser
    backward_passes: int | None = None  # on one rank, as of its last stack sample
    loop_functions: list[LoopFunction] = field(default_factory=list)  # slowest first
    set_apart: list[Advice] = field(default_factory=list)  # changes the data, where no other advice would precede it
    applied: AppliedAdvice | None = None
    named_loader: str | None = None  # by `--loader`, which `--apply` takes over

    @property
    def offered(self) -> list[Advice]:
        """What `--apply DIR:N` counts."""
        return [*self.advice, *self.set_apart]

    @property
    def training(self) -> list[LoaderProfile]:
        return [loader for loader in self.loaders if loader.is_training]

    @property
    def worst(self) -> LoaderProfile | None:
        """The training loader, on the rank that waits most."""
        return max(self.training, key=lambda loader: loader.wait_share or 0, default=None)
