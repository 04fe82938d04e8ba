"""Trains a small nnx network on all local devices, with the batch sharded among them.

Without GPUs, `JAX_NUM_CPU_DEVICES=4 python -m examples.data_parallel` shows it on lax.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxconv.nnx

BATCH_A_DEVICE, STEPS = 16, 60


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        layer = partial(jaxconv.nnx.ConvBatchNorm, kernel_size=(3, 3), activation="relu", dtype=jnp.bfloat16, rngs=rngs)
        self.layers = nnx.Sequential(layer(1, 32), layer(32, 64, strides=2))
        self.head = nnx.Linear(4 * 4 * 64, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.layers(images).reshape(len(images), -1))


# Nothing in the step knows of devices. Each convolves its own examples, and the norms see the whole batch.
@nnx.jit
def step(network: Network, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> jax.Array:
    def loss(network: Network) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(network(images), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(network)
    optimizer.update(network, gradients)
    return value


def main() -> None:
    digits, random = load_digits(), np.random.default_rng(0)
    images, labels = digits.images[..., None] / 16, digits.target
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))):
        network = Network(nnx.Rngs(0))
        optimizer = nnx.Optimizer(network, optax.adam(3e-3), wrt=nnx.Param)
        for index in range(1, STEPS + 1):
            chosen = random.choice(len(images), BATCH_A_DEVICE * jax.device_count())
            loss = step(network, optimizer, *jax.device_put((images[chosen], labels[chosen]), jax.P("data")))
            if index % 20 == 0:
                print(f"step {index} on {jax.device_count()} devices: loss {loss:.3f}")


if __name__ == "__main__":
    main()
