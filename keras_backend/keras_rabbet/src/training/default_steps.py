"""What a model does with one batch, unless its class overrides that."""

import warnings
from typing import Any

from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight
from keras.src.trainers.trainer import BaseTrainer

import rabbet
from keras_rabbet.src.base.replica_context import replica_context
from keras_rabbet.src.ops.transforms import gradients_of
from keras_rabbet.src.training.batches import count_samples

Logs = dict[str, Any]


class DefaultSteps(BaseTrainer):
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
