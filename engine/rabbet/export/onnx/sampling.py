"""Traces a function at several choices of its free sizes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rabbet.core.context import context
from rabbet.core.primitive import Params, Primitive
from rabbet.core.spec import Spec, Value
from rabbet.core.tensors import Tensor
from rabbet.core.trace import Trace, Traced, tracing

Exported = Callable[..., Sequence[Tensor]]
Axis = tuple[int, int]  # An input, and an axis of it.

# Far apart and of mixed remainders, so that a formula which fits them all is no accident. The later
# rows serve a model that halves its input many times, and one with a short table of positions.
_TRIALS = (
    (17, 22, 35, 58, 131, 254, 1031),
    (288, 352, 544, 736, 1088, 1664, 2304),
    (3, 4, 5, 6, 7, 9, 11),
)
_ENOUGH = 4  # A formula has two unknowns, which leaves two traces to check it.
_FEW_CELLS = 6
_MAX_TIED = 4  # Larger sets of axes that must be equal are not told apart.


class Input(NamedTuple):
    name: str
    shape: tuple[int | None, ...]
    dtype: str


class _FullTrace(Trace):
    """Also records what it computes at once, since that may be arithmetic on a free size."""

    def __init__(self, is_replayed: bool) -> None:
        super().__init__(is_replayed)
        self._recorded: dict[Tensor, Value] = {}

    def apply(
        self, primitive: Primitive, inputs: Sequence[Tensor], params: Params, specs: list[Spec]
    ) -> list[Tensor]:
        outputs = super().apply(primitive, inputs, params, specs)
        if outputs and not outputs[0].is_traced:
            recorded = self.record(primitive, inputs, params, specs)
            self._recorded.update(zip(outputs, map(self.value_of, recorded)))
        return outputs

    def value_of(self, tensor: Tensor) -> Value:
        return self._recorded.get(tensor) or super().value_of(tensor)


def _collapses(traced: Traced) -> int:
    windows = ((node.layer, node.params.get("window", ())) for node in traced.graph.nodes)
    return len(
        {
            (layer, axis)
            for layer, window in windows
            for axis, span in enumerate(window)
            if span.output <= _FEW_CELLS
        }
    )


def _typical(found: Sequence[tuple[list[int], Traced]]) -> list[Traced]:
    """Ops drop out of a graph where a window leaves very few cells, or a slice takes a whole table
    of weights. The graph at other sizes does the same there."""
    fewest = min((_collapses(traced) for _, traced in found), default=0)
    found = [(sizes, traced) for sizes, traced in found if _collapses(traced) == fewest]
    longest = max((len(traced.graph.nodes) for _, traced in found), default=0)
    return [
        traced
        for sizes, traced in found
        if len(traced.graph.nodes) == longest
        or not any(n in sizes for cell in traced.cells for n in cell.spec.shape)
    ]


class _Sampler:
    def __init__(self, function: Exported, inputs: Sequence[Input]) -> None:
        self._function, self._inputs = function, inputs
        self.errors: list[ValueError] = []

    def trace(self, sizes: Mapping[Axis, int]) -> Traced:
        with (
            context.outside_traces(),
            context.using(has_free_sizes=bool(sizes)),
            tracing(is_replayed=False, kind=_FullTrace) as trace,
        ):
            arguments = [
                trace.placeholder(
                    Spec(tuple(sizes.get((i, j), n or 0) for j, n in enumerate(x.shape)), x.dtype)
                )
                for i, x in enumerate(self._inputs)
            ]
            results = self._function(*arguments)
        return trace.finish(arguments, results)

    def attempt(self, *choices: tuple[Sequence[Axis], int]) -> Traced | None:
        try:
            return self.trace({axis: size for axes, size in choices for axis in axes})
        except ValueError as error:
            self.errors.append(error)
            return None

    def independent(self, units: list[list[Axis]]) -> list[list[Axis]]:
        """Joins the units that the function needs to be of one size, such as ids and their mask."""
        if len(units) == 1:
            return units
        everything = [axis for unit in units for axis in unit]
        fitting = (n for row in _TRIALS for n in row if self.attempt((everything, n)))
        sizes, groups = list(itertools.islice(fitting, 2)), []
        for count in range(1, _MAX_TIED + 1 if len(sizes) == 2 else 0):
            for chosen in itertools.combinations(units, count):
                axes = [axis for unit in chosen for axis in unit]
                is_open = count < len(units) and all(unit in units for unit in chosen)
                if is_open and self.attempt((everything, sizes[0]), (axes, sizes[1])):
                    groups.append(axes)
                    units = [unit for unit in units if unit not in chosen]
        return [*groups, [axis for unit in units for axis in unit]]


def sample(function: Exported, inputs: Sequence[Input]) -> list[Traced]:
    """The free first axes of all inputs are one size, the batch's."""
    free = [(i, j) for i, x in enumerate(inputs) for j, n in enumerate(x.shape) if n is None]
    sampler = _Sampler(function, inputs)
    if not free:
        return [sampler.trace({})]
    batch, others = [axis for axis in free if not axis[1]], [[axis] for axis in free if axis[1]]
    groups = sampler.independent([batch, *others] if batch else others)
    found = []
    for row in _TRIALS:
        for start in range(len(row)):
            sizes = list(itertools.islice(itertools.cycle(row), start, start + len(groups)))
            if traced := sampler.attempt(*zip(groups, sizes)):
                found.append((sizes, traced))
        if len(kept := _typical(found)) >= _ENOUGH:
            return kept
    reason = sampler.errors[0] if sampler.errors else "Its windows are too large."
    raise ValueError(
        "The model works with too few choices of the sizes that are None for them to stay free. "
        f"Give them as numbers in `input_signature`. {reason}"
    )
