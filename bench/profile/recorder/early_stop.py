"""`--steps` and `--try`, inside the script: when it is stopped (`EarlyStop`), and how (`Stopper`).

A thread that must not go on is parked for good. Raising in it would run the script's `finally` blocks, `except` blocks
and exit hooks, which often save. A thread of ours then reports what the other threads still do, and flushes the
process's files when the profiler says so. `session/shutdown.py` is the profiler's side of this.
"""

import _thread
import gc
import io
import os
import queue
import signal
import sys
import threading
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from loaderbench.profile.recorder import channel, file_ops, guard, inspection
from loaderbench.profile.recorder.channel import Activity, Control, Flag, StopStatus
from loaderbench.profile.recorder.file_ops import DELETE, MOVE, RUN, FileOp
from loaderbench.profile.recorder.guard import FileGuard
from loaderbench.profile.recorder.meter import BackwardPasses, LoaderPass, Meter
from loaderbench.profile.recorder.replay import Replayer

# How long the script goes on after N steps that may not have been its training, such as a pass for the data's mean.
PATIENCE_S, LONG_PATIENCE_S = 30, 300
_ENOUGH_FOR_A_RACE = 7  # batches. With a shorter first epoch, the script goes on into the next


class EarlyStop:
    """Stops this process at its last step, or before it harms a pre-existing file.

    Args:
        control: What all processes share.
        backward: This process's backward passes.
        epochs: Gives the passes over loaders whose iterators still exist.
        is_made: Tells whether a loader has been made at a FILE:LINE.
    """

    def __init__(
        self,
        control: Control,
        backward: BackwardPasses,
        epochs: Callable[[], list[LoaderPass]],
        is_made: Callable[[str], bool],
    ) -> None:
        self._options, self._control, self._backward = control.options, control, backward
        self._epochs, self._is_made, self._steps = epochs, is_made, control.options.steps or 0
        self._guard = FileGuard(control.folder)
        self.stopper = Stopper(control, self._guard, self._replayer)
        self._loaders: dict[Meter, Any] = {}  # the loaders themselves are kept alive only for a race
        self._lengths: dict[Meter, int | None] = {}  # of their epochs
        self._reached: dict[Meter | None, float] = {}  # when a loader, or (None) the backward passes, had done N steps
        self._passes_since_batch, self._has_begun = 0, False

    def before_batch(self, epoch: LoaderPass) -> None:
        meter, race = epoch.meter, self._options.race
        if not epoch.batches:
            self._loaders[meter] = inspection.unwrapped(epoch.loader()) if race else None
            self._lengths[meter] = inspection.length(epoch.loader()) if race else None
        if epoch.batches and self._may_train(meter):
            self._begin_training()
        # A race starts before the epoch's last batch: Lightning saves after that one, and never asks for another.
        is_last = race and _ENOUGH_FOR_A_RACE < epoch.batches + 1 == self._lengths.get(meter)
        has_done = meter.totals.batches >= self._steps
        is_over = (is_last or has_done) and self._is_training(meter)
        if is_over or self._control.is_set(Flag.STOPPING) or (has_done and self._is_out_of_patience(meter)):
            self._stop(meter)

    def after_batch(self, epoch: LoaderPass) -> None:
        self._passes_since_batch = 0
        self._reached.pop(None, None)
        self.stopper.handed_on.update(self._guard.begin_step())

    def after_epoch(self, epoch: LoaderPass) -> None:
        if self._options.race and epoch.batches:
            self._lengths[epoch.meter] = epoch.batches
            if epoch.batches >= _ENOUGH_FOR_A_RACE and self._is_training(epoch.meter):
                self._stop(epoch.meter)

    def before_backward(self) -> None:
        """Where no loader delivers batches, backward passes count as the steps."""
        self._begin_training()
        self.stopper.handed_on.update(self._guard.begin_step())
        self._passes_since_batch += 1
        patience_s = LONG_PATIENCE_S if self._options.loader else PATIENCE_S if self._loaders else 0
        is_over = self._passes_since_batch > self._steps and self._has_waited(None, patience_s)
        # A rank that is in a loader's step finishes it, since the others may be waiting for its gradients.
        if is_over or (self._control.is_set(Flag.STOPPING) and not self._is_loop_thread()):
            self._stop(None)

    def before_file_op(self, op: FileOp, in_loader: bool) -> None:
        """Returns only if the operation may be done. Before training, what it would destroy is backed up first."""
        if (op.verb == RUN and in_loader) or not (found := guard.resolved(op)):  # a dataset may run a decoder
            return
        has_begun = in_loader or self._control.is_set(Flag.TRAINING)
        is_training = has_begun or (op.verb != RUN and self._is_in_first_step())
        for risk in self._guard.at_risk(found) if self._options.race else ():
            if is_training or not self._options.backups:
                self._block(risk, in_loader=in_loader)
            try:
                if found.verb in (DELETE, MOVE) and f"{self._options.backups}{os.sep}".startswith(found.path + os.sep):
                    raise OSError("--out is in that folder")
                guard.back_up(risk, self._options.backups)
            except OSError as error:
                self._block(risk, f", of which no copy could be kept ({error.strerror or error})")
        if self._control.is_set(Flag.FLUSHING) and found.verb != MOVE:  # a move completes an atomic save
            self.stopper.park()
        self._guard.record(found, is_training or found.verb == DELETE, in_loader)

    def _begin_training(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._control.set(Flag.TRAINING)
            if self._options.race and (risk := self._guard.open_in_place()):
                self._block(risk)

    def _may_train(self, meter: Meter) -> bool:
        """Whether this loader's steps switch on the protection of files. It errs towards yes, unlike `_is_training`."""
        if self._options.loader and self._is_made(self._options.loader):
            return meter.facts.is_named(self._options.loader)
        return meter.facts.grad_enabled and not self._options.loader

    def _is_in_first_step(self) -> bool:
        """A peek with `next(iter(loader))` does not count, since its iterator is gone."""
        return any(epoch.step and self._may_train(epoch.meter) for epoch in self._epochs())

    def _is_training(self, meter: Meter) -> bool:
        """Whether this is the training loader, whose batches count as the steps."""
        if self._options.loader:
            return meter.facts.is_named(self._options.loader)
        if meter.facts.trains or not meter.facts.grad_enabled or self._has_any_trained():
            return meter.facts.trains
        # Autograd has seen no step. Take it for training unless it looks like a pass for the data's mean, which comes
        # once, before any backward pass, and computes on the host instead of waiting for a device.
        waits = meter.host.wall_s > max(2 * meter.host.busy_s, 0.001 * meter.totals.batches)
        return waits or meter.totals.epochs > 1 or self._backward.count > 0 or "torch" not in sys.modules

    def _has_any_trained(self) -> bool:
        return any(meter.facts.trains for meter in self._loaders)

    def _is_out_of_patience(self, meter: Meter) -> bool:
        """For a loader that has done N steps, but is not known to be the training loader."""
        if self._options.loader:
            return not self._is_made(self._options.loader) and self._has_waited(meter, LONG_PATIENCE_S)
        patience_s = PATIENCE_S if meter.facts.grad_enabled else LONG_PATIENCE_S
        return not self._has_any_trained() and self._has_waited(meter, patience_s)

    def _has_waited(self, meter: Meter | None, seconds: float) -> bool:
        now = time.monotonic()
        return now - self._reached.setdefault(meter, now) >= seconds

    def _is_loop_thread(self) -> bool:
        return any(meter.thread == threading.get_ident() for meter in self._loaders)

    def _block(self, risk: FileOp, reason: str = "", in_loader: bool = False) -> NoReturn:
        """Parks this thread instead of letting it do `risk`, and removes the part of the save that it has done."""
        is_loop = not in_loader and (self._is_loop_thread() or threading.current_thread() is threading.main_thread())
        for meter in self._loaders if is_loop else ():
            meter.look_for_training()
        # A thread that only saves has no steps, so all the files that it has created count as the partial save.
        began = self._guard.step_began.get(threading.get_ident(), 0.0)
        self._guard.undo_save(threading.get_ident(), began)
        if began and not in_loader:
            self._control.mark_blocked_step(began)
        self.stopper.park(blocked_op=f"{risk.verb} {risk.path}{reason}", is_loop=is_loop)

    def _stop(self, meter: Meter | None) -> NoReturn:
        self._reached = {meter: 0.0}
        self.stopper.park(is_loop=True)

    def _replayer(self) -> Replayer | None:
        """For the training loader. Of several loaders that are read in the same steps, the one waited for most."""
        meters = [meter for meter in list(self._loaders) if meter.totals.batches]
        deadline = time.monotonic() + 10  # a GPU that waits for a blocked rank never finishes its step
        while not all([meter.publish_steps() for meter in meters]) and time.monotonic() < deadline:  # noqa: C419
            time.sleep(0.01)
        current = {*self._reached, *(epoch.meter for epoch in self._epochs() if epoch.step)}
        meter = max(
            meters, key=lambda each: (self._is_training(each), each in current, each.totals.wait_s), default=None
        )
        if meter is None:
            return None
        return Replayer(self._loaders[meter], self._lengths.get(meter), meter.gpu, meter.handles, meter.key)


# A thread whose innermost frame is in one of these files is waiting for work, or for another process.
_WAITING = (
    *("/threading.py", "/queue.py", "/selectors.py", "/socket.py", "/subprocess.py"),
    *("/multiprocessing/", "/concurrent/futures/", "/torch/distributed/elastic/", "/torch/_inductor/compile_worker/"),
)
_KEPT_SIGNALS = {signal.SIGCHLD, signal.SIGTSTP, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_POLL_S = 0.05
_ORPHANED_S = 60  # the longest wait for a save once the profiler has been killed


class Stopper:
    """Parks threads, lets saves in other threads finish, flushes, and then serves the profiler's requests."""

    def __init__(self, control: Control, guard: FileGuard, find_replayer: Callable[[], Replayer | None]) -> None:
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()  # the script's that have workers
        self.handed_on: set[str] = set()  # files of earlier steps, which another thread may still be writing
        self.own_threads: set[int] = set()
        self.script_threads: set[int] = set()  # those that existed before the race, and are not in its sandbox
        self._folder, self._control, self._guard, self._find_replayer = control.folder, control, guard, find_replayer
        self._parked: set[int] = set()
        self._blocked_op: str | None = None
        self._has_loop = False  # the training loop's thread is parked
        self._for_loop: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def start(self) -> None:
        _thread.start_new_thread(self._run, ())  # hidden from `threading`, since some scripts join every thread

    def park(self, blocked_op: str | None = None, is_loop: bool = False) -> NoReturn:
        """Never returns. The training loop's thread later runs the race: datasets and CUDA keep thread-local state."""
        for number in signal.valid_signals() - _KEPT_SIGNALS:
            with suppress(OSError, ValueError):  # not the main thread, or a signal that cannot be caught
                signal.signal(number, signal.SIG_IGN)
        self._blocked_op, self._has_loop = self._blocked_op or blocked_op, self._has_loop or is_loop
        self._parked.add(threading.get_ident())
        self._control.set(Flag.STOP_WANTED)
        while True:
            with suppress(BaseException):  # torch's SIGCHLD handler raises here when a worker is ended
                self._for_loop.get()() if is_loop else time.sleep(3600)

    def _run(self) -> None:
        self.own_threads.add(threading.get_ident())
        while not (self._parked or self._control.is_set(Flag.STOPPING)):
            time.sleep(2 * _POLL_S)
        try:
            self._await_saves()
            warnings.simplefilter("ignore")
            for thread in list(self._guard.step_began) if (since := self._control.blocked_step_began()) else ():
                self._guard.undo_save(thread, since)
            self._guard.record_temporary_folders()
            _flush_buffers(self._guard.opened, keep_open=set(self._report().unfinished))
            replayer = self._find_replayer()
            while self._report(replayer, flushed=True).activity == Activity.WRITING and self._has_profiler():
                time.sleep(_POLL_S)
        except Exception as error:
            self._control.report(error)
            replayer = None
        serve = partial(self._serve, replayer)
        self._for_loop.put(serve) if self._has_loop else threading.Thread(target=serve, daemon=True).start()
        self.own_threads.discard(threading.get_ident())  # the system gives this id to the next thread

    def _await_saves(self) -> None:
        """Reports until the profiler says to flush. If the profiler has been killed, it decides by itself."""
        deadline = time.monotonic() + _ORPHANED_S
        while not self._control.is_set(Flag.FLUSHING):
            activity = self._report().activity
            if self._has_profiler():
                deadline = time.monotonic() + _ORPHANED_S
            elif activity < Activity.SAVING or time.monotonic() > deadline:
                return
            time.sleep(_POLL_S)

    def _report(self, replayer: Replayer | None = None, flushed: bool = False) -> StopStatus:
        """Tells the profiler whether any thread may still be saving."""
        alive, running = self._threads()
        joined = {each.ident for each in threading.enumerate() if not each.daemon} - {threading.main_thread().ident}
        recent = {thread: set(paths) for thread, paths in list(self._guard.recent.items()) if thread in alive}
        writable = file_ops.open_for_writing()
        unfinished = writable & set[str]().union(*(recent.get(thread, ()) for thread in running))
        changing = {thread for thread in recent if not self._guard.is_heartbeat(thread)}
        saving = running & (changing | joined) | {thread for thread in recent if recent[thread] & writable}
        if unfinished:
            activity = Activity.WRITING
        elif saving or (running and writable & set(self.handed_on)):
            activity = Activity.SAVING
        else:
            activity = Activity.BUSY if running or changing else Activity.IDLE
        status = StopStatus(
            key=replayer.key if replayer else None,
            ranks_on_host=int(os.environ.get("LOCAL_WORLD_SIZE") or 1),
            at_last_step=self._has_loop and not self._blocked_op,
            blocked_op=self._blocked_op,
            activity=activity,
            unfinished=sorted(unfinished),
            exit_would_wait=bool(saving & joined),
            flushed=flushed,
        )
        with suppress(OSError):  # the folder is full or gone
            channel.write(self._folder / f"{os.getpid()}.status", status)
        return status

    def _threads(self) -> tuple[set[int], set[int]]:
        """The script's threads that are not parked, and those of them that are not waiting either."""
        frames = {thread: frame for thread, frame in sys._current_frames().items() if thread not in self.own_threads}
        alive = frames.keys() - self._parked
        running = {each for each in alive if not any(part in frames[each].f_code.co_filename for part in _WAITING)}
        main = threading.main_thread().ident
        if main in running and frames[main].f_code.co_filename.endswith("/distributed_c10d.py"):
            running.remove(main)  # it waits for another rank
        return alive, running

    def _serve(self, replayer: Replayer | None) -> None:
        """Does the race's runs as the profiler asks for them, until that kills the command or is killed itself."""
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
                    _finalize_multiprocessing()
                reply: object = replayer.answer(request) if replayer and os.getpid() in request.pop("pids", ()) else {}
                channel.write(self._folder / f"{number}.{os.getpid()}.reply", reply)
                number += 1
            self._end_workers()
            _finalize_multiprocessing()
        except Exception as error:
            self._control.report(error)
        finally:
            os._exit(0)

    def _end_workers(self) -> None:
        for iterator in list(self.iterators):
            with suppress(Exception):  # a parked worker has to be killed, which torch reports as an error
                iterator._shutdown_workers()

    def _has_profiler(self) -> bool:
        try:
            os.kill(self._control.options.profiler_pid, 0)
        except OSError:
            return False
        return self._folder.exists()


# Objects that buffer data for a file, the outermost first. Formats with an index or a trailer have to be closed.
_BUFFERS = (
    ("logging.handlers", "BufferingHandler", "flush"),
    ("lightning.fabric.loggers.csv_logs", "_ExperimentWriter", "save"),
    ("lightning_fabric.loggers.csv_logs", "_ExperimentWriter", "save"),
    ("pyarrow.parquet", "ParquetWriter", "close"),
    ("pyarrow.ipc", "RecordBatchFileWriter", "close"),
    ("pyarrow.ipc", "RecordBatchStreamWriter", "close"),
    ("cv2", "VideoWriter", "release"),
    ("h5py", "File", "flush"),
    ("_io", "TextIOWrapper", "flush"),
    ("tarfile", "TarFile", "close"),
    ("zipfile", "ZipFile", "close"),
    ("gzip", "GzipFile", "close"),
    ("bz2", "BZ2File", "close"),
    ("lzma", "LZMAFile", "close"),
    ("_io", "BufferedWriter", "flush"),
    ("_io", "BufferedRandom", "flush"),
)


def _flush_buffers(opened: set[str], keep_open: set[str]) -> None:
    """Flushes the standard streams and every buffer of a known kind, as a normal exit would.

    Args:
        opened: The files that this process opened for writing. A forked process also has copies of its parent's
            buffers, which must not be written twice.
        keep_open: Those of them that a thread is still writing.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    own = {file.descriptor: file.path for file in file_ops.open_files() if file.path in opened}
    is_child = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)() is not None
    if is_child and not own:
        return  # going over a worker's objects would copy all the pages that it shares with its parent
    gc.unfreeze()
    by_type: defaultdict[type, list[Any]] = defaultdict(list)
    for each in gc.get_objects():
        by_type[type(each)].append(each)
    for module, name, method in _BUFFERS:
        base = getattr(sys.modules.get(module), name, None)
        for buffer in [each for cls, some in by_type.items() if base in type.mro(cls) for each in some]:
            with suppress(Exception):  # closed already
                path = own.get(_descriptor(buffer))
                if (path or not is_child) and (method != "close" or (_is_written(buffer) and path not in keep_open)):
                    getattr(buffer, method)()


def _descriptor(buffer: Any) -> int:
    """Of a file object, or of the one beneath a zip or tar file. -1 if there is none."""
    file: Any = buffer if isinstance(buffer, io.IOBase) else vars(buffer).get("fp") or vars(buffer).get("fileobj")
    return int(file.fileno()) if hasattr(file, "fileno") else -1


def _is_written(archive: Any) -> bool:
    """Archives that are only read must stay open, since the race may need them."""
    return bool(archive.writable() if isinstance(archive, io.IOBase) else getattr(archive, "mode", "w") != "r")


def _finalize_multiprocessing() -> None:
    """Removes multiprocessing's named semaphores and its folder of sockets, as its exit hook would."""
    if util := sys.modules.get("multiprocessing.util"):
        for (priority, _), finalizer in list(util._finalizer_registry.items()):
            if priority is not None and not -100 < priority < 0:  # those in between join queues' threads, and may hang
                with suppress(Exception):
                    finalizer()
