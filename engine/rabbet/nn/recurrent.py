"""LSTM and GRU over inputs of shape (batch, steps, features).

The inputs of all steps are projected in one product, and only the recurrence is a `scan`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rabbet.core.errors import shape_error
from rabbet.core.tensors import Tensor
from rabbet.ops.creation import promote, tensor, zeros
from rabbet.ops.elementwise import add, sigmoid, tanh, where
from rabbet.ops.shapes import broadcast_to, split, swapaxes, unstack
from rabbet.transforms.control.scan import scan

Activation = Callable[[Tensor], Tensor]
Recurrence = Callable[..., Sequence[Tensor]]  # Takes the states, then an item of each sequence.


def _operands(op: str, gates: int, x: Any, kernel: Any, recurrent_kernel: Any) -> list[Tensor]:
    x, kernel, recurrent = promote(x, kernel, recurrent_kernel, inexact=True)
    width = gates * recurrent.shape[0] if recurrent.shape else None
    if x.ndim != 3 or kernel.shape != (x.shape[2], width) or recurrent.shape[1:] != (width,):
        raise shape_error(
            op,
            f"input {x.shape}, kernel {kernel.shape} and recurrent kernel {recurrent.shape} must "
            f"be (batch, steps, features), (features, {gates} * units) and "
            f"(units, {gates} * units).",
        )
    return [x, kernel, recurrent]


def _expect(op: str, what: str, value: Any, shape: tuple[int, ...], dtype: str) -> Tensor:
    """`value`, which defaults to zeros."""
    x = zeros(shape, dtype) if value is None else tensor(value, dtype)
    if x.shape != shape:
        raise shape_error(op, f"{what} must have shape {shape}, not {x.shape}.")
    return x


def _sums(a: Any, b: Tensor, gates: int) -> list[Tensor]:
    """Adding after the split lets the sums fuse with the gates."""
    return list(map(add, split(a, gates, axis=-1), split(b, gates, axis=-1)))


def _recur(
    op: str,
    cell: Recurrence,
    sequences: Sequence[Tensor],
    states: Sequence[Any],
    units: int,
    mask: Any,
    back: bool,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Run `cell` along the first axis of `sequences`. Its first state is its output."""
    steps, batch, _ = sequences[0].shape
    start = [_expect(op, "a state", x, (batch, units), sequences[0].dtype) for x in states]
    if mask is not None:
        mask = _expect(op, "the mask", mask, (batch, steps), "bool").T[..., None]

    def step(old: Sequence[Tensor], items: Sequence[Any]) -> tuple[Any, Tensor]:
        *xs, is_real = items
        new = cell(old, *xs)
        if is_real is not None:
            new = [where(is_real, a, b) for a, b in zip(new, old)]
        return new, new[0]

    final, outputs = scan(step, start, (*sequences, mask), reverse=back)
    return swapaxes(outputs, 0, 1), final


def lstm(
    x: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any = None,
    *,
    state: tuple[Any, Any] | None = None,
    mask: Any = None,
    reverse: bool = False,
    activation: Activation = tanh,
    recurrent_activation: Activation = sigmoid,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The output at every step, in the order of `x`, and the last (hidden, cell) state.

    Gates are ordered input, forget, candidate, output. Where the (batch, steps) mask is false,
    the state stays as it was and is also the output.
    """
    x, kernel, recurrent = _operands("lstm", 4, x, kernel, recurrent_kernel)
    bias = _expect("lstm", "the bias", bias, kernel.shape[1:], x.dtype)

    def cell(states: Sequence[Tensor], projected: Tensor) -> Sequence[Tensor]:
        hidden, memory = states
        keep_new, keep_old, candidate, reveal = _sums(projected, hidden @ recurrent, 4)
        memory = recurrent_activation(keep_old) * memory
        memory = memory + recurrent_activation(keep_new) * activation(candidate)
        return recurrent_activation(reveal) * activation(memory), memory

    projected = swapaxes(x, 0, 1) @ kernel + bias
    start, units = state or (None, None), len(recurrent)
    outputs, (hidden, memory) = _recur("lstm", cell, [projected], start, units, mask, reverse)
    return outputs, (hidden, memory)


def gru(
    x: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any = None,
    *,
    state: Any = None,
    mask: Any = None,
    reverse: bool = False,
    reset_after: bool = True,
    activation: Activation = tanh,
    recurrent_activation: Activation = sigmoid,
) -> tuple[Tensor, Tensor]:
    """The output at every step, in the order of `x`, and the last state. Masks work as in `lstm`.

    Gates are ordered update, reset, candidate. With `reset_after`, the reset gate applies after
    the recurrent product, and `bias` has two rows: for the input and for that product.
    """
    x, kernel, recurrent = _operands("gru", 3, x, kernel, recurrent_kernel)
    units, width = recurrent.shape
    bias = _expect("gru", "the bias", bias, (2, width) if reset_after else (width,), x.dtype)
    input_bias, *recurrent_bias = unstack(bias) if reset_after else [bias]
    gate_kernel, candidate_kernel = split(recurrent, [2 * units, units], axis=1)

    def cell(states: Sequence[Tensor], projected: Tensor, bias: Any = None) -> Sequence[Tensor]:
        (hidden,), (update, reset, candidate) = states, split(projected, 3, axis=1)
        if reset_after:
            inner = _sums(bias, hidden @ recurrent, 3)
        else:
            inner = split(hidden @ gate_kernel, 2, axis=1)
        update, reset = (
            recurrent_activation(update + inner[0]),
            recurrent_activation(reset + inner[1]),
        )
        recalled = reset * inner[2] if reset_after else (reset * hidden) @ candidate_kernel
        return [update * hidden + (1 - update) * activation(candidate + recalled)]

    projected = swapaxes(x, 0, 1) @ kernel + input_bias
    # As a sequence, the bias gets its gradient from one sum after the loop.
    sequences = [projected, *(broadcast_to(b, projected.shape) for b in recurrent_bias)]
    outputs, (hidden,) = _recur("gru", cell, sequences, [state], units, mask, reverse)
    return outputs, hidden
