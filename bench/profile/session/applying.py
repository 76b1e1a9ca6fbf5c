"""`--apply`, from outside: which advice is meant, and what the script's processes have made of it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loaderbench.errors import UsageError
from loaderbench.formatting import counted, listed
from loaderbench.profile.fields import Advice, Profile
from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.applying import MESSAGES, STATUS
from loaderbench.profile.stored import read_profile


@dataclass(frozen=True)
class ChosenAdvice:
    folder: Path
    profile: Profile
    advice: Advice

    @classmethod
    def named(cls, name: str, command: str) -> "ChosenAdvice":
        """Refuses what cannot be applied, before the job starts.

        Args:
            name: DIR or DIR:N, as it was typed.
            command: The job's program and script, as in a profile.
        """
        numbered = None if Path(name).expanduser().exists() else re.fullmatch(r"(.+):(\d+)", name)
        folder = Path(numbered[1] if numbered else name).expanduser()
        profile = read_profile(folder)
        offered = profile.offered
        if not (offered if numbered else profile.advice):
            only = f" but one that changes the data: to take that, give {folder}:1" if offered else ""
            raise UsageError(f"{folder} has no advice{only if profile.race else ', since no race of --try was run'}.")
        number = int(numbered[2]) if numbered else 1
        if not 1 <= number <= len(offered):
            raise UsageError(
                f"{folder} has {counted(len(offered), 'piece')} of advice, counted from 1, and no {number}."
            )
        if _script(command) != _script(profile.command):
            raise UsageError(
                f"{folder} is a profile of `{profile.command}`, not of `{command}`: run --try on this one."
            )
        if not offered[number - 1].plan:
            raise UsageError(f"{folder} does not say how to apply its advice: run --try again.")
        return cls(folder, profile, offered[number - 1])

    def plan(self, memory_mb: float | None) -> dict[str, Any]:
        return (self.advice.plan or {}) | ({"memory_mb": memory_mb} if memory_mb else {})


def _script(command: str) -> str:
    """It may be started by another Python, or by a launcher."""
    return command.split()[-1]


def refusal(scratch: Path) -> str | None:
    """Why the advice was not applied, or None if it was."""
    statuses = [channel.read(file) for file in scratch.glob(f"*.{STATUS}")]
    if [] in statuses:
        return None
    if not statuses:
        return "the script made no such DataLoader"
    return f"its dataset differs from the profiled one in its {listed(min(statuses, key=len))}"


def messages(scratch: Path) -> list[str]:
    """What the fixes gave up while the job ran."""
    file = scratch / MESSAGES
    return list(dict.fromkeys(file.read_text(encoding="utf-8").splitlines())) if file.exists() else []
