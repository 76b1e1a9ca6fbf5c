"""What a profile keeps of its command. Arguments may hold secrets in any form, so none is kept."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from loaderbench.storage.secrets import MASK, scrub

_SCRIPTS = (".py", ".sh", ".ipynb")


def title(words: Sequence[str]) -> str:
    """The program and its script, such as `torchrun train.py`."""
    if not words:
        return ""
    program = Path(words[0]).name
    if program.startswith("python") and list(words[1:2]) == ["-m"]:
        return " ".join([program, *words[1:3]])
    scripts = (word for word in words[1:] if word.endswith(_SCRIPTS) and os.path.isfile(word))  # noqa: PTH113 (any length)
    return " ".join([program, *[Path(script).name for script in scripts][:1]])


def without_arguments(text: str, words: Sequence[str], shortest: int = 6) -> str:
    """The script's own text, such as an error or a file's name, with the command's arguments masked.

    Args:
        text: What may quote an argument.
        words: The command. Those that name a file or a folder are left as they are.
        shortest: Masking shorter ones would riddle ordinary words.
    """
    values = {part for word in words[1:] for part in re.split(r"""[\s=,"']+""", word) if len(part) >= shortest}
    values |= {word for word in words[1:] if re.fullmatch(r"\S+=\S{4,}", word)}  # as Hydra names a run's folder
    for value in sorted(values, key=len, reverse=True):
        if not (value.startswith("--") or os.path.lexists(value)):
            text = text.replace(value, MASK)
    return scrub(text)
