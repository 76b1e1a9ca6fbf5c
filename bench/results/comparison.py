"""Two runs, configuration by configuration. Versions and machines may differ; the data and the timing may not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loaderbench.results.columns import WENT_WRONG
from loaderbench.results.grouping import ConfigKeys, Configuration, frozen, group, only, without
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
