"""Is it safe to train with? Each loader's speed, beside what its adapter declares and what its trials found."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

from loaderbench.formatting import amount
from loaderbench.loaders.adapter import Adapter, LoaderSpec
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.report.ranking import Ranking, RankingEntry
from loaderbench.results.columns import TrialRow
from loaderbench.results.grouping import LOADER, ConfigKeys, Configuration, frozen, without
from loaderbench.results.naming import ConfigNames

_OF_THE_COMMAND = ("command", "model", "barrier", "protocol", "timed_as", "unit")  # `verify` sets these itself
_MOST = 40

Verified = dict[Hashable, Configuration]  # those that passed `verify`, by the keys that a timed one would share


@dataclass(frozen=True)
class SafetyRow:
    name: str
    timed: Configuration | None
    verified: Configuration | None
    speed: float | None = None  # as it is ranked

    @property
    def resume(self) -> str | None:
        """How the library resumes by itself: as `verify` found, or else as its adapter declares."""
        return self._worst_audit().get("resume") or _declared_resume(self._configuration.keys)

    @property
    def shuffle_quality(self) -> float | None:
        """From `verify` if it was run, since that sees whole epochs."""
        if self._fits_buffer:
            return None
        audited = _mean(self.verified, "shuffle_quality")
        return self._timed("shuffle_quality") if audited is None else audited

    def cells(self) -> list[str]:
        growth = self._timed("epoch_growth_mb")
        return [
            self.name,
            amount(self.speed),
            self._resuming(),
            _seconds(_mean(self.verified, "resume_s")),
            self._shuffling(),
            _seconds(self._timed("epoch_start_s")),
            amount(_mean(self.timed, "peak_memory_mb")),
            "" if growth is None else f"{growth:,.0f}",
        ]

    @property
    def _configuration(self) -> Configuration:
        configuration = self.timed or self.verified
        assert configuration
        return configuration

    @property
    def _fits_buffer(self) -> bool:
        """A buffer that holds all of the data shuffles it perfectly, which says nothing of larger data."""
        keys = self._configuration.keys
        samples = self._configuration.mean("epoch_samples") or keys.get("dataset.samples")
        return bool(keys.get("shuffle") and samples and samples <= _shuffle_buffer(keys) * keys.get("ranks", 1))

    def _timed(self, column: str) -> float | None:
        long_run = self.timed.long_run if self.timed else None
        value: float | None = (long_run or {}).get(column, _mean(self.timed, column))
        return value

    def _worst_audit(self) -> TrialRow:
        trials = [trial for trial in self.verified.ok if "resume" in trial] if self.verified else []
        return min(trials, key=lambda trial: trial["resume"] == "exact", default={})

    def _resuming(self) -> str:
        if not (worst := self._worst_audit()):
            return {None: "", "unsupported": "unsupported"}.get(self.resume, f"{self.resume} (declared)")
        counts = (f"{count:,} {what}" for what in ("lost", "repeated") if (count := worst.get(f"resume_{what}")))
        return ", ".join([worst["resume"], *counts])

    def _shuffling(self) -> str:
        if (quality := self.shuffle_quality) is None:
            return "data fits its buffer" if self._fits_buffer else ""
        return f"{quality:.3f}" if 0 < quality < 0.01 else f"{quality:.2f}"


def safety_row(entry: RankingEntry, verified: Verified, name: str = "") -> SafetyRow:
    audited = verified.get(_loader_of(entry.configuration))
    return SafetyRow(name or entry.name, entry.configuration, audited, entry.speed.interval.value)


def _safety_rows(ranking: Ranking | None, found: Sequence[Configuration], names: ConfigNames) -> list[SafetyRow]:
    """The ranking's entries, and then whatever else passed `verify`."""
    lines, verified = [], verified_among(found)
    for entry in ranking.entries if ranking else ():
        name = f"{entry.name} ({own})" if ranking and (own := ranking.own_settings(entry)) else entry.name
        lines.append(safety_row(entry, verified, name))
    unranked = [each for each in verified.values() if all(line.verified is not each for line in lines)]
    everyone = [*(line.timed for line in lines if line.timed), *unranked]
    said = {each: names.phrases(each.keys, (*_OF_THE_COMMAND, *LOADER)) for each in everyone}
    for each in unranked:
        apart = ", ".join(phrase for phrase in said[each] if not all(phrase in other for other in said.values()))
        lines.append(SafetyRow(names.loader(each.keys) + (apart and f" ({apart})"), None, each))
    return lines[:_MOST]


def safety_table(rankings: Sequence[Ranking], found: Sequence[Configuration], names: ConfigNames) -> list[list[str]]:
    """The headings and rows, without empty columns. No rows if nothing is known of shuffling or resuming."""
    lines = _safety_rows(next(iter(rankings), None), found, names)
    if not any(line.shuffle_quality is not None or line.resume for line in lines):
        return []
    speed = f"{rankings[0].unit.capitalize()}/s" if rankings else ""
    headings = ["Loader", speed, "Resume", "Restart (s)", "Shuffle", "Epoch start (s)", "Memory (MB)", "Growth (MB)"]
    return without_empty_columns(headings, [line.cells() for line in lines])


def without_empty_columns(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """A table, with the headings as its first row."""
    columns = zip(headings, *rows, strict=True)
    return [list(row) for row in zip(*(column for column in columns if any(column[1:])), strict=True)]


def verified_among(found: Sequence[Configuration]) -> Verified:
    return {_loader_of(each): each for each in found if each.keys["command"] == "verify" and each.ok}


def _adapter(keys: ConfigKeys) -> Adapter | None:
    """Only an installed one: a report must not run the code that a result file names in `loader.adapter`."""
    return find_adapter(keys["loader"]) if keys["loader"] in adapter_names() and "loader.adapter" not in keys else None


def _knobs(keys: ConfigKeys) -> dict[str, Any]:
    return {key.removeprefix("loader."): value for key, value in keys.items() if key.startswith("loader.")}


def _declared_resume(keys: ConfigKeys) -> str | None:
    if not (adapter := _adapter(keys)):
        return None
    with suppress(KeyError, AttributeError):  # a row holds only part of a spec, and may lack a knob
        spec = SimpleNamespace(knobs=_knobs(keys), shuffle=keys["shuffle"], workers=keys["workers"])
        return adapter.resume(cast(LoaderSpec, spec))
    return adapter.supports.resume


def _shuffle_buffer(keys: ConfigKeys) -> float:
    """The samples among which one rank shuffles, or 0 if it has no such limit."""
    if not (adapter := _adapter(keys)):
        return 0
    knobs, held = _knobs(keys), 0
    with suppress(KeyError):
        held = adapter.shuffle_buffer(keys["workers"], knobs)
    # An adapter counts only undecoded samples, so the knob covers other buffers, unless it is switched off.
    return held or (knobs.get("shuffle_buffer", 0) if knobs.get("streaming", True) else 0)


def _loader_of(configuration: Configuration) -> Hashable:
    return frozen(without(configuration.keys, _OF_THE_COMMAND))


def _mean(configuration: Configuration | None, column: str) -> float | None:
    return configuration.mean(column) if configuration else None


def _seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
