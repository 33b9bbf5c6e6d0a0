"""The CPU that a plan is made for."""

from typing import NamedTuple

# In a cache line, and in the widest vector. Tasks that share a row meet at a multiple of it.
LINE_FLOATS = 16


class Target(NamedTuple):
    """All that the choice of kernels may depend on, besides the step itself."""

    vector_bytes: int
    vector_registers: int
    threads: int  # Shares out the work, and never changes the order of a sum.
    # Of one core. They decide the sizes of blocks, and never the order of a sum.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    # Unless 0, the width of a panel of prepared weights, in place of the tile's. It is that of a
    # tile or of one vector. Targets that have the same can share their prepared weights, and a CPU
    # whose vectors are no wider can prepare them.
    shared_panel_bytes: int = 0
    quick_halves: tuple[str, ...] = ()  # Those that it multiplies in pairs, faster than float32.

    @property
    def tile_vectors(self) -> int:
        """The width of the microkernel's tile, whose sums take most of the registers."""
        return self.vector_registers // 8

    @property
    def panel_bytes(self) -> int:
        return self.shared_panel_bytes or self.tile_vectors * self.vector_bytes
