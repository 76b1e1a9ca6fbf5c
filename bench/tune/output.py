"""What a search leaves behind: its verdict in words, best.yaml, and a figure."""

from collections.abc import Callable
from itertools import accumulate

import yaml
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from loaderbench.report.figures.canvas import GREY, Chart, Plot
from loaderbench.report.numbers import times
from loaderbench.report.palette import Palette
from loaderbench.report.sections import save_section
from loaderbench.results.folder import ResultFolder, replacing
from loaderbench.results.statistics import MARGIN
from loaderbench.settings import Config
from loaderbench.sweep.records import Row
from loaderbench.tune.tuning import Tuned

_BEST = "best.yaml"


def write_verdict(tuned: Tuned, counts: Callable[[Row], bool], folder: ResultFolder) -> str:
    best, verdict = _verdict(tuned)
    if best:
        with replacing(folder.path / _BEST) as temporary:
            keys = {key: value for key, value in best.keys().items() if value is not None}
            temporary.write_text(yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")
    palette = Palette(row["loader"] for row in tuned.searched)
    note = "Single trials, so the highest owes something to luck: the gain comes from fresh ones."
    chart = Chart("The search, trial by trial", verdict.rstrip("."), note, Plot(2.8, _drawing(tuned.searched, counts)))
    save_section(folder.path, "tune", "Tuning", [verdict], {"search": chart}, palette)
    return verdict


def _verdict(tuned: Tuned) -> tuple[Config | None, str]:
    winner, defaults, gain = tuned.winner, tuned.defaults, tuned.gain
    if winner is None:
        return None, "No setting ran, fitted in memory and passed verify."
    if winner == defaults:
        return defaults, f"Whatever else was tried was no better than the defaults, which {_BEST} holds."
    old = defaults.keys()
    name = " ".join(
        f"{key}={value}" for key, value in winner.keys().items() if value is not None and value != old.get(key)
    )
    if gain is None:
        return (
            winner,
            f"{_BEST} holds {name}. The defaults failed or passed the memory cap, so there is no gain to give.",
        )
    if gain.verdict == "faster":
        return winner, f"{name} is {times(gain)} as fast as {defaults.loader.name}'s defaults, and {_BEST} holds it."
    if gain.value > MARGIN:
        return (
            winner,
            f"{name} ran at {times(gain)}: no better than the defaults, as far as these repeats can tell. "
            f"{_BEST} holds it.",
        )
    how = f"ran at {times(gain)}" if gain.value else "failed"
    return defaults, f"Measured afresh, {name} {how}: no better than the defaults, which {_BEST} holds."


def _drawing(rows: list[Row], counts: Callable[[Row], bool]) -> Callable[[Axes, Palette], list[Artist]]:
    numbered = list(enumerate(rows, start=1))

    def draw(axes: Axes, palette: Palette) -> list[Artist]:
        entries: list[Artist] = []
        for name in sorted({row["loader"] for row in rows}):
            own = {number: row["samples_per_s"] for number, row in numbered if row["loader"] == name and counts(row)}
            entries += axes.plot(
                list(own), list(own.values()), palette.marker(name), color=palette.colour(name), label=name
            )
        best = accumulate((row["samples_per_s"] if counts(row) else 0 for row in rows), max)
        entries += axes.step(
            range(1, len(rows) + 1), list(best), where="post", color=GREY, label="highest so far", zorder=1
        )
        if lost := [number for number, row in numbered if not counts(row)]:
            place = axes.get_xaxis_transform()
            entries += axes.plot(
                lost, [0.03] * len(lost), "x", color=GREY, transform=place, label="no result, or over the memory cap"
            )
        axes.set(xlabel="Trial", ylabel="Samples a second", ylim=(0, 1.03 * axes.get_ylim()[1]))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(True, axis="y")
        return entries

    return draw
