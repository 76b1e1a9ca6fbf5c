"""Reports made in this process."""

from loaderbench.report import page
from loaderbench.report.overview import Overview
from loaderbench.report.terminal import ranking_text, show
from loaderbench.results.load import Results, filled, read_results


def publish(sources, out):
    return page.publish(Overview.of(read_results(sources)), out)


def print_ranking(rows):
    show(ranking_text(Overview.of(Results([], list(map(filled, rows))))))
