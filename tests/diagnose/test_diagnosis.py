import json

import pytest

from commands import own, rows_of
from libraries import require_minio
from loaderbench.diagnose.ablation import _TASKS, diagnose
from loaderbench.diagnose.output import in_words
from loaderbench.diagnose.remedies import Remedy, gains_of


def ablation(**speeds):
    utilization = speeds.get("together", 0) / speeds.get("step", 1)
    cells = {"utilization": utilization, "cpu_s": 2.0, "total_samples": 1000, "bytes_per_sample": 50_000}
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
    assert sorted(row["model"] for row in rows_of(tmp_path / "out") if row["seed"] == "0") == ["emulated", "none"]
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
    assert "more workers" in in_words(found, has_idle_cores=True)[0]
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
