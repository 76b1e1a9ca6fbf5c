"""Which figures the results allow, and writing them as PNG and SVG."""

import io
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import matplotlib.style

from loaderbench.datasets.parallel import parallel_map
from loaderbench.report.figures import by_axis, by_loader
from loaderbench.report.figures.canvas import STYLE, Chart, render
from loaderbench.report.figures.panels import Panel, by_variety, panels
from loaderbench.report.palette import Palette
from loaderbench.report.ranking import Ranking
from loaderbench.report.safety import verified_among
from loaderbench.results.folder import replacing
from loaderbench.results.grouping import (
    BY_FILTER,
    BY_MODEL,
    BY_PADDING,
    BY_PROTOCOL,
    BY_RANKS,
    BY_STORAGE,
    Configuration,
    frozen,
    group,
    pairs,
)
from loaderbench.results.load import Results
from loaderbench.results.naming import ConfigNames

log = logging.getLogger(__name__)

# The figures that are made for a slide, in the order in which they are shown. All others are working figures.
HEADLINE = (
    *("cores_per_accelerator", "speed_by_batch_size", "speed_by_workers", "speed_by_ranks"),
    *("speed_by_model", "speed_by_filter", "time_by_storage"),
)
_SLIDE_DPI = 200
_MOST_FIGURES = 24  # more would be slow to draw and to read
_MANY_TRIALS = 5000  # with more, the tables are slow to write, so fewer figures are drawn
_MOST_PANELS = 9  # of one kind


@dataclass(frozen=True)
class SavedFigure:
    name: str  # of its files
    chart: Chart
    svg: bytes


def draw_figures(charts: dict[str, list[Chart]], palette: Palette, folder: Path) -> list[SavedFigure]:
    """Saves each chart as PNG and SVG, and removes files of the same kinds that another report left."""
    named = {
        kind if number == 1 else f"{kind}_{number}": chart
        for kind, of_kind in charts.items()
        for number, chart in enumerate(of_kind, start=1)
    }
    saved = list(parallel_map(lambda name: _save(name, named[name], palette, folder), named))
    pictures = [SavedFigure(name, chart, svg) for (name, chart), (svg, _) in zip(named.items(), saved, strict=True)]
    for message in dict.fromkeys(message for _, messages in saved for message in messages):
        log.warning("While drawing the figures: %s.", message)
    current = {picture.name for picture in pictures}
    for file in (*folder.glob("*.png"), *folder.glob("*.svg")):
        if re.sub(r"_\d+$", "", file.stem) in charts and file.stem not in current:
            file.unlink(missing_ok=True)
    return pictures


def choose_charts(
    results: Results, found: Sequence[Configuration], ranked: Sequence[Ranking], names: ConfigNames
) -> tuple[dict[str, list[Chart]], bool]:
    """The charts by kind, and whether the results allow more along the sweep's axes than those."""

    @cache
    def cut(axis: tuple[str, ...]) -> list[Panel]:
        return panels(found, axis, names)

    def along(axis: tuple[str, ...], make: Callable[[Panel, ConfigNames], Chart | None]) -> list[Chart]:
        return _first(_MOST_PANELS + 1, (make(panel, names) for panel in cut(axis)))

    def across(make: Callable[[Ranking], Chart | None], most: int = 1) -> list[Chart]:
        """Of the first workload that allows it, and of further ones that have loaders to compare."""
        made = ((ranking, chart) for ranking in workloads if (chart := make(ranking)))
        return _first(
            most, (chart for number, (ranking, chart) in enumerate(made) if not number or ranking.entries[1:])
        )

    workloads = by_variety(ranked, lambda ranking: ranking.entries[0].configuration.keys, lambda r: len(r.entries))
    workloads.sort(key=lambda ranking: ranking is not ranked[0])  # the main one is what the decision is about
    charts = {
        "cores_per_accelerator": across(partial(by_loader.cores_per_accelerator, results=results)),
        "speed_by_batch_size": along(("batch_size",), by_axis.speed_by_batch_size),
        "speed_by_workers": along(("workers",), by_axis.speed_by_workers),
        "speed_by_ranks": along(BY_RANKS.keys, by_axis.speed_by_ranks),
        "speed_by_model": along(BY_MODEL.keys, by_axis.with_and_without_model),
        "speed_by_filter": along(BY_FILTER.keys, by_axis.filtered_and_unfiltered),
        "time_by_storage": along(BY_STORAGE.keys, by_axis.time_by_storage),
        "speed_up_by_ranks": along(BY_RANKS.keys, by_axis.speed_up),
        "efficiency_by_ranks": along(BY_RANKS.keys, by_axis.efficiency),
        "speed_by_padding": along(BY_PADDING.keys, by_axis.padded_bucketed_and_packed),
        "first_and_later_epochs": across(by_loader.first_and_later_epochs, most=3),
        "validation_time_by_sharding": along(by_axis.BY_SHARDING.keys, by_axis.validation_time),
        "padding_by_sharding": along(by_axis.BY_SHARDING.keys, by_axis.validation_padding),
        "where_time_goes": across(by_loader.where_time_goes, most=2),
        "waits_over_time": across(partial(by_loader.waits_over_time, results=results)),
        "wait_tail": across(by_loader.wait_tail),
        "speed_against_cpu": across(by_loader.speed_against_cpu),
        "speed_against_memory": across(by_loader.speed_against_memory),
        "speed_against_shuffle": across(partial(by_loader.speed_against_shuffle, verified=verified_among(found))),
        "cutoff_against_epochs": _first(_MOST_PANELS + 1, _cutoffs(found, names)),
    }
    charts |= {kind: [replace(chart, is_slide=True) for chart in charts[kind]] for kind in HEADLINE}
    most = _MOST_FIGURES if len(results.rows) <= _MANY_TRIALS else len(charts)
    turns = [kind for turn in range(_MOST_PANELS) for kind in charts if turn < len(charts[kind])][:most]
    chosen = {kind: of_kind[: turns.count(kind)] for kind, of_kind in charts.items()}
    return chosen, len(turns) < sum(map(len, charts.values()))


def _cutoffs(found: Sequence[Configuration], names: ConfigNames) -> Iterator[Chart]:
    cut = (pair for pair in pairs(found, BY_PROTOCOL) if pair.other.keys.get("timed_as") == "cutoff")
    alike = group(cut, lambda pair: (frozen(pair.base.workload), frozen(pair.other.workload)))
    for number, of_workload in enumerate(by_variety(list(alike.values()), lambda some: some[0].base.keys, len)):
        if not number or of_workload[1:]:
            yield by_loader.cutoff_against_epochs(of_workload, names)


def _first(count: int, charts: Iterable[Chart | None]) -> list[Chart]:
    return list(islice(filter(None, charts), count))


def _save(name: str, chart: Chart, palette: Palette, folder: Path) -> tuple[bytes, list[str]]:
    """Returns the SVG, and what matplotlib warned of."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", message="Glyph .* missing")
        figure, svg = render(chart, palette), io.BytesIO()
        with replacing(folder / f"{name}.png") as temporary:
            dpi = _SLIDE_DPI if chart.is_slide else figure.dpi
            figure.savefig(temporary, format="png", dpi=dpi, pil_kwargs={"compress_level": 3})
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    with replacing(folder / f"{name}.svg") as temporary:
        temporary.write_bytes(svg.getvalue())
    messages = (str(warning.message) for warning in caught)
    return svg.getvalue(), ["the PNGs' font lacks some letters" if "Glyph" in text else text for text in messages]
