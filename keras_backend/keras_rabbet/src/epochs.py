"""One pass of a step function over the data, with the callbacks around each batch."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import optree
from keras.src.callbacks import Callback, CallbackList, ProgbarLogger
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils.python_utils import pythonify_logs

from keras_rabbet.src.data.adapter import DatasetAdapter, is_dataset
from keras_rabbet.src.data.arrays import batches_of
from keras_rabbet.src.parallel import job
from keras_rabbet.src.parallel.sharding import ShardingAdapter
from keras_rabbet.src.training.batches import as_arrays, with_arrays
from keras_rabbet.src.training.default_steps import Logs
from keras_rabbet.src.training.outputs import Outputs
from keras_rabbet.src.training.step_function import StepFunction
from rabbet import Tensor
from rabbet.core.context import context
from rabbet.runtime import devices


class _Epochs(EpochIterator):
    def _get_iterator(self) -> Iterator[Any]:
        return batches_of(self.data_adapter)


def epoch_iterator(
    model: Any, x: Any, y: Any = None, sample_weight: Any = None, shard: bool = True, **options: Any
) -> EpochIterator:
    data = with_arrays(model, (x, y, sample_weight))
    if shard and (group := job.current()):
        data = (ShardingAdapter(group, model, data, **options),)
    elif is_dataset(x):
        data = (DatasetAdapter(*data, **options),)
    return _Epochs(*data, steps_per_execution=model.steps_per_execution, **options)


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


def _batch_watchers(hooks: CallbackList, mode: str) -> set[type]:
    """The classes of the callbacks that have a hook of their own on the batches of `mode`."""
    names = [f"on_{kind}batch_{edge}" for kind in ("", f"{mode}_") for edge in ("begin", "end")]
    return {type(hooks)} - {CallbackList} | {
        type(callback)
        for callback in hooks.callbacks
        for name in names
        if getattr(getattr(callback, name, None), "__func__", None) is not getattr(Callback, name)
    }


def _staged_ahead(function: Any, batches: EpochIterator) -> Iterator[tuple[int, int, Any]]:
    """Once a step is known to read strings, a thread does that for each batch during the step
    before."""
    waiting = None
    with contextlib.ExitStack() as stack:
        for first, last, data in batches:
            if not function.reads_strings:
                yield first, last, data
                continue
            if waiting is None:
                thread = stack.enter_context(ThreadPoolExecutor(1, "rabbet-strings"))
            ready, waiting = waiting, (first, last, thread.submit(function.staging(data)))
            if ready:
                yield *ready[:2], ready[2].result()
        if waiting:
            yield *waiting[:2], waiting[2].result()


def _run_batches(
    function: Callable[[], Any],
    batches: EpochIterator,
    begin: Callable[[int], None] | None,
    end: Callable[[int, Any], None],
    is_stopped: Callable[[], bool],
    is_watched: bool,
) -> None:
    """Reading a batch's result makes the host wait for a GPU. So unless a callback watches, which
    may change the model between batches, that is left until the next batch has been queued."""
    lag = int(not is_watched and devices.choose().gpu is not None)
    unread: collections.deque[tuple[int, Any]] = collections.deque()
    may_look_ahead = not is_watched and type(function()) is StepFunction
    with (
        contextlib.nullcontext() if is_watched else devices.running_ahead(),
        # Then, too, large arrays are compared with the traces only once.
        context.using(quiet_loop=None if is_watched else object()),
    ):
        for first, last, data in _staged_ahead(function(), batches) if may_look_ahead else batches:
            if begin:
                begin(first)
            unread.append((last, function()(data)))
            if len(unread) > lag:
                end(*unread.popleft())
            if is_stopped():
                break
        while unread:
            end(*unread.popleft())


def _fetched(logs: Any) -> Any:
    """Fetching them may raise a batch's late error, which Keras's conversion would swallow."""
    return optree.tree_map(lambda x: x.numpy() if isinstance(x, Tensor) else x, logs)


def run_epoch(model: Any, batches: EpochIterator, hooks: CallbackList, mode: str) -> Logs:
    """One pass of training or testing, until a callback stops it."""
    logs: Logs = {}
    function = getattr(model, f"{mode}_function")
    flag = "stop_training" if mode == "train" else "stop_evaluating"
    watchers = _batch_watchers(hooks, mode)
    is_watched = bool(watchers - {ProgbarLogger})

    def end(last: int, batch_logs: Logs) -> None:
        nonlocal logs
        logs = batch_logs
        if watchers:
            getattr(hooks, f"on_{mode}_batch_end")(last, logs if is_watched else _fetched(logs))

    _run_batches(
        lambda: function,
        batches,
        getattr(hooks, f"on_{mode}_batch_begin") if watchers else None,
        end,
        lambda: should_stop(model, flag),
        is_watched,
    )
    return pythonify_logs(model._get_metrics_result_or_logs(logs))


def predict_batches(
    model: Any, batches: EpochIterator, hooks: CallbackList, is_sharded: bool
) -> Outputs:
    """The outputs of all batches, until a callback stops the pass."""
    outputs = Outputs(math.ceil((batches.num_batches or 0) / batches.steps_per_execution))
    watchers = _batch_watchers(hooks, "predict")
    is_watched = bool(watchers - {ProgbarLogger})

    def end(last: int, result: Any) -> None:
        if is_watched:
            result = as_arrays(result)
        if watchers:
            hooks.on_predict_batch_end(last, {"outputs": result} if is_watched else None)
        outputs.add(result)

    _run_batches(
        lambda: model.predict_function,  # A callback may replace it.
        batches,
        hooks.on_predict_batch_begin if watchers else None,
        end,
        lambda: should_stop(model, "stop_predicting") if is_sharded else model.stop_predicting,
        is_watched,
    )
    return outputs
