"""A convolution as lax has it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from jax import lax
from jax.core import ShapedArray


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
        call = Call(**{field.name: given[field.name] for field in fields(Call)})
        # People set this variable to rule TF32 out, since cuDNN and cuBLAS honour it.
        forbids_tf32 = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
        return replace(call, precision=(lax.Precision.HIGHEST,) * 2) if forbids_tf32 else call

    @property
    def groups(self) -> int:
        return self.feature_group_count * self.batch_group_count

    def mesh_axes(self, tensor: int, axis: int) -> set[str]:
        """The Explicit ones that shard an axis of the lhs, the rhs or the result."""
        names = (*self.specs, self.out.sharding.spec)[tensor].partitions[axis]
        return set(names if isinstance(names, tuple) else [names]) & set(self.out.sharding.mesh.explicit_axes)

    def giving(self, dtype: np.dtype) -> "Call":
        return replace(self, out=self.out.update(dtype=dtype))
