"""KerasHub's `generate_function`: its own `generate_step`, compiled.

For text, one trace serves many requests. The sampler's settings and the stop tokens are inputs.
The sequence is padded to one of a few capacities, and nothing is computed for the padding.
"""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

import rabbet
from keras_rabbet.src.base.conversion import plain
from keras_rabbet.src.compat import prefill, samplers
from keras_rabbet.src.compat.capacities import Capacities
from keras_rabbet.src.compat.overlay import Overlay
from keras_rabbet.src.training.step_function import StepFunction
from rabbet import Tensor
from rabbet.core.context import context
from rabbet.core.locks import Claim, claiming
from rabbet.runtime.jit import Compiled

_STOP_TOKENS = 4  # Fewer are repeated.


class GenerateFunction(StepFunction):
    """Traces for each shape and setting."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, "generate_step", merge=list)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._execute((args, kwargs))

    def _apply(self, batch: Any) -> Any:
        args, kwargs = batch
        return self._model.generate_step(*args, **kwargs)


def _is_from_keras_hub(model: Any, method: str) -> bool:
    """A user's own code may do anything with a sequence's length."""
    owner = next((kind for kind in type(model).__mro__ if method in vars(kind)), object)
    return owner.__module__.startswith("keras_hub.") and method not in vars(model)


def _sequence_names(inputs: Any) -> tuple[str, str]:
    prefix = "decoder_" if "decoder_token_ids" in inputs else ""
    return f"{prefix}token_ids", f"{prefix}padding_mask"


def _read_prompt_alone(model: Any, inputs: Any, is_simple: bool, *args: Any, **kwargs: Any) -> Any:
    """The model's `_build_cache`. A simple sampler starts by running the last token itself."""
    shortest = inputs[_sequence_names(inputs)[1]].astype("int32").sum(-1).min()
    count, width = (shortest - 1, 0) if is_simple else (shortest, model.backbone.hidden_dim)
    chunked = []

    def call_in_chunks(name: str, *args: Any, **kwargs: Any) -> Any:
        chunked.append(name)
        return prefill.in_chunks(getattr(model, name), count, width, *args, **kwargs)

    calls = {name: functools.partial(call_in_chunks, name) for name in prefill.CACHED_CALLS}
    built = type(model)._build_cache(Overlay(model, **calls), *args, **kwargs)
    if not chunked:
        raise prefill.Unchunkable("The model fills its cache in some other way.")
    return built


class TextFunction(GenerateFunction):
    """It falls back on exact lengths where the model must, and on fixed settings where the sampler
    must. Each such refusal costs a trace, so it is remembered."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.general = Compiled(self._generate, name="generate_step")
        self._capacities = Capacities(model)
        self._refused: set[Hashable] = set()
        self._weights = set(map(id, model.weights))

    def is_outdated(self) -> bool:
        """After `quantize`, say, the traces would only keep the old weights alive."""
        return self._weights != set(map(id, self._model.weights))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sampler, refused, outputs = self._model.sampler, set(self._refused), None
        if self._is_general(args, kwargs):
            inputs, stops = (*args, *kwargs.values())
            generators = samplers.generators_of(sampler).values()
            # Requests that share a seed take turns, or they would draw the same numbers.
            claim = Claim.on(generators, generators)
            attempt = functools.partial(self._try_each_way, sampler, inputs, stops)
            outputs = claiming(claim, attempt)(refused)
        if outputs is None:
            outputs = super().__call__(*args, **kwargs)
        self._refused |= refused  # Only now is it clear that the request was not at fault.
        return outputs

    def _is_general(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        has_stops = (len(args), *kwargs) in ((2,), (1, "stop_token_ids"))
        is_compiled = not self._model.run_eagerly and context.frame is None and not context.tapes
        is_known = _is_from_keras_hub(self._model, "generate_step")
        return has_stops and isinstance(args[0], dict) and is_compiled and is_known

    def _try_each_way(self, sampler: Any, inputs: Any, stops: Any, refused: set[Hashable]) -> Any:
        if isinstance(stops, list | tuple) and stops:
            stops = list(np.resize(np.asarray(stops), max(len(stops), _STOP_TOKENS)))
        size = getattr(getattr(self._model, "backbone", None), "vocabulary_size", 0)
        for settings in samplers.settings_of(sampler, size):
            if (way := (settings.kind, settings.itself is None)) in refused:
                continue
            try:
                outputs, seeds = self._try_lengths(inputs, stops, settings, refused)
            except (rabbet.TracingError, rabbet.ShapeError):
                refused.add(way)
                continue
            for name, generator in samplers.generators_of(sampler).items():
                if name in seeds:
                    generator.state.assign(seeds[name])
            return outputs
        return None

    def _try_lengths(
        self, inputs: Any, stops: Any, settings: samplers.Settings, refused: set[Hashable]
    ) -> Sequence[Any]:
        kind = frozenset((name, np.size(x) > 0) for name, x in inputs.items() if x is not None)
        padding = None if kind in refused else self._padding(inputs, stops, settings)
        if padding is not None:
            names = _sequence_names(inputs)
            filler = next(token for token in itertools.count() if token not in (stops or ()))
            padded = {
                name: np.pad(inputs[name], [(0, 0), (0, padding)], constant_values=value)
                for name, value in zip(names, (filler, 0))
            }
            try:
                outputs, seeds = self.general(inputs | padded, np.int32(padding), stops, settings)
                return outputs | {x: outputs[x][:, : -padding or None] for x in names}, seeds
            except prefill.Unchunkable:
                refused.add(kind)
        return self.general(inputs, None, stops, settings)

    def _padding(self, inputs: Any, stops: Any, settings: samplers.Settings) -> int | None:
        """The positions up to the next capacity, or None if those might change the text."""
        names, model = _sequence_names(inputs), self._model
        calls = [name for name in prefill.CACHED_CALLS if hasattr(model, name)]
        if not (
            set(names) <= set(inputs)
            and samplers.can_stop_early(settings)
            and isinstance(stops, list | None)
            and all(_is_from_keras_hub(model, name) for name in ("_build_cache", *calls))
        ):
            return None
        ids, mask = (np.asarray(inputs[name]) for name in names)
        if ids.ndim != 2 or ids.shape != mask.shape or not ids.size:
            return None
        length = ids.shape[1]
        if (mask != (np.arange(length) < (mask != 0).sum(1, keepdims=True).clip(1))).any():
            return None  # An empty prompt wraps around, and padding on the left sees what follows.
        is_copied = not samplers.keeps_one_candidate(settings)
        capacity = self._capacities.around(len(ids), length, is_copied)
        return None if capacity is None else capacity - length

    def _generate(
        self, inputs: Any, padding: Tensor | None, stops: Any, settings: samplers.Settings
    ) -> Sequence[Any]:
        model, is_simple = self._model, samplers.keeps_one_candidate(settings)
        read = functools.partial(_read_prompt_alone, model, inputs, is_simple)
        replaced = {} if padding is None else {"_build_cache": read}
        with samplers.stand_in(settings, padding) as (sampler, seeds):
            overlay = Overlay(model, sampler=sampler, **replaced)
            outputs = plain(type(model).generate_step(overlay, inputs, stop_token_ids=stops))
        return outputs, seeds
