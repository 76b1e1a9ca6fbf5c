"""Speeds of text, audio and video are judged and shown in the data's own unit."""

import pytest

from commands import rows_of
from loaderbench import measure
from loaderbench.errors import UsageError
from loaderbench.report.overview import Overview
from loaderbench.report.terminal import ranking_text
from loaderbench.results.load import Results
from loaderbench.results.speeds import Speeds
from reports import publish
from simulated import around, long_run, save, trials


def in_units(rows, each, unit="tokens", padding=0.5):
    counted = ({"unit": unit, "units_per_s": each * row["samples_per_s"], "padding_share": padding} for row in rows)
    return [row | units for row, units in zip(rows, counted, strict=True)]


def candidates():
    """The first delivers more documents, and the second more tokens."""
    text = {"dataset": "random_text"}
    return in_units(trials(*around(200), **text), 10) + in_units(trials(*around(100), loader="spdl", **text), 40)


def test_the_ranking_goes_by_units():
    overview = Overview.of(Results([], candidates()))
    assert overview.rankings[0].answer.startswith("spdl (2 workers, batch 64) is fastest at 4,000 tokens/s: 2.00×")
    assert "2000 documents" in overview.rankings[0].title
    assert "Tokens a second" in ranking_text(overview)


def test_each_column_of_the_tables_holds_what_its_name_says(tmp_path):
    folder = save(tmp_path / "run", candidates())
    page = publish([folder], folder).read_text()
    assert "Tokens/s" in page
    assert "Samples/s" not in page
    for name in ("ranking.csv", "summary.csv"):
        (row,) = (row for row in rows_of(folder, name) if row["loader"] == "spdl")
        figures = [float(row[column]) for column in ("samples_per_s", "units_per_s", "padding_share")]
        assert (row["unit"], figures) == ("tokens", pytest.approx([100, 4000, 0.5], rel=1e-3))


def test_loaders_that_count_different_units_are_not_ranked_together():
    own = {"loader": "custom", "dataset": "custom"}
    rows = in_units(trials(*around(100), **own), 10) + in_units(trials(*around(100), workers=4, **own), 9, "frames")
    rankings = Overview.of(Results([], rows)).rankings
    assert sorted((ranking.unit, len(ranking.entries)) for ranking in rankings) == [("frames", 1), ("tokens", 1)]


def test_a_long_run_is_compared_with_the_windows_in_units():
    """It met shorter documents, and so more of them."""
    (long,) = in_units(long_run(200), 5)
    assert Speeds(in_units(trials(*around(100)), 10), long).correction.factor == 1


def test_measure_counts_the_units_of_the_timed_batches_alone():
    batches = [[length] * 4 for length in range(1, 21)]
    found = measure(batches, protocol="cutoff", batches=4, count=len, units=lambda batch: (sum(batch), 24))
    assert (found.units, found.padding_share) == (4 * (2 + 3 + 4), 0.5)
    assert found.units_per_s == pytest.approx(3 * found.samples_per_s)
    assert measure(batches, protocol="epochs", count=len, units=sum).padding_share is None


@pytest.mark.parametrize("answer", ["3", -1, [1, 2], (5, 4), float("nan"), None])
def test_a_wrong_count_of_units_is_refused(answer):
    with pytest.raises(UsageError, match="`units` must return"):
        measure([[1, 2]] * 3, protocol="epochs", count=len, units=lambda batch: answer)


def test_a_custom_loader_reports_units_over_ranks(trials, tmp_path):
    (tmp_path / "own.py").write_text("make = lambda spec: [[spec.rank + 1] * 8] * 5\ntokens = lambda b: (sum(b), 16)")
    own = f"dataset=random loader=custom loader.factory={tmp_path}/own.py:make loader.units={tmp_path}/own.py:tokens"
    (row,) = trials(f"{own} loader.unit=tokens ranks=2 protocol=epochs protocol.epochs=1")
    assert (row["unit"], row["units"], row["padding_share"]) == ("tokens", 5 * (8 + 16), 0.25)
    with pytest.raises(UsageError, match=r"Give both loader\.units"):
        trials(own)


def test_an_image_is_its_own_unit(trials):
    (row,) = trials("workers=0")
    assert (row["unit"], row["units"], row["padding_share"]) == ("images", row["samples"], 0)
