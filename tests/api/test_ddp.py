"""`open_loader` in a real DDP loop of two processes, which hangs if one of them takes a step more."""

import os
import pickle
import re
from contextlib import closing

import pytest
import torch

import ddp_job
from libraries import require, require_minio
from loaderbench.config.expand import config_from_keys
from loaderbench.config.groups import Groups
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.storage.minio import Server, find_minio
from loaderbench.trial.environment import contained
from loaderbench.trial.job import Ranks, Request

LIBRARIES = [name for name in adapter_names() if find_adapter(name).supports.local]


@pytest.fixture
def train(sweep, data_dir):
    minio = find_minio()  # a library's own environment has none
    environment = {"PATH": f"{os.environ['PATH']}:{minio.parent}"} if minio else {}

    def run(keys, task="run", *arguments, ranks=2):
        name = "pytorch" if keys["loader"] == "custom" else keys["loader"]
        installation = require(name)
        keys = {"dataset.samples": 65, "dataset.image_size": 16, "batch_size": 8, "workers": 0, "gpus": 0} | keys
        keys |= {"loader.jit_cache": True} if name == "ffcv" else {}
        if keys.get("storage") != "s3":
            assert not sweep.stage(sweep.plan([config_from_keys(keys | {"storage": "local"}, Groups())]))
        request = Request(
            task=f"{ddp_job.__file__}:{task}",
            job=pickle.dumps((keys | {"data_dir": str(data_dir)}, *arguments)),
            ranks=Ranks(ranks, tuple(range(ranks))),
            environment=contained(find_adapter(name).package, None) | environment,
            timeout_s=120,
        )
        return sweep.runner.host.server(installation).run(request)

    run.environment = environment
    return run


@pytest.fixture
def bucket(tmp_path, train):
    """The keys of a MinIO that outlives a killed job, which is given the access to it."""
    require_minio()
    with closing(Server(tmp_path / "minio")) as server:
        server.access.client().create_bucket(Bucket="images")
        train.environment |= server.access.environment()
        yield {"storage": "s3", "storage.url": "s3://images/data", "storage.endpoint": server.access.endpoint}


def assert_even_and_accounted_for(outcome, may_drop=1):
    assert outcome.status == "ok", outcome.log
    (first, length, said), (second, _, also_said) = outcome.metrics["ranks"]
    assert [len(epoch) for epoch in first] == [len(epoch) for epoch in second]
    assert length in (None, len(first[0]))
    warnings = " ".join(dict.fromkeys(said + also_said))
    dropped, repeated = (sum(map(int, re.findall(rf"{verb} (\d+) of", warnings))) for verb in ("dropped", "up to"))
    for epoch in zip(first, second, strict=True):
        ids = flat(*epoch)
        assert len(ids) == 65 - dropped + repeated
        assert len(ids) - len(set(ids)) <= repeated
    assert dropped <= may_drop


def flat(*ranks):
    return [id for batches in ranks for batch in batches for id in batch]


@pytest.mark.parametrize("name", LIBRARIES)
def test_every_library_gives_its_ranks_as_many_batches(train, name):
    in_five_shards = {"loader.shard_size": 13} if "shard_size" in Groups().knobs("loader", name) else {}
    assert_even_and_accounted_for(train({"loader": name} | in_five_shards))


@pytest.mark.parametrize("sharding", ["strided", "contiguous"])
def test_so_do_fixed_shares(train, sharding):
    assert_even_and_accounted_for(train({"loader": "pytorch", "sharding": sharding, "workers": 1}), may_drop=8)


def test_mosaic_s_ranks_share_their_downloads(train):
    require_minio()
    assert_even_and_accounted_for(train({"loader": "mosaic", "loader.shard_size": 13, "storage": "minio"}))


def test_so_does_a_custom_loader(train):
    outcome = train({"loader": "custom", "loader.factory": f"{ddp_job.__file__}:longer_on_rank_1"})
    assert [([*map(len, epochs)], length) for epochs, length, _ in outcome.metrics["ranks"]] == [([3, 3], 3)] * 2
    assert "Rank 1 dropped 2 of its batches" in outcome.metrics["ranks"][1][2][0]


def test_gloo_s_threads_keep_off_the_gil_so_that_no_forked_worker_hangs(train):
    outcome = train({"loader": "pytorch"}, "gil_taken_by_gloo")
    assert outcome.metrics["answers"] == (False, [0, 1], ["", "long"], [None, None])
    assert outcome.metrics["taken"] < 50  # of 600 operations. A thread that lags far behind may free one


def test_a_rank_without_samples_is_refused(train):
    assert "ranks gets no samples" in train({"loader": "pytorch", "dataset.samples": 1}).message


# These take their order from an EpochSampler, so that a restart keeps it.
SAME_ORDER = ("deeplake", "lance", "pytorch", "s3torch", "torchdata")


@pytest.mark.parametrize("name", adapter_names())
def test_a_job_that_is_killed_and_restarted_sees_the_ids_of_an_unbroken_one(train, name, tmp_path, request):
    keys = {"loader": name, "workers": 2, "batch_size": 4, "dataset.samples": 66}
    own = {"shard_size": 13, "spawn_workers": False}
    keys |= {f"loader.{knob}": value for knob, value in own.items() if knob in Groups().knobs("loader", name)}
    if not find_adapter(name).supports.local:
        keys |= request.getfixturevalue("bucket")

    killed = train(keys, "until_killed", tmp_path)
    assert killed.status == "failed"
    assert "SIGKILL" in killed.message, killed.log
    restarted = train(keys, "restart", tmp_path)
    assert restarted.status == "ok", restarted.log
    epochs = [[], [], []]
    for rank, rest in enumerate(restarted.metrics["ranks"]):
        unbroken, saved = (torch.load(tmp_path / f"{run}-{rank}.pt")["seen"] for run in ("unbroken", "broken"))
        assert 0 < len(saved) < len(unbroken)
        assert name not in SAME_ORDER or saved + rest == unbroken
        assert len({tuple(batch) for _, batch in saved + rest}) > len(saved + rest) - 4  # no epoch was replayed
        for epoch, batch in saved + rest:
            epochs[epoch] += batch
    for ids in epochs:
        assert len(ids) == len(set(ids)) >= 65  # one that is left over cannot be a step of both ranks
    assert name not in SAME_ORDER or {len(ids) for ids in epochs} == {66}


@pytest.mark.parametrize("name", ["pytorch", "webdataset"])
def test_the_number_of_ranks_may_change_at_each_restart(train, name):
    state, seen = None, []
    for ranks, steps in [(2, 2), (3, 1), (1, 1), (2, None)]:
        outcome = train({"loader": name, "batch_size": 4}, "go_on", state, steps, ranks=ranks)
        assert outcome.status == "ok", outcome.log
        assert len(set(map(len, outcome.metrics["ranks"]))) == 1
        state, seen = outcome.metrics["state"], seen + flat(*outcome.metrics["ranks"])
    assert len(seen) == len(set(seen)) >= 64
    assert state["epoch"] == 1


def test_fixed_shares_resume_only_on_as_many_ranks(train):
    keys = {"loader": "pytorch", "sharding": "strided", "batch_size": 4}
    unbroken, stopped = (train(keys, "go_on", None, steps).metrics for steps in (None, 3))
    rest = train(keys, "go_on", stopped["state"], None).metrics["ranks"]
    assert [done + own for done, own in zip(stopped["ranks"], rest, strict=True)] == unbroken["ranks"]
    assert "saved with ranks=2" in train(keys, "go_on", stopped["state"], None, ranks=3).message


def test_in_validation_a_rank_refuses_another_s_state(train):
    keys = {"loader": "pytorch", "phase": "eval"}
    state = train(keys, "go_on", None, 1).metrics["state"]
    assert "Rank 1 was given the state of rank 0" in train(keys, "go_on", state, None).message


def test_one_rank_alone_may_peek_where_the_order_is_known(train):
    assert sorted(flat(*train({"loader": "pytorch", "batch_size": 5}, "rank_0_peeks").metrics["ranks"])) == [*range(65)]


def test_ranks_in_different_epochs_are_refused(train):
    assert "ranks are at different epochs" in train({"loader": "webdataset"}, "rank_0_skips_an_epoch").message


def test_ranks_wait_out_a_long_validation(train):
    (timeout,) = train({"loader": "webdataset"}, "gloo_timeouts").metrics["timeouts"]
    assert timeout.days >= 1
