import numpy as np
import pytest

from commands import BROKEN
from loaderbench.audit.order import shuffle_quality

SIZES = [200, 4000, 100_000]


def within_blocks(samples, blocks, generator, in_order=True):
    parts = [generator.permutation(part) for part in np.array_split(np.arange(samples), blocks)]
    return np.concatenate(parts if in_order else [parts[at] for at in generator.permutation(blocks)])


@pytest.mark.parametrize("samples", [16, 101, *SIZES])
def test_a_permutation_has_1_and_stored_order_0(samples):
    generator = np.random.default_rng(0)
    tries = range(min(200, 200_000 // samples))
    assert {shuffle_quality([generator.permutation(samples)], samples) for _ in tries} == {1}
    assert shuffle_quality([np.arange(samples)], samples) == 0


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("samples", SIZES)
def test_blocks_of_a_fortieth_have_about_a_fortieth(samples, in_order):
    order = within_blocks(samples, 40, np.random.default_rng(0), in_order)
    assert 0.015 < shuffle_quality([order], samples) < 0.04


def test_it_is_the_share_that_is_mixed_and_an_epoch_s_beginning_tells_it():
    generator = np.random.default_rng(0)
    for blocks in (2, 10, 100):
        order = within_blocks(1_000_000, blocks, generator)[:5000]
        assert shuffle_quality([order], 1_000_000) == pytest.approx(1 / blocks, rel=0.3)
    assert shuffle_quality([generator.permutation(1_000_000)[:5000]], 1_000_000) == 1


@pytest.mark.parametrize("seen", [16, 64, 300])
def test_a_few_samples_of_many_do_not_pass_for_a_permutation(seen):
    generator, samples = np.random.default_rng(0), 1_000_000
    assert shuffle_quality([generator.permutation(samples // 40)[:seen]], samples) < 0.05
    assert {shuffle_quality([generator.choice(samples, seen, False)], samples) for _ in range(100)} == {1}


def test_orders_that_only_look_mixed_score_low():
    ids = np.arange(40_000)
    for order in (ids[::-1], ids.reshape(40, -1).T.ravel(), ids.reshape(-1, 2).T.ravel()):
        assert shuffle_quality([order], len(ids)) < 0.2
    assert shuffle_quality([ids[:15]], 15) is None


def test_trials_have_it_from_their_ids(trials):
    small_buffer = "loader=webdataset loader.shard_size=50 loader.shuffle_buffer=4"
    assert [
        row["shuffle_quality"] for row in trials("workers=0 shuffle=true,false filter=[1,2,3,4,5,6]", "verify")
    ] == [1, 0]
    assert [row["shuffle_quality"] for row in trials("workers=0 ranks=2")] == [1]
    assert trials(f"workers=0 {small_buffer}")[0]["shuffle_quality"] < 0.2
    own = f"loader=custom loader.factory={BROKEN.with_name('resumed_loaders.py')}:Sound"
    assert trials(f"{own} dataset=random", "verify")[0]["shuffle_quality"] == 1
