import math

import keras
import numpy as np
import pytest

import oracles
import rabbet

COUNT = 40_000


def normal_cdf(x):
    return (1 + oracles.erf(x / math.sqrt(2))) / 2


DISTRIBUTIONS = {
    "uniform": (
        lambda seed: keras.random.uniform([COUNT], -1, 3, seed=seed),
        lambda x: (x + 1) / 4,
    ),
    "normal": (
        lambda seed: keras.random.normal([COUNT], 1, 2, seed=seed),
        lambda x: normal_cdf((x - 1) / 2),
    ),
    "truncated": (
        lambda seed: keras.random.truncated_normal([COUNT], seed=seed),
        lambda x: (normal_cdf(x) - normal_cdf(-2)) / (normal_cdf(2) - normal_cdf(-2)),
    ),
    "randint": (
        lambda seed: keras.random.randint([COUNT], -2, 5, seed=seed),
        lambda x: (x + 3) / 7,
    ),
    "categorical": (
        lambda seed: keras.random.categorical(np.log([[1, 2, 7]]), COUNT, seed=seed)[0],
        lambda x: np.array([0.1, 0.3, 1])[x],
    ),
    "dropout": (
        lambda seed: keras.random.dropout(np.ones(COUNT), 0.2, seed=seed),
        lambda x: np.select([x == 0, x == 1.25], [0.2, 1], np.nan),
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_follow_their_distribution_eagerly_and_compiled(name, executor):
    draw, cdf = DISTRIBUTIONS[name]
    generator = keras.random.SeedGenerator(1)
    compiled = rabbet.jit(lambda: draw(generator))
    first, second = compiled().numpy(), compiled().numpy()
    np.testing.assert_allclose(first, draw(keras.random.SeedGenerator(1)), atol=1e-5)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02
    values, counts = np.unique(first, return_counts=True)
    # Kolmogorov's bound, which a true sample exceeds about once in a thousand.
    assert np.abs(np.cumsum(counts) / COUNT - cdf(values)).max() < 1.95 / math.sqrt(COUNT)


def test_shuffle_permutes():
    shuffled = keras.random.shuffle(np.arange(50), seed=0).tolist()
    assert sorted(shuffled) == list(range(50)) != shuffled
