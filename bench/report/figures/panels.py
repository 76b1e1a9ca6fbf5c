"""Which configurations share a figure that follows one axis of the sweep."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from loaderbench.results.grouping import LOADER, ConfigKeys, Configuration, frozen, group, only, without
from loaderbench.results.naming import ConfigNames

T = TypeVar("T")
MOST_SERIES = 16
_OF_DATA = ("timed_as", "dataset_fingerprint")  # a trial that ended early lacks them


@dataclass(frozen=True)
class Panel:
    """The configurations of one figure. Within a series, only the axis varies."""

    fixed: ConfigKeys  # what they all have in common
    phrases: list[str]  # the same in words
    every_series: dict[str, list[Configuration]]  # by label; configurations without a result are included
    gaps: dict[Configuration, str]  # those that get no mark, with the reason

    @property
    def series(self) -> dict[str, list[Configuration]]:
        """As many as a figure has room for."""
        return dict(list(self.every_series.items())[:MOST_SERIES])

    @property
    def members(self) -> list[Configuration]:
        return [configuration for line in self.series.values() for configuration in line]

    @property
    def measured(self) -> list[Configuration]:
        return [configuration for configuration in self.members if configuration not in self.gaps]


def panels(found: Sequence[Configuration], axis: Sequence[str], names: ConfigNames) -> list[Panel]:
    """The panels in which some loader was measured at two values of the axis, in the order of `by_variety`.

    A panel sets the loaders of one workload side by side. Those that would hold a single series are joined.
    """
    runs = [configuration for configuration in found if configuration.keys["command"] == "run"]
    made = []
    for asked in group(runs, lambda each: frozen(without(each.keys, (*axis, *LOADER, *_OF_DATA)))).values():
        measured = [configuration for configuration in asked if configuration.speed]
        for alike in group(measured, lambda each: frozen(without(only(each.keys, _OF_DATA), axis))).values():
            if len({frozen(only(each.keys, LOADER)) for each in alike}) < len(alike):
                made.append(_panel(alike, asked, axis, names))
    lone = (panel for panel in made if len(panel.series) == 1)
    joined = map(_joined, group(lone, lambda panel: frozen(only(panel.fixed, ("unit", "phase")))).values())
    made = [*(panel for panel in made if len(panel.series) > 1), *joined]
    return by_variety(made, lambda panel: panel.fixed, lambda panel: len(panel.members))


def by_variety(items: Sequence[T], keys: Callable[[T], ConfigKeys], size: Callable[[T], int]) -> list[T]:
    """The largest first, but every dataset and model has its turn before one has a second."""

    def kind(item: T) -> Hashable:
        return frozen(only(keys(item), ("dataset", "model", "machine_id")))

    kinds = group(sorted(items, key=size, reverse=True), kind).values()
    turns = [(turn, item) for alike in kinds for turn, item in enumerate(alike)]
    return [item for _, item in sorted(turns, key=lambda pair: pair[0])]


def _panel(alike: list[Configuration], asked: list[Configuration], axis: Sequence[str], names: ConfigNames) -> Panel:
    """`alike` have the same data and timing. `asked` also holds those that failed, or were timed another way."""
    fixed = without(alike[0].keys, (*axis, *LOADER))
    data = fixed.get("dataset_fingerprint")
    members = [each for each in asked if not each.speed or without(each.keys, axis).get("dataset_fingerprint") == data]
    series = {}
    for label, line in sorted(group(members, lambda each: names.loader(each.keys)).items()):
        places = group(line, lambda each: frozen(only(each.keys, axis)))
        if len(places) > 1:
            series[label] = [max(there, key=alike.__contains__) for there in places.values()]
    gaps = {each: "timed another way" if each.speed else each.status for each in members if each not in alike}
    # Not from `fixed`: where the axis changes the data, that has no fingerprint and would read as a loader's own data.
    phrases = names.phrases(without(alike[0].keys, LOADER), hide=axis)
    return Panel(fixed, phrases, series, gaps)


def _joined(lone: Sequence[Panel]) -> Panel:
    """One panel for these, in which each label says what sets its series apart."""
    fixed = {key: value for key, value in lone[0].fixed.items() if all(one.fixed.get(key) == value for one in lone)}
    common = [phrase for phrase in lone[0].phrases if all(phrase in one.phrases for one in lone)]
    measured = {each for one in lone for each in one.measured}
    series, gaps = {}, dict[Configuration, str]()
    for one in lone:
        ((loader, line),) = one.series.items()
        label = ", ".join([loader, *(phrase for phrase in one.phrases if phrase not in common)])
        # One that was timed another way is no gap here if another of the series shows it.
        series[label] = [each for each in line if each not in one.gaps or each not in measured]
        gaps |= {each: one.gaps[each] for each in line if each not in measured}
    return Panel(fixed, common, series, gaps)
