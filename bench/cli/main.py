"""The entry point. It imports a command only to run it, so that help comes at once."""

import importlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import takewhile
from typing import Any, Self, TextIO

from loaderbench.errors import Unavailable, UsageError, unknown

COMMANDS = {
    "profile": "-- COMMAND…       whether your training script waits for data, and what to change",
    "run": "[-m] KEY=VALUE…   measure one configuration, or a sweep",
    "verify": "[-m] KEY=VALUE…   audit ids, labels and pixels over whole epochs",
    "prepare": "[-m] KEY=VALUE…   only build and upload the data",
    "diagnose": "KEY=VALUE…        name the bottleneck",
    "tune": "KEY=VALUE…        search for the fastest loader and settings",
    "report": "RESULTS…          figures and a page from result folders or CSVs",
    "compare": "OLD NEW           fail if NEW is really slower",
    "scale": "RESULTS           project measured loaders to many ranks, under each barrier",
    "cache": "list|prune        what the prepared data takes, and removing what is stale",
    "loaders": "[--json]          what each library supports, and whether it is here",
    "install": "NAME…             install optional libraries, or MinIO",
}
_HELP = """\
Which data loader, with which settings, keeps your accelerator fed.

{commands}

For example:
  loaderbench profile -- python train.py
  loaderbench run experiment=quick
  loaderbench run -m dataset=folder dataset.path=photos loader=pytorch,webdataset workers=0,2,4

`loaderbench run --help` lists the keys. With --debug, any command prints whole tracebacks."""

log = logging.getLogger("loaderbench")


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 0: all went well. 1: a trial went wrong, or nothing was measured. 2: a wrong call or input."""
    with _Output(sys.stdout) as out, _Output(sys.stderr) as err, redirect_stdout(out), redirect_stderr(err):
        arguments = list(sys.argv[1:] if argv is None else argv)
        ours = list(takewhile(lambda argument: argument != "--", arguments))  # the rest is a command of the user's
        log.handlers, log.propagate = [_AboveTheBar()], False
        log.setLevel(logging.DEBUG if "--debug" in ours else logging.INFO)
        sys.excepthook = lambda _, error, __: log.error("", exc_info=error)  # so that it is masked
        return _run(*[argument for argument in ours if argument != "--debug"] or ["--help"], *arguments[len(ours) :])


def _run(name: str, *arguments: str) -> int:
    if name in ("-h", "--help", "help"):
        print(_HELP.format(commands="\n".join(f"  loaderbench {name:9}{text}" for name, text in COMMANDS.items())))
        return 0
    if name == "--version":
        from importlib import metadata

        print(f"loaderbench {metadata.version('loaderbench')}")
        return 0
    try:
        if name not in COMMANDS:
            raise unknown("command", name, COMMANDS)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return run_command(name, list(arguments))
    except (UsageError, Unavailable) as error:
        from loaderbench.storage.secrets import scrub

        log.debug("", exc_info=error)
        print(f"loaderbench: {scrub(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as error:
        log.debug("", exc_info=error)
        return 130


def run_command(name: str, arguments: list[str]) -> int:
    if name not in ("run", "verify", "prepare", "tune"):
        return int(importlib.import_module(f"loaderbench.cli.{name}").main(arguments))
    from loaderbench.cli import keys

    parsed = keys.read_arguments(name, keys.DESCRIPTIONS[name], arguments)
    if name == "tune" or (name == "run" and keys.NES in parsed.hydra_overrides):
        from loaderbench.cli.tuning import tune

        return tune(parsed)
    from loaderbench.cli.sweeping import sweep

    return sweep(name, parsed)


class _Output:
    """A standard stream whose reader may leave, as `head` does. The command goes on, and its exit status is its own."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: PTH123, SIM115 (None after `>&-`)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_once_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_once_closed():
            self._stream.flush()

    @contextmanager
    def _discarding_once_closed(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


class _AboveTheBar(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        from loaderbench.console import console
        from loaderbench.storage.secrets import scrub

        error = record.exc_info[1] if record.exc_info else None
        message = scrub(record.getMessage() + (_whole_traceback(error) if error else ""))
        if message not in self._shown:
            console.print(message, style="yellow" if record.levelno >= logging.WARNING else None)
        if getattr(record, "once", False):  # a command reads a result folder several times
            self._shown.add(message)


def _whole_traceback(error: BaseException) -> str:
    """With the errors that `raise … from None` hid."""
    link: BaseException | None = error
    while link and link.__context__:
        link.__suppress_context__, link = False, link.__context__
    return "".join(traceback.format_exception(error)).rstrip()


if __name__ == "__main__":
    sys.exit(main())
