"""A program written against a release keeps working. public_names.txt loses a line only with an upgrade step."""

import dataclasses
import inspect
import re
from contextlib import suppress
from pathlib import Path

import loaderbench
from loaderbench import adapters, conformance
from loaderbench.cli.main import COMMANDS, run_command
from loaderbench.config.groups import GROUPS, Groups
from loaderbench.config.schema import CHOICES
from loaderbench.diagnose.ablation import Diagnosis
from loaderbench.results.columns import COLUMNS
from loaderbench.tune.tuning import Budget

PROMISED = Path(__file__).with_name("public_names.txt")
ADAPTER_CODE = re.findall(r"`+([^`]+)`+", (Path(__file__).parents[2] / "docs" / "adapters.md").read_text())


def python_names():
    for module in (loaderbench, adapters, conformance):
        for name in module.__all__:
            value, prefix = getattr(module, name), f"{module.__name__}.{name}"
            yield prefix
            if dataclasses.is_dataclass(value):
                yield from (f"{prefix}.{field.name}" for field in dataclasses.fields(value))
            elif inspect.isfunction(value):
                for place, (name, each) in enumerate(inspect.signature(value).parameters.items()):
                    yield f"{prefix}({name}{'=' * (each.default is not each.empty)})" + (
                        "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
                    )
            if inspect.isclass(value):
                yield from (f"{prefix}.{member}" for member in vars(value) if not member.startswith("_"))


def is_in_the_manual(name):
    """An adapter's author is promised what docs/adapters.md shows in code."""
    member = re.sub(r"\(.*", "", name).rpartition(".")[2]
    return any(re.search(rf"\b{member}\b", code) for code in ADAPTER_CODE)


def keys():
    groups = Groups()
    yield from groups.defaults
    yield from (f"{key}={value}" for key, values in CHOICES.items() for value in values)
    yield from (f"experiment={name}" for name in groups.options("experiment"))
    yield from (f"tune.{field.name}" for field in dataclasses.fields(Budget))
    for group in GROUPS:
        for option in groups.options(group):
            yield f"{group}={option}"
            yield from (f"{group}={option} {group}.{knob}" for knob in groups.knobs(group, option))


def commands(capsys):
    for name in COMMANDS:
        with suppress(SystemExit):
            run_command(name, ["--help"])
        yield from (
            f"loaderbench {name} {option}" for option in re.findall(r"(?:\[|\| )(--?[\w-]+)", capsys.readouterr().out)
        )


def test_every_promised_name_is_there_and_every_public_one_is_promised(capsys):
    columns = [f"trials.csv {name} {kind.__name__}" for name, kind in COLUMNS.items()]
    diagnosis = [f"diagnosis.json {field.name}" for field in dataclasses.fields(Diagnosis)]
    present = {*python_names(), *keys(), *commands(capsys), *columns, *diagnosis}
    promised = set(PROMISED.read_text().splitlines())
    assert not promised - present, "Gone, which breaks users' programs"
    shown = {name for name in present if not name.startswith("loaderbench.adapters.") or is_in_the_manual(name)}
    assert not shown - promised, f"New: add them to {PROMISED.name} if they are meant to stay"
    assert not promised - shown, "Promised, but not in the manual"
