"""Per workload: which loader is fastest, with which settings, and whether the repeats bear that out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loaderbench.report.numbers import amount, times
from loaderbench.results.grouping import Configuration, frozen, group
from loaderbench.results.naming import Names, brings_own_data
from loaderbench.results.statistics import MOST_REPEATS, Interval, Sample, ratio, repeats_to_decide


@dataclass(frozen=True)
class Entry:
    configuration: Configuration
    speed: Sample
    name: str
    settings: str
    tried: int  # this is the fastest of so many settings of its loader
    place: int  # shared with the entries that could not be told from the first of its group
    to_fastest: Interval

    @property
    def label(self) -> str:
        return f"{self.name} ({self.settings})" if self.settings else self.name


@dataclass(frozen=True)
class Ranking:
    """Several loaders, each at its fastest settings; or, where there is only one, its settings."""

    title: str
    entries: Sequence[Entry]

    @property
    def close(self) -> list[Entry]:
        """Those that the fastest was not shown to beat."""
        return [entry for entry in self.entries[1:] if entry.to_fastest.verdict != "slower"]

    @property
    def outcome(self) -> str:
        if len(self.entries) == 1:
            return "alone"
        verdicts = {entry.to_fastest.verdict for entry in self.close}
        return "win" if not verdicts else "tie" if verdicts == {"tie"} else "inconclusive"

    def verdict(self, entry: Entry) -> str:
        if entry is self.entries[0]:
            return {"win": "fastest", "alone": ""}.get(self.outcome, "highest")
        return entry.to_fastest.verdict

    @property
    def answer(self) -> str:
        first, *rest = self.entries
        speed = f"{amount(first.speed.interval.value)} samples/s"
        if not rest:
            return f"{first.label} delivers {speed}; nothing else was measured on this workload."
        lead = f"{times(ratio(first.speed, rest[0].speed))} the speed of {self._called(rest[0])}"
        if self.outcome == "win":
            return f"{first.label} is fastest at {speed}: {lead}."
        if self.outcome == "tie":
            return f"{first.label}, at {speed}, ties with {self._listed(self.close)}: they are within 5% of it."
        return f"{first.label} reads highest at {speed}, {lead}. {self.doubt}"

    @property
    def doubt(self) -> str:
        """What is undecided about the first place, and what would decide it."""
        first = self.entries[0]
        open_ = [entry for entry in self.close if entry.to_fastest.verdict == "inconclusive"]
        if not open_:
            return ""
        if all(entry.to_fastest.low is None for entry in open_):
            return "One repeat has no interval, so it decides nothing: run with repeats=5."
        needed = [repeats_to_decide(first.speed, entry.speed) for entry in open_]
        if not (known := [count for count in needed if count]):
            remedy = f"even {MOST_REPEATS} repeats might not decide"
        else:
            remedy = f"about {max(known)} repeats would decide" + (" some of them" if None in needed else "")
        return f"It cannot be told from {self._listed(open_)}; {remedy}."

    @property
    def caveat(self) -> str:
        first = self.entries[0].configuration
        if brings_own_data(first.keys) and len({entry.name for entry in self.entries}) > 1:
            return "These loaders bring their own data: nothing checked that they do the same work."
        if any(entry.configuration.status != "ok" for entry in self.entries):
            shaky = [entry for entry in self.entries if entry.configuration.status != "ok"]
            return f"Not every repeat of {self._listed(shaky)} was ok."
        return ""

    def _called(self, entry: Entry) -> str:
        return entry.label if entry.name == self.entries[0].name else entry.name

    def _listed(self, entries: Sequence[Entry]) -> str:
        names = [self._called(entry) for entry in entries]
        *head, last = names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} others"]
        return f"{', '.join(head)} and {last}" if head else last


def rankings(found: Sequence[Configuration], names: Names) -> list[Ranking]:
    """The workloads with the most configurations come first."""
    measured = (configuration for configuration in found if configuration.speed)
    workloads = sorted(group(measured, lambda each: frozen(each.workload)).values(), key=len, reverse=True)
    return [Ranking(names.describe(rivals[0].workload), list(_entries(rivals, names))) for rivals in workloads]


def _entries(rivals: Sequence[Configuration], names: Names) -> Iterator[Entry]:
    speeds = {rival: rival.speed for rival in rivals if rival.speed}
    ordered = sorted(speeds, key=lambda rival: -speeds[rival].mean)
    by_loader = group(ordered, lambda rival: _library(rival, names))
    contenders = list(by_loader.values()) if len(by_loader) > 1 else [[rival] for rival in ordered]
    leader, place = ordered[0], 1
    for number, (best, *slower) in enumerate(contenders, start=1):
        if ratio(speeds[best], speeds[leader]).verdict == "slower":
            leader, place = best, number
        hidden = (*best.workload, "loader_version", "loader.factory")
        _, *settings = names.phrases(best.keys, hide=hidden)
        to_fastest = ratio(speeds[best], speeds[ordered[0]])
        yield Entry(best, speeds[best], _library(best, names), ", ".join(settings), 1 + len(slower), place, to_fastest)


def _library(configuration: Configuration, names: Names) -> str:
    """Two versions of a library, or two loaders of the user's, compete as two loaders."""
    keys = configuration.keys
    own = {key: keys[key] for key in ("loader", "loader.factory", "loader_version") if key in keys}
    return " ".join(names.phrases(own))
