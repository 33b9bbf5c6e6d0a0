"""Puts compiled loops in the interpreter's place, in a program that may be running."""

import collections
import os
from collections.abc import Iterator, Mapping, MutableSequence, Sequence

from rabbet_kernels.cpu.background import WORTH_COMPILING, Background
from rabbet_kernels.cpu.cache import address_in
from rabbet_kernels.cpu.launch import Kernel, Launch
from rabbet_kernels.cpu.source import Source
from rabbet_kernels.ir.plan import Repeat, Step

_FORMS = "auto", "interpreted", "compiled"
_WORTH_A_LOOK = 10**6  # Interpreting less loses less than a call of `swap` takes.
_EXPECTED_RUNS, _EXPECTED_UPDATES = 128, 4096
# Times WORTH_COMPILING. By then a program has lost about what it costs to lend the compiler a core.
_WORTH_A_CORE = 4
_TYPICAL_ITERATIONS = 16  # Of a loop that does not know its own.


def wanted_form() -> str:
    form = os.environ.get("RABBET_LOOPS", "").strip().lower() or "auto"
    if form not in _FORMS:
        raise ValueError(f"RABBET_LOOPS must be one of {', '.join(_FORMS)}, not {form!r}.")
    return form


def _work(steps: Sequence[Step], times: int = 1) -> Iterator[tuple[Source, int]]:
    """Roughly in proportion to the time that compiling each loop would save."""
    for step in steps:
        if isinstance(step, Launch):
            for kernel in step.kernels:
                if kernel.bytecode:
                    elements = (step.reads if kernel is step.kernel else step.writes)[-1].size
                    yield kernel.source, times * elements * len(kernel.bytecode)
        iterations = step.iterations if isinstance(step, Repeat) else 1
        for block in step.blocks:
            count = iterations if isinstance(iterations, int) else _TYPICAL_ITERATIONS
            yield from _work(block, times * count)


class Swapper:
    """Both forms of a loop take the same arguments and give the same bits, and a word of the table
    is written at once. So a call on another thread may find either, even from task to task."""

    def __init__(
        self,
        background: Background,
        steps: Sequence[Step],
        table: MutableSequence[int],
        positions: Mapping[Kernel, Sequence[int]],
    ) -> None:
        self._background, self._table, self._positions = background, table, positions
        self._interpreted = collections.Counter[Source]()
        for source, work in _work(steps):
            self._interpreted[source] += work
        self._work = self._interpreted.total()
        self._work_so_far = 0  # Since the last loops arrived.
        self.is_worth_a_look = bool(self._interpreted)  # Once at least, for what is cached.
        self._news: int | None = None
        self._is_settled = False

    def swap(self, runs: int = 1) -> None:
        """Takes the loops that are ready, and asks for the others."""
        loops, background = self._interpreted, self._background
        background.work += runs * self._work
        self._work_so_far += runs * self._work
        if self._news == (news := background.news) and background.work < WORTH_COMPILING:
            return
        ready = background.request(loops, self._work_so_far >= _WORTH_A_CORE * WORTH_COMPILING)
        if ready:
            self._work_so_far = 0
        for kernel, positions in self._positions.items():
            if kernel.source in ready:
                address = address_in(ready[kernel.source], kernel.name)
                for position in positions:
                    self._table[position] = address
        self._interpreted = collections.Counter({x: loops[x] for x in loops if x not in ready})
        self._work, self._news = self._interpreted.total(), news
        self.is_worth_a_look = self._work >= _WORTH_A_LOOK

    def anticipate(self, writes_state: bool) -> None:
        """A heavy plan would soon lend a core anyway. Now one is likely to be idle, while Python
        readies the first run. One that writes state is mostly training, which goes on long."""
        runs = _EXPECTED_UPDATES if writes_state else _EXPECTED_RUNS
        self.swap(runs=0)  # Those in the cache need not count.
        if runs * self._work >= _WORTH_A_CORE * WORTH_COMPILING:
            self.swap(runs)

    def settle(self) -> None:
        """Waits for the compiler, if there is one."""
        if not self._is_settled:
            self._background.finish(self._interpreted)
            self.swap()
            self._is_settled = True
