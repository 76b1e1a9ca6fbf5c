"""The figures that follow each loader along one axis of the sweep."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from loaderbench.formatting import amount, counted, listed
from loaderbench.report.figures.canvas import Chart, Plot
from loaderbench.report.figures.panels import Panel
from loaderbench.report.figures.plots import MOST_VARIANTS, Mark, PlotSeries, Threshold, bars, lines
from loaderbench.report.figures.titles import finding, method
from loaderbench.report.palette import palette_key
from loaderbench.results.columns import unit_words
from loaderbench.results.costs import Costs, demand_words
from loaderbench.results.grouping import (
    BY_FILTER,
    BY_MODEL,
    BY_PADDING,
    BY_STORAGE,
    Axis,
    ConfigKeys,
    Configuration,
    Pair,
    only,
    order_of,
)
from loaderbench.results.naming import ConfigNames, change_in_words
from loaderbench.results.statistics import MARGIN, Interval, rank_correlation
from loaderbench.settings import Demand

BY_SHARDING = Axis(("sharding",), lambda keys: False)
_FEWEST_TO_CORRELATE = 5  # the orders of fewer loaders often agree by chance
_MOST_GAPS = 6  # that a note names

Place = Callable[[Configuration], object]  # where a configuration stands on the axis: a number, or a variant's name
Marker = Callable[[Sequence[Configuration], Configuration], Mark]  # is given a series' measured ones, and one of them


def speed_label(keys: ConfigKeys) -> str:
    return f"Speed ({unit_words(keys)}/s)"


def speed_by_batch_size(panel: Panel, names: ConfigNames) -> Chart:
    return _speed_along(panel, "batch_size", "Going from batches of {} to {}", "Batch size per rank")


def speed_by_workers(panel: Panel, names: ConfigNames) -> Chart:
    return _speed_along(panel, "workers", "Going from {} to {} workers", "Workers per rank")


def speed_by_ranks(panel: Panel, names: ConfigNames) -> Chart:
    """With only two rank counts, lines would overlap, so bars are drawn."""
    unit, counts = _rank_unit(panel), sorted({each.keys["ranks"] for each in panel.members})
    change = f"Going from {{}} to {{}} {unit}s"
    if len(counts) > 2:
        return _speed_along(panel, "ranks", change, f"{unit}s")
    variants = [counted(count, unit) for count in counts]
    series = _against(panel, lambda each: counted(each.keys["ranks"], unit), variants[0])
    title = _finding(
        change.format(counts[0], counts[-1]), panel, lambda each: each.keys["ranks"], counts[0], counts[-1]
    )
    plot = bars(series, variants, f"Speed of all ranks together ({unit_words(panel.fixed)}/s)")
    return _chart(title, panel, plot, f" Linear scaling would be {counts[-1] / counts[0] - 1:+.0%}.")


def speed_up(panel: Panel, names: ConfigNames) -> Chart | None:
    series, least = _gains(panel)
    ideal, unit = {ranks: ranks / least for one in series for ranks in one.marks}, _rank_unit(panel)
    plot = lines(series, f"{unit}s", f"Speed-up over {counted(least, unit)} (×)", ideal)
    return _chart(f"Gain from more {unit}s", panel, plot, _gaps(series)) if len(ideal) > 2 else None


def efficiency(panel: Panel, names: ConfigNames) -> Chart | None:
    gains, least = _gains(panel)
    series = [
        replace(one, marks={n: Mark(m.value and m.value.scaled(100 * least / n), m.text) for n, m in one.marks.items()})
        for one in gains
    ]
    ideal, unit = {ranks: 100.0 for one in series for ranks in one.marks}, _rank_unit(panel)
    plot = lines(series, f"{unit}s", "Efficiency (% of linear scaling)", ideal)
    return _chart(f"Efficiency by number of {unit}s", panel, plot, _gaps(series)) if len(ideal) > 2 else None


def with_and_without_model(panel: Panel, names: ConfigNames) -> Chart:
    place, variants, note = _variants(panel, names, BY_MODEL)
    series, first, last = _against(panel, place, variants[0]), variants[0], variants[-1]
    marks = [[one.marks.get(name, Mark(None)).value for name in (first, last)] for one in series]
    both = [(a.value, b.value) for a, b in marks if a and b]
    rho = rank_correlation([a for a, _ in both], [b for _, b in both]) if len(both) >= _FEWEST_TO_CORRELATE else None
    note += "" if rho is None else f" Rank correlation (Spearman) of {first} with {last}: {rho:.2f}."
    change = f"Adding the model ({last})" if first == "no model" else f"Going from {first} to {last}"
    title = _finding(change.replace("model (emulated model, ", "emulated model ("), panel, place, first, last)
    return _chart(title, panel, bars(series, variants, speed_label(panel.fixed)), note)


def filtered_and_unfiltered(panel: Panel, names: ConfigNames) -> Chart:
    def how(configuration: Configuration) -> str:
        return next((f", by {trial['filtered_by']}" for trial in configuration.ok if "filtered_by" in trial), "")

    place, variants, note = _variants(panel, names, BY_FILTER)
    first, last = variants[0], variants[-1]
    note += " Building the filter counts as start-up."
    if panel.fixed.get("timed_as") == "epochs":
        note += " A filtered epoch is shorter, so the wait for its first batch weighs more."
    change = "Filtering by class" if variants == ["unfiltered", last] else f"Going from {first} to {last}"
    plot = bars(_against(panel, place, first, remark=how), variants, speed_label(panel.fixed))
    return _chart(_finding(change, panel, place, first, last), panel, plot, note)


def padded_bucketed_and_packed(panel: Panel, names: ConfigNames) -> Chart | None:
    def mark(_: Sequence[Configuration], configuration: Configuration) -> Mark:
        speed, share = _speed(configuration), configuration.mean("padding_share") or 0
        return Mark(speed, f"{amount(speed.value if speed else None)} ({share:.0%} padding)")

    present = {_padding(configuration) for configuration in panel.members}
    if len(present) < 2:  # only the data differs
        return None
    variants = [name for name in ("padded to the batch", "bucketed", "packed") if name in present]
    plot = bars(_series(panel, _padding, mark), variants, speed_label(panel.fixed))
    note = " Padding does not count towards a speed."
    note += " Bucketed batches leave a worker many at a time, which also saves overhead." * ("bucketed" in present)
    return _chart("Padding, bucketing and packing", panel, plot, note)


def time_by_storage(panel: Panel, names: ConfigNames) -> Chart:
    """Speeds against the demand, if there is one. Otherwise total times, where the protocol gives them a meaning."""
    place, variants, note = _variants(panel, names, BY_STORAGE)
    first, last = variants[0], variants[-1]
    change = f"Reading from {last}" if first == "local disk" else f"Going from {first} to {last}"
    change = change.replace(", simulated", " over a simulated")
    demand = _demand(panel)
    column = "total_s" if _has_total_times(panel) and not demand else ""
    title = _finding(change, panel, place, first, last, column)
    line = None
    if demand:
        keep_up = {Costs.of(each).keeps_up for each in panel.measured}
        title += ". All keep up with the demand" * (keep_up == {True})
        if keep_up == {False} and first == "local disk":  # so the remote storage is not what falls short
            title += ". Even from local disk, none meets the demand"
        ranks = panel.fixed["ranks"]
        line = Threshold(ranks * demand.samples_per_s, "demand" + f" of {ranks} ranks" * (ranks > 1))
        note += f" Demand: {demand_words(demand)}."
    plot = bars(_against(panel, place, first, column), variants, _label(panel, column), line)
    return _chart(title, panel, plot, note + _of_epochs(panel, column))


def validation_time(panel: Panel, names: ConfigNames) -> Chart | None:
    if panel.fixed.get("phase") != "eval":
        return None
    place, variants, note = _variants(panel, names, BY_SHARDING)
    column = "total_s" if _has_total_times(panel) else ""
    plot = bars(_against(panel, place, variants[0], column), variants, _label(panel, column))
    title = f"Validation {'time' if column else 'speed'} by sharding"
    return _chart(title, panel, plot, note + _of_epochs(panel, column))


def validation_padding(panel: Panel, names: ConfigNames) -> Chart | None:
    def mark(_: Sequence[Configuration], configuration: Configuration) -> Mark:
        share = configuration.mean("padded_pixel_share")
        return Mark(None, "not measured") if share is None else Mark(Interval(100 * share), f"{share:.1%}")

    if all(configuration.mean("padded_pixel_share") is None for configuration in panel.members):
        return None
    place, variants, note = _variants(panel, names, BY_SHARDING)
    plot = bars(_series(panel, place, mark), variants, "Padded pixels (% of all)")
    return Chart("Padding by sharding", _fixed(panel), f"The order decides it, so it has no interval.{note}", plot)


def _padding(configuration: Configuration) -> str:
    if BY_PADDING.is_base(configuration.keys):
        return "padded to the batch"
    return "bucketed" if configuration.keys.get("bucketing") else "packed"


def _speed(configuration: Configuration) -> Interval | None:
    return configuration.speed.interval if configuration.speed else None


def _speed_along(panel: Panel, key: str, change: str, x_label: str) -> Chart:
    """The title compares the two ends of the axis: its best point would be one that noise had helped to pick."""
    series = _series(panel, lambda each: each.keys[key], lambda _, each: Mark(_speed(each)))
    least, most = (pick(each.keys[key] for each in panel.measured) for pick in (min, max))
    change = change.format(least, most).replace(" to 1 workers", " to 1 worker")
    title = _finding(change, panel, lambda each: each.keys[key], least, most, choices=len(series))
    return _chart(title, panel, lines(series, x_label, speed_label(panel.fixed)), _gaps(series))


def _rank_unit(panel: Panel) -> str:
    if all(each.keys.get("gpus") == each.keys["ranks"] for each in panel.members):
        return "GPU"
    return "rank" if any(each.keys.get("gpus") for each in panel.members) else "CPU rank"


def _gains(panel: Panel) -> tuple[list[PlotSeries], int]:
    """Each speed over that with the fewest ranks, and that number of ranks."""
    least = min(configuration.keys["ranks"] for configuration in panel.measured)

    def mark(line: Sequence[Configuration], configuration: Configuration) -> Mark:
        base = next((each for each in line if each.keys["ranks"] == least), None)
        if base is None:
            return Mark(None, f"nothing at {least} to compare with")
        return Mark(Interval(1) if configuration is base else Pair(base, configuration).ratio())

    return _series(panel, lambda each: each.keys["ranks"], mark), least


def _demand(panel: Panel) -> Demand | None:
    """The demand, if it is the same for all, as is the number of ranks, and the speeds are in samples."""
    first, *others = (Costs.of(each).demand for each in panel.measured)
    if not first or "ranks" not in panel.fixed or "unit" in panel.fixed:
        return None
    rates = (one.samples_per_s if one else 0 for one in others)
    return first if all(math.isclose(rate, first.samples_per_s, rel_tol=MARGIN - 1) for rate in rates) else None


def _has_total_times(panel: Panel) -> bool:
    """A steady window lasts as long as it is told to, so its total time says nothing."""
    return all(each.keys.get("protocol") != "steady" for each in panel.members)


def _label(panel: Panel, column: str) -> str:
    return "Total time, with start-up (s)" if column else speed_label(panel.fixed)


def _of_epochs(panel: Panel, column: str) -> str:
    has_several = any(each.has_epochs_apart or each.has_epochs_pooled for each in panel.members)
    return " A time covers all epochs, so it includes what a library gains from its cache." * bool(
        column and has_several
    )


def _pairs(panel: Panel, place: Place, first: object, last: object) -> dict[str, Pair]:
    """Each series that was measured at both places, by its label."""
    found = {}
    for label, line in panel.series.items():
        at = {place(each): each for each in line if each not in panel.gaps}
        if first != last and first in at and last in at:
            found[label] = Pair(at[first], at[last])
    return found


def _comparisons(panel: Panel) -> int:
    return max(len(panel.measured) - len(panel.series), 1)


def _finding(
    change: str, panel: Panel, place: Place, first: object, last: object, column: str = "", choices: int = 0
) -> str:
    pairs = _pairs(panel, place, first, last)
    return finding(change, pairs, choices or _comparisons(panel), column, "total time" if column else "speed")


def _against(
    panel: Panel, place: Place, first: str, column: str = "", remark: Callable[[Configuration], str] = lambda _: ""
) -> list[PlotSeries]:
    """Marks of `column`, by default the speed, each labelled with its change from the variant `first`."""

    def mark(line: Sequence[Configuration], configuration: Configuration) -> Mark:
        if not (sample := configuration.sample(column) if column else configuration.speed):
            return Mark(None, "not measured")
        base = next((each for each in line if place(each) == first), configuration)
        text = amount(sample.interval.value) + (" s" if column else "")
        if base is not configuration and (ratio := Pair(base, configuration).ratio(column, _comparisons(panel))):
            text += f" ({change_in_words(ratio)}{remark(configuration)})"
        return Mark(sample.interval, text)

    return _series(panel, place, mark)


def _variants(panel: Panel, names: ConfigNames, axis: Axis) -> tuple[Place, list[str], str]:
    """How a configuration's variant is named, the names in order with the axis's base first, and a note on the rest."""

    def name(configuration: Configuration) -> str:
        plain = {"filter": "unfiltered", "sharding": "sharding=auto"}.get(axis.keys[0], "")
        return names.describe(only(configuration.keys, axis.keys)) or plain

    ordered = sorted(panel.members, key=lambda each: [order_of(each.keys.get(key)) for key in axis.keys])
    variants = list(dict.fromkeys(map(name, ordered)))
    note = f" {len(variants) - MOST_VARIANTS} more are in summary.csv." if len(variants) > MOST_VARIANTS else ""
    return name, variants[:MOST_VARIANTS], note


def _series(panel: Panel, place: Place, mark: Marker) -> list[PlotSeries]:
    series = []
    for label, line in panel.series.items():
        measured = [each for each in line if each not in panel.gaps]
        marks = {place(each): Mark(None, panel.gaps[each]) for each in line if each in panel.gaps}
        marks |= {place(each): mark(measured, each) for each in measured}
        series.append(PlotSeries(palette_key(line[0]), label, marks))
    return series


def _gaps(series: Sequence[PlotSeries]) -> str:
    gaps = [f"{one.label} at {x} ({mark.text})" for one in series for x, mark in one.marks.items() if not mark.value]
    return f" No result: {listed(gaps, _MOST_GAPS)}." if gaps else ""


def _chart(title: str, panel: Panel, plot: Plot, note: str) -> Chart:
    left_out = len(panel.every_series) - len(panel.series)
    more = f" {left_out} more series are in summary.csv." if left_out else ""
    return Chart(title, _fixed(panel), method(panel.measured) + note + more, plot)


def _fixed(panel: Panel) -> str:
    return f"Held fixed: {', '.join(panel.phrases)}"
