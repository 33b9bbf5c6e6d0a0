"""Python numbers take the dtype that a loop or branch gives them, and tensors widen."""

import numpy as np
import pytest

import rabbet
from helpers import exact


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    return lambda f, *args: (f if request.param == "eager" else rabbet.jit(f))(*map(exact, args))


def fold(function, start, xs):
    return rabbet.scan(lambda carry, x: (function(carry, x), None), start, xs)[0]


def fold_while(function, start, xs):
    def turn(carry):
        return carry[0] + 1, function(carry[1], xs[carry[0]])

    return rabbet.while_loop(lambda carry: carry[0] < len(xs), turn, (0, start))[1]


def described(x):
    return x.dtype, x.tolist()


@pytest.mark.parametrize("loop", [fold, fold_while])
@pytest.mark.parametrize(
    ("start", "dtype"),
    [
        *((0, dtype) for dtype in ("float16", "float32", "float64", "int64", "complex64")),
        (0.0, "float64"),
        (False, "int8"),
        (np.int32(0), "int64"),
        (np.float32(0), "float64"),
    ],
)
def test_a_total_takes_the_dtype_of_its_terms(run, loop, start, dtype):
    total = run(lambda xs: loop(rabbet.add, start, xs), np.array([1, 2, 4], dtype))
    assert described(total) == (dtype, 7)


@pytest.mark.parametrize(
    ("start", "given", "kept"),
    [
        (0.0, "float16", "float16"),
        (0, "uint8", "uint8"),
        (-1, "uint8", "int32"),
        (exact(np.int64(2**40)), "int32", "int64"),
    ],
)
def test_a_carry_narrows_only_if_it_is_a_number_that_fits(run, start, given, kept):
    last = run(lambda xs: fold(lambda _, x: x, start, xs), np.array([1, 2], given))
    assert described(last) == (kept, 2)


def test_outputs_follow_a_carry_that_changes_late(run):
    def function(xs):
        return rabbet.scan(lambda c, x: ((c[1], c[1] + x), c[0] * 2), (1, 0), xs)[1]

    assert described(run(function, np.full(4, 0.25, "float16"))) == ("float16", [2, 0, 0.5, 1])


def test_a_number_stays_one_through_inner_loops_and_branches(run):
    def add_if_positive(total, x):
        return rabbet.cond(x > 0, lambda: total + x, lambda: total)

    def function(rows):
        return fold(lambda total, row: fold_while(add_if_positive, total, row), 0, rows)

    assert described(run(function, np.float32([[-1, -2], [0.5, 2]]))) == ("float32", 2.5)


def test_a_branch_may_return_a_number(run):
    def function(xs):
        def turn(total, x):
            total = rabbet.cond(x < 0, lambda: 0, lambda: total + x)
            return total, rabbet.cond(x < 0, lambda: 1, lambda: x)

        return rabbet.scan(turn, xs[0], xs)

    total, kept = run(function, np.float16([-1, 0.5, -2, 1.5]))
    assert (described(total), described(kept)) == (("float16", 1.5), ("float16", [1, 0.5, 1, 1.5]))


def test_branches_take_the_wider_integer():
    pick = rabbet.jit(lambda first, a, b: rabbet.cond(first, lambda: a, lambda: b))
    narrow, wide = np.int32(3), exact(np.int64(2**40))
    assert described(pick(np.True_, narrow, wide)) == ("int64", 3)
    assert described(pick(np.True_, wide, narrow)) == ("int64", 2**40)


def test_each_turn_has_its_effects_once():
    seen, count = [], rabbet.Variable(0)

    def add(total, x):
        seen.append(x)
        count.assign_add(1)
        return total + x

    fold(add, 0, rabbet.ones(3))
    assert (len(seen), int(count)) == (3, 3)
    rabbet.jit(lambda xs: fold(add, 0, xs))(rabbet.ones(3))
    assert int(count) == 6


@pytest.mark.parametrize("start", [np.int32(0), np.float16(0), 1j])
def test_a_carry_that_would_change_kind_is_refused(run, start):
    with pytest.raises(rabbet.ShapeError, match=r"carries must agree.*became float32"):
        run(lambda xs: fold(lambda _, x: x, start, xs), np.ones(2, "float32"))
