"""One pass of a step function over the data, with the callbacks around each batch."""

import contextlib
import math
from typing import Any

from keras.src.callbacks import Callback, CallbackList
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils.python_utils import pythonify_logs

from keras_rabbet.src.parallel import job
from keras_rabbet.src.parallel.sharding import ShardingAdapter
from keras_rabbet.src.training.batches import as_arrays, with_arrays
from keras_rabbet.src.training.default_steps import Logs
from keras_rabbet.src.training.outputs import Outputs
from rabbet.core.context import context
from rabbet.runtime.devices import running_ahead


def epoch_iterator(
    model: Any, x: Any, y: Any = None, sample_weight: Any = None, shard: bool = True, **options: Any
) -> EpochIterator:
    data = with_arrays(model, (x, y, sample_weight))
    if shard and (group := job.current()):
        data = (ShardingAdapter(group, model, data, **options),)
    return EpochIterator(*data, steps_per_execution=model.steps_per_execution, **options)


def callback_list(
    model: Any, callbacks: Any, batches: EpochIterator, verbose: Any, **options: Any
) -> CallbackList:
    if not isinstance(callbacks, CallbackList):
        options = {"epochs": 1, "steps": batches.num_batches, "verbose": verbose, **options}
        callbacks = CallbackList(callbacks, add_progbar=verbose != 0, model=model, **options)
    job.silence(callbacks)
    return callbacks


def should_stop(model: Any, flag: str) -> bool:
    """Whether a callback, on any rank, has set this flag of the model."""
    if is_set := job.on_any_rank(flag, getattr(model, flag)):
        setattr(model, flag, True)
    return is_set


def _watches_batches(hooks: CallbackList, mode: str) -> bool:
    """Whether any callback has a hook of its own on the batches of `mode`."""
    names = [f"on_{kind}batch_{edge}" for kind in ("", f"{mode}_") for edge in ("begin", "end")]
    return type(hooks) is not CallbackList or any(
        getattr(getattr(callback, name, None), "__func__", None) is not getattr(Callback, name)
        for callback in hooks.callbacks
        for name in names
    )


def _looping(is_watched: bool) -> contextlib.AbstractContextManager[None]:
    """Without a callback between its batches, a loop compares large arrays with its traces once."""
    return context.using(quiet_loop=None if is_watched else object())


def run_epoch(model: Any, batches: EpochIterator, hooks: CallbackList, mode: str) -> Logs:
    """One pass of training or testing, until a callback stops it."""
    logs: Logs = {}
    function = getattr(model, f"{mode}_function")
    flag = "stop_training" if mode == "train" else "stop_evaluating"
    is_watched = _watches_batches(hooks, mode)
    # Reading a batch's logs makes the host wait for a GPU, so it is done only on demand.
    with contextlib.nullcontext() if is_watched else running_ahead(), _looping(is_watched):
        for first, last, data in batches:
            if is_watched:
                getattr(hooks, f"on_{mode}_batch_begin")(first)
            logs = function(data)
            if is_watched:
                getattr(hooks, f"on_{mode}_batch_end")(last, logs)
            if should_stop(model, flag):
                break
    return pythonify_logs(model._get_metrics_result_or_logs(logs))


def predict_batches(
    model: Any, batches: EpochIterator, hooks: CallbackList, is_sharded: bool
) -> Outputs:
    """The outputs of all batches, until a callback stops the pass."""
    outputs = Outputs(math.ceil((batches.num_batches or 0) / batches.steps_per_execution))
    is_watched = _watches_batches(hooks, "predict")
    with _looping(is_watched):
        for first, last, data in batches:
            if is_watched:
                hooks.on_predict_batch_begin(first)
            arrays = as_arrays(model.predict_function(data))
            if is_watched:
                hooks.on_predict_batch_end(last, {"outputs": arrays})
            outputs.add(arrays)
            if should_stop(model, "stop_predicting") if is_sharded else model.stop_predicting:
                break
    return outputs
