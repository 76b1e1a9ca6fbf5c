"""A diagnosis in words, as diagnosis.json, and as a section of the report."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from loaderbench.datasets import catalog
from loaderbench.datasets.modality import find_modality
from loaderbench.diagnose.ablation import FED, STAGES, Diagnosis, Feeding
from loaderbench.diagnose.budget import STAGES_SHARE, budget_of
from loaderbench.diagnose.remedies import Remedy
from loaderbench.formatting import amount, as_typed, bounds, counted, listed, percent, times
from loaderbench.report.figures.canvas import Chart, Plot
from loaderbench.report.figures.plots import Mark, PlotSeries, bars
from loaderbench.report.palette import Palette
from loaderbench.report.sections import save_section
from loaderbench.results.columns import SCHEMA_VERSION, own_unit, unit_words
from loaderbench.results.costs import demand_words
from loaderbench.results.folder import ResultFolder, write_json
from loaderbench.results.rounds import USUAL_ROUNDS
from loaderbench.results.speeds import Speeds
from loaderbench.settings import Config, RunOptions

_BOUND_BY = {
    "storage": "storage",
    "decode": "decoding",
    "transform": "the transforms",
    "loader": "the loader's own overhead",
    "model": "the model",
}
_FOR_STORAGE = ("faster storage", "a format with shards")
_BUSY = 0.15  # the share of the cores that other programs must take for the host to be called busy


def headline(found: Diagnosis) -> str:
    is_opaque = len(found.loader_time) == 1
    causes = ["the loader" if is_opaque and cause == "loader" else _BOUND_BY[cause] for cause in found.bottlenecks]
    rounds = counted(found.rounds, "round")
    if found.is_decided:
        return f"This job is bound by {listed(causes)}{', about equally' * bool(causes[1:])}."
    if causes[1:]:
        return f"This job is bound by {', '.join(causes[:-1])} or {causes[-1]}, which {rounds} cannot tell apart."
    return f"This job is bound by {causes[0]}, as far as {rounds} can tell."


def in_words(found: Diagnosis) -> list[str]:
    """The figures behind the headline, after a word on the host if it was busy."""
    sentences = []
    if found.cpu_contention > _BUSY:
        sentences.append(
            f"This host is busy: other programs took {percent(found.cpu_contention)} of its cores. "
            "The speeds are lower than on a quiet host, and fewer rounds fit in the budget."
        )
    speed = found.samples_per_s.get("together", found.samples_per_s["loader"])
    runs = f"It runs at {amount(speed.value)} samples/s" + (f" ({bounds(speed)})" if speed.low else "")
    if found.waiting_share is None:
        sentences.append(f"{runs}. There is no step to keep fed: add model=emulated to see how long one would wait.")
    else:
        interval = " ({:.0%}–{:.0%})".format(*found.waiting_interval) if found.waiting_interval else ""
        sentences.append(
            f"{runs}, and the accelerator waits {found.waiting_share:.0%} of the time{interval}. "
            f"A perfect loader would make the job at most {found.most_gain:.2f}× as fast."
        )
        if found.mb_per_s_needed:
            sentences.append(f"{FED:.0%} utilisation takes {amount(found.mb_per_s_needed)} MB/s from storage.")
    if found.ceiling_share is not None:
        parts = ", ".join(f"{_BOUND_BY[stage]} {share:.0%}" for stage, share in found.loader_time.items())
        sentences.append(f"The loader's time goes to: {parts}.")
        ceiling = f"It reaches {found.ceiling_share:.0%} of this machine's ceiling, the bare work on every core."
        beyond = " Its own operators or its way of reading beat that work, so the shares above are the bare work's."
        is_beyond = found.samples_per_s["loader"].value > 1.1 * found.samples_per_s["transform"].value
        sentences.append(ceiling + beyond * is_beyond)
    return sentences


def feeding_in_words(feeding: Feeding) -> str:
    each, fed = feeding.cores_each, feeding.as_set
    needs = f"{amount(each.value)} cores" + (f" ({bounds(each)})" if each.low else "")
    enough = f"enough for {counted(int(fed), 'accelerator')}" if fed >= 1 else f"{percent(fed)} of what one needs"
    return (
        f"At {demand_words(feeding.demand)}, each accelerator needs {needs} for loading; this host has "
        f"{feeding.cores}. With these settings the loader delivers {enough}."
    )


def gains_in_words(remedies: Sequence[Remedy]) -> str:
    """Only the gains that were shown. Empty if there are none."""
    gains = [
        f"{remedy.change} {times(remedy.gain)}" + ", which changes pixels" * remedy.changes_pixels
        for remedy in remedies
        if remedy.gain and remedy.helps
    ]
    return f"Measured one at a time, these make it faster: {'; '.join(gains)}." if gains else ""


def other_remedies_in_words(remedies: Sequence[Remedy]) -> list[str]:
    """The remedies without a shown gain. They get no figures, which noise could explain."""
    working = [remedy for remedy in remedies if not (remedy.helps or remedy.failure)]
    kinds = {
        "These read higher, but too few rounds fitted to show a gain": [one for one in working if one.is_hopeful],
        "No gain was seen from": [one for one in working if one.gain and not one.is_hopeful],
        "The budget had no room for": [one for one in working if not one.gain],
    }
    sentences = [f"{opening}: {'; '.join(one.change for one in own)}." for opening, own in kinds.items() if own]
    sentences += [f"Measuring {remedy.change} failed: {remedy.failure}" for remedy in remedies if remedy.failure]
    return [*sentences, "`loaderbench tune` searches combinations and further settings."]


def untried_advice(bottleneck: str, has_idle_cores: bool, config: Config | None = None) -> list[str]:
    """What usually helps, for when no remedy was measured."""
    if bottleneck == "model":
        return []
    if bottleneck == "loader":
        return ["Try other settings or another loader: `loaderbench tune` searches for them."]
    more = "more workers" if has_idle_cores else "a machine with more cores"
    modality = (config and catalog.modality_of(config.dataset.name)) or find_modality("image")
    settings = {f"{key}={as_typed(value)}" for key, value in config.keys().items()} if config else ()
    remedies = dict(zip(("storage", "decode", "transform"), (_FOR_STORAGE, *modality.remedies), strict=True))
    untried = [remedy for remedy in remedies[bottleneck] if remedy not in settings]
    return [f"No remedy was measured. Try {', '.join([*untried, 'or ' * bool(untried) + more])}."]


def how_to_go_on(
    found: Diagnosis, remedies: Sequence[Remedy], options: RunOptions, folder: ResultFolder, stages_s: float
) -> list[str]:
    """The keys that measure further, if more time could add to the answer. `stages_s` is what the stages took."""
    is_open = any(not one.failure and not one.helps and (one.is_hopeful or not one.gain) for one in remedies)
    if found.is_decided and not is_open and (remedies or found.bottleneck == "model"):
        return []
    keys = [f"repeats={options.repeats + USUAL_ROUNDS}"] if options.repeats else []
    if (budget_s := budget_of(options)) < math.inf:
        enough_s = max(2 * budget_s, USUAL_ROUNDS * stages_s / found.rounds / STAGES_SHARE)
        keys.append(f"budget_s={10 * math.ceil(enough_s / 10)}")
    typed = shlex.join([*keys, f"out={folder.path}"])
    return [f"To measure further, keeping these trials, run the same command with {typed}"]


def in_units(job: Speeds, unit: str | None) -> list[str]:
    """The stages are compared in samples, since some deliver nothing else. This is the job in the data's own unit."""
    rows = [{**trial, "unit": unit} for trial in job.trials]
    if not own_unit(rows[0]):
        return []
    each = fmean(row["units"] / row["samples"] for row in rows)
    padding = fmean(row.get("padding_share", 0) for row in rows)
    padded = f", and {padding:.0%} of its batches is padding" if padding >= 0.005 else ""
    return [f"The job delivers {amount(each * job.sample.interval.value)} {unit_words(rows[0])}/s{padded}."]


def write_diagnosis(
    found: Diagnosis, remedies: Sequence[Remedy], feeding: Feeding | None, folder: ResultFolder
) -> None:
    further = {"remedies": list(map(asdict, remedies)), "accelerators": feeding and asdict(feeding)}
    write_json(folder.path / "diagnosis.json", {"schema_version": SCHEMA_VERSION, **asdict(found), **further})


def write_section(found: Diagnosis, sentences: Sequence[str], loader: str, folder: ResultFolder) -> None:
    series = [
        PlotSeries(loader, STAGES[stage], {"": Mark(speed.inverted().scaled(1000), f"{amount(speed.value)}/s")})
        for stage, speed in found.samples_per_s.items()
    ]
    plot = bars(series, [""], "Milliseconds a sample")

    def without_legend(axes: Axes, palette: Palette) -> list[Artist]:
        plot.draw(axes, palette)
        return []

    note = "Down to the whole loader, a stage costs what its bar adds to the one above. Whiskers are 95% intervals."
    chart = Chart(
        "The job, part by part",
        f"{loader}: {headline(found).removesuffix('.').lower()}",
        note,
        Plot(plot.height, without_legend),
    )
    save_section(folder.path, "diagnose", "Diagnosis", sentences, {"ablation": chart}, Palette([loader]))
