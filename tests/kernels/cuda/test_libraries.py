"""What Rabbet and the fakes assume about CuPy and cuBLAS, checked against the real packages."""

import ctypes
import re
import types
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_header_directory

from emulation import fake_nccl
from emulation.fake_cupy import Machine
from rabbet_kernels.cuda import blas

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]


def header(library, name):
    return Path(find_nvidia_header_directory(library), name).read_text("utf-8", "replace")


def as_ctype(declaration):
    if re.search(r"\*|Handle_t|Stream_t", declaration):
        return ctypes.c_void_p
    if "size_t" in declaration:
        return ctypes.c_size_t
    return ctypes.c_longlong if "long long" in declaration else ctypes.c_int


@pytest.mark.parametrize("name", blas.PROTOTYPES)
def test_a_cublas_prototype_matches_the_header_and_the_library(name):
    parameters = re.search(rf"CUBLASWINAPI {name}\((.*?)\)", header("cublas", "cublas_api.h"), re.S)
    assert tuple(map(as_ctype, parameters[1].split(","))) == blas.PROTOTYPES[name]
    assert hasattr(blas.load_library(), name)


def test_the_cublas_constants_match_the_headers():
    text = header("cublas", "cublas_api.h") + header("cudart", "library_types.h")
    found = {name: int(re.search(rf"\b{name}\s*=\s*(-?\d+)", text)[1]) for name in blas.CONSTANTS}
    assert found == blas.CONSTANTS


@pytest.mark.filterwarnings("ignore:CUDA path could not be detected")
def test_the_fake_cupy_offers_nothing_that_cupy_lacks():
    import cupy

    def compare(fake, real):
        for name, value in vars(fake).items():
            assert hasattr(real, name), name
            if isinstance(value, types.SimpleNamespace):
                compare(value, getattr(real, name))
            elif isinstance(value, int):
                assert value == getattr(real, name)

    compare(Machine().module, cupy)
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


@pytest.mark.filterwarnings("ignore:CUDA path could not be detected")
def test_the_fake_nccl_has_the_names_and_constants_of_the_real_one():
    from cupy.cuda import nccl

    assert nccl.available
    assert {name: getattr(nccl, name) for name in fake_nccl.CONSTANTS} == fake_nccl.CONSTANTS
    for name in ("allReduce", "allGather", "broadcast"):
        real = re.match(r".*?\((.*)\)", getattr(nccl.NcclCommunicator, name).__doc__)[1]
        assert len(real.split(",")) == getattr(fake_nccl.Communicator, name).__code__.co_argcount
