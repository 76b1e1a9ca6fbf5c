"""report.html and report.md, with the tables and figures that they show."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from loaderbench.errors import UsageError
from loaderbench.formatting import amount, bounds, counted, times
from loaderbench.report import overview as notices
from loaderbench.report.figures.by_loader import ranked_speeds
from loaderbench.report.figures.gallery import HEADLINE, choose_charts, draw_figures
from loaderbench.report.overview import TEXT_COLUMNS, Overview, variations
from loaderbench.report.palette import Palette, palette_key
from loaderbench.report.paper import findings
from loaderbench.report.ranking import save_rankings
from loaderbench.report.sections import copy_figures
from loaderbench.results.folder import replacing, write_json
from loaderbench.results.grouping import Configuration, group
from loaderbench.results.load import Results
from loaderbench.results.tables import save_tables


def write_pages(overview: Overview, figures: Mapping[str, Any], out: Path) -> None:
    """`figures` holds the `ranking`'s, the `slides`, the other `pictures`, their `palette`, and if there are `more`."""
    results, found, names, opening = overview.results, overview.found, overview.names, overview.opening
    days = sorted({row["started_at"].replace("T", " ").split(" ")[0] for row in results.rows if "started_at" in row})
    context = {
        "question": _question(overview),
        "opening": opening,
        "decision": None if opening else overview.decision,
        "text_columns": TEXT_COLUMNS,
        "rankings": overview.rankings,
        "variations": variations(overview),
        "is_paired": overview.is_paired,
        "is_overruled": any(ranking.is_overruled for ranking in overview.rankings),
        "configurations": found,
        "names": names,
        "figures": figures,
        "sections": [section for section in overview.sections if section not in opening],
        "tally": notices.tally(found),
        "dates": " to ".join(dict.fromkeys([*days[:1], *days[-1:]])),
        "audit": notices.audit(found, names),
        "gains": overview.gains,
        "safety": overview.safety,
        "problems": notices.problems(found),
        "cautions": notices.cautions(found),
        "findings": findings(found, overview.cores),
        "machines": _machines(results, found),
        "commands": results.commands,
    }
    environment = template_environment()
    for name in ("report.html", "report.md"):
        with replacing(out / name) as temporary:
            temporary.write_text(environment.get_template(name).render(context), encoding="utf-8", errors="replace")


def _question(overview: Overview) -> str:
    if overview.opening:
        return " ".join(dict.fromkeys(section.question for section in overview.opening))
    if overview.decision:
        return overview.decision.question
    is_verified = any(each.keys["command"] == "verify" for each in overview.found)
    return "Is the data right?" if is_verified else "Which loader should I take?"


def template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("loaderbench.report"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "amount": amount,
        "bounds": bounds,
        "times": times,
        "counted": counted,
        "palette_key": palette_key,
        "base64": lambda data: base64.b64encode(data).decode(),
        "md": _markdown_text,
    }
    return environment


def _markdown_text(text: str) -> str:
    """One line that neither Markdown nor GitHub takes for markup. The word joiner keeps @name from being a mention."""
    return re.sub(r"([\\`*_\[\]<>|$~&#])", r"\\\1", " ".join(text.split())).replace("@", "@\u2060")


def _machines(results: Results, found: Sequence[Configuration]) -> dict[str, dict[str, str]]:
    described = {}
    for machine_id, own in group(found, lambda each: each.keys.get("machine_id", "unknown")).items():
        facts = {"Hardware": "not recorded: a trials.csv holds only the machine's id"}
        if machine := results.machines.get(machine_id):
            gpus = [f"{len(alike)} × {name}" for name, alike in group(machine.get("gpus", []), str).items()]
            size = [counted(machine.get("usable_cores", 0), "usable core"), f"{machine.get('memory_gb')} GB"]
            facts["Hardware"] = ", ".join([machine.get("cpu", "unknown CPU"), *size, *(gpus or ["no GPU"])])
            facts["System"] = f"{machine.get('system')}, {machine.get('architecture')}, Python {machine.get('python')}"
            facts["Packages"] = ", ".join(f"{name} {version}" for name, version in machine.get("versions", {}).items())
        versions = {f"{each.loader} {each.keys['loader_version']}" for each in own if "loader_version" in each.keys}
        described[machine_id] = facts | ({"Loaders": ", ".join(sorted(versions))} if versions else {})
    return described


def publish(overview: Overview, out: Path) -> Path:
    """Returns the report's path. Each file appears whole or not at all."""
    results, found, ranked = overview.results, overview.found, overview.rankings
    palette, folder = Palette(map(palette_key, found)), out / "figures"
    charts, more = choose_charts(results, found, ranked, overview.names)
    if any(section.name == "tune" for section in overview.opening):
        charts, more = {kind: [] for kind in charts}, False  # the search's single trials would name other winners
    main = [ranked_speeds(ranking) for ranking in ranked[:1] if ranking.entries[1:] and not overview.opening]
    try:
        save_tables(results, overview.long_runs, found, out)
        save_rankings(ranked, out / "ranking.csv")
        if overview.decision and not overview.opening:
            write_json(out / "decision.json", overview.decision.as_json())
        else:
            (out / "decision.json").unlink(missing_ok=True)  # another report's would be taken for this one's
        copy_figures(overview.opening, folder)
        pictures = draw_figures({"ranking": main, **charts}, palette, folder)
        rest = pictures[len(main) :]
        slides = [] if overview.opening else [picture for picture in rest if picture.name in HEADLINE]
        figures = {"ranking": pictures[: len(main)], "slides": slides, "palette": palette, "more": more}
        write_pages(overview, figures | {"pictures": [picture for picture in rest if picture not in slides]}, out)
    except OSError as error:
        raise UsageError(f"Cannot write the report into {out} ({error.strerror}): choose another --out.") from None
    return out / "report.html"
