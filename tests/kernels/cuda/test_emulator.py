"""The emulator and the fake device must catch these planted bugs."""

import numpy as np
import pytest

from emulation import emulator, nvrtc
from emulation.fake_cupy import HOST_TO_DEVICE, CudaError, Machine

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]

# Each block sums its 8 elements, and every thread subtracts that sum from its own.
CENTRE = """
extern "C" __global__ void centre(const float *x, float *out, long long count) {
    __shared__ float sums[8];
    const int t = threadIdx.x, i = blockIdx.x * 8 + t;
    sums[t] = 0; /* clear */
    if (i < count) sums[t] = x[i];
    for (int half = 4; half; half /= 2) {
        __syncthreads(); /* before adding */
        if (t < half) sums[t] += sums[t + half];
    }
    __syncthreads(); /* before reading */
    if (i < count) out[i] = x[i] - sums[0];
}
"""
X = np.arange(1, 14, dtype="float32")
EXPECTED = X - np.where(X <= 8, X[:8].sum(), X[8:].sum())


def centre(source, count=np.int64(13)):  # noqa: B008
    x, out = emulator.Memory(X.nbytes), emulator.Memory(X.nbytes)
    x.bytes[:] = X.view("uint8")
    arguments = [np.uint64(x.address).tobytes(), np.uint64(out.address).tobytes(), count.tobytes()]
    emulator.build(source).launch("centre", 2, 8, arguments, [x, out])
    return out.bytes.view("float32")


def test_a_correct_kernel_passes():
    np.testing.assert_array_equal(centre(CENTRE), EXPECTED)


@pytest.mark.parametrize(
    ("correct", "planted", "symptom"),
    [
        ("__syncthreads(); /* before adding */", "", "order of threads"),
        ("__syncthreads(); /* before reading */", "", "order of threads"),
        ("__syncthreads(); /* before reading */", "if (t) __syncthreads();", "barrier"),
        (
            "__syncthreads(); /* before reading */",
            "if (t) __syncthreads();\nelse __syncthreads();",
            "barrier",
        ),
        ("sums[t] = 0; /* clear */", "if (i >= count) return;", "barrier"),
        ("sums[t] = 0; /* clear */", "", "nan"),
        ("if (i < count) out[i]", "out[i]", "out of bounds"),
        ("if (i < count) out[i]", "if (i < count - 1) out[i]", "nan"),
        ("out[i] = x[i] - sums[0]", "out[t] = x[i]", "order of threads"),
    ],
)
def test_a_planted_bug_is_caught(correct, planted, symptom):
    with pytest.raises(AssertionError, match=symptom):
        np.testing.assert_array_equal(centre(CENTRE.replace(correct, planted)), EXPECTED)


def test_an_argument_of_the_wrong_size_is_caught():
    with pytest.raises(emulator.KernelFault, match="arguments"):
        centre(CENTRE, np.int32(13))


def test_nvrtc_refuses_what_only_a_host_compiler_accepts():
    assert nvrtc.compile_for("sm_75", CENTRE, ())
    with pytest.raises(AssertionError, match="too much shared data"):
        nvrtc.compile_for("sm_75", CENTRE.replace("sums[8]", "sums[20000]"), ())


@pytest.fixture
def machine():
    machine = Machine()
    with machine.module.cuda.Stream(non_blocking=True):
        yield machine


def upload(machine, pointer, array):
    machine.memcpy(pointer.ptr, array.ctypes.data, array.nbytes, HOST_TO_DEVICE, machine.stream.ptr)


def test_a_capture_refuses_allocations_copies_and_waiting(machine):
    pointer = machine.alloc(X.nbytes)
    machine.stream.begin_capture()
    for action in (
        lambda: machine.alloc(4),
        lambda: upload(machine, pointer, X),
        machine.stream.synchronize,
    ):
        with pytest.raises(CudaError, match="capturing"):
            action()


def test_a_graph_runs_only_when_launched_and_keeps_its_addresses(machine):
    kernel = machine.raw_module(code=CENTRE, options=()).get_function("centre")
    x, out = machine.alloc(X.nbytes), machine.alloc(X.nbytes)
    result = machine.bytes_at(out.ptr, X.nbytes).view("float32")
    upload(machine, x, X)
    machine.stream.begin_capture()
    kernel((2,), (8,), (np.uint64(x.ptr), np.uint64(out.ptr), np.int64(13)))
    graph = machine.stream.end_capture()
    machine.stream.synchronize()
    assert np.isnan(result).all()

    graph.launch(machine.stream)
    machine.stream.synchronize()
    np.testing.assert_array_equal(result, EXPECTED)

    del x
    graph.launch(machine.stream)
    with pytest.raises(CudaError, match="illegal memory access"):
        machine.stream.synchronize()


def test_pinned_memory_is_read_late(machine):
    pinned, pointer = machine.alloc_pinned(4), machine.alloc(4)
    upload(machine, pointer, pinned)
    pinned[:] = 7
    machine.stream.synchronize()
    assert machine.bytes_at(pointer.ptr, 4).tolist() == [7] * 4
