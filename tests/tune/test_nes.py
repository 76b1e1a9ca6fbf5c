import numpy as np
import pytest

from loaderbench.tune.search import Strategy, population, utilities


def on_parabola(strategy, shift=0.0):
    return strategy.after((shift - (strategy.candidates() ** 2).sum(1)).tolist())


def test_the_published_constants():
    assert utilities(10) == pytest.approx([0.3295, 0.1634, 0.0662, -0.0028, -0.0563, *[-0.1] * 5], abs=5e-5)
    assert [population(dimensions) for dimensions in (1, 2, 3, 5, 8)] == [4, 6, 8, 8, 10]


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_the_bottom_of_a_parabola(seed):
    strategy = Strategy(np.ones(1), np.ones(1), seed)
    for _ in range(200):
        strategy = on_parabola(strategy)
    assert abs(strategy.mean[0]) < 1e-6


def test_the_step_scales_with_the_problem_and_ignores_a_constant():
    large, small = (Strategy(np.array([1.0, -2.0]) * scale, np.array([1.0, 0.5]) * scale, 3) for scale in (1, 0.01))
    step = on_parabola(large).mean - large.mean
    assert step.all()
    assert on_parabola(small).mean - small.mean == pytest.approx(0.01 * step, rel=1e-12)
    assert on_parabola(small).sigma == pytest.approx(0.01 * on_parabola(large).sigma, rel=1e-12)
    assert np.array_equal(on_parabola(large, shift=1000).mean, on_parabola(large).mean)


def test_noise_is_mirrored_and_depends_only_on_seed_and_generation():
    first = Strategy(np.zeros(3), np.ones(3), 7)
    assert np.array_equal(first.noise()[0::2], -first.noise()[1::2])
    assert np.array_equal(on_parabola(first).noise(), Strategy(np.ones(3), np.ones(3), 7, generation=1).noise())
    assert not np.array_equal(first.noise(), on_parabola(first).noise())


def test_a_generation_that_failed_throughout_moves_nothing():
    strategy = Strategy(np.zeros(2), np.ones(2), 0)
    assert strategy.after([-np.inf] * 6).mean == pytest.approx(strategy.mean)
