"""Advice names the option or the library's argument that really feeds a setting, and no other."""

import json
import multiprocessing
import runpy
import sys
from pathlib import Path

import pytest

from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.hooks import Recorder
from loaderbench.profile.session.collector import open_session
from loaderbench.profile.spelling import can_set, spelled

START = """import argparse, dataclasses, os
from torch.utils.data import DataLoader
parser = argparse.ArgumentParser()
parser.add_argument("-j", "--workers", type=int, default=0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--token")
parser.add_argument("--pin", action="store_true")
parser.add_argument("--order", action=argparse.BooleanOptionalAction, default=True)
args = parser.parse_args()
data = range(4)
"""
LIBRARY = """from torch.utils.data import DataLoader
def create_loader(data, size=1, threads=0):
    options = dict(num_workers=threads, pin_memory=False)
    options.update(batch_size=size)
    options["shuffle"] = True
    return DataLoader(data, **options)
"""


@pytest.fixture
def facts_of(tmp_path, monkeypatch):
    """Runs a script that makes `loader`, with a secret on its command line, and returns that loader's facts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", "hunter2"])
    monkeypatch.setattr(multiprocessing.current_process(), "_config", dict(multiprocessing.current_process()._config))
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "vision.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(packages)
    monkeypatch.delitem(sys.modules, "vision", raising=False)

    def run(text, start=START):
        Path("train.py").write_text(f"{start}{text}\nlist(loader)")
        with open_session() as session:
            recorder = Recorder(session.folder)
            recorder.start()
            try:
                runpy.run_path(str(tmp_path / "train.py"))
            finally:
                recorder.stop()
            (stored,) = map(channel.read, session.folder.glob("*.loader"))
        assert "hunter2" not in json.dumps(stored)
        return channel.LoaderFacts(**stored)

    return run


@pytest.mark.parametrize(
    "text",
    [
        "loader = DataLoader(data, num_workers=args.workers)",
        "loader = DataLoader(data, 1, False, None, None, args.workers)",
        "count = args.workers\nloader = DataLoader(\n    list(data),\n    num_workers=int(count),\n)",
        "loader = DataLoader(data, num_workers=min(os.cpu_count(), args.workers))",
        "options = {'num_workers': args.workers}\nloader = DataLoader(data, **options)",
        "def make(size, count):\n    return DataLoader(data, size, num_workers=count)\nloader = make(1, args.workers)",
        "def make(options):\n    return DataLoader(data, num_workers=options.workers)\nloader = make(args)",
        "def make(workers, **_):\n    return DataLoader(data, num_workers=workers)\nloader = make(**vars(args))",
        "args.workers = args.workers // 1\nloader = DataLoader(data, num_workers=args.workers)",
        "import vision\nloader = vision.create_loader(data, threads=args.workers)",
        "class Own(DataLoader):\n    def __init__(self, count, **more):\n"
        "        super().__init__(data, num_workers=count, **more)\nloader = Own(args.workers)",
    ],
)
def test_an_option_that_feeds_the_setting_is_named(facts_of, text):
    assert spelled({"num_workers": 4}, facts_of(text)).instruction == "On the command line, pass --workers 4 (-j 4)"


@pytest.mark.parametrize(
    "text",
    [
        "loader = DataLoader(data)",
        "loader = DataLoader(data, num_workers=0)",
        "workers = 0\nloader = DataLoader(data, num_workers=workers)",
        "workers = args.workers\nworkers = 0\nloader = DataLoader(data, num_workers=workers)",
        "args.workers = 0\nloader = DataLoader(data, num_workers=args.workers)",
        "loader = DataLoader(data, num_workers=args.workers // 2)",
        "loader = DataLoader(data, num_workers=args.workers if args.pin else 0)",
        "loader = DataLoader(data, num_workers=min(args.workers, 0))",
        "class Config:\n    workers = 0\nloader = DataLoader(data, num_workers=Config().workers)",
        "class Config:\n    workers = 0\nconfig = Config()\nloader = DataLoader(data, num_workers=config.workers)",
        "def make(workers=0):\n    return DataLoader(data, num_workers=workers)\nloader = make()",
        "options = dict(num_workers=args.workers)\noptions['num_workers'] = 0\nloader = DataLoader(data, **options)",
    ],
)
def test_an_option_that_does_not_is_not_named(facts_of, text):
    facts = facts_of(text)
    assert spelled({"num_workers": 4}, facts).instruction == f"At {facts.created_at}, set num_workers=4"


def test_a_parser_that_ignores_the_command_line_has_no_options(facts_of):
    facts = facts_of("loader = DataLoader(data, num_workers=args.workers)", START.replace("_args()", "_args([])"))
    assert spelled({"num_workers": 4}, facts).change == "num_workers=4"


def test_flags_and_settings_in_several_places(facts_of):
    facts = facts_of("loader = DataLoader(data, pin_memory=args.pin, in_order=args.order)")
    assert spelled({"pin_memory": True, "num_workers": 2, "in_order": False}, facts) == (
        "--pin, --no-order, num_workers=2",
        "On the command line, pass --pin, --no-order; at train.py:11, set num_workers=2",
    )


def test_a_librarys_argument_and_what_it_has_none_for(facts_of):
    facts = facts_of("import vision\nloader = vision.create_loader(data)")
    assert spelled({"num_workers": 4}, facts).instruction == "At train.py:12, set threads=4"
    assert [can_set(name, facts) for name in ("num_workers", "pin_memory", "prefetch_factor")] == [True, False, False]
    assert "vision's create_loader does not let you set it" in spelled({"prefetch_factor": 4}, facts).change


def test_an_option_of_clicks(facts_of):
    pytest.importorskip("click")
    text = """import click
@click.command()
@click.option("--token")
@click.option("--jobs", "workers", default=0)
def main(token, workers):
    return DataLoader(data, num_workers=workers)
loader = main(standalone_mode=False)"""
    assert spelled({"num_workers": 4}, facts_of(text)).change == "--jobs 4"


def test_reading_a_functions_variables_keeps_none_of_them_alive(facts_of):
    text = """import weakref
def main(options):
    checkpoint = argparse.Namespace()
    alive, loader = weakref.ref(checkpoint), DataLoader(data, num_workers=options.workers)
    del checkpoint
    assert alive() is None
    return loader
loader = main(args)"""
    assert spelled({"num_workers": 4}, facts_of(text)).change == "--workers 4 (-j 4)"
