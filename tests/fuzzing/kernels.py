"""One op that has a hand-written kernel, with its gradients, against the NumPy reference.

Half of the programs put extreme values among the data. The order of a sum still cannot matter:
factors are -1, 0 or 1, all other values are small integers, and at most one is huge yet finite.
"""

import functools
import math

import numpy as np

import rabbet as rb
from fuzzing.common import assert_all_agree, pulled_back, signs, tensors
from fuzzing.operands import disguised
from rabbet import nn
from rabbet.nn.convolution import sparse_conv_input_grad, sparse_conv_kernel_grad
from rabbet.nn.windows import resolve_window
from rabbet.numerics import random

_SIZES = (1, 2, 3, 5, 8, 17, 33, 70)


def _geometry(dice, channels):
    rank = dice.pick(1, 2, 2, 3)
    size = [dice.randint(1, 3) for _ in range(rank)]
    steps = [dice.randint(1, 3) for _ in range(rank)]
    image = (dice.randint(1, 3), *(n + dice.randrange(12 // rank) for n in size), channels)
    return image, size, {"strides": steps, "padding": dice.pick("same", "valid")}


def _convolution(dice):
    channels, filters = dice.pick(1, 3, 8, 19), dice.choice(_SIZES[:7])
    image, size, options = _geometry(dice, channels)
    dilated = {"dilation": [dice.randint(1, 2) for _ in size], "padding": "same"}
    function, last, options = dice.pick(
        (nn.conv, (channels, filters), options),
        (nn.conv, (channels, filters), dilated),
        (nn.conv_transpose, (filters, channels), options),
        (nn.depthwise_conv, (channels, dice.pick(1, 1, 2, 7)), options),
        (nn.depthwise_conv, (channels, 1), dilated),
    )
    return functools.partial(function, **options), image, (*size, *last)


def _bordered(dice):
    """So large that only the pixels beside its padding are copied."""
    rank, groups, channels = dice.pick(1, 2, 2), dice.pick(1, 1, 2), dice.pick(1, 3, 9)
    size, filters = [dice.randint(1, 4) for _ in range(rank)], groups * dice.pick(1, 3, 8, 40)
    image = (dice.randint(1, 3), *(dice.randint(15, 45) for _ in size), groups * channels)
    pads = [(dice.pick(0, 0, 1, 5), dice.pick(0, 0, 1, 5)) for _ in size]
    steps = {dice.pick("strides", "dilation"): [dice.pick(1, 1, 2, 3) for _ in size]}
    op = functools.partial(nn.conv, padding=dice.pick("same", pads), **steps)
    return op, image, (*size, channels, filters)


def _few_filters(dice):
    """Its kernel's gradient slides over the output's."""
    image, size, _ = _geometry(dice, dice.pick(8, 19, 32))
    borders = [(dice.randint(0, 3), dice.randint(0, 3)) for _ in size]
    options = dice.pick({}, {"padding": borders}, {"padding": "same", "dilation": dice.pick(1, 2)})
    return functools.partial(nn.conv, **options), image, (*size, image[-1], dice.pick(1, 3, 9))


def _three_by_three(dice):
    """What Winograd's way takes."""
    channels, filters = (dice.pick(16, 17, 24, 32, 70) for _ in range(2))
    image = (dice.randint(1, 3), dice.randint(6, 11), dice.randint(6, 11), channels)
    padding = dice.pick("same", "same", "valid", [(2, 0), (0, 1)])
    return functools.partial(nn.conv, padding=padding), image, (3, 3, channels, filters)


def _sequences(dice):
    """What Winograd's way takes along one axis."""
    channels, filters = (dice.pick(16, 17, 32, 64, 70, 128) for _ in range(2))
    taps, sequence = dice.randint(3, 8), (dice.randint(1, 3), dice.randint(12, 40), channels)
    padding = dice.pick("same", "causal", "valid", [(9, 1)])
    return functools.partial(nn.conv, padding=padding), sequence, (taps, channels, filters)


def _depthwise_strips(dice):
    (width, stride), channels = dice.pick((3, 1), (3, 2), (5, 1), (5, 2), (7, 1)), dice.pick(16, 21)
    height, pads = dice.randint(1, 3), [(dice.randrange(3), dice.randrange(3)), (width // 2, width)]
    image = (dice.randint(1, 2), dice.randint(3, 6), dice.randint(1, 20), channels)
    options = {"strides": (dice.randint(1, 2), stride), "padding": dice.pick("same", "same", pads)}
    return functools.partial(nn.depthwise_conv, **options), image, (height, width, channels, 1)


def _depthwise_sequences(dice):
    """Several tasks share each."""
    sequence = dice.randint(1, 2), dice.randint(20, 130), dice.pick(3, 16, 21)
    options = dice.pick({"strides": 1}, {"strides": 2}, {"strides": 3}, {"dilation": 2})
    convolve = functools.partial(nn.depthwise_conv, padding=dice.pick("same", "causal"), **options)
    return convolve, sequence, (dice.pick(3, 4, 5, 7, 31), sequence[-1], 1)


def _padded(dice):
    """The compiler folds the border into the window."""
    op, image, *kernel = dice.pick(_convolution, _three_by_three, _depthwise_strips, _pooling)(dice)
    border = [(dice.randrange(4), dice.randrange(3)) for _ in image[1:-1]]
    before = (lambda x: x) if kernel or dice.chance(0.3) else nn.relu

    def padded(x, *kernel):
        return op(rb.pad(before(x), [(0, 0), *border, (0, 0)]), *kernel)

    return op if op.func is nn.conv_transpose else padded, image, *kernel


def _pooling(dice):
    image, size, options = _geometry(dice, dice.pick(1, 3, 16, 19))
    return functools.partial(dice.pick(nn.max_pool, nn.average_pool), size=size, **options), image


def _pooled_convolution(dice):
    """The compiler moves the pooling forward or, in a gradient, the ReLU's mask."""
    convolve, image, kernel = _three_by_three(dice)
    bias = dice.integers(kernel[-1])
    return lambda x, w: nn.max_pool(nn.relu(convolve(x, w) + bias), 2), image, kernel


def _convolution_and_maximum(dice):
    """Its gradient is mostly zeros."""
    image, size, options = _geometry(dice, dice.pick(1, 3, 19))
    kernel, axes = (*size, image[-1], dice.pick(2, 17, 70)), tuple(range(1, len(image) - 1))
    return lambda x, w: nn.conv(x, w, **options).max(axes), image, kernel


def _product(dice):
    few, many = dice.randint(1, 13), lambda: dice.pick(64, 65, 80, 129, 200)
    rows, depth, columns = dice.pick(
        (few, many(), many()),
        (many(), many(), dice.randint(1, 5)),
        (few, dice.pick(400, 800, 1600), dice.choice(_SIZES)),
        [dice.choice(_SIZES) for _ in range(3)],
    )
    batch = dice.pick((), (), (2,))
    return rb.matmul, (*batch, rows, depth), (*dice.pick((), batch), depth, columns)


def _along_an_axis(dice):
    shape = [dice.choice(_SIZES) for _ in range(dice.randint(1, 3))]
    axis, is_added = dice.randrange(len(shape)), dice.chance(0.5)
    if dice.chance(0.5) and math.prod(shape) < 200 * shape[axis]:
        shape[axis] = 1100  # A long sum.
    ids, rows = dice.ids((2, dice.pick(3, 20)), shape[axis]), dice.ids(4, shape[0])
    return dice.pick(
        lambda x: rb.cumsum(x, axis),
        lambda x: rb.sort(x, axis),
        lambda x: rb.take(x, ids + (x.sum() < -np.inf).astype("int32"), axis),
        lambda x: rb.update(rb.zeros_like(x), [rows], x[0], add=False),
        lambda x: rb.update(x, [rows], rb.ones_like(x[0]), add=is_added),
        lambda x: x.sum(axis),
        lambda x: x.max(axis),
    ), shape


def _with_extremes(dice, x):
    x, limits = x.copy(), np.finfo(x.dtype)
    for _ in range(dice.randrange(3)):
        x.flat[dice.randrange(x.size)] = dice.pick(np.inf, -np.inf, np.nan)
    x.flat[dice.randrange(x.size)] = dice.pick(limits.min, limits.max, -1e30, 1e12, -9999, -np.inf)
    return x


def _check_random_bits(dice):
    key, count = dice.ids(2, 1 << 31).astype("uint32"), dice.randint(1, 300)
    assert_all_agree(random.bits, [rb.tensor(key), (count,)])


def check_sparse_gradients(dice, dtypes=("float32",)):
    """Compiled programs reach these only in a branch."""
    image, size, options = _geometry(dice, dice.pick(1, 3, 19, 40, 101))
    image = (image[0] * dice.pick(1, 1, 30), *image[1:])
    dilation = dice.pick(1, 2) if options["padding"] == "same" else 1
    strides = options["strides"] if dilation == 1 else 1
    window = resolve_window("conv", image[1:-1], size, strides, dilation, options["padding"])
    filters, dtype = dice.pick(2, 17, 70), dice.choice(dtypes)
    outputs = (image[0], *(span.output for span in window), filters)
    x, kernel, grad = (
        dice.integers(s, dtype) for s in (image, (*size, image[-1], filters), outputs)
    )
    grad *= dice.ids(outputs, dice.pick(2, 50)) == 0

    def program(x, kernel, grad):
        params = {"window": window, "groups": 1}
        dx = sparse_conv_input_grad(grad, kernel, **params)
        return dx, sparse_conv_kernel_grad(x, grad, **params)

    assert_all_agree(program, tensors(x, kernel, grad))


WINDOWS = [_convolution, _pooling, _depthwise_strips, _padded, _pooled_convolution]
PRODUCTS = [_convolution, _convolution, _three_by_three, _sequences, _depthwise_strips, _product]
PRODUCTS += [_few_filters, _depthwise_sequences, _bordered]
_USUAL = [_convolution, _product, _along_an_axis] * 2 + [_pooling, _three_by_three, _few_filters]
_USUAL += [_depthwise_strips, _depthwise_strips, _padded, _convolution_and_maximum, _sequences]
_USUAL += [_depthwise_sequences, _bordered]


def check_op(dice, kinds=(*_USUAL, *_USUAL, _pooled_convolution)):
    op, *shapes = dice.pick(*kinds)(dice)
    dtype = dice.pick("float32", "float32", "float32", "float64")
    arrays, views = map(list, zip(*(disguised(dice, shape, dtype, most=1) for shape in shapes)))
    # The gradient of a broadcast would add up several multiples of the huge value.
    may_be_extreme = arrays[-1].size >= math.prod(shapes[-1]) or len(shapes) == 1
    if len(shapes) > 1 and dice.chance(0.6):  # With any zero, Winograd's way steps aside.
        arrays[1][arrays[1] == 0] = 1
    if dice.chance(0.6) and may_be_extreme:
        # No view may repeat the huge value.
        arrays[0], views[0] = _with_extremes(dice, dice.integers(shapes[0], dtype)), lambda x: x
        if len(shapes) > 1 and dice.chance(0.3):  # A masked kernel, as in a PixelCNN.
            arrays[1].reshape(-1)[arrays[1].size // 2 :] = 0

    def forward(*operands):
        return op(*(view(x) for view, x in zip(views, operands)))

    # This kernel's gradient multiplies data by padding, which NumPy skips and C takes for zeros.
    is_ambiguous = getattr(op, "func", op) is nn.conv_transpose and not np.isfinite(arrays[0]).all()
    has_gradient = dice.chance(0.7) and not is_ambiguous
    program = pulled_back(forward, signs(dice)) if has_gradient else forward
    assert_all_agree(program, tensors(*arrays), each=1e-5)


def check(dice):
    if dice.chance(0.03):
        _check_random_bits(dice)
    elif dice.chance(0.06):
        check_sparse_gradients(dice)
    else:
        check_op(dice)
