"""The immutable tensor: values that exist, or a stand-in for them inside a trace."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rabbet.core.errors import TracingError, locate, running_code
from rabbet.core.operators import Operators
from rabbet_kernels.common.device import Device, Storage, on_host
from rabbet_kernels.ir.dtypes import NAMES, Array, Shape

if TYPE_CHECKING:
    from rabbet.core.graph import Value
    from rabbet.core.trace import Trace


# Results this small stay on the host, and under tracing are computed at once if they can be. That
# keeps arithmetic on shapes cheap and concrete, without baking large arrays into a graph.
TINY = 16


class Spec(NamedTuple):
    """All that is known of a tensor before it is computed."""

    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


class Tensor(Operators):
    """An immutable array. Make one with `rabbet.tensor`."""

    _array: Storage | None = None
    _placed: tuple[Device, Storage] | None = None
    _trace: Trace | None = None
    _value: Value
    # What these integers were before a cast that may have hidden a bad one, if someone noted it.
    uncast: Tensor | None = None
    # Whether it stands for a Python number in a branch or loop, which may give it another dtype.
    is_number = False

    @staticmethod
    def holding(array: Storage) -> Tensor:
        """Wrap an array that nobody will change."""
        tensor = Tensor()
        tensor.shape, tensor.dtype, tensor._array = array.shape, NAMES[array.dtype], array
        return tensor

    @staticmethod
    def standing_for(value: Value, trace: Trace) -> Tensor:
        tensor = Tensor()
        tensor.shape, tensor.dtype = value.shape, value.dtype
        tensor._value, tensor._trace = value, trace
        return tensor

    def __rabbet_tensor__(self) -> Tensor:
        return self

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def is_traced(self) -> bool:
        return self._trace is not None

    @property
    def storage(self) -> Storage:
        """The values themselves, wherever they are. They must not be changed."""
        return self._guess(self.misuse()) if self._array is None else self._array

    @property
    def array(self) -> Array:
        """The values on the host. They must not be changed."""
        return on_host(self.storage)

    def values_for(self, op: str) -> Array:
        """The values, for an op whose result's shape depends on them."""
        if self._trace is not None and self._trace.is_open:
            refusal = TracingError(
                f"{locate(op)} cannot be traced: the shape of its result depends on the values "
                f"of a tensor ({self.spec}), and a compiled step's shapes are fixed."
            )
            return self._guess(refusal)
        return self.array

    def _guess(self, refusal: TracingError) -> Array:
        values = self._trace.guess(self) if self._trace and self._trace.is_open else None
        if values is None:
            raise refusal
        return values

    @property
    def device(self) -> str:
        """Where the values are now: "cpu" or "gpu:N"."""
        return self.storage.device

    def storage_on(self, device: Device) -> Storage:
        """The values on `device`. A copy made for that is kept, so that they travel only once."""
        if self._placed is None or self._placed[0] is not device:
            self._placed = device, device.place(self.storage)
        return self._placed[1]

    def __reduce__(self) -> tuple[Any, tuple[Array]]:
        return Tensor.holding, (self.array,)  # A pickle must open without a GPU.

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.storage.__dlpack_device__()

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("Tensors are immutable, so only a copy of one can be handed over.")
        storage = self.leaving().storage
        return (storage.copy() if isinstance(storage, np.ndarray) else storage).__dlpack__(
            **options
        )

    def misuse(self) -> TracingError:
        if self._trace is not None and self._trace.is_open:
            return TracingError(
                f"{running_code()} needs the value of a tensor ({self.spec}) that is being "
                "traced, and has none yet. Use `cond` or `where` in place of `if`, and tensor ops "
                "in place of NumPy, `int` and `float`."
            )
        return TracingError(
            f"A traced tensor ({self.spec}) was used after its trace had ended. Return it from the "
            "compiled function, branch or loop that made it, or assign it to a variable."
        )

    def __repr__(self) -> str:
        if self._array is None:
            return f"Tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(self.array, separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype})"
