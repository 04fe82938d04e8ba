"""Trains a Flax CNN in bfloat16 on scikit-learn's handwritten digits, with jaxconv and with lax from one seed."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import lax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxconv

BATCH, STEPS = 64, 240
Convolve = Callable[..., jax.Array]


class Network(nn.Module):
    convolve: Convolve

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features, stride in ((32, 2), (64, 2), (64, 1)):
            # This argument is all that it takes to use jaxconv.
            x = nn.relu(nn.Conv(features, (3, 3), stride, dtype=jnp.bfloat16, conv_general_dilated=self.convolve)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def train(convolve: Convolve) -> tuple[float, float, Any]:
    """Returns the test accuracy, the median seconds of a step, and how the step's convolutions run."""
    digits = load_digits()
    enlarged = np.kron(digits.images / 16, np.ones((2, 2)))[..., None]
    images, test_images, labels, test_labels = train_test_split(
        np.float32(enlarged), np.int32(digits.target), test_size=0.2, random_state=0
    )
    network, optimizer = Network(convolve), optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))

    def loss(parameters: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(network.apply(parameters, images), labels).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(parameters: Any, state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(parameters, images, labels), state)
        return optax.apply_updates(parameters, updates), state

    parameters = jax.jit(network.init)(jax.random.key(0), images[:BATCH])
    state, random, seconds = optimizer.init(parameters), np.random.default_rng(0), []
    for _ in range(STEPS):
        chosen = random.choice(len(images), BATCH, replace=False)
        batch = jax.block_until_ready(jax.device_put((images[chosen], labels[chosen])))
        start = time.perf_counter()
        parameters, state = jax.block_until_ready(step(parameters, state, *batch))
        seconds.append(time.perf_counter() - start)

    accuracy = np.mean(np.argmax(jax.jit(network.apply)(parameters, test_images), -1) == test_labels)
    return float(accuracy), statistics.median(seconds), jaxconv.explain(step, parameters, state, *batch)


def main() -> None:
    device = jax.devices()[0]
    for name, convolve in (("jaxconv", jaxconv.conv_general_dilated), ("lax", lax.conv_general_dilated)):
        accuracy, seconds, kernels = train(convolve)
        if name == "jaxconv" and "cuda" in device.client.platform_version.lower():
            print(f"Kernels on the {device.device_kind}:\n{kernels}\n")
        elif name == "jaxconv":
            print("JAX finds no NVIDIA GPU here, so jaxconv's convolutions ran on lax.\n")
        print(f"{name:8} test accuracy {accuracy:.1%}, {seconds * 1e3:.2f} ms a step")


if __name__ == "__main__":
    main()
