"""FFCV and DALI, which do the shared work with operators of their own."""

from dataclasses import replace

import numpy as np
import pytest

import native_probes as probes
from apart import Apart, NotOk
from loaderbench.datasets.location import Location, S3Access
from loaderbench.errors import Unavailable, Unsupported
from loaderbench.loaders import ffcv
from loaderbench.loaders.registry import find_adapter
from loaderbench.trial.server import Host

both = pytest.mark.parametrize("name", ["ffcv", "dali"])


@pytest.mark.parametrize(("name", "bound"), [("ffcv", 4), ("dali", 1)])
@pytest.mark.parametrize("transform", ["imagenet", "none"])
def test_the_centre_is_cut_to_the_pixel_for_a_target_that_is_not_square(within, name, bound, transform, tmp_path):
    assert within(name)(probes.worst_difference, name, tmp_path, transform) < bound


@both
def test_boxes_follow_the_crop_and_the_flip(within, name, tmp_path):
    ids, boxes, white = map(np.array, zip(*within(name)(probes.boxes_and_white_parts, name, tmp_path), strict=True))
    assert np.abs(boxes - white).max() <= 1
    assert len(np.unique(boxes, axis=0)) > 2 * len(set(ids))
    # Boxes of low ids lie near the left edge, so only a flip takes them far from it.
    assert boxes[ids < 8, 0].min() < 5 < 12 < boxes[ids < 8, 0].max()


@pytest.mark.parametrize(
    ("name", "knobs"), [("dali", {}), ("ffcv", {}), ("ffcv", {"os_cache": False, "quasi_random": True})]
)
def test_epochs_are_whole_after_one_that_was_broken_off(within, name, knobs, tmp_path):
    second, third = within(name)(probes.epochs_after_a_broken_one, name, tmp_path, knobs)
    assert sorted(second) == sorted(third) == list(range(23))
    assert second != third


@both
@pytest.mark.parametrize(("count", "ranks"), [(17, 2), (2, 3)], ids=["one rank has a batch more", "one has nothing"])
def test_ranks_neither_pad_nor_drop(within, name, count, ranks, tmp_path):
    for batches in within(name)(probes.shares, name, tmp_path, count, ranks):
        assert all(batches)
        assert sorted(id for batch in batches for id in batch) == list(range(count))


@both
@pytest.mark.parametrize("work", [{"factory": "own.py:make"}, {"decoder": "torchcodec"}, {"rect": True}])
def test_work_that_needs_other_operators_is_refused(name, work, tmp_path):
    with pytest.raises(Unsupported):
        find_adapter(name).open(probes.spec_of("dali", tmp_path, **work))


def test_ffcv_raises_what_a_step_raised(within, tmp_path):
    with pytest.raises(NotOk, match=r"^failed: IndexError"):
        within("ffcv")(probes.ffcv_with_a_failing_step, tmp_path)


def test_ffcv_leaves_the_models_threads_alone_and_ends_its_own(within, tmp_path):
    assert within("ffcv")(probes.ffcv_threads, tmp_path) == (101, 0)


def test_ffcv_resizes_in_the_workers_thread_alone(within, tmp_path):
    assert within("ffcv")(probes.ffcv_opencv_threads, tmp_path) == 1


def test_ffcv_stores_the_bytes_unchanged(tmp_path):
    with Host() as plain:  # as in a user's run, the trial itself imports FFCV
        assert all(Apart(plain, "ffcv")(probes.ffcv_stored_images, tmp_path))


def test_ffcv_raises_when_its_file_cannot_grow(within, tmp_path):
    within("ffcv")(probes.ffcv_write_without_room, tmp_path)


def test_ffcv_leaves_the_batch_on_the_device(within, tmp_path):
    assert within("ffcv")(probes.ffcv_on_another_device, tmp_path) == {("meta", (3, 24, 40), True)}


@pytest.mark.parametrize(
    ("task", "count", "decoded_by", "by_pillow"),
    [("classification", 20, "ffcv+pil", 1), ("classification", 1000, "ffcv", 0), ("detection", 1000, "ffcv", 0)],
)
def test_ffcv_decodes_the_jpegs_beside_a_png(within, tmp_path, task, count, decoded_by, by_pillow):
    found = within("ffcv")(probes.ffcv_with_one_png, tmp_path, task, count)
    assert found == {
        "decoded_by": decoded_by,
        "by_pillow": by_pillow,
        "is_compiled": task == "classification" and not by_pillow,
        "difference": pytest.approx(0, abs=1e-5),
    }


def test_ffcv_names_the_packages_that_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(ffcv, "OPENCV_HEADERS", tmp_path)
    assert "apt-get install g++ pkg-config libturbojpeg0-dev libopencv-core-dev libopencv-imgproc-dev" in (
        ffcv.lacks().replace(" python3-dev", "")
    )


def test_dali_raises_at_a_missing_file(within, tmp_path):
    with pytest.raises(NotOk, match=r"^failed: RuntimeError: DALI could not read an image .*0000017\.jpg"):
        within("dali")(probes.dali_with_a_missing_file, tmp_path)


def test_dali_does_not_search_for_credentials_of_its_own(monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY", raising=False)
    location = Location("s3://images/x", S3Access("key", "hush", endpoint="http://127.0.0.1:9"))
    with pytest.raises(Unavailable, match="AWS_SECRET_ACCESS_KEY") as caught:
        find_adapter("dali").open(replace(probes.spec_of("dali", tmp_path), location=location))
    assert "hush" not in str(caught.value)
