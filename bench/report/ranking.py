"""Per workload: which loader is fastest, with which settings, and whether the repeats bear that out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loaderbench.formatting import amount, listed, times
from loaderbench.report.confirmation import confirmation, is_overruled, overruled_by, window_speed
from loaderbench.results.columns import LATER_EPOCHS
from loaderbench.results.grouping import (
    ConfigKeys,
    Configuration,
    changes_pixels,
    frozen,
    group,
)
from loaderbench.results.naming import ConfigNames, brings_own_data, reach_in_words
from loaderbench.results.sheet import write_sheet
from loaderbench.results.speeds import Speeds
from loaderbench.results.standings import entries, standings
from loaderbench.results.statistics import MOST_REPEATS, Interval, LogStats, repeats_to_decide

_COLUMNS = (
    *("workload", "place", "config_id", "loader", "samples_per_s"),
    *("ratio", "ratio_low", "ratio_high", "verdict", "label", "overruled_by", "window_samples_per_s"),
    *("unit", "units_per_s", "padding_share", LATER_EPOCHS),
)
_BASES = {"long_run": "by its long run", "epochs": "over whole epochs", "": ""}


@dataclass(frozen=True, eq=False)
class RankingEntry:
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
    def basis(self) -> str:
        """Stands beside a speed that is not that of the short windows."""
        return _BASES[overruled_by(self.speeds)]

    @property
    def is_beaten(self) -> bool:
        return self.verdict in ("slower", "failed")


@dataclass(frozen=True)
class Ranking:
    """Several loaders, each at its fastest settings; or, where there is only one, its settings."""

    title: str
    entries: Sequence[RankingEntry]
    candidates: Sequence[Configuration]  # every loader at every setting

    @property
    def workload(self) -> ConfigKeys:
        return self.entries[0].configuration.workload

    @property
    def unit(self) -> str:
        return self.entries[0].configuration.unit

    @property
    def close(self) -> list[RankingEntry]:
        """The entries that the first was not shown to beat."""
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

    def verdict(self, entry: RankingEntry) -> str:
        if entry is self.entries[0]:
            return {"win": "fastest", "alone": ""}.get(self.outcome, "highest")
        return entry.verdict

    def bar_length(self, entry: RankingEntry) -> float:
        """As a share of the longest."""
        return entry.speed.interval.value / max(each.speed.interval.value for each in self.entries)

    def own_settings(self, entry: RankingEntry) -> str:
        """Those of its settings that some other entry does not have."""
        shared = self._shared_settings()
        return ", ".join(setting for setting in entry.settings.split(", ") if setting not in shared)

    @property
    def held_fixed(self) -> str:
        return ", ".join([self.title, *self._shared_settings()])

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
        if self.outcome == "win":
            lead = f"{times(rest[0].to_fastest.inverted())} the speed of {self.called(rest[0])}"
            return f"{first.label} is fastest at {speed}: {lead}."
        slower = [entry for entry in rest if entry.verdict == "slower"]
        beats = f" It beats {self._listed(slower)}." if slower else ""
        if self.outcome == "tie":
            tie = f"{first.label}, at {speed}, ties with {self._listed(self.close)}."
            return f"{tie} They are within {gap(self.close)} of {'it' if self.close[1:] else 'each other'}.{beats}"
        return f"{first.label} reads highest at {speed}.{beats} {self._ambiguity()}"

    @property
    def remedy(self) -> str:
        """What would decide the first place, if that is inconclusive."""
        if not (open_ := [entry for entry in self.close if entry.verdict != "tie"]):
            return ""
        return "run with repeats=auto" if any(entry.to_fastest.low is None for entry in open_) else self._remedy(open_)

    def _ambiguity(self) -> str:
        """What is inconclusive about the first place, and what would decide it."""
        open_ = [entry for entry in self.close if entry.verdict != "tie"]
        if any(entry.to_fastest.low is None for entry in open_):
            return f"One repeat has no interval, so it decides nothing: {self.remedy}."
        if any(entry.to_fastest.is_vague for entry in open_):
            return f"The repeats differ too much to tell it from {self._listed(open_)}; {self.remedy}."
        return f"It is within {gap(open_)} of {self._listed(open_)}; {self.remedy}."

    @property
    def caveat(self) -> str:
        named = {self.called(entry): entry for entry in self.entries}
        shown = {name: entry.speed.interval.value for name, entry in named.items()}
        sentences = confirmation({name: entry.speeds for name, entry in named.items()}, shown)
        sentences += filter(None, [self.epochs_note])
        if brings_own_data(self.entries[0].configuration.keys) and not self.is_of_one_loader:
            sentences.append("These loaders bring their own data: nothing checked that they do the same work.")
        if shaky := [entry for entry in self.entries if entry.configuration.status != "ok"]:
            sentences.append(f"Not every repeat of {self._listed(shaky)} was ok.")
        return " ".join(sentences)

    @property
    def epochs_note(self) -> str:
        """Which epochs of remote or cold data the speeds are of, where a trial ran several."""
        if any(entry.configuration.has_epochs_pooled for entry in self.entries):
            return (
                "These speeds pool the first epoch with later ones, which only some libraries read from a cache: "
                "run it again with a new out= to have them apart."
            )
        later = ((entry, entry.configuration.later_speed) for entry in self.entries)
        speeds = [f"{self.called(entry)} {amount(speed.interval.value)}/s" for entry, speed in later if speed]
        opening = "These are first epochs. In later ones, which a cache may serve"
        return f"{opening}: {listed(speeds, most=8)}." if speeds else ""

    def called(self, entry: RankingEntry) -> str:
        """The entry's name, with its settings if all entries are of one loader."""
        return entry.label if self.is_of_one_loader and self.entries[1:] else entry.name

    def _shared_settings(self) -> list[str]:
        first, *rest = (entry.settings.split(", ") for entry in self.entries)
        return [setting for setting in first if setting and all(setting in settings for settings in rest)]

    def _remedy(self, open_: Sequence[RankingEntry]) -> str:
        first = self.entries[0]
        if not first.speeds.by_round:  # unpaired trials, as under a launcher
            needed = [repeats_to_decide(first.speed, entry.speed) for entry in open_]
            if not (known := [count for count in needed if count]):
                return f"even {MOST_REPEATS} repeats might not decide"
            return f"about {max(known)} repeats would decide" + (" some of them" if None in needed else "")
        if all(entry.is_settled for entry in open_):
            return "that rests on a single long run, so raise protocol.seconds until the windows are as long"
        if any(row.get("raced") for row in first.speeds.trials):
            return "to race on, run it again with the same out= or a larger budget_s"
        return "repeats=auto races until it is decided"

    def _listed(self, entries: Sequence[RankingEntry]) -> str:
        return listed([self.called(entry) for entry in entries])


def gap(entries: Sequence[RankingEntry]) -> str:
    """The most by which any of these may differ from the first, rounded up."""
    return reach_in_words(entry.to_fastest for entry in entries)


def rankings(found: Sequence[Configuration], names: ConfigNames) -> list[Ranking]:
    """Workloads with the stock pixels come first; among them those that were raced, and then the largest."""

    def precedence(candidates: Sequence[Configuration]) -> tuple[bool, bool, int]:
        is_raced = any(trial.get("raced") for each in candidates for trial in each.trials)
        return changes_pixels(candidates[0].keys), not is_raced, -len(candidates)

    workloads = group((each for each in found if each.speed), lambda each: frozen(each.workload))
    return [ranking_of(candidates, names) for candidates in sorted(workloads.values(), key=precedence)]


def ranking_of(candidates: Sequence[Configuration], names: ConfigNames) -> Ranking:
    """The candidates must do the same work, and each must have a speed."""
    return Ranking(names.describe(candidates[0].workload), list(_entries(candidates, names)), candidates)


def _entries(candidates: Sequence[Configuration], names: ConfigNames) -> Iterator[RankingEntry]:
    order = standings(candidates)
    tried = Counter(standing.competitor for standing in order)
    leader, place = order[0], 1
    for number, one in enumerate(entries(order), start=1):
        verdict = "failed" if one.speeds.broke_down and number > 1 else one.verdict
        to_leader = one.to_first if place == 1 else one.speeds.over(leader.speeds)
        if verdict == "failed" or to_leader.verdict == "slower":
            leader, place = one, number
        best = one.configuration
        _, *settings = names.phrases(best.keys, hide=(*best.workload, "loader_version", "loader.factory"))
        yield RankingEntry(
            configuration=best,
            speed=one.speed,
            name=library_of(best, names),
            settings=", ".join(settings),
            tried=tried[one.competitor],
            place=place,
            to_fastest=one.to_first,
            verdict=verdict,
            speeds=one.speeds,
            is_settled=one.is_settled,
        )


def library_of(configuration: Configuration, names: ConfigNames) -> str:
    """The library's name, with its version or the user's function where that sets it apart."""
    keys = configuration.keys
    own = {key: keys[key] for key in ("loader", "loader.factory", "loader_version") if key in keys}
    return " ".join(names.phrases(own))


def save_rankings(ranked: Sequence[Ranking], path: Path) -> None:
    write_sheet(path, _COLUMNS, (row for ranking in ranked for row in _rows(ranking)))


def _rows(ranking: Ranking) -> Iterator[dict[str, Any]]:
    for entry in ranking.entries:
        ratio = Interval(1, 1, 1) if entry is ranking.entries[0] else entry.to_fastest
        own, speed = entry.configuration, entry.speed.interval.value
        samples, units, later = map(own.sample, ("samples_per_s", own.speed_column, LATER_EPOCHS))
        to_samples = samples.interval.value / units.interval.value if samples and units else 1
        row = {
            "workload": ranking.title,
            "place": entry.place,
            "config_id": entry.configuration.trials[0].get("config_id"),
            "loader": entry.configuration.loader,
            "samples_per_s": speed * to_samples,
            "ratio": ratio.value,
            "ratio_low": ratio.low,
            "ratio_high": ratio.high,
            "verdict": ranking.verdict(entry),
            "label": entry.label,
            "overruled_by": overruled_by(entry.speeds),
            "window_samples_per_s": window_speed(entry.speeds) * to_samples,
            "unit": own.ok[0].get("unit"),
            "units_per_s": speed if "units_per_s" in own.ok[0] else None,
            "padding_share": own.mean("padding_share"),
            LATER_EPOCHS: later and later.interval.value,
        }
        yield {name: float(f"{value:.10g}") if isinstance(value, float) else value for name, value in row.items()}
