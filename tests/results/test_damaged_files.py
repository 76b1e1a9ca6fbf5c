"""A damaged file in a result folder is named, and the rest is used."""

import json
import os
import shutil
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

from loaderbench.errors import UsageError
from loaderbench.report.overview import Overview
from loaderbench.results.folder import ResultFolder
from loaderbench.results.load import load_results, read_long_runs, read_results
from loaderbench.results.tables import write_tables
from simulated import save, trials


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "out", trials(1000.0, 1010.0, 990.0, 1005.0), traces=True)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def edit(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record.pop("row"), "row is not a mapping"),
        (lambda record: record["row"].pop("workers"), "it has no workers"),
        (lambda record: record["row"].pop("samples_per_s"), "it is ok, but has no speed"),
        (lambda record: record["row"].update(samples_per_s="fast"), "samples_per_s is not a number"),
        (lambda record: record["row"].update(sustained_samples_per_s=-2.0), "sustained_samples_per_s cannot be -2.0"),
        (lambda record: record["row"].update(ranks=0), "ranks cannot be 0"),
        (lambda record: record["row"].update(status="fine"), "status is not one of"),
        (lambda record: record["row"].update(trial_id="../machine"), "its trial_id is not its name"),
        (lambda record: record["machine"].update(gpus=2), "gpus is not a list"),
        (lambda record: record.update(code=["mine.py"]), "code is not a mapping"),
        (lambda record: record.update(breakdown={"rank": [1]}), "a part of breakdown is not a mapping"),
    ],
)
def test_an_edited_record_is_left_out_with_the_cause(folder, caplog, change, cause):
    record = next(folder.glob("trials/*"))
    edit(record, change)
    assert len(load_results(folder)) == 3
    assert f"{record} is damaged ({cause}" in caplog.text


@pytest.mark.parametrize(
    "value", [None, "", "x", -1, 0, 1.5, 10**30, True, [], [1], {}, {"a": "b"}, float("nan")], ids=repr
)
@pytest.mark.slow
def test_no_value_anywhere_in_a_record_stops_the_tables(tmp_path, value):
    folder = save(tmp_path, trials(1000.0, 1010.0))
    file = min(folder.glob("trials/*"))
    record = json.loads(file.read_text())
    for part in (record["row"], record, record["machine"], record["breakdown"]):
        for name in list(part):
            with mock.patch.dict(part, {name: value}):
                file.write_text(json.dumps(record))
            with suppress(UsageError):  # a newer schema_version
                write_tables([folder], folder)
                assert len(load_results(folder)) >= 1


@pytest.mark.parametrize("key", ["seed", "loader.seed"])
def test_a_seed_of_64_bits_is_no_damage(folder, key):
    edit(min(folder.glob("trials/*")), lambda record: record["row"].update({key: 2**64 - 1}))
    write_tables([folder], folder)
    for source in (folder, folder / "trials.csv"):
        assert load_results(source)[key].dropna().tolist().count(str(2**64 - 1)) == 1


def test_a_sheet_with_zero_ranks_names_its_line(tmp_path):
    header = "trial_id,loader,status,workers,batch_size,samples_per_s,ranks"
    (tmp_path / "trials.csv").write_text(f"{header}\na,pytorch,ok,2,64,9,0\n")
    with pytest.raises(UsageError, match="line 2: ranks cannot be 0"):
        load_results(tmp_path / "trials.csv")


@pytest.mark.parametrize(
    "change",
    [
        lambda trace: trace.pop("arrived"),
        lambda trace: trace.update(done=trace["done"][:5]),
        lambda trace: trace.update(asked=trace["asked"] * np.nan),
        lambda trace: trace.update(done=-trace["done"]),
        lambda trace: trace.update(in_window=trace["rank"]),
    ],
)
def test_an_edited_trace_counts_as_absent(folder, caplog, change):
    file = next(folder.glob("traces/*"))
    trace = ResultFolder(folder).trace(file.stem)
    change(trace)
    np.savez(file, **trace)
    assert ResultFolder(folder).trace(file.stem) is None
    assert f"{file} is damaged" in caplog.text


@pytest.mark.parametrize("text", ["", "7", "[1]", '{"usable_cores": "many"}'])
def test_edited_commands_and_machines_count_as_absent(folder, caplog, text):
    for name in ("commands.json", "machine.json"):
        (folder / name).write_text(text)
    assert len(load_results(folder)) == 4
    assert caplog.text.count("is damaged") == 2


@pytest.mark.parametrize(
    "arguments", ["report out", "compare out out", "scale out --ranks 2 --steps 10 --barriers bsp"]
)
def test_each_command_names_each_cut_file_once_and_goes_on(command, folder, arguments):
    first, second = (record["row"]["trial_id"] for record in sorted(ResultFolder(folder).records(), key=_repeat)[:2])
    damaged = [f"trials/{first}.json", "commands.json", "machine.json"]
    damaged += [] if "compare" in arguments else [f"traces/{second}.npz"]
    for name in damaged:
        cut(folder / name)
    done = command(arguments)
    assert done.returncode == 0
    assert [done.stderr.count(f"out/{name} is damaged") for name in damaged] == [1] * len(damaged)


@pytest.fixture
def confirmed(folder):
    """With a long run that halves the speed."""
    cells = {"timed_as": "long", "sustained_samples_per_s": 500.0, "early_samples_per_s": 1000.0}
    save(folder / "long_runs", trials(500.0, cells=cells))
    write_tables([folder], folder)
    assert len(read_long_runs([folder])) == 1
    return folder


def negate_the_long_speed(path):
    path.write_text(path.read_text().replace("500.0", "-500.0").replace("-500.0", "500.0", 1))


@pytest.mark.parametrize("pattern", ["long_runs/trials/*", "long_runs.csv"])
@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, path.stat().st_size - 40), negate_the_long_speed])
def test_a_damaged_long_run_is_named_and_left_out(confirmed, caplog, pattern, damage):
    file = next(confirmed.glob(pattern))
    if file.suffix == ".csv":
        shutil.rmtree(confirmed / "long_runs")
    damage(file)
    overview = Overview.of(read_results([confirmed]))
    assert (overview.long_runs, len(overview.results.rows)) == ([], 4)
    assert f"{file} is damaged" in caplog.text


def _repeat(record):
    return record["row"]["repeat"]


def test_resuming_measures_a_damaged_records_trial_again_and_no_other(command, tmp_path):
    arguments = "run dataset.samples=16 dataset.image_size=8 batch_size=8 workers=0 gpus=0 repeats=2 out=out"
    arguments += " protocol=epochs"
    command(arguments)
    damaged, whole = sorted(tmp_path.glob("out/trials/*"))
    before = whole.read_bytes()
    edit(damaged, lambda record: record["row"].pop("status"))
    cut(tmp_path / "out/commands.json")
    done = command(arguments)
    assert (done.returncode, done.stderr.count("is damaged")) == (0, 2)
    assert list(load_results(tmp_path / "out").status) == ["ok", "ok"]
    assert whole.read_bytes() == before
