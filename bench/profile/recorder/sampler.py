"""A thread that samples the stacks of its process, and adds up the seconds for each line. No signal is involved."""

import _thread
import gc
import math
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter, sleep

from loaderbench.profile.recorder import channel, probe, stacks, stages
from loaderbench.profile.recorder.channel import BLOCKING_CALLS, Control, Flag, Kind, ProcessSamples, Role, Site
from loaderbench.profile.recorder.loop import TrainingLoop, called_in_loops
from loaderbench.profile.recorder.sites import site_of
from loaderbench.profile.recorder.stacks import HANDOVER_PACKAGES, Stack

# The period grows as the square root of the time sampled, and is longer still while the samples find nothing to blame.
_FIRST_PERIOD_S, _FIRST_PERIOD_IF_STOPPED_S, _DOUBLED_AFTER_S = 0.003, 0.0015, 3
_LONGEST_PERIOD_S, _BEFORE_TRAINING_S = 0.1, 0.025
# With Python's switch interval of 5 ms, all samples would land where the GIL is released. The shortest suits a dataset
# whose lines are brief, but the script may then take the GIL back before a long call's stack has been copied.
_SWITCH_S, _SWITCH_IF_BRIEF_S, _BRIEF_S = 200e-6, 20e-6, 0.0015
_LEAD_S = 0.007  # so long before a sample, the switch interval is lowered
_SCHED_SETATTR, _SLICE_NS = {"x86_64": 314, "aarch64": 274}, 600_000  # a system call that Python does not wrap
_SET_TIMER_SLACK = 29
_NEVER = 2**31 - 2  # a threshold of the garbage collector that no script reaches, or sets
_MOST_SITES = 2000
_HOOKS = ("_iter", "_next", "_fetch")
# The packages whose threads and processes run a loader's functions, and the calls with which a script's own hand on.
_POOLS = ("multiprocessing.pool", "concurrent.futures", "grain", "torchdata", "tensorflow", "spdl", "nvidia", "joblib")
_HANDS_ON = frozenset(("put", "put_nowait", "appendleft", "send", "notify", "notify_all"))


class Sampler:
    """The hooks tell it which threads are loading, through `loading`.

    Args:
        control: What all processes share. An error in its thread is reported there, and ends only the sampling.
        worker_key: Gives the key of the loader whose worker this process is.
        own_threads: The threads that are not the script's. Its own is in this set only while it runs, since the system
            gives an ended thread's id to the next one.
    """

    def __init__(self, control: Control, worker_key: Callable[[], str | None], own_threads: set[int]) -> None:
        self.loading: dict[int, tuple[str, Role | None]] = {}  # by thread: the loader's key, and None to skip it
        self.loop = TrainingLoop()
        self.sample_cpu_s = math.inf  # that the dataset takes for one of its samples
        self.was_started = False
        self.age_s = 0.0  # for which there was something to sample
        self._control, self._worker_key, self._own_threads = control, worker_key, own_threads
        self._path = control.folder / f"{os.getpid()}-{time.time_ns()}.samples"
        self._sites: channel.SiteSums = {}
        self._transforms: dict[str, set[str]] = {}  # by key
        self._states = _ThreadStates()
        self._switching, self._collector = _SwitchInterval(), _Collector()
        self._is_wanted, self._is_changed, self._has_finalizer = True, False, False
        self._found_share, self._cpu_s, self._running = 0.3, 0.0, _thread.allocate_lock()

    def start(self) -> None:
        if not (self.was_started or self._is_over()) and self._running.acquire(blocking=False):
            self.was_started = True
            try:  # hidden from `threading`, since some scripts join every thread
                _thread.start_new_thread(self._run, ())
            except RuntimeError:  # the process may have no more threads, or is exiting
                self._running.release()

    def stop(self) -> None:
        """Returns once all samples are published."""
        self._is_wanted = False
        if self._running.acquire(timeout=1):
            self._running.release()

    def release(self) -> None:
        """Undoes its changes to the process. A forked child calls it too, since it has them without the thread."""
        self._switching.restore()
        self._states.close()
        self._collector.restore()

    def _is_over(self) -> bool:
        return not self._is_wanted or self._control.is_set(Flag.STOP_WANTED) or self._control.is_set(Flag.STOPPING)

    def _run(self) -> None:
        self._collector.hold()
        self._own_threads.add(_thread.get_ident())
        try:
            probe.python_threads.add(threading.get_native_id())
            _ask_for_prompt_wakeups()
            due = published = perf_counter()
            phase = 0.0
            while not self._is_over():
                # The times are fixed in advance, and a sample stands for all those that passed as it waited for the
                # GIL. So C code that holds the GIL gets neither more nor less than its share.
                period_s = self._period_s()
                phase = (phase + stages.GOLDEN_RATIO) % 1
                due += period_s * (0.5 + phase)
                if (early_s := due - _LEAD_S - perf_counter()) > _LEAD_S:
                    self._collector.sleep(early_s)
                # To its end, or a sample that lost the GIL would wait for it while the next ones fell due.
                with self._switching:
                    # If the time has passed in a wait for the GIL, the thread that held it still stands there.
                    if (left_s := due - perf_counter()) > 0:
                        self._collector.sleep(left_s)
                    late = max(0, int((perf_counter() - due) / period_s))
                    due += late * period_s
                    self._sample((1 + late) * period_s)
                    if due > published + min(max(0.1 + self.age_s / 10, 20 * period_s), 5):
                        published = due
                        self._publish()
            self._publish()
        except Exception as error:
            self._control.report(error)
        finally:
            self.release()
            self._own_threads.discard(_thread.get_ident())
            self._running.release()

    def _period_s(self) -> float:
        if self._control.options.plan:  # that job is run for its speed
            return _LONGEST_PERIOD_S
        if not self._control.is_set(Flag.BATCHES):
            return _BEFORE_TRAINING_S
        first_s = _FIRST_PERIOD_IF_STOPPED_S if self._control.options.steps else _FIRST_PERIOD_S
        period_s = first_s * (1 + 3 * self.age_s / _DOUBLED_AFTER_S) ** 0.5 / min(1, max(0.03, 3 * self._found_share))
        return float(min(period_s, _LONGEST_PERIOD_S))

    def _sample(self, seconds: float) -> None:
        loading = dict(self.loading)
        copies = self._copy_stacks(loading)
        cpu_s, self._cpu_s = self._cpu_s, time.process_time()
        is_process_busy, loop = self._cpu_s - cpu_s > 0.6 * seconds, self.loop
        has_found, has_begun = False, self._control.is_set(Flag.BATCHES)
        for thread, (stack, transforms) in copies.items():

            def kind(thread: int = thread, stack: Stack = stack) -> Kind:
                if self._states.is_running(thread, stack):
                    return Kind.CPU
                return Kind.DELEGATED if is_process_busy and _may_delegate(stack) else Kind.WAITING

            key, role = loading.get(thread, ("", None))
            is_loop = thread == loop.thread and (loop.times.passes or stack[0].function.package != "multiprocessing")
            if has_begun and not (key or is_loop) and _is_producer(stack):
                key, role = self._worker_key() or "", Role.PRODUCER
            if role:
                beneath = (
                    stack if role == Role.PRODUCER else _beneath(stack, _HOOKS if role == Role.NEXT else ["_fetch"])
                )
                stage = next(iter(transforms), None) or stages.stage_of(beneath)
                if site := site_of(stacks.without_ours(beneath), role, kind(), key, stage):
                    self._add(site, seconds)
                    self._transforms.setdefault(key, set()).update(transforms)
                    has_found |= not site.is_handover or role in (Role.FETCH, Role.FIRST_FETCH)
            if is_loop and loop.times.passes:
                has_found |= loop.sample(stacks.without_ours(stack), bool(_beneath(stack, _HOOKS)), kind, seconds)
            elif is_loop and not has_begun:
                for site in called_in_loops(stack):
                    self._add(site, seconds)
        is_brief = self.sample_cpu_s < _BRIEF_S and not self._are_several_running(copies)
        self._switching.seconds = _SWITCH_IF_BRIEF_S if is_brief else _SWITCH_S
        for site, spent, samples in loop.take_finished():
            self._add(site, spent, samples)
        if has_begun:
            # It rises slowly, so that one chance hit in a healthy job sets off no burst of samples.
            self._found_share += (has_found - self._found_share) * min(0.02 if has_found else 1.0, seconds / 0.4)
        self.age_s += seconds * (has_found or loop.times.steps > 0)

    def _are_several_running(self, copies: dict[int, tuple[Stack, list[str]]]) -> bool:
        """A thread that sleeps, such as a logger's or a server's, does not compete for the GIL."""
        known = copies.keys() & list(threading._active)  # type: ignore[attr-defined]  # others' state can't be read
        busy = [(it, copies[it][0]) for it in known if copies[it][0][-1].function.package not in HANDOVER_PACKAGES]
        return len(busy) > 1 and sum(self._states.is_running(*each) for each in busy) > 1

    def _copy_stacks(self, loading: dict[int, tuple[str, Role | None]]) -> dict[int, tuple[Stack, list[str]]]:
        """Each thread's stack, and the names in its running Compose. The frames themselves are dropped at once."""
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        copies = {thread: stacks.copy_stack(frame) for thread, frame in frames.items()}
        names = {thread: stages.transforms_in(frames[thread]) for thread in loading.keys() & frames.keys()}
        return {thread: (stack, names.get(thread, [])) for thread, stack in copies.items() if stack}

    def _add(self, site: Site, seconds: float, samples: int = 1) -> None:
        if site not in self._sites and len(self._sites) >= _MOST_SITES:
            site = site._replace(leaf="", entry="", stage="")
            if site not in self._sites and len(self._sites) >= 2 * _MOST_SITES:
                site = Site(site.role, site.key)
        channel.add_samples(self._sites, site, seconds, samples)
        self._is_changed = True
        if not self._has_finalizer and (util := sys.modules.get("multiprocessing.util")) and hasattr(util, "Finalize"):
            self._has_finalizer = True
            util.Finalize(None, self.stop, exitpriority=0)  # multiprocessing's children run no exit hooks

    def _publish(self) -> None:
        if self._is_changed:
            self._is_changed = False
            sites = [(site, *sums) for site, sums in self._sites.items()]
            transforms = {key: sorted(names)[: stages.MOST_STAGES] for key, names in self._transforms.items()}
            samples = ProcessSamples(os.getpid(), os.getppid(), sites, transforms, vars(self.loop.times))
            channel.put_in_place(self._path, samples)


def _ask_for_prompt_wakeups() -> None:
    """Exact timers, and short time slices: from Linux 6.12 on, those get a busy core at once, at the same priority."""
    ctypes, number = sys.modules.get("ctypes"), _SCHED_SETATTR.get(os.uname().machine)
    with suppress(OSError, AttributeError):
        may_be_killed = "Seccomp:\t0" not in Path("/proc/thread-self/status").read_text(errors="replace")
        if ctypes and number and not may_be_killed and os.sched_getscheduler(0) == os.SCHED_OTHER:
            attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, _SLICE_NS, 0, 0)
            libc, long = ctypes.CDLL(None), ctypes.c_long
            libc.syscall(long(number), long(0), attributes, long(0))
            libc.prctl(_SET_TIMER_SLACK, long(1000), long(0), long(0), long(0))


def _beneath(stack: Stack, hooks: Sequence[str]) -> Stack:
    """The frames from the outermost of these wrappers of the recorder's on."""
    depths = (depth for depth, (each, _) in enumerate(stack) if each.is_ours and each.code.co_name in hooks)
    return stack[next(depths, len(stack)) :]


def _is_producer(stack: Stack) -> bool:
    """Whether this thread runs the user's code for another thread or process, unlike a heartbeat or a logger."""
    roots = [frame.function for frame in stacks.without_ours(stack)[:4]]
    if stacks.innermost_own(stack) is None or any(each.module.startswith("torch.utils.data") for each in roots):
        return False
    return any(each.module.startswith(_POOLS) or not _HANDS_ON.isdisjoint(each.code.co_names) for each in roots)


def _may_delegate(stack: Stack) -> bool:
    """Whether a blocked thread may be waiting for a library's native threads, as a tokeniser's caller does."""
    top = stack[-1]
    if top.function.package in sys.stdlib_module_names and not top.function.is_users:
        return False
    return top.callee.rpartition(".")[2] not in BLOCKING_CALLS and not stacks.is_handover(top, False)


class _SwitchInterval:
    """Short within its `with` block, in which the sampler waits for the GIL. Otherwise it is the script's own."""

    def __init__(self) -> None:
        self.seconds = _SWITCH_S
        self._intervals: tuple[float, float] | None = None  # the script's, and ours

    def __enter__(self) -> None:
        own_s = sys.getswitchinterval()
        sys.setswitchinterval(min(own_s + 5e-7, self.seconds))
        self._intervals = own_s, sys.getswitchinterval()

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        if self._intervals and sys.getswitchinterval() == self._intervals[1]:  # or the script has just set it
            sys.setswitchinterval(self._intervals[0] + 5e-7)  # Python rounds it down to microseconds
        self._intervals = None


class _Collector:
    """Holds the garbage collector back while the sampler is awake, since it runs in whichever thread allocates.

    The script's finalizers may block for seconds, as a DataLoader's does, or need their own thread, as Tk's do. And a
    collection within `_current_frames` can deadlock Python 3.11. The script runs during a sample too, and may call
    `gc.disable` itself, so the threshold is raised instead.
    """

    def __init__(self) -> None:
        self._threshold: int | None = None  # the script's

    def hold(self) -> None:
        if (threshold := gc.get_threshold()[0]) != _NEVER:  # or the script has set again what it read during a sample
            self._threshold = threshold
            gc.set_threshold(_NEVER)

    def restore(self) -> None:
        if self._threshold is not None and gc.get_threshold()[0] == _NEVER:  # or the script has just set it
            gc.set_threshold(self._threshold)

    def sleep(self, seconds: float) -> None:
        self.restore()
        sleep(seconds)
        self.hold()


class _ThreadStates:
    """The kernel's view of the threads. The files stay open, since each system call costs a handover of the GIL."""

    def __init__(self) -> None:
        self._files: dict[int, int] = {}  # by the thread's id in the kernel

    def is_running(self, thread: int, stack: Stack) -> bool:
        """Reading releases the GIL, so a thread that only waited for that counts as running."""
        known = threading._active.get(thread)  # type: ignore[attr-defined]
        # In a forked child, the main thread still has its parent's id.
        native = os.getpid() if known is threading.main_thread() else getattr(known, "native_id", None)
        with suppress(OSError):
            if native and native not in self._files:
                if len(self._files) >= 16:
                    self.close()
                self._files[native] = os.open(f"/proc/self/task/{native}/stat", os.O_RDONLY)
            if native:
                state = os.pread(self._files[native], 64, 0).rpartition(b") ")[2][:1]
                return state == b"R" or (state == b"S" and _is_interpreting(stack))
        return not _may_block(stack)  # not Linux, or a thread that Python did not start

    def close(self) -> None:
        while self._files:
            with suppress(OSError):
                os.close(self._files.popitem()[1])


def _is_interpreting(stack: Stack) -> bool:
    """Whether it stands where only Python itself can stop it: it is then waiting for a third thread's GIL."""
    return stack[-1].opname.startswith(("RESUME", "JUMP", "POP_JUMP"))


def _may_block(stack: Stack) -> bool:
    return stack[-1].callee.rpartition(".")[2] in BLOCKING_CALLS or stacks.is_handover(stack[-1], False)
