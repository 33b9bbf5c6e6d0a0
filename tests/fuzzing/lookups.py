"""Several lookups in one table, in loops and branches too, and then an update of the table.

The gradient must be that of `np.add.at`, whether or not only the rows in use are touched.
"""

import numpy as np

import rabbet as rb
from fuzzing.common import assert_equal
from fuzzing.control import Transformed
from rabbet import nn

_ITERATIONS = 3


def _in_a_scan(look_up, ids):
    return rb.scan(lambda carry, row: (carry, look_up(row)), (), ids)[1]


def _in_a_carry(look_up, ids):
    def iterate(total, row):
        return (total + look_up(row),) * 2

    sums = rb.scan(iterate, look_up(ids[0]), ids[1:])[1]
    first = look_up(ids[:1])
    return rb.concatenate([first, sums - rb.concatenate([first, sums[:-1]])])


def _in_a_while_loop(look_up, ids):
    def iterate(carry):
        i, rows = carry
        return i + 1, rb.concatenate([rows[1:], look_up(rb.take(ids, i, 0))[None]])

    start = rb.tensor(0), rb.zeros_like(look_up(ids))
    return rb.while_loop(lambda c: c[0] < _ITERATIONS, iterate, start, maximum_iterations=4)[1]


def _in_a_branch(look_up, ids):
    return rb.cond(ids.sum() % 2 == 0, lambda: look_up(ids), lambda: look_up(ids[::-1])[::-1])


def _in_turn(look_up, ids):
    return rb.stack([look_up(row) for row in rb.unstack(ids)])


def _at_once(look_up, ids):
    return look_up(ids)


_WAYS = (_in_a_scan, _in_a_carry, _in_a_while_loop, _in_a_branch, _in_turn, Transformed.map)
_READS = (nn.embedding, lambda table, ids: rb.take(table, ids, 0), lambda table, ids: table[ids])
# From a table, its slot and their gradient to the new table and slot.
_UPDATES = (
    lambda table, slot, gradient: (table - gradient, slot),
    lambda table, slot, gradient: (table - gradient / (slot + 1), slot + gradient * gradient),
    lambda table, slot, gradient: (table - slot - gradient, slot * 0.5 + gradient),
    lambda table, slot, gradient: (table - table * 0.5 - gradient, slot + table),
    lambda table, slot, gradient: (table, gradient),
)


def _site(dice):
    """A function that returns `table[ids]`."""
    way, read = dice.pick(*_WAYS, _at_once, _at_once), dice.choice(_READS)
    if dice.chance(0.15):
        outer = dice.pick(_in_a_scan, Transformed.map)
        return lambda table, ids: outer(
            lambda some: way(lambda few: read(table, few), some), ids[None]
        )[0]
    return lambda table, ids: way(lambda few: read(table, few), ids)


def check(dice):
    rows, width, update = dice.pick(2, 9, 300, 3000), dice.pick(2, 5, 16), dice.choice(_UPDATES)
    sites, is_also_dense = [_site(dice) for _ in range(dice.randint(1, 3))], dice.chance(0.15)
    start = dice.integers((rows, width)), np.ones((rows, width), "float32")
    shapes = [(_ITERATIONS, dice.pick(2, 4, 8)) for _ in sites]
    upstream = [dice.integers((*shape, width)) for shape in shapes]
    # Few different ids, so that they repeat within a lookup and between lookups.
    common = dice.ids(8, rows)
    batches = [[common[dice.ids(shape, 8)] for shape in shapes] for _ in range(2)]

    def loss(table, batch):
        found = [site(table.value, ids) for site, ids in zip(sites, batch)]
        total = sum((y * weights).sum() for y, weights in zip(found, upstream))
        return total + table.sum() if is_also_dense else total

    def step(table, slot, batch):
        value, gradient = rb.value_and_grad(loss)(table, batch)
        for variable, new in zip((table, slot), update(table.value, slot.value, gradient)):
            variable.assign(new)
        return value

    def trained(step):
        table, slot = map(rb.Variable, start)
        losses = [step(table, slot, list(map(rb.tensor, batch))) for batch in batches]
        return losses[0], table, slot

    state, losses = start, []
    for batch in batches:
        gradient = np.full((rows, width), is_also_dense, "float32")
        for ids, weights in zip(batch, upstream):
            np.add.at(gradient, ids, weights)
        losses.append((gradient * state[0]).sum())
        state = update(*state, gradient)
    assert_equal(trained(rb.jit(step)), (losses[0], *state), "compiled", slack=1e-6)
    assert_equal(trained(step), (losses[0], *state), "eager", slack=1e-6)
