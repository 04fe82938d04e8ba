"""Integer types on CUDA: int8 on the kernels, and the others in plain XLA, which also runs on the CPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.api import options
from jaxconv.ops import lowering, trial
from jaxconv.ops.integers import run_integers
from tests import covering, oracle
from tests.harness import Pick, describe, every_candidate, layer, offered, running_on

SMALL = {
    "grouped": layer(2, (7, 6), 4, 6, (3, 2), groups=2, window_strides=(2, 1), rhs_dilation=(1, 2)),
    "cropped": layer(2, (9,), 3, 2, (2,), padding=[(-2, 1)]),
    "transposed": layer(2, (4, 3), 4, 2, (3, 2), groups=2, lhs_dilation=(2, 3), padding=[(2, 1), (0, 4)]),
}
LAYERS = SMALL | {
    "wide": layer(3, (11, 9), 144, 136, (3, 3)),
    "aligned": layer(3, (13, 12), 160, 144, (3, 3)),
    "aligned_transposed": layer(2, (9, 10), 64, 32, (4, 3), groups=2, lhs_dilation=(2, 1), padding=[(2, 2), (1, 1)]),
    "long_sum": layer(1, (3, 3), 1040, 48, (3, 3)),
    "stem": layer(2, (21, 20), 3, 37, (7, 7), window_strides=(2, 2)),
    "depthwise": layer(2, (9, 10), 96, 96, (3, 3), groups=96),
    "wide_transposed": layer(2, (5, 4, 3), 24, 40, (2, 3, 4), lhs_dilation=(1, 2, 2), padding=[(1, 1)] * 3),
    "odd_fir": layer(2, (301,), 1, 1, (33,)),
}
RESULTS = ["int8", "int32", "float32", "bfloat16"]


def drawn(case, dtype, limit=128):
    random = np.random.default_rng(0)
    return [random.integers(-limit, limit, shape).astype(dtype) for shape in (case.lhs_shape, case.rhs_shape)]


def exact(case, operands, dtype):
    """int8 saturates, and other integers wrap around."""
    sums = np.int64(oracle.passes(case, *operands, np.zeros(case.out_shape))[0])
    return (sums.clip(-128, 127) if dtype == "int8" else sums).astype(jnp.dtype(dtype))


def convolution(case, dtype, function=jaxconv.conv_general_dilated):
    return partial(function, **case.arguments, preferred_element_type=dtype)


@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"), covering.cases([(n, t) for n in LAYERS for t in RESULTS], lambda index, _: index % 7 == 3)
)
def test_int8_is_exact(backend, name, dtype, rewritten):
    case = LAYERS[name]
    program, runs = every_candidate(backend, convolution(case, dtype), drawn(case, "int8"), sms=12, rewritten=rewritten)
    for operands in (drawn(case, "int8"), drawn(case, "int8", 3)):
        for got, plans in zip(program(*operands), runs, strict=True):
            np.testing.assert_array_equal(got, exact(case, operands, dtype), describe(plans), strict=True)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_sum_that_no_float_holds_is_rounded_only_at_its_end(backend, dtype):
    case = LAYERS["long_sum"]
    operands = [abs(each // 8) * 2 + np.int8(95) for each in drawn(case, "int8")]
    program, runs = every_candidate(backend, convolution(case, dtype), operands, sms=60)
    assert exact(case, operands, "int32").min() > 2**24
    assert any("split" in describe(plans) for plans in runs) == (dtype == "int32")
    for got in program(*operands):
        np.testing.assert_array_equal(got, exact(case, operands, dtype))


@pytest.mark.parametrize("dtype", ["int8", "int32"])
@pytest.mark.instructions(80)
def test_autotune_can_check_int8(backend, dtype):
    case = LAYERS["wide"]
    ((problem, (plan, *_)),) = offered(convolution(case, dtype), drawn(case, "int8"), backend, sms=3).items()
    with running_on(backend, Pick()):
        assert trial.checker(problem)(trial.lowered(problem, plan, options.current()).compile())


@pytest.mark.gpu
@pytest.mark.autotuned
def test_int8_narrows_as_on_lax():
    case = layer(2, (9, 8), 32, 32, (3, 3))
    operands = drawn(case, "int8", 6)
    ours, theirs = (convolution(case, None, each.conv_general_dilated)(*operands) for each in (jaxconv, lax))
    assert 0.1 < np.isin(ours, [-128, 127]).mean() < 0.9
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "preferred"), [("int8", "int8"), ("int8", "int16"), ("uint16", "uint16")])
@pytest.mark.parametrize("name", SMALL)
def test_what_no_kernel_serves_is_exact(platform, name, dtype, preferred, monkeypatch):
    monkeypatch.setattr(lowering, "run_lax", lambda *operands, precision: [run_integers(*operands[:3])])
    case, operands = SMALL[name], drawn(SMALL[name], dtype)
    with jax.default_device(jax.devices(platform)[0]):
        got = jax.jit(convolution(case, preferred))(*operands)
    np.testing.assert_array_equal(got, exact(case, operands, preferred), strict=True)
