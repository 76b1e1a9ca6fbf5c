"""Races on a simulated machine, judged by the product's own rules."""

import math

from loaderbench.results.grouping import Configuration
from loaderbench.results.rounds import FEWEST_ROUNDS
from loaderbench.results.standings import entries, standings, unsettled


def race(speeds, rng, noise, most_rounds):
    """`speeds` lists each loader's true speeds, one for each setting. Returns the entries, with those as `truth`.

    The machine's pace changes by a third between rounds, and `noise` is what is left between the trials of a round.
    """
    rows = {(loader, at, speed): [] for loader, own in speeds.items() for at, speed in enumerate(own)}
    racing = list(rows)
    for number in range(1, most_rounds + 1):
        pace = rng.lognormvariate(0, 0.3)
        for key in racing:
            speed = key[2] * pace * rng.lognormvariate(0, noise / math.sqrt(2))
            rows[key].append({"status": "ok", "samples_per_s": speed, "heat": number, "raced": True})
        if number >= FEWEST_ROUNDS:
            order = standings([Configuration(_keys(*key), list(own)) for key, own in rows.items()])
            racing = [tuple(one.configuration.keys.values())[:3] for one in unsettled(order)]
        if not racing:
            break
    return entries(order)


def truth(standing):
    return standing.configuration.keys["truth"]


def _keys(loader, setting, speed):
    return {"loader": loader, "workers": setting, "truth": speed, "command": "run"}
