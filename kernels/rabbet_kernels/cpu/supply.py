"""Where the machine code of a kernel comes from: a prebuilt library, the cache or the compiler."""

import ctypes
from collections.abc import Collection

from rabbet_kernels.cpu.cache import KernelCache, address_in
from rabbet_kernels.cpu.instruction_sets import quick_halves
from rabbet_kernels.cpu.launch import Kernel
from rabbet_kernels.cpu.machine import cache_bytes
from rabbet_kernels.cpu.prebuilt import load_prebuilt
from rabbet_kernels.cpu.program import RUNTIME
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.cpu.toolchain import Toolchain, cc_shapes_code
from rabbet_kernels.errors import DeviceError


def has_usable_library() -> bool:
    """Whether a `Supply` would need no compiler. If it is damaged, making one says so."""
    try:
        return not cc_shapes_code() and load_prebuilt() is not None
    except DeviceError:
        return False


class Supply:
    def __init__(self) -> None:
        self.prebuilt = None if cc_shapes_code() else load_prebuilt()
        self.toolchain = Toolchain(self.prebuilt.instruction_set if self.prebuilt else None)
        self.cache = KernelCache(self.toolchain)
        self._addresses: dict[Kernel, int] = {}  # In the prebuilt library.

    def target(self, threads: int) -> Target:
        assumed = Target(self.toolchain.vector_bytes, self.toolchain.vector_registers, threads)
        return assumed._replace(
            l1_bytes=cache_bytes(1) or assumed.l1_bytes,
            l2_bytes=cache_bytes(2) or assumed.l2_bytes,
            quick_halves=quick_halves(assumed.vector_bytes),
        )

    def functions(self, kernels: Collection[Kernel]) -> dict[Kernel, int]:
        """The address of each. It waits for the compiler if any is neither prebuilt nor cached."""
        found = {}
        if prebuilt := self.prebuilt:
            held = [kernel for kernel in kernels if prebuilt.holds(kernel.source)]
            for new in (kernel for kernel in held if kernel not in self._addresses):
                self._addresses[new] = address_in(prebuilt.library, prebuilt.symbol(new))
            found = {kernel: self._addresses[kernel] for kernel in held}
        others = [kernel for kernel in kernels if kernel not in found]
        # The runtime is needed next, so it may as well be compiled beside them.
        libraries = self.cache.load([*(k.source for k in others), *([] if prebuilt else [RUNTIME])])
        return found | {k: address_in(libraries[k.source], k.name) for k in others}

    @property
    def runtime(self) -> ctypes.CDLL:
        return self.prebuilt.library if self.prebuilt else self.cache.load([RUNTIME])[RUNTIME]

    def describe(self) -> dict[str, str]:
        library = "none, so the compiler builds every kernel"
        if self.prebuilt:
            dots = " with int8 dot products" if self.prebuilt.has_dots else ""
            library = f"{self.prebuilt.instruction_set.name}{dots}, {self.prebuilt.path}"
        return {
            "compiler": self.toolchain.version(),
            "cache": str(self.cache.folder or "none"),
            "library": library,
        }
