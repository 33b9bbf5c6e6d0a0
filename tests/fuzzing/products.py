"""Matrix products that broadcast, and einsums of three operands, against `np.einsum`."""

import functools

import numpy as np

import rabbet as rb
from fuzzing.common import assert_equal, pulled_back, signs, tensors
from fuzzing.operands import disguised


def _matmul(dice):
    batch = [dice.pick(2, 3, 5) for _ in range(dice.randint(1, 3))]
    rows, depth, columns = (dice.pick(1, 2, 5, 17, 40) for _ in range(3))

    def some_of_the_batch():
        return [dice.pick(n, n, 1) for n in batch[dice.randint(0, len(batch)) :]]

    left, right = (*some_of_the_batch(), rows, depth), (*some_of_the_batch(), depth, columns)
    return rb.matmul, np.matmul, dice.pick(*[[left, right]] * 6, [[depth], right], [left, [depth]])


def _einsum(dice):
    sizes = {letter: dice.pick(1, 2, 3, 4, 7, 18) for letter in "abcde"}
    terms = ["".join(dice.sample("abcde", dice.randint(1, 3))) for _ in range(3)]
    if dice.chance(0.1):
        terms[0] += terms[0][0]  # A diagonal.
    used = sorted(set("".join(terms)))
    kept = "".join(dice.sample(used, dice.randint(0, min(len(used), 3))))
    equation = f"{','.join(terms)}->{kept}"
    forms = (functools.partial(library.einsum, equation) for library in (rb, np))
    return *forms, [[sizes[letter] for letter in term] for term in terms]


def check(dice):
    op, numpy_op, shapes = dice.pick(_matmul, _einsum)(dice)
    dtype, upstream = dice.pick("float32", "float32", "float64"), signs(dice)
    arrays, views = zip(*(disguised(dice, shape, dtype, most=2) for shape in shapes))

    def on_numpy(arrays):
        return numpy_op(*(view(x).numpy() for view, x in zip(views, tensors(*arrays))))

    program = pulled_back(lambda *xs: op(*(view(x) for view, x in zip(views, xs))), upstream)
    compiled = y, gradients = rb.jit(program)(*tensors(*arrays))
    assert_equal(y, on_numpy(arrays), "compiled")
    for i, gradient in enumerate(gradients):
        # A product is linear in each operand, so a step of any size gives the slope.
        step = dice.integers(arrays[i].shape, arrays[i].dtype)
        moved = on_numpy([*arrays[:i], step, *arrays[i + 1 :]])
        slope = np.sum(gradient.numpy() * step, dtype="float64")
        assert_equal(slope, np.sum(moved * upstream(y.shape), dtype="float64"), f"gradient {i}")
    assert_equal(program(*tensors(*arrays)), compiled, "eager")
