"""A library that has fetched its data before the window must not be credited with the speed of its cache."""

import pytest

from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.loaders.pytorch import PyTorch
from loaderbench.loaders.shared.epochs import Epochs
from loaderbench.results.columns import CodedWarning
from loaderbench.sweep.plan import trial_of
from loaderbench.trial.job import Outcome

STEADY = "dataset.samples=240 dataset.image_size=32 workers=0 protocol=steady protocol.seconds=1 storage=minio"


class FetchesAllFirst(PyTorch):
    def open(self, spec):
        loader = super().open(spec)
        return Epochs(lambda epoch: iter(list(loader)))


def test_a_window_that_was_read_ahead_gives_way_to_the_whole_first_epoch(minio, trials):
    (row,) = trials(f"{STEADY} loader.adapter={__file__}:FetchesAllFirst")
    assert (row["status"], row["timed_as"], row["samples"]) == ("ok", "epochs", 240)
    assert "fetched_ahead" in row["warning_codes"]
    assert row["seconds"] >= row["first_batch_s"]


def test_a_library_that_fetches_as_it_delivers_keeps_its_window(minio, trials):
    (row,) = trials(f"{STEADY} network=custom network.rtt_ms=5")
    assert (row["status"], row["timed_as"]) == ("ok", "steady")


@pytest.mark.parametrize(("enough_s", "windows"), [(3, [1, 4]), (1e9, [1, 4, 16])])
def test_where_an_epoch_is_long_the_window_grows_instead_but_not_for_ever(sweep, monkeypatch, enough_s, windows):
    def run_once(trial):
        tried.append(trial.plan.method.seconds)
        warnings = [CodedWarning("read_ahead", "")] * (tried[-1] < enough_s)
        return Outcome(metrics={"samples_per_s": 0.01}, warnings=warnings)

    (plan,), tried = sweep.plan(expand(["gpus=0", "batch_size=8", *STEADY.split()], False, Groups())[0]), []
    monkeypatch.setattr(sweep.runner, "_run_once", run_once)
    assert bool(sweep.runner.run(trial_of("run", plan, 0)).warnings) == (enough_s > 60)
    assert tried == windows
