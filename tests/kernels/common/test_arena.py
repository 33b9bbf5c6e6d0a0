"""The temporary memory that a device's programs share."""

import weakref

import numpy as np

from helpers import run_python
from rabbet_kernels.common.device import Arena, Claim


def test_the_memory_goes_with_the_claim_that_it_was_sized_for():
    arena, small, large = Arena(np.empty), Claim(10), Claim(100)
    first = weakref.ref(arena.reserve(small))
    second = weakref.ref(arena.reserve(large))
    assert first() is None and arena.reserve(small) is second()
    del large
    assert second() is None and arena.reserve(small).size == 10


def test_dropping_a_program_runs_no_python_that_could_swallow_an_interrupt():
    script = """
        import gc, sys, numpy as np, rabbet

        function = rabbet.jit(lambda x: (x @ x).sum(), executor="c")
        function(np.ones((9, 9)))
        gc.collect()
        sys.setprofile(lambda frame, event, _: event == "call" and print(frame))
        del function
        gc.collect()
        sys.setprofile(None)
    """
    assert run_python(script).stdout == ""
