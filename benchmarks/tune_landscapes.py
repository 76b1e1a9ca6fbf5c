"""The search on seeded, loader-like landscapes of 8,064 settings with 5% noise, beside random search and Optuna.

Target: with 48 trials, the chosen setting's true speed is at least 95% of the optimum in the median.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import optuna
import torch

from loaderbench.tune.search import Search, Space

AXES = {
    "workers": [0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48],
    "prefetch": [1, 2, 3, 4, 6, 8, 12, 16],
    "batch": [8, 16, 32, 64, 128, 256, 512],
    "buffer": [1, 2, 4, 8, 16, 32],
    "decoder": [0, 1],
}
SPACE = Space(tuple(map(len, AXES.values())), default=(2, 1, 3, 2, 0))
TRIALS, NOISE, LANDSCAPES = 48, 0.05, 100
Score = Callable[[tuple[int, ...]], float]


def landscape(rng: np.random.Generator) -> np.ndarray:
    """Workers help up to the cores and then hurt; queues hide jitter but cost cache; batches spread a fixed cost."""
    workers, prefetch, batch, buffer, decoder = np.meshgrid(*AXES.values(), indexing="ij")
    cores, active = rng.choice([4, 8, 16, 32]), np.maximum(workers, 0.8)
    parallel = np.minimum(active, cores) / (1 + rng.uniform(0.01, 0.05) * active)
    crowding = 1 + rng.uniform(0.05, 0.3) * np.maximum(0, np.log2(active / cores))
    jitter = 1 + rng.uniform(0.1, 0.5) / prefetch
    per_batch = 1 + rng.uniform(2, 20) / batch
    memory = 1 + (active * prefetch * batch / rng.uniform(2e4, 2e5)) ** 0.7
    reading = 1 + rng.uniform(0.01, 0.04) * np.log2(buffer / 2 ** rng.uniform(0, 5)) ** 2
    speed = parallel * rng.uniform(0.8, 1.3) ** decoder / (crowding * jitter * per_batch * memory * reading)
    return speed / speed.max()


def nes(score: Score, seed: int) -> tuple[int, ...]:
    return (
        Search({"": SPACE}, lambda settings: [score(one.positions) for one in settings], TRIALS).run(seed)[0].positions
    )


def random_search(score: Score, seed: int) -> tuple[int, ...]:
    return max(map(tuple, np.random.default_rng(seed).integers(SPACE.sizes, size=(TRIALS, len(AXES)))), key=score)


def tpe(score: Score, seed: int) -> tuple[int, ...]:
    return by_optuna(score, optuna.samplers.TPESampler(seed=seed))


def gp(score: Score, seed: int) -> tuple[int, ...]:
    return by_optuna(score, optuna.samplers.GPSampler(seed=seed))


def by_optuna(score: Score, sampler: optuna.samplers.BaseSampler) -> tuple[int, ...]:
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(lambda trial: score(tuple(trial.suggest_int(key, 0, len(AXES[key]) - 1) for key in AXES)), TRIALS)
    return tuple(study.best_params[key] for key in AXES)


def reached(method: Callable[[Score, int], tuple[int, ...]], seed: int) -> float:
    rng = np.random.default_rng([1, seed])
    truth = landscape(rng)
    return float(truth[method(lambda at: np.log(truth[at]) + NOISE * rng.standard_normal(), seed)])


def main() -> int:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    medians = {}
    for method in (nes, random_search, tpe, gp):
        with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
            shares = list(pool.map(partial(reached, method), range(LANDSCAPES)))
        worst_tenth, medians[method] = np.percentile(shares, [10, 50])
        print(f"{method.__name__:14} median {medians[method]:.1%} of the optimum; nine in ten reach {worst_tenth:.1%}")
    return int(medians[nes] < 0.95)


if __name__ == "__main__":
    sys.exit(main())
