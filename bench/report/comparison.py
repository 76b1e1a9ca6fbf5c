"""Two runs, configuration by configuration. Versions and machines may differ; the data and the timing may not."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loaderbench.errors import UsageError
from loaderbench.formatting import amount, as_typed, counted, listed, times
from loaderbench.report.confirmation import is_overruled
from loaderbench.report.terminal import aligned, show, wrapped
from loaderbench.results.columns import WENT_WRONG, TrialRow
from loaderbench.results.grouping import ConfigKeys, Configuration, frozen, group, only, without
from loaderbench.results.naming import ConfigNames
from loaderbench.results.statistics import MARGIN, Interval, LogStats, Verdict, ratio

# These may differ between the two runs of a configuration.
_INCIDENTAL = ("machine_id", "loader_version", "loader.python", "dataset.path")
_MUST_AGREE = {"dataset_fingerprint": "the data differs", "timed_as": "it was timed another way"}
# If a run has several candidates for a match, they are told apart by these keys, the strictest set first.
_TIE_BREAKS = (
    _INCIDENTAL,
    ("machine_id", "loader.python"),
    ("loader_version",),
    ("loader.python",),
    ("machine_id",),
    (),
)
_VERIFIED = ("verify", "ok")
_MOST_SEARCHED = 50  # of NEW's configurations, for the one that is closest to one of OLD's


@dataclass(frozen=True)
class SpeedChange:
    old: Configuration
    new: Configuration
    old_speed: LogStats
    new_speed: LogStats
    ratio: Interval  # new over old
    margins: tuple[float, float]  # a ratio between these is too small a change to count

    @property
    def verdict(self) -> Verdict:
        return self.ratio.verdict_beyond(*self.margins)

    @property
    def is_sustained(self) -> bool:
        """Both speeds are confirmed or corrected by long runs, or come from whole epochs."""
        return _sustained(self.old, self.new) is not None

    @property
    def may_be_slower(self) -> bool:
        """A slow-down that counts was neither shown nor ruled out."""
        return self.verdict == "inconclusive" and (self.ratio.low is None or self.ratio.low < self.margins[0])


@dataclass(frozen=True)
class Unmatched:
    configuration: Configuration
    reason: str
    is_expected: bool = False  # neither run could have had a speed for it


@dataclass(frozen=True)
class Comparison:
    changes: Sequence[SpeedChange]
    broken: Sequence[Configuration]  # all was well in the old run, and not in the new
    unmatched: Sequence[Unmatched]
    threshold: float | None

    @property
    def slower(self) -> list[SpeedChange]:
        return [change for change in self.changes if change.verdict == "slower"]

    @property
    def outcome(self) -> str:
        if self.slower or self.broken:
            return "regression"
        is_complete = all(each.is_expected for each in self.unmatched)
        return "ok" if is_complete and not any(change.may_be_slower for change in self.changes) else "inconclusive"

    def passes(self, strict: bool) -> bool:
        return self.outcome == "ok" if strict else self.outcome != "regression"


def compare(old: Sequence[Configuration], new: Sequence[Configuration], threshold: float | None = None) -> Comparison:
    """`threshold` is the share of its speed that a configuration may lose; by default, the ranking's margin.

    The intervals hold for all configurations at once, so more of them do not mean more false alarms.
    """
    olds, news = (
        group(side, lambda each: frozen(without(each.keys, (*_INCIDENTAL, *_MUST_AGREE)))) for side in (old, new)
    )
    measured, broken, unmatched = [], [], []
    for key in olds | news:
        befores, afters = olds.get(key, []), news.get(key, [])
        matched, ambiguous = _match(befores, afters)
        for each in ambiguous:
            side, others = ("OLD", afters) if each in befores else ("NEW", befores)
            reason = f"in {side}, with no single counterpart" if others else f"only in {side}"
            unmatched.append(Unmatched(each, reason))
        for before, after in matched:
            differing = [why for name, why in _MUST_AGREE.items() if before.keys.get(name) != after.keys.get(name)]
            if _has_broken(before, after):
                broken.append(after)
            elif not before.speed or not after.speed:
                reason = f"no speed to compare ({before.status} in OLD, {after.status} in NEW)"
                unmatched.append(Unmatched(after, reason, _never_has_speed(before) and _never_has_speed(after)))
            elif differing:
                unmatched.append(Unmatched(after, differing[0]))
            else:
                measured.append((before, after, *_speeds(before, after)))
    margins = (1 / MARGIN, MARGIN) if threshold is None else (1 - threshold, 1 + threshold)
    changes = [
        SpeedChange(before, after, then, now, ratio(now, then, len(measured)), margins)
        for before, after, then, now in measured
    ]
    return Comparison(sorted(changes, key=lambda change: change.ratio.value), broken, unmatched, threshold)


def closest_differences(old: Sequence[Configuration], new: Sequence[Configuration]) -> Mapping[str, tuple[Any, Any]]:
    """The keys, with their old and new values, that keep apart the two measured configurations that are most alike."""
    olds, news = ([without(each.keys, _INCIDENTAL) for each in side if each.speed] for side in (old, new))
    return min((_differences(a, b) for a in olds for b in news[:_MOST_SEARCHED]), key=len, default={})


def _differences(old: ConfigKeys, new: ConfigKeys) -> dict[str, tuple[Any, Any]]:
    """Where two options differ, their knobs go without saying."""
    keys = {key for key, _ in old.items() ^ new.items()}
    return {key: (old.get(key), new.get(key)) for key in sorted(keys) if key.rpartition(".")[0] not in keys}


def _has_broken(before: Configuration, after: Configuration) -> bool:
    """A failed long run counts only if the old run's long run was ok."""
    was_confirmed = before.long_run is not None and before.long_run["status"] == "ok"
    runs = [*after.trials, after.long_run] if was_confirmed and after.long_run else after.trials
    return before.status == "ok" and any(run["status"] in WENT_WRONG for run in runs)


def _speeds(before: Configuration, after: Configuration) -> tuple[LogStats, LogStats]:
    if before.has_epochs_apart != after.has_epochs_apart:  # a first epoch must not be held against all epochs
        old, new = (each.sample(each.speed_column) for each in (before, after))
    else:
        old, new = _sustained(before, after) or (before.speed, after.speed)
    assert old
    assert new
    return old, new


def _sustained(before: Configuration, after: Configuration) -> tuple[LogStats, LogStats] | None:
    """The speeds as corrected by long runs, if each side has its own: two CSVs in one folder share theirs."""
    old, new = before.speeds, after.speeds
    if not old or not new or any(side.needs_long_run or side.broke_down for side in (old, new)):
        return None
    return None if old.long_run and old.long_run == new.long_run else (old.sample, new.sample)


def _never_has_speed(configuration: Configuration) -> bool:
    return configuration.status == "unsupported" or (configuration.keys["command"], configuration.status) == _VERIFIED


def _match(
    olds: list[Configuration], news: list[Configuration]
) -> tuple[list[tuple[Configuration, Configuration]], list[Configuration]]:
    """Where a run holds several versions, machines or datasets of one configuration, like is paired with like."""
    matched = []
    for names in (*((*names, *_MUST_AGREE) for names in _TIE_BREAKS), *_TIE_BREAKS):
        if not olds or not news:
            break
        befores, afters = _by(olds, names), _by(news, names)
        unique = [key for key in befores if len(befores[key]) == len(afters.get(key, [])) == 1]
        matched += [(befores.pop(key)[0], afters.pop(key)[0]) for key in unique]
        olds, news = ([each for alike in side.values() for each in alike] for side in (befores, afters))
    return matched, [*olds, *news]


def _by(side: list[Configuration], names: Sequence[str]) -> dict[object, list[Configuration]]:
    return group(side, lambda each: frozen(only(each.keys, names)))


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
        old, new = _old_and_new(change)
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
            [*map(amount, _old_and_new(change)), times(change.ratio), _verdict(change, strict), label(change.new)]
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


def _old_and_new(change: SpeedChange) -> list[float]:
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
