"""Decides where eager ops run on a CPU, which is otherwise a matter of their size."""

import contextlib
import functools
import math
import os
from unittest import mock

from rabbet import selfcheck
from rabbet.core.context import context
from rabbet.runtime import devices, eager, eager_plans
from rabbet.transforms import autodiff

_USUAL = eager._WORTH_A_PLAN


@contextlib.contextmanager
def on_the_reference():
    """So that an eager result is an oracle for the C kernels, however large it is, and `model(x)`
    one for a compiled step, however often it is called."""
    with (
        mock.patch.object(eager, "_WORTH_A_PLAN", math.inf),
        mock.patch.dict(os.environ, RABBET_COMPILE_CALLS="0"),
    ):
        yield


@contextlib.contextmanager
def on_kernels(smallest=1):
    """Each op of so many elements that has a kernel uses it, in a plan that is made afresh."""
    eager_plans._program.cache_clear()
    with (
        mock.patch.object(eager, "_WORTH_A_PLAN", smallest),
        mock.patch.object(devices, "prebuilt_cpu", lambda: devices.cpu()),
    ):
        yield


def as_usual():
    return on_kernels(_USUAL)


def with_taped_gradients(executor=None):
    """What `grad` differentiates runs as a layer's call would, in two programs."""
    differentiate, device = autodiff.differentiate, devices.open_device(devices.choose(executor))

    def taped(function, sources):
        if context.frame is None and not context.tapes:
            function = functools.partial(selfcheck.in_two_programs, device, function)
        return differentiate(function, sources)

    return mock.patch.object(autodiff, "differentiate", taped)
