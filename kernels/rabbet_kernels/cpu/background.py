"""Compiles loops in the background, while the interpreter runs them."""

import atexit
import contextlib
import ctypes
import heapq
import threading
import warnings
from collections.abc import Collection, Mapping

from rabbet_kernels.common.forks import at_fork, fork_safe_lock
from rabbet_kernels.cpu.cache import KernelCache
from rabbet_kernels.cpu.compiler_job import CompilerJob
from rabbet_kernels.cpu.source import Source
from rabbet_kernels.cpu.toolchain import Toolchain
from rabbet_kernels.errors import DeviceError

# In elements times bytes of bytecode. Interpreting so much loses 20 to 40 ms. A compiler then
# starts, on the time that the steps leave idle.
WORTH_COMPILING = 2 * 10**11
_PLANS_WORTH_COMPILING = 6
_LOOPS_PER_JOB = 64
# A compiler takes as long over a loop on one number as over any other. Such loops are most of a
# step's, and wait until they have done enough work of their own.
_WORK_LEFT_OUT = 0.02


def _heaviest(works: Mapping[Source, int]) -> list[Source]:
    chosen, left = list[Source](), (total := sum(works.values()))
    for source in heapq.nlargest(_LOOPS_PER_JOB, works, works.__getitem__):
        if left >= _WORK_LEFT_OUT * total:
            chosen.append(source)
            left -= works[source]
    return chosen


class Background:
    """Whenever the interpreter has done enough `work`, a compiler takes the loops that do most."""

    def __init__(self, toolchain: Toolchain, cache: KernelCache, runtime: ctypes.CDLL) -> None:
        self.news = 0  # It changes whenever `request` may give another answer.
        self.work = 0  # Programs add to it, and a request that finds enough clears it.
        self._plans = 0
        self._toolchain, self._cache = toolchain, cache
        self._lent_cores = ctypes.c_int.in_dll(runtime, "lent_cores")
        self._has_stopped = not toolchain.is_present
        self._waiting: dict[Source, int] = {}  # With the work of each.
        self._job: CompilerJob | None = None
        # Never held while a compiler is waited for.
        self._lock = fork_safe_lock(delays_forks=True)
        at_fork(after_in_child=self._start_afresh)
        atexit.register(self._stop)

    def note_new_plan(self) -> None:
        """While Python makes one plan after another, the other cores are free for a compiler."""
        self._plans += 1
        if self._plans % _PLANS_WORTH_COMPILING == 0:
            self.work += WORTH_COMPILING

    def request(self, loops: Mapping[Source, int], is_urgent: bool) -> dict[Source, ctypes.CDLL]:
        """Those of `loops` that are compiled. The others will be, in the order of their work.

        If that `is_urgent`, the steps do without a core until the compiler is done.
        """
        ready = {}
        with self._lock:
            for source, work in loops.items():
                if source not in self._waiting and (library := self._cache.stored(source)):
                    ready[source] = library
                else:
                    self._waiting[source] = max(work, self._waiting.get(source, 0))
            if is_due := self.work >= WORTH_COMPILING:
                self.work = 0
            if is_due and not self._job and not self._has_stopped:
                try:
                    self._start_job()
                except OSError as error:
                    self._give_up(error)
            if is_urgent and self._job and not ready:
                self._lent_cores.value = 1
        return ready

    def finish(self, loops: Collection[Source]) -> None:
        """Compiles these and all that wait, on every core, so that no compiler runs afterwards."""
        try:
            with self._lock:
                wanted, self._waiting = [*loops, *self._waiting], {}
                self._close_job()  # At its priority, it might keep a busy machine waiting.
            if not self._has_stopped:
                self._cache.load(wanted)
        except DeviceError as error:
            self._give_up(error)
        finally:
            self.news += 1

    def _start_job(self) -> None:
        """The caller waits for this, since a new process shares all open files for a moment. So
        it could keep the lock of an HDF5 file that the caller went on to write and close."""
        if stored := [*filter(self._cache.stored, self._waiting)]:  # By another process.
            self._announce(stored)
        if not self._waiting:
            return
        # A RuntimeError means that Python is exiting, or out of threads.
        with contextlib.suppress(RuntimeError), contextlib.ExitStack() as on_failure:
            on_failure.callback(self._close_job)
            job = self._job = CompilerJob(_heaviest(self._waiting))
            job.start(self._toolchain)
            threading.Thread(None, self._wait_for, "rabbet-compiler", [job], daemon=True).start()
            on_failure.pop_all()

    def _wait_for(self, job: CompilerJob) -> None:
        try:
            self._take_result(job, job.wait())
        except (DeviceError, OSError) as error:
            self._give_up(error)
        finally:
            with self._lock:
                if job is self._job:
                    self._close_job()

    def _take_result(self, job: CompilerJob, status: int) -> None:
        with self._lock:
            if job is not self._job:  # It was stopped.
                return
            if status:
                raise job.failure(status)
            self._cache.add(job.library, job.sources)
            self._announce(job.sources)
            self.work = 0  # Most of it was theirs.

    def _announce(self, sources: Collection[Source]) -> None:
        for source in sources:
            self._waiting.pop(source, None)
        self.news += 1

    def _close_job(self) -> None:
        self._lent_cores.value = 0
        if self._job:
            self._job.close()
        self._job = None

    def _stop(self) -> None:
        with self._lock:
            self._has_stopped = True
            self._close_job()

    def _give_up(self, error: Exception) -> None:
        with self._lock:  # So whoever finds it stopped has been warned, even if Python then exits.
            is_first = not self._has_stopped
            self._stop()
            if is_first:
                message = "Rabbet will go on interpreting its loops, which is a little slower."
                warnings.warn(f"{message} {error}", stacklevel=1)

    def _start_afresh(self) -> None:
        """A forked child asks again for the loops of those programs that it runs."""
        if self._job:
            self._job.disown()
        self._job, self._waiting, self._lent_cores.value = None, {}, 0
        self.news += 1
