"""The answer in the terminal, at the end of a sweep and of `report`."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

from loaderbench.console import tabulated
from loaderbench.formatting import amount, bounds, counted, factor, printable, times
from loaderbench.report.decision import Decision
from loaderbench.report.overview import TEXT_COLUMNS, Overview, Variation, audit, cautions, problems, tally, variations
from loaderbench.report.ranking import Ranking
from loaderbench.results.grouping import BY_STORAGE, Configuration, group
from loaderbench.results.naming import ConfigNames

_MOST = 20  # entries, workloads, causes or warnings; the report has the rest
_EIGHTHS = " ▏▎▍▌▋▊▉"
_SHORTEST_BAR, _LONGEST_BAR = 8, 30  # the room for the fastest, in letters
_NARROWEST_COLUMN = 24
_FEWEST_COLUMNS = 3


def decision_text(overview: Overview) -> str:
    """The three lines alone, for a sweep that goes on: it is too early to tell which axis should head them."""
    decision = overview.decide(axis=None)
    return "\n".join(_decision(decision)) if decision else ""


def ranking_text(overview: Overview) -> str:
    """The decision, and the least that bears it out. The page has the rest."""
    if not (decision := overview.decision):
        return _with_notices([], overview)
    main = overview.rankings[0]
    remedy = f"The first place is open: {main.remedy}." if main.remedy else ""
    ranking = [*_chart(main), *wrapped(f"{main.caveat} {remedy}".strip(), "  ")]
    costs = _table(decision.costs_table) if decision.ranking.entries[1:] else []
    storage = _table(rows) if len(rows := decision.storage_table(only_remote=True)) > 2 else []  # one is in the lines
    evidence = [storage, costs, ranking] if decision.axis is BY_STORAGE else [ranking, costs, storage]
    along_axes = [line for finding in decision.further_findings for line in wrapped(finding.sentence, hanging="  ")]
    further = _further(_unsaid(variations(overview), decision))
    return _with_notices([_decision(decision), *evidence, along_axes, _gains(overview), further], overview)


def answer_text(overview: Overview) -> str:
    """The diagnosis or the outcome of tuning, if the results have one, and else the decision."""
    sections = [
        [section.title] * (len(overview.opening) > 1)
        + [line for text in section.sentences for line in wrapped(text)]
        + (["", section.code] if section.code else [])
        for section in overview.opening
    ]
    return _with_notices(sections, overview) if sections else ranking_text(overview)


def show(text: str) -> None:
    """Print users' text without letting it steer the terminal, or fail on one that lacks a character."""
    text, encoding = printable(text), sys.stdout.encoding or "utf-8"
    if "utf" not in encoding.lower():
        text = text.translate(str.maketrans(f"×–−█{_EIGHTHS}", "x--#" + " " * len(_EIGHTHS)))
    try:
        print(text.encode(encoding, errors="replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `head`: the exit status must still be the command's own
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def wrapped(text: str, indent: str = "", hanging: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _width(),
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def aligned(rows: Sequence[Sequence[str]], right: Sequence[int]) -> list[str]:
    """Columns without borders. An empty one is left out, and the last one wraps, or moves to a line of its own."""
    lines = []
    for cells, (*_, last) in zip(tabulated([row[:-1] for row in rows], right), rows, strict=True):
        start = f"  {cells}  "
        if _width() - len(start) >= min(len(last), _NARROWEST_COLUMN):
            first, *more = wrapped(last, " " * len(start)) or [""]
        else:
            first, more = "", wrapped(last, " " * 7)
        lines += [(start + first.lstrip()).rstrip(), *more]
    return lines


def _width() -> int:
    return min(max(shutil.get_terminal_size((100, 24)).columns, 60), 100)


def _with_notices(blocks: Sequence[Sequence[str]], overview: Overview) -> str:
    found = overview.found
    notices = [_audit(found, overview.names), _safety(overview), _problems(found), _cautions(found), [tally(found)]]
    return "\n\n".join("\n".join(block) for block in [*blocks, *notices] if block)


def _decision(decision: Decision) -> list[str]:
    return [line for text in decision.lines for line in wrapped(text, hanging="  ")]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first row holds the headings. Columns are dropped from the right until the table fits the terminal."""
    if not rows:
        return []
    numbers = [at for at, heading in enumerate(rows[0]) if heading not in TEXT_COLUMNS]
    for count in range(len(rows[0]), 0, -1):
        lines = [f"  {line}".rstrip() for line in tabulated([row[:count] for row in rows[: _MOST + 1]], numbers)]
        if count <= _FEWEST_COLUMNS or max(map(len, lines)) <= _width():
            break
    return [*lines, *_left_out(len(rows) - 1)]


def _unsaid(further: Sequence[Variation], decision: Decision) -> list[Variation]:
    """The workloads that the decision does not cover, and those where something needs saying."""
    along_axes = {each for finding in decision.findings for each in finding.covers}

    def is_said(variation: Variation) -> bool:
        is_of_storage = any(storage.ranking is variation.ranking for storage in decision.storages)
        return is_of_storage or not (variation.upset or along_axes.isdisjoint(variation.ranking.candidates))

    return [each for each in further if each.caveat or not is_said(each)]


def _chart(ranking: Ranking) -> list[str]:
    first, *rest = ranking.entries
    if not rest:
        spread = bounds(first.speed.interval)
        return wrapped(f"{ranking.title}: " + (f"95% interval {spread} {ranking.unit}/s." if spread else "one repeat."))
    shown = ranking.entries[:_MOST]
    rows = list(_rows(ranking, with_intervals=True))
    if _room(rows) < _SHORTEST_BAR:
        rows = list(_rows(ranking, with_intervals=False))
    letters = min(max(_room(rows), _SHORTEST_BAR), _LONGEST_BAR)
    for row, entry in zip(rows, shown, strict=True):
        whole, eighths = divmod(max(round(8 * letters * ranking.bar_length(entry)), 1), 8)
        row.insert(2, "█" * whole + _EIGHTHS[eighths].strip())

    ending = " with its 95% interval." if "(" in rows[1][4] else "."
    notes = [f"{ranking.unit.capitalize()} a second, and the ratio to the first{ending}"]
    if any(entry.place != number for number, entry in enumerate(shown, start=1)):
        notes.append("= marks a shared place.")
    if any(entry.tried > 1 for entry in shown):
        notes.append("Each loader is at the fastest of its settings.")
    table = [*aligned(rows, right=(0, 3)), *_left_out(len(ranking.entries))]
    return [*wrapped(ranking.held_fixed), *table, *wrapped(" ".join(notes), "  ")]


def _rows(ranking: Ranking, with_intervals: bool) -> Iterator[list[str]]:
    for number, entry in enumerate(ranking.entries[:_MOST], start=1):
        ratio = times(entry.to_fastest) if with_intervals else f"{factor(entry.to_fastest.value)}×"
        yield [
            str(number) if entry.place == number else "=",
            entry.name,
            f"{amount(entry.speed.interval.value)}/s",
            ratio if number > 1 else "",
            ranking.verdict(entry),
            ", ".join(filter(None, [entry.basis, ranking.own_settings(entry)])),
        ]


def _room(rows: Sequence[Sequence[str]]) -> int:
    """The width that is left on a line beside these columns."""
    return _width() - 4 - len(tabulated(rows)[0])


def _gains(overview: Overview) -> list[str]:
    return ["What the pipeline's optimisations gain", *_table(rows)] if (rows := overview.gains) else []


def _further(further: Sequence[Variation]) -> list[str]:
    lines = []
    for each in further[:_MOST]:
        outcome = f"{each.upset}: {each.outcome}" if each.upset else each.outcome
        outcome = f"{outcome} {each.caveat}".strip()
        line = wrapped(f"{each.title}: {outcome}", "  ")
        lines += [*wrapped(f"{each.title}:", "  ", "  "), *wrapped(outcome, "    ")] if line[1:] else line
    return ["Other workloads, by what differs", *lines, *_left_out(len(further))] if lines else []


def _audit(found: Sequence[Configuration], names: ConfigNames) -> list[str]:
    answers = audit(found, names)
    return ["Audit", *aligned(answers, right=())] if answers else []


def _safety(overview: Overview) -> list[str]:
    """Only where `verify` was run: a plain ranking stays short."""
    if not any(each.keys["command"] == "verify" for each in overview.found) or not (rows := overview.safety):
        return []
    return ["Is it safe to train with?", *_table(rows)]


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
