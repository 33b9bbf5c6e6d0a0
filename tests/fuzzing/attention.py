"""Attention written in many ways, compiled against the eager run, which fuses nothing."""

import collections
import functools

import numpy as np
import optree

import eager_paths
import rabbet as rb
from fuzzing import harness
from fuzzing.common import assert_equal, pulled_back, signs, tensors
from rabbet.compiler.pipeline import compile_graph
from rabbet.core.primitive import TINY
from rabbet.numerics import random
from rabbet.runtime import devices
from rabbet_kernels.ir.plan import walk

_SLACK = {"float32": 5e-5, "float16": 1e-2, "bfloat16": 6e-2}


def _positions(dice, queries, keys, shift):
    """Causal masks and windows, as Keras, KerasHub and their users write them."""
    i, j, reach = rb.arange(queries)[:, None], rb.arange(keys), dice.randint(-3, 70)
    ones = rb.ones((queries, keys), "int32")
    return dice.pick(
        lambda: j <= i,
        lambda: j < i + shift,
        lambda: ~(j > i + reach),
        lambda: j >= i - shift,
        lambda: i.astype("float32") + shift * 0.5 >= j.astype("float32"),
        lambda: rb.cumsum(ones, 0) >= rb.cumsum(ones, 1),
        lambda: abs(i - j) < reach,
        lambda: rb.where(j - i <= reach, ones, 0) != 0,
        lambda: (j <= i) | (j < reach),
    )


def _mask(dice, shape, shift):
    """A function that gives a mask for scores of (batch, heads, queries, keys)."""
    batch, _, queries, keys = shape

    def flags():
        own = [dice.pick(n, 1) for n in shape]
        if dice.chance(0.5):
            return rb.tensor(dice.rng.random(own) < dice.pick(0.02, 0.6, 0.99))
        lengths = dice.rng.integers(0, keys + 1, (*own[:3], 1))
        return rb.tensor((np.arange(keys) < lengths)[..., :: dice.pick(1, -1)])

    parts = [_positions(dice, queries, keys, shift) for _ in range(dice.randint(0, 2))]
    parts += [(lambda x: lambda: x)(flags()) for _ in range(dice.randint(not parts, 2))]
    padding = rb.tensor(dice.rng.integers(dice.pick(0, -1), 3, (batch, 1, 1, keys), "int32"))

    def joined():
        return functools.reduce(rb.Tensor.__and__, [part() for part in parts])

    return dice.pick(
        *[joined] * 3,
        lambda: rb.minimum(padding, joined()).astype("bool"),
        lambda: rb.minimum(padding, joined()) > 0,
    )


def _products(dice, heads):
    """Functions for the scores, as (batch, heads, queries, keys), and for the output."""

    def spread(x):
        return rb.repeat(x, heads // x.shape[2], 2)

    def grouped_scores(q, k):
        scores = rb.einsum(
            "btkgh,bskh->bkgts", q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]), k
        )
        return scores.reshape(len(q), heads, *scores.shape[3:])

    def grouped_output(p, v):
        return rb.einsum("bkgts,bskh->btkgh", p.reshape(len(p), v.shape[2], -1, *p.shape[2:]), v)

    def stacked(x):
        return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])

    def stacked_scores(q, k):
        scores = stacked(q) @ stacked(spread(k)).swapaxes(1, 2)
        return scores.reshape(len(q), heads, *scores.shape[1:])

    scores = dice.pick(
        lambda q, k: q.swapaxes(1, 2) @ spread(k).transpose(0, 2, 3, 1),
        lambda q, k: rb.einsum("aecd,abcd->acbe", spread(k), q * 0.5),
        lambda q, k: (spread(k).swapaxes(1, 2) @ q.transpose(0, 2, 3, 1)).swapaxes(2, 3),
        grouped_scores,
        stacked_scores,
    )
    output = dice.pick(
        lambda p, v: p @ spread(v).swapaxes(1, 2),
        lambda p, v: rb.einsum("acbe,aecd->abcd", p, spread(v)),
        lambda p, v: spread(v).transpose(0, 2, 3, 1) @ p.swapaxes(2, 3),
        lambda p, v: p.reshape(-1, *p.shape[2:]) @ stacked(spread(v)),
        grouped_output,
    )
    return scores, output


def _program(dice, shape, shift, is_finite):
    """The function, and whether it must reach the kernels."""
    score, combine = _products(dice, shape[1])
    cap, scale = dice.pick(None, None, None, 3.0), dice.pick(1, 0.25, -0.3)
    has_bias, bias_learns, outer_scale = dice.chance(0.4), dice.chance(0.5), dice.pick(1, 0.5)
    mask = _mask(dice, shape, shift) if dice.chance(0.75) else None
    fill, is_inverted = dice.pick(-1e9, -1e9, -2e38, -np.inf, -5.0), dice.chance(0.2)
    zeroes = mask and fill > -np.inf and not is_inverted and dice.chance(0.4)
    # A row of NaN that is all dropped would come out as NaN, and not as 0.
    may_drop = (shape[3] > 40 and not zeroes) or (is_finite and fill > -np.inf)
    rate = dice.pick(0, 0, 0.1, 0.6) if may_drop else 0
    noise = [*(dice.pick(n, n, n, 1) for n in shape[:3]), shape[3]]
    seed = rb.tensor(dice.rng.integers(0, 2**32, 2), "uint32")
    spoiler = dice.pick(*[None] * 12, "reader", "stopped")

    def attend(q, k, v, bias):
        scores = score(q, k).astype("float32") * scale
        scores = rb.tanh(scores / cap) * cap if cap else scores
        if has_bias:
            scores = scores + (bias if bias_learns else rb.stop_gradient(bias))
            scores = scores * outer_scale
        if mask:
            seen = mask()
            scores = rb.where(~seen, fill, scores) if is_inverted else rb.where(seen, scores, fill)
        weights = rb.nn.softmax(scores)
        weights = rb.where(seen, weights, 0) if zeroes else weights
        if rate:
            weights = rb.where(random.uniform(seed, noise) >= rate, weights * (1 / (1 - rate)), 0)
        if spoiler == "stopped":
            weights = rb.stop_gradient(weights)
        output = combine(weights.astype(v.dtype), v)
        return output + (weights * weights).mean() if spoiler == "reader" else output

    # A tiny draw is folded into a constant, which is not recognised as dropout.
    return attend, not spoiler and not (rate and np.prod(noise) <= TINY)


def _with_one_kind_of_fault(nest):
    """Whether a sum of infinities is one, or NaN, depends on its order."""
    return [
        np.where(np.isfinite(x), x, np.float32("nan"))
        for x in map(np.asarray, optree.tree_leaves(nest))
    ]


def _fused_on_gpu(function, *args):
    plan = compile_graph(rb.jit(function).graph(*args), 0, 0, devices.gpu(0))
    return collections.Counter(step.label.rpartition("_")[0] for step in walk(plan.steps))


def check(dice, executor="c", dtype="float32"):
    """A GPU skips masked tiles even if they hold NaN, so it is given none."""
    batch, shared, groups = dice.pick(1, 2, 3), dice.pick(1, 2, 5), dice.pick(1, 1, 2, 3)
    queries, keys = (dice.pick(2, 9, 16, 31, 64, 65, 100, 150) for _ in range(2))
    depth, width = (dice.pick(2, 5, 16, 24, 33, 64, 70) for _ in range(2))
    is_decoding = dice.number % 4 == 3
    queries = dice.pick(1, 1, 2) if is_decoding else queries
    if not is_decoding and dice.chance(0.1):
        batch, shared, queries, keys = 1, dice.pick(1, 2), dice.pick(20, 700), dice.pick(3, 300)
        depth = dice.pick(8, 130, 256, 300, 512)
        if executor == "cuda":  # It may be emulated.
            queries, keys = min(queries, 140), min(keys, 70)
    shape = batch, shared * groups, queries, keys
    shapes = (
        (batch, queries, shared * groups, depth),
        (batch, keys, shared, depth),
        (batch, keys, shared, width),
        [dice.pick(n, n, 1) for n in shape],
    )
    arrays = [dice.rng.standard_normal(own, "float32") for own in shapes]
    arrays[0] *= np.float32(2 / depth**0.5)
    is_finite = dice.chance(0.7) or executor == "cuda"
    if not is_finite:
        array = dice.choice(arrays)
        array.flat[dice.randrange(array.size)] = dice.pick(np.inf, -np.inf, np.nan)
    inputs = [x.astype(dtype) for x in tensors(*arrays[:3])] + [rb.tensor(arrays[3])]
    shift = dice.randint(-5, 40)
    state, upstream, trains = dice.getstate(), signs(dice), dice.chance(0.7)
    numpy_state = dice.rng.bit_generator.state

    def program(shift, *inputs):
        dice.setstate(state)
        dice.rng.bit_generator.state = numpy_state
        attend, program.must_fuse = _program(dice, shape, shift, is_finite)
        return (pulled_back(attend, upstream) if trains else attend)(*inputs)

    with np.errstate(all="ignore"):
        expected = _with_one_kind_of_fault(program(rb.tensor(shift), *inputs))
    with harness.counting_launches() as launches:
        actual = _with_one_kind_of_fault(
            rb.jit(program, executor=executor)(rb.tensor(shift), *inputs)
        )
    if trains and dice.number % 2:
        with eager_paths.with_taped_gradients(executor), np.errstate(all="ignore"):
            actual += _with_one_kind_of_fault(program(rb.tensor(shift), *inputs))
        expected *= 2
    for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert_equal(np.isnan(a), np.isnan(b), f"what is not finite in result {i}")
        assert_equal(np.nan_to_num(a), np.nan_to_num(b), f"result {i}", slack=_SLACK[dtype])
    if executor == "cuda":
        launches = _fused_on_gpu(program, rb.tensor(shift), *inputs)
        if program.must_fuse and max(depth, width) <= 64 and min(queries, keys) >= 32:
            assert launches["attention"] and bool(launches["attention_key_grad"]) == trains
    elif program.must_fuse and (queries > 1 if trains else not 2 < queries < 32 or keys <= 64):
        is_fused = launches["attention"] or launches["attention_few"]
        assert is_fused and bool(launches["attention_grad"]) == trains, launches
