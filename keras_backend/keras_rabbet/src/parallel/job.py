"""Whether a model runs on several ranks, and what they must agree on outside its steps."""

import warnings
from typing import Any

from keras.src import callbacks
from keras.src.optimizers.base_optimizer import BaseOptimizer

from keras_rabbet.src.distribution_lib import chosen_distribution
from keras_rabbet.src.variable import Variable
from rabbet import distributed
from rabbet_kernels import ranks

_WRITERS = (
    *("BackupAndRestore", "CSVLogger", "ModelCheckpoint", "OrbaxCheckpoint"),
    *("ProgbarLogger", "RemoteMonitor", "TensorBoard"),
)
_UNCOMPARED = ("name", "seed", "built")


def current() -> ranks.ProcessGroup | None:
    """The ranks that train together, if there are several and a distribution is set."""
    if (chosen := chosen_distribution()) is None:
        return None
    wanted, size = chosen.num_model_replicas, distributed.size()
    if size == 1 and max(wanted, ranks.launched_ranks()) > 1:
        warnings.warn(
            "This process trains alone, on one device. To use more, start a process for each with "
            "mpiexec or srun, and call `keras.distribution.initialize()` first.",
            stacklevel=2,
        )
    elif not size == wanted == chosen.num_processes:
        raise ValueError(
            f"The distribution has {wanted} devices, but the job has {size} ranks, each with one. "
            "Call `keras.distribution.initialize()` first, then `DataParallel()` with no devices."
        )
    return ranks.group if size > 1 else None


def is_sharding() -> bool:
    return current() is not None and bool(chosen_distribution().auto_shard_dataset)


def on_any_rank(purpose: str, flag: bool) -> bool:
    group = current()
    return any(group.exchange(purpose, bool(flag))) if group else flag


def silence(hooks: Any) -> None:
    """Leave printing and writing to rank 0."""
    if (group := current()) and group.rank:
        writers = tuple(getattr(callbacks, name) for name in _WRITERS)
        hooks.callbacks = [hook for hook in hooks.callbacks if not isinstance(hook, writers)]
        for hook in hooks.callbacks:
            if type(hook).__module__.startswith("keras.") and hasattr(hook, "verbose"):
                hook.verbose = 0


def _state(model: Any) -> list[Variable]:
    optimizers = [part for part in vars(model).values() if isinstance(part, BaseOptimizer)]
    found = [v for owner in (model, *optimizers) for v in owner.variables]
    return list({id(v): v for v in found}.values())


def _settings(layer: Any) -> dict[str, Any]:
    """The plain arguments of one of Keras's layers. A user's layer may know its rank."""
    if not type(layer).__module__.startswith("keras."):
        return {}
    found = {name: getattr(value, "__name__", value) for name, value in vars(layer).items()}
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, str | int | float) and name[0] != "_" and name not in _UNCOMPARED
    }


def _check_alike(group: ranks.ProcessGroup, model: Any) -> None:
    # Pairs of what must be equal, and the name that may differ.
    parts = [(f"{v.dtype}{list(v.shape)}, trainable={v.trainable}", v.path) for v in _state(model)]
    parts += [(f"{type(x).__name__} {_settings(x)}", x.name) for x in model._flatten_layers()]
    parts += [(type(getattr(model, "optimizer", None)).__name__, "the optimizer")]
    outlines = group.exchange("comparing models", parts)
    for rank, outline in enumerate(outlines):
        for (first, name), (other, other_name) in zip(outlines[0], outline):
            if first != other:
                raise ValueError(
                    f"The ranks have built different models. On rank 0, '{name}' is {first}. In "
                    f"its place on rank {rank}, '{other_name}' is {other}."
                )


def align(model: Any) -> None:
    """Give every rank the weights, optimizer state and place in training that rank 0 has."""
    if (group := current()) is None:
        return
    _check_alike(group, model)
    state = _state(model)
    for variable, value in zip(state, distributed.broadcast([v._value for v in state])):
        variable._value = value
    model._initial_epoch = group.exchange("resuming", getattr(model, "_initial_epoch", None))[0]
    model._aligned_variables = tuple(map(id, model.variables))


def is_aligned(model: Any) -> bool:
    return getattr(model, "_aligned_variables", None) == tuple(map(id, model.variables))
