"""What all figures share: their style, and a frame whose margins are measured so that no text is cut off."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from loaderbench.report.palette import Palette

INK, GREY = "#1c2024", "#5c6570"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": INK,
    "text.parse_math": False,  # a class may be called $x$
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.axisbelow": True,
    "grid.color": "#e4e7ea",
    "hatch.linewidth": 0.8,
    "svg.fonttype": "none",
    "svg.hashsalt": "loaderbench",
}
_WIDTH, _EDGE = 6.0, 0.15  # inches
_SLIDE = (7.04, 3.96)  # 16:9. On a slide of the usual 13.3 inches, its 9-point type is 17 points high
_DPI = 150
_BOLD = 1.15  # bold type is this much wider
_RULER: RendererBase = RendererAgg(1, 1, _DPI)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Plot:
    height: float  # of the axes, in inches
    draw: Callable[[Axes, Palette], Sequence[Artist]]  # returns the legend's entries
    least_height: float = 0.0  # on a slide, where the axes get the room that the text leaves


@dataclass(frozen=True)
class Chart:
    title: str
    fixed: str  # what all of its marks have in common
    note: str
    plot: Plot
    is_slide: bool = False


def render(chart: Chart, palette: Palette) -> Figure:
    """Call it, and save the figure, with STYLE in force."""
    width = _SLIDE[0] if chart.is_slide else _WIDTH
    figure = Figure(figsize=(width, 4), dpi=_DPI)
    FigureCanvasAgg(figure)
    axes = figure.add_axes((0.2, 0.2, 0.6, chart.plot.height / 4))
    entries = chart.plot.draw(axes, palette)

    def place(text: str, size: float, **style: Any) -> Artist:
        lines = fitted(text, (width - 2 * _EDGE) / (_BOLD if "weight" in style else 1), size)
        return figure.text(0, 0, lines, size=size, va="top", transform=figure.dpi_scale_trans, **style)

    above = [place(chart.title, 12 if chart.is_slide else 11, weight="bold"), place(chart.fixed, 8, color=GREY)]
    below = [*_legend(figure, entries, width), place(chart.note, 8, color=GREY)]
    inner, outer = axes.get_window_extent(), axes.get_tightbbox()
    assert outer is not None
    left, right = (inner.x0 - outer.x0) / _DPI + _EDGE, (outer.x1 - inner.x1) / _DPI + _EDGE + 0.1
    over, under = (outer.y1 - inner.y1) / _DPI + 0.06, (inner.y0 - outer.y0) / _DPI
    heights = {part: part.get_window_extent().height / _DPI + 0.07 for part in (*above, *below)}
    frame = sum(heights.values()) + over + under + 0.1 + 2 * _EDGE
    height = max(_SLIDE[1] - frame, chart.plot.least_height) if chart.is_slide else chart.plot.height
    heights[axes], total = over + height + under + 0.1, frame + height
    figure.set_size_inches(width, total)

    top = total - _EDGE
    for part in (*above, axes, *below):
        if part is axes:
            bottom = top - over - height
            axes.set_position((left / width, bottom / total, 1 - (left + right) / width, height / total))
        elif part in figure.legends:
            figure.legends[0].set_bbox_to_anchor((_EDGE, top), transform=figure.dpi_scale_trans)
        else:
            part.set(position=(_EDGE, top))
        top -= heights[part]
    return figure


def fitted(text: str, inches: float, size: float, most_lines: int = 8) -> str:
    """Wrapped to a width. Only text of absurd length is shortened."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    text = re.sub(r"(?<=batch) |(?<=\d) ", "\u00a0", text)  # a number stays with its word
    letters = int(inches * 72 / size / 0.5)
    while True:
        lines = textwrap.wrap(text, letters, max_lines=most_lines, placeholder=" …", break_on_hyphens=False)
        if letters <= 8 or _widest(lines, size) <= inches:
            return "\n".join(lines).replace("\u00a0", " ")
        letters = int(letters * 0.93)


def _widest(lines: Iterable[str], size: float) -> float:
    return max((_width(line, size) for line in lines), default=0)


@lru_cache(maxsize=4096)
def _width(line: str, size: float) -> float:
    return _RULER.get_text_width_height_descent(line, FontProperties(size=size), False)[0] / _DPI


def _legend(figure: Figure, entries: Sequence[Artist], width: float) -> list[Artist]:
    if not entries:
        return []
    labels = [fitted(str(entry.get_label()), width - 1, 8.5, most_lines=2) for entry in entries]
    column = _widest((line for label in labels for line in label.splitlines()), 8.5) + 0.5
    columns = max(1, min(len(labels), int((width - 2 * _EDGE) / column)))
    layout: dict[str, Any] = {"borderaxespad": 0, "borderpad": 0, "columnspacing": 1.2, "handletextpad": 0.5}
    return [figure.legend(entries, labels, loc="upper left", ncols=columns, frameon=False, fontsize=8.5, **layout)]
