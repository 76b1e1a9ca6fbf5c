import pytest

from commands import OWN_CODE, own, rows_of
from loaderbench.config.expand import expand, stages_of
from loaderbench.config.groups import Groups
from loaderbench.errors import UsageError
from loaderbench.sweep.plan import _queue, sized_for_windows, trial_of

EXACT = OWN_CODE.with_name("simulated_speeds.py")
BRIEF = "gpus=0 batch_size=2 protocol.seconds=0.1 out=out"


def names(rows):
    return [row["loader.factory"].rpartition(":")[2] for row in rows]


@pytest.mark.slow
def test_the_long_run_unseats_a_leader_that_stalls_and_stays_out_of_the_trials(command, tmp_path):
    loaders = f"loader=custom loader.factory={EXACT}:stalls_later,{EXACT}:steady"
    keys = f"run -m {loaders} {BRIEF} repeats=3 protocol.confirm_s=4"
    done = command(keys)
    trials, ranked, long_runs = (
        rows_of(tmp_path / "out", f"{name}.csv") for name in ("trials", "ranking", "long_runs")
    )
    assert sorted(names(trials)) == ["stalls_later"] * 3 + ["steady"] * 3
    assert sorted(names(long_runs)) == ["stalls_later", "steady"]
    assert names(row for row in trials if row["config_id"] == ranked[0]["config_id"]) == ["steady"] * 3
    assert "windows missed" in " ".join(done.stdout.split())

    assert command(keys).stdout == done.stdout
    assert rows_of(tmp_path / "out", "long_runs.csv") == long_runs


@pytest.mark.parametrize("keys", ["repeats=1", "repeats=2 protocol.confirm_s=0"])
def test_what_nothing_confirmed_says_how_much_it_saw(command, tmp_path, keys):
    done = command(f"run dataset.samples=4000 dataset.image_size=8 workers=0 model=emulated {BRIEF} {keys}")
    assert "% of an epoch" in " ".join(done.stdout.split())
    assert not (tmp_path / "out" / "long_runs.csv").exists()
    assert all(row["epoch_start_s"] and row["sustained_samples_per_s"] for row in rows_of(tmp_path / "out"))


def test_a_race_stops_at_its_budget_and_the_same_command_races_on(command, tmp_path):
    keys = f"run -m {own('sleeps')} workers=0,2 {BRIEF} repeats=auto budget_s=0.1 protocol.confirm_s=0"
    assert command(keys).returncode == 0
    rows = rows_of(tmp_path / "out")
    assert sorted(row["repeat"] for row in rows) == list("001122")
    assert len({row["heat"] for row in rows}) == 3
    assert command(keys).returncode == 0
    assert all(row in rows_of(tmp_path / "out") for row in rows)


def test_candidates_follow_a_loader_that_turns_out_to_have_no_room_for_a_window(command, tmp_path):
    command(f"run -m {own('short_and_unsized')},{OWN_CODE}:healthy_for_long {BRIEF} repeats=2")
    assert [row["timed_as"] for row in rows_of(tmp_path / "out")] == ["epochs"] * 4


def test_a_preset_follows_the_answer_in_whole_rounds_within_what_is_left_of_the_budget(command, tmp_path):
    (tmp_path / "own" / "experiment").mkdir(parents=True)
    (tmp_path / "own" / "experiment" / "next.yaml").write_text('common: {seed: "1,2", repeats: 9, budget_s: 0.1}\n')
    (tmp_path / "own" / "experiment" / "first.yaml").write_text("common: {repeats: 1, then: next}\n")
    done = command(f"run -cd own experiment=first {own('sleeps')} workers=0 {BRIEF} protocol.confirm_s=0")
    rows = rows_of(tmp_path / "out")
    assert sorted(row["seed"] + row["repeat"] for row in rows) == ["00", "10", "11", "20", "21"]
    assert len({row["heat"] for row in rows}) == 3
    assert not any(row["raced"] for row in rows)
    early, final = done.stdout.strip().split("\n\n", 1)
    assert ("samples/s" in early, "5 trials of" in final) == (True, True)


def test_a_typed_key_reaches_the_presets_that_read_it():
    keys = ["experiment=quick", "network=aws", "model.step_ms=5", "protocol.seconds=2"]
    race, storage, axes = (stage.configs for stage in stages_of(keys, False, Groups()))
    assert {config.protocol.knobs["seconds"] for config in race} == {2}
    assert {config.network.name for config in storage} == {"direct", "aws"}
    assert {config.model.knobs.get("step_ms") for config in axes} == {None, 5}
    with pytest.raises(UsageError, match="belongs to protocol=cutoff"):
        stages_of(["experiment=quick", "protocol.batches=5"], False, Groups())


def test_then_can_be_typed_away_and_cannot_loop(tmp_path):
    assert len(stages_of(["experiment=quick", "then=null"], False, Groups())) == 1
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "again.yaml").write_text("common: {then: again}\n")
    with pytest.raises(UsageError, match="leads back to itself"):
        stages_of(["experiment=again"], False, Groups(tmp_path))


@pytest.mark.parametrize("has_gpus", [False, True])
def test_make_bench_keeps_its_race_apart_and_has_room_for_every_window(has_gpus):
    groups = Groups()
    groups.has_gpus = has_gpus
    race, storage, axes = stages_of(["experiment=quick"], False, groups)
    assert {config.storage.name for config in storage.configs} == {"local", "minio"}
    assert not {config.id for config in race.configs} & {config.id for config in axes.configs}
    assert len({str(config.dataset) for config in race.configs + axes.configs}) == 1
    for config in race.configs + axes.configs:
        kept = config.dataset.knobs["samples"] // (1 if config.filter == "none" else 2)
        assert _queue(config).epoch_batches * config.batch_size * config.ranks <= kept


def configs_of(keys):
    return expand(["gpus=0", *keys.split()], True, Groups())[0]


def test_a_method_that_other_candidates_imposed_is_in_the_trials_id(sweep):
    keys = "dataset.samples=101 dataset.image_size=32 workers=0 batch_size=2"
    (alone,), (beside, _) = (sweep.plan(configs_of(keys + more)) for more in ("", ",50"))
    assert (alone.config, alone.method.whole, beside.method.whole) == (beside.config, False, True)
    assert trial_of("run", alone, 0).id != trial_of("run", beside, 0).id


@pytest.mark.parametrize("keys", ["workers=2,24", "ranks=8 workers=4"])
def test_generated_data_grows_until_all_have_room_for_a_window(keys):
    (size,) = {
        config.dataset.knobs["samples"] for config in sized_for_windows(configs_of(f"loader=pytorch,webdataset {keys}"))
    }
    assert size > 45_000


@pytest.mark.parametrize("keys", ["workers=2", "workers=24 dataset.samples=500", "workers=24 protocol=epochs"])
def test_otherwise_its_size_is_left_alone(keys):
    assert sized_for_windows(configs_of(keys)) == configs_of(keys)


@pytest.mark.parametrize("loader", ["endless", "longer_than_it_says"])
@pytest.mark.slow
def test_an_endless_loader_has_a_steady_speed_and_no_epochs(command, tmp_path, monkeypatch, loader):
    monkeypatch.setattr("loaderbench.sweep.runner._EPOCH_TIMEOUTS", 0.05)
    keys = f"{own(loader)} gpus=0 batch_size=2 repeats=1 timeout_s=60"
    assert command(f"run {keys} protocol.seconds=0.1 out=steady").returncode == 0
    assert rows_of(tmp_path / "steady")[0]["timed_as"] == "steady"
    for way in ("run protocol=epochs", "verify") if loader != "endless" else ("verify",):
        assert command(f"{way} {keys} out=out").returncode == 1
    assert all("seems endless" in row["message"] for row in rows_of(tmp_path / "out"))
