import itertools
import math
import random

import matplotlib.style
import pytest
from matplotlib.text import Text

from loaderbench.report.figures.by_axis import speed_by_workers
from loaderbench.report.figures.by_loader import ranked_speeds
from loaderbench.report.figures.canvas import STYLE, render
from loaderbench.report.figures.gallery import HEADLINE, choose_charts
from loaderbench.report.figures.panels import panels
from loaderbench.report.palette import Palette
from loaderbench.report.ranking import rankings
from loaderbench.results.grouping import configurations
from loaderbench.results.load import read_results
from loaderbench.results.naming import ConfigNames
from simulated import LOADERS, around, in_rounds, save, study, trials

FOUR = ("deeplake", "pytorch", "torchdata", "webdataset")
COSTS = {"cpu_ms_per_sample": 3.0, "serial_ms_per_sample": 0.1, "demand": 400 / 0.224}
COSTS |= {"demand_from": "mlperf_resnet50_h100"}


def charts_of(path, rows):
    results = read_results([save(path, rows, traces=True)])
    found = configurations(results.rows)
    names = ConfigNames(found)
    return choose_charts(results, found, rankings(found, names), names)[0]


def drawn(chart):
    return render(chart, Palette(LOADERS))


def texts(figure):
    """Those that are drawn: an axis keeps labels for ticks beyond its ends."""
    hidden = set()
    for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
        low, high = sorted(axis.get_view_interval())
        hidden |= {tick.label1 for tick in axis.get_major_ticks() if not low <= tick.get_loc() <= high}
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text() and text not in hidden]


def clashes(chart):
    """The texts that leave the figure, and the pairs that overlap."""
    figure = drawn(chart)
    figure.draw_without_rendering()
    boxes = [(text.get_text(), text.get_window_extent().padded(-1)) for text in texts(figure)]
    outside = [text for text, box in boxes if not all(figure.bbox.contains(*at) for at in box.corners())]
    return outside + [(a, b) for (a, one), (b, other) in itertools.combinations(boxes, 2) if one.overlaps(other)]


@pytest.fixture(autouse=True)
def style():
    with matplotlib.style.context(["default", STYLE]):
        yield


def test_every_figure_of_13_loaders_has_all_its_text_inside_and_apart(tmp_path):
    rows = study(repeats=2, **{"dataset.path": "/data/" + "W" * 70})
    epochs = {"first_epoch_samples_per_s": 100.0, "later_epochs_samples_per_s": 900.0}
    rows = [row | epochs if row["storage"] != "local" else row for row in rows]
    rows = [row | COSTS if row["protocol"] == "steady" else row for row in rows]
    rows += [
        row | {"ranks": 4, "trial_id": f"4{row['trial_id']}"} for row in rows if row["ranks"] == 2 and not row["rect"]
    ]
    charts = charts_of(tmp_path, [row | {"shuffle_quality": 1 if len(row["loader"]) % 2 else 0.08} for row in rows])
    assert len(charts) == 20
    assert not charts.pop("speed_by_padding")  # which images do not have
    for kind, (chart, *_) in charts.items():
        assert not clashes(chart), kind


@pytest.mark.parametrize("speed", [4_500, 45_000, 450_000, 4_500_000])
def test_the_ticks_of_a_high_speed_stay_apart(speed):
    rival = trials(*around(speed / 2), loader="huggingface", decoder="native")  # its long label narrows the axis
    found = configurations(trials(*around(speed), loader="pytorch") + rival)
    assert not clashes(ranked_speeds(rankings(found, ConfigNames(found))[0]))


@pytest.mark.parametrize(("costs", "cores"), [({"cpu_ms_per_sample": 2.0}, [1.8, 1.2]), ({}, [1.0, 1.0])])
def test_busy_cores_leave_out_the_start_up_where_trials_recorded_that(tmp_path, costs, cores):
    rows = trials(900.0, loader="ffcv") + trials(600.0, loader="pytorch")
    (chart,) = charts_of(tmp_path, [row | {"cpu_s": 5.0, "total_s": 5.0} | costs for row in rows])["speed_against_cpu"]
    places = {line.get_label(): line.get_xdata() for line in drawn(chart).axes[0].lines}
    assert [*places["ffcv"], *places["pytorch"]] == pytest.approx(cores)


def test_a_figure_needs_its_axis(tmp_path):
    charts = charts_of(tmp_path, trials(100.0))
    assert {kind for kind in charts if charts[kind]} == {"where_time_goes", "waits_over_time", "wait_tail"}


def test_lone_lines_share_a_figure_and_a_gap_is_not_zero(tmp_path):
    rows = trials(None, status="timeout", workers=1)
    for model, workers, speed in [("none", 0, 100), ("none", 2, 300), ("resnet18", 0, 10), ("resnet18", 2, 30)]:
        rows += trials(*around(speed), model=model, workers=workers)
    (chart,) = charts_of(tmp_path, rows)["speed_by_workers"]
    lines = {line.get_label(): line.get_ydata() for line in drawn(chart).axes[0].lines}
    assert "model" not in chart.fixed
    assert "pytorch, no model at 1 (timeout)" in chart.note
    assert lines["pytorch, no model"] == pytest.approx([100, math.nan, 300], nan_ok=True)
    assert lines["pytorch, resnet18"] == pytest.approx([10, 30])


def test_workloads_with_several_loaders_get_a_figure_each(tmp_path):
    rows = []
    for loader, model, workers in itertools.product(FOUR[:2], ("none", "resnet18"), (0, 2)):
        rows += trials(*around(100), loader=loader, model=model, workers=workers)
    bare, with_model = charts_of(tmp_path, rows)["speed_by_workers"]
    assert ("no model" in bare.fixed, "resnet18" in with_model.fixed) == (True, True)


def test_no_kind_has_two_figures_of_one_row_each(tmp_path):
    charts = charts_of(tmp_path, study(["pytorch"]) + study(["pytorch"], seed=1))
    assert {kind for kind, of_kind in charts.items() if of_kind[1:]} == {"where_time_goes"}
    assert all(len(drawn(chart).axes[0].get_yticks()) > 1 for chart in charts["where_time_goes"])
    assert not charts["speed_up_by_ranks"] + charts["efficiency_by_ranks"]


def changed(factors, noise=0.01, rounds=4, seed=0, cells=None, **keys):
    """Four loaders before and after a change, on a machine whose speed doubles from round to round."""
    rng, rows = random.Random(seed), []
    for loader, factor in zip(FOUR, factors, strict=True):
        for speed, own in ((100, {}), (100 * factor, keys)):
            speeds = (speed * 2**number * rng.lognormvariate(0, noise) for number in range(rounds))
            rows += in_rounds(*speeds, loader=loader, cells=cells, **own)
    return rows


@pytest.mark.parametrize(
    ("factors", "title"),
    [
        ((0.5, 0.6, 0.7, 0.8), "Filtering by class lowers the speed of all 4 loaders by 20–50%"),
        (
            (1, 1, 1, 0.5),
            "Filtering by class lowers the speed of webdataset by 50%; no effect on the others could be told",
        ),
        (
            (1.5, 1.5, 0.5, 0.5),
            "raises the speed of deeplake and pytorch by 50% and lowers that of torchdata and webdata",
        ),
        ((1, 1, 1, 1), "Filtering by class: no effect on speed could be told, within 1%"),
    ],
)
def test_a_title_states_what_the_paired_rounds_bear_out(tmp_path, factors, title):
    (chart,) = charts_of(tmp_path, changed(factors, noise=0.0005, filter='["0"]'))["speed_by_filter"]
    assert title in chart.title
    assert chart.note.startswith("Geometric means of 4 paired rounds")


def test_one_repeat_gives_no_percentage(tmp_path):
    (chart,) = charts_of(tmp_path, changed([1.53] * 4, rounds=1, filter='["0"]'))["speed_by_filter"]
    assert "too few repeats" in chart.title
    assert not [text for text in texts(drawn(chart)) if "%" in text.get_text()]


def test_noise_is_seldom_a_finding():
    def title(seed):
        found = configurations(changed([1] * 4, noise=0.1, rounds=3, seed=seed, workers=4))
        names = ConfigNames(found)
        return speed_by_workers(panels(found, ["workers"], names)[0], names).title

    assert sum("no effect on speed" not in title(seed) for seed in range(300)) <= 0.07 * 300


def test_the_demand_is_drawn_on_the_storage_and_sets_the_cores(tmp_path):
    charts = charts_of(tmp_path, changed([0.5] * 4, cells=COSTS, storage="minio"))
    (storage,), (cores,) = charts["time_by_storage"], charts["cores_per_accelerator"]
    (line,) = (line for line in drawn(storage).axes[0].lines if line.get_label() == "demand")
    assert "MLPerf" in storage.note
    assert line.get_xdata()[0] == pytest.approx(1786, abs=1)
    assert cores.title == "Each accelerator needs 5.4 cores for loading; this host has 8"
    assert all(drawn(chart).get_size_inches() == pytest.approx((7.04, 3.96)) for chart in (storage, cores))
    assert tuple(charts)[: len(HEADLINE)] == HEADLINE


def test_a_line_never_joins_two_ways_of_timing(tmp_path):
    rows = trials(100.0, batch_size=16) + trials(200.0) + trials(50.0, batch_size=128, cells={"timed_as": "epochs"})
    (chart,) = charts_of(tmp_path, rows)["speed_by_batch_size"]
    assert drawn(chart).axes[0].lines[0].get_ydata() == pytest.approx([100, 200, math.nan], nan_ok=True)
    assert "timed another way" in chart.note


def test_two_ways_of_timing_are_two_lines_that_are_not_compared(tmp_path):
    rows = []
    for size, timed_as in {16: "steady", 32: "steady", 128: "epochs", 256: "epochs"}.items():
        rows += trials(*around(size), batch_size=size, cells={"timed_as": timed_as})
    (chart,) = charts_of(tmp_path, rows)["speed_by_batch_size"]
    lines = {line.get_label(): line.get_ydata() for line in drawn(chart).axes[0].lines}
    assert lines["pytorch, steady window"] == pytest.approx([16, 32])
    assert lines["pytorch, protocol=steady, whole epochs"] == pytest.approx([128, 256])
    assert "no loader has a comparable result" in chart.title


def test_storage_shows_the_slow_down_over_local_and_calls_the_link_simulated(tmp_path):
    rows = trials(9.0, 9.0, protocol="epochs", cells={"total_s": 10.0})
    rows += trials(9.0, 9.0, protocol="epochs", storage="minio", network="aws", cells={"total_s": 11.3})
    (chart,) = charts_of(tmp_path, rows)["time_by_storage"]
    assert {"11.3 s (+13%)", "MinIO, simulated aws link"} <= {text.get_text() for text in texts(drawn(chart))}


@pytest.mark.parametrize("unit", ["CPU rank", "GPU"])
def test_speed_up_and_efficiency_name_what_the_ranks_were(tmp_path, unit):
    rows = []
    for ranks, speed in [(1, 100.0), (2, 150.0), (4, 200.0)]:
        rows += trials(speed, ranks=ranks, **({"gpus": ranks, "device": "cuda"} if unit == "GPU" else {}))
    charts = charts_of(tmp_path, rows)
    for kind, expected in {
        "speed_by_ranks": [100, 150, 200],
        "speed_up_by_ranks": [1, 1.5, 2],
        "efficiency_by_ranks": [100, 75, 50],
    }.items():
        axes = drawn(charts[kind][0]).axes[0]
        assert (list(axes.lines[0].get_ydata()), axes.get_xlabel()) == (pytest.approx(expected), f"{unit}s")
