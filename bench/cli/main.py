"""The entry point. It imports a command only to run it, so that help comes at once."""

import importlib
import logging
import signal
import sys
from collections.abc import Sequence

from loaderbench.datasets.errors import Unavailable, UsageError, unknown

COMMANDS = {
    "run": "[-m] KEY=VALUE…   measure one configuration, or a sweep",
    "verify": "[-m] KEY=VALUE…   audit ids, labels and pixels over whole epochs",
    "prepare": "[-m] KEY=VALUE…   only build and upload the data",
    "diagnose": "KEY=VALUE…        name the bottleneck",
    "tune": "KEY=VALUE…        search for the fastest loader and settings",
    "report": "RESULTS…          figures and a page from result folders or CSVs",
    "compare": "OLD NEW           fail if NEW is really slower",
    "scale": "RESULTS           project measured loaders to many ranks, under each barrier",
    "loaders": "[--json]          what each library supports, and whether it is here",
    "install": "NAME…             install optional libraries, or MinIO",
}
_HELP = """\
Which data loader, with which settings, keeps your accelerator fed.

{commands}

For example:
  loaderbench run experiment=quick
  loaderbench run -m dataset=folder dataset.path=photos loader=pytorch,webdataset workers=0,2,4

`loaderbench run --help` lists the keys."""


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 0: all went well. 1: a trial went wrong, or nothing was measured. 2: a wrong call or input."""
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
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
        _show_messages()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        status: int = importlib.import_module(f"loaderbench.cli.{name}").main(arguments)
    except (UsageError, Unavailable) as error:
        from loaderbench.storage.secrets import scrub

        print(f"loaderbench: {scrub(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return status


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from loaderbench.datasets.progress import console
        from loaderbench.storage.secrets import scrub

        console.print(scrub(record.getMessage()), style="yellow" if record.levelno >= logging.WARNING else None)


def _show_messages() -> None:
    log = logging.getLogger("loaderbench")
    log.handlers, log.propagate = [_AboveTheBar()], False
    log.setLevel(logging.INFO)


if __name__ == "__main__":
    sys.exit(main())
