"""What each optimisation of the pipeline gains over the stock recipe, and how far it changes the pixels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from loaderbench.formatting import amount, as_typed, times
from loaderbench.results.grouping import OPTIMISATIONS, Configuration, changes_pixels, frozen, group, only, without
from loaderbench.results.naming import ConfigNames, change_in_words
from loaderbench.results.statistics import Interval

_SET_BY_COMMAND = ("command", "model", "barrier", "protocol", "timed_as", "workers", "batch_size")
_OF_THE_HOST = ("device_prefetch", "allocator")  # neither has a bearing on pixels
_MOST = 40


@dataclass(frozen=True)
class Variant:
    """A loader with some optimisations, or with none."""

    configuration: Configuration
    speed: float
    gain: Interval | None  # None for the stock recipe
    pixel_difference: float | None  # None where `verify` was not run

    @property
    def optimisations(self) -> str:
        typed = (
            f"{key}={as_typed(value)}" for key, value in sorted(only(self.configuration.keys, OPTIMISATIONS).items())
        )
        return " ".join(typed) or "stock"

    @property
    def pixels(self) -> str:
        if self.pixel_difference is not None:
            return f"{self.pixel_difference:.1f}/255"
        return "not verified" if changes_pixels(self.configuration.keys) else ""


def gains_by_loader(found: Sequence[Configuration]) -> list[list[Variant]]:
    """The variants of each loader on each workload, at its fastest settings. The stock recipe comes first."""
    verified = {
        _pixels_of(each): each.mean("pixel_difference")
        for each in found
        if each.keys["command"] == "verify" and each.ok
    }
    best: dict[Hashable, list[Variant]] = {}
    timed = (each for each in found if each.speeds and not each.speeds.broke_down)
    for alike in group(
        timed, lambda each: frozen(without(each.keys, (*OPTIMISATIONS, "dataset_fingerprint")))
    ).values():
        if variants := _variants(alike, verified):
            stock = variants[0].configuration
            whose = stock.loader, stock.keys.get("loader_version"), frozen(stock.workload)
            best[whose] = max(
                best.get(whose, variants), variants, key=lambda own: (len(own), max(one.speed for one in own))
            )
    return list(best.values())


def gains_table(loaders: Sequence[Sequence[Variant]], names: ConfigNames) -> list[list[str]]:
    """The headings, and a row for each variant. Each loader is named by what sets it apart from the others."""
    if not loaders:
        return []
    said = [names.phrases(variants[0].configuration.keys) for variants in loaders]
    rows = []
    for variants, phrases in zip(loaders, said, strict=True):
        loader = variants[0].configuration.loader
        apart = [phrase for phrase in phrases if phrase == loader or not all(phrase in other for other in said)]
        for variant in variants:
            gain = _gain_in_words(variant.gain) if variant.gain else ""
            rows.append(
                [
                    "" if variant.gain else ", ".join(apart),
                    variant.optimisations,
                    amount(variant.speed),
                    gain,
                    variant.pixels,
                ]
            )
    units = {variants[0].configuration.unit for variants in loaders}
    speed = "Speed" if len(units) > 1 else f"{units.pop().capitalize()}/s"
    return [["Loader", "Recipe", speed, "Gain", "Pixel difference"], *rows[:_MOST]]


def _gain_in_words(gain: Interval) -> str:
    return times(gain) if gain.is_finding else change_in_words(gain)


def _pixels_of(configuration: Configuration) -> Hashable:
    return frozen(without(configuration.keys, (*_SET_BY_COMMAND, *_OF_THE_HOST)))


def _variants(alike: Sequence[Configuration], verified: dict[Hashable, float | None]) -> list[Variant]:
    stocks = [each for each in alike if not only(each.keys, OPTIMISATIONS)]
    if len(stocks) != 1 or len(alike) == 1:  # two stock runs have different data, and either may be the base
        return []
    (stock,), variants = stocks, []
    for each in alike:
        assert each.speeds
        assert stock.speeds
        is_copy = "dataset.short_side" in each.keys
        if is_copy or each.keys.get("dataset_fingerprint") == stock.keys.get("dataset_fingerprint"):
            gain = None if each is stock else each.speeds.over(stock.speeds)
            speed = stock.speeds.sample.interval.value * (gain.value if gain else 1)
            variants.append(Variant(each, speed, gain, verified.get(_pixels_of(each))))
    return sorted(variants, key=lambda variant: (variant.gain is not None, variant.speed)) if variants[1:] else []
