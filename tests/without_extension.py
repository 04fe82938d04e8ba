"""What jaxconv does where it is installed with no extension. scripts/check-package runs this."""

from functools import partial

import jax
import numpy as np
from jax import lax

import jaxconv
from jaxconv.runtime import handlers

assert not handlers.HAS_EXTENSION
x, w = np.arange(24.0).reshape(2, 3, 4), np.ones((5, 3, 2))
ours, theirs = (partial(each.conv_general_dilated, window_strides=(1,), padding="SAME") for each in (jaxconv, lax))
for function in (ours, jaxconv.accelerate(theirs)):
    np.testing.assert_array_equal(function(x, w), theirs(x, w))
    assert "jaxconv_forward" not in jax.jit(function).trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    assert "without its extension" in jaxconv.explain(function, x, w)[0].reason
jaxconv.register()
