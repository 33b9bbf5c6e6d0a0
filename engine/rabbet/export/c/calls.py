"""Writes a plan as C: a call for each launch, inside its branches and loops."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from rabbet.core.context import context
from rabbet.core.errors import locate
from rabbet.export.c.kernels import Kernels
from rabbet.export.c.text import comment
from rabbet.export.c.variants import Variant
from rabbet.export.c.weights import Weights
from rabbet_kernels.common.expressions import indent
from rabbet_kernels.cpu.launch import Kernel, Launch, Operand
from rabbet_kernels.ir.dtypes import Array
from rabbet_kernels.ir.memory import Buffer, View
from rabbet_kernels.ir.plan import Branch, Call, Plan, Repeat, Step, walk

_PARAMETERS = "char *const *inputs, char *const *outputs, char *scratch, char *arena"


def refuse_host_calls(plan: Plan) -> None:
    for step in walk(plan.steps):
        if isinstance(step, Call):
            kinds = " and ".join(dict.fromkeys(_kind(x) for x in (*step.reads, *step.writes)))
            layer = step.work.layer if step.work else ""
            with context.using(layer=layer):
                raise ValueError(
                    f"{locate(step.op)} cannot be exported to C: on {kinds} it runs in Python, "
                    "and has no kernel."
                )


def _kind(view: View) -> str:
    return view.dtype if view.size else f"empty {view.dtype}"


class Calls:
    """Writes the functions of one file, and collects what they use."""

    def __init__(self) -> None:
        self.kernels, self.weights = Kernels(), Weights()
        self.failures: dict[str, int] = {}  # The code for each thing that a check can find.

    def function(self, variant: Variant, state: Mapping[Buffer, Array]) -> list[str]:
        """`run_steps`, after the arguments of its launches."""
        plan, writer = variant.plan, _Writer(self, variant, state)
        body = list(writer.block(plan.steps))
        lines = []
        for words, name in writer.arguments.items():
            numbers = ", ".join(str(int(word)) for word in words)
            definition = f"static const i64 {name}[] = {{{numbers}}};"
            lines += textwrap.wrap(definition, 120, subsequent_indent="    ")
        return [
            *lines,
            f"OUT_OF_LINE int run_steps({_PARAMETERS}) {{",
            *indent([*body, "return 0;"]),
            "}",
        ]


class _Writer:
    def __init__(self, file: Calls, variant: Variant, state: Mapping[Buffer, Array]) -> None:
        self._file, self._target, self._state = file, variant.target, state
        self.arguments: dict[tuple[int, ...], str] = {}
        ends = {"inputs": variant.plan.inputs, "outputs": variant.plan.results}
        self._bases = {
            view.buffer: f"{kind}[{i}]" for kind in ends for i, view in enumerate(ends[kind])
        }

    def block(self, steps: Sequence[Step]) -> Iterator[str]:
        layer = ""
        for step in steps:
            if step.work and step.work.layer not in ("", layer):
                yield comment(layer := step.work.layer)
            if isinstance(step, Launch):
                yield from self._launch(step)
            elif isinstance(step, Branch):
                yield from self._branch(step)
            else:
                assert isinstance(step, Repeat)
                yield from self._repeat(step)

    def _address(self, view: View) -> str:
        buffer, offset = view.locate()
        values = self._state.get(buffer, buffer.constant)
        if values is not None and buffer not in self._bases:
            self._bases[buffer] = f"(char *){self._file.weights.store(values, self._target)}"
        base = self._bases.get(buffer, "arena")  # An empty buffer has no place, and is never read.
        return f"{base} + {offset}" if offset else base

    def _number(self, scalar: View) -> str:
        return f"*(const int *)({self._address(scalar)})"

    def _operand(self, operand: Operand) -> str:
        if isinstance(operand, Kernel):
            return f"(char *){self._file.kernels.include(operand)}"
        return self._address(operand) if isinstance(operand, View) else "0"

    def _launch(self, launch: Launch) -> Iterator[str]:
        if launch.kernel.name == "empty_caches":  # It only gives advice to Linux.
            return
        args = self.arguments.setdefault(tuple(launch.args), f"args_{len(self.arguments)}")
        parts = self._file.kernels.include(launch.kernel), args, str(launch.tasks)
        call = f"LAUNCH({', '.join([*parts, *map(self._operand, launch.operands)])})"
        if launch.checks:
            failures, (start, end) = self._file.failures, launch.checks.params["complaint"]
            code = failures.setdefault(start.rstrip() + end, len(failures) + 1)
            call = f"if ({call}) return {code}"
        yield f"{call};"

    def _branch(self, branch: Branch) -> Iterator[str]:
        yield f"switch (clamp({self._number(branch.reads[0])}, {len(branch.cases)})) {{"
        for i, case in enumerate(branch.cases):
            yield f"case {i}:"
            yield from indent([*self.block(case), "break;"])
        yield "}"

    def _repeat(self, repeat: Repeat) -> Iterator[str]:
        count, cursors = repeat.iterations, list[str]()
        i = f"i{len(self._bases)}"
        for cursor in repeat.cursors:
            start, name = self._address(cursor.sequence), f"cursor_{len(self._bases)}"
            self._bases[cursor] = name
            moved = f"{start} + {i} * {cursor.bytes_per_iteration}"
            cursors.append(f"char *const {name} __attribute__((unused)) = {moved};")
        if isinstance(count, int):
            yield f"for (i64 {i} = 0; {i} < {count}; {i}++) {{"
        else:
            yield f"while ({self._number(count)} > 0) {{"
        yield from indent([*cursors, *self.block(repeat.body)])
        yield "}"
