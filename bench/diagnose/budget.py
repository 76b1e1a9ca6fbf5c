"""How `diagnose` spends its time.

The budget decides the number of rounds, and a verdict never does. So the intervals are Student's, which after three
rounds are a quarter as wide as those of a race that may stop at any verdict.
"""

import math
from collections.abc import Iterable

from loaderbench.results.columns import TrialRow
from loaderbench.results.rounds import MOST_ROUNDS, Rounds
from loaderbench.settings import RunOptions

DEFAULT_BUDGET_S = 80.0
STAGES_SHARE = 0.45  # of the budget; the remedies get the rest
WINDOW_S = 0.5
_BETWEEN_TRIALS_S = 0.35


def budget_of(options: RunOptions) -> float:
    """The seconds for stages and remedies together. A number of `repeats` has no limit unless one is typed."""
    return options.budget_s or (math.inf if options.repeats else DEFAULT_BUDGET_S)


def rounds_by_clock(budget_s: float, options: RunOptions, fewest: int) -> Rounds:
    """Rounds that end by the clock. That covers what `seconds_of` misses, such as waiting for another sweep."""
    return Rounds(budget_s, fewest, options.repeats or MOST_ROUNDS)


def seconds_of(trials: Iterable[TrialRow]) -> float:
    """What these trials took. Stored trials count too, so a resumed command spends only the rest of its budget."""
    return math.fsum(row.get("total_s", 0) + _BETWEEN_TRIALS_S for row in trials)
