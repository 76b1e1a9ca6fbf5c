"""Runs the user's command with the recorder on its PYTHONPATH. It keeps the terminal, and gets each signal once."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from loaderbench import processes
from loaderbench.errors import UsageError
from loaderbench.profile.recorder.channel import FOLDER_VARIABLE

# All signals but these are forwarded, since the job may handle any, such as a scheduler's warning that time is up.
_NOT_FORWARDED = {"SIGKILL", "SIGSTOP", "SIGCHLD", "SIGTTIN", "SIGTTOU", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"}
_FORWARDED = signal.valid_signals() - {getattr(signal, name) for name in _NOT_FORWARDED}
_TERMINATING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_NOT_FATAL = (signal.SIGCONT, signal.SIGTSTP, signal.SIGURG, signal.SIGWINCH)
_ANSWER_S = 10  # for the probe, which may have been stopped
_SCRIPTS = (".py", ".sh", ".ipynb")
_INJECTED = Path(__file__).parents[1] / "inject"


def title(command: Sequence[str]) -> str:
    """The program and its script, such as `torchrun train.py`."""
    if not command:
        return ""
    program = Path(command[0]).name
    if program.startswith("python") and list(command[1:2]) == ["-m"]:
        return " ".join([program, *command[1:3]])
    # `Path.is_file` would raise for an argument that is too long for a path.
    scripts = (word for word in command[1:] if word.endswith(_SCRIPTS) and os.path.isfile(word))  # noqa: PTH113
    return " ".join([program, *[Path(script).name for script in scripts][:1]])


class Command:
    """The running command. It stays in our process group, so it can read the terminal, and gets Ctrl-C and Ctrl-Z.

    Args:
        words: The program and its arguments.
        folder: The scratch folder, for its recorder.
        signals: The list to which our handlers append the signals that we get.
    """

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
        self._signals, self._probe, self._forwards = signals, _start_probe(), True

    def wait(self, seconds: float) -> int | None:
        """Its exit status as a shell gives it, or None if it still runs after so many seconds."""
        if self._signals:
            self._forward_signals()
        if self._process.poll() is None:
            time.sleep(seconds)
        status = self._process.poll()
        return 128 - status if status and status < 0 else status

    def stop_forwarding(self) -> None:
        """Called once the script has stopped, since its signal handlers might save."""
        self._forwards = False
        # An earlier Ctrl-C or SIGTERM still cancels the race, even if the script caught it in order to save.
        self.interruptions = [number for number in self.interruptions if number in (signal.SIGINT, signal.SIGTERM)][:1]

    def tree(self) -> list[psutil.Process]:
        """Its processes that have not ended."""
        return list(filter(processes.is_running, processes.tree(self.pid))) if self._process.poll() is None else []

    def freeze(self) -> list[psutil.Process]:
        """Stops all its processes. Were they killed one by one, a survivor might react by saving a checkpoint."""
        return processes.find(processes.freeze(lambda: [process.pid for process in self.tree()]))

    def kill(self, frozen: list[psutil.Process]) -> None:
        processes.kill(frozen)
        self._process.wait()

    def close(self) -> None:
        self._probe.communicate()

    def _forward_signals(self) -> None:
        """Not those sent to the whole group: the command has had them, and a second would interrupt its clean-up."""
        is_for_group = _has_died(self._probe)
        numbers = [self._signals.pop(0) for _ in range(len(self._signals))]  # schedulers send several at once
        if is_for_group:
            self._probe.communicate()
            self._probe = _start_probe()
        self.interruptions += [number for number in numbers if number in _TERMINATING]
        for number in numbers if self._forwards and not is_for_group else ():
            self._process.send_signal(number)
        if signal.SIGTSTP in numbers:
            time.sleep(0.2)
            with suppress(psutil.Error):  # if Ctrl-Z has stopped the job, stop too, so that the shell gets the terminal
                if self._process.poll() is None and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED:
                    os.kill(os.getpid(), signal.SIGSTOP)


def _start_probe() -> subprocess.Popen[bytes]:
    """An idle process that dies of any signal to our group. A handler cannot tell those from signals to us alone."""
    trapped = " ".join(str(int(number)) for number in _NOT_FATAL)
    script = f"ulimit -c 0; trap exit {trapped}; while read line; do echo; done"
    return subprocess.Popen(["/bin/sh", "-c", script], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _has_died(probe: subprocess.Popen[bytes]) -> bool:
    """On a busy host dying takes a while, but a probe that has had a signal never answers."""
    assert probe.stdin
    assert probe.stdout
    with suppress(subprocess.TimeoutExpired):  # a scheduler signals one process after another
        probe.wait(0.2)
    with suppress(BrokenPipeError):
        probe.stdin.write(b"\n")
    return bool(wait([probe.stdout.fileno()], _ANSWER_S)) and not probe.stdout.read(1)


@contextmanager
def running(words: Sequence[str], folder: Path) -> Iterator[Command]:
    """Starts the command and catches our signals. The block is not left before the command has ended."""
    signals: list[int] = []
    # An ignored signal must stay ignored for the job, as under nohup. None is a C handler, which could not be restored.
    caught = [number for number in _FORWARDED if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, lambda number, _: signals.append(number)) for number in caught}
    try:
        command = Command(words, folder, signals)
        try:
            yield command
        finally:  # even after an error of ours, the job runs to its end
            while command.wait(0.1) is None:
                pass
            command.close()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
