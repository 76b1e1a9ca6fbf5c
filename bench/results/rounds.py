"""Paired rounds: the loop of every race, be it of trials or of `profile`'s timed runs.

In a round each candidate is measured once, so a ratio within a round is free of the machine's drift.
`statistics.paired_ratio` gives that ratio, and its `verdict` is the only rule for "faster".
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from loaderbench.results.statistics import Interval
from loaderbench.settings import FEWEST_ROUNDS as FEWEST_ROUNDS

Candidate = TypeVar("Candidate")

USUAL_ROUNDS = 5  # with fewer, a ratio's interval is seldom narrow enough to quote
MOST_ROUNDS = 100  # the error rate has been simulated up to here
_FAR_APART = 0.6  # beyond this ratio, a wide interval will do


def is_settled(ratio: Interval, rounds: int) -> bool:
    """Whether a candidate may leave the race: its ratio is known to ±5%, or it is clearly faster or slower."""
    is_quotable = rounds >= USUAL_ROUNDS or not _FAR_APART <= ratio.value <= 1 / _FAR_APART
    return rounds >= FEWEST_ROUNDS and (ratio.is_precise or (ratio.verdict in ("faster", "slower") and is_quotable))


@dataclass
class Rounds:
    """Hands out rounds until no candidate is left or the budget is spent. The clock starts when it is made.

    Args:
        budget_s: No round begins that is expected to end after this.
        fewest: The rounds that run whatever the budget, as long as there are candidates.
        most: The most rounds.
        max_trials: The most measurements, over all candidates and rounds.
        agree: Turns this host's decision to go on into that of all hosts.
    """

    budget_s: float
    fewest: int = FEWEST_ROUNDS
    most: int = MOST_ROUNDS
    max_trials: float = math.inf
    agree: Callable[[bool], bool] = bool
    done: int = field(default=0, init=False)  # also the number of the round under way, from 0

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.budget_s
        self._trials, self._trial_s = 0, 0.0

    def of(
        self, racing: Callable[[], Sequence[Candidate]], reserved_s: Callable[[], float] = lambda: 0.0
    ) -> Iterator[Sequence[Candidate]]:
        """Yields each round's candidates, for the caller to measure. A second call goes on where the first ended.

        Args:
            racing: Gives the candidates that need another round, with whatever they are compared to.
            reserved_s: Gives the part of the budget that is needed after the last round.
        """
        while self._has_room(len(candidates := racing()), reserved_s()):
            began = time.monotonic()
            yield candidates
            self._trial_s = (time.monotonic() - began) / len(candidates)
            self._trials += len(candidates)
            self.done += 1

    def _has_room(self, trials: int, reserved_s: float) -> bool:
        end = time.monotonic() + trials * self._trial_s + reserved_s
        is_in_time = self.done < self.fewest or end <= self._deadline
        return self.agree(0 < trials <= self.max_trials - self._trials and self.done < self.most and is_in_time)
