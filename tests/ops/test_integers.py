"""The CUDA lowering of integer types, which is plain XLA and so also runs on the CPU."""

import jax
import numpy as np
import pytest

import jaxconv
from jaxconv.ops import lowering
from jaxconv.ops.integers import run_integers
from tests import oracle
from tests.harness import draw, layer

LAYERS = {
    "grouped": layer(2, (7, 6), 4, 6, (3, 2), groups=2, window_strides=(2, 1), rhs_dilation=(1, 2)),
    "cropped": layer(2, (9,), 3, 2, (2,), padding=[(-2, 1)]),
    "transposed": layer(2, (4, 3), 4, 2, (3, 2), groups=2, lhs_dilation=(2, 3), padding=[(2, 1), (0, 4)]),
}


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "preferred"), [("int8", "int8"), ("int8", "int32"), ("uint16", "uint16")])
@pytest.mark.parametrize("name", LAYERS)
def test_integers_are_exact_and_wrap_around(platform, name, dtype, preferred, monkeypatch):
    monkeypatch.setattr(lowering, "run_lax", lambda *operands, precision: [run_integers(*operands[:3])])
    case = LAYERS[name]
    inputs = [np.int64(each * 30).astype(dtype) for each in draw(case, "float32", integers=True)]
    with jax.default_device(jax.devices(platform)[0]):
        convolve = jax.jit(
            lambda *pair: jaxconv.conv_general_dilated(*pair, **case.arguments, preferred_element_type=preferred)
        )
        got = convolve(*inputs[:2])
    np.testing.assert_array_equal(got, np.int64(oracle.passes(case, *inputs)[0]).astype(preferred), strict=True)
