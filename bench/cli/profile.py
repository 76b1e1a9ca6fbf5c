"""loaderbench profile: whether a training script waits for its data."""

import argparse
import re
import shutil
import sys
from pathlib import Path

from loaderbench.errors import UsageError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loaderbench profile",
        usage="%(prog)s [-h] [--out DIR] [--steps N] [--try] [--loader FILE:LINE] -- COMMAND…",
        description="Run a training script as it is, and say whether it waits for data, and what to change.",
        epilog="For example: loaderbench profile --try -- torchrun --nproc-per-node 2 train.py",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="for profile.json and the page; default: in results/")
    parser.add_argument("--steps", type=_positive, metavar="N", help="end the script after N training batches")
    parser.add_argument(
        "--try",
        dest="race",
        action="store_true",
        help="after 30 steps, or N, race other DataLoader settings on the script's dataset, and then end the script",
    )
    parser.add_argument(
        "--loader",
        type=_place,
        metavar="FILE:LINE",
        help="where the training loader is made, if the wrong one is taken",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")
    arguments = parser.parse_args(argv)
    if not (words := arguments.command[arguments.command[:1] == ["--"] :]):
        parser.error("give the command that trains, as in: loaderbench profile -- python train.py")

    # Imported late, so that --help answers at once.
    from loaderbench.profile.run import backup_folder, publish, result_folder, run_command
    from loaderbench.profile.session.collector import open_session

    if not shutil.which(words[0]):
        shown = re.sub(r"([=\s]).*", r"\1…", words[0], flags=re.DOTALL)  # a value or an argument may be a secret
        raise UsageError(f"{shown!r} is not a program that can be run{_hint(words[0])}.")
    out = result_folder(arguments.out)
    with open_session(arguments.steps, arguments.race, arguments.loader, backup_folder(out)) as session:
        status = run_command(words, session)
        # The answer goes to the standard error, since the standard output is the script's.
        publish(session, out, lambda answer: print(f"\n{answer}", file=sys.stderr, flush=True), words, status)
    return status


def _hint(program: str) -> str:
    if re.match(r"\w+=", program):
        return ": set the variable before `loaderbench`"
    if " " in program:
        return ": give the command without quotes"
    return f": try `-- python {program}`" if program.endswith(".py") else ""


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps: give 1 or more")
    return int(text)


def _place(text: str) -> str:
    if not re.fullmatch(r".+:\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file and a line, such as train.py:42")
    return text
