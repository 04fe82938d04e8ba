"""The epilogue of `fused_conv` and of the Flax layers, as a record."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from math import pi, sqrt

from jaxconv.epilogue import Action, Builder, Epilogue, Value, Varies

LEAKY_SLOPE = 0.01
# GELU is z * logistic(z * (GELU_LINEAR + GELU_CUBIC * z**2)). jax.nn.gelu's 1 + tanh would cancel for negative z.
GELU_LINEAR, GELU_CUBIC = sqrt(8 / pi), sqrt(8 / pi) * 0.044715


class Activation(StrEnum):
    IDENTITY = "identity"
    RELU = "relu"
    LEAKY_RELU = "leaky_relu"
    GELU = "gelu"
    SILU = "silu"


@dataclass(frozen=True)
class Layer:
    """The result is activation(sum + bias + residual). `bias` and `residual` are their types, where they exist.

    With `keeps_sum` the activation's argument is a further result, and with `statistics` so are the result's moments.
    """

    bias: str | None = None
    residual: str | None = None
    activation: Activation = Activation.IDENTITY
    keeps_sum: bool = False
    statistics: bool = False


@cache
def layer_epilogue(layer: Layer, out_dtype: str) -> Epilogue | None:
    if layer == Layer():
        return None
    builder = Builder()
    z = builder.sum
    for dtype, varies in ((layer.bias, Varies.CHANNEL), (layer.residual, Varies.ALL)):
        z = z + builder.operand(dtype, varies) if dtype else z
    stored = builder.store(_activated(layer.activation, z), out_dtype)
    if layer.keeps_sum:
        builder.store(z, out_dtype)
    if layer.statistics:
        builder.reduce(Action.MOMENTS, stored)
    names = [name for name in ("bias", "residual", "statistics") if getattr(layer, name)]
    names += [layer.activation] * (layer.activation is not Activation.IDENTITY)
    return builder.build(" ".join(f"+{name}" for name in names))


def _activated(activation: Activation, z: Value) -> Value:
    apply = z.builder.apply
    match activation:
        case Activation.RELU:
            return apply("maximum", z, 0)
        case Activation.LEAKY_RELU:  # Only a negative sum may give -0, because the derivative is read from the sign.
            return apply("select", apply("less", z, 0), z * LEAKY_SLOPE, apply("abs", z))
        case Activation.GELU:
            return z * apply("logistic", z * (z * z * GELU_CUBIC + GELU_LINEAR))
        case Activation.SILU:
            return z * apply("logistic", z)
    return z
