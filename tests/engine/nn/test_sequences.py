import numpy as np
import pytest

import rabbet
from helpers import assert_close, normal
from rabbet import nn


def all_three(x, lengths, axis):
    return (
        nn.sequence_mask(x, lengths, -7, axis),
        nn.sequence_last(x, lengths, axis),
        nn.sequence_reverse(x, lengths, axis),
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("lengths", [[3, 1, 2], [3.0, 1.9, 2.5], [[1, 2, 3]] * 3, 2])
def test_on_any_axis(axis, lengths):
    x, lengths = normal(3, 3, 3), np.array(lengths)
    rows = np.moveaxis(x, axis, -1)
    masked, last, backward = np.full_like(rows, -7), np.zeros((3, 3)), rows.copy()
    for place in np.ndindex(3, 3):
        real = rows[place][: int(lengths[place[: lengths.ndim]])]
        masked[place][: len(real)], backward[place][: len(real)] = real, real[::-1]
        last[place] = real[-1]
    expected = np.moveaxis(masked, -1, axis), last, np.moveaxis(backward, -1, axis)
    assert_close(all_three(x, lengths, axis), expected)
    assert_close(rabbet.jit(all_three)(x, lengths, axis), expected)


def test_the_mask_alone_broadcasts():
    mask = nn.length_mask(np.zeros((2, 5, 3)), [0, 2], axis=2)
    assert mask.tolist() == [[[False, False, False]], [[True, True, False]]]


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (nn.sequence_mask, 5),
        (nn.sequence_reverse, -1),
        (nn.sequence_mask, np.nan),
        (nn.sequence_last, 0),
    ],
)
def test_a_length_out_of_range_raises(function, length, executor):
    with pytest.raises(rabbet.BoundsError, match=f"length {length} .* to 4 are valid"):
        rabbet.jit(function)(normal(2, 4), np.array([2, length]))


def test_lengths_must_fit_the_batch():
    with pytest.raises(rabbet.ShapeError, match=r"\(3,\).*\(2, 4\)"):
        nn.sequence_mask(normal(2, 4), [1, 2, 3])
