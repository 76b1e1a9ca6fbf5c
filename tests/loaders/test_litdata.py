import pytest

import litdata_probes as probes
from apart import NotOk
from storing import closed_port


@pytest.fixture
def call(within):
    return within("litdata")


def test_an_epoch_is_exact_after_one_that_was_broken_off(call, tmp_path):
    assert sorted(call(probes.epoch_after_a_broken_one, tmp_path)) == list(range(36))


def test_close_ends_persistent_workers(call, tmp_path):
    assert call(probes.children_after_close, tmp_path) == (2, 0)


def test_ranks_share_one_chunk_on_a_network_disk(call, tmp_path):
    (first, second), evening_out = call(probes.shares_on_a_network_disk, tmp_path)
    assert (len(first), len(second), len({*first, *second})) == (8, 8, 16)
    assert evening_out == (3, 0)


def test_a_subset_is_not_split_again(call, tmp_path):
    assert sorted(call(probes.subset_in_a_group, tmp_path, [2, 3, 11, 18])) == [2, 3, 11, 18]


def test_too_few_samples_for_a_batch_on_each_rank_are_refused(call, tmp_path):
    with pytest.raises(NotOk, match=r"^unsupported: .*lower batch_size"):
        call(probes.open_on_three_ranks, tmp_path, 11)


def test_a_refused_connection_is_given_up_on(call, tmp_path):
    with closed_port() as endpoint:
        error, pauses = call(probes.open_remote, tmp_path, endpoint)
    assert error == "EndpointConnectionError"
    assert 0 < pauses < 10


def test_each_host_keeps_to_its_own_chunks_and_repeats_no_sample(call, access, tmp_path):
    epochs, fetched, chunks = call(probes.epochs_on_two_hosts, tmp_path, access)
    for shares in epochs:
        assert [len(share) for share in shares] == [16] * 4
        assert len({id for share in shares for id in share}) == 64
    assert epochs[0] != epochs[1]
    assert chunks > 4
    assert sum(fetched) <= chunks + 1  # the one on the border


def test_workers_share_a_short_run_of_a_downloaded_chunk(call, access, tmp_path):
    assert sorted(call(probes.short_runs_from_a_bucket, tmp_path, access)) == [0, 1, 4, 5, 8, 9]
