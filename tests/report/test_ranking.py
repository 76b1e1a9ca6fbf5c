import pytest

from loaderbench.report.ranking import rankings
from loaderbench.results.grouping import configurations
from loaderbench.results.naming import ConfigNames
from reports import print_ranking
from simulated import around, study, trials


def ranked(rows):
    found = configurations(rows)
    return rankings(found, ConfigNames(found))


@pytest.mark.parametrize(
    ("a", "b", "outcome", "words"),
    [
        (around(150), around(100), "win", "a (2 workers, batch 64) is fastest at 150 samples/s: 1.50×"),
        (around(101), around(100), "tie", "ties with b"),
        (around(110, spread=0.06), around(100, spread=0.06), "inconclusive", "about 9 repeats would decide"),
        ([500.0], [100.0], "inconclusive", "One repeat has no interval"),
    ],
)
def test_the_answer_in_words(a, b, outcome, words):
    (ranking,) = ranked(trials(*a, loader="a") + trials(*b, loader="b"))
    assert ranking.outcome == outcome
    assert words in ranking.answer


def test_each_loader_enters_at_its_fastest_and_close_ones_share_a_place():
    rows = trials(*around(50), loader="a", workers=0) + trials(*around(200), loader="a", batch_size=128)
    (ranking,) = ranked(rows + trials(*around(199), loader="b") + trials(*around(100), loader="c"))
    assert [(e.name, e.place, e.tried) for e in ranking.entries] == [("a", 1, 2), ("b", 1, 1), ("c", 3, 1)]
    assert ranking.entries[0].settings == "2 workers, batch 128"


@pytest.mark.parametrize(
    "cells",
    [
        {"machine_id": "other"},
        {"dataset_fingerprint": "other"},
        {"timed_as": "epochs"},
        {"dataset.samples": 7},
        {"dataset.split": "val"},  # unset in the other
        {"filter": "paper"},
        {"storage": "minio"},
        {"cache": "cold"},
        {"ranks": 2},
        {"model.step_ms": 1.0},
        {"batch_size": 8},  # since there is a model
    ],
    ids=lambda cells: next(iter(cells)),
)
def test_different_work_is_never_ranked_together_nor_named_alike(cells):
    model = {"model": "emulated", "model.step_ms": 5.0}
    first, second = ranked(trials(1.0, **model) + trials(2.0, loader="b", cells=cells, **model))
    assert first.title != second.title


def test_versions_of_a_library_compete_and_a_custom_loader_stands_apart():
    rows = trials(1.0) + trials(2.0, cells={"loader_version": "2.0"})
    rows += trials(3.0, loader="custom", cells={"dataset_fingerprint": None})
    libraries, own = ranked([{name: cell for name, cell in row.items() if cell is not None} for row in rows])
    assert [entry.name for entry in libraries.entries] == ["pytorch version 2.0", "pytorch version 1.0.0"]
    assert own.title.startswith("the loader's own data")


def test_the_closing_table_is_narrow_and_honest(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = study() + trials(5.0, 5.0, workers=9, cells={"warnings": "Too many workers.\x1b[2J"})
    print_ranking(rows)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    assert "simulated aws link" in text
    assert "2 CPU ranks" in text
    assert "GPU" not in text
    assert "failed, hub (9 trials): Rank 1 was killed." in text
    assert text.count("Too many workers.") == 1
    assert "\x1b" not in text


def test_verified_loaders_pass_or_fail_and_are_not_ranked(capsys):
    verify = {"command": "verify"}
    print_ranking(trials(7.0, cells=verify) + trials(None, loader="b", status="invalid", cells=verify))
    text = " ".join(capsys.readouterr().out.split())
    assert "b FAILED" in text
    assert "pytorch passed" in text
    assert "/s" not in text
