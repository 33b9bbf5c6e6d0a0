"""Compares every primitive and kernel of this machine's executor with the NumPy reference."""

import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import optree

import rabbet as rb
from rabbet import nn
from rabbet.compiler.passes.narrow.primitive import narrow_matmul
from rabbet.core.context import context
from rabbet.core.tensors import Tensor
from rabbet.core.trace import tracing
from rabbet.nn import resampling
from rabbet.nn.convolution import sparse_conv_input_grad, sparse_conv_kernel_grad
from rabbet.nn.windows import resolve_window
from rabbet.numerics import linalg, random
from rabbet.ops import collectives, creation, elementwise, fourier, hashing
from rabbet.runtime import devices
from rabbet.runtime.probes import Probe, largest_error, prepare
from rabbet.runtime.proving import FAST_PATHS
from rabbet.runtime.taped import TapedFunction
from rabbet.transforms.remat import remat
from rabbet_kernels.common.device import Device
from rabbet_kernels.ir.narrow import DEPTH, Coding


def _functions(x: Tensor) -> list[Tensor]:
    unit, positive = rb.tanh(x) * 0.9, abs(x) + 0.5
    return [
        *(f(x) for f in (rb.exp, rb.expm1, rb.sin, rb.cos, rb.sinh, rb.cosh, rb.arctan, rb.erf)),
        *(f(x) for f in (rb.floor, rb.ceil, rb.round, nn.sigmoid, nn.relu, nn.gelu)),
        *(f(unit) for f in (rb.tan, rb.arcsin, rb.arccos)),
        *(f(positive) for f in (rb.log, rb.log1p, rb.sqrt)),
    ]


def _arithmetic(x: Tensor, y: Tensor) -> list[Tensor]:
    y = abs(y) + 1
    return [
        x * y - x / y,
        y**x,
        x % y,
        rb.maximum(x, y - 1),
        rb.minimum(x, y - 1),
        elementwise.arctan2(x, y),
    ]


def _integers(x: Tensor, y: Tensor) -> list[Tensor]:
    return [x // y, x % y, x ^ y, x << y, x >> y, x | y, x <= y, y ** abs(y), x @ x.T, x.sum(0)]


def _hashes(x: Tensor, y: Tensor) -> list[Tensor]:
    """In small buckets, so that any wrong bit is a large error."""
    hashes = hashing.hash_decimals(x, salt=(1, 2)), hashing.crossed([x, y])
    return [(word % 101).astype("int32") for word in hashes]


def _shapes(x: Tensor) -> list[Tensor]:
    joined = rb.concatenate(rb.split(x, [3, 4], 1)[::-1], 1)
    return [joined, rb.pad(x[::-2, 1:].T, [(0, 1), (2, 0), (1, 1)]), rb.repeat(x, 2, 0)]


def _reductions(x: Tensor) -> list[Tensor]:
    reduced = [f(x, axis) for f in (rb.sum, rb.max, rb.min) for axis in (None, 0, 2, (0, 2))]
    return [*reduced, rb.prod(x[:3], 0), rb.cumsum(x, 1), rb.argmax(x, 0)]


def _indices(x: Tensor) -> list[Tensor]:
    ids = rb.argsort(x[:, 0]) // 3
    return [nn.embedding(x, ids), rb.update(x, [ids], x), rb.sort(x, 0), x[ids, -1]]


def _windows(x: Tensor, kernel: Tensor) -> list[Tensor]:
    depthwise = rb.swapaxes(kernel, -1, -2)[..., :1]
    return [
        nn.conv(x, kernel, strides=(2, 1), dilation=(1, 2), padding="same"),
        nn.conv(x[..., :3], kernel[:1, :1]),
        nn.depthwise_conv(x, depthwise, strides=2, padding="same"),
        nn.depthwise_conv(x, depthwise, dilation=2),
        nn.conv_transpose(x, kernel, strides=2),
    ]


def _wide_windows(x: Tensor, kernel: Tensor) -> list[Tensor]:
    """For Winograd's kernels, and for their direct sums under a mask and of large values."""
    cases = (x, kernel, 1), (x, nn.relu(kernel), 1), (x, kernel, 2.0**16)
    return [nn.conv(x * scale, taps, padding="same") / scale for x, taps, scale in cases]


def _sparse_gradients(x: Tensor, kernel: Tensor) -> list[Tensor]:
    window = resolve_window("conv", x.shape[1:-1], kernel.shape[:-2], 1, 1, "same")
    grad, params = nn.relu(x - 2), {"window": window, "groups": 1}
    return [
        sparse_conv_input_grad(grad, kernel, **params),
        sparse_conv_kernel_grad(x, grad, **params),
    ]


def _strips(x: Tensor, kernel: Tensor) -> list[Tensor]:
    """Each width and stride that depthwise convolution has a kernel for, behind a border."""
    x, cases = rb.pad(x, [(0, 0), (1, 0), (2, 3), (0, 0)]), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
    return [nn.depthwise_conv(x, kernel[:, :width], strides=stride) for width, stride in cases]


def _uneven_products(few: Tensor, many: Tensor) -> list[Tensor]:
    """Few rows in either layout, few columns, and a matrix that is packed ahead of a loop."""
    wide, square = few @ many.T, many[: many.shape[1]]
    return [wide, wide @ many, many @ few.T, rb.scan(lambda c, x: (c @ square, x), few, few)[0]]


def _narrow_weights(x: Tensor, weights: Tensor) -> list[Tensor]:
    """One row and a few, with weights of 16, 8 and 4 bits in either layout."""
    codes, groups = (weights * 30).astype("int8"), rb.arange(len(weights)) // 32
    fields = [(((codes[:, :66] >> shift) & 15) ^ 8) - 8 for shift in (0, 4)]
    nibbles = rb.stack(fields, 2).reshape(len(weights), -1).astype("float32")
    scales, zeros = (rb.take(table[:5], groups, 0) for table in (weights, codes // 16))
    halves = [weights.astype(half).astype("float32") for half in ("bfloat16", "float16")]
    floats = [*halves, scales * (nibbles - zeros.astype("float32")), nibbles / (abs(x[0]) + 1)]
    cases = [(x, w) for w in floats] + [((x * 30).astype("int8"), codes.astype("int32"))]
    return [a[:n].astype(w.dtype) @ b for a, w in cases for b in (w, w.T) for n in (1, 3)]


def _epilogues(x: Tensor, kernel: Tensor) -> list[Tensor]:
    """After a whole product, and after one whose depth is split."""
    return [nn.sigmoid(x @ kernel + kernel[0]), nn.relu(x.T @ x - kernel[:, :1])]


def _skipped_zeros(x: Tensor, kernel: Tensor) -> Tensor:
    return nn.relu(x - 0.5) @ kernel + kernel[0]


def _chains(x: Tensor, kernel: Tensor, taps: Tensor) -> list[Tensor]:
    """A convolution and a depthwise one, with epilogues in registers and in a function."""
    mean, scale, bias = taps[0, :, :, 0]
    plain = nn.relu((nn.conv(x, kernel) - mean) * scale + bias)
    smooth = nn.sigmoid(nn.conv(x[:, ::-1], kernel) + bias)
    return [
        nn.depthwise_conv(plain, taps, padding="same") + x[:, 1:, 1:],
        nn.sigmoid(nn.depthwise_conv(smooth, taps, strides=2, padding="same")),
    ]


def _read_rows(x: Tensor, kernel: Tensor) -> list[Tensor]:
    """A quarter of a convolution's pixels, and the last row of a product."""
    y = nn.relu(nn.conv(x, kernel, padding="same"))
    return [nn.conv(y, kernel[:1, :1], strides=2), nn.layer_norm(x @ kernel[0, 0])[:, -1]]


def _long_sums(x: Tensor) -> list[Tensor]:
    ids, column = (x[:, 0] > 0).astype("int32"), x.reshape(-1, 1)
    return [rb.cumsum(x, 0), rb.update(x[:2], [ids], x, add=True), column.T @ column]


def _pools(x: Tensor) -> list[Tensor]:
    pools = [pool(x, 3, strides=2, padding="same") for pool in (nn.max_pool, nn.average_pool)]
    return [*pools, nn.max_pool(nn.relu(x - x.mean((0, 1, 2))), 2)]


def _resampling(x: Tensor, points: Tensor) -> list[Tensor]:
    rows, columns = rb.unstack(points * 8)
    kinds = [(is_linear, edge) for is_linear in (False, True) for edge in resampling.EDGES]
    return [
        *(resampling.warp(x, rows, columns, *kind, x[0, 0, 0]) for kind in kinds),
        *(resampling.resize_axis(x, axis, 7, "cubic", antialias=False) for axis in (1, 2)),
    ]


def _attention(query: Tensor, key: Tensor, bias: Tensor) -> list[Tensor]:
    """With shared heads, and by hand with dropout."""
    weights = nn.softmax(query[0, :, 0] @ key[0, :, 0].T)
    is_kept = random.uniform(rb.tensor([1, 2], "uint32"), weights.shape) >= 0.25
    return [
        nn.attention(query, key, rb.sin(key), causal=True),
        nn.attention(query, key, key, bias=bias, mask=bias < 1),
        rb.where(is_kept, weights, 0) @ key[1, :, 1],
    ]


def _decoding(query: Tensor, keys: Tensor) -> list[Tensor]:
    """A cache that a loop fills and attends to, and a long sort."""

    def step(cache: Tensor, i: Tensor) -> tuple[Tensor, Tensor]:
        rows = rb.update(cache.reshape(-1, 2, 19), [i * 9 + rb.arange(2) * 70], keys[:, i])
        cache, is_past = rows.reshape(keys.shape), rb.arange(70) <= i * 9
        return rows, nn.attention(query, cache, cache, mask=is_past)

    rb.callback(len, query)
    return [
        rb.scan(step, rb.zeros((140, 2, 19), keys.dtype), rb.arange(8))[1],
        nn.attention(query, keys, keys),
        rb.sort(keys.reshape(-1)),
    ]


def _layers(x: Tensor, kernel: Tensor, recurrent: Tensor) -> list[Tensor]:
    return [
        nn.layer_norm(x) * x,
        nn.sparse_cross_entropy(x, x.argmin(-1)),
        nn.lstm(x, kernel, recurrent)[0],
        nn.gru(x, kernel[:, :15], recurrent[:, :15], mask=x[..., 0] > 0)[0],
    ]


def _long_recurrence(x: Tensor, kernel: Tensor, recurrent: Tensor) -> Tensor:
    return nn.lstm(x, kernel, recurrent / 8)[0]


def _control_flow(x: Tensor) -> Tensor:
    order = rb.argsort(x)

    def body(x: Tensor) -> Tensor:
        x = rb.take(x, order, 0)  # The check of these indices leaves the loop.
        return rb.cond(x.sum() > 0, lambda: x - 1, lambda: 2 - x * x)

    return rb.while_loop(lambda x: x.max() < 9, body, x, maximum_iterations=3)


def _rarities(x: Tensor) -> list[Tensor]:
    key, z = creation.bitcast(x[0, :2], dtype="uint32"), x * (1 + 2j)
    return [
        random.bits(key, 1001),
        elementwise.imag(elementwise.conjugate(z)),
    ]


def _state(x: Tensor) -> list[Tensor]:
    with context.outside_traces():
        total = rb.Variable(np.ones(x.shape))
    total.assign(x)
    total.assign(total * x)
    return [total + x]


def _prepared_weights(x: Tensor) -> list[Tensor]:
    with context.outside_traces():
        kernel = rb.Variable(np.cos(np.arange(131 * 140)).reshape(131, 140))
    return [x @ kernel * rb.exp(kernel[0]), x[:1] @ kernel]


def _rounded_weights(x: Tensor) -> list[Tensor]:
    with context.outside_traces():
        kernel = rb.Variable(np.cos(np.arange(131 * 131)).reshape(131, 131) / 8)
    return [
        nn.relu(x[:rows] @ kernel.astype(x.dtype)) @ kernel.astype(x.dtype) for rows in (5, 300)
    ]


def _quantized_weights(x: Tensor, w: Tensor) -> list[Tensor]:
    """Int8, and int4 in groups, with the weights along either axis."""
    a, codes = (rb.clip(y * 64, -128, 127).astype("int8") for y in (x, w))
    groups = rb.arange(w.shape[0], dtype="int64") // 32
    in_groups = Coding("float32", per_byte=2, grouped_axis=DEPTH)
    scales, zeros = (rb.concatenate([y[:5], y[-5:]], axis=1) for y in (w, codes % 8))
    exact = functools.partial(narrow_matmul, coding=Coding("int32"))
    return [
        exact(a, codes, columns=w.shape[1]),
        exact(a, a.T, columns=x.shape[0]),
        narrow_matmul(x, codes, scales, zeros, groups, coding=in_groups, columns=2 * w.shape[1]),
    ]


def _on_the_host(x: Tensor) -> list[Tensor]:
    square = remat(lambda: x.T @ x)()
    on_squares = (linalg.eigh, linalg.eig, linalg.slogdet, linalg.lu)
    return [
        *(abs(f(square)[0]) for f in on_squares),
        *(abs(f(x)[1]) for f in (linalg.qr, linalg.svd)),
        linalg.solve(linalg.cholesky(square), square),
        *fourier.fft(x, x * x),
    ]


def _across_ranks(x: Tensor) -> list[Tensor]:
    return [
        collectives.all_reduce(x.T, reducer="max"),
        collectives.all_gather(x),
        collectives.broadcast(x, root=0),
    ]


_IMAGES = [(3, 11, 9, 6), (3, 2, 3, 6)]
PROBES = {
    "functions": Probe(_functions, [(7, 131)]),
    "arithmetic": Probe(_arithmetic, [(7, 131), (131,)]),
    "integers": Probe(_integers, [(7, 131), (131,)], "int32", derivatives=0),
    "hashes": Probe(_hashes, [(7, 131), (131,)], "int32", derivatives=0),
    "shapes": Probe(_shapes, [(5, 7, 19)]),
    "reductions": Probe(_reductions, [(301, 3, 37)]),
    "indices and sorting": Probe(_indices, [(301, 5)]),
    "decoding": Probe(_decoding, [(2, 1, 6, 19), (2, 70, 2, 19)], derivatives=0),
    "resampling": Probe(_resampling, [(2, 11, 9, 3), (2, 2, 5, 7)], derivatives=0),
    "pooling": Probe(_pools, _IMAGES[:1], derivatives=2),
    **{
        f"{name}, {dtype}": Probe(function, shapes, dtype)
        for dtype in ("float32", "float64", "float16", "bfloat16")
        for name, function, shapes in (
            ("matrix products", lambda a, b: [a @ b, a[0] @ b[0]], [(3, 37, 53), (3, 53, 19)]),
            ("convolution", _windows, _IMAGES),
        )
    },
    **{
        f"{name}, {dtype}": Probe(function, shapes, dtype)
        for dtype in ("float32", "bfloat16")
        for name, function, shapes in (
            (
                "3 x 3 convolution of many channels",
                _wide_windows,
                [(3, 11, 12, 17), (3, 3, 17, 19)],
            ),
            ("depthwise convolution of many channels", _strips, [(2, 6, 19, 21), (3, 7, 21, 1)]),
            ("2 x 3 convolution of many channels", _wide_windows, [(2, 11, 9, 17), (2, 3, 17, 19)]),
            ("convolution of a large image", _windows, [(2, 61, 83, 9), (3, 2, 3, 9)]),
            ("pooling of many channels", _pools, [(2, 7, 6, 32)]),
            ("products that skip zeros", _skipped_zeros, [(301, 100), (100, 350)]),
        )
    },
    "convolution with few filters": Probe(_wide_windows, [(3, 19, 17, 19), (3, 2, 19, 3)]),
    "depthwise convolution of a long sequence": Probe(
        lambda x, taps: [nn.depthwise_conv(x, taps[:n], padding="same") for n in (5, 31)],
        [(1, 701, 67), (31, 67, 1)],
    ),
    "convolution along one axis": Probe(
        lambda x, taps: [*_wide_windows(x, taps), *_wide_windows(x, taps[:3])],
        [(2, 101, 67), (5, 67, 70)],
    ),
    "gradients that are mostly zeros": Probe(
        _sparse_gradients, [(3, 5, 9, 37), (2, 3, 37, 37)], derivatives=0
    ),
    "few rows, few columns and packing": Probe(
        _uneven_products, [(3, 131), (4099, 131)], derivatives=0
    ),
    "narrow weights": Probe(_narrow_weights, [(3, 132), (132, 132)], derivatives=0),
    "transposing copies": Probe(lambda x: rb.swapaxes(x, 1, 2).reshape(-1), [(3, 149, 41)]),
    "epilogues": Probe(_epilogues, [(1601, 37), (37, 83)]),
    "chained convolutions": Probe(
        _chains, [(1, 10, 11, 16), (2, 2, 16, 16), (3, 3, 16, 1)], derivatives=0
    ),
    "rows that are read": Probe(_read_rows, [(2, 9, 8, 6), (3, 3, 6, 6)], derivatives=0),
    "long sums": Probe(_long_sums, [(1100, 131)], derivatives=0),
    "attention": Probe(_attention, [(2, 75, 4, 19), (2, 83, 2, 19), (75, 83)]),
    "RNNs on several threads": Probe(_long_recurrence, [(9, 40, 5), (5, 128), (32, 128)]),
    "norms, losses and RNNs": Probe(_layers, [(3, 7, 6), (6, 20), (5, 20)]),
    "control flow": Probe(_control_flow, [(41,)]),
    "variables": Probe(_state, [(7, 5)]),
    "prepared weights": Probe(_prepared_weights, [(37, 131)], derivatives=0),
    "mixed precision": Probe(_rounded_weights, [(300, 131)], "bfloat16", derivatives=0),
    "quantized weights": Probe(_quantized_weights, [(37, 131), (131, 43)], derivatives=0),
    "quantized weights in whole panels": Probe(
        _quantized_weights, [(37, 131), (131, 128)], derivatives=0
    ),
    "collectives": Probe(_across_ranks, [(7, 5)]),
    "linear algebra and FFT": Probe(_on_the_host, [(19, 5)]),
    "random bits and complex numbers": Probe(_rarities, [(7, 5)], derivatives=0),
    **{
        f"fast path for {name}, {case}": module.probe(case)
        for name, module in FAST_PATHS.items()
        for case in module.CASES
    },
}
# Between them, these have each kind of C that is generated.
LOOP_PROBES = "functions", "arithmetic", "integers", "shapes", "reductions", "epilogues"
_TAPED_PROBES = "attention", "norms, losses and RNNs"


def in_two_programs(device: Device, function: Callable[..., Any], *args: Any) -> Any:
    """Under a tape, call `function` as a layer is called: compiled, and its gradient apart."""
    with tracing() as trace:
        leaves, structure = optree.tree_flatten(function(*args))
        outputs = [rb.tensor(y) for y in leaves]
    inputs = trace.capture([*outputs, *trace.written.values()])
    results = TapedFunction(trace.whole(inputs, outputs), device)(inputs)
    assert results is not None
    return structure.unflatten(results)


def run(executor: str, names: Container[str] | None = None) -> Iterator[tuple[str, float, bool]]:
    """For each probe: its name, its largest error, and whether that is small enough."""
    chosen = devices.choose(executor)
    use_tf32 = chosen.gpu is not None and chosen.gpu.card.use_tf32
    for name, probe in PROBES.items():
        if names is not None and name not in names:
            continue
        function, inputs = prepare(probe)
        with context.using(on_numpy=True):
            expected = optree.tree_leaves(function(*inputs))
        compiled = rb.jit(function, executor=executor)
        # On a GPU the first call runs directly, and the second from a captured graph.
        results = [compiled(*inputs) for _ in range(2)]
        if name in _TAPED_PROBES and executor != "numpy":
            taped = functools.partial(in_two_programs, devices.open_device(chosen), probe.function)
            results.append(prepare(probe._replace(function=taped))[0](*inputs))
        error = max(largest_error(optree.tree_leaves(actual), expected) for actual in results)
        yield name, error, error <= probe.tolerance(use_tf32)
