from importlib.util import find_spec

import pytest

needs_plugin = pytest.mark.skipif(not find_spec("jax_cuda13_plugin"), reason="needs JAX's CUDA plugin")
