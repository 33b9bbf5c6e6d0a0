import numpy as np
import scipy.linalg
from keras import ops

from op_table.rows import CUBE, LINE, SQUARES, A, B, Row, direct, twin, wide

la = np.linalg
TALL = CUBE.swapaxes(1, 2)
DEFINITE = np.round(64 * SQUARES @ SQUARES.swapaxes(1, 2)) / 64 + np.eye(4)
LOW_RANK = np.round(4 * A[:, :2]) @ np.round(4 * B[:2])


def unsigned(name, *args):
    """Each factor is unique only up to signs, so its square is compared."""
    return twin(
        getattr(la, name), lambda op, *xs: [y * y for x in xs for y in op(x, *args)], CUBE, TALL
    )


def full_basis(op, x):
    """What is unique of the columns past the rank: the space that they span."""
    rest = op(x)[0][..., 3:]
    return rest @ rest.transpose(0, 2, 1)


def eigenpairs(op, x):
    """Functions of the pairs that depend on neither their order nor their phases."""
    values, vectors = op(x)
    return abs(values).sum(-1), (abs(vectors) ** 2 * abs(values + 1j)[:, None]).sum(-1)


def norms(op, x):
    over_two = [op(x, order, (2, 0)) for order in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)]
    return op(x), over_two, [op(x, order, 1, True) for order in (None, 0, 1, 3, np.inf, -np.inf)]


def with_lower(solver):
    return lambda a, b: [solver(a, b, lower=lower) for lower in (False, True)]


def stacked_lu(x):
    return [np.array(part) for part in zip(*map(scipy.linalg.lu_factor, x))]


def on_complex(name, measure):
    def call(op, x, y):
        return measure(op(x + 1j * y))

    return twin(getattr(la, name), call, CUBE[:, :, :3], wide(2, 3, 3))


ROWS = {
    "cholesky": twin(la.cholesky, lambda op, x: (op(x), op(x, upper=True)), DEFINITE),
    "cholesky_inverse": Row(
        lambda op, x: (op(x), op(x, upper=True)),
        lambda x: [la.inv(y @ y.mT) for y in (np.tril(x), np.triu(x).mT)],
        (DEFINITE,),
    ),
    "det": direct(la.det, SQUARES),
    "det of a singular matrix": direct(la.det, np.array([[1.0, 2, 0], [2, 4, 0], [1, 1, 1]])),
    "inv": direct(la.inv, DEFINITE + SQUARES),
    "inv of complex": on_complex("inv", lambda y: abs(y + 1)),
    "det of complex": on_complex("det", lambda y: abs(y + 1)),
    "svd of complex": on_complex("svd", lambda f: abs(f[0][..., :1] @ f[2][..., :1, :] + 1j)),
    "qr of complex": on_complex("qr", lambda f: (abs(f[0]), abs(f[1][..., 0, :]))),
    "eig": twin(la.eig, eigenpairs, SQUARES),
    "eigh": twin(la.eigh, lambda op, x: [y * y for y in op(x)], DEFINITE),
    "qr": unsigned("qr"),
    "qr in full": twin(la.qr, lambda op, x: full_basis(lambda x: op(x, "complete"), x), TALL),
    "svd": unsigned("svd", False),
    "svd in full": twin(la.svd, full_basis, TALL),
    "svd values": twin(la.svd, lambda op, x: op(x, compute_uv=False), CUBE),
    "lu_factor": twin(stacked_lu, lambda op, *xs: [op(x) for x in xs], SQUARES, CUBE, TALL),
    "solve": Row(
        lambda op, a, b: (op(a, b), op(a, b[..., 0])),
        lambda a, b: (la.solve(a, b), la.solve(a, b)[..., 0]),
        (DEFINITE + SQUARES, TALL),
    ),
    "solve_triangular": Row(
        lambda op, a, b: with_lower(op)(a, b),
        with_lower(scipy.linalg.solve_triangular),
        (wide(70, 70) / 8 + 2 * np.eye(70), wide(70, 2)),
    ),
    "lstsq": direct(lambda a, b: la.lstsq(a, b)[0], A.T, LINE),
    "pinv": twin(la.pinv, lambda op, *xs: [op(x) for x in xs], CUBE, TALL, np.eye(3, 4)),
    "matrix_rank": twin(
        la.matrix_rank, lambda op, x: (op(x), op(x, 1e3)), LOW_RANK, has_gradient=False
    ),
    "matrix_power": twin(la.matrix_power, lambda op, x: [op(x, n) for n in (-2, 0, 5)], DEFINITE),
    "norm": twin(la.norm, norms, CUBE),
    "jvp": Row(
        lambda op, x, t: op(lambda x, y: ops.sin(x) @ y.T, (x, x), (t, 2 * t)),
        lambda x, t: (np.sin(x) @ x.T, np.cos(x) * t @ x.T + np.sin(x) @ (2 * t).T),
        (A, B),
    ),
}
