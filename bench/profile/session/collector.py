"""`Session`: all that is gathered during one profile, in a size that does not grow with the run."""

import heapq
import logging
import math
import os
import resource
import shutil
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import psutil

from loaderbench import processes
from loaderbench.cores import CoreShares, CoreTimes, usable_cores, usable_memory
from loaderbench.errors import UsageError
from loaderbench.profile.fields import JobResources, TimelineSpan
from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.channel import Control, HostTimes, LoaderFacts, RecorderOptions, StepRecord, Totals
from loaderbench.profile.session.samples import JobSamples

if TYPE_CHECKING:  # the race needs SciPy
    from loaderbench.profile.session.applying import ChosenAdvice
    from loaderbench.profile.session.race import RaceResult

T = TypeVar("T")
log = logging.getLogger(__name__)

POLL_S = 0.2
MOST_LOADERS = 256
_STEPS_BEFORE_RACE = 30
_RESERVE_BYTES = 256 * 1024  # are freed for the stop's messages, in case the disk has filled up


class Session:
    """What the recorders have written, what their processes use, and how the job ended. It holds no sentences."""

    def __init__(self, folder: Path, options: RecorderOptions) -> None:
        self.folder, self.options, self.began = folder, options, time.monotonic()
        self.recordings: dict[str, LoaderRecording] = {}  # by key
        self.samples = self._ended_samples = JobSamples(folder)  # `finish` adds those of running processes
        self.monitor = ResourceMonitor(self.began, 0 if options.plan else _FIRST_S)
        self.has_dropped_loaders = False  # there were more than MOST_LOADERS
        self.read_error: str | None = None
        # How `--steps` or `--try` went:
        self.was_stopped = False
        self.stopped_at: set[str] = set()  # the keys of the loaders in whose step the script was stopped
        self.blocked_op: str | None = None  # what the script was about to do to a pre-existing file
        self.ended_early = False  # the script finished before its N steps
        self.silent_s: float | None = None  # it was stopped after so long without a batch or a backward pass
        self.ranks_arrived: tuple[int, int] | None = None  # only so many of so many ranks reached the last step
        self.unfinished_files: list[str] = []  # were still being written when it was killed
        self.race: RaceResult | None = None
        self.race_error: str | None = None  # why there was no race
        self.chosen: ChosenAdvice | None = None  # under `--apply`
        self.control = Control(folder, options)
        self.reserve = folder / "reserve"
        self.reserve.write_bytes(bytes(_RESERVE_BYTES))

    @property
    def batches(self) -> int:
        return sum(recording.totals.batches for recording in self.recordings.values())

    def update(self) -> None:
        """Never raises, so that the job goes on."""
        try:
            self.read_recordings()
            self._ended_samples.collect_ended(self._ranks())
            self.monitor.update(self.recordings.values(), self.batches)
        except Exception as error:
            log.debug("", exc_info=error)
            self.read_error = str(error)

    def finish(self) -> None:
        """Reads all that there is, since no further step will come."""
        self.update()
        self.samples = self._ended_samples.with_running(self._ranks())
        for recording in self.recordings.values():
            recording.finish()

    def add_loop_loader(self, facts: LoaderFacts, steps: int) -> None:
        """For a loop whose batches come from no loader that has a meter. Only its stack samples have its times."""
        path = self.folder / f"{facts.pid}-loop.loader"
        channel.StepRing(path.with_suffix(".ring"), create=True).put_totals(Totals(epochs=1, batches=steps))
        channel.write(path, facts)
        self.read_recordings()

    def _ranks(self) -> set[int]:
        return {int(key.partition("-")[0]) for key in self.recordings}

    def update_until(self, done: threading.Event) -> None:
        while not done.wait(POLL_S):
            self.update()

    def read_recordings(self) -> None:
        for path in sorted(self.folder.glob("*.loader")):
            if path.stem in self.recordings:
                continue
            if len(self.recordings) < MOST_LOADERS:
                self.recordings[path.stem] = LoaderRecording(path, self.began)
            else:
                self.has_dropped_loaders = True
                path.with_suffix(".ring").unlink(missing_ok=True)
                path.unlink()
        for recording in self.recordings.values():
            recording.update()


@contextmanager
def open_session(
    steps: int | None = None,
    race: bool = False,
    loader: str | None = None,
    backups: Path | None = None,
    memory_mb: float | None = None,
    chosen: "ChosenAdvice | None" = None,
) -> Iterator[Session]:
    """A session with its scratch folder, which is removed afterwards.

    Args:
        steps: Stop the script after so many batches of its training loader.
        race: Then race other settings. Pre-existing files are protected.
        loader: FILE:LINE of the training loader.
        backups: Where a race keeps the files that the script replaces before it trains. Without it, it stops there.
        memory_mb: The most that a fix may keep.
        chosen: The advice to apply.
    """
    steps = steps or (_STEPS_BEFORE_RACE if race else None)
    folder, plan = str(backups.resolve()) if backups else None, chosen.plan(memory_mb) if chosen else None
    options = RecorderOptions(os.getpid(), steps, race, loader, folder, memory_mb, plan)
    with ExitStack() as stack:
        try:
            scratch = tempfile.TemporaryDirectory(prefix="loaderbench-profile-", ignore_cleanup_errors=True)
            session = Session(Path(stack.enter_context(scratch)).resolve(), options)
        except OSError as error:
            place = tempfile.tempdir or "the temporary folder"
            raise UsageError(f"Cannot write into {place} ({error.strerror}): free room, or set TMPDIR.") from None
        session.chosen = chosen
        yield session


# A loader's steps

_MOST_POINTS, _MOST_STARTS, _RECENT_STEPS = 120, 200, 1000
_BIN, _SHORTEST_S = math.log(1.02), 1e-6  # waits are counted in a histogram with bins of 2%
_HEAD = 64  # the steps in which the warm-up is looked for
_EARLY, _SLOWER, _LEAST_S = 3, 4, 0.05  # the first 3 training steps are warm-up if 4 times as slow, and by 50 ms
_PAUSE, _LEAST_PAUSE_S = 20, 0.25  # a step that is so much slower holds a pause, even if none was seen


class BoundedSeries(Generic[T]):
    """At most `_MOST_POINTS` points. When it is full, neighbours are merged, and later points at the same rate."""

    def __init__(self, merge: Callable[[T, T], T]) -> None:
        self.points: list[T] = []
        self._merge, self._each, self._room = merge, 1, 0

    def add(self, point: T) -> None:
        if self._room:
            self.points[-1] = self._merge(self.points[-1], point)
            self._room -= 1
            return
        if len(self.points) == _MOST_POINTS:
            self.points, self._each = list(map(self._merge, self.points[::2], self.points[1::2])), 2 * self._each
        self.points.append(point)
        self._room = self._each - 1


class LoaderRecording:
    """One loader in one process. Its times leave out the warm-up, and keep pauses apart from steps."""

    def __init__(self, path: Path, began: float) -> None:
        self._path, self._began, self._ring = path, began, channel.StepRing(path.with_suffix(".ring"))
        self.key, self.totals, self.began_at = path.stem, Totals(), path.stat().st_mtime
        self.pause_s = 0.0  # validation and saving between two batches, which `totals.step_s` leaves out
        self.steps_read = 0
        self.later_batches, self.later_s = 0, 0.0  # from the second epoch on, without pauses
        self.timeline = BoundedSeries(TimelineSpan.then)
        self.epoch_starts_s: list[float] = []
        self.recent: deque[StepRecord] = deque(maxlen=_RECENT_STEPS)  # without their pauses
        self.longest_wait_s = 0.0
        self._waits: Counter[int] = Counter()  # by bin
        self._head: list[StepRecord] = []  # held back until the warm-up is known
        self._typical: _TypicalStep | None = None
        self._left_out = Totals()

    @property
    def facts(self) -> LoaderFacts:
        return LoaderFacts(**channel.read(self._path))

    def load_times(self) -> dict[str, channel.LoadTimes]:
        """By the worker's number, or `main`."""
        files = sorted(self._path.parent.glob(f"{self.key}.*.times"))
        found = {file.suffixes[0][1:]: channel.get_in_place(file, channel.LoadTimes) for file in files}
        return {worker: times for worker, times in found.items() if times}

    def load_shares(self) -> tuple[float | None, float | None]:
        """The shares of the loading time spent computing, and waiting for a core."""
        workers = self.load_times().values()
        if not (loading_s := sum(each.wall_s for each in workers)):
            return None, None
        cpu = min(1.0, sum(each.cpu_s for each in workers) / loading_s)
        return cpu, min(1 - cpu, sum(each.queued_s for each in workers) / loading_s)

    def latest(self) -> list[StepRecord]:
        return [*self._head, *self.recent][-3:]

    def wait_quantile_s(self, share: float) -> float | None:
        """Of the waits within epochs, without their starts."""
        rank = share * self._waits.total()
        for bin in sorted(self._waits):
            if (rank := rank - self._waits[bin]) <= 0:
                return min(math.exp(bin * _BIN), self.longest_wait_s)
        return None

    def update(self) -> None:
        totals = self._ring.totals()
        new, self.steps_read = self._ring.steps(self.steps_read, totals.timed_batches), totals.timed_batches
        if self._typical:
            for step in new:
                self._add(step, self._typical.without_pause(step))
        else:
            self._head += new
            if len(self._head) >= _HEAD:
                self._end_warm_up(totals)
        for name in ("timed_batches", "timed_samples", "wait_s", "step_s", "starts", "start_s"):
            setattr(totals, name, max(0, getattr(totals, name) - getattr(self._left_out, name)))
        self.totals = totals

    def finish(self) -> None:
        """No further step will come, so the warm-up is decided from those that there are."""
        self.update()
        if self._head:
            self._end_warm_up(self.totals)
            self.update()

    def _end_warm_up(self, totals: Totals) -> None:
        head, self._head, out = self._head, [], self._left_out
        count = _warm_up_steps(head[:_HEAD], totals.first_step_trained)
        for step in head[:count]:
            out.timed_batches += 1
            out.timed_samples += step.samples
            out.wait_s += step.wait_s
            out.step_s += step.step_s
            out.starts += step.starts_epoch
            out.start_s += step.starts_epoch * step.wait_s
        plain = sorted((step for step in head[count:] if not step.interrupted), key=lambda step: step.step_s)
        # One step that is far slower than all others is paid once, like the optimiser's first after accumulation.
        one_off = plain[-1] if len(plain) > 8 and _is_slower(plain[-1], plain[-2].step_s) else None
        self._typical = _TypicalStep(plain)
        for step in head[count:]:
            self._add(step, self._typical.without_pause(step, step is one_off), step is one_off)

    def _add(self, step: StepRecord, without_pause: StepRecord, is_one_off: bool = False) -> None:
        at_s, pause_s = step.arrived - self._began, step.step_s - without_pause.step_s
        self._left_out.step_s += pause_s
        self.pause_s += 0 if is_one_off else pause_s
        self.timeline.add(TimelineSpan(at_s - step.wait_s, at_s + step.step_s, step.wait_s, step.step_s))
        self.recent.append(without_pause)
        if not step.starts_epoch:
            self._waits[round(math.log(max(step.wait_s, _SHORTEST_S)) / _BIN)] += 1
            self.longest_wait_s = max(self.longest_wait_s, step.wait_s)
        elif len(self.epoch_starts_s) < _MOST_STARTS:
            self.epoch_starts_s.append(step.wait_s)
        if self.epoch_starts_s:
            self.later_batches, self.later_s = self.later_batches + 1, self.later_s + step.wait_s + without_pause.step_s


def _warm_up_steps(head: Sequence[StepRecord], first_trained: bool) -> int:
    """How many of these steps belong to the warm-up, which a job pays for once.

    A loop that prefetches takes several batches before its first real step, and that step and the next may compile.

    Args:
        head: A loader's steps from its second on.
        first_trained: Whether its first step trained.
    """
    trained = [index for index, step in enumerate(head) if step.trained]
    count = trained[0] + 1 if trained and not first_trained else 0
    steps = [index for index in trained or range(len(head)) if index >= count]
    if later := [head[index].step_s for index in steps[_EARLY:] if not head[index].interrupted]:
        usual_s = statistics.quantiles(later, n=10)[-1] if len(later) >= 10 else max(later)
        slow = [index for index in steps[:_EARLY] if _is_slower(head[index], usual_s) and not head[index].interrupted]
        count = max([count, *(index + 1 for index in slow)])
    return count


def _is_slower(step: StepRecord, usual_s: float) -> bool:
    return step.step_s > max(_SLOWER * usual_s, usual_s + _LEAST_S)


class _TypicalStep:
    """A running mean of the steps without a pause: one for those that train, and one for those that only prefetch.

    Args:
        plain: Uninterrupted steps, sorted by their time. The means start from their medians.
    """

    def __init__(self, plain: Sequence[StepRecord]) -> None:
        self._means: dict[bool, tuple[int, list[float]]] = {}  # by `trained`: the count, and the means of the times
        for trained in (False, True):
            if alike := [step for step in plain if step.trained == trained]:
                middle = alike[len(alike) // 2]
                self._means[trained] = 1, [middle.step_s, *middle.host]

    def without_pause(self, step: StepRecord, is_one_off: bool = False) -> StepRecord:
        """The step itself, or a typical one in its place if it also held a pause."""
        if step.trained not in self._means:
            return step
        count, means = self._means[step.trained]
        # Only for steps that train: otherwise the one long step after a burst of batches would look like a pause.
        is_long = step.trained and step.step_s > max(_PAUSE * means[0], _LEAST_PAUSE_S)
        if step.interrupted or is_one_off or is_long:
            return step._replace(step_s=means[0], host=HostTimes(*means[1:])) if step.step_s > means[0] else step
        count = min(count + 1, _HEAD)  # capped, so that the mean follows a step whose length drifts
        times = (step.step_s, *step.host)
        self._means[step.trained] = count, [mean + (new - mean) / count for mean, new in zip(means, times, strict=True)]
        return step


# The job's use of the machine

_SOONEST_S = 0.25  # between two readings
# Adding up a process's pages is slow, so the monitor keeps to these shares of a core: for 10 s, and afterwards.
_SHARE_AT_FIRST, _SHARE_LATER, _FIRST_S = 0.04, 0.004, 10
_KEPT_PROCESSES = 3  # of a worker's past processes


class WorkerMemory:
    """The private memory of the processes that have had one worker number, as (seconds, MB)."""

    def __init__(self) -> None:
        self.peaks = BoundedSeries[tuple[float, float]](lambda *two: max(two, key=lambda reading: reading[1]))
        self.by_process: list[BoundedSeries[tuple[float, float]]] = []  # the past ones that rose most, and the present
        self._pid = 0

    def add(self, pid: int, at_s: float, mb: float) -> None:
        if pid != self._pid:
            past = heapq.nlargest(_KEPT_PROCESSES, self.by_process, lambda it: it.points[-1][1] - it.points[0][1])
            self._pid, self.by_process = pid, [*past, BoundedSeries(lambda earlier, _: earlier)]
        self.peaks.add((at_s, mb))
        self.by_process[-1].add((at_s, mb))


class ResourceMonitor:
    """Measures the ranks and their workers from outside: cores, memory, threads and open files."""

    def __init__(self, began: float, first_s: float) -> None:
        self._first_s = first_s  # for which it reads more often
        self.resources = JobResources(usable_cores(), usable_memory() / 1e6)
        self.memory: dict[str, dict[str, WorkerMemory]] = defaultdict(lambda: defaultdict(WorkerMemory))  # key, worker
        self._began, self._due, self._batches = began, 0.0, 0
        self._first: float | None = None
        self._last_job: tuple[set[int], float, float] | None = None  # the ranks' pids, the time, and the CPU seconds
        self._last_host: tuple[CoreTimes, float] | None = None  # with the CPU seconds of our whole process tree
        self._busy: deque[float] = deque(maxlen=1000)
        self._shares: deque[CoreShares] = deque(maxlen=1000)

    def update(self, recordings: Collection[LoaderRecording], batches: int) -> None:
        """Takes a reading if one is due. The cores count only if the job's number of `batches` has risen."""
        now, spent = time.monotonic(), time.thread_time()
        if now < self._due or not recordings:
            return
        self._first = self._first or now
        ranks = processes.find({recording.facts.pid for recording in recordings})
        pids = {rank.pid for rank in ranks}
        everyone = [*ranks, *self._read_workers(recordings, pids, now)]
        self._read_limits(everyone)
        self._read_job_cores(everyone, pids, now, has_loaded=batches > self._batches)
        self._read_host_cores(has_loaded=batches > self._batches)
        share = _SHARE_AT_FIRST if now < self._first + self._first_s else _SHARE_LATER
        self._batches, self._due = batches, now + max(_SOONEST_S, (time.thread_time() - spent) / share)

    def _read_workers(
        self, recordings: Collection[LoaderRecording], ranks: set[int], now: float
    ) -> set[psutil.Process]:
        """Reads the workers' memory, and returns their processes."""
        workers = set()
        for recording in recordings:
            for worker, times in recording.load_times().items():
                for process in processes.find({times.pid} - ranks):
                    workers.add(process)
                    if mb := processes.private_mb(process):
                        self.memory[recording.key][worker].add(process.pid, now - self._began, mb)
        return workers

    def _read_limits(self, everyone: list[psutil.Process]) -> None:
        found, threads = self.resources, 0
        for process in everyone:
            with suppress(psutil.Error):
                threads += process.num_threads()
                get_limit = getattr(process, "rlimit", resource.getrlimit)  # macOS tells only our own
                files, limit = process.num_fds(), get_limit(resource.RLIMIT_NOFILE)[0]
                if limit > 0 and files / limit > found.open_files / (found.open_files_limit or 1):
                    found.open_files, found.open_files_limit = files, limit
        found.threads = max(found.threads, threads)
        with suppress(OSError):  # not Linux
            total, used, _ = shutil.disk_usage("/dev/shm")
            found.shared_memory_mb = max(found.shared_memory_mb or 0, used / 1e6)
            found.shared_memory_limit_mb = total / 1e6

    def _read_job_cores(self, everyone: list[psutil.Process], ranks: set[int], now: float, has_loaded: bool) -> None:
        cpu_s = processes.cpu_seconds(everyone)
        if self._last_job and self._last_job[0] == ranks and has_loaded:
            _, then, cpu_then_s = self._last_job
            self._busy.append(max(0.0, (cpu_s - cpu_then_s) / (now - then)))
            self.resources.cores_busy = min(self.resources.cores, statistics.median(self._busy))
        self._last_job = ranks, now, cpu_s

    def _read_host_cores(self, has_loaded: bool) -> None:
        cores, own_s = CoreTimes.now(), processes.cpu_seconds(processes.tree())
        if self._last_host and has_loaded and cores.total > self._last_host[0].total:
            self._shares.append(cores.shares_since(self._last_host[0], own_s - self._last_host[1]))
            _, others, idles = zip(*self._shares, strict=True)
            self.resources.others_share, self.resources.idle_share = statistics.median(others), statistics.median(idles)
        self._last_host = cores, own_s
