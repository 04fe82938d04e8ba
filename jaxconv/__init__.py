"""CUDA convolution kernels for JAX."""

from jaxconv.api.explain import explain
from jaxconv.api.functions import conv_backward_data, conv_backward_weight, conv_general_dilated, conv_transpose
from jaxconv.api.options import options

__all__ = ["conv_backward_data", "conv_backward_weight", "conv_general_dilated", "conv_transpose", "explain", "options"]
