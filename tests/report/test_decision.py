"""What the report tells its reader to do."""

import json
import random

import pytest

from loaderbench.cli.report import main
from loaderbench.report.overview import Overview
from loaderbench.report.terminal import decision_text, ranking_text
from loaderbench.results.load import Results, filled
from simulated import MACHINE, around, in_rounds, save, trials

MINIO = {"storage": "minio"}
COSTS = {"demand": 1000.0, "demand_from": "given", "cpu_ms_per_sample": 3.0, "serial_ms_per_sample": 0.1}


def ran(loader, speed, spread=0.0, cells=None, **keys):
    """Five rounds. A sample has 0.04 MB."""
    return in_rounds(*around(speed, spread=spread), loader=loader, cells=COSTS | (cells or {}), **keys)


def overview_of(rows):
    return Overview.of(Results([], list(map(filled, rows)), {MACHINE["machine_id"]: MACHINE}))


def lines(rows):
    return overview_of(rows).decision.lines


def test_three_lines_say_what_to_take_what_it_costs_and_what_the_storage_must_deliver():
    assert lines(ran("webdataset", 1500) + ran("pytorch", 1200, 0.01)) == [
        "Take webdataset with 2 workers and batch 64. It has 1.25× (1.23–1.27) the speed of pytorch.",
        "Each accelerator needs 3.00 cores (3.00–3.00) to load 1,000 samples/s; this host has 8. "
        "However many workers run, the training process allows about 10,500 samples/s at most.",
        "Storage must deliver 1,000 samples/s (40.0 MB/s) for each accelerator. "
        "Local disk, from the page cache, keeps up: it delivers 1,500 samples/s (60.0 MB/s), 150% of the demand.",
    ]


@pytest.mark.parametrize(
    ("first", "cells", "reason"),
    [
        ("webdataset", {}, "webdataset cannot resume exactly unaided"),
        ("torchdata", {"shuffle_quality": 0.1}, "torchdata would shuffle less well"),
        ("torchdata", {"cpu_ms_per_sample": 3.5}, "torchdata would cost more CPU"),
        ("torchdata", {"serial_ms_per_sample": 1.5}, "torchdata cannot reach the demand with any number of workers"),
    ],
)
def test_among_equally_fast_libraries_the_reason_is_given(first, cells, reason):
    rows = ran(first, 1030, cells=cells) + ran("deeplake", 1000, 0.005, cells={"shuffle_quality": 1.0})
    assert lines(rows)[0] == (
        "Take deeplake with 2 workers and batch 64. "
        f"As far as can be told it is as fast as {first} (within 5%), but {reason}."
    )


def test_a_noisy_cpu_cost_decides_nothing():
    cheaper = zip(ran("deeplake", 1000, 0.005), around(2.5, spread=0.2), strict=True)
    rows = ran("torchdata", 1030) + [row | {"cpu_ms_per_sample": cost} for row, cost in cheaper]
    assert lines(rows)[0].startswith("Take torchdata")


@pytest.mark.parametrize(("lead", "taken"), [(1010, "pytorch"), (1040, "torchdata")])
def test_a_hair_s_lead_does_not_unseat_pytorch(lead, taken):
    assert lines(ran("torchdata", lead) + ran("pytorch", 1000, 0.005))[0].startswith(f"Take {taken}")


@pytest.mark.parametrize("speeds", [around(900, spread=0.06), [900.0], [300.0, 1500.0, 400.0]])
def test_what_a_longer_race_may_show_slower_is_not_recommended(speeds):
    overview = overview_of(in_rounds(*[1000] * len(speeds), loader="webdataset") + in_rounds(*speeds))
    assert overview.rankings[0].outcome == "inconclusive"
    assert overview.decision.lines[0].startswith("Take webdataset")
    assert overview.decision.lines[0].endswith("It reads highest, though it was not shown to beat pytorch.")


def test_quiet_and_noisy_races_seldom_contradict_each_other():
    """At the speeds that the four default libraries have on photographs."""
    rng, speeds = random.Random(0), {"pytorch": 660, "torchdata": 655, "webdataset": 620, "deeplake": 605}

    def race(noise):
        noisy = {name: [speed * rng.lognormvariate(0, noise) for _ in range(6)] for name, speed in speeds.items()}
        rows = [row for name, own in noisy.items() for row in in_rounds(*own, loader=name, cells={"raced": True})]
        decision = overview_of(rows).decision
        return decision.choice.entry.name, {entry.name for entry in decision.ranking.entries if entry.is_beaten}

    def contradict(*races):
        return any(taken in slower for taken, _ in races for _, slower in races)

    assert sum(contradict(race(0.03), race(0.03), race(0.1)) for _ in range(100)) <= 3


@pytest.mark.parametrize("cells", [{}, {"command": "verify"}])
def test_a_library_that_delivered_wrong_data_is_not_recommended(cells):
    rows = ran("pytorch", 2000) + trials(None, status="invalid", cells=cells) + ran("webdataset", 1000)
    assert lines(rows)[0] == (
        "Take webdataset with 2 workers and batch 64. A trial of pytorch went wrong, which rules it out."
    )


def test_a_sweep_over_workers_takes_the_fewest_that_are_as_fast():
    by_workers = {1: 500, 2: 1000, 4: 1020}
    rows = [row for count, speed in by_workers.items() for row in ran("pytorch", speed, 0.002 * count, workers=count)]
    assert lines(rows)[0].startswith("Take pytorch with 2 workers")
    assert lines(rows)[0].endswith("as fast as 4 workers (within 4%), but 4 workers would take more memory.")


@pytest.mark.parametrize(
    ("local", "speed", "keeps_up", "words"),
    [
        (1200, 1100, True, "MinIO keeps up: it delivers 1,100 samples/s (44.0 MB/s) with pytorch, 110% of the demand."),
        (1000, 880, False, "MinIO does not keep up: it delivers 880 samples/s (35.2 MB/s) with pytorch, 88% of the"),
        (600, 200, False, "MinIO does not keep up: it delivers 200 samples/s"),
        (600, 580, None, "MinIO gave 580 samples/s (23.2 MB/s) with pytorch and local disk gave 600 samples/s"),
    ],
)
def test_a_sweep_over_storage_is_headed_by_whether_it_keeps_up(local, speed, keeps_up, words):
    rows = ran("pytorch", local) + ran("pytorch", speed, 0.01, **MINIO)
    decision = overview_of(rows).decision
    assert decision.question == "Will the storage keep up?"
    assert decision.lines[0].startswith(words)
    assert decision.as_json()["storage"]["minio"]["keeps_up"] is keeps_up


def test_noise_does_not_blame_the_storage_where_local_disk_falls_short_too():
    decision = overview_of(ran("pytorch", 460) + ran("pytorch", 340, 0.3, **MINIO)).decision
    assert [storage.chosen.keeps_up for storage in decision.storages] == ["CPU-bound", "CPU-bound"]


def test_each_storage_is_judged_with_the_library_that_suits_it():
    rows = ran("pytorch", 1500) + ran("webdataset", 1200, 0.01)
    rows += ran("pytorch", 300, **MINIO) + ran("webdataset", 1100, 0.01, **MINIO)
    overview = overview_of(rows)
    assert overview.decision.lines[1].startswith("From MinIO, take webdataset")
    assert [row[:5] for row in overview.decision.storage_table(only_remote=True)[1:]] == [
        ["MinIO", "webdataset", "yes", "1,100 of 1,000", "44.0 of 40.0"],
        ["MinIO", "pytorch", "no", "300 of 1,000", "12.0 of 40.0"],
    ]
    early = " ".join(decision_text(overview).split())
    assert early.startswith("From local disk, take pytorch")
    assert "MinIO keeps up: it delivers 1,100 samples/s (44.0 MB/s) with webdataset" in early


def test_storage_that_was_timed_apart_from_a_race_says_so_and_does_not_head_it():
    small = {"dataset.samples": 640, "protocol": "epochs"}
    rows = ran("pytorch", 1500, cells={"raced": True}) + ran("webdataset", 1200, 0.01, cells={"raced": True})
    advice, _, storage = lines(rows + ran("pytorch", 1400, **small) + ran("pytorch", 400, 0.01, **small, **MINIO))
    assert advice.startswith("Take pytorch")
    assert "MinIO does not keep up: it delivers 400 samples/s" in storage
    assert storage.endswith("(Storage was measured with: 640 images, whole epochs.)")


def test_without_a_demand_the_key_is_named():
    _, cost, storage = lines(ran("pytorch", 600, cells={"demand": None}))
    assert cost.startswith("Each core loads 333 samples/s")
    assert storage.startswith("Local disk, from the page cache, delivers 600 samples/s (24.0 MB/s).")
    assert "set demand=" in storage


def test_a_sweep_over_a_filter_is_headed_by_its_cost_and_quotes_no_noise():
    rows = ran("pytorch", 1000) + ran("webdataset", 1000) + in_rounds(1000, loader="deeplake")
    rows += ran("pytorch", 1010, 0.01, filter="paper") + ran("webdataset", 300, 0.01, filter="paper")
    text = ranking_text(overview_of(rows + in_rounds(1530, loader="deeplake", filter="paper")))
    assert " ".join(text.split()).startswith(
        "Speed with filter paper, against no filter: webdataset −70%; no change shown for pytorch (within 4%); "
        "inconclusive for deeplake. Take "
    )
    assert "53%" not in text


def test_trials_along_the_axes_leave_a_race_s_decision_as_it_was():
    race = ran("pytorch", 1000, cells={"raced": True}) + ran("webdataset", 800, 0.01, cells={"raced": True})
    brief = {"protocol.seconds": 0.5}
    axes = [row for workers in (0, 1, 2) for row in ran("pytorch", 500 * 1.5**workers, workers=workers, **brief)]
    axes += ran("pytorch", 1900, 0.01, ranks=2, **brief) + ran("pytorch", 900, 0.01, filter="paper", **brief)
    assert lines(race + axes) == lines(race)
    assert "Workers: for pytorch, 2 workers will do. It has 1.50×" in ranking_text(overview_of(race + axes))


def test_decision_json_and_both_pages_open_with_the_same_decision(tmp_path, no_gallery):
    rows = ran("pytorch", 1500) + ran("webdataset", 1200, 0.01) + ran("pytorch", 400, 0.01, network="aws", **MINIO)
    main([str(save(tmp_path, rows + ran("pytorch", 900, ranks=2)))])
    decision = json.loads((tmp_path / "decision.json").read_text())
    assert (decision["loader"], decision["config_id"]) == ("pytorch", rows[0]["config_id"])
    assert decision["cores_per_accelerator"] == pytest.approx(3)
    assert {name: (own["demand_share"], own["mb_per_s"]) for name, own in decision["storage"].items()} == {
        "local": pytest.approx((1.5, 60)),
        "minio/aws": pytest.approx((0.4, 16)),
    }
    assert f'class="takeaway">{decision["reason"]}<' in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (tmp_path / "report.md").read_text(encoding="utf-8").split("\n\n")[1] == f"**{decision['reason']}**"


def test_the_safety_table_uses_what_the_adapters_declare():
    buffered = {"loader.shuffle_buffer": 1000, "cells": {"shuffle_quality": 0.97, "epoch_samples": 2000}}
    rows = ran("pytorch", 4, cells={"shuffle_quality": 1.0}) + ran("webdataset", 3, **buffered)
    rows += ran("squirrel", 2, workers=1, **buffered) + ran("torchdata", 1, **{"loader.in_order": False})
    rows += ran("mine", 0.5, **{"loader.adapter": "absent.py:Mine"})
    assert [(row[2], row[3]) for row in overview_of(rows).safety] == [
        ("Resume", "Shuffle"),
        ("exact (declared)", "1.00"),
        ("unsupported", "data fits its buffer"),
        ("unsupported", "0.97"),
        ("unsupported", ""),
        ("", ""),
    ]
