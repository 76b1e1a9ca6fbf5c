import json
import random

import pytest

from loaderbench.cli.compare import main
from loaderbench.errors import UsageError
from loaderbench.report.comparison import compare
from loaderbench.results.grouping import configurations
from simulated import around, long_run, save, trials


@pytest.fixture
def staleness(tmp_path):
    def run(old, new, *options):
        return main([str(save(tmp_path / "old", old)), str(save(tmp_path / "new", new)), *options])

    return run


@pytest.mark.parametrize(("speed", "status", "words"), [(80, 1, "0.80×"), (97, 0, "No slow-down"), (130, 0, "faster")])
def test_only_a_real_slow_down_fails_the_gate(staleness, capsys, speed, status, words):
    assert staleness(trials(*around(100)), trials(*around(speed))) == status
    assert words in capsys.readouterr().out


def test_configurations_match_across_versions_and_machines(staleness, capsys, caplog):
    moved = {"loader_version": "2.0", "machine_id": "other", "loader.python": "/env/python"}
    assert staleness(trials(*around(100)), trials(*around(50), cells=moved)) == 1
    assert "pytorch 1.0.0 to 2.0" in capsys.readouterr().out
    assert "The machines differ" in caplog.text


def test_two_versions_in_each_run_are_paired_like_with_like(staleness, capsys):
    def run():
        return trials(*around(100)) + trials(*around(50), cells={"loader_version": "0.9"})

    assert staleness(run(), run()) == 0
    assert "2 tie" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"dataset_fingerprint": "x"}, "the data differs"),
        ({"timed_as": "epochs"}, "timed another way"),
        ({"workers": 7}, r"only in NEW: 1\). The closest two differ in workers \(2 in OLD, 7 in NEW\)\."),
    ],
)
def test_a_gate_with_nothing_to_compare_does_not_pass(staleness, cells, cause):
    with pytest.raises(UsageError, match=cause):
        staleness(trials(*around(100)), trials(*around(100), cells=cells))


def test_the_keys_that_are_named_are_those_of_the_closest_two(staleness):
    old = trials(1.0, loader="ffcv", workers=0) + trials(1.0)
    new = trials(1.0, model="emulated", cache="cold", cells={"model.step_ms": 5.0, "loader_version": "2"})
    with pytest.raises(
        UsageError, match=r"in cache \(warm in OLD, cold in NEW\), model \(none in OLD, emulated in NEW\)\."
    ):
        staleness(old, new)


@pytest.mark.parametrize(
    ("speed", "threshold", "status"),
    [(91, "10%", 0), (89, "10%", 1), (91, "0.1", 0), (89, ".1", 1), (97, "2 %", 1), (55, "50%", 0), (97, "0", 1)],
)
def test_the_threshold_is_the_share_of_speed_that_may_be_lost(staleness, speed, threshold, status):
    assert staleness(trials(*around(100)), trials(*around(speed)), "--threshold", threshold) == status


@pytest.mark.parametrize(
    ("threshold", "words"),
    [("10", "write 10% or 0.1"), ("1", "ambiguous"), ("1.1", "ambiguous"), ("100%", "less than 100%")]
    + [(text, "like 10% or 0.1") for text in ("-5%", "nan", "0,1", "")],
)
def test_a_threshold_that_is_unclear_is_refused(capsys, threshold, words):
    with pytest.raises(SystemExit, match="2"):
        main(["old", "new", f"--threshold={threshold}"])
    assert words in capsys.readouterr().err


UNSUPPORTED = trials(None, status="unsupported", workers=9) + trials(None, cells={"command": "verify"})


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ([], trials(*around(100)), 0, "1 tie"),
        ([], trials(*around(104, spread=0.02)), 0, "1 not slower"),
        (UNSUPPORTED, trials(*around(100)) + UNSUPPORTED, 0, "1 tie"),
        ([], trials(*around(100, spread=0.2)), 1, "Could not tell, which fails under --strict: 1 inconclusive"),
        ([], trials(100.0), 1, "more repeats"),
        (trials(1.0, workers=9), trials(*around(100)), 1, "1 tie, 1 not compared"),
        (trials(1.0, workers=9), trials(*around(100)) + UNSUPPORTED[:1], 1, "1 tie, 1 not compared"),
    ],
)
def test_strict_fails_unless_a_slow_down_is_ruled_out_throughout(staleness, capsys, old, new, status, words):
    old = trials(*around(100)) + old
    assert (staleness(old, new), staleness(old, new, "--strict")) == (0, status)
    assert words in " ".join(capsys.readouterr().out.split())


def test_json_holds_all_that_the_table_does(staleness, capsys):
    old = trials(*around(100)) + trials(1.0, workers=0) + trials(1.0, workers=1) + trials(1.0, workers=3)
    new = trials(*around(80)) + trials(None, status="failed", workers=0, cells={"message": "× \x1b"})
    assert staleness(old, new + trials(1.0, workers=3), "--json", "--threshold", "10%") == 1
    answer = json.loads(capsys.readouterr().out)
    assert (answer["passed"], answer["outcome"], answer["threshold"]) == (False, "regression", 0.1)
    slower, single = answer["changes"]
    assert (slower["verdict"], slower["config_id"]) == ("slower", new[0]["config_id"])
    assert (slower["old_samples_per_s"], slower["new_samples_per_s"], slower["ratio"]) == pytest.approx((100, 80, 0.8))
    assert slower["ratio_low"] < 0.8 < slower["ratio_high"]
    assert (single["ratio_low"], single["in_doubt"]) == (None, True)
    assert [each["message"] for each in answer["broken"]] == ["× \x1b"]
    assert [(each["keys"]["workers"], each["reason"]) for each in answer["not_compared"]] == [(1, "only in OLD")]
    assert "One repeat" in answer["warnings"][0]


def test_a_configuration_that_now_fails_is_a_regression(staleness, capsys):
    assert staleness(trials(*around(100)), trials(None, status="failed", cells={"message": "It crashed."})) == 1
    assert "It crashed." in capsys.readouterr().out


def test_one_repeat_is_warned_of(staleness, caplog):
    assert staleness(trials(100.0), trials(50.0)) == 0
    assert "One repeat has no interval" in caplog.text


def test_few_false_alarms_and_few_misses():
    rng = random.Random(0)

    def run(factor):
        speeds = [[(1 if at else factor) * rng.lognormvariate(5, 0.05) for _ in range(5)] for at in range(10)]
        return configurations(row for at in range(10) for row in trials(*speeds[at], workers=at))

    assert sum(bool(compare(run(1), run(1)).slower) for _ in range(60)) <= 3
    assert sum(bool(compare(run(1), run(0.8)).slower) for _ in range(30)) >= 27


STALLS = {"stall_share": 0.3, "early_samples_per_s": 100.0}


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        (long_run(100.0), long_run(70.0, cells=STALLS), 1, "sustained speeds are compared"),
        (long_run(70.0, cells=STALLS), long_run(70.0, cells=STALLS), 0, "sustained speeds are compared"),
        ([], long_run(70.0, cells=STALLS), 0, "each side needs a sound long run"),
        (long_run(100.0), long_run(None, "failed", {"message": "Shard 7 is cut short."}), 1, "Shard 7 is cut short."),
        ([], long_run(None, "failed"), 0, "each side needs a sound long run"),
    ],
)
def test_long_runs_count_where_both_sides_have_one(tmp_path, capsys, caplog, old, new, status, words):
    sides = {"old": old, "new": new}
    folders = [save(tmp_path / name, trials(*around(100)), long_runs=runs) for name, runs in sides.items()]
    assert main([str(folder) for folder in folders]) == status
    assert words in capsys.readouterr().out + caplog.text


def test_a_long_run_that_both_sides_share_does_not_hide_a_slow_down():
    shared = long_run(50.0, cells=STALLS)
    old, new = (configurations(trials(*around(speed)), shared) for speed in (100, 80))
    assert [change.ratio.value for change in compare(old, new).slower] == [pytest.approx(0.8)]
