"""CUDA convolution kernels for JAX."""

# Run from a checkout, this folder hides the installed package, which is where the compiled extension is.
__path__ = __import__("pkgutil").extend_path(__path__, __name__)

from jaxconv.api.explain import explain
from jaxconv.api.functions import conv_backward_data, conv_backward_weight, conv_general_dilated, conv_transpose
from jaxconv.api.options import options

__all__ = ["conv_backward_data", "conv_backward_weight", "conv_general_dilated", "conv_transpose", "explain", "options"]
