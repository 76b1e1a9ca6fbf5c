"""A comparison of two runs, for the terminal or as JSON."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from loaderbench.errors import UsageError
from loaderbench.formatting import amount, as_typed, counted, listed, times
from loaderbench.report.confirmation import is_overruled
from loaderbench.report.terminal import aligned, show, wrapped
from loaderbench.results.columns import TrialRow
from loaderbench.results.comparison import Comparison, SpeedChange
from loaderbench.results.grouping import Configuration, group
from loaderbench.results.naming import ConfigNames

log = logging.getLogger(__name__)


def nothing_to_compare(comparison: Comparison, differences: Mapping[str, tuple[Any, Any]]) -> UsageError:
    reasons = Counter(each.reason for each in comparison.unmatched)
    why = "; ".join(f"{reason}: {count}" for reason, count in reasons.items()) or "no trials"
    values = {
        key: ["unset" if value is None else as_typed(value) for value in both] for key, both in differences.items()
    }
    keys = ", ".join(f"{key} ({old} in OLD, {new} in NEW)" for key, (old, new) in values.items())
    closest = f" The closest two differ in {keys}." if keys else ""
    return UsageError(
        f"No configuration can be compared ({why}).{closest} Run both with the same keys on the same data."
    )


def print_json(comparison: Comparison, strict: bool) -> None:
    def named(configuration: Configuration) -> dict[str, Any]:
        config_id = configuration.trials[0].get("config_id")
        return {"config_id": config_id, "loader": configuration.loader, "keys": dict(configuration.keys)}

    def measured(change: SpeedChange) -> dict[str, Any]:
        old, new = _speeds(change)
        ratio = {"ratio": change.ratio.value, "ratio_low": change.ratio.low, "ratio_high": change.ratio.high}
        verdict = {"verdict": change.verdict, "in_doubt": change.may_be_slower}
        column = change.new.speed_column
        return {f"old_{column}": old, f"new_{column}": new, **ratio, **verdict}

    def cause(configuration: Configuration) -> dict[str, Any]:
        trial = _first_failure(configuration)
        return {"status": trial["status"], "message": trial.get("message")}

    answer = {
        "passed": comparison.passes(strict),
        "outcome": comparison.outcome,
        "threshold": comparison.threshold,
        "strict": strict,
        "changes": [named(change.new) | measured(change) for change in comparison.changes],
        "broken": [named(each) | cause(each) for each in comparison.broken],
        "not_compared": [named(each.configuration) | {"reason": each.reason} for each in comparison.unmatched],
        "warnings": list(_warnings(comparison)),
    }
    show(json.dumps(answer, indent=1))


def print_comparison(comparison: Comparison, strict: bool) -> None:
    changes = comparison.changes
    reasons = group(comparison.unmatched, lambda each: each.reason)
    for warning in _warnings(comparison):
        log.warning("%s", warning)

    shown = [*(change.new for change in changes), *comparison.broken]
    names = ConfigNames([*shown, *(each.configuration for each in comparison.unmatched)])
    shared = [p for p in names.phrases(shown[0].keys) if all(p in names.phrases(each.keys) for each in shown)]

    def label(configuration: Configuration) -> str:
        own = [phrase for phrase in names.phrases(configuration.keys) if phrase not in shared]
        return ", ".join(dict.fromkeys([configuration.loader, *own]))

    lines = wrapped("Held fixed: " + ", ".join(shared)) if shared else []
    if changes:
        rows = [
            [*map(amount, _speeds(change)), times(change.ratio), _verdict(change, strict), label(change.new)]
            for change in changes
        ]
        lines += ["", *aligned([["old/s", "new/s", "new over old", "", ""], *rows], right=(0, 1))]
    if versions := sorted({text for change in changes if (text := _versions(change))}):
        lines += ["", *wrapped("Versions: " + ", ".join(versions))]
    for each in comparison.broken:
        trial = _first_failure(each)
        lines += ["", *wrapped(f"Now {trial['status']}: {label(each)}: {trial.get('message', '')}", hanging="  ")]
    for reason, some in reasons.items():
        more = f"; and {len(some) - 5} more" if len(some) > 5 else ""
        labels = "; ".join(label(each.configuration) for each in some[:5])
        lines += ["", *wrapped(f"Not compared, {reason}: {labels}{more}", "", "  ")]
    show("\n".join([*lines, "", *wrapped(_conclusion(comparison, strict))]))


def _speeds(change: SpeedChange) -> list[float]:
    return [change.old_speed.interval.value, change.new_speed.interval.value]


def _verdict(change: SpeedChange, strict: bool) -> str:
    """Under --strict, only a change that fails the gate is called `inconclusive`."""
    return "not slower" if strict and change.verdict == "inconclusive" and not change.may_be_slower else change.verdict


def _first_failure(configuration: Configuration) -> TrialRow:
    return next(run for run in (*configuration.trials, configuration.long_run) if run and run["status"] != "ok")


def _versions(change: SpeedChange) -> str:
    old, new = (each.keys.get("loader_version", "unknown") for each in (change.old, change.new))
    return f"{change.new.loader} {old} to {new}" if old != new else ""


def _conclusion(comparison: Comparison, strict: bool) -> str:
    verdicts = Counter(_verdict(change, strict) for change in comparison.changes)
    counts = [f"{count} {verdict}" for verdict, count in verdicts.items()]
    counts += [f"{len(comparison.broken)} no longer ok"] if comparison.broken else []
    answer, notes = "Regression" if comparison.outcome == "regression" else "No slow-down was shown", []
    if comparison.changes[1:]:
        notes.append(f"The 95% intervals hold for all {len(comparison.changes)} at once.")
    if comparison.threshold is not None:
        notes.append(f"A slow-down counts above {100 * comparison.threshold:g}%.")
    if strict and comparison.outcome == "inconclusive":
        answer = "Could not tell, which fails under --strict"
        if verdicts["inconclusive"]:
            notes.append("Run both with more repeats, or raise --threshold.")
        if left_out := sum(not each.is_expected for each in comparison.unmatched):
            counts.append(f"{left_out} not compared")
            notes.append("Every configuration needs a speed in both runs.")
    return " ".join([f"{answer}: {', '.join(counts)}.", *notes])


def _warnings(comparison: Comparison) -> Iterator[str]:
    machines = {tuple(str(each.keys.get("machine_id")) for each in (c.old, c.new)) for c in comparison.changes}
    for old, new in sorted(machines):
        if old != new:
            yield f"The machines differ ({old} and {new}): a change may be the hardware's. Run both on one."
    if single := sum(change.ratio.low is None for change in comparison.changes):
        which = counted(single, "configuration")
        yield f"One repeat has no interval, so no slow-down can be shown for {which}: run both with repeats=5."
    overruled = (c for c in comparison.changes if any(is_overruled(e.speeds) for e in (c.old, c.new) if e.speeds))
    for is_sustained, changes in group(overruled, lambda change: change.is_sustained).items():
        which = listed(list(dict.fromkeys(change.new.loader for change in changes)))
        if is_sustained:
            yield f"The short windows of {which} were overruled, so sustained speeds are compared."
        else:
            yield f"The short windows of {which} were overruled, yet are compared: each side needs a sound long run."
