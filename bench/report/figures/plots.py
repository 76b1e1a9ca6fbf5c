"""The kinds of plot: lines, points and bars, each with intervals and with gaps that are marked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from loaderbench.report.figures.canvas import GREY, INK, Plot, fitted
from loaderbench.report.palette import Palette
from loaderbench.results.statistics import Interval

_FILLS = ((1.0, ""), (0.4, ""), (0.12, "////"), (0.12, "||||"), (0.12, "xxx"), (0.0, ""))  # strength, hatch
MOST_VARIANTS = len(_FILLS)
_ALERT = "#c0262d"
_FARTHEST = 20  # a threshold beyond this multiple of the bars would leave them too short to read
_REACH = 1.5  # an axis ends at this multiple of the largest value, so one wide interval cannot flatten the rest


@dataclass(frozen=True)
class Mark:
    """A measurement, or a gap (no value) whose `text` says why."""

    value: Interval | None
    text: str = ""


@dataclass(frozen=True)
class PlotSeries:
    loader: str  # its key in the palette
    label: str
    marks: Mapping[Any, Mark]  # by x: a number for lines, a variant's name for bars, an Interval for points


@dataclass(frozen=True)
class Threshold:
    """A line across the bars, such as the demand."""

    value: float
    label: str


def lines(series: Sequence[PlotSeries], x_label: str, y_label: str, ideal: Mapping[float, float] | None = None) -> Plot:
    """The x values are settings, so they are spaced evenly."""
    xs = sorted({x for one in series for x in one.marks})

    def draw(axes: Axes, palette: Palette) -> list[Artist]:
        entries: list[Artist] = []
        for number, (one, style) in enumerate(_styled(series, palette)):
            shift = (number - (len(series) - 1) / 2) * min(0.02, 0.16 / len(series)) * min(len(xs) - 1, 3)
            marks = [(xs.index(x) + shift, one.marks[x].value) for x in xs if x in one.marks]
            heights = [value.value if value else math.nan for _, value in marks]
            entries += axes.plot([x for x, _ in marks], heights, linewidth=1.3, label=one.label, **style)
            _whiskers(axes, marks, style["color"], upright=True)
            if gaps := [x for x, value in marks if not value]:
                axes.plot(gaps, [0.03] * len(gaps), "x", color=style["color"], transform=axes.get_xaxis_transform())
        if ideal:
            entries += axes.plot([ideal[x] for x in xs], ":", color=GREY, label="linear scaling", zorder=1)
        if any(not mark.value for one in series for mark in one.marks.values()):
            entries.append(Line2D([], [], linestyle="", marker="x", color=GREY, label="no result"))
        every = math.ceil(len(xs) / 12)
        axes.set_xticks(range(0, len(xs), every), [f"{x:,g}" for x in xs[::every]])
        axes.set(xlabel=x_label, xlim=(-0.25, len(xs) - 0.75))
        ends = [*_values(series), *map(Interval, (ideal or {}).values())]
        axes.set_ylim(0, _end(ends))
        _scale(axes.yaxis, y_label)
        return entries

    return Plot(2.8, draw, least_height=1.5)


def points(series: Sequence[PlotSeries], x_label: str, y_label: str, diagonal: str = "") -> Plot:
    def draw(axes: Axes, palette: Palette) -> list[Artist]:
        entries: list[Artist] = []
        for one, style in _styled(series, palette):
            marks = [(x, mark.value) for x, mark in one.marks.items() if mark.value]
            style |= {"linestyle": "", "markersize": 6, "label": one.label}
            entries += axes.plot([x.value for x, _ in marks], [y.value for _, y in marks], **style)
            _whiskers(axes, [(x.value, y) for x, y in marks], style["color"], upright=True)
            _whiskers(axes, [(y.value, x) for x, y in marks], style["color"], upright=False)
        right, top = _end([x for one in series for x in one.marks]), _end(_values(series))
        if diagonal:
            entries += axes.plot([0, right], [0, right], ":", color=GREY, label=diagonal, zorder=1)
        axes.set(xlim=(0, right), ylim=(0, max(top, right) if diagonal else top))
        _scale(axes.xaxis, x_label)
        _scale(axes.yaxis, y_label)
        return entries

    return Plot(2.8, draw)


def bars(
    series: Sequence[PlotSeries], variants: Sequence[str], x_label: str, threshold: Threshold | None = None
) -> Plot:
    """A group of bars for each series, with each mark's text in a column on the right."""
    step = 1 / (len(variants) + 0.6)

    def draw(axes: Axes, palette: Palette) -> list[Artist]:
        ends = []
        for row, one in enumerate(series):
            for number, variant in enumerate(variants):
                y = row + (number - (len(variants) - 1) / 2) * step
                mark = one.marks.get(variant, Mark(None, "not run"))
                if mark.value:
                    fill = _fill(palette.colour(one.loader), number)
                    axes.add_artist(Rectangle((0, y - 0.42 * step), mark.value.value, 0.84 * step, **fill))
                    ends.append((y, mark.value))
                    beside(axes, y, mark.text)
                else:
                    where = axes.get_yaxis_transform()
                    axes.text(0.01, y, f"× {mark.text}", size=8, color=GREY, va="center", transform=where)
        _whiskers(axes, ends, INK, upright=False)
        entries: list[Artist] = [Patch(label=name, **_fill(GREY, at)) for at, name in enumerate(variants) if name]
        end = _end(_values(series))
        if threshold and threshold.value > _FARTHEST * end:
            entries.append(Line2D([], [], linestyle="", label=f"{threshold.label}, far off the axis"))
        elif threshold:
            end = max(end, 1.04 * threshold.value)
            entries.append(axes.axvline(threshold.value, color=_ALERT, linestyle="--", label=threshold.label))
        rows(axes, series, x_label, end)
        return entries

    height = max(len(series) * max(0.15 / step, row_height(series)), 0.7)
    return Plot(height, draw, least_height=height)


def stacks(series: Sequence[PlotSeries], parts: Sequence[str], x_label: str) -> Plot:
    """A bar for each series, made of its marks for `parts`. Its mark "total" gives the interval and the text."""
    fills = (2, 1, 0, 3, 5)

    def draw(axes: Axes, palette: Palette) -> list[Artist]:
        for row, one in enumerate(series):
            start = 0.0
            for part, fill in zip(parts, fills, strict=False):
                if length := one.marks[part].value:
                    style = _fill(palette.colour(one.loader), fill)
                    axes.add_artist(Rectangle((start, row - 0.3), length.value, 0.6, **style))
                    start += length.value
            beside(axes, row, one.marks["total"].text)
        _whiskers(axes, [(row, one.marks["total"].value) for row, one in enumerate(series)], INK, upright=False)
        rows(axes, series, x_label, _end(_values(series)))
        return [Patch(label=part, **_fill(GREY, fill)) for part, fill in zip(parts, fills, strict=False)]

    return Plot(max(len(series) * row_height(series), 0.6), draw)


def rows(axes: Axes, series: Sequence[PlotSeries], x_label: str, end: float) -> None:
    """Name a row for each series, from the top down."""
    axes.set_yticks(range(len(series)), [_row_label(one) for one in series])
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(0, end), ylim=(len(series) - 0.5, -0.5))
    _scale(axes.xaxis, x_label)


def row_height(series: Sequence[PlotSeries]) -> float:
    return 0.12 + 0.15 * max(len(_row_label(one).splitlines()) for one in series)


def beside(axes: Axes, y: float, text: str) -> None:
    axes.text(1.02, y, text, size=8, va="center", transform=axes.get_yaxis_transform())


def _row_label(one: PlotSeries) -> str:
    return fitted(one.label, 1.6, 9, most_lines=4)


def _fill(colour: str, number: int) -> dict[str, Any]:
    strength, hatch = _FILLS[number]
    tint = tuple(1 - strength * (1 - channel) for channel in to_rgb(colour))  # in SVG, opacity would fade the hatch too
    return {"facecolor": tint, "edgecolor": colour, "hatch": hatch, "linewidth": 0.6}


def _styled(series: Sequence[PlotSeries], palette: Palette) -> Iterator[tuple[PlotSeries, dict[str, Any]]]:
    for number, one in enumerate(series):
        variant = sum(earlier.loader == one.loader for earlier in series[:number])
        style = {"color": palette.colour(one.loader), "marker": palette.marker(one.loader, variant), "markersize": 5}
        yield one, style | {"linestyle": ("-", "--", "-.")[variant % 3]}


def _whiskers(axes: Axes, marks: Sequence[tuple[float, Interval | None]], colour: str, upright: bool) -> None:
    across: list[float] = []
    along: list[float] = []
    for place, value in marks:
        if value and value.low is not None and value.high is not None:
            across += [place, place, math.nan]
            along += [value.low, value.high, math.nan]
    xs, ys = (across, along) if upright else (along, across)
    if colour == INK:  # on a bar, which may be as dark
        axes.plot(xs, ys, color="white", linewidth=1.9)
    axes.plot(xs, ys, color=colour, linewidth=0.9)


def _values(series: Sequence[PlotSeries]) -> list[Interval]:
    return [mark.value for one in series for mark in one.marks.values() if mark.value]


def _end(values: Sequence[Interval]) -> float:
    largest = max((value.value for value in values), default=0) or 1
    return 1.05 * min(max((value.high or value.value for value in values), default=0) or 1, _REACH * largest)


def _scale(axis: Axis, label: str) -> None:
    def tick(value: float, _: int) -> str:
        """2 M, since labels such as 2,000,000 would run into each other."""
        return EngFormatter()(value) if max(axis.get_view_interval()) > 10_000 else f"{value:,.10g}"

    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axis.set_major_formatter(FuncFormatter(tick))
    axis.set_label_text(label)
    axis.grid(True)
