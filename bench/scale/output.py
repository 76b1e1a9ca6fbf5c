"""A projection as a table for the terminal, as scale.csv, and as a section of the report with its figures."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from loaderbench.console import tabulated
from loaderbench.formatting import amount, counted, percent
from loaderbench.report.figures.canvas import GREY, Chart, Plot
from loaderbench.report.palette import Palette
from loaderbench.report.sections import save_section
from loaderbench.results.columns import WARNING_SEPARATOR
from loaderbench.results.grouping import frozen, group, without
from loaderbench.results.load import Results
from loaderbench.results.sheet import write_sheet
from loaderbench.scale.projection import BATCHES_PER_RANK, REPLACED, CloseUp, Projection, Question, Table, TracedLoader
from loaderbench.scale.replay import Cluster
from loaderbench.scale.sgd import DIVERGED, PARAMETERS

Style = dict[str, Any]
Draw = Callable[[Axes, Palette], list[Artist]]

_LABELS = {"bsp": "BSP", "ssp": "SSP", "asp": "ASP", "pbsp": "pBSP", "pssp": "pSSP"}
_MODEL = (
    "These are projections, not measurements. Each rank replays the batch times of a one-rank trial from a random "
    "place, through a prefetch queue. Every rank has as many cores as that trial had, and communication between "
    "ranks takes no time. Efficiency is speed over that of as many undisturbed ranks that never wait for each other."
)
# Muted colours, since the bright ones stand for libraries. A sampled barrier has its full version's, dashed.
_STYLES: dict[str, Style] = {
    "bsp": {"color": "#222222", "linestyle": "-", "marker": "o"},
    "pbsp": {"color": "#222222", "linestyle": "--", "marker": "s"},
    "ssp": {"color": "#AA4499", "linestyle": "-", "marker": "^"},
    "pssp": {"color": "#AA4499", "linestyle": "--", "marker": "D"},
    "asp": {"color": "#999933", "linestyle": ":", "marker": "v"},
}
_MOST_WORKLOADS, _MOST_LINES = 4, 14
_ASSUMED = "Replayed from one-rank trials; communication between ranks takes no time."


def _label(name: str, question: Question) -> str:
    barrier = question.barrier(name)
    knobs = [f"s = {barrier.staleness}"] * ("ssp" in name) + [f"β = {barrier.sample}"] * name.startswith("p")
    return _LABELS[name] + (f" ({', '.join(knobs)})" if knobs else "")


def _conditions(cluster: Cluster) -> str:
    return ", ".join(_each_condition(cluster))


def _each_condition(cluster: Cluster) -> Iterator[str]:
    yield f"a {cluster.step_ms:g} ms step" if cluster.step_ms else "no step"
    if cluster.stragglers:
        yield f"{100 * cluster.stragglers:g}% of the ranks (rounded) stepping {cluster.slowdown:g}× slower"
    if cluster.tail:
        yield f"batch times stretched by a Pareto tail of index {cluster.tail:g}"
    if cluster.churn:
        yield f"a rank leaving after {100 * cluster.churn:g}% of steps for about {cluster.away_s:g} s"
    if cluster.storage_mbps:
        yield f"{cluster.storage_mbps:,g} Mbit/s of storage for all ranks"


def _answer(table: Table, measured: TracedLoader, question: Question) -> str:
    ranks = question.cluster.ranks
    first, *others = ((_LABELS[name], table[measured, name, ranks]) for name in question.barriers)
    rest = ", ".join(f"{name} {percent(projection.efficiency)}" for name, projection in others)
    return (
        f"On {counted(ranks, 'rank')} with {_conditions(question.cluster)}, {measured.name} is projected to deliver "
        f"{amount(first[1].samples_per_s)} samples/s under {first[0]}, an efficiency of {percent(first[1].efficiency)}"
        + (f" ({rest})." if rest else ".")
    )


def _short_trace(measured: TracedLoader, ranks: int) -> str:
    return (
        f"Its trace of {len(measured.feed.trace):,} batches is too short for {counted(ranks, 'rank')}: with fewer than "
        f"{BATCHES_PER_RANK} batches a rank it misses the tail, so the projection is likely too good. "
        "Raise protocol.seconds or repeats."
    )


def cautions(loaders: Sequence[TracedLoader], question: Question) -> Iterator[str]:
    """Each warning once, however many loaders have it."""
    if short := [each for each in loaders if each.misses_the_tail(question.cluster.ranks)]:
        shortest = min(short, key=lambda each: len(each.feed.trace))
        ranks = min(ranks for ranks in question.ranks if shortest.misses_the_tail(ranks))
        more = f" Open marks and scale.csv show {counted(len(short) - 1, 'other')} like it." if short[1:] else ""
        yield f"{shortest.name}: {_short_trace(shortest, ranks)}{more}"
    pairs = [(each, caution) for each in loaders for caution in each.cautions]
    for (each, caution), *more_pairs in group(pairs, lambda pair: pair[1].code).values():
        others = f" scale.csv shows {counted(len(more_pairs), 'other')} like it." if more_pairs else ""
        yield f"{each.name}: {caution.text}{others}"


def terminal_table(table: Table, loaders: Sequence[TracedLoader], question: Question) -> Iterator[str]:
    yield f"Projected samples/s (and efficiency), with {_conditions(question.cluster)}"
    for measured in loaders:
        yield f"\n{measured.name}; {measured.workload}; a queue of {measured.feed.depth}"
        rows = [["Ranks", *(_LABELS[name] for name in question.barriers)]]
        for ranks in question.ranks:
            cells = (table[measured, name, ranks] for name in question.barriers)
            rows.append([f"{ranks:,}", *(f"{amount(p.samples_per_s)} ({percent(p.efficiency)})" for p in cells)])
        yield from (f"  {line}" for line in tabulated(rows, right=range(len(rows[0]))))


def save_sheet(path: Path, table: Table, question: Question) -> None:
    rows = [_row(table, *key, question) for key in table]
    write_sheet(path, list(dict.fromkeys(column for row in rows for column in row)), rows)


def _row(table: Table, measured: TracedLoader, name: str, ranks: int, question: Question) -> dict[str, Any]:
    configuration, barrier, cluster = measured.configuration, question.barrier(name), question.cluster
    short = [_short_trace(measured, ranks)] if measured.misses_the_tail(ranks) else []
    return {
        "loader": configuration.loader,
        "barrier": name,
        "ranks": ranks,
        **asdict(table[measured, name, ranks]),
        "warnings": WARNING_SEPARATOR.join([*short, *(caution.text for caution in measured.cautions)]),
        "trace_batches": len(measured.feed.trace),
        "queue_depth": measured.feed.depth,
        "barrier.staleness": barrier.staleness if "ssp" in name else None,
        "barrier.sample": barrier.sample if name.startswith("p") else None,
        "step_ms": cluster.step_ms,
        "stragglers": cluster.stragglers,
        "slow_ranks": replace(cluster, ranks=ranks).slow_ranks,
        "slowdown": cluster.slowdown if cluster.stragglers else None,
        "tail": cluster.tail,
        "churn": cluster.churn,
        "away_s": cluster.away_s if cluster.churn else None,
        "storage_mbps": cluster.storage_mbps,
        "sample_kb": measured.feed.sample_bytes / 1e3 or None,
        "replay_seed": cluster.seed,
        "config_id": configuration.trials[0].get("config_id"),
        **without(configuration.keys, (*REPLACED, "command")),
    }


def add_to_report(
    folder: Path, results: Results, table: Table, loaders: Sequence[TracedLoader], close: CloseUp, question: Question
) -> None:
    trials, first = sum(len(each.configuration.ok) for each in loaders), _LABELS[question.barriers[0]]
    sentences = [
        _answer(table, close.measured, question),
        _MODEL,
        f"scale.csv has {counted(len(loaders), 'configuration')}, from the {counted(trials, 'trial')} that could be "
        f"replayed when it was written. The figures by barrier show the fastest under {first}.",
        *cautions(loaders, question),
    ]
    palette = Palette(row["loader"] for row in results.rows)
    figures = _charts(table, loaders, close, question)
    save_section(folder, "scale", "Projection to many ranks", sentences, figures, palette)


def _charts(table: Table, loaders: Sequence[TracedLoader], close: CloseUp, question: Question) -> dict[str, Chart]:
    """`loaders` are sorted, the fastest first."""
    found = dict(_by_loader(table, loaders, question))
    found["efficiency_by_barrier"] = _by_barrier(table, close.measured, question)
    found["progress"] = _progress(close, question)
    if close.by_sample:
        found["efficiency_by_sample"] = _by_sample(close, question, "efficiency")
        found["spread_by_sample"] = _by_sample(close, question, "step_spread")
    found["error"] = _error(close, question)
    return found


def _by_loader(table: Table, loaders: Sequence[TracedLoader], question: Question) -> Iterator[tuple[str, Chart]]:
    workloads = [alike for alike in group(loaders, lambda m: frozen(m.configuration.workload)).values() if alike[1:]]
    for number, alike in enumerate(workloads[:_MOST_WORKLOADS], start=1):
        yield "efficiency_by_loader" + (f"_{number}" if number > 1 else ""), _loaders(table, alike, question)


def _loaders(table: Table, alike: Sequence[TracedLoader], question: Question) -> Chart:
    shown, name = alike[:_MOST_LINES], question.barriers[0]

    def draw(axes: Axes, palette: Palette) -> list[Artist]:
        lines = []
        for number, each in enumerate(shown):
            loader = each.configuration.loader
            variant = sum(earlier.configuration.loader == loader for earlier in shown[:number])
            style = {"color": palette.colour(loader), "marker": palette.marker(loader, variant), "label": each.name}
            lines.append((each, name, style | {"linestyle": ("-", "--", "-.")[variant % 3]}))
        return _efficiencies(axes, table, lines, question.ranks)

    cut = f" The {len(shown)} fastest of {len(alike)} are drawn." if alike[len(shown) :] else ""
    return Chart(
        f"Projection: each loader's efficiency under {_label(name, question)}",
        f"{alike[0].workload}; {_conditions(question.cluster)}",
        f"{_ASSUMED} Each is held against its own speed on one rank; scale.csv has the speeds.{cut}",
        Plot(2.8, draw),
    )


def _by_barrier(table: Table, measured: TracedLoader, question: Question) -> Chart:
    lines = [(measured, name, _STYLES[name] | {"label": _label(name, question)}) for name in question.barriers]
    return Chart(
        "Projection: efficiency by rank count",
        _fixed(measured, question),
        f"{_ASSUMED} 100% is every rank as fast as an undisturbed one alone.",
        Plot(2.8, lambda axes, _: _efficiencies(axes, table, lines, question.ranks)),
    )


def _efficiencies(
    axes: Axes, table: Table, lines: Sequence[tuple[TracedLoader, str, Style]], ranks: Sequence[int]
) -> list[Artist]:
    entries: list[Artist] = []
    for measured, name, style in lines:
        heights = [table[measured, name, count].efficiency for count in ranks]
        entries += axes.plot(heights, linewidth=1.3, markersize=5, **style)
        short = [place for place, count in enumerate(ranks) if measured.misses_the_tail(count)]
        marks: Style = style | {"linestyle": "", "markerfacecolor": "white"}
        axes.plot(heights, markevery=short, markersize=5, **marks)
    if any(measured.misses_the_tail(ranks[-1]) for measured, _, _ in lines):
        text = f"open: under {BATCHES_PER_RANK} batches a rank"
        entries.append(Line2D([], [], linestyle="", marker="o", color=GREY, markerfacecolor="white", label=text))
    _settings_axis(axes, ranks, "Ranks")
    _efficiency_axis(axes)
    return entries


def _progress(close: CloseUp, question: Question) -> Chart:
    def draw(axes: Axes, _: Palette) -> list[Artist]:
        entries: list[Artist] = []
        for name, training in close.sgd_runs.items():
            steps = sorted(training.completed)
            style = _curve(name, _label(name, question))
            entries += axes.step([steps[0], *steps], np.linspace(0, 1, len(steps) + 1), where="post", **style)
        axes.set(xlabel=f"Steps completed after {amount(close.seconds)} s", ylabel="Ranks with at most that many")
        axes.set(xlim=(0, 1.03 * axes.get_xlim()[1]), ylim=(0, 1.03))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(True)
        return entries

    note = "Further right is faster, and steeper is closer together."
    return _close_chart("distribution of progress", note, close, question, draw)


def _by_sample(close: CloseUp, question: Question, column: str) -> Chart:
    first: Mapping[int, Projection] = next(iter(close.by_sample.values()))

    def draw(axes: Axes, _: Palette) -> list[Artist]:
        entries: list[Artist] = []
        for name, projections in close.by_sample.items():
            heights = [getattr(projection, column) for projection in projections.values()]
            text = _LABELS[name] + (f" (s = {question.staleness})" if name == "pssp" else "")
            entries += axes.plot(heights, linewidth=1.3, markersize=5, label=text, **_STYLES[name])
        _settings_axis(axes, list(first), "β, the peers that a rank looks at")
        if column == "efficiency":
            _efficiency_axis(axes)
        else:
            axes.set(ylabel="Mean steps from first rank to last", ylim=(0, 1.05 * axes.get_ylim()[1]))
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        return entries

    what = "efficiency" if column == "efficiency" else "spread of steps"
    note = f"Over {first[0].steps:,} steps a rank. β = 0 is ASP, and all peers would be BSP or SSP."
    return _close_chart(f"{what} by β", note, close, question, draw)


def _error(close: CloseUp, question: Question) -> Chart:
    def draw(axes: Axes, _: Palette) -> list[Artist]:
        entries: list[Artist] = []
        for name, training in close.sgd_runs.items():
            text = _label(name, question) + (", diverged" if training.errors[-1] >= DIVERGED else "")
            entries += axes.plot(training.times, training.errors, **_curve(name, text))
        axes.set(xlabel="Seconds", ylabel="Distance from the true weights", yscale="log", xlim=(0, close.seconds))
        axes.set_ylim(bottom=min(axes.get_ylim()[0], 0.1))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(True)
        return entries

    note = (
        f"Real SGD on a synthetic linear model of {PARAMETERS:,} parameters, not on yours, at learning rate "
        f"{question.learning_rate:g}. A rank reads the weights as its step begins and updates them as it ends"
    )
    note += "." if question.cluster.step_ms else ", so without --step-ms staleness costs next to nothing."
    return _close_chart("training error against time", note, close, question, draw)


def _curve(name: str, text: str) -> Style:
    return _STYLES[name] | {"marker": "", "label": text}


def _close_chart(title: str, note: str, close: CloseUp, question: Question, draw: Draw) -> Chart:
    ranks = question.cluster.ranks
    short = " The trace is too short for this many ranks." if close.measured.misses_the_tail(ranks) else ""
    title = f"Projection: {title} on {counted(ranks, 'rank')}"
    return Chart(title, _fixed(close.measured, question), f"{note} {_ASSUMED}{short}", Plot(2.8, draw))


def _fixed(measured: TracedLoader, question: Question) -> str:
    return f"{measured.name}, {measured.workload}; a queue of {measured.feed.depth}, {_conditions(question.cluster)}"


def _settings_axis(axes: Axes, values: Sequence[int], title: str) -> None:
    axes.set_xticks(range(len(values)), [f"{value:,}" for value in values])
    axes.set(xlabel=title, xlim=(-0.25, len(values) - 0.75))
    axes.grid(True, axis="y")


def _efficiency_axis(axes: Axes) -> None:
    axes.set(ylabel="Efficiency", ylim=(0, max(1.05, axes.get_ylim()[1])))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
