import numpy as np

from op_table.rows import CUBE, INTS, LINE, POSITIVE, SQUARES, UNIT, A, B, Row, direct, twin

GAPS = np.where(np.eye(3, 4) > 0, np.nan, A)
SPECIAL = np.array([0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan])
ALIASES = {"bitwise_not": "invert"}


def each(names, call, *inputs, **flags):
    """Rows for ops that NumPy has under the same name."""
    return {n: twin(getattr(np, ALIASES.get(n, n)), call, *inputs, **flags) for n in names.split()}


def plain(op, *inputs):
    return op(*inputs)


def over_axes(op, x):
    return op(x), op(x, axis=1, keepdims=True), op(x, axis=(0, -1))


def quantiles(scale):
    def call(op, x):
        methods = ("linear", "lower", "higher", "midpoint", "nearest")
        shares = [0.3 * scale, 0.9 * scale]
        return [op(x, shares, 1, method=m, keepdims=True) for m in methods], op(x, 0.4 * scale)

    return call


def everything_unique(op, x):
    flags = {"return_index": True, "return_inverse": True, "return_counts": True}
    return op(x, **flags), op(x.T[np.array([1, 0, 1, 3])], axis=0, **flags)


ROWS = {
    **each("abs absolute fabs negative sign square copy array real imag conj conjugate", plain, A),
    **each("exp exp2 expm1 sin cos sinh cosh tanh arctan arcsinh sinc cbrt angle", plain, A),
    **each("deg2rad rad2deg floor ceil trunc ravel fliplr flipud diagflat", plain, 3 * A),
    **each("ones_like zeros_like ndim size cov corrcoef", plain, A),
    **each("log log1p log2 log10 sqrt reciprocal", plain, POSITIVE),
    **each("tan arcsin arccos arctanh", plain, UNIT),
    **each("arccosh", plain, POSITIVE + 1),
    **each("i0", lambda op, x: [op(item) for item in x], np.array([0, -0.5, 7, 19.5, 21, -60])),
    **each("isfinite isinf isnan isneginf isposinf isreal signbit", plain, SPECIAL),
    **each("nan_to_num", lambda op, x: op(x, nan=1.0, posinf=2.0, neginf=3.0), SPECIAL),
    **each("add subtract multiply divide true_divide maximum minimum arctan2", plain, A, LINE),
    **each("mod fmod floor_divide hypot copysign logaddexp logaddexp2", plain, 3 * A, LINE),
    **each("power float_power", plain, POSITIVE, B),
    **each("fmax fmin", plain, GAPS, B),
    **each("heaviside", plain, INTS, LINE),
    **each("equal not_equal less less_equal greater greater_equal", plain, INTS, abs(INTS[0])),
    **each("logical_and logical_or logical_xor gcd lcm isin", plain, INTS, INTS[1]),
    **each("bitwise_and bitwise_or bitwise_xor", plain, INTS, INTS[1]),
    **each("bitwise_invert bitwise_not logical_not", plain, INTS),
    **each("left_shift right_shift bitwise_left_shift bitwise_right_shift", plain, INTS, INTS % 5),
    **each("isclose allclose", lambda op, a, b: op(a, a + b * 1e-3, rtol=1e-3), A, B),
    **each("ldexp", plain, A, INTS[0]),
    **each("nextafter", lambda op, a, b: op(a, b) > a, A, B),
    **each("round", lambda op, x: (op(3 * x), op(x, 1)), A),
    **each("clip", lambda op, a, b: op(a, -0.5, b), A, POSITIVE),
    **each("where", lambda op, a, b: op(a > 0, a * b, b), A, LINE),
    **each("select", lambda op, a, b: op([a > 0.5, b > 0], [a, b], 7), A, B),
    "divide_no_nan": direct(lambda a, b: a / np.where(b == 0, np.inf, b), LINE, INTS),
    # Reductions
    **each("sum prod mean std var max min amax amin ptp median", over_axes, CUBE),
    **each("nansum nanprod nanmean nanstd nanvar nanmax nanmin nanmedian", over_axes, GAPS),
    **each("all any", over_axes, INTS),
    **each("count_nonzero", lambda op, x: op(x, axis=1), INTS),
    **each("argmax argmin cumsum cumprod", lambda op, x: (op(x), op(x, axis=1)), CUBE),
    "cumprod with zeros": direct(np.cumprod, np.array([2.0, 0, 3, 0, 5])),
    **each("nanargmax nanargmin nancumsum nancumprod", lambda op, x: op(x, axis=1), GAPS),
    **each("average", lambda op, x, w: (op(x, 0, w[:2, 0]), op(x, (2, 1), w.T)), CUBE, POSITIVE),
    **each("quantile", quantiles(1), CUBE),
    **each("percentile", quantiles(100), CUBE),
    **each("nanquantile", quantiles(1), GAPS),
    **each("nanpercentile", quantiles(100), GAPS),
    **each("diff", lambda op, x: (op(x, 2), op(x > 0, axis=0)), A),
    **each("trapezoid", lambda op, y, x: (op(y, x), op(y, dx=0.5, axis=0)), A, LINE),
    **each("histogram", lambda op, x: op(x, 3, (-1, 1.25)), A.ravel()),
    **each("bincount", lambda op, i, w: op(i, w, minlength=5), np.int32([2, 0, 2, 3]), LINE),
    # Creation
    **each("zeros ones", lambda op: op((2, 3))),
    **each("eye tri", lambda op: op(3, 4, -1)),
    **each("identity bartlett blackman hamming hanning", lambda op: op(6)),
    **each("kaiser", lambda op, beta: op(7, beta), np.array(4.5)),
    **each("empty", lambda op: op((2, 3)).shape),
    **each("empty_like", lambda op, x: op(x).shape, A),
    **each("full", lambda op, x: op((2, 4), x), LINE),
    **each("full_like", lambda op, x: op(x, 2), A),
    **each("arange", lambda op: (op(1, 9, 3), op(0.5, 2.0, 0.25))),
    **each("linspace logspace geomspace", lambda op, x: op(x[0], x[1], 5, axis=1), POSITIVE),
    **each("vander", lambda op, x: (op(x), op(x, 3, True)), LINE),
    **each("meshgrid", lambda op, a, b: (op(a, b), op(a, b, indexing="ij")), LINE, A[:, 0]),
    **each("tril triu diag diagonal trace", lambda op, x: (op(x), op(x, 1), op(x, -1)), A),
    "diag of a vector": twin(np.diag, lambda op, x: op(x, -2), LINE),
    # Shapes
    **each("reshape", lambda op, x: op(x, (-1, 6)), CUBE),
    **each("broadcast_to", lambda op, x: op(x, (2, 3, 4)), LINE),
    **each("expand_dims flip", lambda op, x: op(x, (0, 2)), CUBE),
    **each("squeeze", lambda op, x: op(x[:1, :, :1], 2), CUBE),
    **each("transpose", lambda op, x: op(x, (1, 2, 0)), CUBE),
    **each("moveaxis swapaxes", lambda op, x: op(x, 0, -1), CUBE),
    **each("rot90", lambda op, x: [op(x, k, (2, 0)) for k in (-1, 1, 2)], CUBE),
    **each("roll", lambda op, x: (op(x, 5), op(x, (1, -2), (0, 1))), A),
    **each("tile", lambda op, x: op(x, (2, 1, 3)), A),
    **each("repeat", lambda op, x: (op(x, [2, 0, 1], 0), op(x, 2)), A),
    **each(
        "pad",
        lambda op, x: [
            op(y, ((1, 2), (0, 9)), m)
            for m in ("constant", "reflect", "symmetric", "edge", "wrap")
            for y in (x, x[:1])
        ],
        A,
    ),
    "pad with a value": twin(np.pad, lambda op, x: op(x, ((1, 1), (2, 0)), constant_values=7), A),
    **each("append", plain, A, B),
    **each("concatenate stack", lambda op, a, b: op([a, b, a], 1), A, B),
    **each("hstack vstack dstack column_stack", lambda op, a: (op([a, a]), op([a[0], a[1]])), A),
    **each("split", lambda op, x: (op(x, 2, 1), op(x, [1, 3], 1), op(x, [3, 1], 1)), A),
    **each("array_split", lambda op, x: op(x, 3, 1), A),
    **each("hsplit vsplit dsplit", lambda op, x: op(x, [1]), CUBE),
    "view": twin(
        np.ndarray.view,
        lambda op, x: [op(x, "uint32"), op(x, "int8"), op(op(x, "uint8"), "int16")],
        INTS,
    ),
    # Indices and order
    "get_item": Row(lambda op, x: op(x, (1, slice(1, 3))), lambda x: x[1, 1:3], (CUBE,)),
    **each("take", lambda op, x, i: op(x, i, 1), CUBE, INTS % 3 - 1),
    **each("take_along_axis", lambda op, x, i: op(x, i, 0), A, INTS % 3),
    **each("sort argsort", lambda op, x: (op(x, 0), op(x, None)), A),
    "argpartition": Row(lambda op, x: op(x, 2)[:, 2], lambda x: np.argsort(x)[:, 2], (A,)),
    **each(
        "searchsorted",
        lambda op, line, x: (op(line, x), op(line, x, "right")),
        np.sort(np.tile(SPECIAL, 2))[3:],
        SPECIAL,
        has_gradient=False,
    ),
    **each(
        "digitize", lambda op, x, bins: (op(x, bins), op(x, bins[::-1])), INTS, np.int32([0, 7, 9])
    ),
    **each("unravel_index", lambda op, i: op(i, (3, 2, 5)), abs(INTS)),
    **each("nonzero", plain, INTS, is_traceable=False),
    **each("unique", everything_unique, INTS % 4, is_traceable=False),
    "unique with a size": Row(
        lambda op, x: (op(x, size=2), op(x, size=6, fill_value=9, return_counts=True)),
        lambda x: (np.int32([0, 1]), (np.int32([0, 1, 2, 3, 9, 9]), np.int32([4, 1, 1, 2, 0, 0]))),
        (INTS % 4,),
    ),
    "where of one argument": Row(plain, lambda x: np.array(np.where(x)), (INTS,), False),
    # Products
    **each("matmul dot", lambda op, a, b: (op(a, b.T), op(a, b[0])), CUBE, B),
    **each("inner kron", plain, CUBE, B),
    **each("outer vdot", plain, A, B),
    **each("tensordot", lambda op, a, b: op(a, b, ([2, 1], [1, 0])), CUBE, B),
    **each("einsum", lambda op, a, b: op("bij,ik->kbj", a, b), CUBE, B),
    **each("cross", lambda op, a, b: op(a, b, axis=0), A, B),
    **each(
        "correlate",
        lambda op, a, b: [op(a, b, m) for m in ("valid", "same", "full")],
        LINE,
        A[:, 0],
    ),
    "slogdet": direct(lambda x: tuple(np.linalg.slogdet(x)), SQUARES),
    **each(
        "vectorize",
        lambda op, a, b: (
            op(lambda x, y: x * y)(a, b),
            op(lambda k, x, y: k * (x * y).sum(), excluded={0}, signature="(n),(n)->()")(2, a, b),
        ),
        A,
        LINE,
    ),
}
