"""Which library and settings to take on one workload, and why.

Speed decides first. Among those that are as fast as can be told, what noise cannot change comes before what it can:
resuming and shuffling, then CPU time, and last the speed as it was read.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loaderbench.formatting import listed, times
from loaderbench.report.ranking import Ranking, RankingEntry, gap, library_of, ranking_of
from loaderbench.report.safety import SafetyRow, safety_row, verified_among
from loaderbench.results.columns import WENT_WRONG
from loaderbench.results.costs import Costs
from loaderbench.results.grouping import Configuration, Pair
from loaderbench.results.naming import ConfigNames
from loaderbench.results.statistics import MARGIN

_HINT_LEVEL = 0.3  # far too lax for a verdict, but enough not to recommend what a longer race may show slower
_FAR_BEHIND = 0.8  # a ratio below this is never recommended, however noisy
_POOR_SHUFFLE = 0.5  # of the best quality
_PLAIN_LOADER = "pytorch"

Entries = Sequence[RankingEntry]


@dataclass(frozen=True)
class Recommendation:
    entry: RankingEntry
    reason: str


@dataclass(frozen=True)
class Chooser:
    """Chooses among the configurations of one workload. `found` holds all configurations, with those of `verify`."""

    found: Sequence[Configuration]
    names: ConfigNames

    def choose(self, candidates: Sequence[Configuration], preferred: str = "") -> Recommendation:
        """A library, and then its settings. The library called `preferred` is taken if it is as fast as any."""
        sound = [each for each in candidates if not self._went_wrong(each)] or candidates
        ranking = ranking_of(sound, self.names)
        name, reasons = ranking.entries[0].name, []
        if not ranking.is_of_one_loader:
            library = self._among(ranking, preferred)
            name, reasons = library.entry.name, [library.reason]
        own = [each for each in sound if self._name(each) == name]
        settings = self._among(ranking_of(own, self.names))
        reasons.append(settings.reason)
        workers = {each.keys.get("workers", 0) for each in own}
        if len(workers) > 1 and settings.entry.configuration.keys.get("workers") == max(workers):
            reasons.append("More workers were not tried.")
        if unsound := sorted({self._name(each) for each in candidates} - {self._name(each) for each in sound}):
            reasons.append(f"A trial of {listed(unsound)} went wrong, which rules it out.")
        return Recommendation(settings.entry, " ".join(filter(None, reasons)))

    def _among(self, ranking: Ranking, preferred: str = "") -> Recommendation:
        def called(entries: Entries) -> str:
            if ranking.is_of_one_loader:
                return listed([ranking.own_settings(entry).replace(", ", " at ") or "the default" for entry in entries])
            return listed([entry.name for entry in entries])

        first, *rest = ranking.entries
        if not rest:
            return Recommendation(first, "")
        if not ranking.close:
            lead = f"{times(rest[0].to_fastest.inverted())} the speed of {called(rest[:1])}"
            return Recommendation(
                first, f"It has {lead}." if rest[0].verdict == "slower" else "No other ran to the end."
            )

        behind = [entry for entry in ranking.close if _is_likely_slower(entry, first)]
        close = [entry for entry in ranking.close if entry not in behind]
        if not close:
            return Recommendation(first, f"It reads highest, though it was not shown to beat {called(behind)}.")

        objections: list[tuple[Callable[[Entries], Entries], str]] = [
            (lambda entries: _all_but(preferred, entries), "would be one more library"),
            (_bound_below_demand, "cannot reach the demand with any number of workers"),
            (self._resuming_badly, "cannot resume exactly unaided"),
            (self._shuffling_badly, "would shuffle less well"),
            (_more_workers if ranking.is_of_one_loader else lambda _: [], "would take more memory"),
            (_more_cpu, "would cost more CPU"),
        ]
        left, faults = [first, *close], []
        for find, objection in objections:
            if 0 < len(worse := find(left)) < len(left):
                faults.append(f"{called(worse)} {objection}")
                left = [entry for entry in left if entry not in worse]
        chosen = _surest(left)
        others = called([entry for entry in (first, *close) if entry is not chosen])
        if any(entry.to_fastest.low is None for entry in close):
            reason = f"One repeat cannot tell it from {others}"
        elif any(entry.to_fastest.is_vague for entry in close):
            reason = f"The repeats differ too much to tell it from {others}"
        else:
            reason = f"As far as can be told it is as fast as {others} (within {gap(close)})"
        reason += f", but {'; '.join(faults)}." if faults else "."
        if left[1:]:
            merit = "needs no further package" if _is_plain(chosen, left) else "reads highest"
            reason += f" Of the rest, it {merit}." if faults else f" It {merit}."
        return Recommendation(chosen, reason + (f" Perhaps slower: {called(behind)}." if behind else ""))

    def _name(self, configuration: Configuration) -> str:
        return library_of(configuration, self.names)

    def _went_wrong(self, configuration: Configuration) -> bool:
        audits = (each for each in self.found if each.keys["command"] == "verify")
        own = [configuration, *(each for each in audits if self._name(each) == self._name(configuration))]
        return any(trial["status"] in WENT_WRONG for each in own for trial in each.trials)

    def _safety(self, entry: RankingEntry) -> SafetyRow:
        return safety_row(entry, verified_among(self.found))

    def _resuming_badly(self, entries: Entries) -> Entries:
        return [entry for entry in entries if self._safety(entry).resume in ("lossy", "unsupported")]

    def _shuffling_badly(self, entries: Entries) -> Entries:
        known = [(entry, own) for entry in entries if (own := self._safety(entry).shuffle_quality) is not None]
        return [entry for entry, quality in known if quality < _POOR_SHUFFLE * max(best for _, best in known)]


def _is_likely_slower(entry: RankingEntry, first: RankingEntry) -> bool:
    ratio, hint = entry.to_fastest.value, entry.speeds.repeats.over_at(first.speeds.repeats, _HINT_LEVEL)
    hint = hint.scaled(ratio / hint.value)  # `ratio` has the long runs' corrections
    return ratio < _FAR_BEHIND or (ratio < 1 / MARGIN and (hint.high or 0) < 1)


def _all_but(name: str, entries: Entries) -> Entries:
    return [entry for entry in entries if entry.name != name]


def _bound_below_demand(entries: Entries) -> Entries:
    return [entry for entry in entries if is_bound_below_demand(Costs.of(entry.configuration))]


def is_bound_below_demand(costs: Costs) -> bool:
    return bool(costs.bound and costs.demand and costs.bound.scaled(1 / costs.demand.samples_per_s).verdict == "slower")


def _more_workers(entries: Entries) -> Entries:
    fewest = min(entry.configuration.keys.get("workers", 0) for entry in entries)
    return [entry for entry in entries if entry.configuration.keys.get("workers", 0) > fewest]


def _more_cpu(entries: Entries) -> Entries:
    """Those shown to cost more than some other one, at a level that holds for all pairs at once."""
    choices = max(math.comb(len(entries), 2), 1)

    def costs_more(entry: RankingEntry, other: RankingEntry) -> bool:
        ratio = Pair(other.configuration, entry.configuration).ratio("cpu_ms_per_sample", choices)
        return ratio is not None and ratio.is_finding and ratio.value > 1

    return [entry for entry in entries if any(costs_more(entry, other) for other in entries)]


def _surest(entries: Entries) -> RankingEntry:
    """The highest reading is the least likely to be shown slower. A hair's lead does not unseat PyTorch's loader."""
    near = (entry for entry in entries if entry.to_fastest.value * math.sqrt(MARGIN) > entries[0].to_fastest.value)
    return next((entry for entry in near if _is_plain(entry, entries)), entries[0])


def _is_plain(entry: RankingEntry, entries: Entries) -> bool:
    return [each for each in entries if each.configuration.loader == _PLAIN_LOADER] == [entry]
