"""Factorizations of stacks of matrices. They run on the host, through NumPy.

A matrix that has none raises `numpy.linalg.LinAlgError`, a `ValueError`, compiled or not. In the
gradient rules, `d_u` is the gradient of `u`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rabbet.core.dtypes import COMPLEX_OF, REAL_OF
from rabbet.core.errors import locate, shape_error
from rabbet.core.primitive import Gradients, Primitive
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.ops.arguments import broadcast_shapes
from rabbet.ops.creation import cast, promote
from rabbet.ops.elementwise import conjugate, exp, real, where
from rabbet.ops.indexing import argsort, take_along_axis
from rabbet.ops.matrices import (
    adjoint,
    as_diagonal,
    as_matrices,
    eye_like,
    hermitian_part,
    tril,
    triu,
)
from rabbet.ops.shapes import broadcast_to, concatenate, flip, pad
from rabbet.transforms.autodiff import with_gradient
from rabbet.transforms.control.branches import cond

Tensors = Sequence[Tensor]


def _factorization(
    name: str, shape: Callable[..., list[Spec]], rule: Callable[..., Tensors]
) -> Callable[..., Tensors]:
    """`rule(*output_gradients, *outputs, *inputs)` gives the gradient of each input.

    It is written with adjoints, as in the literature, whose gradients are conjugate to the tape's.
    """

    def pullback(
        wanted: Any, grads: Tensors, outputs: Tensors, inputs: Tensors, place: str, **params: Any
    ) -> Gradients:
        found = rule(*map(conjugate, grads), *outputs, *inputs, **params)
        return [cast(conjugate(grad), x.dtype) for grad, x in zip(found, inputs)]

    primitive = Primitive(name, shape, pullback=pullback, can_raise=True, is_stacked=True)
    return lambda *inputs, **params: primitive.bind(inputs, {"place": locate(name), **params})


def _floats(op: str, x: Any, square: bool = False) -> Tensor:
    return as_matrices(op, promote(x, inexact=True)[0], square)


def _inverse_gaps(values: Tensor) -> Tensor:
    """1 / (values[j] - values[i]), or 0 for equal values, whose vectors are not unique anyway."""
    gaps = values[..., None, :] - values[..., None]
    return where(gaps == 0, 0, 1 / where(gaps == 0, 1, gaps))


def _solve_rule(d_x: Tensor, x: Tensor, a: Tensor, b: Tensor, is_upper: bool) -> Tensors:
    d_b = solve_triangular(adjoint(a), d_x, lower=True) if is_upper else solve(adjoint(a), d_x)
    return -d_b @ adjoint(x), d_b


_solve = _factorization("solve", lambda a, b, **_: [b.spec], _solve_rule)


def _system(a: Any, b: Any) -> Tensors:
    a, b = promote(_floats("solve", a, square=True), as_matrices("solve", b))
    if a.shape[-1] != b.shape[-2]:
        raise shape_error("solve", f"shapes {a.shape} and {b.shape} differ in their rows.")
    batch = broadcast_shapes("solve", a.shape[:-2], b.shape[:-2])
    return [broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)]


def solve(a: Any, b: Any) -> Tensor:
    """The matrices x for which a @ x is b."""
    return _solve(*_system(a, b), is_upper=False)[0]


def solve_triangular(a: Any, b: Any, lower: bool = False) -> Tensor:
    """Like `solve`, reading only one triangle of `a`."""
    a, b = _system(a, b)
    if lower:
        return flip(solve_triangular(flip(a, (-2, -1)), flip(b, -2)), -2)
    return _solve(triu(a), b, is_upper=True)[0]


def _over_adjoint(x: Tensor, upper: Tensor) -> Tensor:
    """x @ inv(adjoint(upper))"""
    return adjoint(solve_triangular(upper, adjoint(x)))


def inv(x: Any) -> Tensor:
    x = _floats("inv", x, square=True)
    return solve(x, eye_like(x))


def _cholesky_rule(d_low: Tensor, low: Tensor, x: Tensor) -> Tensors:
    inner = adjoint(low) @ d_low
    half = solve_triangular(adjoint(low), tril(inner) - inner * eye_like(x) / 2)
    return [adjoint(solve_triangular(adjoint(low), adjoint(half)))]


_cholesky = _factorization("cholesky", lambda x, **_: [x.spec], _cholesky_rule)


def cholesky(x: Any) -> Tensor:
    """The lower factor of the Hermitian part of `x`."""
    return _cholesky(hermitian_part(_floats("cholesky", x, square=True)))[0]


def _slogdet_shape(x: Tensor, **_: Any) -> list[Spec]:
    return [Spec(x.shape[:-2], dtype) for dtype in (x.dtype, REAL_OF.get(x.dtype, x.dtype))]


def _slogdet_rule(d_sign: Tensor, d_log: Tensor, sign: Tensor, log: Tensor, x: Tensor) -> Tensors:
    turn = d_sign * conjugate(sign)
    # A singular matrix has no finite slope. That must not raise, since `where` may drop it.
    is_singular = (sign == 0)[..., None, None]
    scale = (d_log + (turn - real(turn)))[..., None, None]
    scale = scale / where(is_singular & (scale != 0), 0, 1)
    return [scale * adjoint(inv(where(is_singular, eye_like(x), x)))]


_slogdet = _factorization("slogdet", _slogdet_shape, _slogdet_rule)


def slogdet(x: Any) -> Tensors:
    """The sign of the determinant, and the logarithm of its size."""
    return _slogdet(_floats("slogdet", x, square=True))


def _cofactors(x: Tensor) -> Tensor:
    """The slope of the determinant, by a way that holds for singular matrices too."""
    u, s, vh = svd(x)
    others = where(eye_like(x) != 0, 1, s[..., None, :]).prod(-1)
    return (slogdet(u @ vh)[0][..., None, None]) * conjugate((u * others[..., None, :]) @ vh)


def det(x: Any) -> Tensor:
    x = _floats("det", x, square=True)
    sign, log = slogdet(cast(x, "complex128" if x.dtype in REAL_OF else "float64"))
    value = cast(sign * exp(log), x.dtype)

    def rule(grad: Tensor) -> list[Tensor]:
        def usual() -> Tensor:
            return value[..., None, None] * conjugate(adjoint(inv(x)))

        return [grad[..., None, None] * cond((sign == 0).any(), lambda: _cofactors(x), usual)]

    return with_gradient([value], [x], rule)[0]


def _eigh_shape(x: Tensor, **_: Any) -> list[Spec]:
    return [Spec(x.shape[:-1], REAL_OF.get(x.dtype, x.dtype)), x.spec]


def _eigh_rule(d_w: Tensor, d_v: Tensor, w: Tensor, v: Tensor, x: Tensor) -> Tensors:
    return [v @ (as_diagonal(d_w) + _inverse_gaps(w) * (adjoint(v) @ d_v)) @ adjoint(v)]


_eigh = _factorization("eigh", _eigh_shape, _eigh_rule)


def eigh(x: Any) -> Tensors:
    """The eigenvalues of the Hermitian part of `x`, rising, and its eigenvectors as columns."""
    return _eigh(hermitian_part(_floats("eigh", x, square=True)))


def _eig_shape(x: Tensor, **_: Any) -> list[Spec]:
    dtype = x.dtype if x.dtype in REAL_OF else COMPLEX_OF.get(x.dtype, "complex64")
    return [Spec(x.shape[:-1], dtype), Spec(x.shape, dtype)]


def _eig_rule(d_w: Tensor, d_v: Tensor, w: Tensor, v: Tensor, x: Tensor) -> Tensors:
    inner = adjoint(v) @ d_v
    inner = inner - adjoint(v) @ v @ (real(inner) * eye_like(x))  # The vectors keep length 1.
    inner = as_diagonal(d_w) + conjugate(_inverse_gaps(w)) * inner
    return [solve(adjoint(v), inner @ adjoint(v))]


_eig = _factorization("eig", _eig_shape, _eig_rule)


def eig(x: Any) -> Tensors:
    return _eig(_floats("eig", x, square=True))


def _thin(d_basis: Tensor, basis: Tensor, size: int) -> Tensors:
    """The first columns of a full basis, and their gradient. The other columns are not unique, so
    they are taken to turn only as far as staying orthogonal needs."""
    own, rest = basis[..., :size], basis[..., size:]
    if not rest.size:
        return d_basis, basis
    return d_basis[..., :size] - rest @ (adjoint(d_basis[..., size:]) @ own), own


def _qr_shape(x: Tensor, *, full: bool, **_: Any) -> list[Spec]:
    *batch, rows, columns = x.shape
    inner = rows if full else min(rows, columns)
    return [Spec((*batch, rows, inner), x.dtype), Spec((*batch, inner, columns), x.dtype)]


def _qr_rule(d_q: Tensor, d_r: Tensor, q: Tensor, r: Tensor, x: Tensor, full: bool) -> Tensors:
    size = min(x.shape[-2:])
    d_q, q = _thin(d_q, q, size)
    # In a wide matrix, the columns past the square are only multiplied by the adjoint of q.
    d_wide, d_r, r = d_r[..., :size, size:], d_r[..., :size, :size], r[..., :size, :size]
    d_q = d_q + x[..., size:] @ adjoint(d_wide)
    inner = r @ adjoint(d_r) - adjoint(d_q) @ q
    inner = tril(inner, -1) + adjoint(tril(inner, -1)) + real(inner) * eye_like(inner)
    return [concatenate([_over_adjoint(d_q + q @ inner, r), q @ d_wide], -1)]


_qr = _factorization("qr", _qr_shape, _qr_rule)


def qr(x: Any, full: bool = False) -> Tensors:
    return _qr(_floats("qr", x), full=full)


def _svd_shape(x: Tensor, *, full: bool, **_: Any) -> list[Spec]:
    *batch, rows, columns = x.shape
    size = min(rows, columns)
    return [
        Spec((*batch, rows, rows if full else size), x.dtype),
        Spec((*batch, size), REAL_OF.get(x.dtype, x.dtype)),
        Spec((*batch, columns if full else size, columns), x.dtype),
    ]


def _svd_rule(
    d_u: Tensor, d_s: Tensor, d_vh: Tensor, u: Tensor, s: Tensor, vh: Tensor, x: Tensor, full: bool
) -> Tensors:
    (d_u, u), (d_v, v) = _thin(d_u, u, s.shape[-1]), _thin(adjoint(d_vh), adjoint(vh), s.shape[-1])
    left, right = adjoint(u) @ d_u, adjoint(v) @ d_v
    over_s = where(s == 0, 0, 1 / where(s == 0, 1, s))[..., None, :]
    turning = (left - adjoint(left)) * s[..., None, :] + s[..., None] * (right - adjoint(right))
    phase = (left - real(left)) * eye_like(left) * over_s
    inner = as_diagonal(d_s) + _inverse_gaps(s * s) * turning + phase
    out_of_u, out_of_v = (d_u - u @ left) * over_s, (d_v - v @ right) * over_s
    return [(u @ inner + out_of_u) @ adjoint(v) + u @ adjoint(out_of_v)]


_svd = _factorization("svd", _svd_shape, _svd_rule)


def svd(x: Any, full: bool = False) -> Tensors:
    """u, the falling singular values, and the adjoint of v."""
    return _svd(_floats("svd", x), full=full)


def _lu_shape(x: Tensor, **_: Any) -> list[Spec]:
    return [x.spec, Spec((*x.shape[:-2], min(x.shape[-2:])), "int32"), Spec(x.shape[:-1], "int32")]


def _lu_rule(d_both: Tensor, *rest: Tensor) -> Tensors:
    *_, both, _, order, x = rest
    rows, columns = x.shape[-2:]
    # Padded to a square, the factors are those of a matrix with an identity block added.
    widths = [(0, 0)] * (x.ndim - 2) + [(0, max(columns - rows, 0)), (0, max(rows - columns, 0))]
    both, d_both = pad(both, widths), pad(d_both, widths)
    added = eye_like(both) - pad(eye_like(x), widths[-2:])
    low, up = tril(both, -1) + eye_like(both), triu(both) + added
    inner = tril(adjoint(low) @ tril(d_both, -1), -1) + triu(triu(d_both) @ adjoint(up))
    grad = _over_adjoint(solve_triangular(adjoint(low), inner), up)[..., :rows, :columns]
    return [take_along_axis(grad, argsort(order)[..., None], -2)]


_lu = _factorization("lu", _lu_shape, _lu_rule)


def lu(x: Any) -> Tensors:
    """Both factors in one matrix, and the row that was swapped with each, as LAPACK gives them."""
    return _lu(_floats("lu", x))[:2]


def pinv(x: Any, cutoff: Any) -> Tensor:
    """The pseudo-inverse, less singular values under `cutoff` times the largest."""
    x = _floats("pinv", x)
    u, s, vh = svd(x)
    is_kept = s > cast(cutoff, s.dtype)[..., None] * s[..., :1]
    p = adjoint((u * where(is_kept, 1 / where(is_kept, s, 1), 0)[..., None, :]) @ vh)

    def rule(grad: Tensor) -> list[Tensor]:
        """Golub and Pereyra's, which unlike that of `svd` holds where singular values repeat."""
        g = conjugate(grad)
        left, right = adjoint(g) @ p @ adjoint(p), adjoint(p) @ p @ adjoint(g)
        found = left - x @ (p @ left) + right - right @ p @ x - adjoint(p) @ g @ adjoint(p)
        return [conjugate(found)]

    return with_gradient([p], [x], rule)[0]
