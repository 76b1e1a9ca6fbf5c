"""What the terminal, the report and its files all say about a set of results, worked out in one place."""

from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from loaderbench.formatting import amount, as_typed, counted, factor, listed
from loaderbench.report.axes import swept_axis
from loaderbench.report.choice import Chooser
from loaderbench.report.decision import Decision
from loaderbench.report.gains import Variant, gains_by_loader, gains_table
from loaderbench.report.ranking import Ranking, RankingEntry, gap, rankings
from loaderbench.report.safety import safety_table
from loaderbench.report.sections import Section, read_sections
from loaderbench.results.columns import STATUSES, WENT_WRONG, TrialRow
from loaderbench.results.grouping import (
    LOADER,
    Axis,
    ConfigKeys,
    Configuration,
    configurations,
    frozen,
    group,
    only,
    without,
    workload_of,
)
from loaderbench.results.load import Results, read_long_runs
from loaderbench.results.naming import ConfigNames
from loaderbench.results.tables import warnings_of, without_figures

TEXT_COLUMNS = ("Loader", "Recipe", "Resume", "Storage", "Keeps up")  # the tables' other columns are aligned right


@dataclass(frozen=True)
class Overview:
    results: Results
    long_runs: Sequence[TrialRow]
    found: Sequence[Configuration]
    names: ConfigNames
    rankings: Sequence[Ranking]  # the main workload's comes first
    sections: Sequence[Section]

    @classmethod
    def of(cls, results: Results) -> "Overview":
        long_runs = read_long_runs(results.sources)
        found = configurations(results.rows, long_runs)
        names = ConfigNames(found)
        return cls(results, long_runs, found, names, rankings(found, names), list(read_sections(results.sources)))

    @property
    def opening(self) -> list[Section]:
        """The answers of `diagnose` and `tune`, which take the ranking's place if every source has one."""
        answers = [section for section in self.sections if section.question]
        sources = {source.resolve() for source in self.results.sources}
        return answers if sources == {section.folder for section in answers} else []

    @property
    def cores(self) -> dict[str, int]:
        """Each machine's usable cores, by its id."""
        return {name: own["usable_cores"] for name, own in self.results.machines.items() if "usable_cores" in own}

    @cached_property
    def decision(self) -> Decision | None:
        """Headed by the axis that was swept. None if nothing has a speed."""
        return self.decide(swept_axis(self.found))

    def decide(self, axis: Axis | None) -> Decision | None:
        return Decision.of(self.rankings, Chooser(self.found, self.names), self.cores, axis) if self.rankings else None

    @property
    def safety(self) -> list[list[str]]:
        """The table of resuming, shuffling and memory. It is empty for the trials of `diagnose` and `tune`."""
        return [] if self.opening else safety_table(self.rankings, self.found, self.names)

    @cached_property
    def variants(self) -> list[list[Variant]]:
        return [] if self.opening else gains_by_loader(self.found)

    @property
    def gains(self) -> list[list[str]]:
        """The table of the optimisations' gains."""
        return gains_table(self.variants, self.names)

    @property
    def is_paired(self) -> bool:
        return any("heat" in row for row in self.results.rows)


@dataclass(frozen=True)
class Variation:
    ranking: Ranking
    title: str  # only what differs from the main workload
    upset: str  # says that the winner changes, if it does
    outcome: str

    @property
    def caveat(self) -> str:
        """The part of the ranking's caveat that even a short summary needs."""
        return self.ranking.caveat if self.ranking.is_overruled else self.ranking.epochs_note


def variations(overview: Overview) -> list[Variation]:
    """The workloads after the main one, except those in the table of gains. Those with another winner come first."""
    unmeasured = {_attempt(each.keys) for each in overview.found if not each.speed}
    variants = {variant.configuration for own in overview.variants for variant in own[1:]}
    unsaid = (each for each in overview.rankings[1:] if not {entry.configuration for entry in each.entries} <= variants)
    further = [_variation(each, overview.rankings[0], overview.names, unmeasured) for each in unsaid]
    return sorted(further, key=lambda variation: not variation.upset)


def _variation(ranking: Ranking, main: Ranking, names: ConfigNames, unmeasured: Container[Hashable]) -> Variation:
    title = ", ".join(_differences(ranking.workload, main.workload, names)) or ranking.title
    if "alone" in (ranking.outcome, main.outcome) or ranking.is_of_one_loader != main.is_of_one_loader:
        return Variation(ranking, title, "", f"{_outcome(ranking)}.")
    former = _counterpart(main, ranking)
    if former and not former.is_beaten:
        return Variation(ranking, title, "", f"{_outcome(ranking, again=former is ranking.entries[0])}.")
    winner = main.entries[0]
    if not former and _attempt({**only(winner.configuration.keys, LOADER), **ranking.workload}) not in unmeasured:
        return Variation(ranking, title, "", f"{_outcome(ranking)}; {main.called(winner)} was not run here.")
    upset = "The winner changes" if main.outcome == ranking.outcome == "win" else "The lead changes"
    fate = _fate(former)
    return Variation(ranking, title, upset, f"{_outcome(ranking)}; {main.called(former or winner)} {fate}.")


def _attempt(keys: ConfigKeys) -> Hashable:
    """Identifies a loader on a workload, whether or not its trials ran far enough to record their data and timing."""
    workload = without(workload_of(keys), ("dataset_fingerprint", "timed_as"))
    return keys["loader"], keys.get("loader.factory"), frozen(workload)


def _outcome(ranking: Ranking, again: bool = False) -> str:
    first = ranking.entries[0]
    speed = f"{amount(first.speed.interval.value)} {ranking.unit}/s"
    if ranking.outcome == "alone":
        return f"{first.label} delivers {speed}"
    if ranking.outcome == "win":
        return f"{first.label} is {'still ' if again else ''}fastest at {speed}"
    others = listed([ranking.called(entry) for entry in ranking.close], most=2)
    if ranking.outcome == "tie":
        return f"{first.label} ties with {others} at {speed}, within {gap(ranking.close)}"
    return f"{first.label} reads highest at {speed}, but {others} may be as fast"


def _fate(former: RankingEntry | None) -> str:
    if not former:
        return "has no result here"
    return f"falls to {factor(former.to_fastest.value)}×" if former.verdict == "slower" else "fails here"


def _counterpart(main: Ranking, ranking: Ranking) -> RankingEntry | None:
    """The main workload's winner in another ranking: the same loader, or where settings compete, the same settings."""
    winner, fixed = main.entries[0], (*main.workload, *ranking.workload)
    alike = (entry for entry in ranking.entries if entry.name == winner.name)
    if main.is_of_one_loader:
        settings = without(winner.configuration.keys, fixed)
        alike = (entry for entry in alike if without(entry.configuration.keys, fixed) == settings)
    return next(alike, None)


def _differences(own: ConfigKeys, main: ConfigKeys, names: ConfigNames) -> Iterator[str]:
    def said(key: str, keys: ConfigKeys) -> list[str]:
        return names.phrases(keys, hide=keys.keys() - {key})

    known = names.phrases(main)
    yield from (phrase for phrase in names.phrases(own) if phrase not in known)
    # Descriptions leave defaults out, which here would read as "the same as in the main workload".
    for key in sorted(key for key in main if main[key] != own.get(key)):
        option, _, knob = key.partition(".")
        if knob and key not in own and own.get(option) == main.get(option):
            yield f"{key} unset"
        elif not knob and key in own and said(key, main) and not said(key, own):
            yield f"{key}={as_typed(own[key])}"


@dataclass(frozen=True)
class Problem:
    """The trials of one loader that ended the same way."""

    status: str
    loader: str
    cause: str
    trials: Sequence[tuple[Configuration, TrialRow]]


@dataclass(frozen=True)
class Caution:
    """The configurations that have one kind of warning."""

    text: str  # as one of the configurations has it: the figures of the others may differ
    cases: Sequence[tuple[Configuration, str]]

    @property
    def scope(self) -> str:
        loaders = sorted({configuration.loader for configuration, _ in self.cases})
        whose = ", ".join(loaders) if len(loaders) <= 4 else counted(len(loaders), "loader")
        vary = "; figures vary" if len({text for _, text in self.cases}) > 1 else ""
        return f"{counted(len(self.cases), 'configuration')} of {whose}{vary}"


def problems(found: Sequence[Configuration]) -> list[Problem]:
    """Those that went wrong come first."""
    failures = [(each, trial) for each in found for trial in each.trials if trial["status"] != "ok"]
    grouped = group(failures, lambda pair: (pair[1]["status"], pair[0].loader, _code_of(pair[1])))
    listed = [
        Problem(status, loader, trials[0][1].get("message", "No cause was recorded."), trials)
        for (status, loader, _), trials in grouped.items()
    ]
    return sorted(listed, key=lambda each: (each.status not in WENT_WRONG, STATUSES.index(each.status), each.loader))


def _code_of(trial: TrialRow) -> str:
    return trial.get("cause_code") or without_figures(trial.get("message", ""))


def cautions(found: Sequence[Configuration]) -> list[Caution]:
    cases = [(configuration, warning) for configuration, warnings in warnings_of(found).items() for warning in warnings]
    kinds = sorted(group(cases, lambda case: case[1].code).values(), key=len, reverse=True)
    return [Caution(alike[0][1].text, [(each, warning.text) for each, warning in alike]) for alike in kinds]


def audit(found: Sequence[Configuration], names: ConfigNames) -> list[tuple[str, str]]:
    """For each loader that `verify` was run on: its name, whether it passed, and its largest mean difference."""
    verified = (configuration for configuration in found if configuration.keys["command"] == "verify")
    answers = []
    for loader, own in group(verified, lambda configuration: names.loader(configuration.keys)).items():
        statuses = group(own, lambda configuration: configuration.status)
        passed = len(statuses.pop("ok", []))
        word = "FAILED" if statuses.keys() & WENT_WRONG else "passed" if passed else "not checked"
        counts = [f"{passed:,} of {counted(len(own), 'configuration')} ok"]
        counts += [f"{len(alike):,} {status}" for status, alike in statuses.items()]
        differences = [each.mean("pixel_difference") or 0 for each in own]
        counts += [f"pixel difference up to {max(differences):.1f}/255"] * (max(differences) >= 0.05)
        answers.append((loader, f"{word}: {', '.join(counts)}"))
    return sorted(answers)


def tally(found: Sequence[Configuration]) -> str:
    """300 trials of 100 configurations: 294 ok, 6 unsupported."""
    statuses = [trial["status"] for configuration in found for trial in configuration.trials]
    counts = ", ".join(f"{statuses.count(status):,} {status}" for status in STATUSES if status in statuses)
    return f"{counted(len(statuses), 'trial')} of {counted(len(found), 'configuration')}: {counts or 'none'}."
