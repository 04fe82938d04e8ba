"""The jitted training steps of the model benchmark."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jaxconv
from benchmarks import networks


class Variant(NamedTuple):
    """One way to write a model. A drop-in is lax's own model under `jaxconv.accelerate`."""

    network: nn.Module
    accelerates: bool = False


@dataclass(frozen=True)
class Model:
    """`clips` takes a gradient for each example, and bounds its norm."""

    images: jax.ShapeDtypeStruct
    variants: dict[str, Variant]
    optimizer: Any
    clips: bool = False

    def step(self, variant: str) -> Any:
        """From (state, images, labels) to (state, loss)."""
        network, accelerates = self.variants[variant]
        apply = jaxconv.accelerate(network.apply) if accelerates else network.apply

        def loss(parameters: Any, others: Any, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
            logits, others = apply({"params": parameters} | others, images, mutable=list(others))
            return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), labels).mean(), others

        gradient = jax.value_and_grad(loss, has_aux=True)

        def clipped_gradient(parameters: Any, others: Any, images: jax.Array, labels: jax.Array) -> Any:
            (losses, _), each = jax.vmap(partial(gradient, parameters, others))(images[:, None], labels[:, None])
            scales = 1 / jnp.maximum(1, jax.vmap(optax.tree.norm)(each)) / len(images)
            return (losses.mean(), others), jax.tree.map(lambda leaf: jnp.tensordot(scales, leaf, 1), each)

        def step(state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
            parameters, others, moments = state
            (value, others), gradients = (clipped_gradient if self.clips else gradient)(
                parameters, others, images, labels
            )
            updates, moments = self.optimizer.update(gradients, moments, parameters)
            return (optax.apply_updates(parameters, updates), others, moments), value

        return jax.jit(step, donate_argnums=0)

    def abstract_arguments(self, variant: str) -> tuple[Any, jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        def initial(images: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
            logits, variables = self.variants[variant].network.init_with_output(jax.random.key(0), images)
            parameters = variables.pop("params")
            return (parameters, variables, self.optimizer.init(parameters)), images, logits.argmax(-1)

        return jax.eval_shape(initial, self.images)

    def arguments(self, variant: str) -> tuple[Any, jax.Array, jax.Array]:
        """They are drawn on the host, so nothing is compiled for them. A filter depends on its shape alone."""

        def drawn(like: jax.ShapeDtypeStruct) -> np.ndarray:
            return np.random.default_rng(like.shape).standard_normal(like.shape, np.float32)

        def parameter(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
            if path[-1].key == "kernel":
                return drawn(like) * np.float32(like.size / like.shape[-1]) ** -0.5
            return np.full(like.shape, 0.1 if "_" in path[-1].key else path[-1].key == "scale", like.dtype)

        (parameters, *rest), images, labels = self.abstract_arguments(variant)
        state = (
            jax.tree.map_with_path(parameter, parameters),
            *jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), rest),
        )
        classes = np.random.default_rng(0).integers(0, 4, labels.shape, np.int32)
        return jax.device_put((state, drawn(images).astype(images.dtype), classes))


def _model(
    shape: tuple[int, ...], dtype: Any, network: nn.Module, optimizer: Any, *, clips: bool = False, **more: nn.Module
) -> Model:
    variants = {"lax": Variant(network), "drop_in": Variant(network, accelerates=True)}
    return Model(
        jax.ShapeDtypeStruct(shape, dtype),
        variants | {name: Variant(each) for name, each in more.items()},
        optimizer,
        clips,
    )


_SGD = optax.sgd(1e-3, momentum=0.9)
MODELS = {
    "resnet50": _model(
        (256, 224, 224, 3), jnp.bfloat16, networks.ResNet50(), _SGD, fused=networks.ResNet50(fuses=True)
    ),
    "convnext_tiny": _model((128, 224, 224, 3), jnp.bfloat16, networks.ConvNeXtTiny(), optax.adamw(1e-5)),
    "unet_3d": _model(
        (2, 128, 128, 128, 1), jnp.bfloat16, networks.UNet3D(), _SGD, lax_with_zeros=networks.UNet3D(inserts_zeros=True)
    ),
    "wrn16_per_example": _model((256, 32, 32, 3), jnp.float32, networks.WideResNet16(), _SGD, clips=True),
}
