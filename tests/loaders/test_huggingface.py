import subprocess
import sys
from pathlib import Path

import pytest

import huggingface_probes as probes
from apart import NotOk
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets.location import Location, S3Access
from storing import closed_port

ROOT = Path(__file__).parents[2]


@pytest.fixture
def call(within):
    return within("huggingface")


@pytest.mark.parametrize(("knobs", "seconds"), [({}, 0), ({"epoch_end_sleep_s": 5.0}, 5)])
def test_an_epoch_ends_in_a_sleep_only_when_asked(call, tmp_path, knobs, seconds):
    assert call(probes.sleeps_in_an_epoch, tmp_path, knobs) == seconds


@pytest.mark.parametrize(
    ("keys", "streams"),
    [
        ("", False),
        ("storage=minio", True),
        ("loader.streaming=true", True),
        ("dataset=parquet dataset.in_place=true", True),
    ],
)
def test_it_maps_local_data_and_streams_the_rest(keys, streams, tmp_path):
    path = [f"dataset.path={tmp_path}"] * ("parquet" in keys)
    (config,), _ = expand(["gpus=0", "loader=huggingface", *keys.split(), *path], False, Groups())
    assert config.loader.knobs["streaming"] is streams


def test_one_file_keeps_two_workers_busy(call, tmp_path):
    assert call(probes.workers_busy_on_one_file, tmp_path) == (1, 2)


@pytest.mark.parametrize(
    ("knobs", "classes", "kept"),
    [({}, None, range(20)), ({"shard_size": 5}, None, range(20)), ({"shard_size": 1}, (0,), range(0, 20, 5))],
)
def test_ranks_get_equal_shares_and_decode_no_other(call, tmp_path, knobs, classes, kept):
    (first, first_decoded), (second, second_decoded) = call(probes.delivered_and_decoded, tmp_path, knobs, classes)
    assert sorted(first + second) == list(kept)
    assert len(first) == len(second) == first_decoded == second_decoded


def test_without_shuffling_the_order_stays(call, tmp_path):
    assert call(probes.two_epochs, tmp_path, {"shard_size": 4}, {"shuffle": False}) == ([*range(23)], [*range(23)])


@pytest.mark.parametrize("knobs", [{}, {"reshard": False}, {"streaming": False}])
def test_each_way_of_reading_is_exact_in_a_folder_named_like_a_pattern(call, tmp_path, knobs):
    knobs = {"shard_size": 8, "row_group_size": 3, **knobs}
    first, second = call(probes.two_epochs, tmp_path / ".data [v1]", knobs, {"classes": (1, 3)})
    assert sorted(first) == sorted(second) == [1, 3, 6, 8, 11, 13, 16, 18, 21]
    assert first != second


def test_a_missing_file_does_not_shorten_the_epoch(call, tmp_path):
    with pytest.raises(NotOk, match="FileNotFoundError: Expected 3 Parquet files"):
        call(probes.open_with_a_file_gone, tmp_path)


def test_a_downloaded_copy_does_not_pass_for_remote_storage(call, tmp_path):
    with closed_port() as endpoint:
        location = Location("s3://bucket/data", S3Access("key", "secret", endpoint=endpoint))
        with pytest.raises(NotOk, match=r"^unsupported: .*streaming=false"):
            call(probes.two_epochs, tmp_path, {"streaming": False}, {"location": location})


def test_a_folder_that_hides_the_library_is_named():
    code = "from loaderbench.loaders.huggingface import HuggingFace; HuggingFace().open(None)"
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})"
    ran = subprocess.run([sys.executable, "-c", f"{prelude}; {code}"], capture_output=True, text=True)
    assert "Unavailable: Another `datasets` on sys.path hides" in ran.stderr
