"""What a program runs under: lower thresholds, poisoned memory and a count of the launches."""

import collections
import contextlib
import functools
import os
import platform
import re
from unittest import mock

import numpy as np

from rabbet.compiler import pipeline, preparation, recomputation, slicing
from rabbet.compiler.passes import few_filters, sparse_gradients, sparse_rows
from rabbet.runtime import devices
from rabbet.transforms.control import while_gradient
from rabbet_kernels.common.device import Use
from rabbet_kernels.common.workspaces import WorkspacePool
from rabbet_kernels.cpu import (
    arrays,
    borders,
    contraction,
    depthwise,
    few_columns,
    few_rows,
    forking,
    indexing,
    lanes,
    launch,
    loops,
    program,
    toolchain,
    transposition,
    winograd,
    winograd_sequences,
)
from rabbet_kernels.cpu.device import CpuDevice
from rabbet_kernels.ir import dtypes
from rabbet_kernels.ir.memory import Cursor
from rabbet_kernels.ir.plan import Repeat

# With these, small arrays take the ways that are meant for large ones.
_LOW_THRESHOLDS = {
    while_gradient: {"_count_slots": lambda *_: 3},
    preparation: {"SMALL_BYTES": 256},
    lanes: {"_WORTH_A_THREAD": 1},
    slicing: {"_SLICE_BYTES": 256, "_WORTH_SLICING": 1, "_MIN_SLICES": 2, "_KEPT_PER_PASSING": 0},
    sparse_gradients: {"_LOOK_COST": 0, "_MIN_CELLS": 2, "_MIN_DEPTH": 1, "_MIN_PRODUCTS": 1},
    few_filters: {"_MIN_TERMS": 1},
    sparse_rows: {"_MIN_TABLE": 1, "_ROWS_PER_USE": 2},
    recomputation: {"_MIN_BYTES": 1, "_LONG_WAIT": 1},
    forking: {"_MIN_ROWS": 1, "_MIN_FLOPS": 0},
    dtypes: {"LONG_SUM": 16},
    depthwise: {"LONG_SUM": 8},
    launch: {"TASK_ELEMENTS": 128},
    indexing: {"TASK_ELEMENTS": 128, "_BUSY": 4, "_LONG_SORT": 4},
    loops: {
        "TASK_ELEMENTS": 128,
        "_LONG_SUM": 256,
        "_MIN_PARTIAL_ITEMS": 4,
        "_AMPLE_PARTIAL_ITEMS": 8,
        "_SMALL_SHARE": 2,
    },
    contraction: {
        "_THREAD_PRODUCTS": 512,
        "_MAX_UNPACKED_PANELS": 0,
        "LONG_SUM": 1,
    },
    borders: {"_MOST_IN_SEAMS": 1},
    transposition: {"_MIN_ELEMENTS": 64},
    few_columns: {"_TASK_ELEMENTS": 512},
    few_rows: {"_MIN_ELEMENTS": 512, "LONG_SUM": 64, "_LONG_DOT": 128},
    winograd_sequences: {"_MIN_CHANNELS": 16, "_TILES_PER_FETCH": (1, 1)},
    winograd: {
        "_MIN_TILES": 4,
        "_MIN_TILES_IF_PREPARED": 4,
        "_TASK_PRODUCTS": 512,
        "LONG_SUM": 1,
        "MAX_BLOCK_TILES": 7,
    },
}


@contextlib.contextmanager
def low_thresholds():
    with contextlib.ExitStack() as stack:
        for module, values in _LOW_THRESHOLDS.items():
            stack.enter_context(mock.patch.multiple(module, **values))
        yield


@functools.cache
def _narrowest_device():
    flags = " -march=x86-64" if platform.machine() == "x86_64" else ""
    with mock.patch.dict(os.environ, CC=os.environ.get("CC", "cc") + flags):
        return CpuDevice()


def narrowest_vectors():
    """How a matrix is packed depends on the vectors' width, and so do the faults in that."""
    return mock.patch.object(devices, "cpu", _narrowest_device)


@functools.cache
def _with_quick_halves(base, halves):
    device = CpuDevice(target=base.target._replace(quick_halves=halves))
    device.supply = base.supply
    return device


def multiplying_pairs(in_pairs):
    """As a CPU with or without bfloat16 instructions. Vectors narrower than theirs emulate them."""
    base = devices.cpu()
    if in_pairs and base.target.vector_bytes == 64 and not base.target.quick_halves:
        base = _narrowest_device()
    device = _with_quick_halves(base, ("bfloat16",) if in_pairs else ())
    return mock.patch.object(devices, "cpu", lambda: device)


@contextlib.contextmanager
def poisoned_memory():
    """A temporary or a result that the run has not written reads as NaN, or -1."""
    allocator, take = program.allocator, WorkspacePool.take

    def poisoned(array):
        array.reshape(-1).view("uint8")[:] = 255
        return array

    def poisoned_allocator(*spec):
        return lambda: poisoned(allocator(*spec)())

    def poisoned_workspace(pool, demand):
        workspace = take(pool, demand)
        if isinstance(workspace.memory, tuple):  # A CPU's is an array and its address.
            poisoned(workspace.memory[0][: demand.nbytes])
        return workspace

    with (
        mock.patch.object(program, "allocator", poisoned_allocator),
        mock.patch.object(WorkspacePool, "take", poisoned_workspace),
    ):
        yield


@contextlib.contextmanager
def buffers_apart():
    """An allocation for each buffer, since a sanitizer sees no overrun within an arena."""

    load = CpuDevice.load

    def load_apart(device, plan, use=Use.STEP, allocate=None):
        arguments = set(plan.arguments)
        for step in plan.all_steps():
            for buffer, _ in (view.buffer.resolve() for view in (*step.reads, *step.writes)):
                is_placed = buffer in arguments or isinstance(buffer, Cursor)
                if buffer.constant is None and not is_placed:
                    buffer.constant = np.full(buffer.nbytes, 255, "uint8")
        return load(device, plan, use, arrays.allocate)  # Nor does it see one within a slab.

    with (
        mock.patch.object(pipeline, "lay_out", lambda plan: plan),
        mock.patch.object(preparation, "lay_out", lambda plan: plan),
        mock.patch.object(CpuDevice, "load", load_apart),
    ):
        yield


def hand_written_kernels():
    text = "\n".join(path.read_text("utf-8") for path in toolchain.SOURCES.glob("*.c"))
    return set(re.findall(r"^\w*KERNEL\((\w+)", text, re.MULTILINE))


def _sure_launches(steps):
    """Not those in a branch or an open-ended loop, which may never run."""
    for step in steps:
        if isinstance(step, launch.Launch):
            yield "interpret_loop" if step.kernel.bytecode else step.kernel.name
        elif isinstance(step, Repeat) and isinstance(step.iterations, int) and step.iterations:
            yield from _sure_launches(step.body)


@contextlib.contextmanager
def counting_launches():
    """For each hand-written kernel, how many of the plans that are loaded launch it."""
    counts, load = collections.Counter(), CpuDevice.load

    def counted(device, plan, *options):
        loaded = load(device, plan, *options)
        counts.update(set(_sure_launches(plan.steps)))
        return loaded

    with mock.patch.object(CpuDevice, "load", counted):
        yield counts
