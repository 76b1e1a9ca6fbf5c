import itertools
import math

import matplotlib.style
import pytest
from matplotlib.text import Text

from loaderbench.report.figures.canvas import STYLE, render
from loaderbench.report.figures.gallery import choose_charts
from loaderbench.report.palette import Palette
from loaderbench.report.ranking import rankings
from loaderbench.results.grouping import configurations
from loaderbench.results.load import read_results
from loaderbench.results.naming import ConfigNames
from simulated import LOADERS, around, save, study, trials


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


@pytest.fixture(autouse=True)
def style():
    with matplotlib.style.context(["default", STYLE]):
        yield


def test_every_figure_of_13_loaders_has_all_its_text_inside_and_apart(tmp_path):
    rows = study(repeats=2, **{"dataset.path": "/data/" + "W" * 70})
    epochs = {"first_epoch_samples_per_s": 100.0, "later_epochs_samples_per_s": 900.0}
    rows = [row | epochs if row["storage"] != "local" else row for row in rows]
    charts = charts_of(tmp_path, [row | {"shuffle_quality": 1 if len(row["loader"]) % 2 else 0.08} for row in rows])
    assert len(charts) == 18
    assert not charts.pop("speed_by_padding")  # which images do not have
    for kind, (chart, *_) in charts.items():
        figure = drawn(chart)
        figure.draw_without_rendering()
        boxes = [(text.get_text(), text.get_window_extent().padded(-1)) for text in texts(figure)]
        assert not [text for text, box in boxes if not all(figure.bbox.contains(*at) for at in box.corners())], kind
        assert not [(a, b) for (a, one), (b, other) in itertools.combinations(boxes, 2) if one.overlaps(other)], kind


def test_a_figure_needs_its_axis(tmp_path):
    charts = charts_of(tmp_path, trials(100.0))
    assert {kind for kind in charts if charts[kind]} == {"where_time_goes", "waits_over_time", "wait_tail"}


def test_different_settings_get_a_panel_each_and_a_gap_is_not_zero(tmp_path):
    rows = trials(None, status="timeout", workers=1)
    for model, workers, speed in [("none", 0, 100), ("none", 2, 300), ("resnet18", 0, 10), ("resnet18", 2, 30)]:
        rows += trials(*around(speed), model=model, workers=workers)
    bare, with_model = charts_of(tmp_path, rows)["speed_by_workers"]
    assert ("no model" in bare.fixed, "resnet18" in with_model.fixed) == (True, True)
    assert "pytorch at 1 (timeout)" in bare.note
    assert drawn(bare).axes[0].lines[0].get_ydata() == pytest.approx([100, math.nan, 300], nan_ok=True)
    assert drawn(with_model).axes[0].lines[0].get_ydata() == pytest.approx([10, 30])


def test_a_line_never_joins_two_ways_of_timing(tmp_path):
    rows = trials(100.0, batch_size=16) + trials(200.0) + trials(50.0, batch_size=128, cells={"timed_as": "epochs"})
    (chart,) = charts_of(tmp_path, rows)["speed_by_batch_size"]
    assert drawn(chart).axes[0].lines[0].get_ydata() == pytest.approx([100, 200, math.nan], nan_ok=True)
    assert "timed another way" in chart.note


def test_storage_shows_the_slow_down_over_local_and_calls_the_link_simulated(tmp_path):
    rows = trials(9.0, protocol="epochs", cells={"total_s": 10.0})
    rows += trials(9.0, protocol="epochs", storage="minio", network="aws", cells={"total_s": 11.3})
    (chart,) = charts_of(tmp_path, rows)["time_by_storage"]
    assert {"11.3 s (+13%)", "MinIO, simulated aws link"} <= {text.get_text() for text in texts(drawn(chart))}


@pytest.mark.parametrize("unit", ["CPU rank", "GPU"])
def test_speed_up_and_efficiency_name_what_the_ranks_were(tmp_path, unit):
    rows = []
    for ranks, speed in [(1, 100.0), (2, 150.0), (4, 200.0)]:
        rows += trials(speed, ranks=ranks, **({"gpus": ranks, "device": "cuda"} if unit == "GPU" else {}))
    charts = charts_of(tmp_path, rows)
    for kind, expected in [("speed_up_by_ranks", [1, 1.5, 2]), ("efficiency_by_ranks", [100, 75, 50])]:
        axes = drawn(charts[kind][0]).axes[0]
        assert (list(axes.lines[0].get_ydata()), axes.get_xlabel()) == (pytest.approx(expected), f"{unit}s")
