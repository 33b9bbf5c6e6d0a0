"""The loops behind Keras's recurrent layers.

Keras wants the outputs in the order in which the steps ran, so reversed with `go_backwards`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import optree
from keras.src import tree

import rabbet
from keras_rabbet.src.base.conversion import convert_to_tensor, plain
from keras_rabbet.src.base.layer_context import layer_context
from keras_rabbet.src.ops.core import scan
from rabbet import Tensor, nn

Result = tuple[Any, Any, Any]  # The last output, the outputs and the last states.


def _unless_masked(is_real: Tensor, new: Tensor, old: Any) -> Tensor:
    return rabbet.where(is_real.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def _fill_masked_steps(outputs: Tensor, mask: Tensor, with_zeros: bool) -> Tensor:
    """A masked step outputs zeros, or repeats the one before. Before the first stand zeros."""
    blank = rabbet.zeros(outputs.shape[1:], outputs.dtype)

    def step(previous: Tensor, items: Any) -> tuple[Tensor, Tensor]:
        output = _unless_masked(items[0], items[1], blank if with_zeros else previous)
        return output, output

    return rabbet.scan(step, blank, (mask, outputs))[1]


def _is_built_in(layer: Any) -> bool:
    """Whether all of `layer` is Keras's own, so that each of its steps does just the same."""
    return layer is not None and all(
        type(part).__module__.startswith("keras.src.")
        and (part is layer or part.activity_regularizer is None)
        for part in layer._flatten_layers()
    )


def _for_each_sample(state: Any, batch: int) -> Tensor:
    """An unrolled layer may be given one initial state for the whole batch."""
    state = convert_to_tensor(state)
    is_shared = state.shape[:1] == (1,)
    return rabbet.broadcast_to(state, (batch, *state.shape[1:])) if is_shared else state


def _unrolled(step: Callable[..., Any], carry: Any, sequences: Any, keeps_all: bool) -> Any:
    """Like `scan`, but Python runs for each step, and the carry may change as it likes."""
    leaves, structure = optree.tree_flatten(sequences)
    outputs = []
    for items in zip(*map(rabbet.unstack, leaves), strict=True):
        carry, output = step(carry, structure.unflatten(items))
        outputs.append(output)
    kept = outputs if keeps_all else outputs[-1:]
    return carry, tree.map_structure(lambda *column: rabbet.stack(column), *kept)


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
    """Only a custom cell is really unrolled. That gains no speed, and is slow to compile."""

    def swap_time(x: Any) -> Tensor:
        return convert_to_tensor(x) if time_major else rabbet.swapaxes(x, 0, 1)

    def step(carry: list[Any], items: Any) -> tuple[Any, Any]:
        x, is_real = items
        states = tree.pack_sequence_as(initial_states, carry)
        output, new = step_function(x, [*states, *constants] if constants else states)
        pairs = zip(tree.flatten(new), carry, strict=True)
        new = [convert_to_tensor(a, None if is_unrolled else b.dtype) for a, b in pairs]
        if is_real is not None:
            new = [_unless_masked(is_real, a, b) for a, b in zip(new, carry)]
        return new, output

    mask = _step_mask(mask)
    sequences = tree.map_structure(swap_time, (inputs, mask), none_is_leaf=False)
    if go_backwards:
        sequences = tree.map_structure(lambda x: x[::-1], sequences, none_is_leaf=False)
    first = tree.flatten(sequences)[0]
    is_unrolled = unroll and len(first) > 0 and not _is_built_in(layer_context.layer)
    carry = [convert_to_tensor(x) for x in tree.flatten(initial_states)]
    if is_unrolled:
        keeps_all = return_all_outputs or mask is not None
        carry, outputs = _unrolled(step, carry, plain(sequences), keeps_all)
    else:
        start = [_for_each_sample(x, first.shape[1]) for x in carry] if unroll else carry
        carry, outputs = scan(step, start, sequences)
    if mask is not None:
        outputs = tree.map_structure(
            lambda y: _fill_masked_steps(y, sequences[1], zero_output_for_mask), outputs
        )
    last = tree.map_structure(lambda y: y[-1], outputs)
    outputs = tree.map_structure(lambda y: swap_time(y if return_all_outputs else y[-1:]), outputs)
    return last, outputs, tree.pack_sequence_as(initial_states, carry)


def _fused_result(outputs: Tensor, states: list[Tensor], mask: Any, go_backwards: bool) -> Result:
    if go_backwards:
        outputs = outputs[:, ::-1]
    if mask is None:
        return states[0], outputs, states
    mask = mask[:, ::-1] if go_backwards else mask
    # Keras does not pass this setting on to the fused loops.
    if not getattr(layer_context.layer, "zero_output_for_mask", False):
        mask = rabbet.cumsum(mask, 1) > 0  # Until a real step, there is no output to repeat.
    last = rabbet.where(mask[:, -1:].any(1, keepdims=True), states[0], 0)
    return last, rabbet.where(mask[..., None], outputs, 0), states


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
    if unroll:
        initial_state_h = _for_each_sample(initial_state_h, len(inputs))
        initial_state_c = _for_each_sample(initial_state_c, len(inputs))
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
        state=_for_each_sample(initial_state, len(inputs)) if unroll else initial_state,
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
