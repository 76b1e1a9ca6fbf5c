"""Remote data is ranked by its first epoch, since only some libraries read later ones from a cache."""

import pytest

from commands import rows_of
from libraries import require_minio
from loaderbench.report.comparison import compare
from loaderbench.report.overview import Overview
from loaderbench.report.terminal import ranking_text
from loaderbench.results.grouping import BY_STORAGE, configurations, pairs
from loaderbench.results.load import Results
from reports import publish
from simulated import around, in_rounds, save

EPOCHS = {"protocol": "epochs", "protocol.epochs": 2}


def remote(loader, first, later, apart=True, **cells):
    rows = in_rounds(*around(2 / (1 / first + 1 / later)), loader=loader, storage="minio", cells=cells, **EPOCHS)
    speeds = (
        {"first_epoch_samples_per_s": one, "later_epochs_samples_per_s": other}
        for one, other in zip(around(first), around(later), strict=True)
    )
    return [row | own for row, own in zip(rows, speeds, strict=True)] if apart else rows


def said(rows):
    return " ".join(ranking_text(Overview.of(Results([], rows))).split())


def test_a_cached_epoch_does_not_win_the_ranking_and_is_shown_apart(tmp_path, no_gallery):
    rows = remote("litdata", 77, 175) + remote("webdataset", 77.5, 77)
    later = "In later ones, which a cache may serve: webdataset 77.0/s and litdata 175/s."
    assert "Take webdataset with 2 workers and batch 64. As far as can be told it is as fast as litdata" in said(rows)
    assert later in said(rows)
    publish([save(tmp_path, rows)], tmp_path)
    _, second = rows_of(tmp_path, "ranking.csv")
    assert (second["verdict"], second["overruled_by"]) == ("tie", "")
    assert [float(second[f"{which}samples_per_s"]) for which in ("", "later_epochs_")] == pytest.approx([77, 175])
    assert all(later in (tmp_path / name).read_text() for name in ("report.html", "report.md"))


def test_beside_local_data_too():
    local = [row for name in ("litdata", "webdataset", "hub") for row in in_rounds(*around(154), loader=name, **EPOCHS)]
    rows = local + remote("litdata", 77, 175) + remote("webdataset", 77, 77)
    assert [pair.ratio().value for pair in pairs(configurations(rows), BY_STORAGE)] == pytest.approx([0.5, 0.5])
    assert "litdata 175/s" in said(rows).partition("Other workloads")[2]


@pytest.mark.parametrize("apart", [False, True])
def test_a_first_epoch_is_never_held_against_pooled_ones(apart):
    text = said(remote("litdata", 77, 175, apart=False) + remote("webdataset", 50, 200, apart=apart))
    assert ("107/s" in text, "80.0/s" in text) == (True, True)
    assert "These speeds pool the first epoch with later ones" in text


@pytest.mark.parametrize(("apart", "later"), [(False, 175), (True, 77)])
def test_nor_by_compare(apart, later):
    old, new = configurations(remote("litdata", 77, later, apart)), configurations(remote("litdata", 77, 175))
    (change,) = compare(old, new).changes
    assert change.ratio.value == pytest.approx(1)


def test_speeds_in_tokens_keep_their_proportion(tmp_path, no_gallery):
    rows = [row | {"units_per_s": 10 * row["samples_per_s"]} for row in remote("litdata", 77, 175, unit="tokens")]
    publish([save(tmp_path, rows)], tmp_path)
    (row,) = rows_of(tmp_path, "ranking.csv")
    assert [float(row["samples_per_s"]), float(row["units_per_s"])] == pytest.approx([77, 770])
    assert "litdata 1,750/s" in said(rows)


@pytest.mark.parametrize("protocol", ["steady", "epochs"])
def test_a_remote_trial_records_its_epochs_apart(trials, protocol):
    require_minio()
    (row,) = trials(f"storage=minio dataset.samples=16 dataset.image_size=16 workers=0 protocol={protocol}")
    first, later = row["first_epoch_samples_per_s"], row["later_epochs_samples_per_s"]
    assert row["samples_per_s"] == pytest.approx(first if protocol == "steady" else 2 / (1 / first + 1 / later))
