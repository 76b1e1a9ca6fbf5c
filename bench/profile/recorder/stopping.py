"""`--steps` and `--try`: how a process of the script's stops, with its saves finished and its logs flushed.

A thread that must not go on is parked for good, so that no `finally`, `except` or exit hook of the script's runs: they
often save. A thread of ours tells the profiler what the others still do, and flushes when it is told to.
"""

import _thread
import os
import queue
import signal
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from loaderbench.profile.recorder import buffers, channel, descriptors
from loaderbench.profile.recorder.channel import Activity, Control, Flag, Options, Status
from loaderbench.profile.recorder.guard import Guard
from loaderbench.profile.recorder.replay import Racer

# A thread whose innermost frame is in one of these waits for work, or for another process.
_WAITING = (
    *("/threading.py", "/queue.py", "/selectors.py", "/socket.py", "/subprocess.py"),
    *("/multiprocessing/", "/concurrent/futures/", "/torch/distributed/elastic/", "/torch/_inductor/compile_worker/"),
)
_KEPT_SIGNALS = {signal.SIGCHLD, signal.SIGTSTP, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_POLL_S, _ALONE_S = 0.05, 60  # the second is the longest wait for a save once the profiler has been killed


class Stopper:
    """Of one process.

    Args:
        folder: The scratch folder.
        options: What the profiler asked for.
        control: The flags that all processes share.
        guard: Knows which files each thread has changed.
        find_racer: Gives the training loader's racer, once the script has stopped.
    """

    def __init__(
        self, folder: Path, options: Options, control: Control, guard: Guard, find_racer: Callable[[], Racer | None]
    ) -> None:
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have workers
        self.handed_on: set[str] = set()  # files of earlier steps, which another thread may still be writing
        self.own_threads: set[int] = set()
        self.script_threads: set[int] = set()  # those that there were as the race began
        self._folder, self._options, self._control = folder, options, control
        self._guard, self._find_racer = guard, find_racer
        self._parked: set[int] = set()
        self._held: str | None = None
        self._has_loop = False
        self._for_loop: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def start(self) -> None:
        _thread.start_new_thread(self._attend, ())  # unknown to `threading`, since scripts join all its threads

    def park(self, held: str | None = None, is_loop: bool = False) -> NoReturn:
        """The training loop's thread later runs the race, since datasets and CUDA keep state for each thread."""
        for number in signal.valid_signals() - _KEPT_SIGNALS:
            with suppress(OSError, ValueError):  # not the main thread, or a signal that cannot be caught
                signal.signal(number, signal.SIG_IGN)
        self._held, self._has_loop = self._held or held, self._has_loop or is_loop
        self._parked.add(threading.get_ident())
        self._control.set(Flag.STOP_WANTED)
        while True:
            with suppress(BaseException):  # torch's handler raises here when a worker is ended
                self._for_loop.get()() if is_loop else time.sleep(3600)

    def _attend(self) -> None:
        self.own_threads.add(threading.get_ident())
        while not (self._parked or self._control.is_set(Flag.STOPPING)):
            time.sleep(2 * _POLL_S)
        try:
            self._await_saves()
            warnings.simplefilter("ignore")
            for thread in list(self._guard.step_began) if (since := self._control.held_step()) else ():
                self._guard.undo_save(thread, since)
            self._guard.note_temporary_folders()
            buffers.flush(self._guard.opened, keep_open=set(self._report().unfinished))
            racer = self._find_racer()
            while self._report(racer, flushed=True).activity == Activity.WRITING and self._has_profiler():
                time.sleep(_POLL_S)
        except Exception as error:
            self._control.report(error)
            racer = None
        serve = partial(self._serve, racer)
        self._for_loop.put(serve) if self._has_loop else threading.Thread(target=serve, daemon=True).start()

    def _await_saves(self) -> None:
        deadline = time.monotonic() + _ALONE_S
        while not self._control.is_set(Flag.FLUSHING):
            activity = self._report().activity
            if self._has_profiler():
                deadline = time.monotonic() + _ALONE_S
            elif activity < Activity.SAVING or time.monotonic() > deadline:
                return
            time.sleep(_POLL_S)

    def _report(self, racer: Racer | None = None, flushed: bool = False) -> Status:
        frames = {thread: frame for thread, frame in sys._current_frames().items() if thread not in self.own_threads}
        alive = frames.keys() - self._parked
        running = {each for each in alive if not any(part in frames[each].f_code.co_filename for part in _WAITING)}
        main = threading.main_thread().ident
        if main in running and frames[main].f_code.co_filename.endswith("/distributed_c10d.py"):
            running.remove(main)  # it waits for another rank
        joined = {each.ident for each in threading.enumerate() if not each.daemon} - {main}
        recent = {thread: set(paths) for thread, paths in list(self._guard.recent.items()) if thread in alive}
        held = {file.path for file in descriptors.open_files() if file.access != os.O_RDONLY}
        unfinished = held & set[str]().union(*(recent.get(thread, ()) for thread in running))
        changing = {thread for thread in recent if not self._guard.is_heartbeat(thread)}
        saving = running & (changing | joined) | {thread for thread in recent if recent[thread] & held}
        if unfinished:
            activity = Activity.WRITING
        elif saving or (running and held & set(self.handed_on)):
            activity = Activity.SAVING
        else:
            activity = Activity.BUSY if running or changing else Activity.IDLE
        status = Status(
            key=racer.key if racer else None,
            obstacle=racer.obstacle if racer else None,
            ranks_on_host=int(os.environ.get("LOCAL_WORLD_SIZE") or 1),
            at_last_step=self._has_loop and not self._held,
            held=self._held,
            activity=activity,
            unfinished=sorted(unfinished),
            exit_would_wait=bool(saving & joined),
            flushed=flushed,
        )
        with suppress(OSError):  # the folder is full or gone
            channel.write(self._folder / f"{os.getpid()}.status", status)
        return status

    def _serve(self, racer: Racer | None) -> None:
        """Runs the turns that the profiler asks for, until that ends the whole command."""
        try:
            self.script_threads = sys._current_frames().keys() - {threading.get_ident()}
            self.own_threads.add(threading.get_ident())
            number = 0
            while self._has_profiler():
                if (request := channel.read(self._folder / f"{number}.request")) is None:
                    time.sleep(0.01)
                    continue
                self._end_workers()
                if not request:
                    _remove_temporaries()
                reply: object = racer.turn(**request) if racer and os.getpid() in request.pop("pids", ()) else {}
                channel.write(self._folder / f"{number}.{os.getpid()}.reply", reply)
                number += 1
            self._end_workers()
            _remove_temporaries()
        except Exception as error:
            self._control.report(error)
        finally:
            os._exit(0)

    def _end_workers(self) -> None:
        for iterator in list(self.iterators):
            with suppress(Exception):  # a worker that was held has to be killed, which torch reports
                iterator._shutdown_workers()

    def _has_profiler(self) -> bool:
        try:
            os.kill(self._options.profiler_pid, 0)
        except OSError:
            return False
        return self._folder.exists()


def _remove_temporaries() -> None:
    """multiprocessing's named semaphores, and its folder of sockets."""
    if util := sys.modules.get("multiprocessing.util"):
        for key, finalizer in list(util._finalizer_registry.items()):
            if key[0] is not None and not -100 < key[0] < 0:  # those between join the threads of queues
                with suppress(Exception):
                    finalizer()
