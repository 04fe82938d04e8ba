"""A convolution as lax has it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from jax import lax
from jax.core import ShapedArray


@dataclass(frozen=True)
class Call:
    """The parameters of lax's convolution primitive, and the type of its result."""

    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    precision: Any
    out: ShapedArray

    @staticmethod
    def of(parameters: Mapping[str, Any], out: Any) -> "Call":
        call = Call(**{field.name: parameters[field.name] for field in fields(Call) if field.name != "out"}, out=out)
        # People set this variable to rule TF32 out, since cuDNN and cuBLAS honour it.
        forbids_tf32 = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
        return replace(call, precision=(lax.Precision.HIGHEST,) * 2) if forbids_tf32 else call

    @property
    def groups(self) -> int:
        return self.feature_group_count * self.batch_group_count

    def giving(self, dtype: np.dtype) -> "Call":
        return replace(self, out=self.out.update(dtype=dtype))
