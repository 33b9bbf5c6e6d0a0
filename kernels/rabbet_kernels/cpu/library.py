"""Hand-written C kernels, and the declarations that Python puts around them."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from rabbet_kernels.common.structs import Struct, declare, define
from rabbet_kernels.cpu.launch import Kernel, Launch
from rabbet_kernels.cpu.source import Source
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.ir.dtypes import HALVES, compute_dtype
from rabbet_kernels.ir.memory import View
from rabbet_kernels.ir.plan import Call

C_FLOATS = "float32", "float64"
C_TYPES = {
    "float32": "float",
    "float64": "double",
    **{f"int{bits}": f"__INT{bits}_TYPE__" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"__UINT{bits}_TYPE__" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True, eq=False)
class Library:
    """Files of c/ that are compiled as one, for a target and an element type `T`."""

    files: tuple[str, ...]
    kernels: Mapping[str, type[Struct]]  # Each one's arguments.
    constants: Mapping[str, int] = field(default_factory=dict)
    # Each `T` that it is launched with, and prebuilt for. For a half, see c/stored.h.
    dtypes: Collection[str] = ("float32",)
    contracts: bool = True  # Whether the compiler may fuse a multiplication with an addition.
    uses_dots: bool = False  # As `Source` has it.
    generated: str = ""  # C text that follows the files.

    def launch(
        self,
        target: Target,
        name: str,
        dtype: str,
        reads: tuple[View, ...],
        writes: tuple[View, ...],
        args: Struct,
        tasks: int = 1,
        checks: Call | None = None,
        result_columns: int = 0,
    ) -> Launch:
        if type(args) is not self.kernels[name]:
            raise TypeError(
                f"{name} takes {self.kernels[name].__name__}, not {type(args).__name__}."
            )
        kernel = Kernel(library_source(self, target, dtype), name)
        return Launch(
            reads, writes, kernel, args.words(), tasks, result_columns, struct=args, checks=checks
        )


def target_macros(target: Target) -> list[str]:
    """The only lines of a library's source that depend on the target."""
    sizes = {"VECTOR_BYTES": target.vector_bytes, "TILE_VECTORS": target.tile_vectors}
    return define({**sizes, "PANEL_BYTES": target.panel_bytes})


@functools.cache
def library_source(library: Library, target: Target, dtype: str) -> Source:
    if dtype not in library.dtypes:
        raise TypeError(f"{library.files[0]} is not built for {dtype}.")
    lines = [
        *target_macros(target),
        *define({"T": C_TYPES[compute_dtype(dtype)], **library.constants}),
        *define({"HALF": dtype} if dtype in HALVES else {}),
        '#include "kernel.h"',
        *declare(library.kernels.values()),
        *(f'#include "{file}"' for file in library.files),
        *library.generated.splitlines(),
        # A kernel that takes another struct conflicts with this declaration.
        *(f"TASK({name}, {args.__name__});" for name, args in library.kernels.items()),
    ]
    flags = (f"-ffp-contract={'fast' if library.contracts else 'off'}",)
    return Source("\n".join(lines), flags, uses_dots=library.uses_dots)
