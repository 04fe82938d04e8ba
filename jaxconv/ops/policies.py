"""Lets the policies of `jax.checkpoint`, which know only lax's convolution, decide for our passes too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Primitive

from jaxconv.internals import checkpoint_name_of
from jaxconv.ops.fused import FUSED
from jaxconv.ops.primitives import KINDS
from jaxconv.problem import Pass

_NAME = "jaxconv"


def dots_saveable(primitive: Primitive, *args: Any, **parameters: Any) -> bool:
    """A policy for `jax.checkpoint`: `jax.checkpoint_policies.dots_saveable`, which also saves jaxconv's results."""
    return _is_ours(primitive, parameters) or jax.checkpoint_policies.dots_saveable(primitive, *args, **parameters)


def saveable(results: Any) -> Any:
    """With `jax_remat3` on, a policy is not asked about our primitives, but since JAX 0.11.2 it is about names."""
    is_asked = jax.config.jax_remat3 and jax.__version_info__ >= (0, 11, 2)  # type: ignore[attr-defined]
    return checkpoint_name(results, _NAME) if is_asked else results


def is_mark(equation: JaxprEqn) -> bool:
    """Whether `saveable` wrote it."""
    return checkpoint_name_of(equation) == _NAME


@dataclass(frozen=True)
class AsForLax:
    """`policy`, which is asked about lax's convolution in place of one of our passes."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Primitive, *args: Any, **parameters: Any) -> Any:
        if not _is_ours(primitive, parameters):
            return self.policy(primitive, *args, **parameters)
        return self.policy(lax.conv_general_dilated_p, *args[:2], **_lax_parameters(_pass_of(primitive, parameters)))


def _is_ours(primitive: Primitive, parameters: dict[str, Any]) -> bool:
    return bool(_pass_of(primitive, parameters)) or (primitive.name == "name" and parameters["name"] == _NAME)


def _pass_of(primitive: Primitive, parameters: dict[str, Any]) -> dict[str, Any]:
    """The parameters of one of our passes, or of that in one of our layers, with its `kind`. Others have none."""
    if primitive.name == "jaxconv_layer":
        return next(filter(None, (_pass_of(each.primitive, each.params) for each in parameters["jaxpr"].eqns)), {})
    return {"kind": KINDS.get(primitive), **parameters} if primitive is FUSED or primitive in KINDS else {}


def _lax_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    """Those of the pass's layer, channels-last. A name tells nothing of its layer."""
    if (convolution := parameters.get("convolution")) is None:
        return {}
    axes, is_transposed = convolution.axes, parameters["kind"] is Pass.BACKWARD_DATA
    strides, ones, rank = tuple(axis.stride for axis in axes), (1,) * len(axes), len(axes)
    image = (0, rank + 1, *range(1, rank + 1))
    return {
        "window_strides": ones if is_transposed else strides,
        "padding": tuple(axis.transposed_padding if is_transposed else (axis.low, axis.high) for axis in axes),
        "lhs_dilation": strides if is_transposed else ones,
        "rhs_dilation": tuple(axis.dilation for axis in axes),
        "dimension_numbers": lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image),
        "feature_group_count": convolution.groups,
        "batch_group_count": 1,
        "precision": convolution.precision,
        "preferred_element_type": parameters["out_dtype"],
        "out_sharding": None,
    }
