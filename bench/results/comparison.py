"""Two runs, configuration by configuration. Versions and machines may differ; the data and the timing may not."""

from collections.abc import Sequence
from dataclasses import dataclass

from loaderbench.results.columns import WENT_WRONG
from loaderbench.results.grouping import Configuration, frozen, group, only, without
from loaderbench.results.statistics import Interval, ratio

# Where a thing was installed or stored says nothing of what it is: its version or fingerprint does.
_INCIDENTAL = ("machine_id", "loader_version", "loader.python", "dataset.path")
_MUST_AGREE = {"dataset_fingerprint": "the data differs", "timed_as": "it was timed another way"}
_TIE_BREAKS = (
    _INCIDENTAL,
    ("machine_id", "loader.python"),
    ("loader_version",),
    ("loader.python",),
    ("machine_id",),
    (),
)


@dataclass(frozen=True)
class Change:
    old: Configuration
    new: Configuration
    ratio: Interval  # new over old


@dataclass(frozen=True)
class Comparison:
    changes: Sequence[Change]
    broken: Sequence[Configuration]  # all was well in the old run, and not in the new
    unmatched: Sequence[tuple[Configuration, str]]  # with the reason

    @property
    def slower(self) -> list[Change]:
        return [change for change in self.changes if change.ratio.verdict == "slower"]


def compare(old: Sequence[Configuration], new: Sequence[Configuration]) -> Comparison:
    """The intervals hold for all configurations at once, so more of them do not mean more false alarms."""
    olds, news = (
        group(side, lambda each: frozen(without(each.keys, (*_INCIDENTAL, *_MUST_AGREE)))) for side in (old, new)
    )
    measured, broken, unmatched = [], [], []
    for key in olds | news:
        befores, afters = olds.get(key, []), news.get(key, [])
        matched, ambiguous = _match(befores, afters)
        for each in ambiguous:
            side, others = ("OLD", afters) if each in befores else ("NEW", befores)
            unmatched.append((each, f"in {side}, with no single counterpart" if others else f"only in {side}"))
        for before, after in matched:
            differing = [why for name, why in _MUST_AGREE.items() if before.keys.get(name) != after.keys.get(name)]
            if before.status == "ok" and any(trial["status"] in WENT_WRONG for trial in after.trials):
                broken.append(after)
            elif not before.speed or not after.speed:
                unmatched.append((after, f"no speed to compare ({before.status} in OLD, {after.status} in NEW)"))
            elif differing:
                unmatched.append((after, differing[0]))
            else:
                measured.append((before, after, before.speed, after.speed))
    changes = [Change(before, after, ratio(now, then, len(measured))) for before, after, then, now in measured]
    return Comparison(sorted(changes, key=lambda change: change.ratio.value), broken, unmatched)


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
