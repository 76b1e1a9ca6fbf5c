"""What a search leaves behind: its verdict in words, best.yaml, and a figure."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import yaml
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from loaderbench.formatting import amount, counted, times
from loaderbench.loaders.adapter import Spec
from loaderbench.report.confirmation import confirmation
from loaderbench.report.figures.canvas import GREY, Chart, Plot
from loaderbench.report.palette import Palette
from loaderbench.report.sections import save_section
from loaderbench.results.columns import TrialRow, rate, unit_words
from loaderbench.results.folder import ResultFolder, replacing
from loaderbench.results.grouping import PIXEL_OPTIMISATIONS
from loaderbench.settings import Config
from loaderbench.sweep.optimisations import changes_between
from loaderbench.sweep.support import adapter_of
from loaderbench.trial import environment
from loaderbench.tune.tuning import Tuned

_NOTES = {
    ("decoder", "torchcodec"): "Decode with torchcodec, and resize the uint8 tensor.",
    ("decoder", "turbojpeg"): "Decode with simplejpeg.decode_jpeg, and resize the uint8 tensor.",
    ("reduced_decode", True): "Call Pillow's image.draft() with the size that you need, before the image is loaded.",
    ("normalize", "device"): "Return uint8 images, and convert and normalise each batch on the device.",
    ("device_prefetch", True): "Copy each batch to the GPU on a side stream.",
    ("allocator", "retain"): f"Start Python with {' '.join(map('='.join, environment.ENVIRONMENT.items()))}",
}


def snippet(config: Config) -> str:
    """Empty where the library's adapter has none."""
    spec = Spec(
        batch_size=config.batch_size,
        workers=config.workers,
        world_size=config.ranks,
        seed=config.seed,
        shuffle=config.shuffle,
        device="cuda" if config.gpus else "cpu",
        knobs=config.loader.knobs,
    )
    code = adapter_of(config).snippet(spec)
    keys = config.keys()
    notes = [note for (key, value), note in _NOTES.items() if keys.get(key) == value]
    notes += [f"Store the images at {side} px on the short side."] if (side := keys.get("dataset.short_side")) else []
    return code and "".join(f"# {line}\n" for line in ["The same without loaderbench:", *notes]) + code


_BEST = "best.yaml"


def write_verdict(
    tuned: Tuned, counts: Callable[[TrialRow], bool], folder: ResultFolder, further: Sequence[str] = ()
) -> None:
    if tuned.winner:
        with replacing(folder.path / _BEST) as temporary:
            keys = {key: value for key, value in tuned.winner.keys().items() if value is not None}
            temporary.write_text(yaml.safe_dump(keys, sort_keys=False, allow_unicode=True), encoding="utf-8")
    sentences = [_verdict(tuned), *_price(tuned), *further, *_confirmation(tuned), *_passed_over(tuned)]
    if tuned.left_out:
        sentences.append(f"Left out, as an epoch is too short to time them: {counted(tuned.left_out, 'setting')}.")
    palette = Palette(row["loader"] for row in tuned.searched)
    note = "Single trials, so the highest owes something to luck: the gain comes from fresh ones."
    plot = Plot(2.8, _drawing(tuned.searched, counts))
    chart = Chart("The search, trial by trial", counted(len(tuned.searched), "trial"), note, plot)
    code = snippet(tuned.winner) if tuned.winner else ""
    save_section(folder.path, "tune", "Tuning", sentences, {"search": chart}, palette, code)


def _verdict(tuned: Tuned) -> str:
    if tuned.winner is None:
        return "No setting ran, fitted in memory and passed verify."
    baseline = "your settings" if tuned.is_users_baseline else "the defaults"
    if (challenge := tuned.deciding) is None:
        return f"Whatever else was tried was no better than {baseline}, which {_BEST} holds."
    name, gain = changes_between(tuned.baseline, challenge.config), challenge.gain
    if challenge.config != tuned.winner:
        how = "failed verify" if challenge.is_better else f"ran at {times(gain)}" if gain else "failed"
        return f"Measured afresh, {name} {how}: no better than {baseline}, which {_BEST} holds."
    if gain is None:
        return f"{_BEST} holds {name}. There is no gain to give, as {baseline} failed or passed a limit."
    if gain.verdict == "faster":
        whose = baseline if tuned.is_users_baseline else f"{tuned.baseline.loader.name}'s defaults"
        return f"{name} is {times(gain)} as fast as {whose}, and {_BEST} holds it."
    return f"{name} ran at {times(gain)}, which does not show it to be better than {baseline}. {_BEST} holds it."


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


def _price(tuned: Tuned) -> list[str]:
    if tuned.winner is None or not (difference := tuned.pixel_difference) or difference < 0.05:
        return []
    sentence = f"Its pixels differ from the stock recipe's by {difference:.1f}/255 on average"
    is_lossy = any(tuned.winner.keys().get(key) for key in PIXEL_OPTIMISATIONS)
    return [sentence + (", and fine detail is lost: check your model's accuracy." if is_lossy else ".")]


def _confirmation(tuned: Tuned) -> list[str]:
    """Also of the settings that a long run unseated."""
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
