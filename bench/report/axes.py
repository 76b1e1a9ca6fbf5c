"""What changes along each axis of a sweep, in a sentence. A percentage is given only where noise cannot explain it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loaderbench.formatting import listed
from loaderbench.report.choice import Chooser
from loaderbench.report.ranking import library_of
from loaderbench.results.grouping import (
    BY_FILTER,
    BY_MODEL,
    BY_RANKS,
    BY_STORAGE,
    Axis,
    Configuration,
    Pair,
    alike_but_for,
    frozen,
    group,
    only,
    pairs,
    without,
)
from loaderbench.results.naming import ConfigNames, change_in_words, phrase_of, reach_in_words

_BASES = {BY_RANKS: "one rank", BY_MODEL: "no model", BY_FILTER: "no filter"}
_SETTINGS = {"workers": "Workers", "batch_size": "Batch size"}
_SAME_DATA = ("machine_id", "dataset", "phase")
_TIMING = ("protocol", "timed_as")
_MOST_VALUES = 4  # of one axis


@dataclass(frozen=True)
class AxisFinding:
    sentence: str
    covers: Sequence[Configuration]
    axis: Axis | None = None  # None for a setting


def swept_axis(found: Sequence[Configuration]) -> Axis | None:
    """The one axis along which the workload varies, if there is just one. A library and its settings may vary too."""
    measured = [each.keys for each in found if each.speed]
    swept = [axis for axis in (BY_STORAGE, *_BASES) if len({frozen(only(keys, axis.keys)) for keys in measured}) > 1]
    return swept[0] if len(swept) == 1 else None


def axis_findings(chosen: Configuration, chooser: Chooser) -> list[AxisFinding]:
    """On the data of the `chosen` configuration. Storage has the decision's own line instead."""
    data = only(chosen.keys, _SAME_DATA)
    alike = [each for each in chooser.found if only(each.keys, _SAME_DATA) == data]
    settings = (finding for key in _SETTINGS if (finding := _of_setting(key, alike, chosen, chooser)))
    return [*settings, *(finding for axis in _BASES for finding in _along(axis, alike, chosen, chooser.names))]


def _of_setting(
    key: str, found: Sequence[Configuration], chosen: Configuration, chooser: Chooser
) -> AxisFinding | None:
    """Only where the setting was swept apart from the decision's workload, whose own settings the decision explains."""
    work = without(chosen.workload, _TIMING)
    own = (each for each in found if each.loader == chosen.loader and without(each.workload, _TIMING) == work)
    lines = [line for line in alike_but_for(own, [key]) if line[1:]]
    if not lines or any(each is chosen for line in lines for each in line):
        return None
    line = max(lines, key=len)
    choice = chooser.choose(line)
    best = phrase_of(key, choice.entry.configuration.keys)
    return AxisFinding(f"{_SETTINGS[key]}: for {choice.entry.name}, {best} will do. {choice.reason}", line)


def _along(
    axis: Axis, found: Sequence[Configuration], chosen: Configuration, names: ConfigNames
) -> Iterator[AxisFinding]:
    def nearness(pair: Pair) -> int:
        return len(frozen(pair.base.keys) & frozen(chosen.keys))

    by_value = group(pairs(found, axis), lambda pair: names.describe(only(pair.other.keys, axis.keys)))
    for value, there in list(by_value.items())[:_MOST_VALUES]:
        workloads = group(there, lambda pair: frozen(pair.base.workload)).values()
        nearest = max(workloads, key=lambda own: (len({pair.base.loader for pair in own}), max(map(nearness, own))))
        libraries = group(nearest, lambda pair: library_of(pair.base, names))
        used = {name: max(own, key=nearness) for name, own in libraries.items()}
        covers = [each for pair in used.values() for each in (pair.base, pair.other)]
        yield AxisFinding(f"Speed with {value}, against {_BASES[axis]}: {_changes(used)}.", covers, axis)


def _changes(by_library: dict[str, Pair]) -> str:
    ratios = {name: ratio for name, pair in by_library.items() if (ratio := pair.ratio(choices=len(by_library)))}
    shown = [f"{name} {change_in_words(ratio)}" for name, ratio in ratios.items() if ratio.is_finding]
    parts = [", ".join(shown)] if shown else []
    rest = {name: ratio for name, ratio in ratios.items() if not ratio.is_finding}
    if near := {name: ratio for name, ratio in rest.items() if ratio.is_near_one}:
        parts.append(f"no change shown for {listed(list(near))} (within {reach_in_words(near.values())})")
    if unknown := [name for name in rest if name not in near]:
        parts.append(f"inconclusive for {listed(unknown)}" if parts else "inconclusive")
    return "; ".join(parts)
