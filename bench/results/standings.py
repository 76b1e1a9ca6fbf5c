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
    entrant: Hashable  # the loader for which it competes
    speed: LogStats  # the first's speed times the ratio, since they may have run in different rounds
    to_first: Interval
    verdict: Verdict
    is_settled: bool  # more rounds would change nothing that matters


def standings(rivals: Sequence[Configuration]) -> list[Standing]:
    """Of those that have a speed, fastest first. One whose long run went wrong comes after all the others."""
    speeds = {rival: rival.speeds for rival in rivals if rival.speeds}
    if not speeds:
        return []
    entrants: dict[Configuration, Hashable] = {rival: _loader(rival) for rival in speeds}
    if len(set(entrants.values())) == 1:
        entrants = {rival: rival for rival in speeds}
    sizes = Counter(entrants.values())
    first = _first(speeds)
    found = []
    for rival, own in speeds.items():
        # Either side is the fastest of several, so the interval must hold for every pair that it could have been.
        settings = sizes[entrants[rival]]
        choices = settings * (len(speeds) - settings) or 1
        to_first, measured = own.over(speeds[first], choices), own.measured_over(speeds[first], choices)
        verdict = to_first.verdict
        if verdict == "inconclusive" and to_first.is_precise and own.by_round:
            verdict = "tie"
        speed = replace(own.sample, mean=speeds[first].sample.mean + math.log(to_first.value))
        # More rounds would not narrow the uncertainty that a long run adds, hence the look at `measured`.
        settled = rival is first or own.broke_down or is_settled(to_first, len(own.trials)) or measured.is_precise
        found.append(Standing(rival, own, entrants[rival], speed, to_first, verdict, settled))
    return sorted(found, key=lambda one: (one.configuration is not first, one.speeds.broke_down, -one.speed.mean))


def entries(order: Sequence[Standing]) -> list[Standing]:
    """Each loader at the fastest of its settings; or, where there is only one, its settings."""
    best: dict[Hashable, Standing] = {}
    for standing in order:
        best.setdefault(standing.entrant, standing)
    return list(best.values())


def unsettled(order: Sequence[Standing]) -> list[Standing]:
    """Those that need another round. The first runs with them, so that each has its pair."""
    first, *rest = order
    open_ = [one for one in rest if not one.is_settled]
    is_alone_and_vague = not rest and not first.speeds.measured.interval.is_precise
    return [first, *open_] if is_alone_and_vague or any(one.entrant != first.entrant for one in open_) else []


def _first(speeds: dict[Configuration, Speeds]) -> Configuration:
    """Mean speeds will not do: a race's early losers met another machine than those that ran on."""
    sound = [rival for rival, own in speeds.items() if not own.broke_down] or list(speeds)
    first = max(sound, key=lambda rival: (len(speeds[rival].by_round), speeds[rival].sample.mean))
    for _ in range(3):  # pairs from different rounds need not agree on an order
        first = max([first, *sound], key=lambda rival: speeds[rival].over(speeds[first]).value)
    return first


def _loader(configuration: Configuration) -> Hashable:
    """Two versions of a library, or two loaders of the user's, compete as two loaders."""
    return tuple(configuration.keys.get(key) for key in ("loader", "loader.factory", "loader_version"))
