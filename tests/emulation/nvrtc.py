"""Compiles CUDA source for real, which needs no driver."""

import ctypes
import functools
import os
import re
from pathlib import Path

from cuda.pathfinder import load_nvidia_dynamic_lib

from emulation.emulator import kernel_names

ARCHITECTURES = ("sm_75", "sm_80", "sm_90")


@functools.cache
def _library():
    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


def compile_for(architecture, source, options):
    """The size of the machine code. CuPy adds -ftz=true to whatever options it is given."""
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    flags = [flag.encode() for flag in (*options, "-ftz=true", f"-arch={architecture}")]
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"module.cu", 0, None, None
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags)):
            nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
            log = ctypes.create_string_buffer(size.value)
            nvrtc.nvrtcGetProgramLog(program, log)
            raise AssertionError(f"NVRTC failed for {architecture}:\n{log.value.decode()[:3000]}")
        assert not nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        return size.value
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def check(source, options):
    """Compile, for every architecture, the kernels of a module that no worker has compiled yet."""
    prelude, *kernels = re.split(r'(?=^extern "C")', source, flags=re.MULTILINE)
    stamps = {Path(os.environ["RABBET_CACHE_DIR"], kernel_names(k)[0]): k for k in kernels}
    if new := {stamp: kernel for stamp, kernel in stamps.items() if not stamp.exists()}:
        for architecture in ARCHITECTURES:
            assert compile_for(architecture, prelude + "".join(new.values()), options)
        for stamp in new:
            stamp.touch()
