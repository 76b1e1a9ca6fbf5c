"""Renders a `Profile` as profile.html, with its figures."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, islice, pairwise
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from loaderbench.formatting import amount, duration
from loaderbench.profile.analysis import answer, line_text
from loaderbench.profile.fields import LoaderProfile, Profile, SlowLine
from loaderbench.report.figures.canvas import Chart, Plot, fitted
from loaderbench.report.figures.gallery import draw_figures
from loaderbench.report.page import template_environment
from loaderbench.report.palette import SERIES, Palette
from loaderbench.results.folder import replacing

_MOST_STAGES, _STEPS_PER_POINT = 10, 4
_MOST_LINES, _LEAST_SHARE = 5, 0.05
_GAP_COLOUR = "#e4e7ea"
_DASHES = ("-", "--", ":")


def write_page(profile: Profile, out: Path) -> None:
    worst = profile.worst
    if not (worst or profile.step_lines):
        (out / answer.PAGE).unlink(missing_ok=True)  # an earlier run's page would be taken for this one's
        return
    others = [each for each in profile.loaders if each is not worst and each.timeline]
    charts = {
        "timeline": [_timeline([worst, *others])] if worst and worst.timeline else [],
        "stages": [_stages(worst)] if worst and worst.stages else [],
        "memory": [_memory(worst)] if worst and any(worker.memory_mb[1:] for worker in worst.workers) else [],
    }
    context = {
        "profile": profile,
        "answer": answer.lines(profile),
        "findings": answer.open_findings(profile),
        "folder": shlex.quote(str(out)),
        "gain_text": answer.gain_text,
        "loading_lines": _worth_showing(worst.lines if worst else []),
        "step_lines": _worth_showing(profile.step_lines),
        "facts": line_text.fact_sentences(worst, everything=True) if worst else [],
        "kind_text": line_text.kind_text,
        "pictures": draw_figures(charts, Palette([]), out / "figures"),
    }
    with replacing(out / answer.PAGE) as temporary:
        page = template_environment().get_template("profile.html").render(context)
        temporary.write_text(page, encoding="utf-8", errors="replace")


def _worth_showing(lines: Sequence[SlowLine]) -> list[SlowLine]:
    return [line for line in lines[:_MOST_LINES] if line.share >= _LEAST_SHARE]


def _timeline(loaders: Sequence[LoaderProfile]) -> Chart:
    shown, has_ranks = loaders[: len(SERIES)], len({loader.rank for loader in loaders}) > 1

    def draw(axes: Axes, _: Palette) -> list[Artist]:
        entries: list[Artist] = []
        for loader, colour, dashes in zip(shown, SERIES, cycle(_DASHES), strict=False):
            label = loader.name + f", rank {loader.rank}" * has_ranks
            times, shares = zip(*_outline(loader), strict=True)
            entries += axes.plot(times, shares, dashes, color=colour, label=label, clip_on=False)
            axes.fill_between(times, shares, color=colour, alpha=0.15, linewidth=0)
        for number, gap in enumerate(_gaps(shown)):
            band = axes.axvspan(*gap, color=_GAP_COLOUR, linewidth=0, label="between epochs")
            entries += [band] * (not number)
        axes.margins(x=0)
        axes.set(xlabel="Seconds since the start", ylabel="Waiting for data", ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y")
        return entries

    cut = f" {len(shown)} of {len(loaders)} loaders and ranks are drawn." if loaders[len(shown) :] else ""
    began_s = min(loader.timeline[0].from_s for loader in shown)
    note = f"Each level stands for a few steps in a row. The first {duration(began_s)} are start-up and warm-up."
    if _gaps(shown):
        note += " Between epochs the script asks for no batch: it may be saving, or logging."
    note += cut
    return Chart("When the script waited", "The share of each moment's time", note, Plot(2.0, draw))


def _gaps(loaders: Sequence[LoaderProfile]) -> list[tuple[float, float]]:
    """The intervals in which no loader has a line."""
    points = (pairwise(at_s for at_s, _ in _outline(loader)) for loader in loaders)
    drawn = sorted((a, b) for pairs in points for a, b in pairs if a <= b)  # which is false for a break's NaN
    reached = accumulate((to_s for _, to_s in drawn), max)
    return [(ended, from_s) for ended, (from_s, _) in zip(reached, drawn[1:], strict=False) if from_s > ended]


def _outline(loader: LoaderProfile) -> Iterator[tuple[float, float]]:
    """The points of a loader's line. Steps are merged, since workers deliver in rounds and single ones would zigzag."""
    steps_each = max(1, loader.batches // len(loader.timeline))
    together = -(-max(_STEPS_PER_POINT, loader.num_workers) // steps_each)
    merged, count = [loader.timeline[0]], 1
    for span in loader.timeline[1:]:
        is_joined = count < together and span.from_s - merged[-1].to_s < span.wait_s + span.step_s
        merged[-1:], count = ([merged[-1].then(span)], count + 1) if is_joined else ([merged[-1], span], 1)
    ended = merged[0].from_s
    for from_s, to_s, wait_s, step_s in merged:
        if from_s - ended > (to_s - from_s) / 2:
            yield float("nan"), float("nan")
        share, ended = wait_s / (wait_s + step_s or 1), to_s
        yield from ((from_s, share), (to_s, share))


def _stages(loader: LoaderProfile) -> Chart:
    stages = {name: share for name, share in islice(loader.stages.items(), _MOST_STAGES) if share}

    def draw(axes: Axes, _: Palette) -> list[Artist]:
        bars = axes.barh(range(len(stages)), list(stages.values()), color=SERIES[0])
        axes.bar_label(bars, [f"{amount(share * (loader.load_ms or 0))} ms" for share in stages.values()], padding=3)
        axes.set_yticks(range(len(stages)), [fitted(name, 1.8, 9, most_lines=2) for name in stages])
        axes.set(xlim=(0, 1.15), xticks=[0, 0.25, 0.5, 0.75, 1], ylim=(len(stages) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        return []

    note = "From a sample of the batches. “read and decode” is all that the dataset does outside a Compose."
    return Chart("Where a batch's time goes", loader.name, note, Plot(0.33 * len(stages), draw))


def _memory(loader: LoaderProfile) -> Chart:
    def draw(axes: Axes, _: Palette) -> list[Artist]:
        entries: list[Artist] = []
        for worker, colour in zip(loader.workers, cycle(SERIES), strict=False):
            label = f"worker {worker.worker}"
            entries += axes.plot(*zip(*worker.memory_mb, strict=True), ".-", color=colour, label=label)
        axes.set(xlabel="Seconds since the start", ylabel="MB", ylim=(0, 1.08 * axes.get_ylim()[1]))
        axes.grid(axis="y")
        return entries if len(entries) <= len(SERIES) else []

    note = "Pages that no other process shares. It falls where a worker was started anew."
    return Chart("Each worker's private memory", loader.name, note, Plot(1.6, draw))
