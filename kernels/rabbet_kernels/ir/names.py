"""Short names for buffers and views, so that a plan prints the same on every run."""

import collections
from collections.abc import Mapping

from rabbet_kernels.ir.memory import Buffer, Cursor, View


class Names:
    """Buffers that have no given name are numbered as they come up."""

    def __init__(self, given: Mapping[Buffer, str]) -> None:
        self._names = dict(given)
        self._counts = collections.Counter[str]()

    def buffer(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            kind = "temp" if buffer.constant is None else "constant"
            kind = "cursor" if isinstance(buffer, Cursor) else kind
            self._names[buffer] = f"{kind}{self._counts[kind]}"
            self._counts[kind] += 1
        return self._names[buffer]

    def view(self, view: View) -> str:
        """With strides and offset, unless they are the plain ones."""
        constant = view.buffer.constant
        if constant is not None and constant.size == 1:
            return f"{view.dtype}({constant.reshape(())!s})"
        text = f"{self.buffer(view.buffer)}: {view.dtype}{list(view.shape)}"
        text += "" if view.is_contiguous else f" strides {list(view.strides)}"
        return f"{text} from {view.offset}" if view.offset else text

    def placements(self) -> list[str]:
        """Where the buffers that have come up lie, of those that have been placed."""
        return [
            f"{name} lies at {self.buffer(buffer.base[0])} + {buffer.base[1]}"
            for buffer, name in list(self._names.items())
            if buffer.base is not None
        ]
