"""What the terminal, report.md, report.html and ranking.csv open with."""

import json
import re
import shutil
from pathlib import Path

import pytest

from commands import rows_of
from loaderbench.cli.report import main
from loaderbench.config.groups import Groups
from loaderbench.report.overview import Overview, variations
from loaderbench.report.palette import Palette, palette_key
from loaderbench.report.ranking import save_rankings
from loaderbench.report.terminal import ranking_text
from loaderbench.results.load import Results, read_results
from reports import print_ranking
from simulated import LOADERS, around, long_run, save, trials

FIRST_RELEASE = Path(__file__).parents[1] / "release" / "format-1"
MINIO = {"storage": "minio"}


def race(speeds, **keys):
    return [row for loader, speed in speeds.items() for row in trials(*around(speed), loader=loader, **keys)]


def overview_of(rows):
    return Overview.of(Results([], rows))


def further(rows):
    return variations(overview_of(rows))


def test_the_terminal_opens_with_the_takeaway_and_bars_as_long_as_the_speeds(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    overview = overview_of(race({"a": 100, "b": 300, "c": 200}))
    takeaway, chart, _ = ranking_text(overview).split("\n\n")
    assert " ".join(takeaway.split()).startswith(" ".join(overview.decision.lines))
    bars = [(name, len(bar)) for name, bar in re.findall(r"(\w) +(█+)", chart)]
    assert bars == [("b", 30), ("c", 20), ("a", 10)]


@pytest.mark.parametrize("columns", [60, 80, 100])
def test_the_chart_fits_the_terminal(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    rows = race({"huggingface": 12000}, workers=16, batch_size=128) + race({"webdataset": 900, "ffcv": 11990})
    text = ranking_text(overview_of(rows))
    assert max(map(len, text.splitlines())) <= columns
    assert "16 workers, batch 128" in text.split("\n\n")[1]


def test_a_terminal_without_unicode_gets_bars_too(monkeypatch, tmp_path):
    with (tmp_path / "out").open("w", encoding="ascii") as file:
        monkeypatch.setattr("sys.stdout", file)
        print_ranking(race({"a": 300, "b": 115}))
    text = (tmp_path / "out").read_text()
    assert ("####" in text, "?" in text) == (True, False)


@pytest.mark.parametrize(
    ("main_keys", "keys", "title"),
    [
        ({}, MINIO, "MinIO"),
        ({}, {"ranks": 2, "dataset.samples": 7}, "7 images, 2 CPU ranks"),
        ({"filter": "paper"}, {}, "filter=none"),
        ({"cache": "cold"}, MINIO, "MinIO, cache=warm"),
        ({"dataset.split": "val"}, {}, "dataset.split unset"),
        ({"model": "emulated", "model.step_ms": 5.0}, {}, "no model"),
    ],
)
def test_a_further_workload_is_titled_by_what_differs(main_keys, keys, title):
    (variation,) = further(race({"a": 2, "b": 1}, **main_keys) + race({"a": 1}, **keys))
    assert variation.title == title


@pytest.mark.parametrize(
    ("speeds", "upset", "words"),
    [
        ({"a": 50, "b": 25}, "", "a (2 workers, batch 64) is still fastest at 50.0 samples/s."),
        (
            {"a": 25, "b": 50},
            "The winner changes",
            "b (2 workers, batch 64) is fastest at 50.0 samples/s; a falls to 0.50×.",
        ),
        ({"b": 25, "c": 50}, "", "; a was not run here."),
        ({"a": 50, "b": 50.2}, "", "ties with a at 50.2 samples/s, within 3%."),
    ],
)
def test_a_further_workload_says_whether_the_winner_changes(speeds, upset, words):
    (variation,) = further(race({"a": 300, "b": 200, "c": 100}) + race(speeds, **MINIO))
    assert variation.upset == upset
    assert words in variation.outcome


def test_a_winner_that_fails_elsewhere_is_not_said_to_be_close(tmp_path):
    rows = race({"a": 300, "b": 200, "c": 100}) + race({"a": 2, "b": 1}, **MINIO)
    overview = Overview.of(
        read_results([save(tmp_path, rows, long_runs=long_run(None, "timeout", loader="a", **MINIO))])
    )
    (variation,) = variations(overview)
    assert variation.outcome.endswith("; a fails here.")


def test_a_winner_that_cannot_do_another_workload_is_unseated_there():
    rows = race({"b": 2, "c": 1}, **MINIO) + trials(None, loader="a", status="unsupported", **MINIO)
    (variation,) = further(race({"a": 300, "b": 200, "c": 100}) + rows)
    assert (variation.upset, variation.outcome.endswith("; a has no result here.")) == ("The winner changes", True)


def test_noise_is_no_change_of_winner():
    rows = trials(*around(100, spread=0.2), loader="a", **MINIO) + trials(*around(110, spread=0.2), loader="b", **MINIO)
    (variation,) = further(race({"a": 300, "b": 200, "c": 100}) + rows)
    assert (variation.upset, variation.outcome.endswith("but a may be as fast.")) == ("", True)


def test_where_settings_compete_their_winner_is_followed_and_a_change_comes_first():
    def by_workers(speeds, **keys):
        return [row for n, speed in enumerate(speeds) for row in trials(*around(speed), workers=n, **keys)]

    rows = by_workers([100, 200, 50]) + by_workers([10, 20], model="resnet18") + by_workers([20, 10], **MINIO)
    remote, with_model = further(rows)
    assert remote.outcome.endswith("pytorch (1 worker, batch 64) falls to 0.50×.")
    assert "pytorch (1 worker) is still fastest" in with_model.outcome


@pytest.mark.parametrize("heat", [{}, {"heat": "h"}])
def test_a_run_s_report_opens_with_the_takeaway_and_its_chart(tmp_path, no_gallery, heat):
    close = trials(*around(280, spread=0.2), loader="c", cells=heat)
    rows = race({"a": 300, "b": 200}, cells=heat) + close + race({"a": 1, "b": 2}, cells=heat, **MINIO)
    main([str(save(tmp_path, rows))])
    markdown, page = ((tmp_path / name).read_text(encoding="utf-8") for name in ("report.md", "report.html"))
    overview = Overview.of(read_results([tmp_path]))
    assert markdown.split("\n\n")[1] == f"**{overview.decision.lines[0]}**"
    assert f"{overview.rankings[0].answer} " in markdown
    assert "(figures/ranking.png)" in markdown
    assert (tmp_path / "figures" / "ranking.png").is_file()
    assert "- **MinIO**: The lead changes: b " in markdown
    assert page.index('class="takeaway"') < page.index("Ranking by speed") < page.index("<h3>MinIO</h3>")
    assert ("paired by round" in page) == bool(heat)
    for text in (markdown, page[page.index("<body>") : page.index('id="table"')]):
        assert ("inconclusive" in text, "undecided" in text) == (True, False)


@pytest.mark.parametrize(
    ("name", "question"), [("diagnose", "What is the bottleneck?"), ("tune", "Which settings are fastest?")]
)
def test_the_answer_of_diagnose_or_tune_takes_the_ranking_s_place(tmp_path, capsys, no_gallery, name, question):
    folder, out = shutil.copytree(FIRST_RELEASE, tmp_path / "copy"), tmp_path / "out"
    (folder / "sections" / ("tune.json" if name == "diagnose" else "diagnose.json")).unlink()
    section = json.loads((folder / "sections" / f"{name}.json").read_text())
    (out / "figures").mkdir(parents=True)
    (out / "figures" / "ranking.png").touch()
    main([str(folder), "--out", str(out)])

    terminal = " ".join(capsys.readouterr().out.split())
    assert terminal.startswith(" ".join(section["sentences"]))
    markdown, page = ((out / file).read_text(encoding="utf-8") for file in ("report.md", "report.html"))
    heading, *paragraphs = re.sub(r"[\\*]", "", markdown).split("\n\n")
    assert (heading, paragraphs[: len(section["sentences"])]) == (f"## {question}", section["sentences"])
    assert (out / re.search(r"\]\((.*)\)\n", markdown)[1]).read_text() == section["figures"][0]["svg"]
    assert re.findall("<h[12]>(.*)</h", page)[:2] == [question, section["title"]]
    winner = Overview.of(read_results([folder])).rankings[0].entries[0].label
    assert winner not in terminal + markdown + page[: page.index('id="table"')]
    assert not (out / "figures" / "ranking.png").exists()


def test_a_search_s_single_trials_get_no_figures_that_could_name_another_winner(tmp_path):
    folder = shutil.copytree(FIRST_RELEASE, tmp_path / "copy", ignore=shutil.ignore_patterns("figures"))
    (folder / "figures").mkdir()
    (folder / "figures" / "wait_tail.png").touch()
    main([str(folder)])
    assert {file.stem for file in (folder / "figures").iterdir()} == {"diagnose-ladder", "tune-search"}


def test_beside_a_plain_run_a_diagnosis_does_not_hide_the_ranking(tmp_path):
    overview = Overview.of(read_results([FIRST_RELEASE, save(tmp_path, trials(1.0))]))
    assert (overview.opening, overview.sections[0].title) == ([], "Diagnosis (format-1)")


def test_ranking_csv_has_a_row_for_each_entry_and_no_formula(tmp_path):
    overview = overview_of(race({"=cmd": 200, "b": 100}) + trials(7.0, loader="b", **MINIO))
    save_rankings(overview.rankings, tmp_path / "ranking.csv")
    first, second, alone = rows_of(tmp_path, "ranking.csv")
    columns = "workload place config_id loader samples_per_s ratio ratio_low ratio_high verdict label"
    columns += " overruled_by window_samples_per_s unit units_per_s padding_share later_epochs_samples_per_s"
    assert " ".join(first) == columns
    assert (first["loader"], first["place"], first["verdict"]) == ("'=cmd", "1", "fastest")
    assert (float(first["ratio"]), float(second["samples_per_s"]), second["verdict"]) == (1, 100, "slower")
    assert float(second["ratio_low"]) < float(second["ratio"]) == 0.5 < float(second["ratio_high"])
    assert second["config_id"] == trials(1.0, loader="b")[0]["config_id"]
    assert (first["workload"] == second["workload"], "MinIO" in alone["workload"]) == (True, True)


def test_a_library_looks_the_same_in_any_company_and_like_no_other():
    libraries = {*LOADERS, *Groups().options("loader"), "grain", "lance"} - {"custom"}
    crowd = Palette([*libraries, "aaa", "custom"])
    for library in libraries:
        alone = Palette([library])
        assert (alone.colour(library), alone.marker(library)) == (crowd.colour(library), crowd.marker(library))
    assert len({crowd.colour(name) for name in [*libraries, "aaa", "custom"]}) == len(libraries) + 2
    assert len({crowd.marker(library) for library in libraries}) == len(libraries)


def test_users_loaders_each_get_a_colour_of_their_own():
    rows = [row for n in range(12) for row in trials(1.0, loader="custom", **{"loader.factory": f"mine.py:f{n}"})]
    keys = [palette_key(each) for each in overview_of(rows + trials(1.0) + trials(1.0, loader="lance")).found]
    assert len(set(map(Palette(keys).colour, keys))) == 14
