"""A comparison of two runs, for the terminal."""

import logging
from collections import Counter

from loaderbench.datasets.errors import UsageError
from loaderbench.report.numbers import amount, times
from loaderbench.report.terminal import aligned, show, wrapped
from loaderbench.results.comparison import Change, Comparison
from loaderbench.results.grouping import Configuration, group
from loaderbench.results.naming import Names, counted

log = logging.getLogger(__name__)


def print_comparison(comparison: Comparison) -> None:
    changes = comparison.changes
    reasons = group(comparison.unmatched, lambda pair: pair[1])
    if not changes and not comparison.broken:
        why = "; ".join(f"{reason}: {len(some)}" for reason, some in reasons.items()) or "no trials"
        raise UsageError(f"No configuration can be compared ({why}): run both with the same keys on the same data.")
    _warn(comparison)

    listed = [*(change.new for change in changes), *comparison.broken]
    names = Names([*listed, *(each for each, _ in comparison.unmatched)])
    shared = [p for p in names.phrases(listed[0].keys) if all(p in names.phrases(each.keys) for each in listed)]

    def label(configuration: Configuration) -> str:
        own = [phrase for phrase in names.phrases(configuration.keys) if phrase not in shared]
        return ", ".join(dict.fromkeys([configuration.loader, *own]))

    lines = wrapped("Held fixed: " + ", ".join(shared)) if shared else []
    if changes:
        rows = [[*_cells(change), label(change.new)] for change in changes]
        lines += ["", *aligned([["old/s", "new/s", "new over old", "", ""], *rows], right=(0, 1))]
    if versions := sorted({text for change in changes if (text := _versions(change))}):
        lines += ["", *wrapped("Versions: " + ", ".join(versions))]
    for each in comparison.broken:
        trial = next(trial for trial in each.trials if trial["status"] != "ok")
        lines += ["", *wrapped(f"Now {trial['status']}: {label(each)}: {trial.get('message', '')}", hanging="  ")]
    for reason, some in reasons.items():
        more = f"; and {len(some) - 5} more" if len(some) > 5 else ""
        lines += ["", *wrapped(f"Not compared, {reason}: {'; '.join(label(e) for e, _ in some[:5])}{more}", "", "  ")]
    show("\n".join([*lines, "", *wrapped(_conclusion(comparison))]))


def _cells(change: Change) -> list[str]:
    speeds = [amount(each.speed.interval.value) for each in (change.old, change.new) if each.speed]
    return [*speeds, times(change.ratio), change.ratio.verdict]


def _versions(change: Change) -> str:
    old, new = (each.keys.get("loader_version", "unknown") for each in (change.old, change.new))
    return f"{change.new.loader} {old} to {new}" if old != new else ""


def _conclusion(comparison: Comparison) -> str:
    verdicts = Counter(change.ratio.verdict for change in comparison.changes)
    counts = [f"{count} {verdict}" for verdict, count in verdicts.items()]
    counts += [f"{len(comparison.broken)} no longer ok"] if comparison.broken else []
    answer = "Regression" if comparison.slower or comparison.broken else "No slow-down was shown"
    together = f" The 95% intervals hold for all {len(comparison.changes)} at once." if comparison.changes[1:] else ""
    return f"{answer}: {', '.join(counts)}.{together}"


def _warn(comparison: Comparison) -> None:
    machines = {tuple(str(each.keys.get("machine_id")) for each in (c.old, c.new)) for c in comparison.changes}
    for old, new in sorted(machines):
        if old != new:
            log.warning("The machines differ (%s and %s): a change may be the hardware's. Run both on one.", old, new)
    if single := sum(change.ratio.low is None for change in comparison.changes):
        log.warning(
            "One repeat has no interval, so no slow-down can be shown for %s: run both with repeats=5.",
            counted(single, "configuration"),
        )
