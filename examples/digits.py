"""Trains a Flax CNN with batch norm on scikit-learn's handwritten digits, with jaxconv and with lax from one seed."""

import statistics
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxconv

BATCH, STEPS = 64, 240


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, *, training: bool) -> jax.Array:
        for features, stride in ((32, 2), (64, 2), (64, 1)):
            x = nn.Conv(features, (3, 3), stride, use_bias=False, dtype=jnp.bfloat16)(x)
            x = nn.relu(nn.BatchNorm(not training, momentum=0.9, dtype=jnp.bfloat16)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def train(*, with_jaxconv: bool) -> tuple[float, float, Any]:
    """Returns the test accuracy, the median seconds of a step, and how the step's convolutions run."""
    digits = load_digits()
    enlarged = np.kron(digits.images / 16, np.ones((2, 2)))[..., None]
    images, test_images, labels, test_labels = train_test_split(
        np.float32(enlarged), np.int32(digits.target), test_size=0.2, random_state=0
    )
    network, optimizer = Network(), optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))

    def step(variables: Any, state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
        def loss(parameters: Any) -> tuple[jax.Array, Any]:
            own = {**variables, "params": parameters}
            logits, changed = network.apply(own, images, training=True, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

        gradients, changed = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(gradients, state)
        return {**changed, "params": optax.apply_updates(variables["params"], updates)}, state

    # This line is all that it takes to use jaxconv.
    jitted = jax.jit(jaxconv.accelerate(step) if with_jaxconv else step, donate_argnums=(0, 1))

    variables = jax.jit(partial(network.init, training=False))(jax.random.key(0), images[:BATCH])
    state, random, seconds = optimizer.init(variables["params"]), np.random.default_rng(0), []
    for _ in range(STEPS):
        chosen = random.choice(len(images), BATCH, replace=False)
        batch = jax.block_until_ready(jax.device_put((images[chosen], labels[chosen])))
        start = time.perf_counter()
        variables, state = jax.block_until_ready(jitted(variables, state, *batch))
        seconds.append(time.perf_counter() - start)

    logits = jax.jit(partial(network.apply, training=False))(variables, test_images)
    accuracy = np.mean(np.argmax(logits, -1) == test_labels)
    return float(accuracy), statistics.median(seconds), jaxconv.explain(jitted, variables, state, *batch)


def main() -> None:
    device = jax.devices()[0]
    for name in ("jaxconv", "lax"):
        accuracy, seconds, kernels = train(with_jaxconv=name == "jaxconv")
        if name == "jaxconv" and "cuda" in device.client.platform_version.lower():
            print(f"Kernels on the {device.device_kind}:\n{kernels}\n")
        elif name == "jaxconv":
            print("JAX finds no NVIDIA GPU here, so jaxconv's convolutions ran on lax.\n")
        print(f"{name:8} test accuracy {accuracy:.1%}, {seconds * 1e3:.2f} ms a step")


if __name__ == "__main__":
    main()
