"""Everything that is derived from trials: the tables, the figures and the report."""

import html
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from loaderbench.report.terminal import print_ranking
from loaderbench.results.load import load_results
from loaderbench.results.tables import write_tables


def publish(sources: Sequence[Path], out: Path) -> Path:
    write_tables(sources, out)
    with redirect_stdout(io.StringIO()) as text:
        print_ranking(load_results(out))
    (out / "report.html").write_text(f"<meta charset=utf-8><pre>{html.escape(text.getvalue())}</pre>", encoding="utf-8")
    return out / "report.html"
