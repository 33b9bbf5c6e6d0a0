"""Transforms nested in one another, `grad` among them. Values and gradients, eager and compiled,
must be those of plain Python loops. The functions are smooth and in float64.

A piece of a program maps a matrix to one of the same shape.
"""

from typing import Any, NamedTuple

import eager_paths
import rabbet as rb
from fuzzing.common import assert_equal, tensors
from fuzzing.control import Plain, Transformed
from rabbet import nn


class Scope(NamedTuple):
    control: Any
    weight: Any  # A variable with a gradient.
    tally: Any  # A variable that pieces assign.
    outer: Any  # A tensor from further out, which a piece closes over.


def _tallied(s, x):
    s.tally.assign(s.tally * 0.5 + rb.stop_gradient(x).sum())
    return x * s.tally


def _leaf(dice):
    return dice.pick(
        lambda s, x: rb.sin(x @ s.weight),
        lambda s, x: rb.sin(x @ s.weight),
        lambda s, x: x * s.outer,
        lambda s, x: rb.sin(x + s.outer),
        lambda s, x: x * s.weight[0],
        lambda s, x: x * rb.take(s.weight, x.argmax(1), 0),
        lambda s, x: s.outer,
        lambda s, x: nn.gelu(x * s.outer),
        lambda s, x: nn.layer_norm(x, s.weight[0], s.outer[0], epsilon=0.5),
        lambda s, x: nn.batch_norm(x, *nn.moments(x, 0), s.weight[0], s.outer[0], epsilon=0.5),
        _tallied,
    )


def _mapped(dice, inner):
    closes_over_input = dice.chance(0.5)

    def piece(s, x):
        within = s._replace(outer=x) if closes_over_input else s
        ys = s.control.map(lambda item: inner(within, item), rb.stack([x, s.outer]))
        return ys[0] - ys[1] * 0.5

    return piece


def _scanned(dice, inner):
    reverse, iterations, uses = (
        dice.chance(0.3),
        dice.pick(1, 2, 2, 3),
        dice.pick("carry", "ys", "both"),
    )

    def piece(s, x):
        def iterate(carry, item):
            new = inner(s._replace(outer=item), carry)
            return new, new

        last, ys = s.control.scan(
            iterate, x, rb.stack([s.outer, x, x][:iterations]), reverse=reverse
        )
        return last if uses == "carry" else ys[0] if uses == "ys" else last - ys[-1] * 0.5

    return piece


def _repeated(dice, inner):
    """The number of iterations depends on the values, so it differs between the items of a map."""
    bound, fewest = dice.pick(None, None, 1, 2, 4, "tensor"), dice.pick(0, 0, 1, 1, 1, 4)

    def piece(s, x):
        iterations = fewest + (x.sum() > 0.1).astype("int32")
        most = 1 + (s.outer.sum() > 0.1).astype("int32") if bound == "tensor" else bound
        return s.control.while_loop(
            lambda carry: carry[0] < iterations,
            lambda carry: (carry[0] + 1, inner(s, carry[1])),
            (rb.tensor(0), x),
            maximum_iterations=most,
        )[1]

    return piece


def _branched(dice, inner):
    other = _leaf(dice)
    return lambda s, x: s.control.cond(x.sum() > -0.3, lambda: inner(s, x), lambda: other(s, x))


def _recomputed(dice, inner):
    return lambda s, x: s.control.remat(lambda y: inner(s, y))(x)


def _customized(dice, inner):
    return lambda s, x: s.control.with_gradient_of_sine(lambda y: inner(s, y), x)


def _differentiated(dice, inner):
    return lambda s, x: rb.grad(lambda y: (inner(s, y) * y).sum())(x)


def _followed(dice, inner):
    after = _leaf(dice)
    return lambda s, x: after(s._replace(outer=x), inner(s, x))


_WRAPPERS = [_mapped, _scanned, _repeated] * 2
_WRAPPERS += [_branched, _recomputed, _customized, _differentiated, _followed]
_OUTERMOST = _WRAPPERS + [_mapped] * 3  # A map replays whatever is inside it, even eagerly.


def check(dice):
    piece = _leaf(dice)
    for wrap in (*dice.sample(_WRAPPERS, dice.pick(1, 1, 1, 2)), dice.choice(_OUTERMOST)):
        piece = wrap(dice, piece)
    rows, columns = dice.pick(2, 3), dice.pick(2, 3)
    x, outer, upstream = tensors(*dice.rng.uniform(-1, 1, (3, rows, columns)))
    weight = dice.rng.uniform(-1, 1, (columns, columns))

    def run(control, transform=lambda function: function):
        variable, tally = rb.Variable(weight, "float64"), rb.Variable(x[0, 0])

        def loss(x, outer, variable):
            y = piece(Scope(control, variable, tally, outer), x)
            return (y * upstream).sum(), y

        gradients = transform(rb.grad(loss, (0, 1, 2), has_aux=True))
        return gradients(x, outer, variable), tally

    compiled, expected = run(Transformed, rb.jit), run(Plain)
    assert_equal(run(Transformed), expected, "eager", slack=1e-9)
    assert_equal(compiled, expected, "compiled", slack=1e-9)
    with eager_paths.with_taped_gradients():
        assert_equal(run(Transformed), expected, "taped", slack=1e-9)
