"""A diagnosis in words, as diagnosis.json, and as a section of the report."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from loaderbench.datasets import catalog
from loaderbench.datasets.modality import find_modality
from loaderbench.diagnose.ablation import FED, STAGES, Diagnosis, Feeding
from loaderbench.diagnose.remedies import Remedy
from loaderbench.formatting import amount, as_typed, bounds, counted, percent, times
from loaderbench.report.figures.canvas import Chart, Plot
from loaderbench.report.figures.plots import Mark, PlotSeries, bars
from loaderbench.report.palette import Palette
from loaderbench.report.sections import save_section
from loaderbench.results.columns import SCHEMA_VERSION, own_unit, unit_words
from loaderbench.results.folder import ResultFolder, write_json
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import Interval
from loaderbench.settings import Config

_BOUND_BY = {
    "storage": "storage",
    "decode": "decoding",
    "transform": "the transforms",
    "loader": "the loader's own overhead",
    "model": "the model",
}
_FOR_STORAGE = ("faster storage", "a format with shards")


def in_words(
    found: Diagnosis, has_idle_cores: bool = True, config: Config | None = None, remedies: Sequence[Remedy] = ()
) -> list[str]:
    is_opaque = len(found.loader_time) == 1
    cause = "the loader" if is_opaque and found.bottleneck == "loader" else _BOUND_BY[found.bottleneck]
    remedy = _measured(remedies) if remedies else _remedy(found.bottleneck, has_idle_cores, config)
    sentences = [f"This job is bound by {cause}. {remedy}".strip()]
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
    if not found.is_decided:
        sentences.append("These rounds do not rule out another bottleneck: repeats=auto with a larger budget_s may.")
    return sentences


def feeding_in_words(feeding: Feeding) -> str:
    each, fed = feeding.cores_each, feeding.as_set
    needs = f"{amount(each.value)} cores" + (f" ({bounds(each)})" if each.low else "")
    enough = f"enough for {counted(int(fed), 'accelerator')}" if fed >= 1 else f"{percent(fed)} of what one needs"
    return (
        f"To stay {FED:.0%} busy, each accelerator needs {needs} for loading; this host has {feeding.cores}. "
        f"With these settings the loader delivers {enough}."
    )


def _measured(remedies: Sequence[Remedy]) -> str:
    def said(remedy: Remedy) -> str:
        gain = remedy.gain
        figure = "failed" if not gain else "(too noisy to tell)" if gain.is_vague else times(gain)
        return f"{remedy.change} {figure}" + ", which changes pixels" * (remedy.changes_pixels and remedy.helps)

    helping, others = ("; ".join(said(each) for each in remedies if each.helps is which) for which in (True, False))
    parts = {"Measured one at a time, these make it faster": helping, "No gain was shown for": others}
    sentences = [f"{opening}: {listed}." for opening, listed in parts.items() if listed]
    return " ".join([*sentences, "`loaderbench tune` searches combinations and further settings."])


def _remedy(bottleneck: str, has_idle_cores: bool, config: Config | None) -> str:
    if bottleneck == "model":
        return ""
    if bottleneck == "loader":
        return "Try other settings or another loader: `loaderbench tune` searches for them."
    more = "more workers" if has_idle_cores else "a machine with more cores"
    modality = (config and catalog.modality_of(config.dataset.name)) or find_modality("image")
    settings = {f"{key}={as_typed(value)}" for key, value in config.keys().items()} if config else ()
    remedies = dict(zip(("storage", "decode", "transform"), (_FOR_STORAGE, *modality.remedies), strict=True))
    untried = [remedy for remedy in remedies[bottleneck] if remedy not in settings]
    return f"Try {', '.join(untried)}, or {more}." if untried else f"Try {more}."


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
    found: Diagnosis,
    remedies: Sequence[Remedy],
    feeding: Feeding | None,
    sentences: Sequence[str],
    loader: str,
    folder: ResultFolder,
) -> None:
    further = {"remedies": list(map(asdict, remedies)), "accelerators": feeding and asdict(feeding)}
    write_json(folder.path / "diagnosis.json", {"schema_version": SCHEMA_VERSION, **asdict(found), **further})
    series = [
        PlotSeries(loader, STAGES[stage], {"": Mark(_milliseconds(speed), f"{amount(speed.value)}/s")})
        for stage, speed in found.samples_per_s.items()
    ]
    plot = bars(series, [""], "Milliseconds a sample")

    def without_legend(axes: Axes, palette: Palette) -> list[Artist]:
        plot.draw(axes, palette)
        return []

    note = "Down to the whole loader, a stage costs what its bar adds to the one above. Whiskers are 95% intervals."
    chart = Chart(
        "The job, part by part",
        f"{loader}: {sentences[0].partition('.')[0].lower()}",
        note,
        Plot(plot.height, without_legend),
    )
    save_section(folder.path, "diagnose", "Diagnosis", sentences, {"ablation": chart}, Palette([loader]))


def _milliseconds(speed: Interval) -> Interval:
    return Interval(1000 / speed.value, speed.high and 1000 / speed.high, speed.low and 1000 / speed.low)
