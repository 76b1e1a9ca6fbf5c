"""What a release wrote opens in every later one. Never write these folders anew: a new format gets its own.

reference*/ are sweeps' CSVs. format-1*/ are whole folders, which `tune`, `diagnose` and `scale` wrote. The
second release added columns, keys and long runs to that format, which the folders with longer names have.
"""

import csv
import json
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest

import loaderbench
from commands import rows_of
from loaderbench.cli import compare, report, scale
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.report.overview import Overview
from loaderbench.results.load import read_results
from released import with_released_defaults

REFERENCE = Path(__file__).with_name("reference")
PHOTOS, TEXT = REFERENCE.with_name("reference-photos"), REFERENCE.with_name("reference-text")
WHOLE, RACED = Path(__file__).with_name("format-1"), Path(__file__).with_name("format-1-raced")
PUBLISHED = sorted(Path(__file__).parents[2].glob("results/*-0.3"))  # the present reference runs


def each_of(*folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def speeds(folder):
    rows = [row for row in rows_of(folder, "summary.csv") if row["samples_per_s"]]
    return {row["config_id"]: float(row["samples_per_s"]) for row in rows}, set(rows[0])


def cells(folder, name):
    rows = rows_of(folder, name) if (folder / name).exists() else []
    return {(row["trial_id"], column, cell) for row in rows for column, cell in row.items() if cell}


@pytest.mark.parametrize(("folder", "libraries"), [(REFERENCE, 13), (PHOTOS, 15), (TEXT, 4)])
def test_a_reference_run_is_small_and_has_its_libraries(folder, libraries):
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 3e6
    assert len({row["loader"] for row in rows_of(folder) if row["status"] == "ok"}) == libraries


@each_of(REFERENCE, WHOLE, PHOTOS, TEXT, RACED, *PUBLISHED)
def test_every_cell_is_loaded(folder):
    frame, stored = loaderbench.load_results(folder).set_index("trial_id"), rows_of(folder)
    assert len(frame) == len(stored)
    for row in stored:
        loaded = frame.loc[row.pop("trial_id")]
        assert set(loaded.dropna().index) >= {name for name, cell in row.items() if cell}
        assert set(loaded.index) >= set(row)
        if row["samples_per_s"]:
            assert loaded.samples_per_s == float(row["samples_per_s"])


@each_of(REFERENCE, WHOLE, TEXT, RACED)
def test_a_new_report_in_its_folder_keeps_every_cell_and_gives_the_same_speeds(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert report.main([str(tmp_path)]) == 0
    for name in ("trials.csv", "long_runs.csv"):
        assert cells(folder, name) - cells(tmp_path, name) == set()
    (now, columns_now), (then, columns_then) = speeds(tmp_path), speeds(folder)
    assert now == pytest.approx(then)
    assert columns_now >= columns_then
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert json.loads((folder / "machine.json").read_text())["cpu"] in page
    for section in folder.glob("sections/*.json"):
        assert f"<h2>{json.loads(section.read_text())['title']}</h2>" in page


@pytest.mark.parametrize(
    ("folder", "verdicts", "places"),
    [
        (REFERENCE, {"fastest": 4, "highest": 6, "inconclusive": 8, "slower": 102}, 635),
        (WHOLE, {"": 1, "highest": 2, "inconclusive": 5}, 8),
    ],
    ids=["csv", "records"],
)
def test_the_verdicts_and_the_sum_of_places_are_those_that_the_release_gave(folder, verdicts, places):
    ranked = Overview.of(read_results([folder])).rankings
    assert Counter(ranking.verdict(entry) for ranking in ranked for entry in ranking.entries) == verdicts
    assert sum(entry.place for ranking in ranked for entry in ranking.entries) == places


@each_of(PHOTOS, TEXT, RACED, *PUBLISHED)
def test_a_race_keeps_its_long_runs_places_and_verdicts(folder):
    overview = Overview.of(read_results([folder]))
    if folder.name == "text-0.3":  # its windows span whole epochs, and so need no long run
        assert not overview.long_runs
    else:
        assert len(overview.long_runs) == len(rows_of(folder, "long_runs.csv")) > 0
    ranked = [(entry.place, ranking.verdict(entry)) for ranking in overview.rankings for entry in ranking.entries]
    assert ranked == [(int(row["place"]), row["verdict"]) for row in rows_of(folder, "ranking.csv")]


def test_a_race_of_many_libraries_with_a_few_on_minio_is_decided_on_local_disk():
    decision = Overview.of(read_results([PHOTOS])).decision
    assert (decision.question, decision.as_json()["loader"]) == ("Which loader should I take?", "dali")


def test_compare_finds_a_slow_down_planted_in_the_reference_run(tmp_path, capsys):
    assert compare.main([str(REFERENCE), str(REFERENCE)]) == 0
    assert f"hold for all {len(speeds(REFERENCE)[0])} at once" in " ".join(capsys.readouterr().out.split())
    rows = rows_of(REFERENCE)
    for row in (row for row in rows if row["loader"] == "pytorch" and row["samples_per_s"]):
        row["samples_per_s"] = float(row["samples_per_s"]) / 100
    with (tmp_path / "trials.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    assert compare.main([str(REFERENCE), str(tmp_path)]) == 1
    slower = [line for line in capsys.readouterr().out.splitlines() if "  slower  " in line]
    assert slower
    assert all("pytorch" in line for line in slower)


@each_of(REFERENCE, PHOTOS, TEXT)
def test_a_reference_run_s_command_still_gives_its_configurations(folder):
    """Or resuming and `compare` would take them for others. So a new knob must default to null."""
    (command,) = json.loads((folder / "commands.json").read_text())
    configs, _ = expand([*shlex.split(command)[2:], "gpus=0"], True, Groups())
    # Hugging Face's map-style mode made its Arrow copy within each trial, and does not behave as it did.
    stored = {row["config_id"] for row in rows_of(folder) if row.get("loader.streaming") != "false"}
    assert {with_released_defaults(config).id for config in configs} >= stored
    changed = {config.id for config in configs if with_released_defaults(config) != config}
    assert changed
    assert changed.isdisjoint(row["config_id"] for row in rows_of(folder))


@each_of(WHOLE, RACED)
def test_stored_traces_can_be_projected(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert scale.main([str(copy), "--ranks", "2", "--barriers", "bsp", "--steps", "20"]) == 0
    assert set(rows_of(copy, "scale.csv")[0]) >= set(rows_of(folder, "scale.csv")[0])


@each_of(WHOLE, RACED)
@pytest.mark.filterwarnings("ignore:Trials run allocator=retain")
@pytest.mark.parametrize("name", ["best.yaml", "trials/*.json"])
def test_a_stored_configuration_opens_its_loader(folder, name, data_dir):
    with loaderbench.open_loader(min(folder.glob(name)), data_dir) as loader:
        assert sorted(id for batch in loader for id in batch["id"].tolist()) == list(range(400))
