"""A convolution as lax has it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from math import prod
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray


def honoured(precision: Any) -> Any:
    """People set this variable to rule TF32 out, since cuDNN and cuBLAS honour it."""
    return (lax.Precision.HIGHEST,) * 2 if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" else precision


@dataclass(frozen=True)
class Call:
    """The parameters of lax's convolution primitive, the type of its result, and its operands' partition specs."""

    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    precision: Any
    out: ShapedArray
    specs: tuple[Any, ...]

    @staticmethod
    def of(parameters: Mapping[str, Any], operands: Sequence[Any], out: Any) -> "Call":
        given = {**parameters, "out": out, "specs": tuple(each.sharding.spec for each in operands)}
        given["precision"] = honoured(given["precision"])
        return Call(**{field.name: given[field.name] for field in fields(Call)})

    @property
    def groups(self) -> int:
        return self.feature_group_count * self.batch_group_count

    def mesh_axes(self, tensor: int, axis: int) -> set[str]:
        """The Explicit ones that shard an axis of the lhs, the rhs or the result."""
        names = (*self.specs, self.out.sharding.spec)[tensor].partitions[axis]
        return set(names if isinstance(names, tuple) else [names]) & set(self.out.sharding.mesh.explicit_axes)

    def spec_like(self, tensor: int, shape: Sequence[int]) -> jax.P:
        """For the result if `tensor` is the lhs, and the reverse. It shards the same batch, pixels and groups.

        An axis of `shape` that they do not divide evenly stays whole.
        """
        spec, names = (*self.specs, self.out.sharding.spec)[tensor], [None] * len(shape)
        pairs = zip(self.dimension_numbers[tensor], self.dimension_numbers[2 - tensor], strict=True)
        for index, (source, target) in enumerate(pairs):
            count = prod(self.out.sharding.mesh.shape[name] for name in self.mesh_axes(tensor, source))
            if (self.feature_group_count if index == 1 else shape[target]) % count == 0:
                names[target] = spec.partitions[source]
        return jax.P(*names)

    def giving(self, dtype: np.dtype) -> "Call":
        return replace(self, out=self.out.update(dtype=dtype))
