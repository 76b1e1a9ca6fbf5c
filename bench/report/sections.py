"""What another command adds to a report. It is kept in the result folder, so that every later report has it too."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.report.palette import Palette
from loaderbench.results.folder import replacing, write_json

if TYPE_CHECKING:
    from loaderbench.report.figures.canvas import Chart

log = logging.getLogger(__name__)

_QUESTIONS = {"diagnose": "What is the bottleneck?", "tune": "Which settings are fastest?"}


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
    folder: Path
    name: str  # of the command that wrote it
    code: str = ""  # Python, to be shown as it is

    @property
    def question(self) -> str:
        """The report's title, if the section's command also ran the folder's trials."""
        return _QUESTIONS.get(self.name, "")


def save_section(
    folder: Path,
    name: str,
    title: str,
    sentences: Sequence[str],
    charts: Mapping[str, "Chart"],
    palette: Palette,
    code: str = "",
) -> None:
    """Replaces sections/NAME.json and figures/NAME-KEY.{png,svg}. The next `publish` of the folder shows them."""
    from loaderbench.report.figures.gallery import draw_figures  # late, so that the terminal needs no matplotlib

    pictures = draw_figures({f"{name}-{key}": [chart] for key, chart in charts.items()}, palette, folder / "figures")
    for file in folder.glob(f"figures/{name}-*"):
        if file.stem not in {picture.name for picture in pictures}:
            file.unlink(missing_ok=True)
    figures = [asdict(SectionFigure(p.name, f"{p.chart.title}. {p.chart.fixed}.", p.svg.decode())) for p in pictures]
    saved = {"title": title, "sentences": sentences, "figures": figures, "code": code}
    write_json(folder / "sections" / f"{name}.json", saved)


def read_sections(sources: Sequence[Path]) -> Iterator[Section]:
    folders = list(dict.fromkeys(source.resolve() for source in sources if source.is_dir()))
    for number, folder in enumerate(folders, start=1):
        whose, suffix = (f" ({folder.name})", f"_{number}") if folders[1:] else ("", "")
        for file in sorted(folder.glob("sections/*.json")):
            try:
                saved = json.loads(file.read_text(encoding="utf-8"))
                figures = [
                    SectionFigure(re.sub(r"[^\w-]", "_", f["name"]) + suffix, str(f["description"]), str(f["svg"]))
                    for f in saved["figures"]
                ]
                sentences = [str(sentence) for sentence in saved["sentences"]]
                yield Section(
                    f"{saved['title']}{whose}", sentences, figures, folder, file.stem, str(saved.get("code", ""))
                )
            except (ValueError, KeyError, TypeError):
                log.warning("%s is damaged and was left out: run the command that wrote it again.", file)


def copy_figures(sections: Sequence[Section], folder: Path) -> None:
    """report.md links to them, wherever it is written."""
    for figure in (figure for section in sections for figure in section.figures):
        with replacing(folder / f"{figure.name}.svg") as temporary:
            temporary.write_text(figure.svg, encoding="utf-8", errors="replace")
