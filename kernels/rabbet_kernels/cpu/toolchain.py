"""The C compiler, and the vectors that it builds for."""

import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rabbet_kernels.common.forks import fork_safe_lock
from rabbet_kernels.common.naming import digest
from rabbet_kernels.cpu.machine import cache_bytes
from rabbet_kernels.cpu.target import Target
from rabbet_kernels.errors import DeviceError

SOURCES = Path(__file__).parent / "c"
_FLAGS = (
    *("-std=gnu11", "-O2", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-w"),
    # Neither changes a value. They let sqrt and floor become single vector instructions.
    *("-fno-math-errno", "-fno-trapping-math"),
)
_ADVICE = (
    "Install GCC or Clang (Debian and Ubuntu: `apt install build-essential`; macOS: "
    "`xcode-select --install`), or name one in the CC variable."
)
# Held while compilers run. A child forked meanwhile would keep their pipes open, and hang them.
compiler_lock = fork_safe_lock(delays_forks=True)


class Toolchain:
    """The compiler that `CC` names. `CC` may hold flags, and a `-march` there wins."""

    def __init__(self) -> None:
        program, *own_flags = shlex.split(os.environ.get("CC", "").strip() or "cc")
        is_arm = platform.machine().lower() in ("arm64", "aarch64")
        target = ["-mcpu=native"] if is_arm else ["-march=native"]
        if any(flag.startswith(("-march=", "-mcpu=")) for flag in own_flags):
            target = []  # A cross compiler refuses "native".
        self.command = [program, *_FLAGS, *target, *own_flags]

        with compiler_lock:
            macros = self.run(["-dM", "-E"], source="")
        if "__GNUC__" not in macros:  # Clang defines it too.
            raise DeviceError(f"`{program}` lacks GCC's vector extensions. {_ADVICE}")
        self._vector_bytes = 64 if "__AVX512F__" in macros else 32 if "__AVX2__" in macros else 16
        self._vector_registers = 32 if is_arm or self._vector_bytes == 64 else 16
        self.command.append(f"-I{SOURCES}")
        if self._vector_bytes == 64:
            self.command.append("-mprefer-vector-width=512")

        # The macros name the compiler's version and every CPU feature that it will use.
        facts = [*self.command, *sorted(macros.splitlines())]
        facts += [path.read_text("utf-8") for path in sorted(SOURCES.glob("*.[ch]"))]
        self.fingerprint = digest("\n".join(facts).encode())

    def target(self, threads: int) -> Target:
        assumed = Target(self._vector_bytes, self._vector_registers, threads)
        return assumed._replace(
            l1_bytes=cache_bytes(1) or assumed.l1_bytes, l2_bytes=cache_bytes(2) or assumed.l2_bytes
        )

    def run(self, flags: Sequence[str], source: str) -> str:
        command = [*self.command, "-x", "c", "-", *flags]
        try:
            done = subprocess.run(
                command, input=source, capture_output=True, encoding="utf-8", errors="replace"
            )
        except OSError as error:
            raise DeviceError(f"No C compiler could be started ({error}). {_ADVICE}") from None
        if done.returncode:
            reason = done.stderr.strip()[:2000] or f"exit status {done.returncode}"
            raise DeviceError(f"The C compiler `{command[0]}` failed ({reason}). {_ADVICE}")
        return done.stdout
