"""Whole steps, as a user would hand them to `jax.jit`. Only those that donate their state have an optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.steps import everyday, networks, ports, published, recurrent
from benchmarks.steps.applications import application
from benchmarks.steps.step import Step

BF16, F32 = jnp.bfloat16, jnp.float32
Body = Callable[..., jax.Array]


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


def train_with_adamw(body: Body, dtype: Any, shape: tuple[int, ...]) -> Step:
    gradients_of, optimizer = train(body, dtype, shape), optax.adamw(1e-3)

    def step(state: Any, x: jax.Array) -> Any:
        variables = state["variables"]
        (loss, statistics), gradients = gradients_of.function(variables, x)
        updates, moments = optimizer.update(gradients, state["optimizer"], variables["params"])
        variables = {**statistics, "params": optax.apply_updates(variables["params"], updates)}
        return {"variables": variables, "optimizer": moments}, loss

    variables = gradients_of.parameters
    state = {"variables": variables, "optimizer": jax.eval_shape(optimizer.init, variables["params"])}
    return Step(step, state, gradients_of.inputs, donates=True)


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
    "resnet50_adamw": partial(train_with_adamw, networks.resnet50, F32, (32, 224, 224, 3)),
    "resnet50_one_image": partial(infer, partial(networks.resnet50, train=False), BF16, (1, 224, 224, 3)),
    "causal_decoder": partial(infer, everyday.causal_decoder, BF16, (3, 1, 4, 64, 96, 16)),
    "world_model": partial(train, everyday.world_model, BF16, (1024, 64, 64, 3)),
    "segmenter": partial(train, everyday.segmenter, F32, (16, 256, 256, 3)),
    "rollout": partial(train, everyday.rollout, F32, (16, 96, 96, 4)),
    "scanned_layers": partial(train, everyday.scanned_layers, BF16, (512, 19, 19, 17)),
    "conv_lstm": partial(train, recurrent.conv_lstm, BF16, (32, 20, 32, 32, 16)),
    "flow_refinement": partial(train, recurrent.flow_refinement, BF16, (2, 8, 368, 496, 3)),
    "nafnet": partial(train, published.nafnet, BF16, (32, 256, 256, 3)),
    "poolformer": partial(train, published.poolformer, BF16, (256, 224, 224, 3)),
    "semantic_fpn": partial(train, published.semantic_fpn, BF16, (16, 512, 1024, 3)),
    "whisper_encoder": partial(train, published.whisper_encoder, BF16, (16, 3000, 80)),
    "keras_efficientnetv2": partial(application, "EfficientNetV2B0", "mixed_bfloat16", 256, 224),
    "keras_mobilenetv3_f32": partial(application, "MobileNetV3Large", "float32", 128, 224),
    "keras_convnext": partial(application, "ConvNeXtTiny", "mixed_bfloat16", 128, 224),
    "keras_densenet_f16": partial(application, "DenseNet121", "mixed_float16", 64, 224),
    "keras_inception_predict": partial(application, "InceptionV3", "mixed_bfloat16", 256, 299, trains=False),
}
