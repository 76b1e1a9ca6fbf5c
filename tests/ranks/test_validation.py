import numpy as np
import pytest

from commands import OWN_CODE

MODEL = f"phase=eval workers=0 model=custom model.factory={OWN_CODE}:net_that_differs_by_rank"


@pytest.mark.parametrize(
    "keys",
    [
        "ranks=1,2,3",
        "ranks=1,3 batch_size=60",  # fewer batches than ranks
        "ranks=1,2 model.ema=true",
        "ranks=1,3 sharding=strided",
        "ranks=1,2 sharding=rank0",
    ],
)
def test_any_number_of_ranks_gives_the_same_predictions_and_loss(trials, results, keys):
    alone, *others = trials(f"{MODEL} {keys}")
    expected = np.load(results.predictions_path(alone["trial_id"]))
    assert expected["id"].tolist() == list(range(101))
    assert alone["loss"] == pytest.approx(expected["loss"].mean())
    for row in others:
        found = np.load(results.predictions_path(row["trial_id"]))
        assert (row["samples"], row["dropped"], row["padded"]) == (202, 0, 0)
        assert row["loss"] == pytest.approx(alone["loss"], rel=1e-6)
        for column in ("id", "label", "score", "loss"):
            np.testing.assert_allclose(found[column], expected[column], atol=1e-5)


def test_contiguous_blocks_pad_no_more_than_one_rank(trials):
    keys = "dataset=random_boxes dataset.samples=101 phase=eval rect=true workers=0"
    alone, contiguous = trials(f"{keys} ranks=1,3")
    (strided,) = trials(f"{keys} ranks=3 sharding=strided")
    assert 0 < alone["padded_pixel_share"] == contiguous["padded_pixel_share"] < strided["padded_pixel_share"]


def test_rect_needs_an_order_by_index(trials):
    (row,) = trials("loader=webdataset phase=eval rect=true")
    assert row["status"] == "unsupported"
    assert "order by index" in row["message"]
