import pytest
import yaml

import loaderbench
from commands import OWN_CODE, own, rows_of

QUICKER_WITH_WORKERS = f"loader=custom loader.factory={OWN_CODE.with_name('simulated_speeds.py')}:quicker_with_workers"
QUICKER_WITH_WORKERS += " allocator=default"
UNOPTIMISED = "decoder=pil normalize=host allocator=default"


def test_tune_verifies_its_winner_measures_it_afresh_and_resumes(command, tmp_path):
    keys = f"{QUICKER_WITH_WORKERS} workers=0,1,2,3 protocol=epochs protocol.epochs=1 repeats=4 out=out"
    done = command(f"tune {keys} tune.trials=4")
    rows = rows_of(tmp_path / "out")
    assert done.stdout.startswith("workers=3 "), done.stderr
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["workers"] == 3
    assert loaderbench.open_loader(tmp_path / "out" / "best.yaml")._pipeline.resumable.loader.loader.spec.workers == 3
    assert [row["workers"] for row in rows if row["status"] == "failed"] == ["1"]
    assert [(row["workers"], row["status"]) for row in rows if row["command"] == "verify"] == [("3", "ok")]
    assert sorted(row["workers"] for row in rows if row["seed"] != "0") == list("22223333")
    assert (tmp_path / "out" / "figures" / "tune-search.png").is_file()

    again = command(f"run -m hydra/sweeper=nes {keys} hydra.sweeper.trials=4")
    assert again.stdout == done.stdout
    assert [row for row in rows_of(tmp_path / "out") if row["status"] == "ok"] == [
        row for row in rows if row["status"] == "ok"
    ]


def test_nothing_wins_above_the_memory_cap(command, tmp_path):
    done = command(
        f"tune {own('healthy')} workers=0,2 allocator=default protocol=epochs tune.memory_mb=1 tune.minutes=5 out=out"
    )
    assert (done.returncode, done.stdout.split(",")[0]) == (1, "No setting ran")
    assert not (tmp_path / "out" / "best.yaml").exists()


def test_the_winner_on_large_data_is_verified_on_a_sample_of_it(command, tmp_path, monkeypatch):
    monkeypatch.setattr("loaderbench.tune.tuning._VERIFIED_SAMPLES", 20)
    keys = f"gpus=0 dataset.samples=50 dataset.image_size=16 workers=0 {UNOPTIMISED} loader.prefetch=2 protocol=epochs"
    assert command(f"tune {keys} out=out").returncode == 0
    assert {row["command"]: row["epoch_samples"] for row in rows_of(tmp_path / "out")} == {"run": "50", "verify": "20"}
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["dataset.samples"] == 50


def test_the_gain_is_against_the_users_settings_and_a_failed_candidate_is_no_failure(command, tmp_path):
    keys = f"{QUICKER_WITH_WORKERS} workers=1,3 protocol=epochs protocol.epochs=1 repeats=4 out=out"
    done = command(f"tune {keys} tune.baseline.workers=0")
    text = " ".join(done.stdout.split())
    assert done.returncode == 0
    assert "as fast as your settings" in text
    assert "KeyError: 1" in text
    assert sorted(row["workers"] for row in rows_of(tmp_path / "out") if row["seed"] != "0") == list("00003333")


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("dataset.samples=5", "one workload"),
        ("workers=1,2", "give it one value"),
        ("loader.shard_size=5", "no knob of pytorch"),
        ("loader.persistent=false", "persistent_workers"),
    ],
)
def test_a_baseline_that_is_no_setting_is_refused(command, key, cause):
    done = command(f"tune loader=pytorch,webdataset tune.baseline.{key}")
    assert done.returncode == 2
    assert cause in done.stderr


def test_one_setting_without_room_for_a_window_does_not_decide_for_all(command, tmp_path):
    keys = f"gpus=0 dataset.samples=200 dataset.image_size=16 batch_size=4 workers=1 {UNOPTIMISED}"
    keys += " loader.prefetch=1,2,64"
    done = command(f"tune {keys} protocol.seconds=0.05 protocol.confirm_s=0 repeats=1 tune.trials=3 out=out")
    assert {row["timed_as"] for row in rows_of(tmp_path / "out") if row["command"] == "run"} == {"steady"}
    assert "too short to time them: 1 setting" in " ".join(done.stdout.split())


def test_a_prefetch_that_does_nothing_without_workers_is_never_the_answer(command, tmp_path):
    keys = f"gpus=0 dataset.samples=20 dataset.image_size=16 workers=0 {UNOPTIMISED} loader.prefetch=1,2,8"
    command(f"tune {keys} protocol=epochs tune.trials=3 out=out")
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["loader.prefetch"] == 2
    assert {row["seed"] for row in rows_of(tmp_path / "out")} == {"0"}  # so nothing was raced against it
