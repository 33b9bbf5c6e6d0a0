import numpy as np
import scipy.signal
import scipy.spatial
from keras import ops
from scipy import special

from op_table.rows import CUBE, POSITIVE, SQUARES, UNIT, A, B, Row, direct, wide

SIGNAL, IDS = wide(2, 24), np.int32([2, 0, 2, -1, 2, 7, 0])
WINDOW = np.pad(scipy.signal.get_window("hann", 6), 1)


def parts(z):
    return z.real, z.imag


def on_pairs(transform):
    return Row(lambda op, a, b: op((a, b)), lambda a, b: parts(transform(a + 1j * b)), (A, B))


def segments(reduce, empty):
    def oracle(x, ids):
        return np.array([reduce(x[ids == i], axis=0, initial=empty) for i in range(3)])

    return Row(lambda op, x, ids: op(x, ids, 3), oracle, (wide(7, 2), IDS))


def frames(x, length, stride):
    return np.lib.stride_tricks.sliding_window_view(x, length, -1)[:, ::stride]


ROWS = {
    "erf": direct(special.erf, A),
    "erfc": direct(special.erfc, 2 * A),
    "erfc in the tail": Row(
        lambda op, x: ops.log(op(x)),
        lambda x: np.log(special.erfc(x)),
        (np.array([2.4, 2.6, 4, 9]),),
    ),
    "erfinv": direct(special.erfinv, UNIT),
    "gammainc": direct(special.gammainc, POSITIVE, abs(B)),
    "lgamma": direct(special.gammaln, 3 * POSITIVE),
    "rsqrt": direct(lambda x: x**-0.5, POSITIVE),
    "logsumexp": direct(lambda x: special.logsumexp(x, 1), CUBE, axis=1),
    "logdet": direct(lambda x: np.linalg.slogdet(x)[1], SQUARES),
    "cdist": direct(scipy.spatial.distance.cdist, A, B[:2]),
    "top_k": direct(lambda x: (-np.sort(-x)[:, :2], np.argsort(-x)[:, :2]), A, k=2),
    "in_top_k": direct(
        lambda i, x: (np.argsort(-x)[:, :2] == i[:, None]).any(1), np.int32([3, 0, 1]), A, k=2
    ),
    "segment_sum": segments(np.sum, 0),
    "segment_prod": segments(np.prod, 1),
    "segment_max": segments(np.max, -np.inf),
    "segment_min": segments(np.min, np.inf),
    "fft": on_pairs(np.fft.fft),
    "fft2": on_pairs(np.fft.fft2),
    "ifft2": on_pairs(np.fft.ifft2),
    "rfft": Row(
        lambda op, x: [op(x, n) for n in (None, 3, 7)],
        lambda x: [parts(np.fft.rfft(x, n)) for n in (None, 3, 7)],
        (A,),
    ),
    "irfft": Row(
        lambda op, a, b: [op((a, b), n) for n in (None, 3, 9)],
        lambda a, b: [np.fft.irfft(a + 1j * b, n) for n in (None, 3, 9)],
        (A, B),
    ),
    "extract_sequences": Row(lambda op, x: op(x, 5, 3), lambda x: frames(x, 5, 3), (SIGNAL,)),
    "stft": Row(
        lambda op, x: op(x, 6, 2, 8),
        lambda x: parts(np.fft.rfft(frames(np.pad(x, [(0, 0), (4, 4)], "reflect"), 8, 2) * WINDOW)),
        (SIGNAL,),
    ),
    "istft": Row(lambda op, x: op(ops.stft(x, 6, 2, 8), 6, 2, 8), lambda x: x, (SIGNAL,)),
    # Keras computes this in complex64, whatever it is given.
    "view_as_complex": Row(
        lambda op, x: op(x), lambda x: x[:, 0] + 1j * x[:, 1], (A[:, :2],), has_gradient=False
    ),
    "view_as_real": Row(lambda op, a, b: op(a + 1j * b), lambda a, b: np.stack([a, b], -1), (A, B)),
}
