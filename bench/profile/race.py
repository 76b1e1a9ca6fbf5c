"""`--try`: a search over a DataLoader's settings, and then a paired race of its finalists against the present ones."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise

from loaderbench.profile.recorder.channel import HostStep, Settings
from loaderbench.profile.recorder.replay import StepModel, Turn
from loaderbench.profile.recorder.sandbox import COULD_SPOIL
from loaderbench.results.statistics import MARGIN, Interval, Sample, mean_interval, paired_interval

_WORTH = 1.03  # what a further change, or more workers, must add
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS, _BUDGET_S = 3, 5, 12, 45
_FEWEST_STEPS, _DEFAULT_PREFETCH = 3, 2
_USUAL_SEARCH = 10  # turns, for telling the time left


class RaceError(Exception):
    """No race could be run. The message completes the sentence "Nothing was raced: …"."""


@dataclass(frozen=True)
class Setting:
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool

    def with_workers(self, workers: int, persistent: bool) -> "Setting":
        if not workers:
            return Setting(0, None, False, self.pin_memory)
        return Setting(workers, self.prefetch_factor or _DEFAULT_PREFETCH, persistent, self.pin_memory)

    def changes_from(self, present: "Setting") -> Settings:
        """What must be typed: the default `prefetch_factor` follows from `num_workers`."""
        changes = {name: value for name, value in asdict(self).items() if value != getattr(present, name)}
        if {self.prefetch_factor, present.prefetch_factor} == {None, _DEFAULT_PREFETCH}:
            del changes["prefetch_factor"]
        return changes


@dataclass(frozen=True)
class Outcome:
    """Gains are factors on the speed of the training epochs, with their starts."""

    most_gain: Interval  # from a loader that cost nothing
    winners: list[tuple[Settings, Interval]] = field(default_factory=list)  # best first
    tried: dict[Setting, float | str] = field(default_factory=dict)  # the gain in a single turn, or an error
    step_s: float = 0.0
    knows_epoch: bool = True
    wrong: dict[Setting, str] = field(default_factory=dict)  # how these deliver other samples
    cut_short: str | None = None  # why the race did not finish


@dataclass(frozen=True)
class Limits:
    cores: int  # of one rank
    most_workers: int | None = None  # on a busy host, more would gain only by taking cores from other programs
    can_pin: bool = False
    can_persist: bool = True


@dataclass(frozen=True)
class MeasuredStep:
    model: StepModel
    error: float  # how far its mean may be off, on the log scale

    @classmethod
    def of(
        cls, ranks: Sequence[Sequence[HostStep]], device_s: Sequence[Sequence[float]] = (), blocks: bool = False
    ) -> "MeasuredStep":
        """From each rank's steps. One includes the wait for other ranks, except on the rank that came last.

        Args:
            ranks: Each rank's steps on the host.
            device_s: The same on a GPU.
            blocks: Whether the host waits for the GPU in each step, and so cannot load meanwhile.
        """
        if (count := min(map(len, ranks))) < _FEWEST_STEPS:
            raise RaceError(f"it needs {_FEWEST_STEPS} whole steps after the first, and the script did {count}")
        kept = count - count // 4 - 1  # the first steps warm up
        steps = [min(alike) for alike in zip(*(rank[count - kept : count] for rank in ranks), strict=True)]
        burst, span = _bursts([step.wall_s for step in steps])
        wall, busy, others = (statistics.fmean(column) for column in zip(*steps[span], strict=True))
        times = [step.wall_s for step in steps[span]]
        if device_s and all(len(rank) >= kept for rank in device_s):
            times = [min(alike) for alike in zip(*(rank[-kept:] for rank in device_s), strict=True)][span]
            on_device = statistics.fmean(times)
            model = StepModel(
                on_device if blocks else min(wall, on_device), min(busy, on_device), False, on_device, burst
            )
        else:
            # Threads that share a computation wait for one another, so the whole step depends on free cores.
            is_parallel = others > 0.3 * wall and busy > 0.5 * wall
            model = StepModel(wall, wall if is_parallel else busy, is_parallel, 0.0, burst)
        whole = [sum(times[first : first + burst]) for first in range(0, len(times), burst)]
        spread = statistics.stdev(whole) / statistics.fmean(whole) if len(whole) > 1 and any(whole) else 0.0
        interval = mean_interval(Sample(len(whole), 0.0, spread**2))
        return cls(model, math.log(interval.high or 1))


def _bursts(seconds: list[float]) -> tuple[int, slice]:
    """The batches that are fetched at once for one step, and the part of `seconds` that holds whole bursts."""
    long = [index for index, each in enumerate(seconds) if each > 0.2 * statistics.fmean(seconds)]
    gaps = {later - earlier for earlier, later in pairwise(long)}
    if len(gaps) == 1 and (burst := gaps.pop()) > 1:
        return burst, slice(long[0] + 1, long[-1] + 1)
    return 1, slice(None)


class Race:
    """A search and its confirmation.

    Args:
        turn: Runs a short epoch with these settings. It raises ChildProcessError if the race must end.
        present: The script's settings.
        step: The script's step.
        limits: What may be tried.
        tell: Is given a line on the progress before each turn.
    """

    def __init__(
        self,
        turn: Callable[[Setting], Turn],
        present: Setting,
        step: MeasuredStep,
        limits: Limits,
        tell: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._run_turn, self._present, self._step, self._limits, self._tell = turn, present, step, limits, tell
        self._screened: dict[Setting, Turn] = {}
        self._gains: dict[Setting, Interval] = {}
        self._best = present
        self._began, self._turns, self._turns_left = time.monotonic(), 0, _USUAL_SEARCH + 2 * _USUAL_ROUNDS

    def run(self) -> Outcome:
        """A race that is cut short gives what it has measured. Its intervals hold wherever it stops."""
        own: list[float] = []
        cut_short = None
        try:
            self._pilot = self._checked(self._present)
            for _ in range(2):
                own.append(self._checked(self._present).batch_s)
                self._screened[self._present] = Turn(statistics.geometric_mean(own))
            if not self._is_fed(self._present, MARGIN):
                self._search()
            if finalists := self._finalists():
                self._confirm(finalists, own)
            while len(own) < _USUAL_ROUNDS and not finalists:
                self._turns_left = _USUAL_ROUNDS - len(own)
                own.append(self._checked(self._present).batch_s)
        except ChildProcessError as error:
            if not own:
                raise RaceError(str(error)) from None
            cut_short = str(error)
        base_s = self._screened[self._present].batch_s
        tried = {setting: turn.error or base_s / turn.batch_s for setting, turn in self._screened.items()}
        wrong = {setting: turn.error or "" for setting, turn in self._screened.items() if turn.is_wrong}
        step_s, knows_epoch = self._step.model.seconds, self._pilot.knows_epoch
        return Outcome(self._most_gain(own), self._winners(self._gains), tried, step_s, knows_epoch, wrong, cut_short)

    def _turn(self, setting: Setting) -> Turn:
        if self._turns:
            left_s = max(self._turns_left, 1) * (time.monotonic() - self._began) / self._turns
            changes = ", ".join(f"{name}={value}" for name, value in setting.changes_from(self._present).items())
            what = f"turn {self._turns + 1}, {changes or 'the present settings'}"
            self._tell(f"{what}: about {left_s:.0f} s left. Ctrl-C keeps what has been measured.")
        self._turns, self._turns_left = self._turns + 1, self._turns_left - 1
        return self._run_turn(setting)

    def _search(self) -> None:
        """One setting at a time, from the best so far."""
        present = self._present
        persistent = present.persistent_workers or (self._pilot.knows_epoch and self._limits.can_persist)
        self._improves(present.with_workers(present.num_workers, persistent))
        deeper = 4 * (present.prefetch_factor or _DEFAULT_PREFETCH)
        if present.num_workers and not self._is_fed(self._best):  # before more workers, which cost more
            self._improves(replace(self._best, prefetch_factor=deeper))
        most = min(64, max(16, 4 * self._limits.cores))  # far more than the cores, for workers that wait for storage
        ladder = sorted({self._limits.cores, *(2**power for power in range(most.bit_length()))})
        ladder = [each for each in ladder if each <= max(present.num_workers, self._limits.most_workers or each)]
        for workers in (each for each in ladder if each > present.num_workers):
            if self._is_fed(self._best) or not (
                self._improves(present.with_workers(workers, persistent)) or workers < 2
            ):
                break
        if self._best.num_workers == present.num_workers:
            fewer = [each for each in ladder if 1.5 * each <= present.num_workers]
            for workers in [*reversed(fewer), 0]:
                if self._is_fed(self._best):
                    break
                if not self._improves(present.with_workers(workers, persistent)) and workers <= self._limits.cores / 2:
                    break
        if self._best.prefetch_factor and not self._is_fed(self._best):
            self._improves(replace(self._best, prefetch_factor=deeper))
        if self._limits.can_pin:
            self._improves(replace(self._best, pin_memory=not present.pin_memory))
        if self._best.num_workers:  # it may do as well without
            self._improves(replace(self._best, persistent_workers=present.persistent_workers))

    def _improves(self, setting: Setting) -> bool:
        if setting not in self._screened:
            self._screened[setting] = self._turn(setting)
        if is_better := _WORTH * self._screened[setting].batch_s < self._screened[self._best].batch_s:
            self._best = setting
        return is_better

    def _is_fed(self, setting: Setting, margin: float = _WORTH) -> bool:
        return self._screened[setting].batch_s < margin * self._pilot.step_s

    def _finalists(self) -> list[Setting]:
        """The fastest, and the simplest that came near it."""
        times = {setting: turn.batch_s for setting, turn in self._screened.items() if not turn.error}
        ahead = sorted((each for each in times if _WORTH * times[each] < times[self._present]), key=times.__getitem__)
        near = [setting for setting in ahead if times[setting] < 1.1 * times[ahead[0]]]
        return list(dict.fromkeys([*ahead[:1], *sorted(near, key=self._complexity)[:1]]))

    def _complexity(self, setting: Setting) -> tuple[int, int]:
        return len(setting.changes_from(self._present)), setting.num_workers

    def _confirm(self, finalists: list[Setting], own: list[float]) -> None:
        """In turns of their own, since they were chosen for a good one. Adds the present settings' turns to `own`."""
        logs: dict[Setting, list[float]] = {setting: [] for setting in finalists}
        deadline = time.monotonic() + _BUDGET_S
        for rounds in range(1, _MOST_ROUNDS + 1):
            order = [self._present, *logs][:: 1 if rounds % 2 else -1]
            self._turns_left = len(order) * max(1, _USUAL_ROUNDS + 1 - rounds, (_MOST_ROUNDS - rounds) // 3)
            turns = {setting: self._turn(setting) for setting in order}
            own.append(self._checked(self._present, turns[self._present]).batch_s)
            for setting in list(logs):
                if turns[setting].error:
                    self._screened[setting] = turns[setting]
                    del logs[setting]
                else:
                    logs[setting].append(math.log(own[-1] / turns[setting].batch_s))
            gains = {each: paired_interval(Sample.of_logs(logs[each]), len(finalists), raced=True) for each in logs}
            self._gains = gains
            is_known = rounds >= _USUAL_ROUNDS and all(gain.is_precise for gain in gains.values())
            is_decided = all(gain.verdict != "inconclusive" for gain in gains.values())
            is_late = time.monotonic() > deadline + (0 if is_decided else 2 * _BUDGET_S)
            if is_known or not logs or (rounds >= _FEWEST_ROUNDS and is_late):
                break

    def _winners(self, gains: dict[Setting, Interval]) -> list[tuple[Settings, Interval]]:
        kept: dict[Setting, Interval] = {}
        step_share = self._step.model.seconds / self._screened[self._present].batch_s
        for setting in sorted(gains, key=self._complexity):
            # The gain is as uncertain as the step's time, to the extent that the step then sets the pace.
            gain = gains[setting].widened(self._step.error * min(1.0, step_share * gains[setting].value))
            if gain.verdict == "faster" and all(gain.value > _WORTH * other.value for other in kept.values()):
                kept[setting] = gain
        return [(setting.changes_from(self._present), gain) for setting, gain in reversed(kept.items())]

    def _most_gain(self, own: list[float]) -> Interval:
        return Sample.of(own).interval.scaled(1 / self._pilot.step_s)

    def _checked(self, setting: Setting, turn: Turn | None = None) -> Turn:
        if (turn := turn or self._turn(setting)).error:
            is_ours = (turn.error or "").endswith(COULD_SPOIL)
            raise RaceError(turn.error if is_ours else f"the present settings failed in the race ({turn.error})")
        return turn
