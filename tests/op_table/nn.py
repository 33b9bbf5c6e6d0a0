import itertools

import numpy as np
from scipy import special

import oracles
from op_table.rows import CUBE, IMAGES, LINE, POSITIVE, A, B, Row, direct, wide

LABELS, KERNEL, DEPTHWISE = np.int32([3, 0, 1]), wide(3, 2, 3, 2), wide(2, 2, 3, 2)
SHARES, LOGITS, STEPS = np.round(64 * special.softmax(B, 1)) / 64, wide(2, 4, 3), np.int32([4, 3])
PLANES = IMAGES.transpose(0, 3, 1, 2)

ACTIVATIONS = {
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "leaky_relu": lambda x: np.maximum(x, 0.2 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "sparse_sigmoid": lambda x: np.clip(x / 2 + 0.5, 0, 1),
    "silu": lambda x: x * special.expit(x),
    "hard_silu": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "glu": lambda x: x[:, :2] * special.expit(x[:, 2:]),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "tanh_shrink": lambda x: x - np.tanh(x),
    "soft_shrink": lambda x: x - np.clip(x, -0.5, 0.5),
    "hard_shrink": lambda x: x * (abs(x) > 0.5),
    "softplus": lambda x: np.logaddexp(x, 0),
    "sparse_plus": lambda x: np.select([x < -1, x < 1], [0, (x + 1) ** 2 / 4], x),
    "squareplus": lambda x: (x + np.sqrt(x * x + 4)) / 2,
    "softsign": lambda x: x / (1 + abs(x)),
    "softmax": oracles.softmax,
    "log_softmax": lambda x: special.log_softmax(x, -1),
    "normalize": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
}


def depthwise(x, kernel):
    return oracles.conv(x, kernel.reshape(2, 2, 1, 6), [1, 1], [1, 1], "valid")


def adaptive(reduce):
    def oracle(x):
        rows, columns = [(0, 2), (1, 4), (3, 5)], [(0, 1), (0, 2), (1, 3), (2, 4), (3, 4)]
        cells = [[reduce(x[:, a:b, c:d], (1, 2)) for c, d in columns] for a, b in rows]
        return np.array(cells).transpose(2, 0, 1, 3)

    return direct(oracle, IMAGES, output_size=(3, 5))


def unfolded(x):
    """2 x 2 patches with a dilation of (2, 1), a padding of (1, 0) and a stride of (1, 2)."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])
    patches = [padded[..., i : i + 3 : 2, j : j + 2] for i in range(5) for j in (0, 2)]
    return np.stack(patches, -1).reshape(len(x), -1, 10)


def folded(patches):
    """The transpose of `unfolded`."""
    basis = np.eye(60).reshape(60, 3, 5, 4)
    return np.einsum("bkl,nkl->bn", patches, unfolded(basis)).reshape(-1, 3, 5, 4)


def labellings(logits):
    """The probability of every label sequence, summed over all paths. Class 0 is the blank."""
    totals, shares = {}, special.softmax(logits, -1)
    for path in itertools.product(range(3), repeat=len(logits)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labels] = totals.get(labels, 0) + shares[range(len(path)), path].prod()
    return totals


def padded(labels):
    return [*labels, *[-1] * (4 - len(labels))]


def likeliest(logits, steps):
    best = [
        sorted(labellings(x[:n]).items(), key=lambda item: -item[1])[:3]
        for x, n in zip(logits, steps)
    ]
    paths = np.array([[padded(labels) for labels, _ in row] for row in best]).swapaxes(0, 1)
    return paths, np.log([[share for _, share in row] for row in best])


def greedy(logits, steps):
    rows = [x[:n] for x, n in zip(logits, steps)]
    paths = [padded([c for c, _ in itertools.groupby(x.argmax(1)) if c]) for x in rows]
    return np.array([paths]), -np.array([[x.max(1).sum()] for x in rows])


def blocks_to_pixels(x):
    pixels = np.zeros((2, 6, 4, 3))
    for i, j in np.ndindex(2, 2):
        pixels[:, i::2, j::2] = x[..., (2 * i + j) * 3 :][..., :3]
    return pixels


def planes_to_blocks(x):
    return np.stack([x[:, c, i::2, j::2] for c, i, j in np.ndindex(3, 2, 2)], 1)


PATCHES = {"kernel_size": 2, "dilation": (2, 1), "padding": (1, 0), "stride": (1, 2)}
POOL = {"pool_size": (3, 2), "strides": (2, 1), "padding": "same"}
FIRST = {"block_size": 2, "data_format": "channels_first"}
ROWS = {
    **{name: direct(oracle, 3 * A) for name, oracle in ACTIVATIONS.items()},
    "threshold": direct(lambda x: np.where(x > 0.5, x, 2), A, threshold=0.5, default_value=2),
    "sparsemax": direct(lambda x: np.array([0, 0.625, 0.375, 0]), np.array([0.125, 1.25, 1, -3])),
    "polar": direct(lambda r, angle: r * np.exp(1j * angle), POSITIVE, B),
    "psnr": direct(lambda a, b: 10 * np.log10(9 / np.mean((a - b) ** 2)), A, B, max_val=3),
    "one_hot": direct(lambda i: np.eye(4)[i], LABELS, num_classes=4),
    "multi_hot": direct(lambda i: np.eye(4)[i].max(1), LABELS[None], num_classes=4),
    "binary_crossentropy": Row(
        lambda op, t, x: (op(t, x, True), op(t, 1 / (1 + 2.0**x))),
        lambda t, x: [np.logaddexp(0, z) - t * z for z in (x, -x * np.log(2))],
        (SHARES, A),
    ),
    "categorical_crossentropy": Row(
        lambda op, t, x: (op(t, x, True), op(t, 2.0**x)),
        lambda t, x: [-(t * special.log_softmax(z, 1)).sum(1) for z in (x, x * np.log(2))],
        (SHARES, A),
    ),
    "sparse_categorical_crossentropy": Row(
        lambda op, i, x: (op(i, x, True), op(i, 2.0**x)),
        lambda i, x: [-special.log_softmax(z, 1)[range(3), i] for z in (x, x * np.log(2))],
        (LABELS, A),
    ),
    "ctc_loss": Row(
        lambda op, x, labels, steps: op(labels, x, [3, 1], steps),
        lambda x, labels, steps: -np.log([labellings(x[0])[1, 1, 2], labellings(x[1, :3])[(2,)]]),
        (LOGITS, np.int32([[1, 1, 2], [2, -1, 99]]), STEPS),
    ),
    "ctc_decode": direct(greedy, LOGITS, STEPS),
    "ctc_decode by beams": direct(
        likeliest, LOGITS, STEPS, strategy="beam_search", beam_width=16, top_paths=3
    )._replace(has_gradient=False),
    "moments": direct(lambda x: (x.mean((0, 2)), x.var((0, 2))), CUBE, axes=[0, 2]),
    "batch_normalization": Row(
        lambda op, x, p: op(x, p[0], p[1], -1, p[2], p[0]),
        lambda x, p: (x - p[0]) / np.sqrt(p[1] + 1e-3) * p[0] + p[2],
        (CUBE, POSITIVE),
    ),
    "layer_normalization": direct(
        lambda x, s, o: oracles.standardize(x, -1) * s + o, CUBE, LINE, B[0], epsilon=1e-3
    ),
    "rms_normalization": direct(
        lambda x, s: s * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3),
        CUBE,
        LINE,
        epsilon=1e-3,
    ),
    "dot_product_attention": direct(
        lambda q, k, v: oracles.attention(q, k, v, np.tri(3, dtype=bool)),
        *(wide(2, 3, 2, 4, seed=seed) for seed in range(3)),
        is_causal=True,
    ),
    "conv": direct(
        lambda x, k: oracles.conv(x, k, [2, 1], [1, 1], "same"),
        IMAGES,
        KERNEL,
        strides=(2, 1),
        padding="same",
    ),
    "conv_transpose": direct(
        lambda x, k: oracles.conv_transpose_uncropped(x, k, [2], [1]),
        CUBE,
        wide(3, 2, 4),
        strides=2,
    ),
    "depthwise_conv": direct(depthwise, IMAGES, DEPTHWISE),
    "separable_conv": direct(
        lambda x, d, p: depthwise(x, d) @ p[0, 0], IMAGES, DEPTHWISE, wide(1, 1, 6, 2)
    ),
    "max_pool": direct(lambda x: oracles.pool(np.max, x, *POOL.values()), IMAGES, **POOL),
    "average_pool": direct(lambda x: oracles.pool(np.mean, x, *POOL.values()), IMAGES, **POOL),
    "adaptive_max_pool": adaptive(np.max),
    "adaptive_average_pool": adaptive(np.mean),
    "unfold": direct(unfolded, PLANES, **PATCHES),
    "fold": direct(folded, wide(2, 12, 10), output_size=(5, 4), **PATCHES),
    "depth_to_space": direct(blocks_to_pixels, wide(2, 3, 2, 12), block_size=2),
    "space_to_depth": direct(planes_to_blocks, wide(2, 3, 6, 4), **FIRST),
    "depth_to_space, planes": Row(
        lambda op, x: op(planes_to_blocks(wide(2, 3, 6, 4)) * x, **FIRST),
        lambda x: wide(2, 3, 6, 4) * x,
        (np.array(1.5),),
    ),
    "space_to_depth, pixels": Row(
        lambda op, x: op(blocks_to_pixels(wide(2, 3, 2, 12)) * x, 2),
        lambda x: wide(2, 3, 2, 12) * x,
        (np.array(1.5),),
    ),
}
