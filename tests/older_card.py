"""Has a real GPU run the kernels of an older one, whose PTX the driver translates."""

import dataclasses

from emulation.fake_cupy import CARDS
from rabbet_kernels.cuda import driver
from rabbet_kernels.cuda.card import Card


def pose_as(capability, patch):
    """NVIDIA's libraries still see the real card, and so do the processes that tests start."""
    from cupy.cuda import compiler

    def older(*facts, **more):
        real = Card(*facts, **more)
        return dataclasses.replace(
            real,
            capability=capability,
            shared_bytes=min(CARDS[capability][1], real.shared_bytes),
            use_tf32=real.use_tf32 and capability >= 80,
            has_wgmma=False,
        )

    patch.setattr(driver, "Card", older)
    patch.setattr(compiler, "_use_ptx", True)  # CuPy has no option for either.
    patch.setattr(compiler, "_get_arch", lambda: str(capability))
