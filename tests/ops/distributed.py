"""One process's part of a training step across two, on the emulated kernels. It takes an address and its index."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv
from tests.harness import CHANNELS_LAST, Pick, running_on


def step(filters, x):
    def loss(filters):
        y = x
        for w in filters:
            y = lax.conv_general_dilated(y, w, (1, 1), "SAME", dimension_numbers=CHANNELS_LAST[2], precision="highest")
            y = jax.nn.relu(jax.nn.standardize(y, (0, 1, 2)))
        return jnp.square(y - x).mean()

    value, gradients = jax.value_and_grad(loss)(filters)
    return value, [w - gradient for w, gradient in zip(filters, gradients, strict=True)]


def main(address, index):
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address, initialization_timeout=200)
    random = np.random.default_rng(0)
    *filters, x = (random.standard_normal(shape, np.float32) for shape in ((3, 3, 8, 8), (3, 3, 8, 8), (4, 8, 6, 8)))
    wanted = jax.tree.leaves(jax.jit(step)(filters, x))
    for name, spec in (("batch", jax.P("data")), ("pixels", jax.P(None, "data"))):
        with jax.set_mesh(jax.make_mesh((4,), ("data",))), running_on("emulated", Pick()):
            arguments = jax.device_put(filters, jax.P()), jax.device_put(x, spec)
            compiled = jax.jit(jaxconv.accelerate(step)).lower(*arguments).compile()
        assert "jaxconv_backward_weight" in compiled.as_text()
        for got, want in zip(jax.tree.leaves(compiled(*arguments)), wanted, strict=True):
            np.testing.assert_allclose(got, want, 0, 1e-5)
        print(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
