"""Is it safe to train with? Each loader's speed, beside what its long run and `verify` found."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from loaderbench.formatting import amount
from loaderbench.report.ranking import Ranking
from loaderbench.results.grouping import LOADER, Configuration, frozen, without
from loaderbench.results.naming import ConfigNames

_OF_THE_COMMAND = ("command", "model", "barrier", "protocol", "timed_as", "unit")  # `verify` sets these itself
_MOST = 40


@dataclass(frozen=True)
class SafetyRow:
    name: str
    timed: Configuration | None
    verified: Configuration | None
    speed: float | None = None  # as it is ranked

    @property
    def shuffle_quality(self) -> float | None:
        """From `verify` if it was run, since that sees whole epochs."""
        audited = _mean(self.verified, "shuffle_quality")
        return self._timed("shuffle_quality") if audited is None else audited

    def cells(self) -> list[str]:
        quality, growth = self.shuffle_quality, self._timed("epoch_growth_mb")
        return [
            self.name,
            amount(self.speed),
            self._resuming(),
            _seconds(_mean(self.verified, "resume_s")),
            "" if quality is None else f"{quality:.3f}" if 0 < quality < 0.01 else f"{quality:.2f}",
            _seconds(self._timed("epoch_start_s")),
            amount(_mean(self.timed, "peak_memory_mb")),
            "" if growth is None else f"{growth:,.0f}",
        ]

    def _timed(self, column: str) -> float | None:
        long_run = self.timed.long_run if self.timed else None
        value: float | None = (long_run or {}).get(column, _mean(self.timed, column))
        return value

    def _resuming(self) -> str:
        trials = [trial for trial in self.verified.ok if "resume" in trial] if self.verified else []
        worst = min(trials, key=lambda trial: trial["resume"] == "exact", default={})
        counts = (f"{count:,} {what}" for what in ("lost", "repeated") if (count := worst.get(f"resume_{what}")))
        return ", ".join([worst.get("resume", "not audited"), *counts])


def safety_rows(ranking: Ranking | None, found: Sequence[Configuration], names: ConfigNames) -> list[SafetyRow]:
    """The ranking's entries, and then whatever else passed `verify`."""
    verified = {_loader_of(each): each for each in found if each.keys["command"] == "verify" and each.ok}
    lines = []
    for entry in ranking.entries if ranking else ():
        name = f"{entry.name} ({own})" if ranking and (own := ranking.own_settings(entry)) else entry.name
        audited = verified.pop(_loader_of(entry.configuration), None)
        lines.append(SafetyRow(name, entry.configuration, audited, entry.speed.interval.value))
    everyone = [*(line.timed for line in lines if line.timed), *verified.values()]
    said = {each: names.phrases(each.keys, (*_OF_THE_COMMAND, *LOADER)) for each in everyone}
    for each in verified.values():
        apart = ", ".join(phrase for phrase in said[each] if not all(phrase in other for other in said.values()))
        lines.append(SafetyRow(names.loader(each.keys) + (apart and f" ({apart})"), None, each))
    return lines[:_MOST]


def safety_table(rankings: Sequence[Ranking], found: Sequence[Configuration], names: ConfigNames) -> list[list[str]]:
    """The headings and rows, without empty columns. No rows if neither shuffling nor resuming was measured."""
    lines = safety_rows(next(iter(rankings), None), found, names)
    if not any(line.shuffle_quality is not None or line.cells()[2] != "not audited" for line in lines):
        return []
    speed = f"{rankings[0].unit.capitalize()}/s" if rankings else ""
    headings = ["Loader", speed, "Resume", "Restart (s)", "Shuffle", "Epoch start (s)", "Memory (MB)", "Growth (MB)"]
    columns = zip(headings, *(line.cells() for line in lines), strict=True)
    return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]


def _loader_of(configuration: Configuration) -> Hashable:
    return frozen(without(configuration.keys, _OF_THE_COMMAND))


def _mean(configuration: Configuration | None, column: str) -> float | None:
    return configuration.mean(column) if configuration else None


def _seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
