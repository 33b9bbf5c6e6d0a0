"""The CPUs that an exported file has a plan for, and the weights that each plan reads."""

import array
import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from rabbet.runtime import devices
from rabbet_kernels.common.device import Use
from rabbet_kernels.cpu import arrays
from rabbet_kernels.cpu.launch import Launch
from rabbet_kernels.cpu.library import target_macros
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import Array
from rabbet_kernels.ir.memory import Buffer
from rabbet_kernels.ir.plan import Plan, Step

# Their tiles are 16, 16 and 64 floats wide, so all can read weights in panels of 16.
TARGETS = (
    Target(16, vector_registers=32, threads=1, shared_panel_bytes=64),
    Target(32, vector_registers=16, threads=1, shared_panel_bytes=64),
    Target(64, vector_registers=32, threads=1, l2_bytes=1 << 20, shared_panel_bytes=64),
)
# For these targets, their arguments hold at any width. So preparing weights needs no compiler,
# unless it multiplies them with each other.
_OF_ANY_WIDTH = "gather", "transpose", "winograd_transform_kernel", "winograd_transform_taps"


class Variant(NamedTuple):
    target: Target
    plan: Plan


def condition(targets: Collection[Target]) -> str:
    """The test by which the preprocessor finds that it compiles for one of `targets`."""
    return " || ".join(f"RABBET_VECTOR_BYTES == {t.vector_bytes}" for t in sorted(targets))


def state_values(variant: Variant, weights: Sequence[Array]) -> dict[Buffer, Array]:
    """What each buffer of the plan's state holds: one of `weights`, or something made of them."""
    target, plan = variant
    device = devices.cpu()
    values = {view.buffer: arrays.place(x) for view, x in zip(plan.state, weights)}
    for part in plan.preparations:
        steps = [_for_this_cpu(step, target, device.target) for step in part.steps]
        program = device.load(dataclasses.replace(part, steps=steps), Use.OP, _zeros)
        addresses = array.array("q", [device.address_of(values[v.buffer]) for v in part.state])
        for view, result in zip(part.results, program.run(addresses, [])):
            values[view.buffer] = np.asarray(result)
    return values


def _for_this_cpu(step: Step, planned: Target, own: Target) -> Step:
    if not isinstance(step, Launch) or step.kernel.name not in _OF_ANY_WIDTH:
        return step
    old, new = ("\n".join(target_macros(each)) for each in (planned, own))
    source = step.kernel.source._replace(text=step.kernel.source.text.replace(old, new))
    return dataclasses.replace(step, kernel=step.kernel._replace(source=source))


def _zeros(nbytes: int) -> tuple[Array, int]:
    """So that the gaps in a packed weight are the same for each target, and in each export."""
    memory, address = arrays.allocate(nbytes)
    memory[:] = 0
    return memory, address
