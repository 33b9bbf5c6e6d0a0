"""The part of cuDNN's graph API that Rabbet uses, with its numbers typed anew from the header.

Its heuristics put first the engines that Rabbet must pass over, and running one of those fails.
Like the real library it has no engine for some problems: see `_has_engines`.
"""

import ctypes
import itertools
import types

import ml_dtypes
import numpy as np

from emulation.fake_cublas import _Function

BAD_PARAM, NOT_FINALIZED, SHAPE_MISMATCH, NOT_SUPPORTED = 2000, 2004, 2008, 3000
DTYPES = {0: np.float32, 2: np.float16, 9: ml_dtypes.bfloat16}
POINTER, NUMBER, DESCRIPTOR = ctypes.c_void_p, ctypes.c_int64, 15
C_TYPES = {0: POINTER, 3: NUMBER, 4: ctypes.c_float, 6: POINTER, DESCRIPTOR: POINTER}
FORWARD, FILTER_GRADIENT, DATA_GRADIENT, HEURISTICS, PLAN = 10, 11, 12, 4, 5
OPERATIONS = {FORWARD: 700, DATA_GRADIENT: 706, FILTER_GRADIENT: 712}
ATTRIBUTES = {
    **dict(enumerate(["compute", "mode", "dilations", "strides", "after", "before", "rank"], 100)),
    **{200: "mode", 201: "graph", 202: "results", 300: "engine"},
    **{400: "handle", 401: "config", 402: "workspace", 800: "handle", 801: "operations"},
    **{
        code: name
        for first in OPERATIONS.values()
        for code, name in enumerate(["alpha", "beta", "convolution", "w", "x", "y"], first)
    },
    **{900: "alignment", 901: "dtype", 902: "shape", 903: "strides", 906: "id"},
    **{1000: "ids", 1001: "pointers", 1003: "workspace", 1303: "notes"},
}
TENSOR_CORE, DOWN_CONVERT, REDUCED_PRECISION, FFT, NONDETERMINISTIC, WINOGRAD = range(6)
UNWANTED = (DOWN_CONVERT, REDUCED_PRECISION, FFT, NONDETERMINISTIC, WINOGRAD)
# The numerical notes of each engine and its workspace, which is None if it cannot be planned.
ENGINES = [
    *(([TENSOR_CORE, note], 0) for note in UNWANTED),
    *((notes, nbytes) for notes in ([], [TENSOR_CORE]) for nbytes in (None, 1 << 40)),
    ([], 0),
    ([TENSOR_CORE], 1000),
]


def _operands(operation):
    return operation.x[0], operation.w[0], operation.y[0]


def _has_matching_shapes(operation):
    (x, w, y), c = (t.shape for t in _operands(operation)), operation.convolution[0]
    axes = zip(x[2:], w[2:], c.before, c.after, c.strides, c.dilations, strict=True)
    sizes = [(n + low + high - (k - 1) * d - 1) // s + 1 for n, k, low, high, s, d in axes]
    return y == [x[0], w[0], *sizes] and x[1] % w[1] == 0 and c.rank[0] == len(sizes) > 1


def _has_engines(operation):
    """An arbitrary rule, by which the tests reach each way of convolving."""
    return operation.w[0].shape[0] % 2 == 0


@np.errstate(all="ignore")
def _convolve(kind, c, x, w, y):
    """Channels are second. Each tap is a product of the padded input with one matrix a group."""
    groups, pads = x.shape[1] // w.shape[1], [(0, 0), (0, 0), *zip(c.before, c.after)]
    padded, weights, outputs = (a.astype("float64") for a in (np.pad(x, pads), w, y))
    {FORWARD: outputs, DATA_GRADIENT: padded, FILTER_GRADIENT: weights}[kind].fill(0)
    for g, tap in itertools.product(range(groups), np.ndindex(*w.shape[2:])):
        axes = zip(tap, c.dilations, c.strides, y.shape[2:])
        cells = [slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes]
        own, filters = (slice(g * n, (g + 1) * n) for n in (w.shape[1], len(w) // groups))
        a, b, out = padded[:, own, *cells], weights[filters, :, *tap], outputs[:, filters]
        if kind == FORWARD:
            out += np.einsum("nc...,kc->nk...", a, b)
        elif kind == DATA_GRADIENT:
            a += np.einsum("nk...,kc->nc...", out, b)
        else:
            b += np.tensordot(out, a, [[0, *range(2, a.ndim)]] * 2)
    inside = padded[tuple(slice(low, low + n) for (low, _), n in zip(pads, x.shape))]
    target, result = {FORWARD: (y, outputs), DATA_GRADIENT: (x, inside)}.get(kind, (w, weights))
    target[...] = result


class FakeCudnn:
    def __init__(self, machine):
        self._machine, self._streams, self._numbers = machine, {}, itertools.count(1 << 42)
        self.descriptors, self.notes_seen = {}, set()
        names = ["Create", "SetStream", "BackendFinalize", "BackendExecute"]
        names += [f"Backend{verb}Descriptor" for verb in ("Create", "Destroy")]
        for name in (*names, "BackendSetAttribute", "BackendGetAttribute"):
            setattr(self, f"cudnn{name}", _Function(getattr(self, f"_{name}")))

    def _Create(self, out):
        POINTER.from_address(out).value = next(self._numbers)

    def _SetStream(self, handle, stream):
        self._streams[handle] = self._machine.streams[stream]

    def _BackendCreateDescriptor(self, kind, out):
        address = POINTER.from_address(out).value = next(self._numbers)
        self.descriptors[address] = types.SimpleNamespace(kind=kind, is_final=False)

    def _BackendDestroyDescriptor(self, address):
        del self.descriptors[address]

    def _BackendSetAttribute(self, address, attribute, kind, count, array):
        values = list((C_TYPES.get(kind, ctypes.c_int) * count).from_address(array))
        if kind == DESCRIPTOR:
            values = [self.descriptors[inner] for inner in values]
            if not all(inner.is_final for inner in values):
                return NOT_FINALIZED
        setattr(self.descriptors[address], ATTRIBUTES[attribute], values)

    def _BackendGetAttribute(self, address, attribute, kind, most, count, array):
        values = getattr(self.descriptors[address], ATTRIBUTES[attribute])[:most]
        places = (C_TYPES.get(kind, ctypes.c_int) * most).from_address(array)
        NUMBER.from_address(count).value = len(values)
        for i, value in enumerate(values):
            if kind == DESCRIPTOR:
                vars(self.descriptors[places[i]]).update(vars(value), is_final=True)
            else:
                places[i] = value

    def _BackendFinalize(self, address):
        descriptor = self.descriptors[address]
        if descriptor.kind in OPERATIONS and not _has_matching_shapes(descriptor):
            return SHAPE_MISMATCH
        if descriptor.kind == HEURISTICS:
            (operation,) = descriptor.graph[0].operations
            descriptor.results = [
                types.SimpleNamespace(
                    operation=operation, nbytes=nbytes, engine=[types.SimpleNamespace(notes=notes)]
                )
                for notes, nbytes in (ENGINES if _has_engines(operation) else [])
            ]
        if descriptor.kind == PLAN:
            self._streams[descriptor.handle[0]].refuse_in_capture("planning")
            descriptor.workspace = [descriptor.config[0].nbytes]
            if descriptor.workspace == [None]:
                return NOT_SUPPORTED
        descriptor.is_final = True

    def _BackendExecute(self, handle, plan, pack):
        (config,), pack = self.descriptors[plan].config, self.descriptors[pack]
        operation, notes = config.operation, config.engine[0].notes
        (convolution,), tensors = operation.convolution, _operands(operation)
        assert not set(notes) & set(UNWANTED) and (operation.alpha, operation.beta) == ([1], [0])
        assert convolution.compute == [0] and convolution.mode == [1]
        assert convolution.before == convolution.after, "The real library may get these wrong."
        addresses = [pack.pointers[pack.ids.index(tensor.id[0])] for tensor in tensors]
        if any(address % tensor.alignment[0] for address, tensor in zip(addresses, tensors)):
            return BAD_PARAM
        self.notes_seen.update(notes)
        workspace = pack.workspace[0]

        def array(address, tensor):
            dtype = np.dtype(DTYPES[tensor.dtype[0]])
            memory = self._machine.bytes_at(address, int(np.prod(tensor.shape)) * dtype.itemsize)
            strides = [stride * dtype.itemsize for stride in tensor.strides]
            return np.ndarray(tensor.shape, dtype, memory, 0, strides)

        def run():
            if config.nbytes:
                self._machine.bytes_at(workspace, config.nbytes)[:] = 0xFF
            _convolve(operation.kind, convolution, *map(array, addresses, tensors))

        self._streams[handle].enqueue("convolution", run)
