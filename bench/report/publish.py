"""Everything that is derived from trials: the tables, the figures and the report."""

from collections.abc import Sequence
from pathlib import Path

from loaderbench.datasets.errors import UsageError
from loaderbench.report.figures.gallery import choose_charts, draw_figures
from loaderbench.report.page import write_pages
from loaderbench.report.palette import Palette
from loaderbench.report.ranking import rankings
from loaderbench.results.grouping import configurations
from loaderbench.results.load import Results, read_results
from loaderbench.results.naming import Names
from loaderbench.results.tables import save_tables


def publish(sources: Sequence[Path], out: Path) -> Path:
    """Returns the report's path. Each file appears whole or not at all."""
    return publish_results(read_results(sources), out)


def publish_results(results: Results, out: Path) -> Path:
    found = configurations(results.rows)
    names, palette = Names(found), Palette(configuration.loader for configuration in found)
    ranked = rankings(found, names)
    charts, more = choose_charts(results, found, ranked, names)
    try:
        save_tables(results, found, out)
        figures = {"pictures": draw_figures(charts, palette, out / "figures"), "palette": palette, "more": more}
        write_pages(results, found, ranked, names, figures, out)
    except OSError as error:
        raise UsageError(f"Cannot write the report into {out} ({error.strerror}): choose another --out.") from None
    return out / "report.html"
