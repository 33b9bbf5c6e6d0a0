"""The processes of an MPI job, and how they stay in step.

Before any data moves, the ranks vote: each says what it has come to do. A rank that has failed or
is ending says so instead. Unless all say the same, all raise, so none is left waiting.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rabbet_kernels.ir.dtypes import Array, Shape

_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_PATIENCE = 0.05  # Seconds for which a rank polls for a vote, before it naps between polls.
MAX_MESSAGE_BYTES = 1 << 30  # Open MPI counts in 32 bits, so more travels in pieces.
_LEAVING = "the end of its program"


class Proposal(Exception):
    """Asks all ranks to drop what they are doing and start again on new terms. Each then gets a
    `Proposal` with the arguments of all that were raised."""


class _Ballot(NamedTuple):
    purpose: str
    error: Exception | None = None
    is_echo: bool = False  # The rank was only repeating another's work, and so its error too.


def launched_ranks() -> int:
    """How many processes the launcher says that it has started."""
    return next((int(os.environ[name]) for name in _LAUNCHER_SIZES if os.environ.get(name)), 1)


def _for_other_ranks(error: Exception, rank: int) -> Exception:
    if isinstance(error, Proposal):
        return error
    try:
        copy: Exception = pickle.loads(pickle.dumps(type(error)(f"On rank {rank}: {error}")))
    except Exception:  # Its class is local, or takes other arguments.
        return RuntimeError(f"On rank {rank}: {error!r}")
    return copy


class Group:
    def __init__(self) -> None:
        try:
            self._mpi: Any = importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:  # The latter, if it finds no MPI library.
            raise ImportError(
                "Running on several processes needs mpi4py and an MPI. Install Rabbet's extra, "
                f"`keras-rabbet[mpi]`, and MPICH or Open MPI. ({error})"
            ) from None
        self._world = self._mpi.COMM_WORLD.Dup()  # Apart from the program's own messages.
        self.rank: int = self._world.rank
        self.size: int = self._world.size
        if self.size == 1 < launched_ranks():
            raise RuntimeError(
                f"{launched_ranks()} processes were launched, but MPI sees only this one. Use the "
                "mpiexec of the MPI that mpi4py loads, or give srun the matching `--mpi` option."
            )
        self.bytes_sent = 0  # Of the tensors that this rank has put into collectives.
        self._verdict: Exception | None = None
        self._report_uncaught, sys.excepthook = sys.excepthook, self._abort
        atexit.register(self._leave)

    def _abort(self, *exception: Any) -> None:
        self._report_uncaught(*exception)
        if self.size > 1:
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.2)  # A launcher drops the output that it has not yet passed on.
            self._world.Abort(1)

    def _leave(self) -> None:
        while not self._mpi.Is_finalized():
            with contextlib.suppress(Exception):
                return self.vote(_LEAVING)

    def _wait(self, request: Any, patience: float = float("inf")) -> None:
        """MPI's own wait holds on to its core, which a late rank may need, and ignores Ctrl-C."""
        start = time.monotonic()
        while not request.Test():
            if time.monotonic() - start < patience:
                os.sched_yield()
            else:
                time.sleep(1e-4)

    def vote(self, purpose: str) -> None:
        """Return once every rank has come with the same purpose, or else raise on all."""
        self._cast(_Ballot(purpose))

    def _cast(self, ballot: _Ballot) -> None:
        code = 0 if ballot.error else 1 + zlib.crc32(ballot.purpose.encode())
        bounds = np.array([code, -code])
        self._wait(self._world.Iallreduce(self._mpi.IN_PLACE, bounds, self._mpi.MAX), _PATIENCE)
        if not bounds[0] == -bounds[1] != 0:
            self._verdict = _judge(self._share(pickle.dumps(ballot)))
            raise self._verdict

    @contextlib.contextmanager
    def sharing_errors(self, is_echo: bool = False) -> Iterator[None]:
        """An error in the block is raised on all ranks, at their next vote, and names this one."""
        self._verdict = None
        try:
            yield
        except Exception as error:
            if self._verdict is not None:  # All have it already, though Keras may have reworded it.
                raise self._verdict from None
            self._cast(_Ballot("", _for_other_ranks(error, self.rank), is_echo))

    def exchange(self, purpose: str, value: Any) -> list[Any]:
        """Every rank's Python value, in order."""
        pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.vote(purpose)
        return self._share(pickled)

    def _share(self, pickled: bytes) -> list[Any]:
        sizes = np.full(self.size, len(pickled), np.int64)
        self._wait(self._world.Iallgather(self._mpi.IN_PLACE, sizes))
        joined = np.empty(sizes.sum(), np.uint8)
        parts = np.split(joined, sizes.cumsum()[:-1])
        parts[self.rank][:] = np.frombuffer(pickled, np.uint8)
        self._gather(joined, parts)
        return [pickle.loads(part.data) for part in parts]

    def _gather(self, joined: Array, parts: Sequence[Array]) -> None:
        """Fill in the bytes of `joined`. It consists of `parts`, and each rank has its own."""
        if joined.nbytes <= MAX_MESSAGE_BYTES:
            sizes = [part.nbytes for part in parts]
            self._wait(self._world.Iallgatherv(self._mpi.IN_PLACE, [joined, sizes]))
        else:
            for root, part in enumerate(parts):
                self._spread(part, root)

    def _spread(self, data: Array, root: int) -> None:
        for piece in _pieces(data):
            self._wait(self._world.Ibcast(piece, root))

    def announce(self, op: str, shape: Shape, dtype: np.dtype[Any], route: str = "MPI") -> None:
        self.vote(f"{op} of {dtype}{list(shape)} through {route}")
        self.bytes_sent += int(np.prod(shape)) * dtype.itemsize

    def all_reduce(self, x: Array, reducer: str) -> Array:
        self.announce(f"all_reduce ({reducer})", x.shape, x.dtype)
        result = np.array(x, order="C")
        op = getattr(self._mpi, reducer.upper())
        for piece in _pieces(result.reshape(-1)):
            self._wait(self._world.Iallreduce(self._mpi.IN_PLACE, piece, op))
        return result

    def all_gather(self, x: Array) -> Array:
        self.announce("all_gather", x.shape, x.dtype)
        result = np.empty((self.size, *x.shape), x.dtype)
        result[self.rank] = x
        joined = result.reshape(-1).view(np.uint8)
        self._gather(joined, np.split(joined, self.size))
        return result

    def broadcast(self, x: Array, root: int) -> Array:
        self.announce(f"broadcast from rank {root}", x.shape, x.dtype)
        result = np.array(x, order="C")
        self._spread(result.reshape(-1).view(np.uint8), root)
        return result


def _pieces(flat: Array) -> list[Array]:
    length = MAX_MESSAGE_BYTES // flat.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


def _judge(ballots: list[_Ballot]) -> Exception:
    errors = [b.error for b in sorted(ballots, key=lambda b: b.is_echo) if b.error]
    if faults := [error for error in errors if not isinstance(error, Proposal)]:
        return faults[0]
    if errors:
        return Proposal(*(terms for proposal in errors for terms in proposal.args))
    first_ranks = {ballot.purpose: rank for rank, ballot in reversed(list(enumerate(ballots)))}
    places = "; ".join(f"rank {r} has reached {p}" for p, r in reversed(first_ranks.items()))
    return RuntimeError(
        f"The ranks are out of step: {places}. All must make the same calls, `fit`, `evaluate` and "
        "`predict` included, in the same order."
    )


group: Group | None = None  # Until `rabbet.distributed.initialize`, this process is alone.
_awaiting_join: list[Callable[[], None]] = []


def join() -> Group:
    global group
    group = Group()
    while _awaiting_join:
        _awaiting_join.pop(0)()
    return group


def when_joined(callback: Callable[[], None]) -> None:
    """Call it when this process joins a job, or now if it already has."""
    if group:
        callback()
    else:
        _awaiting_join.append(callback)
