"""Special functions, composed of element-wise ops and computed in float64."""

import functools
import math
from collections.abc import Callable, Sequence

from rabbet.core.tensors import Tensor
from rabbet.ops.creation import cast, ones_like, zeros_like
from rabbet.ops.elementwise import (
    abs,
    clip,
    erf,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    sign,
    sin,
    sqrt,
    where,
)
from rabbet.transforms.autodiff import stop_gradient, with_gradient
from rabbet.transforms.control.while_loop import while_loop


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Lowest order first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1], zeros_like(x))


def _with_slope(y: Tensor, x: Tensor, slope: Callable[[], Tensor]) -> Tensor:
    return with_gradient([cast(y, x.dtype)], [x], lambda grad: [cast(grad * slope(), x.dtype)])[0]


def sinc(x: Tensor) -> Tensor:
    """In the dtype of `x`. Near 0 by its series, since the quotient's derivatives cancel there."""
    angle = math.pi * x
    is_near = abs(angle) < 0.5
    near, far = where(is_near, angle, 0), where(is_near, 1, angle)
    series = _polynomial(-near * near, [1 / math.factorial(2 * k + 1) for k in range(8)])
    return where(is_near, series, sin(far) / far)


def arcsinh(x: Tensor) -> Tensor:
    wide = cast(x, "float64")
    size = abs(wide)
    small = minimum(size, 1e150)  # Its square is finite, and past it the function is a logarithm.
    y = log1p(small + small * small / (1 + sqrt(1 + small * small))) + log(maximum(size / 1e150, 1))
    return _with_slope(where(x < 0, -y, y), x, lambda: 1 / sqrt(1 + wide * wide))


def arccosh(x: Tensor) -> Tensor:
    wide = cast(x, "float64")
    y = 2 * arcsinh(sqrt((wide - 1) / 2))
    return _with_slope(y, x, lambda: 1 / sqrt((wide - 1) * (wide + 1)))


def arctanh(x: Tensor) -> Tensor:
    wide = cast(x, "float64")
    return _with_slope((log1p(wide) - log1p(-wide)) / 2, x, lambda: 1 / ((1 - x) * (1 + x)))


def erfc(x: Tensor) -> Tensor:
    """In the tail, where 1 - erf would cancel, by the even part of Laplace's continued fraction."""
    wide = cast(x, "float64")
    far = clip(wide, 2.5, 30)
    twice_square, fraction = 2 * far * far, zeros_like(far)
    for n in range(18 if x.dtype == "float64" else 6, 0, -1):
        fraction = (2 * n - 1) * 2 * n / (twice_square + (4 * n + 1) - fraction)
    tail = 2 / math.sqrt(math.pi) * far * exp(-far * far) / (twice_square + 1 - fraction)
    y = where(wide > 2.5, tail, 1 - erf(wide))
    return _with_slope(y, x, lambda: -2 / math.sqrt(math.pi) * exp(-x * x))


def i0(x: Tensor) -> Tensor:
    """The modified Bessel function, by its power series and, from 20 on, its asymptotic one."""
    wide = cast(x, "float64")
    is_near = abs(wide) < 20
    near, far = where(is_near, wide, 0), where(is_near, 20, minimum(abs(wide), 720))
    series = _polynomial(near * near / 4, [1 / math.factorial(k) ** 2 for k in range(36)])
    terms = [math.comb(2 * k, k) ** 2 * math.factorial(k) / 32**k for k in range(22)]
    tail = exp(far - log(2 * math.pi * far) / 2) * _polynomial(1 / far, terms)
    return cast(where(is_near, series, tail), x.dtype)


def _halley_step(x: Tensor, y: Tensor) -> Tensor:
    """Brings `x` closer to erfinv(y), cubing its error."""
    newton = (erf(x) - y) * exp(x * x) * (math.sqrt(math.pi) / 2)
    return x - newton / (1 + x * newton)


def rough_erfinv(y: Tensor) -> Tensor:
    """One step from Winitzki's approximation. Away from the poles that is enough for float32."""
    spread = log((1 - y) * (1 + y))
    centre = 2 / (0.147 * math.pi) + spread / 2
    guess = sqrt(abs(sqrt(centre * centre - spread / 0.147) - centre))
    return _halley_step(where(y < 0, -guess, guess), y)


def erfinv(y: Tensor) -> Tensor:
    wide = cast(y, "float64")
    # A step taken from the answer itself has the answer's first and second derivatives.
    x = _halley_step(stop_gradient(_halley_step(rough_erfinv(wide), wide)), wide)
    return cast(where(abs(wide) == 1, sign(wide) * math.inf, x), y.dtype)


def log_factorial(a: Tensor) -> Tensor:
    """By Stirling's series, ten steps further up, where it is accurate."""
    z = a + 11
    u = 1 / (z * z)
    correction = (1 / 12 - u * (1 / 360 - u * (1 / 1260 - u * (1 / 1680 - u / 1188)))) / z
    steps = math.prod((a + k) / z for k in range(1, 11))
    return (z - 10.5) * log(z) - z + math.log(2 * math.pi) / 2 + correction - log(steps)


def _gamma_series(a: Tensor, x: Tensor) -> Tensor:
    """The sum over n of x ** n / ((a + 1) ... (a + n)). The loop carries both its slopes."""

    def add_term(carry: Sequence[Tensor]) -> Sequence[Tensor]:
        n, term, harmonic, total, by_a, by_x = carry
        by_x = by_x + n * term / (fixed_a + n)
        term, harmonic = term * fixed_x / (fixed_a + n), harmonic + 1 / (fixed_a + n)
        return n + 1, term, harmonic, total + term, by_a - term * harmonic, by_x

    fixed_a, fixed_x, one, zero = stop_gradient(a), stop_gradient(x), ones_like(x), zeros_like(x)
    start = (cast(1, x.dtype), one, zero, one, zero, zero)
    *_, total, by_a, by_x = while_loop(lambda c: (c[1] > 1e-17 * c[3]).any(), add_term, start)
    return with_gradient([total], [a, x], lambda grad: [grad * by_a, grad * by_x])[0]


def gammainc(a: Tensor, x: Tensor) -> Tensor:
    """The regularized lower incomplete gamma function."""
    dtype, a, x = x.dtype, cast(a, "float64"), cast(x, "float64")
    is_valid, is_one = (a >= 0) & (x >= 0) & (a + x > 0), x > a + 12 * sqrt(a) + 40
    is_inside = is_valid & ~is_one & (x > 0) & (a < math.inf)
    a, x = where(is_inside, a, 1), where(is_inside, x, 1)
    inside = exp(a * log(x) - x - log_factorial(a)) * _gamma_series(a, x)
    return cast(where(is_inside, inside, where(is_valid, is_one, math.nan)), dtype)
