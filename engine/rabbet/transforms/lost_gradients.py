"""Notices a gradient that is zero by mistake, and says why.

Values may leave for NumPy harmlessly, to be logged or to pick indices. It matters only if the
result then depends on what came back, or if nothing else reaches the weights that made them.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from rabbet.core.dtypes import INEXACT
from rabbet.core.errors import running_code
from rabbet.core.primitive import Params, Primitive
from rabbet.core.tensors import Tensor
from rabbet.transforms.tape import Tape, TapeEntry

_ADVICE = (
    "No gradient passes through NumPy, `float` or another framework. Use `keras.ops`, or "
    "`custom_gradient`. If no gradient is wanted there, pass the tensor through `stop_gradient`."
)


class _Crossing(NamedTuple):
    """A tensor whose values left for outside code, or one that was made from outside data."""

    tensor: Tensor
    code: str
    time: int  # The number of entries on the tape by then.
    is_number: bool = False


class WatchfulTape(Tape):
    def __init__(self, sources: Sequence[Tensor]) -> None:
        super().__init__(sources)
        self._sources = sources
        self.was_used = False  # Whether any op has read a source, even one with no gradient.
        self._exits: list[_Crossing] = []
        self._returns: list[_Crossing] = []
        self._feeds: dict[Tensor, _Crossing] = {}  # Tensors from which only an exit was made.

    def record(
        self,
        primitive: Primitive,
        inputs: Sequence[Tensor],
        params: Params,
        outputs: Sequence[Tensor],
    ) -> None:
        self.was_used = self.was_used or not self.tracked.isdisjoint(inputs)
        Tape.record(self, primitive, inputs, params, outputs)

    def note_exit(self, x: Tensor, is_number: bool) -> None:
        if x in self.tracked:
            self.was_used = True
            self._exits.append(_Crossing(x, running_code(), len(self._entries), is_number))

    def note_return(self, x: Tensor) -> None:
        if self._exits and x.dtype in INEXACT:
            self.tracked.add(x)  # Its gradient tells whether the result depends on it.
            self._returns.append(_Crossing(x, running_code(), len(self._entries)))

    def _skip(self, entry: TapeEntry) -> None:
        for y in entry.outputs:
            if y in self._feeds:
                self._feeds.update(dict.fromkeys(entry.inputs, self._feeds[y]))

    def checked_gradients(self, value: Tensor, seed: Tensor) -> list[Tensor]:
        """The gradients of the sources, unless outside code has cut some of them off."""
        self._feeds = {crossing.tensor: crossing for crossing in self._exits}
        grads = self.backward([(value, seed)])
        returns = [crossing for crossing in self._returns if crossing.tensor in grads]

        def came_back(left: _Crossing) -> bool:
            return any(
                back.time == left.time or (back.time > left.time and back.code == left.code)
                for back in returns
                if back.tensor.size == 1 or not left.is_number
            )

        cut = [self._feeds[x] for x in self._sources if x in self._feeds and x not in grads]
        for left in cut:
            if came_back(left) or value not in self.tracked:
                lost = f"{len(cut)} of the {len(self._sources)} weights or arguments"
                raise ValueError(
                    f"{left.code} took a tensor's values, so {lost} get no gradient. {_ADVICE}"
                )
        doubtful = [left for left in cut if left.is_number or returns]
        for code in dict.fromkeys(x.code for x in (*doubtful, *filter(came_back, self._exits))):
            problem = "took a tensor's values, so the gradient leaves out what it made of them."
            warnings.warn(f"{code} {problem} {_ADVICE}", stacklevel=2)
        return [grads.total(x) for x in self._sources]


def warn_of_unused_arguments() -> None:
    warnings.warn(
        "grad: the function never used the arguments that it is differentiated by, so their "
        "gradients are all zero. A gradient follows only what the function computes from them "
        "while it runs, and not what was computed before. Move that work inside the function.",
        stacklevel=4,
    )
