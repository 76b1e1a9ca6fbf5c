"""Quoting the user's source without its secrets, and finding the line that constructs a class."""

import ast
import io
import linecache
import os
import re
import tokenize
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from loaderbench.storage.secrets import scrub

_LONGEST_STRING, _LONGEST_LINE = 16, 200  # a key or a column's name is shorter, and a token or a URL longer
_SECRET_WORDS = re.compile(r"secret|passw|pwd|token\b|api_?key|access_?key|credential|auth\b|auth_|login", re.I)
_LONG_WORD = re.compile(r"\S{17,}")


def relative(text: str) -> str:
    """The text without the current folder in its path."""
    with suppress(OSError):  # the script has deleted that folder
        return text.replace(f"{Path.cwd()}{os.sep}", "", 1) if Path.cwd().name else text
    return text


def masked_lines(file: str) -> list[str]:
    """A file's lines, with … for long strings and for long words in comments. Empty if it cannot be read as Python.

    On a line that speaks of a secret, every string is left out.
    """
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    try:
        spans = list(_hidden_spans(lines))
    except (SyntaxError, tokenize.TokenError):
        return []
    lines = [line.rstrip("\r\n") for line in lines]
    for (first, begin), (last, end), replacement in reversed(spans):
        tail = lines[last - 1][end:]
        lines[first - 1 : last] = [lines[first - 1][:begin] + replacement, *[""] * (last - first)]
        lines[last - 1] += tail
    return [line[:_LONGEST_LINE] for line in scrub("\n".join(lines)).split("\n")] if lines else []


def _hidden_spans(lines: list[str]) -> Iterable[tuple[tuple[int, int], tuple[int, int], str]]:
    opened = []  # from Python 3.12 on, an f-string is several tokens
    for token in tokenize.generate_tokens(io.StringIO("".join(lines)).readline):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            opened.append(token.start)
        start = opened.pop() if kind.endswith("STRING_END") else token.start
        is_secret = kind.endswith(("STRING", "STRING_END", "COMMENT")) and _SECRET_WORDS.search(token.line)
        if kind == "COMMENT" and not opened:
            yield start, token.end, "# …" if is_secret else _LONG_WORD.sub("…", token.string)
        elif kind.endswith(("STRING", "STRING_END")) and not opened:
            is_long = start[0] != token.end[0] or token.end[1] - start[1] > _LONGEST_STRING + 2
            if is_long or is_secret:
                yield start, token.end, '"…"'


def place_of(class_name: str, files: Iterable[str]) -> tuple[str, int, str] | None:
    """The file, line and function that call a class of this name, if these files do so exactly once.

    Of several calls, those for validation are passed over, as far as the names around them tell.
    """
    found = [(file, *each) for file in dict.fromkeys(files) for each in _calls(class_name, file)]
    if found[1:]:
        found = [each for each in found if not re.search(r"(^|[\W_])(val|valid\w*|eval\w*|test)([\W_]|$)", each[3])]
    return found[0][:3] if len(found) == 1 else None


def _calls(class_name: str, file: str) -> list[tuple[int, str, str]]:
    """For each call its line, its function, and the names that it is assigned to or that it stands within."""
    found = []

    def visit(node: ast.AST, function: str, names: str) -> None:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            function, names = f"{function}.{node.name}".removeprefix("<module>."), f"{names} {node.name}"
        elif isinstance(node, ast.Assign):
            names += f" {ast.unparse(node.targets[0])}"
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == class_name:
            found.append((node.lineno, function, names))
        for child in ast.iter_child_nodes(node):
            visit(child, function, names)

    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        visit(ast.parse("".join(linecache.getlines(file))), "<module>", "")
    return found
