"""The user's command, run as if we were not there: it has our terminal, our signals and our exit status."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from loaderbench.errors import UsageError
from loaderbench.profile.recorder.channel import FOLDER_VARIABLE

# Any other signal may be one that the job handles, such as a scheduler's warning that its time is up.
_OUR_OWN = {"SIGKILL", "SIGSTOP", "SIGCHLD", "SIGTTIN", "SIGTTOU", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"}
_PASSED_ON = signal.valid_signals() - {getattr(signal, name) for name in _OUR_OWN}
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_NOT_FATAL = (signal.SIGCONT, signal.SIGTSTP, signal.SIGURG, signal.SIGWINCH)
_INJECTED = Path(__file__).with_name("inject")


class Command:
    """It stays in our process group, so that it can read the terminal, and Ctrl-C and Ctrl-Z reach it as ever."""

    def __init__(self, words: Sequence[str], folder: Path, signals: list[int]) -> None:
        path = os.pathsep.join(filter(None, [str(_INJECTED), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, FOLDER_VARIABLE: str(folder)}
        self.began_at = time.time()
        try:
            self._process = subprocess.Popen(words, env=environment, close_fds=False)
        except OSError as error:
            raise UsageError(f"Cannot run {words[0]!r} ({error.strerror}).") from None
        self.pid = self._process.pid
        self.interruptions: list[int] = []  # the signals that were meant to end it
        self._signals, self._probe, self._passes_on = signals, _start_probe(), True

    def wait(self, seconds: float) -> int | None:
        """Its exit status as a shell gives it, or None while it runs."""
        if self._signals:
            self._pass_on()
        if self._process.poll() is None:
            time.sleep(seconds)
        status = self._process.poll()
        return 128 - status if status and status < 0 else status

    def keep_signals(self) -> None:
        """The script has stopped, and its handlers must not run."""
        self._passes_on = False
        # One that the script answered by saving still means that no race is wanted.
        self.interruptions = [number for number in self.interruptions if number in (signal.SIGINT, signal.SIGTERM)][:1]

    def processes(self) -> list[psutil.Process]:
        """Those that have not ended."""
        tree = []
        with suppress(psutil.Error):
            if self._process.poll() is None:
                tree = [root := psutil.Process(self.pid), *root.children(recursive=True)]
        return [process for process in tree if _status(process) != psutil.STATUS_ZOMBIE]

    def freeze(self) -> list[psutil.Process]:
        """All its processes are frozen before any is killed, so that none sees another go and saves a checkpoint."""
        frozen: list[psutil.Process] = []
        while new := [process for process in self.processes() if process not in frozen]:
            _send(signal.SIGSTOP, new)
            frozen += new
        return frozen

    def kill(self, frozen: list[psutil.Process]) -> None:
        _send(signal.SIGKILL, frozen)
        self._process.wait()
        deadline = time.monotonic() + 10
        while any(_status(process) != psutil.STATUS_ZOMBIE for process in frozen) and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        self._probe.communicate()

    def _pass_on(self) -> None:
        """A signal to the whole group has reached the command already, and a second would interrupt its clean-up."""
        with suppress(subprocess.TimeoutExpired):
            self._probe.wait(0.2)
        numbers = [self._signals.pop(0) for _ in range(len(self._signals))]  # schedulers send several at once
        if is_for_group := self._probe.returncode is not None:
            self._probe.communicate()
            self._probe = _start_probe()
        self.interruptions += [number for number in numbers if number in _ENDING]
        for number in numbers if self._passes_on and not is_for_group else ():
            self._process.send_signal(number)
        if signal.SIGTSTP in numbers:
            time.sleep(0.2)
            if [_status(process) for process in self.processes()[:1]] == [psutil.STATUS_STOPPED]:
                os.kill(os.getpid(), signal.SIGSTOP)  # as the job has, so that the shell gets the terminal back


def _status(process: psutil.Process) -> str:
    try:
        return str(process.status())
    except psutil.Error:
        return psutil.STATUS_ZOMBIE


def _send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _start_probe() -> subprocess.Popen[bytes]:
    """A process that does nothing, and dies of any signal to our group. A handler is not told whom a signal was for."""
    script = f"ulimit -c 0; trap exit {' '.join(str(int(number)) for number in _NOT_FATAL)}; read line"
    return subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE)


@contextmanager
def running(words: Sequence[str], folder: Path) -> Iterator[Command]:
    signals: list[int] = []
    # One that is ignored stays so for the job, as under nohup. None is a handler that Python could not put back.
    heeded = [number for number in _PASSED_ON if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, lambda number, _: signals.append(number)) for number in heeded}
    try:
        command = Command(words, folder, signals)
        try:
            yield command
        finally:  # even a fault of ours waits for the job
            while command.wait(0.1) is None:
                pass
            command.close()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
