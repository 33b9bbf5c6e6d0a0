"""A convolution, or a gradient of one, as a call of cuDNN."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rabbet_kernels.cuda import cudnn_api
from rabbet_kernels.cuda.calls import LibraryCall
from rabbet_kernels.cuda.cudnn_api import CONSTANTS, Api, CudnnError, Descriptor, Scope
from rabbet_kernels.cuda.driver import Driver
from rabbet_kernels.ir.dtypes import Shape
from rabbet_kernels.ir.memory import row_major_strides
from rabbet_kernels.ir.window import Window

DTYPES = {"float32": "DATA_FLOAT", "float16": "DATA_HALF", "bfloat16": "DATA_BFLOAT16"}
MAX_WORKSPACE_BYTES = 1 << 28
_MAX_CANDIDATES = 64

# For each primitive: its descriptor, how its attributes' names start, and its operands and result.
_OPERATIONS = {
    "conv": ("FORWARD", "FORWARD", ("x", "w", "y")),
    "conv_input_grad": ("BACKWARD_DATA", "BWD_DATA", ("dy", "w", "dx")),
    "conv_kernel_grad": ("BACKWARD_FILTER", "BWD_FILTER", ("x", "dy", "dw")),
}
# The last two round far more than a direct sum, and spread a NaN beyond its windows.
_UNWANTED_NOTES = (
    "NONDETERMINISTIC",
    "DOWN_CONVERT_INPUTS",
    "REDUCED_PRECISION_REDUCTION",
    "FFT",
    "WINOGRAD",
)


class Problem(NamedTuple):
    """Contiguous, channels-last arrays. The kernel is (filters, *size, channels per group)."""

    op: str
    dtype: str
    window: Window  # Of two or three axes, with even pads.
    groups: int
    shapes: tuple[Shape, ...]  # Of the primitive's operands and its result.
    alignments: tuple[int, ...]


class Engine(NamedTuple):
    execution_plan: Descriptor
    workspace_bytes: int


@dataclass(eq=False)
class Convolution(LibraryCall):
    """`writes` are the result and the workspace."""

    engine: Engine

    def queue(self, driver: Driver, addresses: Sequence[int]) -> None:
        cudnn = driver.handle(start)
        assert cudnn is not None
        cudnn.execute(self.engine, addresses)


def _channels_second(numbers: Shape) -> Shape:
    return (numbers[0], numbers[-1], *numbers[1:-1])


def _operation(scope: Scope, problem: Problem) -> Descriptor:
    kind, prefix, roles = _OPERATIONS[problem.op]
    tensors = {
        role: scope.describe(
            "TENSOR",
            data_type=CONSTANTS[DTYPES[problem.dtype]],
            dimensions=_channels_second(shape),
            strides=_channels_second(row_major_strides(shape)),
            unique_id=i + 1,
            byte_alignment=alignment,
        )
        for i, (role, shape, alignment) in enumerate(zip(roles, problem.shapes, problem.alignments))
    }
    convolution = scope.describe(
        "CONVOLUTION",
        comp_type=CONSTANTS["DATA_FLOAT"],
        conv_mode=CONSTANTS["CROSS_CORRELATION"],
        spatial_dims=len(problem.window),
        dilations=[span.dilation for span in problem.window],
        filter_strides=[span.stride for span in problem.window],
        pre_paddings=[span.low for span in problem.window],
        post_paddings=[span.high for span in problem.window],
    )
    kind, prefix = (f"OPERATION_CONVOLUTION_{name}" for name in (kind, prefix))
    return scope.describe(kind, prefix, conv_desc=convolution, alpha=1, beta=0, **tensors)


class Cudnn:
    """A handle of Rabbet's own, on one stream. The caller makes its device current."""

    def __init__(self, api: Api, driver: Driver) -> None:
        self._api, self._use_tf32 = api, driver.card.use_tf32
        self._handle = api.create("cudnnCreate")
        api.call("cudnnSetStream", self._handle, driver.stream_address)
        self._engines: dict[Problem, Engine | None] = {}

    def engine_for(self, problem: Problem) -> Engine | None:
        if problem not in self._engines:
            with Scope(self._api) as scope:
                self._engines[problem] = self._choose(scope, problem)
        return self._engines[problem]

    def _choose(self, scope: Scope, problem: Problem) -> Engine | None:
        """The first that will do, in the order of cuDNN's heuristics. Nothing is timed, so the
        choice is the same in every run."""
        for config in self._candidates(scope, problem):
            with contextlib.suppress(CudnnError):  # Not all of them can do this very problem.
                (engine,) = scope.inner(config, "ENGINECFG_ENGINE", "ENGINE")
                if not self._will_do(engine.get("ENGINE_NUMERICAL_NOTE"), problem):
                    continue
                plan = scope.describe("EXECUTION_PLAN", handle=self._handle, engine_config=config)
                (nbytes,) = plan.get("EXECUTION_PLAN_WORKSPACE_SIZE", [0])
                if nbytes <= MAX_WORKSPACE_BYTES:
                    scope.keep(config, plan)
                    return Engine(plan, nbytes)
        return None

    def _will_do(self, notes: Sequence[int], problem: Problem) -> bool:
        if any(CONSTANTS[f"NUMERICAL_NOTE_{name}"] in notes for name in _UNWANTED_NOTES):
            return False
        uses_tensor_cores = CONSTANTS["NUMERICAL_NOTE_TENSOR_CORE"] in notes
        if problem.dtype == "float32" and not self._use_tf32:
            return not uses_tensor_cores
        # Unfold would use them, but makes poor products of small groups.
        return uses_tensor_cores or problem.groups > 1

    def _candidates(self, scope: Scope, problem: Problem) -> list[Descriptor]:
        try:
            operation = _operation(scope, problem)
            graph = scope.describe("OPERATIONGRAPH", handle=self._handle, ops=operation)
            mode = CONSTANTS["HEUR_MODE_A"]
            advice = scope.describe("ENGINEHEUR", operation_graph=graph, mode=mode)
            return scope.inner(advice, "ENGINEHEUR_RESULTS", "ENGINECFG", _MAX_CANDIDATES)
        except CudnnError:
            return []

    def execute(self, engine: Engine, addresses: Sequence[int]) -> None:
        *operands, workspace = addresses
        ids = range(1, len(operands) + 1)
        with Scope(self._api) as scope:
            pack = scope.describe(
                "VARIANT_PACK", unique_ids=ids, data_pointers=operands, workspace=workspace
            )
            plan = engine.execution_plan
            self._api.call("cudnnBackendExecute", self._handle, plan.address, pack.address)


def start(driver: Driver) -> Cudnn | None:
    """None if there is no cuDNN that works with this GPU."""
    if (library := cudnn_api.load_library()) is None:
        return None
    try:
        return Cudnn(Api(library), driver)
    except CudnnError:
        return None
