"""Per workload: which loader is fastest, with which settings, and whether the repeats bear that out."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from loaderbench.formatting import amount, as_typed, listed, times
from loaderbench.report.confirmation import confirmation, is_overruled
from loaderbench.results.grouping import (
    OPTIMISATIONS,
    PIXEL_OPTIMISATIONS,
    Configuration,
    Keys,
    frozen,
    group,
    only,
    without,
)
from loaderbench.results.naming import Names, brings_own_data
from loaderbench.results.speeds import Speeds
from loaderbench.results.standings import entries, standings
from loaderbench.results.statistics import MOST_REPEATS, Interval, LogStats, repeats_to_decide

_OF_THE_COMMAND = ("command", "model", "barrier", "protocol", "timed_as", "workers", "batch_size")
_OF_THE_HOST = ("device_prefetch", "allocator")  # neither has a bearing on pixels
_MOST = 40


@dataclass(frozen=True)
class Rung:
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
    def price(self) -> str:
        if self.pixel_difference is not None:
            return f"{self.pixel_difference:.1f}/255"
        return "not verified" if changes_pixels(self.configuration.keys) else ""


def changes_pixels(keys: Keys) -> bool:
    return any(key in keys for key in PIXEL_OPTIMISATIONS)


def ladders(found: Sequence[Configuration]) -> list[list[Rung]]:
    """For each loader on each workload, at the settings with which it is fastest. The stock recipe comes first."""
    verified = {
        _pixels_of(each): each.mean("pixel_difference")
        for each in found
        if each.keys["command"] == "verify" and each.ok
    }
    best: dict[Hashable, list[Rung]] = {}
    timed = (each for each in found if each.speeds and not each.speeds.broke_down)
    for alike in group(
        timed, lambda each: frozen(without(each.keys, (*OPTIMISATIONS, "dataset_fingerprint")))
    ).values():
        if rungs := _rungs(alike, verified):
            stock = rungs[0].configuration
            whose = stock.loader, stock.keys.get("loader_version"), frozen(stock.workload)
            best[whose] = max(best.get(whose, rungs), rungs, key=lambda own: (len(own), max(one.speed for one in own)))
    return list(best.values())


def ladder_table(climbed: Sequence[Sequence[Rung]], names: Names) -> list[list[str]]:
    """With its headings. Each ladder is named by what sets it apart from the others."""
    if not climbed:
        return []
    said = [names.phrases(rungs[0].configuration.keys) for rungs in climbed]
    rows = []
    for rungs, phrases in zip(climbed, said, strict=True):
        loader = rungs[0].configuration.loader
        apart = [phrase for phrase in phrases if phrase == loader or not all(phrase in other for other in said)]
        for rung in rungs:
            gain = times(rung.gain) if rung.gain else ""
            rows.append(
                ["" if rung.gain else ", ".join(apart), rung.optimisations, amount(rung.speed), gain, rung.price]
            )
    units = {rungs[0].configuration.unit for rungs in climbed}
    speed = "Speed" if len(units) > 1 else f"{units.pop().capitalize()}/s"
    return [["Loader", "Recipe", speed, "Gain", "Pixel difference"], *rows[:_MOST]]


def _pixels_of(configuration: Configuration) -> Hashable:
    return frozen(without(configuration.keys, (*_OF_THE_COMMAND, *_OF_THE_HOST)))


def _rungs(alike: Sequence[Configuration], verified: dict[Hashable, float | None]) -> list[Rung]:
    stocks = [each for each in alike if not only(each.keys, OPTIMISATIONS)]
    if len(stocks) != 1 or len(alike) == 1:  # of two, the data has changed in between, and either may be the twin
        return []
    (stock,), rungs = stocks, []
    for each in alike:
        assert each.speeds
        assert stock.speeds
        is_copy = "dataset.short_side" in each.keys
        if is_copy or each.keys.get("dataset_fingerprint") == stock.keys.get("dataset_fingerprint"):
            gain = None if each is stock else each.speeds.over(stock.speeds)
            speed = stock.speeds.sample.interval.value * (gain.value if gain else 1)
            rungs.append(Rung(each, speed, gain, verified.get(_pixels_of(each))))
    return sorted(rungs, key=lambda rung: (rung.gain is not None, rung.speed)) if rungs[1:] else []


@dataclass(frozen=True)
class Entry:
    configuration: Configuration
    speed: LogStats
    name: str
    settings: str
    tried: int  # this is the fastest of so many settings of its loader
    place: int  # shared with the entries that could not be told from the first of its group
    to_fastest: Interval
    verdict: str
    speeds: Speeds
    is_settled: bool  # more repeats would change nothing that matters

    @property
    def label(self) -> str:
        return f"{self.name} ({self.settings})" if self.settings else self.name

    @property
    def is_beaten(self) -> bool:
        return self.verdict in ("slower", "failed")


@dataclass(frozen=True)
class Ranking:
    """Several loaders, each at its fastest settings; or, where there is only one, its settings."""

    title: str
    entries: Sequence[Entry]

    @property
    def unit(self) -> str:
        return self.entries[0].configuration.unit

    @property
    def close(self) -> list[Entry]:
        """Those that the fastest was not shown to beat."""
        return [entry for entry in self.entries[1:] if not entry.is_beaten]

    @property
    def is_of_one_loader(self) -> bool:
        return len({entry.name for entry in self.entries}) == 1

    @property
    def outcome(self) -> str:
        if len(self.entries) == 1:
            return "alone"
        verdicts = {entry.verdict for entry in self.close}
        return "win" if not verdicts else "tie" if verdicts == {"tie"} else "inconclusive"

    def verdict(self, entry: Entry) -> str:
        if entry is self.entries[0]:
            return {"win": "fastest", "alone": ""}.get(self.outcome, "highest")
        return entry.verdict

    @property
    def is_overruled(self) -> bool:
        """A long run has changed what the windows said."""
        return any(is_overruled(entry.speeds) for entry in self.entries)

    @property
    def answer(self) -> str:
        first, *rest = self.entries
        speed = f"{amount(first.speed.interval.value)} {self.unit}/s"
        if not rest:
            return f"{first.label} delivers {speed}; nothing else was measured on this workload."
        if rest[0].verdict == "failed":
            return f"{first.label} delivers {speed}; no other got through its long run."
        lead = f"{times(rest[0].to_fastest.inverted())} the speed of {self.called(rest[0])}"
        if self.outcome == "win":
            return f"{first.label} is fastest at {speed}: {lead}."
        slower = [entry for entry in rest if entry.verdict == "slower"]
        beats = f" It beats {self._listed(slower)}." if slower else ""
        if self.outcome == "tie":
            nearness = "it: take any of them" if self.close[1:] else "each other: take either"
            tie = f"{first.label}, at {speed}, ties with {self._listed(self.close)}."
            return f"{tie} They are within {gap(self.close)} of {nearness}.{beats}"
        lead = "" if _is_vague(rest[0]) else f", {lead}"
        return f"{first.label} reads highest at {speed}{lead}.{beats} {self.doubt}"

    @property
    def doubt(self) -> str:
        """What is undecided about the first place, and what would decide it."""
        open_ = [entry for entry in self.close if entry.verdict != "tie"]
        if not open_:
            return ""
        if any(entry.to_fastest.low is None for entry in open_):
            return "One repeat has no interval, so it decides nothing: run with repeats=auto."
        if any(map(_is_vague, open_)):
            return f"The repeats differ too much to tell it from {self._listed(open_)}; {self._remedy(open_)}."
        return f"It is within {gap(open_)} of {self._listed(open_)}; {self._remedy(open_)}."

    @property
    def caveat(self) -> str:
        named = {self.called(entry): entry for entry in self.entries}
        shown = {name: entry.speed.interval.value for name, entry in named.items()}
        sentences = confirmation({name: entry.speeds for name, entry in named.items()}, shown)
        if brings_own_data(self.entries[0].configuration.keys) and not self.is_of_one_loader:
            sentences.append("These loaders bring their own data: nothing checked that they do the same work.")
        if shaky := [entry for entry in self.entries if entry.configuration.status != "ok"]:
            sentences.append(f"Not every repeat of {self._listed(shaky)} was ok.")
        return " ".join(sentences)

    def called(self, entry: Entry) -> str:
        """By its settings too, where only those tell it from the others."""
        return entry.label if self.is_of_one_loader and self.entries[1:] else entry.name

    def _remedy(self, open_: Sequence[Entry]) -> str:
        first = self.entries[0]
        if not first.speeds.by_round:  # the first release's trials
            needed = [repeats_to_decide(first.speed, entry.speed) for entry in open_]
            if not (known := [count for count in needed if count]):
                return f"even {MOST_REPEATS} repeats might not decide"
            return f"about {max(known)} repeats would decide" + (" some of them" if None in needed else "")
        if all(entry.is_settled for entry in open_):
            return "the doubt is that of a single long run, so raise protocol.seconds until the windows see as much"
        if any(row.get("raced") for row in first.speeds.trials):
            return "to race on, run it again with the same out= or a larger budget_s"
        return "repeats=auto races until it is decided"

    def _listed(self, entries: Sequence[Entry]) -> str:
        return listed([self.called(entry) for entry in entries])


def gap(entries: Sequence[Entry]) -> str:
    """The most by which any of these may differ from the first, rounded up."""
    reach = max(entry.to_fastest.reach or 0 for entry in entries)
    return f"{max(1, math.ceil(100 * reach))}%"


def _is_vague(entry: Entry) -> bool:
    """Not even known to a factor of two, so no figure is worth quoting."""
    return not entry.is_beaten and (entry.to_fastest.reach or 0) >= 1


def rankings(found: Sequence[Configuration], names: Names) -> list[Ranking]:
    """The workloads with the most configurations come first, and those whose pixels an optimisation changes last."""
    measured = (configuration for configuration in found if configuration.speed)
    workloads = sorted(group(measured, lambda each: frozen(each.workload)).values(), key=len, reverse=True)
    workloads.sort(key=lambda rivals: changes_pixels(rivals[0].keys))
    return [Ranking(names.describe(rivals[0].workload), list(_entries(rivals, names))) for rivals in workloads]


def _entries(rivals: Sequence[Configuration], names: Names) -> Iterator[Entry]:
    order = standings(rivals)
    tried = Counter(standing.entrant for standing in order)
    leader, place = order[0], 1
    for number, one in enumerate(entries(order), start=1):
        verdict = "failed" if one.speeds.broke_down and number > 1 else one.verdict
        to_leader = one.to_first if place == 1 else one.speeds.over(leader.speeds)
        if verdict == "failed" or to_leader.verdict == "slower":
            leader, place = one, number
        best = one.configuration
        _, *settings = names.phrases(best.keys, hide=(*best.workload, "loader_version", "loader.factory"))
        yield Entry(
            configuration=best,
            speed=one.speed,
            name=_library(best, names),
            settings=", ".join(settings),
            tried=tried[one.entrant],
            place=place,
            to_fastest=one.to_first,
            verdict=verdict,
            speeds=one.speeds,
            is_settled=one.is_settled,
        )


def _library(configuration: Configuration, names: Names) -> str:
    keys = configuration.keys
    own = {key: keys[key] for key in ("loader", "loader.factory", "loader_version") if key in keys}
    return " ".join(names.phrases(own))
