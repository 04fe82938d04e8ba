"""The casts of many parameters to 16 bits are one call."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv.api import options
from jaxconv.gpu import TARGETS
from jaxconv.kernels.casts.launch import MOST_CASTS, casts_launch
from jaxconv.ops.casts import CASTS
from jaxconv.runtime import device
from tests.emulator.test_conformance import awkward_floats
from tests.fuser.layers import B, W, X, assert_close, conv, fusing
from tests.harness import Pick, running_on
from tests.kernels.test_compile import check_compiles

PARAMETERS = [(W * (1 + i / 16), B / (1 + i)) for i in range(10)]


def model(parameters, x):
    for w, b in parameters:
        x = jnp.tanh(conv(x, w.astype(x.dtype)) + b.astype(x.dtype))
    return x


def calls(function, *arguments):
    with fusing():
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return sum("jaxconv_casts" in line for line in text.splitlines())


def test_the_kernel_rounds_as_xla_does(backend):
    shapes = [(1,), (7,), (3, 3, 5, 47), (2048,), (2049,), *[(8, 8)] * (MOST_CASTS - 5)]
    arrays = [np.resize(np.roll(awkward_floats(), i), shape) for i, shape in enumerate(shapes)]
    dtypes = tuple(jnp.dtype(("bfloat16", "float16")[i % 2]) for i in range(len(arrays)))
    with running_on(backend, Pick()):
        got = jax.jit(lambda *given: CASTS.bind(*given, dtypes=dtypes, options=options.current()))(*arrays)
    with np.errstate(all="ignore"):
        for result, array, dtype in zip(got, arrays, dtypes, strict=True):
            np.testing.assert_array_equal(np.float64(result), np.float64(array.astype(dtype)), strict=True)


@pytest.mark.parametrize("target", ["sm_75", "sm_90a"])
def test_it_compiles(target):
    launch = casts_launch([(5, "bfloat16"), (4096, "float16"), (9000, "bfloat16")])
    check_compiles(jaxconv.plan.Plan((launch,)), target)


def test_a_gpu_that_is_too_old_for_it_gets_xlas_casts(monkeypatch):
    monkeypatch.setattr(device, "target_gpu", lambda _: replace(TARGETS["sm_75"], capability=70))
    assert calls(jaxconv.accelerate(model), PARAMETERS, X.astype(jnp.bfloat16)) == 0


def test_which_casts_are_joined():
    x = X.astype(jnp.bfloat16)
    assert calls(jaxconv.accelerate(jax.grad(lambda *given: model(*given).sum())), PARAMETERS, x) == 2
    assert calls(jaxconv.accelerate(model), PARAMETERS[:1], x) == 0
    assert calls(jaxconv.accelerate(lambda p, x: model(jax.tree.map(jnp.sin, p), x)), PARAMETERS, x) == 0
    sharded = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("data",)), jax.P("data")))
    assert calls(jaxconv.accelerate(model), PARAMETERS, sharded) == 0


def test_joining_raises_no_peak_of_memory():
    """Each layer needs as much as any other, until a stride makes room."""

    def after(stride, parameters, x):
        w = jnp.asarray(W, x.dtype)
        return model(parameters, conv(conv(x, w), w, stride))

    x = X.astype(jnp.bfloat16).repeat(8, 0)
    assert [calls(jaxconv.accelerate(partial(after, stride)), PARAMETERS[:5], x) for stride in (1, 2)] == [0, 1]


def test_constant_parameters_are_left_for_xla_to_fold():
    constants = jax.device_put(PARAMETERS)
    assert calls(lambda x: jaxconv.accelerate(model)(constants, x), X.astype(jnp.bfloat16)) == 0


def test_under_grad_and_vmap():
    def results(function):
        gradient = jax.grad(lambda p, x: function(p, x).astype("float32").sum())
        stacked = jax.tree.map(lambda each: np.stack([each, -each]), PARAMETERS[:2])
        return jax.jit(lambda x: (gradient(PARAMETERS[:2], x), jax.vmap(function, (0, None))(stacked, x)))(
            np.float16(X)
        )

    with fusing():
        assert_close(results(jaxconv.accelerate(model)), results(model), 1e-2)


def test_a_vmap_of_one_parameter_leaves_the_others_unmapped():
    def with_head(head, backbone, x):
        return (features := model(backbone, x)), model([head], features)

    heads, x = jax.tree.map(lambda each: np.stack([each, -each]), PARAMETERS[0]), np.float16(X)
    with fusing():
        mapped = (jax.vmap(f, (0, None, None), (None, 0)) for f in (jaxconv.accelerate(with_head), with_head))
        assert_close(*(jax.jit(each)(heads, PARAMETERS[:2], x) for each in mapped), 1e-2)
