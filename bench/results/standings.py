"""The order of one workload's configurations. The ranking reports it, and a race runs until it is settled."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from loaderbench.results.grouping import Configuration
from loaderbench.results.rounds import is_settled
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import Interval, LogStats, Verdict


@dataclass(frozen=True, eq=False)
class Standing:
    configuration: Configuration
    speeds: Speeds
    competitor: Hashable  # its loader; or the configuration itself, if all have the same loader
    speed: LogStats  # the first's speed times the ratio, since they may have run in different rounds
    to_first: Interval
    verdict: Verdict
    is_settled: bool  # more rounds would change nothing that matters


def standings(candidates: Sequence[Configuration]) -> list[Standing]:
    """The candidates that have a speed, fastest first. Any whose long run failed comes last."""
    speeds = {candidate: candidate.speeds for candidate in candidates if candidate.speeds}
    if not speeds:
        return []
    competitors: dict[Configuration, Hashable] = {candidate: _loader(candidate) for candidate in speeds}
    if len(set(competitors.values())) == 1:
        competitors = {candidate: candidate for candidate in speeds}
    sizes = Counter(competitors.values())
    first = _first(speeds)
    found = []
    for candidate, own in speeds.items():
        # Each side was picked as the fastest of several, so the interval must hold for every possible pair.
        settings = sizes[competitors[candidate]]
        choices = settings * (len(speeds) - settings) or 1
        to_first, measured = own.over(speeds[first], choices), own.measured_over(speeds[first], choices)
        verdict = to_first.verdict
        if verdict == "inconclusive" and to_first.is_precise and own.by_round:
            verdict = "tie"
        speed = replace(own.sample, mean=speeds[first].sample.mean + math.log(to_first.value))
        # More rounds would not narrow the uncertainty that a long run adds, hence the look at `measured`.
        settled = candidate is first or own.broke_down or is_settled(to_first, len(own.trials)) or measured.is_precise
        found.append(Standing(candidate, own, competitors[candidate], speed, to_first, verdict, settled))
    return sorted(found, key=lambda one: (one.configuration is not first, one.speeds.broke_down, -one.speed.mean))


def entries(order: Sequence[Standing]) -> list[Standing]:
    """Each loader at the fastest of its settings; or, where there is only one, its settings."""
    best: dict[Hashable, Standing] = {}
    for standing in order:
        best.setdefault(standing.competitor, standing)
    return list(best.values())


def unsettled(order: Sequence[Standing]) -> list[Standing]:
    """The candidates that need another round, and the first, against which they are paired."""
    first, *rest = order
    open_ = [one for one in rest if not one.is_settled]
    is_alone_and_vague = not rest and not first.speeds.measured.interval.is_precise
    return [first, *open_] if is_alone_and_vague or any(one.competitor != first.competitor for one in open_) else []


def _first(speeds: dict[Configuration, Speeds]) -> Configuration:
    """The fastest by paired ratios. Means would mislead, as the machine may drift after some have left the race."""
    sound = [candidate for candidate, own in speeds.items() if not own.broke_down] or list(speeds)
    first = max(sound, key=lambda candidate: (len(speeds[candidate].by_round), speeds[candidate].sample.mean))
    for _ in range(3):  # pairs from different rounds need not agree on an order
        first = max([first, *sound], key=lambda candidate: speeds[candidate].over(speeds[first]).value)
    return first


def _loader(configuration: Configuration) -> Hashable:
    """Two versions of a library, or two loaders of the user's, compete as two loaders."""
    return tuple(configuration.keys.get(key) for key in ("loader", "loader.factory", "loader_version"))
