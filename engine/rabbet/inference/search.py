"""Choosing the sizes at which to trace a function, so that any result that can vary does.

A size is only called unknown because two traces gave different ones, so what is fixed stays fixed.
The work is in finding those two: among the smallest and largest sizes that the function accepts,
and on both sides of each comparison that it makes.
"""

import heapq
import itertools
import math
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from rabbet.core.sizes import Hint, Size
from rabbet.core.spec import Spec
from rabbet.core.tensors import Tensor
from rabbet.core.trace import tracing
from rabbet.inference.trial import MAX_COST, SizeChoice, TooCostlyError, Trial

# An input's shape, with None for each unknown size, and its dtype.
PartialSpec = tuple[Sequence[int | None], str]
Sizes = tuple[int, ...]

# To start from. The later ones serve a function that refuses the first and leaves no hint.
_STAND_INS = (96, 1, 12, 480, 64, 6720, 2 * 720720)
# From a first size to a large one. The lesser is for a function whose own work grows with a size,
# and so may include a square array that the trace never sees.
_GROWTH, _WARY_GROWTH = 15015, 70
_MAX_SIZE = 1 << 31
_MAX_NODES = 20_000
_BUGS = NameError | AttributeError  # No other size would mend these.
_MAX_REPAIRS, _MAX_BISECTIONS, _MAX_QUESTIONS = 16, 4, 40


class _Outcome(NamedTuple):
    trial: Trial
    result: Any
    error: Exception | None

    @property
    def sizes(self) -> Sizes:
        return self.trial.choice.sizes

    @property
    def is_repairable(self) -> bool:
        """Whether the trial was refused, and perhaps for its sizes or values."""
        return not isinstance(self.error, TooCostlyError | _BUGS | None)

    @property
    def progress(self) -> int:
        trial = self.trial
        return len(trial.nodes) + len(trial.guesses) + sum(map(bool, trial.hints.values()))


class _Search:
    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[PartialSpec], may_guess: bool
    ):
        self._function, self._inputs, self._may_guess = function, inputs, may_guess
        # Each unknown size, as (input, axis).
        self._places = [
            (i, axis)
            for i, (shape, _) in enumerate(inputs)
            for axis, n in enumerate(shape)
            if n is None
        ]
        self._tried: dict[SizeChoice, _Outcome] = {}
        self._accepted: list[_Outcome] = []

    def run(self) -> list[Any]:
        first = self.start()
        self._stretch(first, (1,) * len(self._places), _MAX_REPAIRS)
        for group, repairs in self._groups().items():
            room = self._room(first)
            growth = _GROWTH if room == math.inf else int(min(room, _WARY_GROWTH))
            large = [n * growth if i in group else n for i, n in enumerate(first.sizes)]
            self._stretch(first, tuple(min(n, _MAX_SIZE - 1) for n in large), repairs)
        for choice in itertools.islice(self._questions(), _MAX_QUESTIONS):
            self._reach(choice, repairs=2)
        # A layer that made its weights to fit a stand-in then accepts that one alone.
        columns = zip(*(outcome.sizes for outcome in self._accepted))
        if first.trial.initial and {_STAND_INS[0]} in map(set, columns):
            self._refuse()
        return [outcome.result for outcome in self._accepted]

    def _trace(self, choice: SizeChoice, is_watched: bool) -> _Outcome:
        trial: Any
        with tracing(is_replayed=False, kind=Trial) as trial:
            trial.choice, trial.may_guess = choice, self._may_guess
            if self._accepted:  # A Python loop over a large size must not run to its end.
                trial.max_nodes = 2 * len(self._accepted[0].trial.nodes) + 2000
            elif max(choice.sizes, default=0) > _STAND_INS[0]:
                trial.max_nodes = _MAX_NODES
            shapes: list[Any] = [list(shape) for shape, _ in self._inputs]
            for unknown, ((i, axis), n) in enumerate(zip(self._places, choice.sizes)):
                shapes[i][axis] = Size(n, frozenset([unknown]), trial.hints) if is_watched else n
            specs = [Spec(tuple(shape), dtype) for shape, (_, dtype) in zip(shapes, self._inputs)]
            try:
                return _Outcome(trial, self._function(list(map(trial.placeholder, specs))), None)
            except Exception as error:
                return _Outcome(trial, None, error)

    def _try(self, choice: SizeChoice) -> _Outcome:
        if choice not in self._tried:
            # The first result gives the dtypes, so it needs plain integers, which promote weakly.
            outcome = None if self._accepted else self._trace(choice, is_watched=False)
            if outcome is None or (outcome.is_repairable and self._places):
                with warnings.catch_warnings(action="ignore"):  # Of sizes that nobody asked for.
                    watched = self._trace(choice, is_watched=True)
                outcome = watched if outcome is None else outcome._replace(trial=watched.trial)
            self._tried[choice] = outcome
            if outcome.error is None:
                self._accepted.append(outcome)
        return self._tried[choice]

    def _reach(self, choice: SizeChoice, repairs: int) -> _Outcome | None:
        """Try `choice` and, while it is refused, turn one of the last things that were asked."""
        queue = [(0, 0, choice)]
        while queue and repairs >= 0:
            _, detour, choice = heapq.heappop(queue)
            if choice in self._tried:
                continue
            outcome, repairs = self._try(choice), repairs - 1
            if outcome.error is None:
                return outcome
            if outcome.is_repairable:
                hints = itertools.islice(reversed(outcome.trial.hints), 4)
                moves = [move for hint in hints for move in self._moves(outcome, hint)]
                answers = itertools.islice(outcome.trial.other_answers(), 3)
                for i, repair in enumerate([*answers, *moves], start=detour + 1):
                    heapq.heappush(queue, (-outcome.progress, i, repair))
        return None

    def start(self) -> _Outcome:
        """The first choice that the function accepts."""
        count = len(self._places)
        if found := self._reach(SizeChoice((_STAND_INS[0],) * count), _MAX_REPAIRS):
            return found
        refused = next(iter(self._tried.values()))
        if isinstance(refused.error, _BUGS):
            self._refuse()
        named = map(int, re.findall(r"\b[1-9]\d*\b", str(refused.error)))
        for i, size in enumerate([*_STAND_INS[1:], *itertools.islice(dict.fromkeys(named), 8)]):
            is_affordable = size <= min(_STAND_INS[0] * self._room(refused), _MAX_SIZE)
            repairs = _MAX_REPAIRS if i < 2 else 0
            if is_affordable and (found := self._reach(SizeChoice((size,) * count), repairs)):
                return found
        self._refuse()

    def _refuse(self) -> NoReturn:
        """Raise the error of the trial that got furthest, the likeliest to be the real fault."""
        refused = [outcome for outcome in self._tried.values() if outcome.error]
        error: Any = max(
            refused, key=lambda x: (not isinstance(x.error, TooCostlyError), x.progress)
        ).error
        raise error

    def _groups(self) -> dict[tuple[int, ...], int]:
        """The unknowns to make large together, and how many repairs each group is worth.

        Inputs often have to agree along an axis. If they need not, either may be the longer.
        """
        last_of_input = {i: unknown for unknown, (i, _) in enumerate(self._places)}
        by_axis: dict[int, tuple[int, ...]] = {}
        for unknown, (_, axis) in enumerate(self._places):
            by_axis[axis] = (*by_axis.get(axis, ()), unknown)
        alone = {(unknown,): 0 for unknown in last_of_input.values()}
        return alone | dict.fromkeys(by_axis.values(), _MAX_REPAIRS)

    def _stretch(self, start: _Outcome, goal: Sizes, repairs: int) -> None:
        """Get from sizes that are accepted as near to `goal` as the function allows."""
        near, fills = start.sizes, start.trial.choice.fills
        if 0 in goal or goal == near:
            return
        found = self._reach(SizeChoice(goal, fills), repairs)
        if not repairs or (
            found and any((n - a) * (b - a) > 0 for n, a, b in zip(found.sizes, near, goal))
        ):
            return
        goal = tuple(min(b, a * _WARY_GROWTH) for a, b in zip(near, goal))
        for _ in range(_MAX_BISECTIONS):
            middle = tuple(round(math.sqrt(a * b)) for a, b in zip(near, goal))
            near, goal = (
                (near, middle) if self._try(SizeChoice(middle, fills)).error else (middle, goal)
            )

    def _questions(self) -> Iterator[SizeChoice]:
        """The other side of all that the accepted trials asked, including those still to come."""
        asked: set[Hashable] = set()
        for outcome in self._accepted:
            for hint, label in list(outcome.trial.hints.items()):
                if label and (hint.unknowns, label) not in asked:
                    if hint.target <= max(abs(hint.value), 1) * self._room(outcome):
                        asked.add((hint.unknowns, label))  # Else it comes up again, from nearer.
                    yield from self._moves(outcome, hint)
            for choice in reversed(list(outcome.trial.other_answers())):
                if choice.fills not in asked:
                    asked.add(choice.fills)
                    yield choice

    def _moves(self, outcome: _Outcome, hint: Hint) -> Iterator[SizeChoice]:
        """Choices that meet a hint if its size is an unknown plus, or times, a constant."""
        sizes, room = outcome.sizes, self._room(outcome)
        for i in sorted(hint.unknowns, reverse=True):
            scaled = -(-sizes[i] * hint.target // hint.value) if hint.value else 0
            for n in dict.fromkeys([sizes[i] + hint.target - hint.value, scaled]):
                if 0 < n < _MAX_SIZE and (n <= sizes[i] * max(room, 1) or room >= 2):
                    n = int(min(n, sizes[i] * max(room, 1)))
                    yield outcome.trial.choice._replace(sizes=(*sizes[:i], n, *sizes[i + 1 :]))

    def _room(self, outcome: _Outcome) -> float:
        """By what factor a size can grow, if what it costs grows with its square."""
        smaller = [
            other
            for other in self._tried.values()
            if other.sizes != outcome.sizes
            and all(a < b or a == 1 for a, b in zip(other.sizes, outcome.sizes))
        ]
        growing = outcome.trial.costs.difference(*(other.trial.costs for other in smaller))
        nodes = len(outcome.trial.nodes)
        has_loop = any(not x.error and nodes > 2 * len(x.trial.nodes) + 64 for x in smaller)
        room = math.sqrt(MAX_COST / max(growing)) if any(growing) else math.inf
        return min(room, 2) if has_loop else room


def results_of(
    function: Callable[[list[Tensor]], Any],
    inputs: Sequence[PartialSpec],
    *,
    may_guess: bool,
    just_one: bool,
) -> list[Any]:
    """What `function` returns for stand-ins of its inputs, at sizes that show all that can vary.

    With `may_guess`, a function that needs the values of a tensor is given made-up ones.
    """
    search = _Search(function, inputs, may_guess)
    return [search.start().result] if just_one else search.run()
