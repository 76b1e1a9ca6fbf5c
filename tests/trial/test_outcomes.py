import json

import pytest

from commands import left_by_trials, own
from libraries import require_minio
from loaderbench.cores import usable_cores
from loaderbench.results.folder import gpu_names


def test_a_row_has_its_figures_and_a_trace_that_gives_them(trials, results):
    (row,) = trials("dataset.samples=400 protocol.seconds=0.2 model=emulated model.step_ms=2 filter=none")
    trace = results.trace(row["trial_id"])
    assert (row["status"], row["timed_as"], row["duplicates"]) == ("ok", "steady", 0)
    assert trace["samples"][trace["in_window"]].sum() == row["samples"]
    # From one step's end to the next, since the protocol may take microseconds between two of them.
    assert (trace["done"][1:] - trace["done"][:-1])[trace["in_window"][1:]].sum() == pytest.approx(row["seconds"])
    assert row["samples_per_s"] == pytest.approx(row["samples"] / row["seconds"])
    assert row["total_s"] > row["seconds"] + row["init_s"]
    assert 0 < row["utilization"] <= 1
    assert (row["processes"], row["threads_per_worker"], row["decoded_by"]) == (3, 1, "pil")
    assert min(row["cpu_s"], row["peak_memory_mb"], row["stored_mb"]) > 0
    (record,) = results.records()
    assert sum(record["breakdown"]["class"].values()) == pytest.approx(row["samples_per_s"])


def test_too_few_batches_for_one_times_whole_epochs_for_all(trials):
    rows = trials("dataset.samples=400 protocol.seconds=0.05 workers=0 batch_size=4,100")
    assert [row["timed_as"] for row in rows] == ["epochs", "epochs"]
    assert all("at least 2,000 samples, not 400" in row["warnings"] and row["samples"] % 400 == 0 for row in rows)


def test_progress_names_what_sets_a_trial_apart(trials, capsys):
    trials("loader=pytorch,webdataset workers=0 loader.shuffle_buffer=5,9 filter=[0]")
    lines = [line.partition(":")[0] for line in capsys.readouterr().err.splitlines() if line.startswith("[")]
    assert lines == [
        "[1/3] pytorch",
        *(f"[{n}/3] webdataset loader.shuffle_buffer={size}" for n, size in ((2, 5), (3, 9))),
    ]


def test_a_filter_is_recorded_as_text(trials):
    (row,) = trials("filter=[13,0] workers=0")
    assert (json.loads(row["filter"]), row["filtered_by"], row["epoch_samples"], row["samples"]) == (
        ["0", "13"],
        "index",
        11,
        22,
    )


def test_a_shaped_link_is_called_simulated(trials):
    require_minio()
    direct, shaped = trials("dataset.samples=5 workers=0 storage=minio network=direct,aws")
    assert (direct["link"], shaped["link"]) == ("real", "simulated")
    assert shaped["requests"] == 10


def test_more_workers_than_cores_are_warned_of(trials):
    if usable_cores() > 16:
        pytest.skip("It would start too many workers on this machine")
    (row,) = trials(f"workers={usable_cores() + 1}")
    assert f"share {usable_cores()} usable cores" in row["warnings"]


def test_missing_gpus_are_never_replaced_by_cpus(trials):
    (row,) = trials(f"gpus={len(gpu_names()) + 1}")
    assert (row["status"], row["device"]) == ("unavailable", "cuda")
    assert "gpus=0" in row["message"]


def test_a_users_loader_is_measured_and_audited_if_it_has_ids(trials, results):
    (with_ids,), (without,) = trials(own("healthy")), trials(own("pairs"))
    assert (with_ids["samples"], with_ids["duplicates"], with_ids["missing"]) == (480, 0, 0)
    assert results.log_path(with_ids["trial_id"]).read_text() == "a line for the log\n"
    assert without["samples"] == 34
    assert "duplicates" not in without
    assert "unnoticed" in without["warnings"]
    assert "not_audited" in without["warning_codes"].split(" | ")
    assert [row["status"] for row in trials(f"{own('pairs')} filter=none,[a]", "verify")] == ["unsupported"] * 2


def test_trials_start_clean(trials, results):
    for row in trials(f"{own('tells_of_its_process')} seed=1,2"):
        assert results.log_path(row["trial_id"]).read_text() == "fork 1 [] False\n"


@pytest.mark.parametrize(
    ("loader", "code", "cause"),
    [
        ("raises", None, "ZeroDivisionError"),
        ("exits", None, "SystemExit"),
        ("crashes", "crashed", "SIGSEGV"),
        ("is_killed", "out_of_memory", "memory ran out"),
        ("worker_is_killed", "out_of_memory", "memory ran out"),
        ("worker_lacks_shared_memory", "shared_memory", "enlarge /dev/shm"),
        ("worker_cannot_hand_over", "lost_batch", "hand over a batch: TypeError: cannot pickle"),
        ("runs_out_of_files", "open_files", "ulimit -n"),
        ("fills_the_disk", "disk_full", "disk is full"),
        ("no_such_function", None, "has no function"),
        ("kills_the_fork_server", "lost_server", "fork server died"),
    ],
)
def test_a_failure_is_a_row_with_its_cause_and_the_next_trial_runs(trials, loader, code, cause):
    (row,), (after,) = trials(own(loader)), trials(own("healthy"))
    assert (row["status"], row.get("cause_code")) == ("failed", code)
    assert cause in row["message"]
    assert "samples_per_s" not in row
    assert after["status"] == "ok"
    assert not left_by_trials()


@pytest.mark.parametrize(
    ("keys", "lacking"),
    [
        ("filter=[dog]", "filter by class"),
        ("storage=minio", "read from remote storage"),
        ("cache=cold", "start from a cold cache"),
        ("ranks=2 sharding=strided", "be given a rank's share"),
    ],
)
def test_a_custom_loader_is_refused_what_needs_our_data(trials, keys, lacking):
    (row,) = trials(f"{own('healthy')} {keys}")
    assert row["status"] == "unsupported"
    assert f"brings its own data, so here it cannot {lacking}" in row["message"]
