"""Connectionist temporal classification, on logits of shape (batch, steps, classes)."""

import math
from collections.abc import Sequence

from rabbet.core.errors import shape_error
from rabbet.core.tensors import Tensor
from rabbet.nn.activations import log_softmax, logsumexp
from rabbet.ops.creation import arange, cast, full
from rabbet.ops.elementwise import maximum, where
from rabbet.ops.indexing import argsort, check_index, take_along_axis
from rabbet.ops.searching import top_k
from rabbet.ops.shapes import broadcast_to, concatenate, reshape, stack, swapaxes
from rabbet.transforms.control.scan import scan

# The logarithm of an impossible alignment. It is finite, so that gradients are too.
_IMPOSSIBLE = -1e5


def _within(op: str, lengths: Tensor, x: Tensor, rank: int) -> Tensor:
    """Which positions on the second axis of `x` lie within each row's length."""
    if x.ndim != rank or lengths.shape != x.shape[:1]:
        problem = f"shape {x.shape} needs {rank} axes and a length a row, not {lengths.shape}."
        raise shape_error(op, problem)
    checked = check_index(op, lengths, x.shape[1] + 1, wrap=False, noun="length")
    return arange(x.shape[1]) < checked[:, None]


def _shifted(x: Tensor, by: int, fill: float) -> Tensor:
    return concatenate([full((len(x), by), fill, x.dtype), x], 1)[:, : x.shape[1]]


def loss(logits: Tensor, steps: Tensor, labels: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Minus the logarithm of the probability, over all alignments, of each row's labels."""
    op = "ctc_loss"
    is_step, is_label = _within(op, steps, logits, 3), _within(op, lengths, labels, 2)
    blanks = full(labels.shape, range(logits.shape[2])[blank])
    labels = where(is_label, labels, blanks)
    labels = cast(check_index(op, labels, logits.shape[2], wrap=False, noun="label"), "int32")
    # The states are the labels with a blank before, between and after them.
    states = reshape(stack([blanks, labels], -1), (len(labels), 2 * labels.shape[1]))
    states = concatenate([states, full((len(labels), 1), blank)], 1)
    index = arange(states.shape[1])
    may_skip = (index % 2 == 1) & (states != _shifted(states, 2, -1))
    emitted = take_along_axis(log_softmax(logits), states[:, None], 2)

    def advance(scores: Tensor, items: Sequence[Tensor]) -> tuple[Tensor, None]:
        skipped = where(may_skip, _shifted(scores, 2, -math.inf), -math.inf)
        arriving = logsumexp(stack([scores, _shifted(scores, 1, -math.inf), skipped]), 0)
        return where(items[1][:, None], arriving + items[0], scores), None

    start = broadcast_to(cast(where(index == 0, 0, _IMPOSSIBLE), logits.dtype), states.shape)
    scores, _ = scan(advance, start, (swapaxes(emitted, 0, 1), is_step.T))
    end = 2 * is_label.sum(1, keepdims=True)
    return -logsumexp(where((index == end) | (index == end - 1), scores, -math.inf), 1)


def decode_greedily(logits: Tensor, steps: Tensor, blank: int, merge: bool) -> Sequence[Tensor]:
    """The likeliest class of each step, less the blanks and padded with -1, and minus their sum."""
    is_step, best = _within("ctc_decode", steps, logits, 3), logits.argmax(-1)
    is_kept = is_step & (best != blank) & ((best != _shifted(best, 1, -1)) | (not merge))
    labels = take_along_axis(where(is_kept, best, -1), argsort(~is_kept), 1)
    return labels[None], -where(is_step, logits.max(-1), 0).sum(1, keepdims=True)


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    return logsumexp(stack([a, b]), 0)


def _extend(beams: Sequence[Tensor], scores: Tensor, blank: int) -> Sequence[Tensor]:
    """One step of prefix search. A beam is a path, with its probability if it now ends in a blank
    and if it ends in its last label."""
    paths, on_blank, on_label = beams
    (batch, width, steps), classes = paths.shape, scores.shape[1]
    lengths, total = (paths >= 0).sum(-1, keepdims=True), _log_add(on_blank, on_label)
    last = take_along_axis(paths, maximum(lengths - 1, 0), 2)
    is_repeat = last == arange(classes)
    grown = where(is_repeat, on_blank[..., None], total[..., None]) + scores[:, None]
    grown = where(arange(classes) == blank, -math.inf, grown)

    # A beam that grows into the path of another joins it. The axes are (batch, parent, child).
    stems = where(arange(steps) == lengths - 1, -1, paths)
    is_child = (paths[:, :, None] == stems[:, None]).all(-1)
    is_child = is_child & ((last[..., 0] >= 0) & (total > -math.inf))[:, None]
    joining = take_along_axis(grown, swapaxes(maximum(last, 0), 1, 2), 2)
    repeated = on_label + take_along_axis(scores, maximum(last[..., 0], 0), 1)
    on_label = _log_add(repeated, logsumexp(where(is_child, joining, -math.inf), 1))
    grown = where(cast(is_child, "float32") @ cast(is_repeat, "float32") > 0, -math.inf, grown)

    # The candidates are the beams as they are, then each one grown by each class.
    on_blank, grown = total + scores[:, blank, None], reshape(grown, (batch, width * classes))
    chosen = top_k(concatenate([_log_add(on_blank, on_label), grown], 1), width)[1]
    is_new = chosen >= width
    parents = where(is_new, (chosen - width) // classes, chosen)
    is_end = is_new[..., None] & (arange(steps) == take_along_axis(lengths, parents[..., None], 1))
    added = ((chosen - width) % classes)[..., None]
    return (
        where(is_end, added, take_along_axis(paths, parents[..., None], 1)),
        where(is_new, -math.inf, take_along_axis(on_blank, parents, 1)),
        take_along_axis(concatenate([on_label, grown], 1), chosen, 1),
    )


def decode_by_beams(
    logits: Tensor, steps: Tensor, blank: int, width: int, count: int
) -> Sequence[Tensor]:
    """The `count` likeliest label sequences, padded with -1, and their log probabilities."""
    is_step = _within("ctc_decode", steps, logits, 3)
    if not 1 <= count <= width:
        raise ValueError(f"ctc_decode: top_paths {count} must be from 1 to beam_width {width}.")

    def advance(beams: Sequence[Tensor], items: Sequence[Tensor]) -> tuple[list[Tensor], None]:
        return [
            where(reshape(items[1], (-1, *[1] * (old.ndim - 1))), new, old)
            for new, old in zip(_extend(beams, items[0], blank), beams)
        ], None

    nothing = full((len(logits), width), -math.inf, logits.dtype)
    start = [
        full((*nothing.shape, logits.shape[1]), -1),
        where(arange(width) == 0, 0, nothing),
        nothing,
    ]
    (paths, *scores), _ = scan(advance, start, (swapaxes(log_softmax(logits), 0, 1), is_step.T))
    totals = _log_add(*scores)[:, :count]
    return swapaxes(where(totals[..., None] > -math.inf, paths[:, :count], -1), 0, 1), totals
