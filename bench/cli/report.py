"""loaderbench report: figures and a page from results that exist."""

import argparse
from pathlib import Path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="loaderbench report", description="Write tables, figures, report.html and report.md from earlier results."
    )
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS", help="result folders or trials.csv files")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: the result folder if there is just one, else results/report"
    )
    arguments = parser.parse_args(argv)
    sources = [source.expanduser() for source in arguments.results]
    default = sources[0] if len(sources) == 1 and sources[0].is_dir() else Path("results/report")
    return _report(sources, (arguments.out or default).expanduser())


def _report(sources: list[Path], out: Path) -> int:
    # Imported late, so that --help answers at once.
    from loaderbench.errors import UsageError
    from loaderbench.report.overview import Overview
    from loaderbench.report.page import publish
    from loaderbench.report.terminal import answer_text, show
    from loaderbench.results.load import read_results

    results = read_results(sources)
    if not results.rows:
        raise UsageError(f"There is no trial in {', '.join(map(str, sources))}: run some first.")
    overview = Overview.of(results)
    show(answer_text(overview))  # first, since the figures take seconds
    show(f"Report: {publish(overview, out)}")
    return 0
