import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import rabbet
from helpers import assert_close, exact, normal
from rabbet_kernels.ir.dtypes import FLOATS, INTEGERS, NUMPY

BLOCK = np.arange(120, dtype="int32").reshape(2, 3, 4, 5)


@pytest.mark.parametrize("dtype", NUMPY)
def test_every_dtype_moves_and_computes(dtype, executor):
    x = (np.arange(22).reshape(2, 11) % 3).astype(NUMPY[dtype])

    def function(x):
        joined = rabbet.concatenate([x[::-1].T, x.T], 1)[[0, 4, 4]]
        return joined, x * x + x, rabbet.where(x == x[0], x, x[1]), x @ x.T

    wide = x.astype("bool" if dtype == "bool" else "complex128")
    expected = (
        np.concatenate([wide[::-1].T, wide.T], 1)[[0, 4, 4]],
        wide * wide + wide,
        np.where(wide == wide[0], wide, wide[1]),
        wide @ wide.T,
    )
    for results in (function(exact(x)), rabbet.jit(function)(exact(x))):
        for got, want in zip(results, expected):
            assert got.dtype == dtype
            want = want if dtype.startswith("complex") else want.real
            assert got.numpy().tobytes() == want.astype(NUMPY[dtype]).tobytes()


@settings(max_examples=200)
@given(hnp.basic_indices(BLOCK.shape, allow_newaxis=True))
def test_basic_indexing(key):
    np.testing.assert_array_equal(rabbet.tensor(BLOCK)[key], BLOCK[key], strict=True)


index_items = st.sampled_from(
    [
        0,
        -1,
        None,
        Ellipsis,
        slice(None),
        slice(1, None),
        slice(None, None, -2),
        [1, 0],
        [[0], [-1]],
        [],
    ]
)


@settings(max_examples=400)
@given(st.lists(index_items, max_size=4).map(tuple))
def test_advanced_indexing(key):
    try:
        expected = BLOCK[key]
    except IndexError:
        with pytest.raises((IndexError, rabbet.ShapeError)):
            rabbet.tensor(BLOCK)[key]
    else:
        np.testing.assert_array_equal(rabbet.tensor(BLOCK)[key], expected, strict=True)


def test_masks_and_traced_indices(executor):
    mask = BLOCK[0, :, :, 0] % 2 == 0
    picked = rabbet.jit(lambda x, i: (x[:, mask], x[i], x[..., i]))(BLOCK, np.int32(-1))
    assert_close(picked, (BLOCK[:, mask], BLOCK[-1], BLOCK[..., -1]))


def test_operators_work_on_either_side_and_on_variables():
    a, v = normal(3) + 3, rabbet.Variable([1.0, 2.0, 4.0])
    b = v.numpy()
    results = [a + v, 2 - v, v / a, a // v, v % 1.5, 2**v, a @ v, -v, abs(v), a < v, v >= 2]
    assert all(isinstance(x, rabbet.Tensor) for x in results)
    assert_close(results, [a + b, 2 - b, b / a, a // b, b % 1.5, 2**b, a @ b, -b, b, a < b, b >= 2])


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("float16", 2.0, "float16"),
        ("int8", 2, "int8"),
        ("int8", 2.0, "float32"),
        ("bool", 2, "int32"),
        ("float32", np.float64(2), "float32"),
        ("float64", np.float64(2), "float64"),
        ("bfloat16", np.float16(2), "float32"),
    ],
)
def test_only_tensors_bring_64_bits_and_only_python_scalars_are_weak(a, b, expected):
    assert (rabbet.ones(2, a) * b).dtype == expected


def test_a_float64_array_keeps_its_precision_beside_a_float64_tensor():
    assert (rabbet.zeros((), "float64") + np.array(0.1)).item() == 0.1


def test_integers_too_large_for_32_bits_are_not_wrapped():
    assert rabbet.tensor(np.array([1, 2])).dtype == "int32"
    assert rabbet.tensor(np.array([1, 2**40])).tolist() == [1, 2**40]


def test_awkward_arrays_give_the_same_result(executor):
    x = normal(6, 4)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), "float32", offset=1).reshape(x.shape)
    forms = [
        x.astype(">f4"),
        x.astype("float64"),
        np.asfortranarray(x),
        unaligned,
        x.astype(object),
    ]
    function = rabbet.jit(lambda x: x @ x.T)
    for form in (*forms, np.repeat(x, 2, 1)[:, ::2], x[::-1].copy()[::-1]):
        assert_close(function(form), x @ x.T)


def test_text_is_refused_by_name():
    with pytest.raises(TypeError, match="cannot hold dtype <U3"):
        rabbet.tensor(["cat"])


def test_a_tensor_shares_no_memory_that_can_be_written():
    source = np.ones(3, "float32")
    x = rabbet.tensor(source)
    source[0] = 5
    x.numpy()[1] = 5
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[2] = 5
    assert x.tolist() == [1, 1, 1]


def test_tensors_and_variables_pickle():
    x, v = pickle.loads(pickle.dumps((rabbet.arange(3), rabbet.Variable([1.0]))))
    v.assign_add(1)
    assert (x.tolist(), v.tolist()) == ([0, 1, 2], [2.0])


@pytest.mark.parametrize("source", FLOATS[:4])
def test_floats_saturate_when_cast_to_integers(source, executor):
    x = rabbet.tensor([np.nan, np.inf, -np.inf, 300, -300, 2.9, -2.9], source)
    results = rabbet.jit(lambda x: [x.astype(dtype) for dtype in INTEGERS])(x)
    for result in results:
        low, high = np.iinfo(result.dtype).min, np.iinfo(result.dtype).max
        assert result.tolist() == [0, high, low, min(300, high), max(-300, low), 2, max(-2, low)]


def test_integer_division_never_traps(executor):
    a, b = np.array([7, -(2**31), 0], "int32"), np.array([0, -1, 0], "int32")
    quotient, remainder = rabbet.jit(lambda a, b: (a // b, a % b))(a, b)
    assert (quotient.tolist(), remainder.tolist()) == ([0, -(2**31), 0], [0, 0, 0])


def test_empty_tensors(executor):
    def function(x, w):
        return x @ w, x.T @ x, x.sum(0), rabbet.prod(x), rabbet.concatenate([x, w.T]), x.all()

    x, w = np.zeros((0, 3), "float32"), normal(3, 2)
    expected = (x @ w, np.zeros((3, 3)), np.zeros(3), 1, w.T, True)
    assert_close(rabbet.jit(function)(x, w), expected, any_dtype=True)


@pytest.mark.parametrize(
    "subscripts",
    [
        "ii->i",
        "ii",
        "ij,jk",
        "ij,ij->",
        "i...,...j->j...i",
        "ij,k->kji",
        "ij,jk,kl->il",
        "aij,aj->a",
    ],
)
def test_einsum(subscripts):
    terms = subscripts.split("->")[0].replace("...", "xy").split(",")
    operands = [normal(*[3] * len(term), seed=i) for i, term in enumerate(terms)]
    assert_close(rabbet.einsum(subscripts, *operands), np.einsum(subscripts, *operands))


def test_dlpack_on_the_host_copies_both_ways():
    source = np.arange(3.0)
    x = rabbet.from_dlpack(source)
    source[0] = 9
    exported = np.from_dlpack(x)
    assert (x.dtype, exported.tolist()) == ("float64", [0, 1, 2])
    assert not np.shares_memory(exported, np.asarray(x))


METHODS = """flatten() ravel() squeeze() swapaxes(0,2) copy() conj() real imag nbytes
itemsize round()
round(1) round(-1) clip(-1,2) clip(max=0) cumsum() cumsum(2) cumprod(0) argsort() argsort(0) std()
std(0,ddof=1) var((0,2),keepdims=True) take([5,0]) take([1],2) repeat(2) repeat([1,0,2],0)
diagonal(1,0,2) diagonal(-1,0,2) trace(0,0,2) dot(2) dot(np.ones(4,'int32'))
dot(np.arange(24).reshape(2,4,3))"""


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_everyday_methods_match_numpys(dtype):
    x = (9 * normal(3, 1, 4)).astype(dtype)

    def use(x):
        return [eval(f"x.{call}", {"x": x, "np": np}) for call in METHODS.split()]

    expected = use(x)
    compiled = rabbet.jit(use, executor="numpy")(x)
    for found in (use(rabbet.tensor(x)), use(rabbet.Variable(x)), compiled):
        assert_close(found, expected)
    assert_close(rabbet.tensor(x).nonzero(), x.nonzero())
    assert round(rabbet.tensor(2.567), 1) == 2.6


@pytest.mark.parametrize("name", ["squeeze", "round", "around", "std", "argsort", "cumsum", "real"])
def test_numpys_functions_still_give_arrays(name):
    x = normal(3, 1, 4)
    result = getattr(np, name)(rabbet.tensor(x))
    assert isinstance(result, np.ndarray | np.generic)
    np.testing.assert_array_equal(result, getattr(np, name)(x))
