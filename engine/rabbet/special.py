"""Special functions, composed of element-wise ops and computed in float64."""

import math
from collections.abc import Sequence

from rabbet.autodiff import stop_gradient, with_gradient
from rabbet.control.while_loop import while_loop
from rabbet.ops.creation import cast, ones_like, zeros_like
from rabbet.ops.elementwise import abs, erf, exp, log, sign, sqrt, where
from rabbet.tensors import Tensor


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


def _log_factorial(a: Tensor) -> Tensor:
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
    inside = exp(a * log(x) - x - _log_factorial(a)) * _gamma_series(a, x)
    return cast(where(is_inside, inside, where(is_valid, is_one, math.nan)), dtype)
