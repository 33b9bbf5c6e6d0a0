import math

import keras
import numpy as np
import pytest
from scipy import stats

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


REJECTING = {
    "gamma": ([(0.2,), (1,), (30,)], stats.gamma),
    "beta": ([(0.3, 0.9), (5, 200)], stats.beta),
    "binomial": ([(1, 0.5), (13, 0.9), (100_000, 0.001)], stats.binom),
}


@pytest.mark.parametrize("name", REJECTING)
def test_draws_with_parameters_of_their_own(name, executor):
    settings, family = REJECTING[name]
    count = 2000
    shape = (count, len(settings))
    draw = rabbet.jit(lambda *args: getattr(keras.random, name)(shape, *args, seed=3))
    for column, setting in zip(draw(*np.float32(settings).T).numpy().T, settings):
        values, counts = np.unique(column, return_counts=True)
        gaps = np.cumsum(counts) / count - family.cdf(values, *setting)
        assert np.abs(gaps).max() < 1.95 / math.sqrt(count)


def test_binomial_at_its_edges():
    draws = keras.random.binomial([5], [7, 7, 0, -1, 7], [0, 1, 0.5, 0.5, 2], seed=0)
    np.testing.assert_array_equal(draws, [0, 7, 0, np.nan, np.nan])


def test_the_gradient_of_a_mean_of_draws_is_that_of_the_expectation():
    def mean(draw, *args):
        return keras.ops.grad(lambda a: draw([8000], a, *args, seed=1).mean())(np.float32(0.7))

    assert float(mean(keras.random.gamma)) == pytest.approx(1, rel=0.04)
    assert float(mean(keras.random.beta, 2)) == pytest.approx(2 / 2.7**2, rel=0.04)


def test_shuffle_permutes():
    shuffled = keras.random.shuffle(np.arange(50), seed=0).tolist()
    assert sorted(shuffled) == list(range(50)) != shuffled
