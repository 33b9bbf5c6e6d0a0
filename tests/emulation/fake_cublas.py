"""The cuBLAS functions that Rabbet calls: column-major, with the manual's checks."""

import ctypes

import ml_dtypes
import numpy as np

DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
INVALID_VALUE, NOT_SUPPORTED = 7, 15


class _Function:
    """Passes its arguments through `argtypes`, as a call into a real library would."""

    def __init__(self, implementation):
        self._implementation = implementation

    def __call__(self, *args):
        pairs = zip(self.argtypes, args, strict=True)
        return (
            self._implementation(*((x if isinstance(x, t) else t(x)).value for t, x in pairs)) or 0
        )


class FakeCublas:
    def __init__(self, machine):
        self._machine, self._handles = machine, {}
        self.compute_types = set()
        for name in (
            "Create_v2",
            "SetStream_v2",
            "SetWorkspace_v2",
            "SetMathMode",
            "GemmStridedBatchedEx",
        ):
            setattr(self, f"cublas{name}", _Function(getattr(self, f"_{name}")))

    def _Create_v2(self, out):
        handle = ctypes.c_void_p.from_address(out).value = (1 << 40) + len(self._handles)
        self._handles[handle] = {}

    def _SetStream_v2(self, handle, stream):
        self._handles[handle] = {"stream": self._machine.streams[stream]}  # The workspace is lost.

    def _SetWorkspace_v2(self, handle, address, nbytes):
        assert address % 256 == 0
        self._handles[handle]["workspace"] = address

    def _SetMathMode(self, handle, mode):
        assert handle in self._handles

    def _GemmStridedBatchedEx(self, handle, op_a, op_b, m, n, k, alpha, *rest):
        a, b, beta, c, (batch, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        stream = self._handles[handle]["stream"]
        assert "workspace" in self._handles[handle], "without one, cuBLAS allocates in a capture"
        stored = [(k, m) if op_a else (m, k), (n, k) if op_b else (k, n), (m, n)]
        if any(leading < max(rows, 1) for (_, _, leading, _), (rows, _) in zip((a, b, c), stored)):
            return INVALID_VALUE
        is_double, is_old = a[1] == 1, self._machine.capability < 80
        if (
            a[1] != b[1]
            or c[1] not in (a[1], 0)
            or (compute == 70) != is_double
            or (is_old and a[1] == 14)
        ):
            return NOT_SUPPORTED
        self.compute_types.add(compute)
        scalar = ctypes.c_double if is_double else ctypes.c_float
        alpha, beta = scalar.from_address(alpha).value, scalar.from_address(beta).value

        def matrices(operand, shape):
            address, code, leading, stride = operand
            size = np.dtype(DTYPES[code]).itemsize
            nbytes = ((batch - 1) * stride + (shape[1] - 1) * leading + shape[0]) * size
            memory = self._machine.bytes_at(address, nbytes)
            return np.ndarray(
                (batch, *shape), DTYPES[code], memory, 0, (stride * size, size, leading * size)
            )

        @np.errstate(all="ignore")
        def multiply():
            left, right, out = map(matrices, (a, b, c), stored)
            left, right = (x.swapaxes(1, 2) if op else x for x, op in ((left, op_a), (right, op_b)))
            product = alpha * left.astype("float64") @ right.astype("float64")
            out[...] = product + beta * out.astype("float64") if beta else product

        stream.enqueue("gemm", multiply)
