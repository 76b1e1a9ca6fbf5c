"""The outcome of a search in words, and as a section of the report."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from loaderbench.console import tabulated
from loaderbench.formatting import amount, bounds, counted, factor, listed, times
from loaderbench.report.confirmation import confirmation
from loaderbench.report.figures.canvas import GREY, Chart, Plot
from loaderbench.report.palette import Palette
from loaderbench.report.sections import save_section
from loaderbench.results.columns import TrialRow, rate, unit_words
from loaderbench.results.folder import ResultFolder
from loaderbench.results.grouping import PIXEL_OPTIMISATIONS
from loaderbench.sweep.optimisations import as_override, changes_between
from loaderbench.tune.search import KEPT_SHARE
from loaderbench.tune.tuning import Tuned
from loaderbench.tune.winner import BEST, PROGRAM, describe_best, write_best, write_program


def write_verdict(
    tuned: Tuned, counts: Callable[[TrialRow], bool], folder: ResultFolder, data_dir: Path, further: Sequence[str] = ()
) -> None:
    sentences = [
        verdict_of(tuned),
        *before_and_after(tuned),
        *_pixel_difference(tuned),
        *further,
        *_confirmation(tuned),
    ]
    if tuned.winner:
        write_best(tuned.winner, tuned.schema, data_dir, folder.path)
        sentences += describe_best(tuned.winner, tuned.schema)
    sentences += [_spending(tuned, counts), *_passed_over(tuned)]
    if tuned.left_out:
        sentences.append(f"Left out, as an epoch is too short to time them: {counted(tuned.left_out, 'setting')}.")
    code = write_program(tuned.winner, folder.path) if tuned.winner else ""
    if tuned.winner:
        sentences.append(f"{PROGRAM}, below, opens {BEST} in a process that is set up as the trials were.")
    palette = Palette(row["loader"] for row in tuned.searched)
    note = "Single trials, so the highest owes something to luck: the gain comes from fresh ones."
    plot = Plot(2.8, _drawing(tuned.searched, counts))
    chart = Chart("The search, trial by trial", counted(len(tuned.searched), "trial"), note, plot)
    save_section(folder.path, "tune", "Tuning", sentences, {"search": chart}, palette, code)


def verdict_of(tuned: Tuned) -> str:
    if tuned.winner is None:
        return "No setting ran, fitted in memory and passed verify."
    baseline = "your settings" if tuned.is_users_baseline else "the defaults"
    if (challenge := tuned.deciding) is None:
        return f"Whatever else was tried was no better than {baseline}, which {BEST} holds."
    name, gain = changes_between(tuned.baseline, challenge.config), challenge.gain
    if challenge.config != tuned.winner:
        how = "failed verify" if challenge.is_preferred else f"ran at {times(gain)}" if gain else "failed"
        return f"Measured afresh, {name} {how}, so {BEST} holds {baseline}."
    if gain is None:
        return f"{BEST} holds {name}. There is no gain to give, as {baseline} failed or passed a limit."
    if gain.verdict == "faster":
        whose = baseline if tuned.is_users_baseline else f"{tuned.baseline.loader.name}'s defaults"
        return f"{name} is {times(gain)} as fast as {whose}, and {BEST} holds it."
    return (
        f"{name} ran at {times(gain)} against {baseline}, which is inconclusive. {BEST} holds it, as it read higher: "
        "repeats=auto with a larger budget_s would decide."
    )


def before_and_after(tuned: Tuned) -> list[str]:
    """Two aligned lines with the speeds of the deciding race, and the settings in which its two sides differ."""
    if (challenge := tuned.deciding) is None:
        return []
    before, after = tuned.baseline.keys(), challenge.config.keys()
    differing = [key for key in before | after if before.get(key) != after.get(key)]
    labels = ("Before:", "After:") if challenge.config == tuned.winner else ("Kept:", "Tried:")
    rows = []
    for label, keys, speeds in zip(labels, (before, after), (challenge.baseline, challenge.speeds), strict=True):
        speed = ["no result", ""]
        if speeds:
            found = speeds.sample.interval
            speed = [f"{amount(found.value)} {unit_words(speeds.trials[0])}/s", f"({bounds(found)})" * bool(found.low)]
        rows.append([label, *speed, *(as_override(key, keys[key]) if key in keys else "" for key in differing)])
    return [line.rstrip() for line in tabulated(rows, right=(1,))]


def _spending(tuned: Tuned, counts: Callable[[TrialRow], bool]) -> str:
    """How the trials were shared among the loaders, and why any was searched no further."""
    trials = Counter(row["loader"] for row in tuned.searched)
    working = {row["loader"] for row in tuned.searched if counts(row)}
    shares = ": " + listed([f"{count} for {name}" for name, count in trials.most_common()], len(trials))
    sentences = [f"The search took {counted(trials.total(), 'trial')}{shares if len(trials) > 1 else ''}."]
    if tuned.search.is_exhaustive:
        sentences.append("It covered every setting.")
    if working and (failing := [name for name in trials if name not in working]):
        sentences.append(f"No trial of {listed(failing, len(failing))} ran and kept within the limits.")
    for name, (share, leader) in tuned.search.dropped.items():
        if name in working:
            behind = f"its best trial read {factor(share)}× of {leader}'s, and it takes {KEPT_SHARE}× to stay in"
            sentences.append(f"{name} was dropped: {behind}.")
    _, *others = tuned.search.contenders() or [""]
    if others and not tuned.search.is_exhaustive:
        unsettled = f"The budget ran out before {listed(others, len(others))} could be ruled out"
        sentences.append(f"{unsettled}: raise tune.trials or tune.minutes to search further.")
    return " ".join(sentences)


def _passed_over(tuned: Tuned) -> list[str]:
    poor = [row for row in tuned.searched if row.get("shuffle_quality", 1) < tuned.least_shuffle]
    if not poor:
        return []
    fastest, settings = max(poor, key=rate), counted(len({row["config_id"] for row in poor}), "setting")
    speed = f"{amount(rate(fastest))} {unit_words(fastest)}/s"
    return [
        f"Passed over for a shuffle quality below {tuned.least_shuffle:.2g}: {settings}. The fastest, of "
        f"{fastest['loader']}, read {speed} at {fastest['shuffle_quality']:.2g}: set tune.shuffle_quality to allow it."
    ]


def _pixel_difference(tuned: Tuned) -> list[str]:
    if tuned.winner is None or not (difference := tuned.pixel_difference) or difference < 0.05:
        return []
    sentence = f"Its pixels differ from the stock recipe's by {difference:.1f}/255 on average"
    is_lossy = any(tuned.winner.keys().get(key) for key in PIXEL_OPTIMISATIONS)
    return [sentence + (", and fine detail is lost: check your model's accuracy." if is_lossy else ".")]


def _confirmation(tuned: Tuned) -> list[str]:
    """What the long runs found: for the deciding race, and for any setting that they ruled out."""
    if not (last := tuned.deciding) or not (last.speeds and last.baseline):
        return []
    unseated = {
        changes_between(tuned.baseline, one.config): one.speeds
        for one in tuned.challenges
        if one is not last and one.speeds and one.speeds.correction.cause
    }
    return confirmation({"the new setting": last.speeds, "the baseline": last.baseline, **unseated})


def _drawing(rows: list[TrialRow], counts: Callable[[TrialRow], bool]) -> Callable[[Axes, Palette], list[Artist]]:
    numbered = list(enumerate(rows, start=1))

    def draw(axes: Axes, palette: Palette) -> list[Artist]:
        entries: list[Artist] = []
        for name in sorted({row["loader"] for row in rows}):
            own = {number: rate(row) for number, row in numbered if row["loader"] == name and counts(row)}
            entries += axes.plot(
                list(own), list(own.values()), palette.marker(name), color=palette.colour(name), label=name
            )
        best = accumulate((rate(row) if counts(row) else 0 for row in rows), max)
        entries += axes.step(
            range(1, len(rows) + 1), list(best), where="post", color=GREY, label="highest so far", zorder=1
        )
        if lost := [number for number, row in numbered if not counts(row)]:
            place = axes.get_xaxis_transform()
            entries += axes.plot(
                lost, [0.03] * len(lost), "x", color=GREY, transform=place, label="no result, or past a limit"
            )
        speed = f"{unit_words(rows[0]).capitalize()} a second"
        axes.set(xlabel="Trial", ylabel=speed, ylim=(0, 1.03 * axes.get_ylim()[1]))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(True, axis="y")
        return entries

    return draw
