"""loaderbench compare: a gate against slow-downs."""

import argparse
from pathlib import Path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loaderbench compare",
        description="Compare the speeds of two runs. Exits with 1 if a configuration is really slower, or now fails.",
    )
    parser.add_argument("old", type=Path, metavar="OLD", help="a result folder or a trials.csv")
    parser.add_argument("new", type=Path, metavar="NEW", help="likewise")
    arguments = parser.parse_args(argv)

    # Imported late, so that --help answers at once.
    from loaderbench.report.changes import print_comparison
    from loaderbench.results.comparison import compare
    from loaderbench.results.grouping import configurations
    from loaderbench.results.load import read_results

    old, new = (configurations(read_results([path.expanduser()]).rows) for path in (arguments.old, arguments.new))
    comparison = compare(old, new)
    print_comparison(comparison)
    return 1 if comparison.slower or comparison.broken else 0
