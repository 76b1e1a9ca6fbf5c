"""The closing table of a sweep."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd

from loaderbench.report.notices import audit, cautions, problems, tally
from loaderbench.report.numbers import amount, bounds
from loaderbench.report.ranking import Ranking, rankings
from loaderbench.results.grouping import Configuration, configurations, group
from loaderbench.results.load import Row, rows_of
from loaderbench.results.naming import Names, counted

_FULL_ROWS = 40  # in a longer answer, all tables but the first keep three rows
_MOST = 20  # workloads, causes or warnings; the report has the rest


def print_ranking(trials: pd.DataFrame) -> None:
    show(ranking_text(rows_of(trials)))


def ranking_text(rows: Sequence[Row]) -> str:
    found = configurations(rows)
    names = Names(found)
    blocks = [*_rankings(rankings(found, names)), _audit(found, names), _problems(found), _cautions(found)]
    return "\n\n".join("\n".join(block) for block in [*blocks, [tally(found)]] if block)


def show(text: str) -> None:
    """Print users' text without letting it steer the terminal, or fail on one that lacks a character."""
    text = "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    if "utf" not in encoding.lower():
        text = text.translate(str.maketrans("×–−", "x--"))
    try:
        print(text.encode(encoding, errors="replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `head`: the exit status must still be the command's own
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def wrapped(text: str, indent: str = "", hanging: str = "") -> list[str]:
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 60), 100)
    return textwrap.wrap(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def aligned(rows: Sequence[Sequence[str]], right: Sequence[int]) -> list[str]:
    """Columns without borders. An empty one is left out, and the last one wraps."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        padded = [cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(cells)]
        start = "  " + "".join(f"{cell}  " for cell in padded if cell)
        first, *more = wrapped(last, " " * min(len(start), 56)) or [""]
        lines += [(start + first.lstrip()).rstrip(), *more]
    return lines


def _rankings(ranked: Sequence[Ranking]) -> Iterator[list[str]]:
    brief = sum(len(ranking.entries) for ranking in ranked) > _FULL_ROWS
    for number, ranking in enumerate(ranked[:_MOST]):
        yield _table(ranking, 3 if brief and number else _MOST)
    if len(ranked) > _MOST:
        yield [f"The report has {counted(len(ranked) - _MOST, 'more workload')}."]
    if ranked:
        entries = [entry for ranking in ranked for entry in ranking.entries]
        repeated = any(entry.speed.count > 1 for entry in entries)
        legend = "Samples a second" + (": geometric means, with 95% intervals." if repeated else ", from one repeat.")
        if any(entry.place != number for ranking in ranked for number, entry in enumerate(ranking.entries, start=1)):
            legend += " = marks a shared place."
        if any(entry.tried > 1 for entry in entries):
            legend += " Each loader is shown at the fastest of its settings."
        yield wrapped(legend)


def _table(ranking: Ranking, most: int) -> list[str]:
    count = most if len(ranking.entries) > most + 1 else most + 1
    rows = []
    for number, entry in enumerate(ranking.entries[:count], start=1):
        interval = entry.speed.interval
        place = str(number) if entry.place == number else "="
        relative = f"{entry.to_fastest.value:.2f}×" if number > 1 else ""
        speed = f"{amount(interval.value)}/s"
        rows.append([place, entry.name, speed, bounds(interval), relative, ranking.verdict(entry), entry.settings])
    lines = [*wrapped(ranking.title), *aligned(rows, right=(0, 2, 3, 4))]
    if rest := ranking.entries[count:]:
        if rest[0].name == ranking.entries[0].name:
            lines += wrapped(f"and {len(rest)} more settings, down to {rest[-1].to_fastest.value:.2f}×", "     ")
        else:
            lines += wrapped("then " + ", ".join(f"{e.name} {e.to_fastest.value:.2f}×" for e in rest), "     ")
    return lines + wrapped(f"{ranking.doubt} {ranking.caveat}".strip(), "     ")


def _audit(found: Sequence[Configuration], names: Names) -> list[str]:
    answers = audit(found, names)
    return ["Audit", *aligned(answers, right=())] if answers else []


def _problems(found: Sequence[Configuration]) -> list[str]:
    causes = list(group(problems(found), lambda problem: (problem.status, problem.cause)).items())
    lines = []
    for (status, cause), alike in causes[:_MOST]:
        count = counted(sum(len(problem.trials) for problem in alike), "trial")
        loaders = ", ".join(problem.loader for problem in alike)
        lines += wrapped(f"{status}, {loaders} ({count}): {textwrap.shorten(cause, 600)}", "  ", "    ")
    return ["Not ok", *lines, *_left_out(len(causes))] if lines else []


def _cautions(found: Sequence[Configuration]) -> list[str]:
    listed = cautions(found)
    lines = [line for caution in listed[:_MOST] for line in wrapped(f"{caution.text} ({caution.scope})", "  ", "    ")]
    return ["Warnings", *lines, *_left_out(len(listed))] if lines else []


def _left_out(count: int) -> list[str]:
    return [f"  and {count - _MOST:,} more, in the report"] if count > _MOST else []
