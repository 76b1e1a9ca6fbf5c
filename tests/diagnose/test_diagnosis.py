import json

import pytest

from commands import own, rows_of
from libraries import require_minio
from loaderbench.cores import CoreTimes, OtherPrograms
from loaderbench.diagnose.ablation import _TASKS, diagnose
from loaderbench.diagnose.output import gains_in_words, headline, in_words, other_remedies_in_words, untried_advice
from loaderbench.diagnose.remedies import Remedy, choose, gains_of
from loaderbench.results.statistics import Interval
from loaderbench.sweep.runner import Runner


def ablation(**speeds):
    utilization = speeds.get("together", 0) / speeds.get("step", 1)
    cells = {
        "status": "ok",
        "utilization": utilization,
        "cpu_ms_per_sample": 2.0,
        "total_samples": 1000,
        "needed_mb": 50,
    }
    return {stage: [cells | {"samples_per_s": speed}] * 2 for stage, speed in speeds.items()}


@pytest.mark.parametrize(
    ("speeds", "bottleneck"),
    [
        ((110, 105, 102, 100), "storage"),
        ((9000, 120, 110, 100), "decode"),
        ((9000, 900, 110, 100), "transform"),
        ((9000, 900, 800, 100), "loader"),
        ((9000, 300, 250, 400), "decode"),  # a library's own operators beat the bare work
        ((9000, 4000, 3000, 2000), "model"),
    ],
)
def test_the_stage_that_adds_most_is_named(speeds, bottleneck):
    stages = dict(zip(("read", "decode", "transform", "loader"), speeds, strict=True))
    found = diagnose(ablation(**stages, step=1000, together=min(1000, speeds[-1])))
    assert found.bottleneck == bottleneck
    assert sum(found.loader_time.values()) == pytest.approx(1)


def with_costs(*rounds):
    """Each round gives the milliseconds that a sample spends in storage, decoding, transforms and the loader."""
    stages = enumerate(("read", "decode", "transform", "loader"), start=1)
    return {stage: [{"samples_per_s": 1000 / sum(costs[:count])} for costs in rounds] for count, stage in stages}


@pytest.mark.parametrize(
    ("rounds", "words"),
    [
        ([(9, 37, 39, 15), (9, 37.5, 38.5, 15), (9, 36.5, 39.5, 15)], "the transforms and decoding, about equally."),
        (
            [(9, 30, 46, 15), (9, 44, 32, 15), (9, 37, 39, 15)],
            "the transforms or decoding, which 3 rounds cannot tell apart.",
        ),
        ([(9, 37, 39, 15)], "the transforms or decoding, which 1 round cannot tell apart."),
        ([(9, 30, 46, 15), (9, 31, 45, 15), (9, 29, 47, 15)], "the transforms."),
        ([(90, 4, 3, 3)], "storage, as far as 1 round can tell."),
    ],
)
def test_one_cause_is_named_only_if_it_was_told_from_the_next(rounds, words):
    assert headline(diagnose(with_costs(*rounds))) == f"This job is bound by {words}"


def test_the_model_is_named_too_if_the_waiting_may_be_under_a_tenth():
    stages = ablation(loader=900, step=1000, together=880)
    assert diagnose(stages).bottlenecks == ["loader"]
    stages["together"] = [
        cells | {"samples_per_s": speed} for cells, speed in zip(stages["together"], (840, 920), strict=True)
    ]
    assert diagnose(stages).bottlenecks == ["loader", "model"]


def test_what_it_would_take():
    found = diagnose(ablation(read=9000, decode=300, transform=280, ceiling=500, loader=250, step=1000, together=250))
    figures = found.waiting_share, found.most_gain, found.ceiling_share, found.cores_needed, found.mb_per_s_needed
    assert figures == pytest.approx((0.75, 4, 0.5, 1.8, 45))
    assert "waits 75% of the time" in " ".join(in_words(found))


def test_without_a_model_nothing_is_said_of_one():
    found = diagnose(ablation(loader=100))
    assert (found.bottleneck, found.waiting_share, found.ceiling_share) == ("loader", None, None)


@pytest.mark.parametrize(
    ("keys", "stages"),
    [
        ("loader=webdataset dataset.samples=40 dataset.image_size=16", {"read", "decode", "transform"}),
        ("storage=minio workers=0 dataset.samples=200 dataset.image_size=16", {"read", "decode", "transform"}),
        (own("healthy"), set()),
    ],
)
def test_the_command_measures_the_stages_and_keeps_its_parts_out_of_the_rows(command, tmp_path, keys, stages):
    if "minio" in keys:
        require_minio()
    step = "model=emulated model.step_ms=1 gpus=0 batch_size=8 protocol.seconds=0.1 repeats=1"
    done = command(f"diagnose {keys} {step} out=out")
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "out" / "diagnosis.json").read_text())
    assert set(found["samples_per_s"]) - {"ceiling"} == stages | {"loader", "step", "together"}
    assert done.stdout.startswith("This job is bound by")
    assert sorted(row["model"] for row in rows_of(tmp_path / "out")) == ["emulated", "none"]
    assert bool(found["mb_per_s_needed"]) == bool(stages)
    assert 0 < found["accelerators"]["as_set"] <= found["accelerators"]["at_most"]
    assert (tmp_path / "out" / "figures" / "diagnose-ablation.png").is_file()


def test_waiting_is_judged_against_the_step_alone_whatever_the_job_counts_as_busy():
    stages = ablation(loader=700, step=1000, together=600)
    stages["together"] = [cells | {"utilization": 0.97} for cells in stages["together"]]
    found = diagnose(stages)
    assert (found.bottleneck, found.waiting_share) == ("loader", pytest.approx(0.4))


def test_stalls_in_the_long_run_take_the_blame_from_the_model():
    stages = ablation(loader=1000, step=909, together=909)
    long = {"status": "ok", "samples_per_s": 667, "sustained_samples_per_s": 667, "early_samples_per_s": 909}
    found = diagnose(stages, {"together": long | {"stall_share": 0.27, "utilization": 0.73}})
    assert diagnose(stages).bottleneck == "model"
    assert (found.bottleneck, found.waiting_share) == ("loader", pytest.approx(0.27, abs=0.01))


def test_no_more_workers_are_advised_where_they_outnumber_the_cores(command, monkeypatch):
    found = diagnose(ablation(read=9000, decode=120, transform=110, loader=100))
    assert "more workers" in untried_advice(found.bottleneck, has_idle_cores=True)[0]
    monkeypatch.setattr("loaderbench.diagnose.ablation.diagnose", lambda *_: found)
    monkeypatch.setattr("loaderbench.cores.usable_cores", lambda: 2)
    monkeypatch.setattr("loaderbench.sweep.runner.usable_cores", lambda: 2)
    done = command(f"diagnose {own('healthy')} gpus=0 workers=3 protocol=epochs repeats=1 out=out")
    assert "more workers" not in done.stdout
    assert "3 workers share 2 usable cores" in done.stdout


def test_a_failed_stage_names_its_cause_and_leaves_the_loaders_row(command, tmp_path, monkeypatch):
    monkeypatch.setitem(_TASKS, "decode", "nothing")
    keys = "gpus=0 dataset.samples=40 dataset.image_size=16 workers=0 batch_size=8 protocol=epochs repeats=2"
    done = command(f"diagnose {keys} seed=1 out=out")
    assert done.returncode == 1
    assert "measuring read and decode ended as failed: " in done.stderr
    assert {row["status"] for row in rows_of(tmp_path / "out")} == {"ok"}


SMALL = "gpus=0 dataset.samples=40 dataset.image_size=16 workers=0 batch_size=8 protocol.seconds=0.02 out=out"


@pytest.fixture
def measured(monkeypatch):
    """The ids of the trials that ran. Ctrl-C is pressed when there are `measured.most` of them."""

    class Measured(list):
        most = None

    ids, run = Measured(), Runner.run_side_by_side

    def counting(self, trials):
        for trial in trials:
            if len(ids) == ids.most:
                raise KeyboardInterrupt
            ids.append(trial.id)
            yield from run(self, [trial])

    monkeypatch.setattr(Runner, "run_side_by_side", counting)
    monkeypatch.setattr("loaderbench.diagnose.ablation.usable_cores", lambda: 1)
    monkeypatch.setattr("loaderbench.diagnose.remedies._changes", lambda *_: [{"workers": 1}])
    return ids


def test_the_finding_comes_before_the_remedies_and_nothing_is_measured_twice(command, tmp_path, capsys, measured):
    for measured.most, has_finding in ((6, False), (10, True)):  # in the stages' second round, and the remedies'
        with pytest.raises(SystemExit):
            command(f"diagnose {SMALL} repeats=2")
        assert capsys.readouterr().out.startswith("This job is bound by") == has_finding
        assert (tmp_path / "out" / "diagnosis.json").exists() == has_finding
    measured.most = None
    done = command(f"diagnose {SMALL} repeats=2")
    assert len(measured) == 2 * 4 + 2 * 2
    assert done.stdout.count("This job is bound by") == 1
    assert command(f"diagnose {SMALL} repeats=2").stdout == done.stdout
    assert len(measured) == 2 * 4 + 2 * 2
    assert [row["workers"] for row in rows_of(tmp_path / "out")] == ["0", "0"]  # no stage, and no remedy


def test_a_spent_budget_gives_one_round_and_says_how_to_go_on(command, measured):
    text = " ".join(command(f"diagnose {SMALL} budget_s=0.1").stdout.split())
    assert len(measured) == 4
    assert "1 round" in text
    assert "run the same command with budget_s=" in text


@pytest.mark.parametrize(("idle_s", "own_s", "share"), [(0, 20, 0), (0, 2, 0.9), (2, 10, 0.4), (12, 2, 0)])
def test_other_programs_are_seen_even_if_they_leave_a_trial_almost_nothing(monkeypatch, idle_s, own_s, share):
    times, own = iter([CoreTimes(2, 0, 0), CoreTimes(2, 20, idle_s)]), iter([0, own_s])
    monkeypatch.setattr(CoreTimes, "now", lambda: next(times))
    monkeypatch.setattr("loaderbench.cores.cpu_seconds", lambda _: next(own))
    assert OtherPrograms().share() == pytest.approx(share)


def test_a_busy_host_is_named():
    stages = ablation(loader=100)
    assert "busy" not in " ".join(in_words(diagnose(stages)))
    stages["loader"] = [cells | {"cpu_contention": 0.5} for cells in stages["loader"]]
    assert "This host is busy: other programs took 50%" in in_words(diagnose(stages))[0]


def remedy(change, gain=None, rounds=1, changes_pixels=False):
    return Remedy(change, gain and Interval(gain), changes_pixels, rounds if gain else 0)


@pytest.mark.parametrize(
    ("remedies", "room", "chosen"),
    [
        ([remedy("a"), remedy("b"), remedy("c")], 16, "abc"),
        ([remedy("a"), remedy("b"), remedy("c")], 7, "ab"),  # and four trials are left to confirm one
        ([remedy("a"), remedy("b"), remedy("c")], 5, ""),
        ([remedy("a", 1.4), remedy("b")], 9, "a"),
        ([remedy("a", 1.1), remedy("b", 1.5), remedy("c", 1.3)], 9, "bc"),
        ([remedy("a", 2, changes_pixels=True), remedy("b", 1.5), remedy("c", 1.3)], 6, "b"),
        ([remedy("a", 1.01, rounds=3), remedy("b", 1.5, rounds=3)], 99, "b"),
    ],
)
def test_the_budget_goes_to_the_remedies_that_read_highest(remedies, room, chosen):
    assert "".join(each.change for each in choose(remedies, room)) == chosen


def test_only_a_gain_that_was_shown_gets_a_figure():
    remedies = [Remedy("a", Interval(1.5, 1.3, 1.7), False), Remedy("b", Interval(1.4, 0.9, 2.2), False), remedy("c")]
    assert gains_in_words(remedies) == "Measured one at a time, these make it faster: a 1.50× (1.30–1.70)."
    assert "×" not in " ".join(other_remedies_in_words(remedies))
    assert not gains_in_words(remedies[1:])


def test_a_remedy_is_held_only_against_the_job_in_its_own_rounds():
    on_a_busy_host, later = in_rounds([50] * 4), [row | {"heat": f"later{row['heat']}"} for row in in_rounds([100] * 2)]
    assert gains_of([on_a_busy_host, later]) == [None]
    assert gains_of([on_a_busy_host + later, later])[0].value == pytest.approx(1)


def in_rounds(speeds):
    return [{"status": "ok", "samples_per_s": speed, "heat": f"h{at}"} for at, speed in enumerate(speeds)]


@pytest.mark.parametrize(
    ("speeds", "remedies", "helps"),
    [
        ((102, 102.1, 101.9, 102), 1, False),  # certain, but too small to act on
        ((130, 131, 129, 130), 8, True),
        ((104, 110, 114, 112), 1, True),
        ((104, 110, 114, 112), 8, False),  # one of eight may read so by chance
    ],
)
def test_a_remedy_helps_by_the_rule_of_a_race(speeds, remedies, helps):
    job = in_rounds([100] * 4)
    gain, *_ = gains_of([job, in_rounds(speeds), *[job] * (remedies - 1)])
    assert Remedy("workers=4", gain, False).helps is helps
