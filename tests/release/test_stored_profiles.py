"""profile-1/profile.json was written by a release. Never write it anew: a new format gets its own."""

import dataclasses
import json
import typing
from pathlib import Path

from loaderbench.cli import compare
from loaderbench.profile.fields import SCHEMA_VERSION, Profile
from loaderbench.profile.fixes.plan import Fixes, Plan
from loaderbench.profile.session.applying import ChosenAdvice
from loaderbench.profile.stored import read_profile

FOLDER = Path(__file__).with_name("profile-1")
STORED = json.loads((FOLDER / "profile.json").read_text())


def lost(stored, kind):
    """The fields of a stored object that its class no longer has."""
    if isinstance(stored, list):
        return [name for each in stored for name in lost(each, kind)]
    owner = next(filter(dataclasses.is_dataclass, (kind, *typing.get_args(kind))), None)
    if not (owner and isinstance(stored, dict)):
        return []
    fields = typing.get_type_hints(owner)
    return [name for key, value in stored.items() for name in (lost(value, fields[key]) if key in fields else [key])]


def test_a_program_that_reads_a_releases_profile_finds_every_field_in_todays():
    assert (STORED["schema_version"], lost(STORED, Profile)) == (SCHEMA_VERSION, [])
    assert lost(STORED | {"loaders": [{"renamed": 1}]}, Profile) == ["renamed"]


def test_a_releases_profile_is_read_and_compared(capsys):
    profile = read_profile(FOLDER)
    assert (profile.worst.batches, profile.worst.timeline[0].wait_s) == (20, STORED["loaders"][0]["timeline"][0][2])
    assert compare.main([str(FOLDER), str(FOLDER), "--strict"]) == 0
    assert "Tie: training runs 1.00×" in capsys.readouterr().out


def test_a_releases_advice_can_still_be_applied():
    """profile-1-fixes is of the same format, with the plans that `--apply` reads."""
    folder = FOLDER.with_name("profile-1-fixes")
    assert lost(json.loads((folder / "profile.json").read_text()), Profile) == []
    plan = Plan.of(ChosenAdvice.named(f"{folder}:2", "python train.py").plan(None))
    assert (plan.fixes, plan.dataset["length"]) == (Fixes("transforms", kept_steps=1), "248")
