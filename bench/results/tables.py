"""trials.csv, long_runs.csv, summary.csv and breakdown.csv. Quick enough to write when a sweep is interrupted."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from loaderbench.errors import UsageError
from loaderbench.results.columns import (
    AUDIT,
    CONFIGURATION,
    COST,
    SAFETY,
    SPEED,
    WARNING_SEPARATOR,
    WENT_WRONG,
    CodedWarning,
    TrialRow,
)
from loaderbench.results.costs import Costs
from loaderbench.results.grouping import BY_RANKS, Configuration, configurations, pairs
from loaderbench.results.load import LONG_RUNS_CSV, Results, columns_of, read_long_runs, read_results, sheet_of
from loaderbench.results.naming import phrase_of
from loaderbench.results.sheet import write_sheet

MOST_SPREAD = 0.10


def warnings_of(found: Sequence[Configuration]) -> dict[Configuration, list[CodedWarning]]:
    warnings = {configuration: _of_repeats(configuration) for configuration in found}
    for pair in pairs(found, BY_RANKS):
        gain, ranks = pair.ratio(), pair.other.keys.get("ranks")
        if gain and ranks and gain.scaled(1 / ranks).verdict == "faster":
            text = (
                f"{phrase_of('ranks', pair.other.keys)} ran {gain.value:.2f} times as fast as one, which is more than "
                "linear: look for what held the single rank back, such as too few workers or a colder cache."
            )
            warnings[pair.other].append(CodedWarning("superlinear", text))
    return warnings


def without_figures(message: str) -> str:
    """Groups messages that have no code: libraries' own errors, and warnings in a CSV without `warning_codes`."""
    return re.sub(r"\d+(?:[.,]\d+)*", "#", message)


def _of_trial(trial: TrialRow) -> list[CodedWarning]:
    texts, codes = (trial.get(column, "").split(WARNING_SEPARATOR) for column in ("warnings", "warning_codes"))
    if len(codes) != len(texts):
        codes = [""] * len(texts)
    return [CodedWarning(code or without_figures(text), text) for code, text in zip(codes, texts, strict=True) if text]


def _of_repeats(configuration: Configuration) -> list[CodedWarning]:
    warnings = list({own.code: own for trial in configuration.trials for own in _of_trial(trial)}.values())
    warnings += [own for own in _of_trial(configuration.long_run or {}) if own.code == "memory_growth"]
    speed = configuration.speed
    is_raced = any(trial.get("raced") for trial in configuration.trials)  # a race adds rounds where there is noise
    if speed and speed.spread and speed.spread > MOST_SPREAD and not is_raced:
        longer = {"steady": "protocol.seconds", "epochs": "dataset.samples", "cutoff": "protocol.batches"}
        remedy = longer.get(configuration.keys.get("timed_as", ""), "repeats")
        text = f"Repeats differ by {speed.spread:.0%}: close other programs or raise {remedy}."
        warnings.append(CodedWarning(f"spread/{remedy}", text))
    if speed and (wrong := sum(trial["status"] in WENT_WRONG for trial in configuration.trials)):
        text = f"{wrong} of {len(configuration.trials)} repeats went wrong, and the speed is that of the rest"
        warnings.append(CodedWarning("failed_repeats", f"{text}: find the cause before you rely on it."))
    return warnings


_IDENTITY = ("schema_version", "config_id", "command", "machine_id", "loader_version", "dataset_fingerprint")
_OUTCOME = ("timed_as", "status", "trials", "ok_trials", "samples_per_s", "ci_low", "ci_high", "spread", "unit")
_MEANS = (
    *(name for name in SPEED | COST | AUDIT if name not in ("timed_as", "samples_per_s")),
    "padded_pixel_share",
    "pixel_difference",
    "loss",
    *(name for name in SAFETY if name != "resume"),
)
_DERIVED = (
    *("demand", "demand_from", "demand_share", "needed_mb_per_s", "delivered_mb_per_s", "bound_samples_per_s"),
    *("cores_per_accelerator", "cores_per_accelerator_low", "cores_per_accelerator_high"),
    *("read_amplification", "requests_per_1000_samples", "filtered_by", "resume", "message", "warnings"),
)


def write_tables(sources: Sequence[Path], out: Path) -> None:
    results, long_runs = read_results(sources), read_long_runs(sources)
    save_tables(results, long_runs, configurations(results.rows, long_runs), out)


def save_tables(results: Results, long_runs: Sequence[TrialRow], found: Sequence[Configuration], out: Path) -> None:
    columns = columns_of(results.rows)
    if _may_replace_trials(results.sources, out):
        write_sheet(out / "trials.csv", columns, results.rows)
        if long_runs:
            write_sheet(out / LONG_RUNS_CSV, columns_of(long_runs), long_runs)
        else:
            (out / LONG_RUNS_CSV).unlink(missing_ok=True)  # one left by another report would be applied to these trials
    keys = [name for name in columns if name.partition(".")[0] in CONFIGURATION]
    warnings = warnings_of(found)
    summaries = (_summary(configuration, warnings[configuration]) for configuration in found)
    write_sheet(out / "summary.csv", [*_IDENTITY, *keys, *_OUTCOME, *_MEANS, *_DERIVED], summaries)
    if parts := [part for configuration in found for part in _parts(results, configuration)]:
        write_sheet(out / "breakdown.csv", [*_IDENTITY, "loader", "timed_as", "part", "share", "samples_per_s"], parts)


def _may_replace_trials(sources: Sequence[Path], out: Path) -> bool:
    """False if the trials.csv in `out` is the source itself. Refuses to overwrite or to mix with other results."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file: give --out a folder.")
    sheet = (out / "trials.csv").resolve()
    read = {(sheet_of(source) or source).resolve() for source in sources}
    if read in ({sheet}, {out.resolve()}):
        return read != {sheet}
    of_a_run = (out / "machine.json").exists() or any(out.glob("trials/*.json"))
    if of_a_run or sheet in read or (sheet.exists() and not (out / "summary.csv").exists()):
        raise UsageError(f"{out} holds results of its own, which this report would overwrite: choose another --out.")
    return True


def _summary(configuration: Configuration, warnings: Sequence[CodedWarning]) -> dict[str, Any]:
    requests = configuration.per("requests", "total_samples")
    causes = (trial["message"] for trial in configuration.trials if "message" in trial and trial["status"] != "ok")
    row = {
        **(configuration.ok or configuration.trials)[0],
        **{name: configuration.mean(name) for name in _MEANS},
        **_cost_cells(Costs.of(configuration)),
        "status": configuration.status,
        "trials": len(configuration.trials),
        "ok_trials": len(configuration.ok),
        "samples_per_s": None,
        "units_per_s": (units := configuration.sample("units_per_s")) and units.interval.value,
        "read_amplification": configuration.per("transferred_mb", "needed_mb"),
        "requests_per_1000_samples": None if requests is None else 1000 * requests,
        "message": next(causes, None),
        "warnings": WARNING_SEPARATOR.join(warning.text for warning in warnings),
    }
    if configuration.speed and (speed := configuration.sample("samples_per_s")):
        interval = speed.interval
        row |= {"samples_per_s": interval.value, "ci_low": interval.low, "ci_high": interval.high}
        row["spread"] = speed.spread
    return {name: float(f"{value:.10g}") if isinstance(value, float) else value for name, value in row.items()}


def _cost_cells(costs: Costs) -> dict[str, Any]:
    cores = costs.cores_per_accelerator
    estimates = {
        "cpu_ms_per_sample": costs.cpu_ms,
        "consumer_ms_per_sample": costs.consumer_ms,
        "bound_samples_per_s": costs.bound,
        "demand_share": costs.demand_share,
        "delivered_mb_per_s": costs.delivered_mb_per_s,
        "cores_per_accelerator": cores,
    }
    return {name: estimate and estimate.value for name, estimate in estimates.items()} | {
        "demand": costs.demand and costs.demand.samples_per_s,
        "demand_from": costs.demand and costs.demand.source,
        "needed_mb_per_s": costs.needed_mb_per_s,
        "cores_per_accelerator_low": cores and cores.low,
        "cores_per_accelerator_high": cores and cores.high,
    }


def _parts(results: Results, configuration: Configuration) -> Iterator[dict[str, Any]]:
    """Shares of the configuration's speed, so that the parts add up to the figure in summary.csv."""
    if not (overall := configuration.sample("samples_per_s")):
        return
    trials = [trial for trial in configuration.ok if results.breakdown(trial) and trial.get("samples_per_s")]
    shares: Counter[str] = Counter()
    for trial in trials:
        for kind, speeds in results.breakdown(trial).items():
            # With its kind before it, a class named 1.10 or NA stays text in any program.
            shares.update({f"{kind}={name}": speed / trial["samples_per_s"] for name, speed in speeds.items()})
    total = overall.interval.value
    identity = {name: configuration.ok[0].get(name) for name in (*_IDENTITY, "loader", "timed_as")}
    for part, share in shares.items():
        yield identity | {"part": part, "share": share / len(trials), "samples_per_s": total * share / len(trials)}
