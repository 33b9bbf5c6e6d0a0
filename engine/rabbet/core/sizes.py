"""Integers that stand in for unknown sizes, and note where other sizes would act otherwise."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

# These compare sizes to check them or to save work, which says nothing until a check fails.
_LIBRARIES = ("rabbet.", "rabbet_kernels.", "keras_rabbet.", "keras.src.", "numpy.")
_FAR = 64  # A step or an offset up to this shows at the sizes that are tried anyway.

plain = int.__int__


class Hint(NamedTuple):
    """The code may act otherwise if a size that came from `unknowns` is `target`, not `value`."""

    unknowns: frozenset[int]
    value: int
    target: int


# The hints of one run, the latest last. Those that matter even if the run succeeds have a label,
# which is the same in any run that asks the same question and gets the same answer.
Hints = dict[Hint, Hashable | None]


def _place_in_user_code() -> Hashable | None:
    """Where a method of `Size` was called from."""
    frame = sys._getframe(2)
    is_library = frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
    return None if is_library else (frame.f_code, frame.f_lasti)


def _arithmetic(name: str) -> Callable[..., Any]:
    compute = getattr(int, name)
    return lambda self, *operands: self.derive(compute(self, *operands), *operands)


def _division(name: str) -> Callable[..., Any]:
    compute = getattr(int, name)

    def method(self: Size, divisor: Any) -> Any:
        result = compute(self, divisor)
        if result is not NotImplemented:
            # At the next multiple, a quotient changes and a remainder is 0.
            value, step = plain(self), abs(plain(divisor))
            is_far = type(divisor) is int and step > max(abs(value), _FAR)
            label = step if is_far and _place_in_user_code() else None
            if value < 0:  # As in -(-n // step), which rounds up.
                self.note(value - value % step - step, label)
            self.note(value - value % step + step, label)
        return self.derive(result, divisor)

    return method


def _comparison(compare: Callable[[int, int], bool]) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if other is self:
            return compare(0, 0)
        if not isinstance(other, int):
            return NotImplemented
        value, bound, place = plain(self), plain(other), _place_in_user_code()
        answer = compare(value, bound)
        offset = next(n for n in (0, 1, -1) if compare(n, 0) != answer)
        if isinstance(other, Size):
            other.note(value - offset, None, self.unknowns)
            self.note(bound + offset, place and (place, answer), other.unknowns)
        else:
            self.note(bound + offset, place and (place, answer, bound))
        return answer

    return method


class Size(int):
    """An integer that remembers which unknown sizes it came from."""

    unknowns: frozenset[int]
    hints: Hints

    def __new__(cls, value: int, unknowns: frozenset[int], hints: Hints) -> Size:
        size = super().__new__(cls, value)
        size.unknowns, size.hints = unknowns, hints
        return size

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (plain(self),)

    def derive(self, result: Any, operand: Any = None, *_: Any) -> Any:
        if type(result) is tuple:
            return tuple(self.derive(part, operand) for part in result)
        if type(result) is not int:
            return result
        unknowns = self.unknowns | operand.unknowns if type(operand) is Size else self.unknowns
        return Size(result, unknowns, self.hints)

    def note(self, target: int, label: Hashable, shared: frozenset[int] = frozenset()) -> None:
        """Unknowns that are `shared` with the other side of a comparison would move both sides."""
        if unknowns := self.unknowns - shared:
            hint = Hint(unknowns, plain(self), target)
            self.hints[hint] = self.hints.pop(hint, None) or label

    def note_slice(self, item: slice) -> None:
        """A slice that starts or steps past the end is as short at every smaller size."""
        start, stop, step = (n if type(n) is int else 0 for n in (item.start, item.stop, item.step))
        reach = (-stop if stop < 0 else 0) + (start if start > 0 else 0) + abs(step)
        if reach >= max(plain(self), _FAR):
            self.note(reach + 1, reach)

    def __int__(self) -> int:
        """What becomes of a plain integer cannot be seen, but the caller's constants are a clue."""
        if _place_in_user_code():
            for constant in sys._getframe(1).f_code.co_consts:
                if type(constant) is int and constant > 1:
                    self.note(constant + 1, constant + 1)
                    self.note(constant, constant)
        return plain(self)

    __add__, __radd__ = _arithmetic("__add__"), _arithmetic("__radd__")
    __sub__, __rsub__ = _arithmetic("__sub__"), _arithmetic("__rsub__")
    __mul__, __rmul__ = _arithmetic("__mul__"), _arithmetic("__rmul__")
    __neg__, __abs__, __pow__ = (
        _arithmetic("__neg__"),
        _arithmetic("__abs__"),
        _arithmetic("__pow__"),
    )
    __lshift__, __rshift__ = _arithmetic("__lshift__"), _arithmetic("__rshift__")
    __rfloordiv__, __rmod__ = _arithmetic("__rfloordiv__"), _arithmetic("__rmod__")
    __floordiv__, __truediv__ = _division("__floordiv__"), _division("__truediv__")
    __mod__, __divmod__ = _division("__mod__"), _division("__divmod__")
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __hash__ = int.__hash__
