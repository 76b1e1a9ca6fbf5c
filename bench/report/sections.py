"""What another command adds to a report. It is kept in the result folder, so that every later report has it too."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from loaderbench.report.figures.canvas import Chart
from loaderbench.report.figures.gallery import draw_figures
from loaderbench.report.palette import Palette
from loaderbench.results.folder import write_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SectionFigure:
    name: str  # of its files
    description: str
    svg: str


@dataclass(frozen=True)
class Section:
    title: str
    sentences: Sequence[str]  # plain text, a paragraph each
    figures: Sequence[SectionFigure]


def save_section(
    folder: Path, name: str, title: str, sentences: Sequence[str], charts: Mapping[str, Chart], palette: Palette
) -> None:
    """Replaces sections/NAME.json and figures/NAME-KEY.{png,svg}. The next `publish` of the folder shows them."""
    pictures = draw_figures({f"{name}-{key}": [chart] for key, chart in charts.items()}, palette, folder / "figures")
    for file in folder.glob(f"figures/{name}-*"):
        if file.stem not in {picture.name for picture in pictures}:
            file.unlink(missing_ok=True)
    figures = [SectionFigure(p.name, f"{p.chart.title}. {p.chart.fixed}.", p.svg.decode()) for p in pictures]
    write_json(folder / "sections" / f"{name}.json", asdict(Section(title, sentences, figures)))


def read_sections(sources: Sequence[Path]) -> Iterator[Section]:
    for folder in dict.fromkeys(source.resolve() for source in sources if source.is_dir()):
        for file in sorted(folder.glob("sections/*.json")):
            try:
                saved = json.loads(file.read_text(encoding="utf-8"))
                figures = [SectionFigure(f["name"], f["description"], str(f["svg"])) for f in saved["figures"]]
                yield Section(str(saved["title"]), [str(sentence) for sentence in saved["sentences"]], figures)
            except (ValueError, KeyError, TypeError):
                log.warning("%s is damaged and was left out: run the command that wrote it again.", file)
