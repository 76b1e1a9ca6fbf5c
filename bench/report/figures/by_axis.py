"""The figures that follow each loader along one axis of the sweep."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from loaderbench.formatting import amount, counted, percent_change
from loaderbench.report.figures.canvas import Chart, Plot
from loaderbench.report.figures.plots import MOST_VARIANTS, Mark, PlotSeries, bars, lines
from loaderbench.report.palette import palette_key
from loaderbench.results.columns import unit_words
from loaderbench.results.grouping import (
    BY_FILTER,
    BY_MODEL,
    BY_PADDING,
    BY_STORAGE,
    LOADER,
    Axis,
    ConfigKeys,
    Configuration,
    Pair,
    frozen,
    group,
    only,
    order_of,
    without,
)
from loaderbench.results.naming import ConfigNames
from loaderbench.results.statistics import Interval, rank_correlation

T = TypeVar("T")
MOST_SERIES = 16
_OF_DATA = ("timed_as", "dataset_fingerprint")  # a trial that ended early lacks them


@dataclass(frozen=True)
class Panel:
    """The configurations of one figure: only the loader and one axis vary among them."""

    fixed: ConfigKeys
    series: dict[str, list[Configuration]]  # by the loader's label; those without a result included
    left_out: int  # series beyond MOST_SERIES

    @property
    def members(self) -> list[Configuration]:
        return [configuration for line in self.series.values() for configuration in line]

    def gap(self, configuration: Configuration) -> str:
        """Why a configuration has no mark here, or nothing if it has one."""
        if not configuration.speed:
            return configuration.status
        return "" if configuration.keys.get("timed_as") == self.fixed.get("timed_as") else "timed another way"


def panels(found: Sequence[Configuration], axis: Sequence[str], names: ConfigNames) -> list[Panel]:
    """The panels in which some loader was measured at two values of the axis, in the order of `by_variety`."""
    runs = [configuration for configuration in found if configuration.keys["command"] == "run"]
    made = []
    for asked in group(runs, lambda each: frozen(without(each.keys, (*axis, *LOADER, *_OF_DATA)))).values():
        measured = [configuration for configuration in asked if configuration.speed]
        for alike in group(measured, lambda each: frozen(without(only(each.keys, _OF_DATA), axis))).values():
            if len({frozen(only(each.keys, LOADER)) for each in alike}) < len(alike):
                made.append(_panel(alike, asked, axis, names))
    return by_variety(made, lambda panel: panel.fixed, lambda panel: len(panel.members))


def by_variety(items: Sequence[T], keys: Callable[[T], ConfigKeys], size: Callable[[T], int]) -> list[T]:
    """The largest first, but every dataset and model has its turn before one has a second."""

    def kind(item: T) -> Hashable:
        return frozen(only(keys(item), ("dataset", "model", "machine_id")))

    kinds = group(sorted(items, key=size, reverse=True), kind).values()
    turns = [(turn, item) for alike in kinds for turn, item in enumerate(alike)]
    return [item for _, item in sorted(turns, key=lambda pair: pair[0])]


def _panel(alike: list[Configuration], asked: list[Configuration], axis: Sequence[str], names: ConfigNames) -> Panel:
    fixed = without(alike[0].keys, (*axis, *LOADER))
    data = fixed.get("dataset_fingerprint")
    members = [each for each in asked if not each.speed or without(each.keys, axis).get("dataset_fingerprint") == data]
    series = {}
    for label, line in sorted(group(members, lambda each: names.loader(each.keys)).items()):
        places = group(line, lambda each: frozen(only(each.keys, axis)))
        if len(places) > 1:
            series[label] = [max(there, key=alike.__contains__) for there in places.values()]
    return Panel(fixed, dict(list(series.items())[:MOST_SERIES]), max(len(series) - MOST_SERIES, 0))


INTERVALS = "Geometric means; lines are 95% intervals where there are repeats, and may run off the axis."
BY_SHARDING = Axis(("sharding",), lambda keys: False)


def speed_label(keys: ConfigKeys) -> str:
    return f"Speed ({unit_words(keys)}/s)"


def speed_by_batch_size(panel: Panel, names: ConfigNames) -> Chart:
    return _speed_along(panel, names, "batch_size", "Speed by batch size", "Batch size per rank")


def speed_by_workers(panel: Panel, names: ConfigNames) -> Chart:
    return _speed_along(panel, names, "workers", "Speed by workers", "Workers per rank")


def speed_up(panel: Panel, names: ConfigNames) -> Chart:
    series, unit, least = _gains(panel)
    ideal = {ranks: ranks / least for one in series for ranks in one.marks}
    plot = _over_ranks(series, unit, f"Speed-up over {counted(least, unit)} (×)", ideal, "{:.2f}×")
    return _chart(f"Gain from more {unit}s", panel, names, plot, _gaps(series))


def efficiency(panel: Panel, names: ConfigNames) -> Chart:
    gains, unit, least = _gains(panel)
    series = [
        replace(one, marks={n: Mark(m.value and m.value.scaled(100 * least / n), m.text) for n, m in one.marks.items()})
        for one in gains
    ]
    ideal = {ranks: 100.0 for one in series for ranks in one.marks}
    plot = _over_ranks(series, unit, "Efficiency (% of linear scaling)", ideal, "{:.0f}%")
    return _chart(f"Efficiency by number of {unit}s", panel, names, plot, _gaps(series))


def with_and_without_model(panel: Panel, names: ConfigNames) -> Chart:
    series, variants, note = _against_base(panel, names, BY_MODEL)
    for variant in variants[1:] if variants[0] == "no model" else []:
        marks = [[one.marks.get(name, Mark(None)).value for name in (variants[0], variant)] for one in series]
        both = [(a.value, b.value) for a, b in marks if a and b]
        rho = rank_correlation([a for a, _ in both], [b for _, b in both])
        figure = "needs three loaders that differ" if rho is None else f"{rho:.2f} over {len(both)} loaders"
        note += f" Rank correlation (Spearman) of no model with {variant}: {figure}."
    return _chart("With and without the model", panel, names, bars(series, variants, speed_label(panel.fixed)), note)


def filtered_and_unfiltered(panel: Panel, names: ConfigNames) -> Chart:
    def how(configuration: Configuration) -> str:
        return next((f", by {trial['filtered_by']}" for trial in configuration.ok if "filtered_by" in trial), "")

    series, variants, note = _against_base(panel, names, BY_FILTER, remark=how)
    note += " Building the filter counts as start-up, not against the speed."
    if panel.fixed.get("timed_as") == "epochs":
        note += " A filtered epoch is shorter, so the wait for its first batch weighs more."
    return _chart("Filtered against unfiltered", panel, names, bars(series, variants, speed_label(panel.fixed)), note)


def padded_bucketed_and_packed(panel: Panel, names: ConfigNames) -> Chart | None:
    def mark(line: Sequence[Configuration], configuration: Configuration) -> Mark:
        speed = configuration.speed.interval if configuration.speed else None
        return Mark(
            speed, f"{amount(speed.value if speed else None)} ({configuration.mean('padding_share') or 0:.0%} padding)"
        )

    present = {_padding(configuration) for configuration in panel.members}
    if len(present) < 2:  # only the data differs
        return None
    variants = [name for name in ("padded to the batch", "bucketed", "packed") if name in present]
    plot = bars(_series(panel, _padding, mark), variants, speed_label(panel.fixed))
    note = " Padding does not count towards a speed."
    note += " Bucketed batches leave a worker many at a time, which also saves overhead." * ("bucketed" in present)
    of_a_dataset = replace(
        panel, fixed={**panel.fixed, "dataset_fingerprint": ""}
    )  # or it would be described as a loader's own data
    return _chart("Padding, bucketing and packing", of_a_dataset, names, plot, note)


def _padding(configuration: Configuration) -> str:
    if BY_PADDING.is_base(configuration.keys):
        return "padded to the batch"
    return "bucketed" if configuration.keys.get("bucketing") else "packed"


def time_by_storage(panel: Panel, names: ConfigNames) -> Chart:
    return _time_or_speed(panel, names, BY_STORAGE, "Total time by storage location", "Speed by storage location")


def validation_time(panel: Panel, names: ConfigNames) -> Chart | None:
    if panel.fixed.get("phase") != "eval":
        return None
    return _time_or_speed(panel, names, BY_SHARDING, "Validation time by sharding", "Validation speed by sharding")


def validation_padding(panel: Panel, names: ConfigNames) -> Chart | None:
    def mark(_: Sequence[Configuration], configuration: Configuration) -> Mark:
        share = configuration.mean("padded_pixel_share")
        return Mark(None, "not measured") if share is None else Mark(Interval(100 * share), f"{share:.1%}")

    if all(configuration.mean("padded_pixel_share") is None for configuration in panel.members):
        return None
    series, variants, note = _variants(panel, names, BY_SHARDING, mark)
    plot = bars(series, variants, "Padded pixels (% of all)")
    return Chart(
        "Padding by sharding", _fixed(panel, names), f"The order decides it, so it has no interval.{note}", plot
    )


def _speed_along(panel: Panel, names: ConfigNames, key: str, title: str, x_label: str) -> Chart:
    def mark(_: Sequence[Configuration], configuration: Configuration) -> Mark:
        return Mark(configuration.speed.interval if configuration.speed else None)

    series = _series(panel, lambda each: each.keys[key], mark)
    return _chart(title, panel, names, lines(series, x_label, speed_label(panel.fixed)), _gaps(series))


def _gains(panel: Panel) -> tuple[list[PlotSeries], str, int]:
    least = min(configuration.keys["ranks"] for configuration in panel.members if not panel.gap(configuration))

    def mark(line: Sequence[Configuration], configuration: Configuration) -> Mark:
        base = next((each for each in line if each.keys["ranks"] == least), None)
        if base is None:
            return Mark(None, f"nothing at {least} to compare with")
        return Mark(Interval(1) if configuration is base else Pair(base, configuration).ratio())

    on_gpus = all(configuration.keys.get("gpus") == configuration.keys["ranks"] for configuration in panel.members)
    unit = "GPU" if on_gpus else "rank" if panel.fixed.get("device") == "cuda" else "CPU rank"
    return _series(panel, lambda each: each.keys["ranks"], mark), unit, least


def _over_ranks(series: Sequence[PlotSeries], unit: str, label: str, ideal: dict[float, float], pattern: str) -> Plot:
    """With only two rank counts, lines would overlap, so bars are drawn."""
    if len(ideal) > 2:
        return lines(series, f"{unit}s", label, ideal)
    ranks = max(ideal)
    variant = f"{counted(int(ranks), unit)} (linear scaling is {pattern.format(ideal[ranks])})"
    ends = []
    for one in series:
        mark = one.marks.get(ranks, Mark(None, "not run"))
        text = pattern.format(mark.value.value) if mark.value else mark.text
        ends.append(replace(one, marks={variant: Mark(mark.value, text)}))
    return bars(ends, [variant], label)


def _time_or_speed(panel: Panel, names: ConfigNames, axis: Axis, of_time: str, of_speed: str) -> Chart:
    """A steady window lasts as long as it is told to, so its total time says nothing."""
    if panel.fixed.get("protocol") == "steady":
        series, variants, note = _against_base(panel, names, axis)
        return _chart(of_speed, panel, names, bars(series, variants, speed_label(panel.fixed)), note)
    series, variants, note = _against_base(panel, names, axis, "total_s")
    if any(each.has_epochs_apart or each.has_epochs_pooled for each in panel.members):
        note += " A time covers all epochs, so it includes what a library gains from its cache."
    return _chart(of_time, panel, names, bars(series, variants, "Total time, with start-up (s)"), note)


def _against_base(
    panel: Panel,
    names: ConfigNames,
    axis: Axis,
    column: str = "",
    remark: Callable[[Configuration], str] = lambda _: "",
) -> tuple[list[PlotSeries], list[str], str]:
    """Bars of `column`, by default the speed, each labelled with its change from the axis's base."""

    def mark(line: Sequence[Configuration], configuration: Configuration) -> Mark:
        if not (sample := configuration.sample(column) if column else configuration.speed):
            return Mark(None, "not measured")
        base = next((each for each in line if axis.is_base(each.keys)), configuration)
        text = amount(sample.interval.value) + (" s" if column == "total_s" else "")
        if base is not configuration and (ratio := Pair(base, configuration).ratio(column)):
            text += f" ({percent_change(ratio.value)}{remark(configuration)})"
        return Mark(sample.interval, text)

    series, variants, note = _variants(panel, names, axis, mark)
    if any(axis.is_base(configuration.keys) for configuration in panel.members):
        note = f" Percentages are against {variants[0]}.{note}"
    return series, variants, note


def _variants(
    panel: Panel, names: ConfigNames, axis: Axis, mark: Callable[[Sequence[Configuration], Configuration], Mark]
) -> tuple[list[PlotSeries], list[str], str]:
    def name(configuration: Configuration) -> str:
        plain = {"filter": "unfiltered", "sharding": "sharding=auto"}.get(axis.keys[0], "")
        return names.describe(only(configuration.keys, axis.keys)) or plain

    ordered = sorted(panel.members, key=lambda each: [order_of(each.keys.get(key)) for key in axis.keys])
    variants = list(dict.fromkeys(map(name, ordered)))
    note = f" {len(variants) - MOST_VARIANTS} more are in summary.csv." if len(variants) > MOST_VARIANTS else ""
    return _series(panel, name, mark), variants[:MOST_VARIANTS], note


def _series(
    panel: Panel,
    place: Callable[[Configuration], object],
    mark: Callable[[Sequence[Configuration], Configuration], Mark],
) -> list[PlotSeries]:
    """`mark` is given a series' measured configurations, and one of them."""
    series = []
    for label, line in panel.series.items():
        measured = [each for each in line if not panel.gap(each)]
        marks = {place(each): Mark(None, panel.gap(each)) for each in line}
        marks |= {place(each): mark(measured, each) for each in measured}
        series.append(PlotSeries(palette_key(line[0]), label, marks))
    return series


def _gaps(series: Sequence[PlotSeries]) -> str:
    gaps = [f"{one.label} at {x} ({mark.text})" for one in series for x, mark in one.marks.items() if not mark.value]
    more = f" and {len(gaps) - 6} more" if len(gaps) > 6 else ""
    return f" No result: {', '.join(gaps[:6])}{more}." if gaps else ""


def _chart(title: str, panel: Panel, names: ConfigNames, plot: Plot, note: str) -> Chart:
    more = f" {panel.left_out} more series are in summary.csv." if panel.left_out else ""
    return Chart(title, _fixed(panel, names), INTERVALS + note + more, plot)


def _fixed(panel: Panel, names: ConfigNames) -> str:
    return f"Held fixed: {names.describe(panel.fixed)}"
