"""loaderbench compare: a gate against slow-downs."""

import argparse
import re
from pathlib import Path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loaderbench compare",
        description="Compare the speeds of two runs. Exits with 1 if a configuration is really slower, or now fails.",
    )
    parser.add_argument("old", type=Path, metavar="OLD", help="a result folder or a trials.csv")
    parser.add_argument("new", type=Path, metavar="NEW", help="likewise")
    parser.add_argument(
        "--threshold",
        type=_share,
        metavar="SHARE",
        help="how much speed must be lost to count, such as 10%% or 0.1; default: about 5%%",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also fail where such a slow-down cannot be ruled out, or a configuration cannot be compared",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    arguments = parser.parse_args(argv)

    # Imported late, so that --help answers at once.
    from loaderbench.report.comparison import (
        closest_differences,
        compare,
        nothing_to_compare,
        print_comparison,
        print_json,
    )
    from loaderbench.results.grouping import configurations
    from loaderbench.results.load import read_long_runs, read_results

    sides = ([path.expanduser()] for path in (arguments.old, arguments.new))
    old, new = (configurations(read_results(side).rows, read_long_runs(side)) for side in sides)
    comparison = compare(old, new, arguments.threshold)
    if not comparison.changes and not comparison.broken:
        raise nothing_to_compare(comparison, closest_differences(old, new))
    (print_json if arguments.json else print_comparison)(comparison, arguments.strict)
    return 0 if comparison.passes(arguments.strict) else 1


def _share(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(%?)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a share of the speed: write it like 10% or 0.1")
    number, percent = float(match[1]), match[2]
    if not percent and 1 <= number < 100:
        raise argparse.ArgumentTypeError(
            f"{text!r} is ambiguous: for a percentage write {number:g}% or {number / 100:g}"
        )
    if number >= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is more speed than can be lost: give less than 100%")
    return number / 100 if percent else number
