import random

import pytest

from loaderbench.cli.compare import main
from loaderbench.datasets.errors import UsageError
from loaderbench.results.comparison import compare
from loaderbench.results.grouping import configurations
from simulated import around, save, trials


@pytest.fixture
def gate(tmp_path):
    return lambda old, new: main([str(save(tmp_path / "old", old)), str(save(tmp_path / "new", new))])


@pytest.mark.parametrize(("speed", "status", "words"), [(80, 1, "0.80×"), (97, 0, "No slow-down"), (130, 0, "faster")])
def test_only_a_real_slow_down_fails_the_gate(gate, capsys, speed, status, words):
    assert gate(trials(*around(100)), trials(*around(speed))) == status
    assert words in capsys.readouterr().out


def test_configurations_match_across_versions_and_machines(gate, capsys, caplog):
    moved = {"loader_version": "2.0", "machine_id": "other", "loader.python": "/env/python"}
    assert gate(trials(*around(100)), trials(*around(50), cells=moved)) == 1
    assert "pytorch 1.0.0 to 2.0" in capsys.readouterr().out
    assert "The machines differ" in caplog.text


def test_two_versions_in_each_run_are_paired_like_with_like(gate, capsys):
    def run():
        return trials(*around(100)) + trials(*around(50), cells={"loader_version": "0.9"})

    assert gate(run(), run()) == 0
    assert "2 tie" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"dataset_fingerprint": "x"}, "the data differs"),
        ({"timed_as": "epochs"}, "timed another way"),
        ({"workers": 7}, "only in NEW"),
    ],
)
def test_a_gate_with_nothing_to_compare_does_not_pass(gate, cells, cause):
    with pytest.raises(UsageError, match=cause):
        gate(trials(*around(100)), trials(*around(100), cells=cells))


def test_a_configuration_that_now_fails_is_a_regression(gate, capsys):
    assert gate(trials(*around(100)), trials(None, status="failed", cells={"message": "It crashed."})) == 1
    assert "It crashed." in capsys.readouterr().out


def test_one_repeat_is_warned_of(gate, caplog):
    assert gate(trials(100.0), trials(50.0)) == 0
    assert "One repeat has no interval" in caplog.text


def test_few_false_alarms_and_few_misses():
    rng = random.Random(0)

    def run(factor):
        speeds = [[(1 if at else factor) * rng.lognormvariate(5, 0.05) for _ in range(5)] for at in range(10)]
        return configurations(row for at in range(10) for row in trials(*speeds[at], workers=at))

    assert sum(bool(compare(run(1), run(1)).slower) for _ in range(60)) <= 3
    assert sum(bool(compare(run(1), run(0.8)).slower) for _ in range(30)) >= 27
