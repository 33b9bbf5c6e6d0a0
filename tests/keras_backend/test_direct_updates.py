"""`optimizer.apply` compiles by itself, and nobody can tell."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import rabbet
from call_paths import (
    Penalty,
    X,
    check,
    patch,
    spying,
    stack,
    subclass,
)


def descend(optimizer, model, steps=4):
    weights, seen, model.run_eagerly = model.trainable_weights, [], True
    for _ in range(steps):
        gradients = rabbet.grad(lambda _: ops.sum(model(X) ** 2))(weights)
        optimizer.apply_gradients(zip(gradients, weights))
        seen.append((model.get_weights(), [np.array(x) for x in optimizer.variables]))
    return seen


SCHEDULE = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
OPTIMIZERS = {
    "adamw": lambda: keras.optimizers.AdamW(SCHEDULE, weight_decay=0.5, global_clipnorm=1.0),
    "ema": lambda: keras.optimizers.SGD(0.01, 0.5, use_ema=True, ema_overwrite_frequency=3),
    "accumulation": lambda: keras.optimizers.RMSprop(0.1, gradient_accumulation_steps=2),
    "loss scaling": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(10.0)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_update_of_a_hand_written_loop_is_compiled(name):
    def script():
        return descend(OPTIMIZERS[name](), stack(layers.Dense(2, kernel_constraint="unit_norm")))

    check(script, runs=3)


def test_an_update_follows_its_settings_and_its_variables():
    def script():
        optimizer, models = keras.optimizers.SGD(0.01), [stack(layers.Dense(2)) for _ in range(2)]
        optimizer.build([weight for model in models for weight in model.weights])
        seen = [descend(optimizer, model, 2) for model in models]
        optimizer.learning_rate = 0.02
        seen.append(descend(optimizer, models[0], 1))
        optimizer.clipvalue = 0.1
        seen.append(descend(optimizer, models[0], 2))
        with pytest.raises(ValueError, match="Unknown variable"):
            descend(optimizer, stack(layers.Dense(2)))
        return seen

    check(script, runs=4)


# Each is given an optimizer, a weight, a list of calls and `monkeypatch.setattr`.
UPDATE_HOOKS = {
    "a constraint": lambda _, weight, calls, __: setattr(
        weight, "_constraint", Penalty(calls, abs)
    ),
    "a subclass": lambda sgd, _, calls, __: subclass(sgd, "_clip_gradients", calls),
    "a private method": lambda sgd, _, calls, __: patch(sgd, "_clip_gradients", calls),
    "the class": lambda sgd, _, calls, by: patch(type(sgd), "update_step", calls, by),
    "a rate": lambda sgd, _, calls, __: setattr(sgd, "learning_rate", spying(calls, lambda: 0.1)),
}


@pytest.mark.parametrize("hook", UPDATE_HOOKS)
def test_the_users_code_runs_in_each_update(hook):
    def script():
        optimizer, model, calls = (
            keras.optimizers.SGD(0.01),
            stack(layers.Dense(2, use_bias=False)),
            [],
        )
        descend(optimizer, model, 2)
        with pytest.MonkeyPatch.context() as patcher:
            UPDATE_HOOKS[hook](optimizer, model.weights[0], calls, patcher.setattr)
            seen = descend(optimizer, model)
        assert len(calls) >= 4
        return seen, len(calls)

    check(script, runs=1)
