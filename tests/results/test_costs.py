import pandas as pd
import pytest

from loaderbench.results.costs import Costs, demand_words
from loaderbench.results.grouping import configurations
from loaderbench.results.tables import write_tables
from loaderbench.settings import Demand
from simulated import around, save, trials

CELLS = {"cpu_ms_per_sample": 3.0, "consumer_ms_per_sample": 0.025, "serial_ms_per_sample": 0.1}
GIVEN = {"demand": 2000.0, "demand_from": "given", "needed_mb": 100.0, "total_samples": 1000, "utilization": 0.0}


def costs(speed, cells=None, **keys):
    rows = trials(*around(speed), **keys)
    (configuration,) = configurations({**row, **CELLS, **GIVEN, **(cells or {})} for row in rows)
    return Costs.of(configuration)


def test_every_figure_is_for_one_accelerator():
    found = costs(1000, ranks=2)
    figures = (found.cores_per_accelerator, found.bound, found.demand_share, found.delivered_mb_per_s)
    assert [figure.value for figure in figures] == pytest.approx([6, 10_500, 0.25, 50], rel=0.01)
    assert found.needed_mb_per_s == pytest.approx(200)


def test_the_demand_is_in_samples_whatever_the_unit():
    rows = [{**row, **GIVEN, "unit": "tokens", "units_per_s": 512 * row["samples_per_s"]} for row in trials(1000, 1000)]
    assert Costs.of(configurations(rows)[0]).demand_share.value == pytest.approx(0.5)


def test_no_bound_is_stated_where_workers_would_take_over_the_work():
    assert costs(1000, workers=0).bound is None


@pytest.mark.parametrize(
    ("speed", "cells", "keeps_up"),
    [
        (2500, {}, True),
        (1990, {"demand_from": "step", "utilization": 0.99}, True),
        (1000, {}, False),
        (1000, {"utilization": 0.99}, None),
    ],
)
def test_whether_it_keeps_up(speed, cells, keeps_up):
    assert costs(speed, cells).keeps_up is keeps_up


def test_the_summary_has_the_cores_with_their_interval(tmp_path):
    rows = [{**row, **GIVEN, "cpu_ms_per_sample": ms} for row, ms in zip(trials(500.0, 500.0), (2.0, 8.0), strict=True)]
    write_tables([save(tmp_path, rows)], tmp_path)
    (row,) = pd.read_csv(tmp_path / "summary.csv").itertuples()
    assert (row.cpu_ms_per_sample, row.cores_per_accelerator, row.demand_share) == (4, 8, 0.25)
    assert row.cores_per_accelerator_low < 4 < 16 < row.cores_per_accelerator_high


def test_trials_without_the_columns_have_no_costs():
    lacking = [{name: cell for name, cell in row.items() if name not in CELLS | GIVEN} for row in trials(1.0, 2.0)]
    found = Costs.of(configurations(lacking)[0])
    assert {found.demand, found.cpu_ms, found.cores_per_accelerator, found.bound, found.keeps_up} == {None}


def test_a_published_demand_is_named():
    assert demand_words(Demand.of("mlperf_resnet50_h100")).startswith("1,786 samples/s (MLPerf Storage's ResNet-50")
