"""The columns of trials.csv, in order, with their types. A knob's column is its key, such as `model.step_ms`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

SCHEMA_VERSION = 1

STATUSES = ("ok", "unsupported", "unavailable", "failed", "timeout", "invalid")
WENT_WRONG = ("failed", "timeout", "invalid")
_Shortage = Literal["out_of_memory", "shared_memory", "open_files", "disk_full", "too_few_gpus"]
Cause = _Shortage | Literal["crashed", "exited", "lost_batch", "lost_connection", "lost_server", "lost_job", "storage"]

IDENTITY: dict[str, type] = {
    "schema_version": int,
    "trial_id": str,
    "config_id": str,
    "repeat": int,
    "command": str,  # run or verify
    "started_at": str,  # ISO 8601, UTC
    "machine_id": str,
}
OUTCOME: dict[str, type] = {
    "status": str,
    "message": str,
    "cause_code": str,  # a Cause, where loaderbench knows it
    "warnings": str,  # joined by WARNING_SEPARATOR
    "warning_codes": str,  # likewise, in the same order
}
WARNING_SEPARATOR = " | "
FIRST_EPOCH, LATER_EPOCHS = "first_epoch_samples_per_s", "later_epochs_samples_per_s"
CONFIGURATION: dict[str, type] = {
    "loader": str,
    "dataset": str,
    "workers": int,
    "batch_size": int,
    "gpus": int,
    "ranks": int,
    "filter": str,  # none, paper, or a JSON list of class names
    "storage": str,
    "network": str,
    "model": str,
    "transform": str,
    "decoder": str,
    "normalize": str,
    "reduced_decode": bool,
    "device_prefetch": bool,
    "allocator": str,
    "protocol": str,
    "phase": str,
    "sharding": str,
    "rect": bool,
    "bucketing": bool,
    "barrier": str,
    "cache": str,
    "shuffle": bool,
    "seed": int,
    "device": str,  # cpu or cuda
}


@dataclass(frozen=True)
class CodedWarning:
    code: str  # stays the same when figures and wording change
    text: str


class Provenance(TypedDict, total=False):
    loader_version: str | None
    dataset_fingerprint: str | None
    heat: str | None  # names the round: trials that share it are compared in pairs


class Speed(TypedDict, total=False):
    timed_as: str  # steady, epochs or cutoff; long in long_runs.csv
    samples: int
    seconds: float
    samples_per_s: float
    units: float  # in the window, padding left out
    units_per_s: float
    padding_share: float | None  # of the window's batches
    sustained_samples_per_s: float  # over everything that the trial saw, epoch starts included
    first_epoch_samples_per_s: float  # of remote or cold data, where whole epochs were timed and there were several
    later_epochs_samples_per_s: float  # the epochs after that one, which a cache may have served
    epoch_start_s: float  # from an epoch's last step to the next one's first batch
    epochs_seen: float | None  # total_samples, in epochs
    cpu_contention: float  # in a long run: the share of the cores that other programs took from it
    stall_share: float  # of the time, in steps that took far longer than the rest
    early_samples_per_s: float  # of a long run: where a steady window would lie
    init_s: float
    first_batch_s: float
    total_s: float  # from opening the loader to the last step, warm-up included
    wait_p50_ms: float
    wait_p99_ms: float
    utilization: float
    total_samples: int  # delivered within total_s
    total_wait_s: float  # within total_s, after the first batch
    total_step_s: float  # within total_s
    barrier_wait_ms: float  # on several ranks: the mean a step, apart from the wait for the loader
    step_spread: float  # the steps between the first rank and the last, on average
    counter_reads_per_step: float  # under a barrier other than bsp


class Cost(TypedDict, total=False):
    cpu_s: float  # within total_s
    cpu_ms_per_sample: float  # of the loader's processes and threads, within the window
    consumer_ms_per_sample: float  # the training thread's own CPU time in next()
    serial_ms_per_sample: float  # the CPU time of the busiest thread that more workers would not relieve
    peak_memory_mb: float
    stored_mb: float
    requests: int  # only where our proxy sees them
    transferred_mb: float  # by our proxy, or else by the network interface, with the protocols' overhead
    needed_mb: float  # the payloads of total_samples
    rtt_ms: float  # measured, on a simulated link
    server_cpu_s: float
    proxy_cpu_s: float


class Audit(TypedDict, total=False):
    duplicates: int | None
    missing: int | None
    dropped: int  # by design, to keep ranks in step
    padded: int  # repeated by design, for the same reason


class Safety(TypedDict, total=False):
    shuffle_quality: float | None  # 1 for a true permutation, 0 for stored order
    resume: str  # exact, lossy or unsupported
    resume_lost: int  # in the worst of the audit's cases
    resume_repeated: int
    resume_s: float  # from opening the loader to the first batch after a restart
    memory_growth_mb: float  # of the workers' private pages, from warm-up on, in the first epoch
    epoch_growth_mb: float  # the same, extrapolated to that epoch's end


class Observed(TypedDict, total=False):
    demand: float  # the samples/s that one accelerator takes
    demand_from: str  # given, step, or the name of a published demand
    unit: str | None  # images, tokens, audio_s, frames, or what loader.unit says
    epoch_samples: int | None  # after the filter
    raced: bool | None  # under repeats=auto, whose intervals allow for stopping early
    sliced: bool  # it took turns with the other trials of its round
    link: str | None  # to remote storage: real or simulated
    filtered_by: str | None  # index, query or scan
    decoded_by: str
    processes: int
    threads: int
    threads_per_worker: int
    model_threads: int
    cached_share: float  # of the data's pages, as the trial began
    padded_pixel_share: float  # with rect=true
    pixel_difference: float | None  # from `verify`: the mean against the stock recipe, in 255ths
    loss: float  # with phase=eval and a real model


class Metrics(Provenance, Speed, Cost, Audit, Safety, Observed, total=False):
    """What a trial reports. None, like an absent key, is an empty cell."""


def _columns(metrics: type) -> dict[str, type]:
    return {name: (get_args(kind) or [kind])[0] for name, kind in metrics.__annotations__.items()}


SPEED, COST, AUDIT, SAFETY = map(_columns, (Speed, Cost, Audit, Safety))
_MEASURED = SPEED | COST | AUDIT | _columns(Observed) | SAFETY
COLUMNS = IDENTITY | _columns(Provenance) | OUTCOME | CONFIGURATION | _MEASURED


TrialRow = Mapping[str, Any]  # a trial's cells by column; an empty cell is absent
_WORDS = {"audio_s": "audio seconds"}


def own_unit(row: TrialRow) -> str | None:
    """The unit of a trial or configuration, such as `tokens`. None where only samples were counted."""
    is_uncounted = "samples_per_s" in row and not row.get("units_per_s")
    return None if is_uncounted or row.get("unit") == "images" else row.get("unit")


def unit_words(row: TrialRow) -> str:
    """Such as `tokens`, to stand before `/s`."""
    unit = own_unit(row) or "samples"
    return _WORDS.get(unit, unit)


def rate(row: TrialRow, column: str = "") -> float:
    """One of a trial's speeds, converted from samples to its unit. By default the speed by which it is ranked.

    For remote or cold data that is the first epoch's, since only some libraries read the later ones from a cache.
    """
    column = column or (FIRST_EPOCH if FIRST_EPOCH in row else "samples_per_s")
    speed = float(row.get(column) or 0)
    return speed * float(row["units_per_s"] / row["samples_per_s"]) if speed and own_unit(row) else speed
