"""loaderbench compare: a gate against slow-downs."""

import argparse
import re
from pathlib import Path

from loaderbench.errors import UsageError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loaderbench compare",
        description="Compare the speeds of two runs, or two profiles. Exits with 1 if NEW is really slower, or fails.",
    )
    parser.add_argument("old", type=Path, metavar="OLD", help="a result folder, a trials.csv, or a profile")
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
    from loaderbench.profile.stored import is_profile

    old, new = arguments.old.expanduser(), arguments.new.expanduser()
    if is_profile(old) != is_profile(new):
        profile, other = (old, new) if is_profile(old) else (new, old)
        what = "is not" if other.exists() else "does not exist"
        raise UsageError(f"{profile} is a profile, and {other} {what}: give two profiles, or two result folders.")
    passes = (_compare_profiles if is_profile(old) else _compare_results)(old, new, arguments)
    return 0 if passes else 1


def _compare_profiles(old: Path, new: Path, arguments: argparse.Namespace) -> bool:
    from loaderbench.profile.analysis.comparison import compare_profiles, print_profile_comparison, print_profile_json
    from loaderbench.profile.stored import read_profile

    comparison = compare_profiles(read_profile(old), read_profile(new), arguments.threshold)
    (print_profile_json if arguments.json else print_profile_comparison)(comparison, arguments.strict)
    return comparison.passes(arguments.strict)


def _compare_results(old_path: Path, new_path: Path, arguments: argparse.Namespace) -> bool:
    from loaderbench.report.comparison import (
        closest_differences,
        compare,
        nothing_to_compare,
        print_comparison,
        print_json,
    )
    from loaderbench.results.grouping import configurations
    from loaderbench.results.load import read_long_runs, read_results

    old, new = (configurations(read_results(side).rows, read_long_runs(side)) for side in ([old_path], [new_path]))
    comparison = compare(old, new, arguments.threshold)
    if not comparison.changes and not comparison.broken:
        raise nothing_to_compare(comparison, closest_differences(old, new))
    (print_json if arguments.json else print_comparison)(comparison, arguments.strict)
    return comparison.passes(arguments.strict)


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
