"""The loops behind Keras's recurrent layers.

Keras wants the outputs in the order in which the steps ran, so reversed with `go_backwards`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from keras.src import tree

import rabbet
from keras_rabbet.src.conversion import convert_to_tensor
from keras_rabbet.src.layer import running
from keras_rabbet.src.ops.core import scan
from rabbet import Tensor, nn

Result = tuple[Any, Any, Any]  # The last output, the outputs and the last states.


def _unless_masked(is_real: Tensor, new: Tensor, old: Any) -> Tensor:
    return rabbet.where(is_real.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def _fill_masked_steps(outputs: Tensor, mask: Tensor, state: Tensor, with_zeros: bool) -> Tensor:
    """A masked step outputs zeros, or repeats the one before. Before the first stands the state."""

    def step(previous: Tensor, items: Any) -> tuple[Tensor, Tensor]:
        output = _unless_masked(items[0], items[1], 0 if with_zeros else previous)
        return output, output

    fits = state.shape == outputs.shape[1:]
    start = state.astype(outputs.dtype) if fits else rabbet.zeros(outputs.shape[1:], outputs.dtype)
    return rabbet.scan(step, start, (mask, outputs))[1]


def _step_mask(mask: Any) -> Tensor | None:
    if mask is None:
        return None
    mask = convert_to_tensor(mask, "bool")
    return mask.any(range(2, mask.ndim))


def rnn(
    step_function: Callable[..., Any],
    inputs: Any,
    initial_states: Any,
    go_backwards: bool = False,
    mask: Any = None,
    constants: Sequence[Any] | None = None,
    unroll: bool = False,
    input_length: int | None = None,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    return_all_outputs: bool = True,
) -> Result:
    """`unroll` is ignored: a traced loop has no cost per turn that unrolling would save."""

    def swap_time(x: Any) -> Tensor:
        return convert_to_tensor(x) if time_major else rabbet.swapaxes(x, 0, 1)

    def step(carry: list[Any], items: Any) -> tuple[Any, Any]:
        x, is_real = items
        states = tree.pack_sequence_as(initial_states, carry)
        output, new = step_function(x, [*states, *constants] if constants else states)
        new = [convert_to_tensor(a, b.dtype) for a, b in zip(tree.flatten(new), carry, strict=True)]
        if is_real is not None:
            new = [_unless_masked(is_real, a, b) for a, b in zip(new, carry)]
        return new, output

    mask = _step_mask(mask)
    sequences = tree.map_structure(swap_time, (inputs, mask), none_is_leaf=False)
    if go_backwards:
        sequences = tree.map_structure(lambda x: x[::-1], sequences, none_is_leaf=False)
    carry, outputs = scan(step, tree.flatten(initial_states), sequences)
    if mask is not None:
        first_state = convert_to_tensor(tree.flatten(initial_states)[0])
        outputs = tree.map_structure(
            lambda y: _fill_masked_steps(y, sequences[1], first_state, zero_output_for_mask),
            outputs,
        )
    last = tree.map_structure(lambda y: y[-1], outputs)
    outputs = tree.map_structure(lambda y: swap_time(y if return_all_outputs else y[-1:]), outputs)
    return last, outputs, tree.pack_sequence_as(initial_states, carry)


def _fused_result(outputs: Tensor, states: list[Tensor], mask: Any, go_backwards: bool) -> Result:
    # Keras does not pass this setting on to the fused loops.
    if mask is not None and getattr(running.layer, "zero_output_for_mask", False):
        outputs = rabbet.where(mask[..., None], outputs, 0)
        last = outputs[:, 0 if go_backwards else -1]
    else:
        last = states[0]
    return last, outputs[:, ::-1] if go_backwards else outputs, states


def lstm(
    inputs: Any,
    initial_state_h: Any,
    initial_state_c: Any,
    mask: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any,
    activation: Any,
    recurrent_activation: Any,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
) -> Result:
    mask = _step_mask(mask)
    outputs, states = nn.lstm(
        inputs,
        kernel,
        recurrent_kernel,
        bias,
        state=(initial_state_h, initial_state_c),
        mask=mask,
        reverse=go_backwards,
        activation=activation,
        recurrent_activation=recurrent_activation,
    )
    return _fused_result(outputs, list(states), mask, go_backwards)


def gru(
    inputs: Any,
    initial_state: Any,
    mask: Any,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any,
    activation: Any,
    recurrent_activation: Any,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
    reset_after: bool = True,
) -> Result:
    mask = _step_mask(mask)
    outputs, state = nn.gru(
        inputs,
        kernel,
        recurrent_kernel,
        bias,
        state=initial_state,
        mask=mask,
        reverse=go_backwards,
        reset_after=reset_after,
        activation=activation,
        recurrent_activation=recurrent_activation,
    )
    return _fused_result(outputs, [state], mask, go_backwards)


def bidirectional_lstm(*_: Any, **__: Any) -> NoReturn:
    """Keras answers this error by running the two directions in turn, which is as fast here."""
    raise NotImplementedError


bidirectional_gru = bidirectional_lstm
