"""`--try`: a search over a DataLoader's settings and fixes, and then paired rounds of the finalists."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from loaderbench.profile.fixes.offer import Offer
from loaderbench.profile.fixes.plan import SAMPLES, TRANSFORMS, Fixes
from loaderbench.profile.recorder.channel import DataLoaderArgs, HostTimes, LoaderFacts, StepModel, TimedRun
from loaderbench.results.rounds import USUAL_ROUNDS, Rounds, is_settled
from loaderbench.results.statistics import MARGIN, Interval, LogStats, mean_interval, paired_ratio

_WORTH = 1.03  # in the search, the least gain for which a further change is kept
_WORTH_A_NEW_STREAM = 1.1  # for settings on top of a fix, and for `in_order`: a seed may then give other numbers
_MOST_ROUNDS = 12
_BUDGET_S, _OVERTIME_S = 60, 12  # for the whole race, and on top of that while a verdict is open
_USUAL_STEP_S, _MOST_BUDGETS = 0.1, 3  # with longer steps the budget grows, up to so many times
_FEWEST_STEPS, _DEFAULT_PREFETCH = 3, 2
_NEED_WORKERS = ("uint8", "one_thread", "allocator")
_USUAL_SEARCH = 10  # runs, for estimating the time left


class RaceError(Exception):
    """No race could be run. The message completes the sentence "Nothing was raced: …"."""


def check_raceable(ranks: Sequence[LoaderFacts]) -> None:
    """Raises `RaceError` if a race of these ranks' training loaders would be unsafe, or would mislead."""
    if not ranks:
        raise RaceError("no loader was seen")
    for facts in ranks:
        _check_loader(facts)
    if len({facts.created_at for facts in ranks}) > 1:
        raise RaceError("the ranks wait most for different loaders: name one with --loader FILE:LINE")


def _check_loader(facts: LoaderFacts) -> None:
    if facts.in_background:
        raise RaceError("a background thread reads the loader, so the step's time is not known")
    if facts.repeats:
        raise RaceError("its workers repeat one another's data, so more of them would only seem faster")
    if facts.settings is None:
        raise RaceError(f"{facts.kind} is not a DataLoader")
    if facts.memory_cache:
        raise RaceError("the dataset keeps its samples in memory, so its first steps do not stand for later epochs")
    if facts.lacks_main_guard:
        raise RaceError('each worker would run the whole script again: put it under `if __name__ == "__main__":`')
    if facts.shared_file and facts.settings["num_workers"] > 1:
        raise RaceError("its workers share a position in a file, so its own samples cannot be relied on")
    if facts.has_own_iter:
        raise RaceError(f"{facts.kind} has an `__iter__` of its own, which other settings may not reach")


@dataclass(frozen=True)
class LoaderSettings:
    """A candidate in the race."""

    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    in_order: bool | None = None  # None leaves it as the script has it
    fixes: Fixes = Fixes()  # noqa: RUF009 (immutable)

    @property
    def arguments(self) -> DataLoaderArgs:
        return {name: it for name, it in vars(self).items() if name != "fixes" and (name, it) != ("in_order", None)}

    @property
    def fixed(self) -> list[str]:
        """The names of its fixes."""
        return [name for name, value in vars(self.fixes).items() if value and name != "kept_steps"]

    def with_fixes(self, **fixes: Any) -> "LoaderSettings":
        return replace(self, fixes=replace(self.fixes, **fixes))

    @property
    def prefetched(self) -> int:
        """The batches that all workers together load ahead."""
        return self.num_workers * (self.prefetch_factor or _DEFAULT_PREFETCH)

    @property
    def deeper_prefetch(self) -> int:
        return 4 * (self.prefetch_factor or _DEFAULT_PREFETCH)

    def with_workers(self, workers: int, persistent: bool) -> "LoaderSettings":
        if not workers:
            alone = LoaderSettings(0, None, False, self.pin_memory, None, self.fixes)
            return alone.with_fixes(**dict.fromkeys(_NEED_WORKERS, False))
        prefetch = self.prefetch_factor or _DEFAULT_PREFETCH
        return replace(self, num_workers=workers, prefetch_factor=prefetch, persistent_workers=persistent)

    def changes_from(self, baseline: "LoaderSettings") -> DataLoaderArgs:
        """What the user has to type. The default `prefetch_factor` is left out, since it follows from `num_workers`."""
        changes = {name: value for name, value in self.arguments.items() if value != getattr(baseline, name)}
        if {self.prefetch_factor, baseline.prefetch_factor} == {None, _DEFAULT_PREFETCH}:
            del changes["prefetch_factor"]
        return changes


@dataclass(frozen=True)
class RaceLimits:
    cores: int  # of one rank
    most_workers: int | None = None  # on a busy host, more would gain only by taking cores from other programs
    can_pin: bool = False
    can_persist: bool = True
    has_idle_cores: bool = True  # more workers could compute at once


class Winner(NamedTuple):
    changes: DataLoaderArgs
    gain: Interval
    fixes: Fixes = Fixes()


@dataclass(frozen=True)
class RaceResult:
    """Gains are factors on the speed of the training epochs, including their starts."""

    most_gain: Interval  # from a loader that cost nothing
    winners: list[Winner] = field(default_factory=list)  # best first, but those that change the data last
    tried: dict[LoaderSettings, float | str] = field(default_factory=dict)  # the gain in a single run, or an error
    step_s: float = 0.0
    knows_epoch: bool = True
    wrong: dict[LoaderSettings, str] = field(default_factory=dict)  # these deliver other samples, and how
    cut_short: str | None = None  # why the race did not finish
    offer: Offer = field(default_factory=Offer)
    batch_s: float | None = None  # of the script as it is


@dataclass(frozen=True)
class MeasuredStep:
    """The script's step, to be emulated in the race."""

    model: StepModel
    error: float  # how far its mean may be off, on the log scale

    @classmethod
    def of(
        cls, ranks: Sequence[Sequence[HostTimes]], device_s: Sequence[Sequence[float]] = (), blocks: bool = False
    ) -> "MeasuredStep":
        """Each step is taken from the rank where it was shortest: on the others it includes waiting for that rank.

        Args:
            ranks: Each rank's steps on the host.
            device_s: The same on a GPU.
            blocks: Whether the host waits for the GPU in each step, and so cannot load meanwhile.
        """
        if (count := min(map(len, ranks))) < _FEWEST_STEPS:
            raise RaceError(f"it needs {_FEWEST_STEPS} whole steps after the first, and the script did {count}")
        kept = count - count // 4 - 1  # the first quarter may still be warming up
        steps = [min(alike) for alike in zip(*(rank[count - kept : count] for rank in ranks), strict=True)]
        burst, span = _bursts([step.wall_s for step in steps])
        wall, busy, others, queued = (statistics.fmean(column) for column in zip(*steps[span], strict=True))
        times = [step.wall_s for step in steps[span]]
        if device_s and all(len(rank) >= kept for rank in device_s):
            times = [min(alike) for alike in zip(*(rank[-kept:] for rank in device_s), strict=True)][span]
            on_device = statistics.fmean(times)
            host_s = on_device if blocks else min(wall, on_device)
            model = StepModel(host_s, min(busy, on_device), False, on_device, burst)
        else:
            # Threads that share a computation wait for one another, so then the whole step depends on free cores.
            is_parallel = others > 0.3 * wall and busy > 0.5 * wall
            # Otherwise its wait for a core is left out: the emulated step has its own, which a fix may shorten.
            host_s, busy_s = (wall, wall) if is_parallel else (wall - queued, busy - queued)
            model = StepModel(host_s, busy_s, is_parallel, 0.0, burst)
        whole = [sum(times[first : first + burst]) for first in range(0, len(times), burst)]
        spread = statistics.stdev(whole) / statistics.fmean(whole) if len(whole) > 1 and any(whole) else 0.0
        return cls(model, math.log(mean_interval(LogStats(len(whole), 0.0, spread**2)).high or 1))


def _bursts(seconds: list[float]) -> tuple[int, slice]:
    """How many batches are fetched at once for one step, and the part of `seconds` that holds whole such bursts."""
    long = [index for index, each in enumerate(seconds) if each > 0.2 * statistics.fmean(seconds)]
    gaps = {later - earlier for earlier, later in pairwise(long)}
    if len(gaps) == 1 and (burst := gaps.pop()) > 1:
        return burst, slice(long[0] + 1, long[-1] + 1)
    return 1, slice(None)


class SettingsRace:
    """Searches with a single run of each candidate, and then confirms the best in paired rounds.

    Args:
        timed_run: Runs a short epoch with these settings. It raises ChildProcessError if the race must end.
        baseline: The script's own settings.
        step: The script's step.
        limits: What may be tried.
        tell: Is given a progress message before each run.
        audit: Finds the fixes that are safe for the dataset.
    """

    def __init__(
        self,
        timed_run: Callable[[LoaderSettings], TimedRun],
        baseline: LoaderSettings,
        step: MeasuredStep,
        limits: RaceLimits,
        tell: Callable[[str], object] = lambda _: None,
        audit: Callable[[], Offer] = Offer,
    ) -> None:
        self._audit, self._offer = audit, Offer()
        self._timed_run, self._baseline, self._step, self._limits, self._tell = timed_run, baseline, step, limits, tell
        self._pilot = TimedRun()  # the first run, which calibrates the emulated step and is not compared
        self._baseline_s: list[float] = []  # `batch_s` of the baseline's later runs
        self._searched: dict[LoaderSettings, TimedRun] = {}
        self._best = baseline
        self._gains: dict[LoaderSettings, Interval] = {}  # of the finalists, over the rounds so far
        self._began, self._runs, self._runs_left = time.monotonic(), 0, _USUAL_SEARCH + 2 * USUAL_ROUNDS

    def run(self) -> RaceResult:
        """A race that is cut short returns what it has measured. Its intervals hold wherever it stops."""
        cut_short = None
        try:
            self._pilot = _checked(self._run(self._baseline))
            for _ in range(2):
                self._baseline_s.append(_checked(self._run(self._baseline)).batch_s)
                self._searched[self._baseline] = TimedRun(statistics.geometric_mean(self._baseline_s))
            if not self._keeps_up(self._baseline, MARGIN):
                self._offer = self._audit()
                self._search()
            if finalists := self._finalists():
                self._confirm(finalists)
            while len(self._baseline_s) < USUAL_ROUNDS and not finalists:  # for the interval of `most_gain`
                self._runs_left = USUAL_ROUNDS - len(self._baseline_s)
                self._baseline_s.append(_checked(self._run(self._baseline)).batch_s)
        except ChildProcessError as error:
            if not self._baseline_s:
                raise RaceError(str(error)) from None
            cut_short = str(error)
        base_s = self._searched[self._baseline].batch_s
        return RaceResult(
            most_gain=LogStats.of(self._baseline_s).interval.scaled(1 / self._pilot.step_s),
            winners=self._winners(),
            tried={settings: run.error or base_s / run.batch_s for settings, run in self._searched.items()},
            step_s=self._step.model.seconds,
            knows_epoch=self._pilot.knows_epoch,
            wrong={settings: run.error or "" for settings, run in self._searched.items() if run.different_samples},
            cut_short=cut_short,
            offer=self._offer,
            batch_s=statistics.geometric_mean(self._baseline_s),
        )

    def _run(self, settings: LoaderSettings) -> TimedRun:
        if self._runs:
            left_s = max(self._runs_left, 1) * (time.monotonic() - self._began) / self._runs
            changes = [f"{name}={value}" for name, value in settings.changes_from(self._baseline).items()]
            changes += [f"keep {settings.fixes.keep}" if name == "keep" else name for name in settings.fixed]
            what = f"run {self._runs + 1}, {', '.join(changes) or 'the present settings'}"
            self._tell(f"{what}: about {left_s:.0f} s left. Ctrl-C keeps what has been measured.")
        self._runs, self._runs_left = self._runs + 1, self._runs_left - 1
        return self._timed_run(settings)

    def _search(self) -> None:
        """Coordinate descent: changes one thing at a time, from the best so far. Settings are simpler than fixes."""
        if self._limits.has_idle_cores:
            self._search_settings(self._baseline)
        if not self._keeps_up(self._best, MARGIN):
            self._search_fixes()
        self._search_settings(self._best if self._best.fixed else self._baseline)
        if self._best.num_workers > 1 and self._limits.has_idle_cores and not self._keeps_up(self._best, MARGIN):
            self._try(replace(self._best, in_order=False), _WORTH_A_NEW_STREAM)
        if (size := self._offer.reduced_size) and self._has_time_to_search():
            # Where all of the dataset is kept it would not be decoded again, so there it stands in for keeping.
            all_fits = self._offer.share_that_fits(self._best.fixes.keep) == 1
            origin = self._best.with_fixes(keep=None, kept_steps=0) if all_fits else self._best
            lossy = origin.with_fixes(reduced_size=size, fast_decoder=False)
            self._searched[lossy] = self._run(lossy)

    def _search_fixes(self) -> None:
        origin, offer = self._best, self._offer
        for keep in offer.keeps:
            kept = origin.with_fixes(keep=keep, kept_steps=offer.kept_steps if keep == TRANSFORMS else 0)
            self._try(kept)
            if keep == TRANSFORMS and "uint8" in offer.cheaper and kept.num_workers and not self._keeps_up(self._best):
                self._try(kept.with_fixes(uint8=True))
        for name in offer.cheaper:
            best = self._best.fixes.keep
            is_idle = name == "fast_decoder" and best and offer.share_that_fits(best) == 1
            is_idle = is_idle or (name == "uint8" and best == SAMPLES)
            if not (is_idle or self._keeps_up(self._best)) and (self._best.num_workers or name not in _NEED_WORKERS):
                self._try(self._best.with_fixes(**{name: True}))

    def _search_settings(self, origin: LoaderSettings) -> None:
        persistent = origin.persistent_workers or (self._pilot.knows_epoch and self._limits.can_persist)
        if not self._keeps_up(self._best):
            self._try(origin.with_workers(origin.num_workers, persistent))
        if origin.num_workers:  # a longer queue comes before more workers, which cost more
            self._try_deeper_prefetch()
        self._search_workers(origin, persistent)
        if self._best.prefetch_factor:
            self._try_deeper_prefetch()
        if self._limits.can_pin:
            self._try(replace(self._best, pin_memory=not self._baseline.pin_memory))
        if self._best.num_workers:  # it may do as well without persistent workers
            self._try(replace(self._best, persistent_workers=self._baseline.persistent_workers))

    def _try_deeper_prefetch(self) -> None:
        if not self._keeps_up(self._best):
            self._try(replace(self._best, prefetch_factor=self._baseline.deeper_prefetch))

    def _search_workers(self, origin: LoaderSettings, persistent: bool) -> None:
        """Tries more workers for as long as that gains. If none does, it tries fewer."""
        cores, worth = self._limits.cores, _WORTH_A_NEW_STREAM if origin.fixed else _WORTH
        most = min(64, max(16, 4 * cores))  # far more than the cores, for workers that wait for storage
        counts = sorted({cores, *(2**power for power in range(most.bit_length()))})
        counts = [each for each in counts if each <= max(origin.num_workers, self._limits.most_workers or each)]
        for workers in (each for each in counts if each > origin.num_workers):
            if self._keeps_up(self._best, worth):
                return
            if not self._try(origin.with_workers(workers, persistent), worth) and workers > 1:  # 2 may gain, 1 not
                break
        if self._best.num_workers != origin.num_workers:
            return
        for workers in [*(each for each in reversed(counts) if 1.5 * each <= origin.num_workers), 0]:
            if self._keeps_up(self._best, worth):
                return
            if not self._try(origin.with_workers(workers, persistent), worth) and workers <= cores / 2:
                return

    def _try(self, settings: LoaderSettings, worth: float = _WORTH) -> bool:
        """Returns whether these settings are the new best."""
        if settings not in self._searched:
            if not self._has_time_to_search():
                return False
            self._searched[settings] = self._run(settings)
        if is_better := worth * self._searched[settings].batch_s < self._searched[self._best].batch_s:
            self._best = settings
        return is_better

    def _seconds_left(self) -> float:
        budgets = min(_MOST_BUDGETS, max(1.0, self._step.model.seconds / _USUAL_STEP_S))
        return self._began + budgets * _BUDGET_S - time.monotonic()

    def _has_time_to_search(self) -> bool:
        """Once it has found a gain, the search leaves time for the rounds."""
        return self._best == self._baseline or self._seconds_left() > _BUDGET_S / 2

    def _keeps_up(self, settings: LoaderSettings, margin: float = _WORTH) -> bool:
        """Whether training runs about as fast as the step alone, so that nothing is left to gain."""
        return self._searched[settings].batch_s < margin * self._pilot.step_s

    def _finalists(self) -> list[LoaderSettings]:
        """The best, the simplest within 10% of it, the fastest of mere settings, and one that changes the data."""
        times = {settings: run.batch_s for settings, run in self._searched.items() if not run.error}
        ahead = sorted((each for each in times if _WORTH * times[each] < times[self._baseline]), key=times.__getitem__)
        exact = [each for each in ahead if not each.fixes.reduced_size and each.in_order is self._best.in_order]
        near = sorted((each for each in exact if times[each] < 1.1 * times[self._best]), key=self._complexity)
        clear = [each for each in ahead if 1.1 * times[each] < times[self._baseline]]
        plain = [each for each in clear if not each.fixed and each.in_order is None and self._best.fixed]
        lossy = [each for each in clear if each.fixes.reduced_size]
        alone = replace(self._baseline, fixes=self._best.fixes)  # a setting on top of the fixes may have won by chance
        near = [alone] if alone in exact and alone != self._best else near
        finalists = [self._best, *near[:1], *plain[:1], *lossy]
        return [each for each in dict.fromkeys(finalists) if each != self._baseline]

    def _complexity(self, settings: LoaderSettings) -> tuple[int, int, int]:
        return len(settings.fixed), len(settings.changes_from(self._baseline)), settings.num_workers

    def _confirm(self, finalists: list[LoaderSettings]) -> None:
        """Measures the finalists afresh: their runs in the search are biased, since they were chosen for those."""
        speeds: dict[LoaderSettings, list[float]] = {settings: [] for settings in finalists}
        baseline_speeds, done = list[float](), set[LoaderSettings]()
        rounds = Rounds(self._seconds_left() + _OVERTIME_S, most=_MOST_ROUNDS)

        def racing() -> list[LoaderSettings]:
            """The first advice needs a narrow interval, since its gain is the answer. The rest need only a verdict."""
            if rounds.done >= USUAL_ROUNDS:
                first = next(iter(self._ranked(self._gains)), None)
                for settings, gain in self._gains.items():
                    if gain.is_precise or (settings != first and gain.verdict == "faster"):
                        done.add(settings)
            running = [settings for settings in speeds if settings not in done]
            return [self._baseline, *running] if running else []

        def unused_overtime_s() -> float:
            return _OVERTIME_S if all(is_settled(gain, rounds.done) for gain in self._gains.values()) else 0

        for candidates in rounds.of(racing, unused_overtime_s):
            rounds_left = max(1, USUAL_ROUNDS - rounds.done, (_MOST_ROUNDS - rounds.done - 1) // 3)
            self._runs_left = len(candidates) * rounds_left
            runs = {settings: self._run(settings) for settings in candidates[:: -1 if rounds.done % 2 else 1]}
            self._baseline_s.append(_checked(runs.pop(self._baseline)).batch_s)
            baseline_speeds.append(1 / self._baseline_s[-1])
            for settings, run in runs.items():
                if run.error:
                    self._searched[settings] = run
                    del speeds[settings]
                else:
                    speeds[settings].append(1 / run.batch_s)
            self._gains = {
                each: paired_ratio(its, baseline_speeds[: len(its)], len(finalists)) for each, its in speeds.items()
            }

    def _winners(self) -> list[Winner]:
        """The finalists that are faster."""
        step_share = self._step.model.seconds / self._searched[self._baseline].batch_s
        # The step's time is itself an estimate. Its error adds to the gain's as far as the step then sets the pace.
        gains = {
            it: gain.widened(self._step.error * min(1, step_share * gain.value)) for it, gain in self._gains.items()
        }
        faster = {settings: gain for settings, gain in gains.items() if gain.verdict == "faster"}
        return [Winner(each.changes_from(self._baseline), faster[each], each.fixes) for each in self._ranked(faster)]

    def _ranked(self, gains: dict[LoaderSettings, Interval]) -> list[LoaderSettings]:
        """Best first, but those that change the data last. A more complex one must beat the simpler."""
        exact, lossy = list[LoaderSettings](), list[LoaderSettings]()
        for settings in sorted(gains, key=self._complexity):
            kept = lossy if settings.fixes.reduced_size else exact
            worths = {it: _WORTH_A_NEW_STREAM if it.fixed and it.fixes == settings.fixes else _WORTH for it in kept}
            if all(gains[settings].value > worth * gains[other].value for other, worth in worths.items()):
                kept.insert(0, settings)
        return exact + lossy


def _checked(run: TimedRun) -> TimedRun:
    """A run of the baseline, without which there is no race."""
    if run.error:
        raise RaceError(run.error if run.would_write else f"the present settings failed in the race ({run.error})")
    return run
