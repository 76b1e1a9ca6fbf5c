"""The figures that set the loaders of one workload side by side."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from numpy.typing import NDArray

from loaderbench.formatting import amount, bounds, counted, factor, percent_change
from loaderbench.report.figures.by_axis import speed_label
from loaderbench.report.figures.canvas import GREY, Chart, Plot
from loaderbench.report.figures.panels import MOST_SERIES
from loaderbench.report.figures.plots import Mark, PlotSeries, Threshold, bars, beside, points, row_height, rows, stacks
from loaderbench.report.figures.titles import method, span
from loaderbench.report.palette import Palette, palette_key
from loaderbench.report.ranking import Ranking
from loaderbench.report.safety import Verified, safety_row
from loaderbench.results.columns import TrialRow
from loaderbench.results.costs import Costs, demand_words
from loaderbench.results.grouping import BY_PROTOCOL, Configuration, Pair, group
from loaderbench.results.load import Results
from loaderbench.results.naming import ConfigNames
from loaderbench.results.statistics import Interval, LogStats, rank_correlation

_PARTS = {"start-up": "init_s", "first batch": "first_batch_s", "waiting": "total_wait_s", "step": "total_step_s"}
_BINS = 240  # strokes across a row of waits
INTERVALS = "Geometric means; lines are 95% intervals where there are repeats, and may run off the axis."


def ranked_speeds(ranking: Ranking) -> Chart:
    entries = {entry.configuration: entry for entry in ranking.entries}

    def marks(configuration: Configuration) -> dict[str, Mark]:
        entry = entries[configuration]
        ratio = "" if entry is ranking.entries[0] else f"{factor(entry.to_fastest.value)}×, "
        speed = f"{amount(entry.speed.interval.value)}/s {entry.basis}".strip()
        text = f"{speed} ({ratio}{ranking.verdict(entry)})"
        return {"": Mark(entry.speed.interval, text)}

    series = _series(ranking, marks)
    note = "Lines are 95% intervals where there are repeats, and may run off the axis. Ratios are against the first"
    is_paired = bool(ranking.entries[0].speeds.by_round)
    note += ", round by round, so a verdict can hold though lines overlap." if is_paired else "."
    return _chart(
        "Ranking by speed",
        ranking,
        series,
        note,
        bars(series, [""], speed_label(ranking.entries[0].configuration.keys)),
    )


def cores_per_accelerator(ranking: Ranking, results: Results) -> Chart | None:
    def marks(configuration: Configuration) -> dict[str, Mark]:
        costs = Costs.of(configuration)
        if not (cores := costs.cores_per_accelerator):
            return {}
        text = amount(cores.value) + (f" ({bounds(cores)})" if bounds(cores) else "")
        return {"": Mark(cores, text + (f"\nat most {amount(costs.bound.value)}/s" if costs.bound else ""))}

    first = ranking.entries[0].configuration
    if not (demand := Costs.of(first).demand) or not (series := _series(ranking, marks)):
        return None
    needed = sorted(mark.value.value for one in series for mark in one.marks.values() if mark.value)
    title = f"Each accelerator needs {span([f'{cores:,.1f}' for cores in needed])} cores for loading"
    threshold = None
    if here := results.machines.get(first.keys.get("machine_id", ""), {}).get("usable_cores"):
        title, threshold = f"{title}; this host has {here}", Threshold(here, f"this host's {counted(here, 'core')}")
    note = method([entry.configuration for entry in ranking.entries])
    note += " “At most”: with any number of workers."
    chart = _chart(
        title,
        ranking,
        series,
        note,
        bars(series, [""], "Cores for each accelerator (the demand × a sample's CPU time)", threshold),
    )
    return replace(chart, fixed=f"For {demand_words(demand)}. {chart.fixed}")


def first_and_later_epochs(ranking: Ranking) -> Chart | None:
    variants = ["first epoch", "later epochs"]

    def marks(configuration: Configuration) -> dict[str, Mark]:
        if not (configuration.speed and configuration.later_speed):
            return {}
        speeds = configuration.speed.interval, configuration.later_speed.interval
        return {name: Mark(speed, f"{amount(speed.value)}/s") for name, speed in zip(variants, speeds, strict=True)}

    if not (series := _series(ranking, marks)):
        return None
    note = f"{INTERVALS} The ranking goes by the first epoch. A cache serves later ones only if the data fits in it."
    plot = bars(series, variants, speed_label(ranking.entries[0].configuration.keys))
    return _chart("The first epoch against later ones", ranking, series, note, plot)


def where_time_goes(ranking: Ranking) -> Chart | None:
    def marks(configuration: Configuration) -> dict[str, Mark]:
        total, mean = configuration.sample("total_s"), configuration.mean("total_s")
        if not total or not mean:
            return {}
        shares = {part: (configuration.mean(column) or 0) / mean for part, column in _PARTS.items()}
        shares["other"] = max(1 - sum(shares.values()), 0)
        parts = {part: Mark(Interval(share * total.interval.value)) for part, share in shares.items()}
        return parts | {"total": Mark(total.interval, f"{amount(total.interval.value)} s")}

    if not (series := _series(ranking, marks)):
        return None
    note = f"{INTERVALS} From opening the loader to the last step."
    if ranking.entries[0].configuration.keys.get("protocol") == "steady":
        note += " A steady trial runs for a set time, so a shorter bar is not a faster loader."
    return _chart("Where the time goes", ranking, series, note, stacks(series, [*_PARTS, "other"], "Time (s)"))


def wait_tail(ranking: Ranking) -> Chart | None:
    columns = {"median": "wait_p50_ms", "99th percentile": "wait_p99_ms"}

    def marks(configuration: Configuration) -> dict[str, Mark]:
        waits = {name: sample.interval for name, column in columns.items() if (sample := configuration.sample(column))}
        return {name: Mark(wait, f"{amount(wait.value)} ms") for name, wait in waits.items()}

    if not (series := _series(ranking, marks)):
        return None
    plot = bars(series, list(columns), "Wait for a batch (ms)")
    return _chart("The tail of batch waits", ranking, series, INTERVALS, plot)


def waits_over_time(ranking: Ranking, results: Results) -> Chart | None:
    traces: list[tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.bool_]]] = []

    def marks(configuration: Configuration) -> dict[str, Mark]:
        trace = results.trace(min(configuration.ok, key=lambda trial: trial.get("repeat", 0)))
        if trace is None or not len(steps := np.flatnonzero(trace["rank"] == 0)[1:]):
            return {}
        arrived = trace["arrived"][steps]
        traces.append((arrived, 1000 * (arrived - trace["asked"][steps]), trace["in_window"][steps].astype(bool)))
        return {"longest": Mark(None, f"up to {amount(float(traces[-1][1].max()))} ms")}

    def draw(axes: Axes, palette: Palette) -> list[Artist]:
        end = 1.02 * max(float(times.max()) for times, _, _ in traces)
        for row, (one, (times, waits, timed)) in enumerate(zip(series, traces, strict=True)):
            for chosen, opacity in ((~timed, 0.3), (timed, 1.0)):
                longest = np.zeros(_BINS)
                np.maximum.at(longest, (times[chosen] / end * _BINS).astype(int), waits[chosen])
                at = np.flatnonzero(longest)
                tops = row + 0.42 - 0.84 * longest[at] / (waits.max() or 1)
                colour = palette.colour(one.loader)
                axes.vlines((at + 0.5) * end / _BINS, row + 0.42, tops, color=colour, alpha=opacity, linewidth=1)
            beside(axes, row, one.marks["longest"].text)
        rows(axes, series, "Time since the first batch was asked for (s)", end)
        return [Patch(color=GREY, alpha=0.3, label="warm-up"), Patch(color=GREY, label="timed")]

    if not (series := _series(ranking, marks)):
        return None
    note = (
        "A stroke for each batch after the first (the longest, where several coincide), as tall as the wait for it; "
        "each row has its own scale. First repeat, rank 0."
    )
    plot = Plot(max(len(series) * max(row_height(series), 0.36), 0.9), draw)
    return _chart("Batch waits over time", ranking, series, note, plot)


def speed_against_cpu(ranking: Ranking) -> Chart | None:
    def in_window(trial: TrialRow) -> float:
        return float(trial.get("cpu_ms_per_sample", 0) * trial["samples_per_s"] / 1000)

    def in_trial(trial: TrialRow) -> float:
        """All that results of 0.1.0 have. A start-up on one core, such as FFCV's, lowers it."""
        return float(trial.get("cpu_s", 0) / trial["total_s"]) if trial.get("total_s") else 0

    title = "Speed against CPU"
    return _speed_against(ranking, in_window, title, "Cores that loading keeps busy") or _speed_against(
        ranking, in_trial, title, "Cores kept busy, on average over start-up and loading"
    )


def speed_against_memory(ranking: Ranking) -> Chart | None:
    def memory(trial: TrialRow) -> float:
        return float(trial.get("peak_memory_mb", 0))

    return _speed_against(ranking, memory, "Speed against memory", "Peak memory of all processes (MB)")


def speed_against_shuffle(ranking: Ranking, verified: Verified) -> Chart | None:
    lines = {entry.configuration: safety_row(entry, verified) for entry in ranking.entries}

    def marks(configuration: Configuration) -> dict[Interval, Mark]:
        quality = lines[configuration].shuffle_quality
        return (
            {Interval(quality): Mark(configuration.speed.interval)}
            if quality is not None and configuration.speed
            else {}
        )

    if len(series := _series(ranking, marks)) < 2 or not ranking.entries[0].configuration.keys.get("shuffle"):
        return None
    speed = speed_label(ranking.entries[0].configuration.keys)
    plot = points(series, "Shuffle quality (0 is stored order, 1 a true permutation)", speed)

    def draw(axes: Axes, palette: Palette) -> Sequence[Artist]:
        entries = plot.draw(axes, palette)
        axes.set_xlim(-0.03, 1.03)
        return entries

    return _chart("Speed against shuffle quality", ranking, series, INTERVALS, Plot(plot.height, draw))


def cutoff_against_epochs(pairs: Sequence[Pair], names: ConfigNames) -> Chart:
    """`pairs` are of one workload."""
    series, whole, cut = [], [], []
    for label, own in sorted(group(pairs, lambda pair: names.loader(pair.base.keys)).items())[:MOST_SERIES]:
        speeds = [(p.base.speed.interval, p.other.speed.interval) for p in own if p.base.speed and p.other.speed]
        series.append(PlotSeries(palette_key(own[0].base), label, {x: Mark(y) for x, y in speeds}))
        whole += [x.value for x, _ in speeds]
        cut += [y.value for _, y in speeds]
    errors = [y / x for x, y in zip(whole, cut, strict=True)]
    note = f"{INTERVALS} A point for each configuration. The cutoff is off by {percent_change(median(errors))}"
    note += (
        f" in the median, from {percent_change(min(errors))} to {percent_change(max(errors))}."
        if len(errors) > 1
        else "."
    )
    if (rho := rank_correlation(whole, cut)) is not None:
        note += f" Rank correlation (Spearman): {rho:.2f}."
    keys = pairs[0].other.keys
    common = {key: value for key, value in keys.items() if all(pair.other.keys.get(key) == value for pair in pairs)}
    fixed = names.describe(common, hide=(*BY_PROTOCOL.keys, "loader", "loader_version"))
    cutoff = f"{keys['protocol.batches']}-batch cutoff" if "protocol.batches" in keys else "cutoff"
    unit = pairs[0].base.unit
    plot = points(series, f"Speed over whole epochs ({unit}/s)", f"Speed by the {cutoff}\n({unit}/s)", "exact")
    return Chart(f"How well the {cutoff} predicts whole epochs", f"Held fixed: {fixed}", note, plot)


def _speed_against(ranking: Ranking, cost: Callable[[TrialRow], float], title: str, x_label: str) -> Chart | None:
    def marks(configuration: Configuration) -> dict[Interval, Mark]:
        costs = [value for value in map(cost, configuration.ok) if value > 0]
        return (
            {LogStats.of(costs).interval: Mark(configuration.speed.interval)} if costs and configuration.speed else {}
        )

    series = _series(ranking, marks)
    speed = speed_label(ranking.entries[0].configuration.keys)
    return _chart(title, ranking, series, INTERVALS, points(series, x_label, speed)) if len(series) > 1 else None


def _series(
    ranking: Ranking, marks: Callable[[Configuration], dict[str, Mark] | dict[Interval, Mark]]
) -> list[PlotSeries]:
    series = []
    for entry in ranking.entries[:MOST_SERIES]:
        label = f"{entry.name} ({own})" if (own := ranking.own_settings(entry)) else entry.name
        series.append(PlotSeries(palette_key(entry.configuration), label, marks(entry.configuration)))
    return [one for one in series if one.marks]


def _chart(title: str, ranking: Ranking, series: Sequence[PlotSeries], note: str, plot: Plot) -> Chart:
    if any(entry.tried > 1 for entry in ranking.entries):
        note += " Each loader is at the fastest of its settings."
    if len(series) < len(ranking.entries):
        note += f" Shown: {len(series)} of {len(ranking.entries)}; summary.csv has all."
    return Chart(title, f"Held fixed: {ranking.held_fixed}", note, plot)
