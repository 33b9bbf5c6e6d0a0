"""The instruction sets for which the kernels are prebuilt, and those that this CPU has."""

import sys
from typing import NamedTuple

import numpy as np

from rabbet_kernels.cpu.target import Target


class InstructionSet(NamedTuple):
    name: str
    architecture: str
    vector_bytes: int
    vector_registers: int
    features: tuple[str, ...]  # What a CPU needs for it, by NumPy's names.
    flags: tuple[str, ...]
    dot_flags: tuple[str, ...]  # These add the int8 instructions of c/dots.h, which few CPUs have.

    @property
    def target(self) -> Target:
        return Target(self.vector_bytes, self.vector_registers, threads=1)


_AVX2_FEATURES = "AVX2", "FMA3", "F16C"
# PREFETCHW takes a line from another core's cache ahead of a store. A CPU that lacks it ignores it.
_AVX2_FLAGS = "-mavx2", "-mfma", "-mf16c", "-mprfchw"
# The widest of each architecture comes first.
INSTRUCTION_SETS = (
    InstructionSet(
        "avx512",
        "x86_64",
        vector_bytes=64,
        vector_registers=32,
        features=(*_AVX2_FEATURES, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"),
        flags=(
            *_AVX2_FLAGS,
            *("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"),
        ),
        dot_flags=("-mavx512vnni",),
    ),
    InstructionSet("avx2", "x86_64", 32, 16, _AVX2_FEATURES, _AVX2_FLAGS, ("-mavxvnni",)),
    InstructionSet("sse2", "x86_64", 16, 16, ("SSE2",), (), ()),
    InstructionSet("neon", "aarch64", 16, 32, ("ASIMD",), (), ("-march=armv8.2-a+dotprod",)),
)


def _has(feature: str) -> bool:
    """NumPy has asked the CPU and the system."""
    return bool(np._core._multiarray_umath.__cpu_features__.get(feature))  # type: ignore[attr-defined]


def supported() -> list[InstructionSet]:
    """Those that this process can run, best first."""
    if sys.maxsize < 1 << 32:
        return []
    return [each for each in INSTRUCTION_SETS if all(map(_has, each.features))]


def quick_halves(vector_bytes: int) -> tuple[str, ...]:
    """Intel's CPUs that also have AVX512-FP16 are slower with `vdpbf16ps` than with floats."""
    is_quick = vector_bytes == 64 and _has("AVX512BF16") and not _has("AVX512FP16")
    return ("bfloat16",) if is_quick else ()
