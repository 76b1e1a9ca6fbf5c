"""The verdict's words, from saved trials and long runs to the terminal, both pages, the chart and ranking.csv."""

import html
import re
import shutil

import pytest

from commands import rows_of
from loaderbench.cli.report import main
from loaderbench.report.overview import Overview
from loaderbench.report.terminal import ranking_text
from loaderbench.results.load import read_results
from simulated import around, in_rounds, long_run, save

DRIFT = [1.0, 0.6, 1.3, 0.8, 1.6]  # of the machine, from round to round; the geometric mean is near 1
STALLS = {"stall_share": 0.286, "early_samples_per_s": 1000.0}


def rounds(loader, speed, noise=0.0, drift=(1,) * 5, **keys):
    speeds = [own * shared for own, shared in zip(around(speed, spread=noise), drift, strict=True)]
    return in_rounds(*speeds, loader=loader, **keys)


def overruled():
    """By its windows, a would win."""
    rows = rounds("a", 1000, 0.002) + rounds("b", 800, -0.002)
    return rows, long_run(714.0, loader="a", cells=STALLS) + long_run(801.0, loader="b")


@pytest.fixture
def said(tmp_path):
    def terminal(rows, long_runs=()):
        """The page's sentence on the ranking, with its caveat, and then the terminal's text."""
        overview = Overview.of(read_results([save(tmp_path, rows, long_runs=long_runs)]))
        ranking, text = overview.rankings[0], " ".join(ranking_text(overview).split())
        assert ranking.caveat in text
        assert ranking.remedy in text
        return f"{ranking.answer} {ranking.caveat} {text.replace(ranking.caveat, '')}"

    return terminal


def test_a_clear_winner_is_named_though_the_machine_drifts(said):
    rows = rounds("a", 1000, drift=DRIFT) + rounds("b", 800, 0.01, DRIFT)
    assert said(rows, long_run(990.0, loader="a") + long_run(810.0, loader="b")).startswith(
        "a (2 workers, batch 64) is fastest at 1,000 samples/s: 1.25× (1.23–1.27) the speed of b. "
        "Long runs confirm the speed of a and b. "
    )


@pytest.mark.parametrize(
    ("third", "words"),
    [
        (500, "ties with b. They are within 4% of each other. It beats c."),
        (995, "ties with c and b. They are within 4% of it."),
    ],
)
def test_a_tie_says_how_close(said, third, words):
    text = said(rounds("a", 1000) + rounds("b", 985, 0.008) + rounds("c", third, 0.001))
    assert text.startswith(f"a (2 workers, batch 64), at 1,000 samples/s, {words}")


@pytest.mark.parametrize(
    ("noise", "cells", "words"),
    [
        (
            0.05,
            {},
            "at 1,000 samples/s. It beats c. It is within 17% of b; repeats=auto races until it is decided.",
        ),
        (0.05, {"raced": True}, "of b; to race on, run it again with the same out= or a larger budget_s."),
        (0.5, {}, "at 1,000 samples/s. It beats c. The repeats differ too much to tell it from b; repeats=auto"),
    ],
)
def test_what_is_inconclusive_comes_with_what_would_decide_it(said, noise, cells, words):
    text = said(
        rounds("a", 1000, cells=cells) + rounds("b", 970, noise, cells=cells) + rounds("c", 100, 0.01, cells=cells)
    )
    assert words in text
    assert ("inconclusive" in text, "undecided" in text) == (True, False)


def test_more_rounds_are_not_advised_where_the_long_run_is_what_is_uncertain(said):
    rows = rounds("a", 1000, 0.015, cells={"raced": True}) + rounds("b", 730, 0.014, cells={"raced": True})
    text = said(rows, long_run(714.0, loader="a", cells=STALLS) + long_run(730.0, loader="b"))
    assert re.search(r"within \d+% of a; that rests on a single long run, so raise protocol.seconds", text)


@pytest.mark.parametrize(
    ("cells", "missed"),
    [
        (STALLS, "stalls that take 29% of the time"),
        ({"early_samples_per_s": 1000.0}, "that it slows down as it goes"),
        ({"early_samples_per_s": 1000.0, "epoch_start_s": 0.8}, "the 800 ms that each epoch takes to start"),
    ],
)
def test_an_overruled_window_loses_and_what_it_missed_is_said(said, cells, missed):
    text = said(overruled()[0], long_run(714.0, loader="a", cells=cells) + long_run(801.0, loader="b"))
    assert text.startswith("b (2 workers, batch 64) is fastest at 800 samples/s: 1.12×")
    assert f"The long run decides: a delivers 714 samples/s, not 1,000. The short windows missed {missed}." in text
    assert re.search(r" 714/s 0\.89× \S+ slower by its long run", text)


def test_an_overruled_entry_that_left_the_race_early_has_one_speed_in_words_and_chart(said):
    rows = rounds("a", 1000, 0.002) + in_rounds(*[2000] * 5, *[1000] * 5, loader="b")
    text = said(rows, long_run(714.0, loader="a", cells=STALLS))
    assert re.findall(r"a delivers (\d+) samples/s|(\d+)/s 0\.36×", text) == [("505", ""), ("", "505")]


def test_trials_that_span_epochs_are_ranked_with_their_starts(said):
    seen = {"epochs_seen": 3.0, "sustained_samples_per_s": 600.0, "epoch_start_s": 1.5}
    text = said(rounds("a", 1000, 0.01, cells=seen) + rounds("b", 500, 0.01))
    assert "Whole epochs decide, each with its start of 1.5 s: a delivers 600 samples/s, not 1,000." in text
    assert "600/s fastest over whole epochs" in text
    assert "No long run" not in text


@pytest.mark.parametrize(
    ("cells", "seen"),
    [
        ({}, "25% of an epoch"),
        ({"epochs_seen": 0.001}, "under 1% of an epoch"),
        ({"epochs_seen": 1.5}, "1.5 epochs"),
        ({"epochs_seen": None, "epoch_samples": 40000}, "10% of an epoch"),
        ({"epochs_seen": None}, "4,000 samples of an epoch of unknown length"),
    ],
)
def test_an_unconfirmed_result_says_how_much_of_an_epoch_it_saw(said, cells, seen):
    rows = rounds("a", 1000, cells=cells) + rounds("b", 500, 0.01)
    assert f"No long run confirms this: a trial of a saw {seen}." in said(rows, long_run(500.0, loader="b"))


def test_a_long_run_that_is_lost_in_noise_confirms_nothing(said):
    text = said(rounds("a", 1000, drift=DRIFT), long_run(1500.0, loader="a"))
    assert "In a long run a read 1.50× its windows, which this machine's noise can explain." in text
    assert "That confirms nothing: a trial of a saw 25% of an epoch." in text


def test_a_loader_whose_long_run_fails_comes_last_with_the_cause(said):
    failed = long_run(None, "failed", {"message": "Shard 7 is cut short."}, loader="a")
    text = said(rounds("a", 1000) + rounds("b", 800, 0.01) + rounds("c", 400, 0.02), failed)
    assert text.startswith("b (2 workers, batch 64) is fastest")
    assert "The long run of a failed: Shard 7 is cut short." in text
    assert re.search(r" 3 a █+ 1,000/s 1\.25× \S+ failed", text)


def test_a_further_workload_gives_its_caveat_if_it_was_overruled(said):
    remote = {"storage": "minio"}
    rows = rounds("a", 900) + rounds("b", 500, 0.01) + rounds("c", 100, 0.01) + rounds("a", 50, ranks=2)
    rows += rounds("a", 1000, 0.002, **remote) + rounds("b", 800, -0.002, **remote)
    text = said(rows, long_run(714.0, loader="a", cells=STALLS, **remote))
    assert "MinIO: The winner changes: b " in text
    assert "a falls to 0.89×. The long run decides: a delivers 714" in text
    assert "a trial of a saw" not in text.partition("Other workloads")[2]


def test_every_file_shows_the_figures_that_decide(tmp_path, no_gallery):
    rows, long_runs = overruled()
    main([str(save(tmp_path, rows, long_runs=long_runs))])
    markdown, page, chart = (
        html.unescape((tmp_path / name).read_text(encoding="utf-8"))
        for name in ("report.md", "report.html", "figures/ranking.svg")
    )
    assert "| 714 by its long run |" in markdown
    assert "714/s by its long run (0.89×, slower)" in chart
    assert "Speeds here are those of the short windows" in page
    for text in (markdown, page):
        assert "The long run decides: a delivers 714 samples/s, not 1,000." in text
    cells = ("loader", "samples_per_s", "window_samples_per_s", "overruled_by", "verdict")
    assert [[row[name] for name in cells] for row in rows_of(tmp_path, "ranking.csv")] == [
        ["b", "800.0", "800.0", "", "fastest"],
        ["a", "714.0", "1000.0", "long_run", "slower"],
    ]


def test_long_runs_hold_across_folders_and_through_the_csv_files_alone(tmp_path, no_gallery):
    rows, long_runs = overruled()
    a, b = (
        save(tmp_path / "a", rows[:5], long_runs=long_runs[:1]),
        save(tmp_path / "b", rows[5:], long_runs=long_runs[1:]),
    )
    both, copy = tmp_path / "both", tmp_path / "copy"
    main([str(a), str(b), "--out", str(both)])
    copy.mkdir()
    for name in ("trials.csv", "long_runs.csv"):
        shutil.copy(both / name, copy)
    main([str(copy)])
    assert [row["overruled_by"] for row in rows_of(both, "ranking.csv")] == ["", "long_run"]
    assert rows_of(copy, "ranking.csv") == rows_of(both, "ranking.csv")
