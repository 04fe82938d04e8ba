"""Keras's own models and steps. The training steps have AdamW, clipping, an average of the weights and a metric."""

import os
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.steps.step import Step


def application(name: str, policy: str, batch: int, size: int, *, trains: bool = True) -> Step:
    """With the policy mixed_float16, Keras adds dynamic loss scaling."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.mixed_precision.set_global_policy(policy)
    random, base = np.random.default_rng(1), keras.Variable.__mro__[1]
    x, y = np.float32(random.integers(0, 256, (batch, size, size, 3))), random.integers(0, 1000, batch, np.int32)
    x = x if name.startswith(("Efficient", "MobileNetV3", "ConvNeXt")) else x / np.float32(127.5) - 1
    usual = base._initialize_with_initializer

    def on_the_host(variable: Any, initializer: Any) -> None:
        """Keras's own initializers compile a program for every shape."""
        if (count := np.prod(variable.shape)) <= 4:
            return usual(variable, initializer)
        values = np.full(variable.shape, type(initializer).__name__ == "Ones", variable.dtype)
        if variable.name == "kernel":
            values = random.standard_normal(variable.shape, np.float32) * np.float32(count / variable.shape[-1]) ** -0.5
        return variable._initialize(jax.device_put(values))

    with (
        mock.patch.object(base, "_initialize_with_initializer", on_the_host),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        shape = (size, size, 3)
        model = getattr(keras.applications, name)(weights=None, input_shape=shape, classifier_activation=None)
        optimizer = keras.optimizers.AdamW(1e-3, global_clipnorm=1.0, use_ema=True)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
        groups = [model.trainable_variables, model.non_trainable_variables]
        if trains:
            for each in (model._compile_loss, model._compile_metrics):
                each.build(y, np.zeros((batch, 1000), np.float32))
            model.optimizer.build(model.trainable_variables)
            groups += [model.optimizer.variables, model.metrics_variables]
    state = tuple([np.asarray(each.value) for each in group] for group in groups)
    return Step(model.train_step, state, [(x, y)], donates=True) if trains else Step(model.predict_step, state, [x])
