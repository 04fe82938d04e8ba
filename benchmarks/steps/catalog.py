"""Whole steps, as a user would hand them to `jax.jit`. The optimizer is left out: it is the same on both sides."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.steps import networks, ports

BF16, F32 = jnp.bfloat16, jnp.float32
Body = Callable[..., jax.Array]


class Step(NamedTuple):
    """`function(parameters, *inputs)`, with the shapes of those."""

    function: Callable[..., Any]
    parameters: Any
    inputs: list[jax.ShapeDtypeStruct]

    def arguments(self) -> list[Any]:
        """They are drawn on the host, so nothing is compiled for them."""
        random = np.random.default_rng(0)

        def drawn(like: jax.ShapeDtypeStruct, scale: float = 1) -> np.ndarray:
            return np.resize(random.standard_normal(min(like.size, 999_983), np.float32) * scale, like.shape).astype(
                like.dtype
            )

        def parameter(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
            name = jax.tree_util.keystr(path[-1:], simple=True)
            if name == "kernel" or (name == "weight" and like.ndim > 1):
                return drawn(like, (like.size / like.shape[-(name == "kernel")]) ** -0.5)
            return np.full(like.shape, name in ("scale", "weight", "var"), like.dtype)

        return jax.device_put([jax.tree.map_with_path(parameter, self.parameters), *map(drawn, self.inputs)])


class Model(nn.Module):
    body: Body

    @nn.compact
    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return self.body(*inputs)


def infer(body: Body, dtype: Any, *shapes: tuple[int, ...]) -> Step:
    model, inputs = Model(body), [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return Step(model.apply, jax.eval_shape(model.init, jax.random.key(0), *inputs), inputs)


def train(body: Body, dtype: Any, *shapes: tuple[int, ...]) -> Step:
    forward = infer(body, dtype, *shapes)

    def step(variables: Any, *inputs: jax.Array) -> Any:
        def loss(parameters: Any) -> tuple[jax.Array, Any]:
            y, state = forward.function({**variables, "params": parameters}, *inputs, mutable=["batch_stats"])
            return jnp.mean(jnp.square(y.astype(F32))), state

        return jax.value_and_grad(loss, has_aux=True)(variables["params"])

    return forward._replace(function=step)


def train_privately(body: Body, dtype: Any, shape: tuple[int, ...]) -> Step:
    """Per-example gradients, clipped and summed."""
    one = train(body, dtype, shape)

    def step(variables: Any, x: jax.Array) -> Any:
        gradients = jax.vmap(one.function, (None, 0))(variables, x[:, None])[1]
        norm = jnp.sqrt(sum(jnp.square(g).reshape(len(x), -1).sum(1) for g in jax.tree.leaves(gradients)))
        return jax.tree.map(lambda g: jnp.tensordot(1 / jnp.maximum(norm, 1), g, 1), gradients)

    return one._replace(function=step)


def train_periodic() -> Step:
    step = jax.value_and_grad(lambda model, x: jnp.mean(jnp.square(jax.vmap(model)(x) - x)))
    return Step(step, jax.eval_shape(networks.PeriodicResNet), [jax.ShapeDtypeStruct((32, 2, 128, 128), F32)])


def port(model: Body, parameters: Any, dtype: Any, *shapes: tuple[int, ...], trains: bool = True) -> Step:
    """It trains on the mean absolute error from its first input."""

    def loss(parameters: Any, *inputs: jax.Array) -> jax.Array:
        return jnp.abs(model(parameters, *inputs).astype(F32) - inputs[0]).mean()

    inputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return Step(jax.value_and_grad(loss) if trains else model, parameters, inputs)


STEPS: dict[str, Callable[[], Step]] = {
    "resnet50": partial(train, networks.resnet50, BF16, (256, 224, 224, 3)),
    "resnet50_inference": partial(infer, partial(networks.resnet50, train=False), BF16, (256, 224, 224, 3)),
    "efficientnet_b0": partial(train, networks.efficientnet_b0, BF16, (256, 224, 224, 3)),
    "convnext_t": partial(train, networks.convnext_t, BF16, (128, 224, 224, 3)),
    "unet3d": partial(train, networks.unet3d, BF16, (2, 128, 128, 128, 1)),
    "private_wide_resnet": partial(train_privately, networks.wide_resnet, F32, (256, 32, 32, 3)),
    "vae_decoder": partial(infer, networks.vae_decoder, BF16, (1, 128, 128, 16)),
    "diffusion_unet": partial(train, networks.diffusion_unet, BF16, (64, 64, 64, 3), (64, 128)),
    "vocoder": partial(infer, networks.vocoder, BF16, (16, 512, 80)),
    "periodic_equinox": train_periodic,
    "cyclegan": partial(port, ports.cyclegan, ports.cyclegan_shapes(), BF16, (16, 3, 256, 256)),
    "diffwave": partial(port, ports.diffwave, ports.diffwave_shapes(), F32, (16, 1, 16000), (16, 512)),
    "esrgan": partial(port, ports.esrgan, ports.esrgan_shapes(), jnp.float16, (4, 3, 128, 128), trains=False),
}
