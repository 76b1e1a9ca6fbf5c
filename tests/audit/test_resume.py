import os
from dataclasses import replace

import pytest

from commands import BROKEN, own, rows_of
from loaderbench.audit import resume
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.sweep.plan import trial_of

LOADERS = BROKEN.with_name("resumed_loaders.py")


@pytest.fixture
def audit(sweep):
    """120 samples in 15 batches: it stops after 5, and again 3 later."""

    def run(name, keys="workers=0 batch_size=8"):
        configs, _ = expand(f"gpus=0 loader=custom loader.factory={LOADERS}:{name} {keys}".split(), False, Groups())
        outcome = sweep.runner.run(replace(trial_of("verify", sweep.plan(configs)[0], 0), audits_resume=True))
        assert outcome.status == "ok", outcome.log
        found = tuple(outcome.metrics.get(column) for column in ("resume", "resume_lost", "resume_repeated"))
        return found, {warning.code: warning.text for warning in outcome.warnings}

    return run


@pytest.mark.parametrize("name", ["Sound", "GoesStraightOn"])
def test_a_sound_loader_is_exact(audit, name):
    assert audit(name) == (("exact", 0, 0), {})


def test_to_refuse_other_workers_is_a_warning_and_no_loss(audit):
    found, warnings = audit("stateful")
    assert (found, list(warnings)) == (("exact", 0, 0), ["resume_same_workers"])


@pytest.mark.parametrize(
    ("name", "lost", "repeated", "words"),
    [
        ("SkipsPrefetched", 32, 0, "after a restart it lost 16 samples; after a second restart it lost 32"),
        ("RestartsTheEpoch", 0, 120, "after a restart it repeated 40 samples"),
        ("LosesItsBuffer", 40, 0, "after a restart it lost 20 samples"),
        ("CountsFromTheRestart", 0, 40, "exact: after a second restart it repeated 40 samples"),
        ("ForgetsTheEpoch", 23, 23, "exact: restarted between epochs it came in another order"),
        ("KeepsItsOffset", 40, 0, "exact: restarted in the second epoch it lost 40 samples."),
        ("DeliversAnEpochTwice", 0, 120, "exact: restarted after an epoch's last batch it repeated 120 samples."),
        ("EmptyAfterARestore", 120, 0, "exact: restarted between epochs it lost 120 samples."),
        ("CountsAllRanks", 32, 0, "exact: on two ranks it lost 32 samples."),
        ("SkipsMoreWithOtherWorkers", 3, 0, "exact: with workers=1 it lost 3 samples"),
    ],
)
def test_a_planted_fault_is_caught_counted_and_placed(audit, name, lost, repeated, words):
    found, warnings = audit(name)
    assert found == ("lossy", lost, repeated)
    assert words in warnings["lossy_resume"]


@pytest.mark.parametrize("name", ["Unseeded", "SeededAtTheStart", "ListsFilesInASet"])
def test_an_order_that_another_process_would_not_have_is_caught(audit, name):
    if name == "ListsFilesInASet" and os.environ.get("PYTHONHASHSEED", "random") != "random":
        pytest.skip("With PYTHONHASHSEED set, every process has the same order")
    (verdict, lost, repeated), _ = audit(name)
    assert verdict == "lossy"
    assert lost == repeated > 10


def test_a_loss_that_was_not_counted_is_not_given_as_0(audit):
    found, warnings = audit("KeepsItsOffset", "workers=0 batch_size=1 +loader.samples=600")
    assert found == ("lossy", None, None)
    assert "in the second epoch it had other samples" in warnings["lossy_resume"]


def test_a_state_that_cannot_be_loaded_is_no_resume(audit):
    found, warnings = audit("CannotLoad")
    assert found == ("unsupported", None, None)
    assert "KeyError" in warnings["resume_failed"]


def test_on_large_data_it_stops_late_so_that_the_restarts_are_short():
    assert [resume._stop_in(batches) for batches in (2, 15, 1000, 100_000)] == [1, 5, 800, 90_000]


def test_verify_audits_libraries_and_the_report_sets_that_beside_their_speed(command, tmp_path):
    keys = "-m loader=pytorch,webdataset workers=0 dataset.samples=65 dataset.image_size=16 batch_size=8 gpus=0 out=out"
    keys += " loader.shuffle_buffer=8"  # the report gives no quality for data that fits the buffer
    assert command(f"run {keys} repeats=1 protocol=epochs").returncode == 0
    done = command(f"verify {keys}")
    rows = {row["loader"]: row for row in rows_of(tmp_path / "out") if row["command"] == "verify"}
    columns = ("status", "resume", "resume_lost", "resume_repeated")
    assert [rows["pytorch"][column] for column in columns] == ["ok", "exact", "0", "0"]
    assert [rows["webdataset"][column] for column in columns] == ["ok", "unsupported", "", ""]
    assert float(rows["pytorch"]["resume_s"]) > 0
    table = {
        line.split()[0]: line.split() for line in done.stdout.partition("safe to train with?\n")[2].splitlines()[1:3]
    }
    assert (table["pytorch"][2], table["pytorch"][4], table["webdataset"][2]) == ("exact", "1.00", "unsupported")
    for page in ("report.html", "report.md"):
        assert "Is it safe to train with?" in (tmp_path / "out" / page).read_text()
    assert (tmp_path / "out" / "figures" / "speed_against_shuffle.png").is_file()


def test_a_loader_without_the_two_methods_is_not_audited(trials):
    (row,) = trials(own("healthy"), "verify")
    assert (row["status"], row["resume"]) == ("ok", "unsupported")
