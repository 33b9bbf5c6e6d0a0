"""The CPU that a plan is made for."""

from typing import NamedTuple


class Target(NamedTuple):
    """All that the choice of kernels may depend on, besides the step itself."""

    vector_bytes: int
    vector_registers: int
    threads: int  # Shares out the work, and never changes the order of a sum.
    # Of one core. They decide the sizes of blocks, and never the order of a sum.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    @property
    def tile_vectors(self) -> int:
        """The width of the microkernel's tile, whose sums take most of the registers."""
        return self.vector_registers // 8
