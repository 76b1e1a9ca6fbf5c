"""The trials of a round take turns in slices, so that whatever else the machine does slows them all alike.

Each warms up alone and is frozen where its window begins. Only one runs at any instant. One that waits for anything but
the CPU would gain while it is frozen, so it keeps its turn until it computes again, or to its end if it waits often.
"""

import math
import random
import shutil
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection

import psutil

from loaderbench import processes
from loaderbench.cores import OtherPrograms, available_memory
from loaderbench.trial.job import Outcome, Request
from loaderbench.trial.supervisor import Neighbours, Watchdog

_LONG_TURN_S, _SHORT_TURN_S = 0.2, 0.05
_BUSY = 0.15  # the share of the cores from which other programs make the turns short
_SHARE_OVER_S = 0.5  # the kernel's count of CPU time is too coarse for a share over less
_BUSY_FOR_S = 20.0  # a program that has paused may soon be back
_THREAD_S = 0.003  # stopping and waking each thread costs a trial time, so one with many takes fewer, longer turns
_LOOK_S, _FIRST_LOOKS = 0.004, 8  # a look reads whether a trial's threads compute or wait
_LOOKS_TO_GIVE_UP = 40  # many, since a round without turns widens the interval of a whole race
_MOST_WAITING = 0.3  # of the looks
_MEMORY_SHARE = 0.25  # of what is free: the next trial's needs are not known yet


class TurnLength:
    """Long turns on a quiet host, and short ones while other programs come and go.

    Each turn costs a trial a few milliseconds, mostly for filling the CPU's caches again. That takes several percent
    off a speed in short turns, but a program that starts or stops within a long turn does more harm.
    """

    def __init__(self) -> None:
        self._busy_until = -math.inf

    def watch(self) -> None:
        """Call it as a round begins: what ran between two rounds may have been the sweep itself."""
        self._others, self._since = OtherPrograms(), time.monotonic()

    def seconds(self) -> float:
        if (now := time.monotonic()) - self._since >= _SHARE_OVER_S:
            if self._others.share() > _BUSY:
                self._busy_until = now + _BUSY_FOR_S
            self.watch()
        return _SHORT_TURN_S if now < self._busy_until else _LONG_TURN_S


_turn_length = TurnLength()  # it lasts as long as the fork server, so that a round knows what the last one saw


def run_in_turns(requests: Sequence[Request], sweep: Connection) -> Generator[tuple[int, Outcome], None, None]:
    """Each request's number and outcome, held back while a trial is frozen: the sweep may not be reading."""
    neighbours = Neighbours()
    ended: list[tuple[int, Outcome]] = []
    frozen: dict[int, _Turns] = {}
    room = _free_memory()
    if len(requests) > 1:
        _turn_length.watch()
    with ExitStack() as stack:
        for number, request in enumerate(requests):
            has_neighbours = bool(frozen) or number + 1 < len(requests)
            trial = _Turns(stack.enter_context(closing(Watchdog(request, sweep, neighbours, has_neighbours))))
            if outcome := trial.start() if has_neighbours else trial.watchdog.watch():
                ended.append((number, outcome))
            else:
                frozen[number] = trial
            is_full = any(now < (1 - _MEMORY_SHARE) * then for now, then in zip(_free_memory(), room, strict=True))
            if is_full or number + 1 == len(requests):
                ended += _take_turns(frozen)
            while ended and not frozen:
                yield ended.pop(0)


def _take_turns(frozen: dict[int, "_Turns"]) -> Iterator[tuple[int, Outcome]]:
    """Turns end at set times on each trial's own clock. Were they of a set length, their overruns would add up."""
    until_s = 0.0
    while frozen:
        turn_s = _turn_length.seconds()
        until_s += turn_s
        for number in random.sample(list(frozen), len(frozen)):
            if outcome := frozen[number].take_turn(until_s if len(frozen) > 1 else math.inf, turn_s):
                del frozen[number]
                yield number, outcome


class _Turns:
    """One trial's turns. `start` and `take_turn` return its outcome, or None once it is frozen again."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self._looks = self._waiting = self._threads = 0
        self._warm_at = self._ran_s = 0.0

    def start(self) -> Outcome | None:
        while not self.watchdog.is_warm:
            if outcome := self.watchdog.watch(_LOOK_S):
                return outcome
        self._warm_at = self.watchdog.clock()
        if _uses_network(pids := self.watchdog.pids()):
            return self.watchdog.watch()
        self._threads = sum(1 for pid in pids for _ in processes.thread_files(pid, "stat"))
        return self._run(_LOOK_S)

    def take_turn(self, until_s: float, turn_s: float) -> Outcome | None:
        # A trial that needs longer turns runs this far ahead of the others, and then waits until it is as far behind.
        slack_s = max(0, _THREAD_S * self._threads - turn_s) / 2
        if until_s - self._ran_s < _LOOK_S + slack_s:
            return None
        self.watchdog.thaw()
        return self._run(until_s + slack_s - self._ran_s)

    def _run(self, seconds: float) -> Outcome | None:
        while not (outcome := self.watchdog.watch(seconds)):
            is_computing = _is_computing(pids := self.watchdog.pids())
            self._looks += 1
            self._waiting += not is_computing
            waits_often = self._waiting > _MOST_WAITING * self._looks
            if self._looks >= _LOOKS_TO_GIVE_UP and waits_often:
                return self.watchdog.watch()
            if self._looks >= _FIRST_LOOKS and is_computing and not waits_often:
                self._ran_s = self.watchdog.freeze(pids) - self._warm_at
                return None
            seconds = _LOOK_S
        return outcome


def _is_computing(pids: Collection[int]) -> bool:
    """Whether these processes wait for nothing but the CPU and each other. Freezing stops no timer and no disk."""
    states = processes.thread_states(pids)
    if b"R" not in states or b"D" in states:
        return False
    return not any(b"nanosleep" in place for pid in pids for place in processes.thread_files(pid, "wchan"))


def _uses_network(pids: Collection[int]) -> bool:
    for process in processes.find(pids):
        with suppress(psutil.Error):
            if process.net_connections("inet"):
                return True
    return False


def _free_memory() -> tuple[int, int]:
    return available_memory(), shutil.disk_usage("/dev/shm").free if processes.can_list_quickly() else 0
