import shutil

import pandas as pd
import pytest

from commands import rows_of
from loaderbench.errors import UsageError
from loaderbench.results.columns import COLUMNS, Metrics
from loaderbench.results.tables import write_tables
from loaderbench.timing.aggregator import Measurement
from simulated import around, long_run, save, trials


def summary(path, rows):
    write_tables([save(path, rows)], path)
    return pd.read_csv(path / "summary.csv")


def test_a_summary_row_has_the_geometric_mean_and_the_cost_of_reading(tmp_path):
    (row,) = summary(tmp_path, trials(100.0, 400.0, storage="minio")).itertuples()
    assert (row.samples_per_s, row.read_amplification, row.requests_per_1000_samples) == (200, 1.5, 500)
    assert row.ci_low < 100 < 400 < row.ci_high
    assert "Repeats differ by" in row.warnings


@pytest.mark.parametrize("column", ["machine_id", "dataset_fingerprint", "loader_version", "timed_as"])
def test_nothing_is_pooled_across(tmp_path, column):
    rows = trials(100.0, 100.0) + trials(300.0, cells={column: "epochs"})
    assert sorted(summary(tmp_path, rows).samples_per_s) == [100, 300]


def test_the_speed_of_a_trial_that_was_not_ok_never_counts(tmp_path):
    rows = trials(100.0, 100.0) + trials(9000.0, status="invalid") + trials(None, status="failed")
    (row,) = summary(tmp_path, rows).itertuples()
    assert (row.samples_per_s, row.trials, row.ok_trials, row.status) == (100, 4, 2, "invalid")
    assert "2 of 4 repeats went wrong" in row.warnings


@pytest.mark.parametrize(("speed", "warned"), [(200, False), (260, True)])
def test_a_speed_up_beyond_linear_is_warned_of(tmp_path, speed, warned):
    frame = summary(tmp_path, trials(*around(100)) + trials(*around(speed), ranks=2))
    assert ("2 CPU ranks ran 2.60 times" in str(frame.warnings.tolist())) == frame.warnings.notna().any() == warned


def test_the_parts_add_up_to_the_summarys_speed(tmp_path):
    summary(tmp_path, trials(100.0, 400.0))
    parts = pd.read_csv(tmp_path / "breakdown.csv").set_index("part").samples_per_s
    assert parts.to_dict() == pytest.approx({"rank=0": 200, "class=1.10": 50, "class==cmd": 150})


def test_a_source_is_never_overwritten(tmp_path):
    run, other, bare = save(tmp_path / "run", trials(1.0)), save(tmp_path / "other", trials(2.0)), tmp_path / "bare"
    write_tables([run], run)
    bare.mkdir()
    shutil.copy(run / "trials.csv", bare)
    with (bare / "trials.csv").open("a") as file:
        file.write("\n\n")
    before = (bare / "trials.csv").read_bytes()
    for sources, out in [([other], bare), ([bare, other], bare), ([other], run), ([run, other], run)]:
        with pytest.raises(UsageError, match="results of its own"):
            write_tables(sources, out)
    write_tables([bare], bare)
    assert (bare / "trials.csv").read_bytes() == before
    assert len(pd.read_csv(bare / "summary.csv")) == 1


def test_long_runs_get_a_sheet_of_their_own_which_no_later_report_inherits(tmp_path):
    out = tmp_path / "out"
    write_tables([save(tmp_path / "a", trials(*around(100)), long_runs=long_run(70.0))], out)
    assert [(row["timed_as"], row["sustained_samples_per_s"]) for row in rows_of(out, "long_runs.csv")] == [
        ("long", "70.0")
    ]
    assert [row["timed_as"] for row in rows_of(out)] == ["steady"] * 5
    write_tables([save(tmp_path / "b", trials(*around(200)))], out)
    assert not (out / "long_runs.csv").exists()


def test_every_metric_has_a_column():
    assert Metrics.__annotations__.keys() <= COLUMNS.keys()
    assert Measurement.__annotations__.keys() - Metrics.__annotations__.keys() == {"warnings"}
