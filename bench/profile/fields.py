"""The fields of profile.json. None stands for what is not known."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from loaderbench.profile.collector import Stretch
from loaderbench.profile.leftovers import Files
from loaderbench.profile.recorder.channel import Settings
from loaderbench.profile.resources import Resources


@dataclass(frozen=True)
class Worker:
    worker: int
    memory_mb: list[tuple[float, float]]  # private, by the seconds since the command's start
    growth_mb: float


@dataclass(frozen=True)
class LoaderProfile:
    """One loader on one rank. Rates and shares leave out its warm-up, which a job pays for once."""

    created_at: str
    name: str  # the same, with a number if that line makes several
    rank: int
    kind: str
    is_training: bool
    settings: Settings | None
    device: str  # whose waits these are: cpu or cuda
    untimed_device: str | None  # such as mps: the step runs there, and the times are the host's
    epochs: int
    batches: int
    samples: int | None
    samples_per_s: float | None
    batches_per_s: float | None
    wait_share: float | None
    start_share: float | None  # the part of it at the starts of epochs
    pause_share: float | None  # validation and saving between two of its batches
    step_ms: float | None
    epoch_start_s: float  # the mean of the later epochs', if there are any
    epoch_starts_s: list[float]
    wait_p50_ms: float | None
    wait_p99_ms: float | None
    wait_max_ms: float | None
    load_ms: float | None  # that one worker takes for a batch
    load_cpu_share: float | None  # in which the worker computes
    load_queued_share: float | None  # in which it waits for a core. In the rest it waits for storage
    stages: dict[str, float]  # their shares of `load_ms`, the largest first
    workers: list[Worker]
    timeline: list[Stretch]


@dataclass(frozen=True)
class Finding:
    code: str
    loader: str | None
    figure: str
    remedy: str


Found = Iterator[tuple[str, str, str]]  # what a check yields: a finding's code, figure and remedy


@dataclass(frozen=True)
class Advice:
    """`gain`, `low` and `high` are factors on the speed: 1.5 is half as fast again."""

    change: str
    created_at: str
    gain: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Attempt:
    change: str
    gain: float | None  # in a single turn
    error: str | None


@dataclass(frozen=True)
class RaceSummary:
    step_ms: float
    most_gain: float  # from a loader that cost nothing: the upper end of its interval
    loading_share: float  # of an epoch with the present settings: waits, its start, and cores taken from the step
    includes_epoch_starts: bool
    tried: list[Attempt]
    cut_short: str | None  # why it did not finish


@dataclass(frozen=True)
class Profile:
    schema_version: int
    command: str  # the program and its script, without arguments
    exit_status: int | None
    bottleneck: str | None  # loader or model
    wait_share: float | None  # of the job, which waits for any of its loaders on any rank
    slowest_rank: int | None  # the one whose waits for data hold up the others
    loaders: list[LoaderProfile]  # the training loader first, rank by rank
    resources: Resources
    findings: list[Finding] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    race: RaceSummary | None = None
    problems: list[str] = field(default_factory=list)  # what was asked for and not done
    notes: list[str] = field(default_factory=list)
    was_stopped: bool = False  # by `--steps` or `--try`
    files: Files | None = None  # under those two

    @property
    def training(self) -> list[LoaderProfile]:
        return [loader for loader in self.loaders if loader.is_training]

    @property
    def worst(self) -> LoaderProfile | None:
        """The training loader, on the rank that waits most."""
        return max(self.training, key=lambda loader: loader.wait_share or 0, default=None)
