"""loaderbench profile: whether a training script waits for its data."""

import argparse
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from loaderbench.errors import UsageError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loaderbench profile",
        usage="%(prog)s [-h] [--out DIR] [--steps N] [--try | --apply DIR[:N]] [--memory SIZE]\n"
        "                           [--loader FILE:LINE|FILE:FUNCTION] -- COMMAND…",
        description="Run a training script as it is, and say whether it waits for data, and what to change.",
        epilog="For example: loaderbench profile --try -- torchrun --nproc-per-node 2 train.py",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="for profile.json and the page; default: in results/")
    parser.add_argument("--steps", type=_positive, metavar="N", help="end the script after N training batches")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--try",
        dest="race",
        action="store_true",
        help="after 30 steps, or N, race settings and fixes on the script's dataset, and then end the script",
    )
    mode.add_argument("--apply", metavar="DIR[:N]", help="run the job with the first advice of that --try, or the Nth")
    parser.add_argument(
        "--memory", type=_megabytes, metavar="SIZE", help="the most that a fix keeps; default: half of what is free"
    )
    parser.add_argument(
        "--loader",
        type=_place,
        metavar="FILE:LINE|FILE:FUNCTION",
        help="the line that makes the training loader, if the wrong one is taken, or the function that makes batches",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")
    arguments = parser.parse_args(argv)
    if not (words := arguments.command[arguments.command[:1] == ["--"] :]):
        parser.error("give the command that trains, as in: loaderbench profile -- python train.py")
    if arguments.memory and not (arguments.race or arguments.apply):
        parser.error("--memory limits what a fix keeps, so it goes with --try or --apply")

    # Imported late, so that --help answers at once.
    from loaderbench.profile.recorder.function_loader import check_name
    from loaderbench.profile.run import backup_folder, publish, result_folder, run_command
    from loaderbench.profile.session.applying import ChosenAdvice, refusal
    from loaderbench.profile.session.collector import open_session
    from loaderbench.profile.session.command import title

    if not shutil.which(words[0]):
        shown = re.sub(r"([=\s]).*", r"\1…", words[0], flags=re.DOTALL)  # a value or an argument may be a secret
        raise UsageError(f"{shown!r} is not a program that can be run{_hint(words[0])}.")
    check_name(arguments.loader, words)
    chosen = arguments.apply and ChosenAdvice.named(arguments.apply, title(words))
    if chosen and arguments.out and arguments.out.expanduser().resolve() == chosen.folder.resolve():
        raise UsageError(f"--out would replace the advice in {chosen.folder}: name another folder.")
    out = result_folder(arguments.out)
    loader = arguments.loader or (chosen.profile.named_loader if chosen else None)
    options = arguments.steps, arguments.race, loader, backup_folder(out), arguments.memory, chosen or None
    with open_session(*options) as session:
        status = run_command(words, session)
        if chosen and not status and (reason := refusal(session.folder)):
            with suppress(OSError):
                out.rmdir()
            end = "It was stopped before it trained" if session.was_stopped else "It ran as it is"
            raise UsageError(f"{chosen.folder} is not for this job: {reason}. {end}. Run --try on it.")
        # The answer goes to the standard error, since the standard output is the script's.
        publish(session, out, lambda answer: print(f"\n{answer}", file=sys.stderr, flush=True), words, status)
    return status


def _megabytes(text: str) -> float:
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?", text.strip().upper())) or not float(size[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with its unit, such as 500MB or 16GB")
    return float(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1) / 1e6)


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
    if not re.fullmatch(r".+:(\d+|[^\W\d][\w.<>]*)", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a file and a line or a function, such as train.py:42 or train.py:get_batch"
        )
    return text
