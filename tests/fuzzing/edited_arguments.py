"""A compiled function whose arguments and variables are changed between its calls.

Each call must give what the function itself gives, also when an earlier state comes back.
"""

import dataclasses
import types

import numpy as np

import rabbet as rb
from fuzzing.common import assert_equal


def _new_settings(form):
    """An object of a class of its own, whose defaults a program is free to change."""

    class Base:
        default = 1.0

    @dataclasses.dataclass(slots=form == "slots", eq=form == "eq")
    class Settings(Base):
        factor: float
        is_on: bool
        mask: np.ndarray
        options: dict
        sizes: list
        inner: types.SimpleNamespace
        weight: rb.Variable

        @property
        def doubled(self):
            return 2 * self.factor

    inner, weight = types.SimpleNamespace(shift=0.0), rb.Variable(np.ones(4))
    return Settings(1.0, True, np.ones(4, "float32"), {"gain": 1.0}, [1], inner, weight)


def _assign(s, x):
    s.weight.assign(rb.clip(s.weight + x, -9, 9))
    return x


# Ways to read the settings, each with the edits that it must notice. `n` is 0, 1 or 2.
_READS = [
    (lambda s, x: x * s.factor, [lambda s, n: setattr(s, "factor", float(n))]),
    (lambda s, x: x + s.doubled, [lambda s, n: setattr(s, "factor", n)]),
    (lambda s, x: x if s.is_on else -x, [lambda s, n: setattr(s, "is_on", n == 1)]),
    (
        lambda s, x: x * s.default,
        [
            lambda s, n: setattr(s, "default", float(n)),
            lambda s, n: setattr(type(s), "default", float(n)),
            lambda s, n: setattr(type(s).__base__, "default", float(n)),
        ],
    ),
    (
        lambda s, x: x * s.mask,
        [
            lambda s, n: s.mask.put(n, -s.mask[n]),
            lambda s, n: setattr(s, "mask", np.full(4, n, "float32")),
        ],
    ),
    (
        lambda s, x: x * s.options.get("gain", 3),
        [lambda s, n: s.options.update(gain=float(n)), lambda s, n: s.options.clear()],
    ),
    (
        lambda s, x: x + sum(s.sizes),
        [lambda s, n: s.sizes.append(n), lambda s, n: s.sizes.__setitem__(0, n)],
    ),
    (
        lambda s, x: x + s.inner.shift,
        [
            lambda s, n: setattr(s.inner, "shift", float(n)),
            lambda s, n: setattr(s, "inner", types.SimpleNamespace(shift=float(n))),
        ],
    ),
    (
        lambda s, x: x * s.weight,
        [
            lambda s, n: s.weight.assign(np.full(4, n)),
            lambda s, n: setattr(s, "weight", rb.Variable(np.full(4, n, "float32"))),
        ],
    ),
    (_assign, [lambda s, n: s.weight.assign_add(np.full(4, n))]),
]


def check(dice):
    reads, edits = zip(*dice.sample(_READS, 2))
    form, is_in_a_loop = dice.pick("plain", "slots", "eq"), dice.chance(0.2)
    wrap, unwrap = dice.pick(
        (lambda s: s, lambda s: s),
        (lambda s: s, lambda s: s),
        (lambda s: {"all": [s]}, lambda nest: nest["all"][0]),
    )

    def function(argument, x):
        def iterate(x, _=None):
            return [read(unwrap(argument), x) for read in reads]

        return (
            rb.scan(lambda _, row: ((), iterate(row)), (), x[None])[1]
            if is_in_a_loop
            else iterate(x)
        )

    compiled, x = rb.jit(function), dice.integers(4)
    twins = _new_settings(form), _new_settings(form)
    for call in range(6):
        actual, expected = compiled(wrap(twins[0]), x), function(wrap(twins[1]), rb.tensor(x))
        assert_equal([actual, twins[0].weight], [expected, twins[1].weight], f"call {call}")
        edit, n = dice.choice(dice.choice(edits)), dice.randrange(3)
        for settings in twins:
            edit(settings, n)
        x[n] += 1
