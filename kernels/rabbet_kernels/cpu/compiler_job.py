"""One run of the C compiler, at the lowest priority, that does not outlive this process."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rabbet_kernels.cpu.source import Source
from rabbet_kernels.cpu.toolchain import LIBRARY_SUFFIX, Toolchain
from rabbet_kernels.errors import DeviceError

# Its input ends only if this process is killed, or leaves by `os._exit`.
_JANITOR = 'read line; kill -s KILL -- "-$1"; command -p rm -rf -- "$0"'
_NICEST = 19


class CompilerJob:
    """Its processes are in groups of their own, which a terminal's Ctrl-C does not reach."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self._folder = Path(tempfile.mkdtemp(prefix="rabbet-"))
        self.library = self._folder / f"loops{LIBRARY_SUFFIX}"  # It lasts until `close`.
        self._messages = self._folder / "messages"
        self._compiler: subprocess.Popen[bytes] | None = None
        self._janitor: subprocess.Popen[bytes] | None = None

    def start(self, toolchain: Toolchain) -> None:
        text = self._folder / "loops.c"
        text.write_text("\n".join(source.text for source in self.sources), "utf-8")
        self._command = toolchain.arguments(self.sources[0].flags, self.library)
        options: dict[str, Any] = {"process_group": 0}
        if sys.platform == "win32":
            priority = subprocess.IDLE_PRIORITY_CLASS
            options = {"creationflags": priority | subprocess.CREATE_NO_WINDOW}
        options["env"] = os.environ | dict.fromkeys(("TMPDIR", "TMP"), str(self._folder))
        with text.open("rb") as source, self._messages.open("wb") as messages:
            options |= {"stdout": messages, "stderr": messages}
            self._compiler = subprocess.Popen(self._command, stdin=source, **options)
            if sys.platform != "win32":
                group = self._compiler.pid
                with contextlib.suppress(OSError):  # It has ended already.
                    os.setpriority(os.PRIO_PGRP, group, _NICEST)
                command = ["/bin/sh", "-c", _JANITOR, str(self._folder), str(group)]
                self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, **options)

    def wait(self) -> int:
        assert self._compiler
        return self._compiler.wait()

    def failure(self, status: int) -> DeviceError:
        reason = self._messages.read_text("utf-8", "replace").strip()[:2000]
        reason = reason or f"exit status {status}"
        return DeviceError(f"The C compiler `{self._command[0]}` failed ({reason}).")

    def close(self) -> None:
        """Stop the compiler if it still runs, and remove all its files."""
        if self._compiler and self._compiler.poll() is None:
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    command = ["taskkill", "/F", "/T", "/PID", str(self._compiler.pid)]
                    subprocess.run(command, capture_output=True)
                else:
                    os.killpg(self._compiler.pid, signal.SIGKILL)
            self._compiler.kill()
            self._compiler.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._janitor:
            self._janitor.kill()
            self._janitor.communicate()

    def disown(self) -> None:
        """For a forked child, since the job is its parent's."""
        for process in filter(None, (self._compiler, self._janitor)):
            process.returncode = 0
            if process.stdin:
                process.stdin.close()
