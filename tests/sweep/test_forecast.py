import json
import re

import pytest

from commands import rows_of
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.errors import UsageError
from loaderbench.sweep import forecast

SMALL = "gpus=0 dataset.samples=101 dataset.image_size=32 workers=0"


@pytest.fixture
def stage(sweep):
    def planned(keys):
        configs, options = expand(f"{SMALL} {keys}".split(), True, Groups())
        return sweep.plan(configs), options

    return planned


def test_a_race_is_forecast_by_its_budget(stage):
    text = forecast.forecast([stage("batch_size=2,4 repeats=auto budget_s=60")])
    assert text == "Racing 2 configurations for up to about 60 s."


def test_the_fewest_rounds_count_where_they_outlast_the_budget(stage):
    slow = stage("batch_size=4 repeats=auto budget_s=10 model=emulated model.step_ms=10000")
    (minutes,) = re.findall(r"about (\d+) min", forecast.forecast([slow]))
    assert int(minutes) >= 3 * 9 * 10 / 60  # three rounds, of four steps of warm-up and five in the window


def test_the_presets_that_follow_are_part_of_the_time(stage):
    stages = [stage(f"batch_size=2,4 repeats=auto budget_s={seconds}") for seconds in (60, 120)]
    assert forecast.forecast(stages).endswith("60 s, then 2 more configurations: about 3 min in all.")


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_too_little_data_and_a_busy_host_are_named_before_any_trial(stage, monkeypatch, share):
    said = []
    monkeypatch.setattr(forecast, "others_share", lambda seconds: share)
    monkeypatch.setattr(forecast.log, "warning", lambda text, *values: said.append(text % values))
    forecast.announce_run([stage("batch_size=101,200")])
    assert said[0].startswith("Too little data to time steadily: supply at least 4,000 samples, not 101.")
    assert ["using 50% of this host's CPU" in text for text in said[1:]] == [True] * bool(share)


def test_a_demand_changes_no_id_and_is_checked():
    (plain,), _ = expand([], False, Groups())
    (asked,), options = expand(["demand=mlperf_resnet50_h100"], False, Groups())
    assert (asked.id, options.demand) == (plain.id, "mlperf_resnet50_h100")
    for wrong in ("0", "fast", "inf"):
        with pytest.raises(UsageError, match="demand must be"):
            expand([f"demand={wrong}"], False, Groups())


def test_the_demand_is_the_steps_until_a_resumed_run_gives_one(command, tmp_path):
    keys = f"run {SMALL} batch_size=8 protocol=epochs repeats=1 model=emulated model.step_ms=2 out=out"
    found = []
    for more in ("", "demand=123"):
        assert command(f"{keys} {more}").returncode == 0
        (row,) = rows_of(tmp_path / "out", "summary.csv")
        (record,) = (tmp_path / "out/trials").glob("*.json")
        found.append((float(row["demand"]), row["demand_from"], json.loads(record.read_text())["row"]["started_at"]))
        cores = float(row["demand"]) * float(row["cpu_ms_per_sample"]) / 1000
        assert float(row["cores_per_accelerator"]) == pytest.approx(cores)
    assert found == [(4000, "step", found[0][2]), (123, "given", found[0][2])]
