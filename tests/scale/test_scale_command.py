"""loaderbench scale, on result folders with known batch times."""

import subprocess
import sys

import numpy as np
import pytest

import simulated
from commands import rows_of
from loaderbench.cli.main import main
from loaderbench.results.folder import ResultFolder
from loaderbench.results.load import read_results
from loaderbench.scale.projection import measured_loaders

SMALL = ["--ranks", "1,4,20", "--steps", "20"]
CUSTOM = {"loader": "custom", "workers": 0}


def add(path, seconds=0.1, warm_up=10, steps=50, status="ok", **keys):
    """Two trials whose batches of 64 take `seconds`, after a warm-up that is much slower."""
    waits = np.array([5.0] * warm_up + [seconds] * steps)
    done = waits.cumsum()
    trace = {"asked": done - waits, "arrived": done, "began": done, "done": done, "samples": np.full(len(done), 64)}
    trace |= {"rank": np.zeros(len(done), int), "epoch": np.zeros(len(done), int)}
    trace["in_window"] = np.arange(len(done)) >= (0 if keys.get("protocol") == "epochs" else warm_up)
    for row in simulated.trials(64 / seconds, 64 / seconds, status=status, **keys):
        ResultFolder(path).save({"row": row, "machine": simulated.MACHINE}, trace)
    return path


def loaders_of(path, prefetch=None):
    return measured_loaders(read_results([path]), prefetch, None)


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    path = tmp_path_factory.mktemp("results")
    add(path, 0.1, **CUSTOM, **{"loader.factory": "=<b>.py:make"})
    add(path, 0.05, workers=2, **{"loader.prefetch": 3})
    add(path, 0.2, workers=1, **{"loader.prefetch": 3})
    add(path, 9, model="emulated")
    add(path, 9, ranks=2)
    add(path, 9, status="invalid", loader="webdataset")
    code = "import sys; from loaderbench.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-P", "-c", code, "scale", path, *SMALL, "--step-ms", "100"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return path, rows_of(path, "scale.csv"), done


def test_the_sheet_has_a_row_for_each_configuration_barrier_and_size(scaled):
    _, rows, _ = scaled
    assert list(rows[0])[:6] == ["loader", "barrier", "ranks", "samples_per_s", "efficiency", "step_spread"]
    assert len(rows) == 3 * 5 * 3
    expected = {("custom", "0", "0"): 64 / 0.2, ("pytorch", "2", "6"): 64 / 0.1, ("pytorch", "1", "3"): 64 / 0.2}
    for row in rows:
        alone = expected[row["loader"], row["workers"], row["queue_depth"]]
        assert float(row["samples_per_s"]) == pytest.approx(alone * int(row["ranks"]))
        assert float(row["efficiency"]) == pytest.approx(1)


def test_a_short_trace_is_warned_of_where_it_is_short(scaled):
    _, rows, done = scaled
    assert {row["ranks"] for row in rows if "misses the tail" in row["warnings"]} == {"20"}
    assert "96 batches is too short for 20 ranks" in done.stderr  # less each worker's first, in two repeats
    assert "Left out 2 configurations" in done.stderr


def test_the_figures_are_labelled_and_survive_a_later_report(scaled):
    path, rows, _ = scaled
    (path / "report.html").unlink()
    assert main(["report", str(path)]) == 0
    page, figures = (path / "report.html").read_text(encoding="utf-8"), list(path.glob("figures/scale-*.svg"))
    assert len(figures) == 6
    for figure in figures:
        assert f'title="{figure.stem}"' in page
        assert "Projection: " in figure.read_text(encoding="utf-8")
    assert "projections, not measurements" in page
    assert "<b>.py" not in page
    assert {row["loader.factory"] for row in rows} == {"'=<b>.py:make", ""}


def test_a_damaged_section_does_not_stop_the_report(tmp_path, capsys):
    (add(tmp_path) / "sections").mkdir()
    (tmp_path / "sections" / "scale.json").write_text('{"title": 1}')
    assert main(["report", str(tmp_path)]) == 0
    assert "scale.json is damaged" in capsys.readouterr().err


def test_an_unknown_queue_is_guessed_aloud_or_given(tmp_path):
    add(tmp_path, loader="custom", workers=3)
    (guessed,), (given,) = loaders_of(tmp_path), loaders_of(tmp_path, prefetch=1)
    assert (guessed.feed.depth, given.feed.depth, given.cautions) == (6, 1, ())
    assert "--prefetch" in guessed.cautions[0].text


def test_the_start_of_a_whole_epoch_is_not_taken_for_a_stall(tmp_path):
    (measured,) = loaders_of(add(tmp_path, warm_up=1, protocol="epochs", **CUSTOM))
    assert measured.feed.trace.samples_per_s == pytest.approx(640)
    assert "start-up is not replayed" in measured.cautions[0].text


def test_a_sample_has_its_measured_size(tmp_path):
    assert loaders_of(add(tmp_path))[0].feed.sample_bytes == 40_000


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"model": "emulated"}, [], "model=none ranks=1"),
        ({}, ["--barriers", "bps"], "did you mean bsp"),
        ({}, ["--stragglers", "0.1"], "set --step-ms"),
        ({"cells": {"needed_mb": None}}, ["--storage-mbps", "10"], "set --sample-kb"),
        ({"steps": 0}, [], "no batch times"),
    ],
)
def test_what_cannot_be_projected_is_refused(tmp_path, capsys, keys, options, message):
    assert main(["scale", str(add(tmp_path, **keys)), *options]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "scale.csv").exists()


def test_a_folder_without_a_whole_trace_or_a_missing_one_is_refused(tmp_path, capsys):
    for trace in add(tmp_path).glob("traces/*.npz"):
        trace.write_bytes(b"PK\x03\x04 cut short")
    assert (main(["scale", str(tmp_path)]), main(["scale", str(tmp_path / "none")])) == (2, 2)
    errors = capsys.readouterr().err
    assert "is damaged" in errors
    assert "is no folder" in errors


@pytest.mark.parametrize("option", ["--ranks=0", "--ranks=8,", "--step-ms=nan", "--tail=1", "--stragglers=5"])
def test_a_number_out_of_range_is_refused(tmp_path, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["scale", str(tmp_path), option])
    assert option.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
