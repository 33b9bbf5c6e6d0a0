"""`fit`, `evaluate` and `predict`, and the steps that they run."""

import contextlib
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend import config
from keras.src.callbacks import Callback, CallbackList
from keras.src.optimizers import Optimizer
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.data_adapter_utils import (
    class_weight_to_sample_weights,
    unpack_x_y_sample_weight,
)
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.trainers.trainer import BaseTrainer
from keras.src.utils.python_utils import pythonify_logs
from keras.src.utils.traceback_utils import filter_traceback

import rabbet
from keras_rabbet.src.base.replica_context import replica_context
from keras_rabbet.src.compat import patches
from keras_rabbet.src.ops.transforms import gradients_of
from keras_rabbet.src.parallel import job
from keras_rabbet.src.parallel.dealing import Dealer
from keras_rabbet.src.parallel.step_function import ParallelStepFunction
from keras_rabbet.src.training import building, slots
from keras_rabbet.src.training.batches import concatenate, count_samples, first_batch, with_arrays
from keras_rabbet.src.training.step_function import StepFunction
from keras_rabbet.src.variable import restoring
from rabbet.core.context import context
from rabbet.runtime.devices import running_ahead

patches.install()  # Of the modules that Keras must load, this is the last.

Logs = dict[str, Any]

_last = operator.itemgetter(-1)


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


def _without_torch_classes(config: Any) -> Any:
    """On torch, Keras swaps its optimizers for subclasses of the same name, and saves those."""
    if isinstance(config, list):
        return list(map(_without_torch_classes, config))
    if not isinstance(config, dict):
        return config
    if str(config.get("module")).startswith("keras.src.backend.torch.optimizers."):
        config = {**config, "module": "keras.optimizers", "registered_name": None}
    return {key: _without_torch_classes(value) for key, value in config.items()}


class Trainer(BaseTrainer):
    def __init__(self) -> None:
        super().__init__()
        self.train_function: Any = None
        self.test_function: Any = None
        self.predict_function: Any = None

    def compile_from_config(self, config: Any) -> None:
        super().compile_from_config(_without_torch_classes(config))

    def train_step(self, data: Any) -> Logs:
        x, y, sample_weight = unpack_x_y_sample_weight(data)

        def objective() -> tuple[Any, Any]:
            y_pred, loss = self._forward_with_loss(x, y, sample_weight, training=True)
            if (replica := replica_context.replica) and rabbet.tensor(loss).shape:
                loss = replica.total(rabbet.sum(loss))  # Unreduced, it counts as its sum.
            return loss if self.optimizer is None else self.optimizer.scale_loss(loss), y_pred

        weights = self.trainable_weights
        y_pred, gradients = gradients_of(objective, weights)
        if weights:
            self.optimizer.apply_gradients(zip(gradients, weights))
        else:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def test_step(self, data: Any) -> Logs:
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        y_pred, _ = self._forward_with_loss(x, y, sample_weight, training=False)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def predict_step(self, data: Any) -> Any:
        return self._forward(unpack_x_y_sample_weight(data)[0], training=False)

    def _forward(self, x: Any, training: bool) -> Any:
        return self(x, training=training) if self._call_has_training_arg else self(x)

    def _forward_with_loss(self, x: Any, y: Any, weight: Any, training: bool) -> tuple[Any, Any]:
        if (samples := count_samples(x)) == 0:
            raise ValueError("The batch holds no samples, so it has no loss.")
        y_pred = self._forward(x, training)
        loss = self._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=weight, training=training)
        self._loss_tracker.update_state(rabbet.stop_gradient(loss), sample_weight=samples)
        return y_pred, loss

    def _make_function(self, mode: str, force: bool, merge: Callable[[list[Any]], Any]) -> Any:
        name, kind = f"{mode}_function", ParallelStepFunction if job.current() else StepFunction
        function = getattr(self, name)
        if (
            force
            or function is None
            or (type(function) is StepFunction and kind is not StepFunction)
        ):
            setattr(self, name, kind(self, f"{mode}_step", merge))
        return getattr(self, name)

    def make_train_function(self, force: bool = False) -> Any:
        return self._make_function("train", force, _last)

    def make_test_function(self, force: bool = False) -> Any:
        return self._make_function("test", force, _last)

    def make_predict_function(self, force: bool = False) -> Any:
        return self._make_function("predict", force, concatenate)

    def _batches(
        self, x: Any, y: Any = None, sample_weight: Any = None, deal: bool = True, **options: Any
    ) -> EpochIterator:
        data = with_arrays(self, (x, y, sample_weight))
        if deal and (group := job.current()):
            data = (Dealer(group, self, data, **options),)
        return EpochIterator(*data, steps_per_execution=self.steps_per_execution, **options)

    def _build_on(self, batch: Any, mode: str) -> None:
        step = getattr(getattr(self, f"{mode}_step"), "__func__", None)
        building.build(self, batch, has_own_step=step is not getattr(Trainer, f"{mode}_step"))

    def _build_for(self, batches: EpochIterator, mode: str) -> None:
        if job.on_any_rank("building", self._needs_building(mode)):
            self._build_on(first_batch(batches.data_adapter), mode)
        batches.reset()

    def _needs_building(self, mode: str) -> bool:
        """Once a step exists, what is still unbuilt is a part that it may never use."""
        return getattr(self, f"{mode}_function") is None and any(self._get_unbuilt_components())

    def _callback_list(
        self, callbacks: Any, batches: EpochIterator, verbose: Any, **options: Any
    ) -> CallbackList:
        if not isinstance(callbacks, CallbackList):
            options = {"epochs": 1, "steps": batches.num_batches, "verbose": verbose, **options}
            callbacks = CallbackList(callbacks, add_progbar=verbose != 0, model=self, **options)
        job.silence(callbacks)
        return callbacks

    def _is_told_to(self, flag: str) -> bool:
        """Whether a callback, on any rank, has set this flag."""
        if is_set := job.on_any_rank(flag, getattr(self, flag)):
            setattr(self, flag, True)
        return is_set

    def _run_epoch(self, function: Any, batches: EpochIterator, hooks: Any, mode: str) -> Logs:
        """One pass of training or testing, until a callback stops it."""
        logs: Logs = {}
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
                if self._is_told_to(flag):
                    break
        return pythonify_logs(self._get_metrics_result_or_logs(logs))

    @filter_traceback
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: Any = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> Any:
        self._assert_compile_called("fit")
        if (limit := config.max_epochs()) and limit < epochs:
            warnings.warn(f"Limiting epochs to {limit}", stacklevel=2)
            epochs = limit
        if validation_split and validation_data is None:
            (x, y, sample_weight), validation_data = array_slicing.train_validation_split(
                with_arrays(self, (x, y, sample_weight)), validation_split
            )
        batches = self._batches(
            x,
            y=y,
            sample_weight=sample_weight,
            batch_size=batch_size,
            steps_per_epoch=steps_per_epoch,
            shuffle=shuffle,
            class_weight=class_weight,
        )
        validate = self._validator(
            validation_data, validation_batch_size or batch_size, validation_steps
        )
        self._build_for(batches, "train")
        hooks = self._callback_list(callbacks, batches, verbose, epochs=epochs, add_history=True)
        self.stop_training = False
        self.make_train_function()

        logs: Logs = {}
        hooks.on_train_begin()
        job.align(self)  # After a backup has been restored.
        for epoch in range(self._initial_epoch or initial_epoch, epochs):
            self.reset_metrics()
            hooks.on_epoch_begin(epoch)
            logs = self._run_epoch(self.train_function, batches, hooks, "train")
            if validate and self._should_eval(epoch, validation_freq):
                logs.update({f"val_{name}": value for name, value in validate(hooks).items()})
            hooks.on_epoch_end(epoch, logs)
            if self._is_told_to("stop_training"):
                break
        if isinstance(self.optimizer, Optimizer) and epochs > 0:
            slots.finalize(self.optimizer, self.trainable_weights)
        hooks.on_train_end(logs)
        return self.history

    def _validator(
        self, data: Any, batch_size: int | None, steps: int | None
    ) -> Callable[[CallbackList], Logs] | None:
        if data is None:
            return None
        x, y, weight = unpack_x_y_sample_weight(data)
        given = {"y": y, "sample_weight": weight, "batch_size": batch_size}
        batches = self._batches(x, steps_per_epoch=steps, **given)

        def validate(hooks: CallbackList) -> Logs:
            # Through `evaluate`, which a model may override, by the protocol that Keras's other
            # trainers use to keep one iterator for all epochs.
            self._eval_epoch_iterator = batches
            try:
                options = {"return_dict": True, "_use_cached_eval_dataset": True}
                return self.evaluate(x=x, steps=steps, callbacks=hooks, **given, **options)
            finally:
                del self._eval_epoch_iterator

        return validate

    @filter_traceback
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        self._assert_compile_called("evaluate")
        is_validation = kwargs.pop("_use_cached_eval_dataset", False)
        if kwargs:
            raise ValueError(f"Arguments not recognized: {kwargs}")
        given = {"y": y, "sample_weight": sample_weight, "batch_size": batch_size}
        batches = (
            self._eval_epoch_iterator
            if is_validation
            else self._batches(x, steps_per_epoch=steps, **given)
        )
        self._build_for(batches, "test")
        hooks = self._callback_list(callbacks, batches, verbose)
        self.stop_evaluating = False
        self.make_test_function()

        hooks.on_test_begin()
        if not is_validation:
            job.align(self)
        self.reset_metrics()
        logs = self._run_epoch(self.test_function, batches, hooks, "test")
        hooks.on_test_end(logs)
        return logs if return_dict else self._flatten_metrics_in_order(logs)

    @filter_traceback
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        is_shared = job.is_sharding()  # Otherwise each rank predicts for itself.
        batches = self._batches(x, deal=is_shared, batch_size=batch_size, steps_per_epoch=steps)
        hooks = self._callback_list(callbacks, batches, verbose)
        self.stop_predicting = False
        self.make_predict_function()

        hooks.on_predict_begin()
        if is_shared:
            job.align(self)
        outputs = []
        with _looping(_watches_batches(hooks, "predict")):
            for first, last, data in batches:
                hooks.on_predict_batch_begin(first)
                result = self.predict_function(data)
                outputs.append(tree.map_structure(np.asarray, result, none_is_leaf=False))
                hooks.on_predict_batch_end(last, {"outputs": outputs[-1]})
                if self._is_told_to("stop_predicting") if is_shared else self.stop_predicting:
                    break
        hooks.on_predict_end()
        if not outputs:
            raise ValueError("predict() needs at least one sample, but `x` holds none.")
        return concatenate(outputs)

    def _run_once(self, mode: str, data: Any, return_dict: bool) -> Any:
        if self._needs_building(mode):
            self._build_on(data, mode)
        function = getattr(self, f"make_{mode}_function")()
        with restoring(self.metrics_variables):
            self.reset_metrics()
            logs = pythonify_logs(function([data]))
        return logs if return_dict else self._flatten_metrics_in_order(logs)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        self._assert_compile_called("train_on_batch")
        if class_weight is not None:
            if sample_weight is not None:
                raise ValueError(
                    "Arguments `sample_weight` and `class_weight` cannot be specified at the same "
                    "time. Fold the class weights into `sample_weight`."
                )
            sample_weight = class_weight_to_sample_weights(y, class_weight)
        return self._run_once("train", (x, y, sample_weight), return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        self._assert_compile_called("test_on_batch")
        return self._run_once("test", (x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        self.make_predict_function()
        return tree.map_structure(np.array, self.predict_function([(x,)]), none_is_leaf=False)
