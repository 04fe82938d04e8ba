"""jaxconv.linen and jaxconv.nnx against Flax's own layers, on the same variables."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxconv
from tests import covering
from tests.ops.test_lowering import calls, lowered

RANDOM = np.random.default_rng(0)
KEY, ONES = jax.random.key(0), {"bias_init": nn.initializers.normal(1)}
assert_close = partial(jax.tree.map, partial(np.testing.assert_allclose, rtol=1e-5, atol=2e-5, strict=True))

CASES = [
    ("Conv", (2, 7, 6, 4), {"kernel_size": (3, 2), "strides": 2, "feature_group_count": 2}),
    ("Conv", (9, 4), {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2, "use_bias": False}),
    ("Conv", (2, 3, 7, 6, 4), {"kernel_size": (4, 3), "padding": "CIRCULAR", "strides": None}),
    ("Conv", (2, 7, 6, 4), {"kernel_size": (2, 3), "padding": "REFLECT", "kernel_dilation": (3, 1)}),
    (
        "Conv",
        (2, 5, 4),
        {"kernel_size": (3,), "padding": 2, "input_dilation": 2, "mask": np.float32(RANDOM.integers(0, 2, (3, 4, 6)))},
    ),
    (
        "Conv",
        (2, 5, 4),
        {"kernel_size": 3, "conv_general_dilated": lambda *a, **k: -jax.lax.conv_general_dilated(*a, **k)},
    ),
    ("Conv", (2, 3, 2, 3, 2, 4), {"kernel_size": (2, 1, 2, 1)}),
    ("ConvTranspose", (2, 5, 4, 4), {"kernel_size": (4, 2), "strides": (2, 3)}),
    (
        "ConvTranspose",
        (5, 4, 3, 4),
        {"kernel_size": (3, 2, 1), "strides": 2, "padding": "VALID", "transpose_kernel": True},
    ),
    (
        "ConvTranspose",
        (2, 5, 4, 4),
        {"kernel_size": (3, 3), "padding": [1, (0, 2)], "kernel_dilation": 2, "strides": (2, 1)},
    ),
    ("ConvTranspose", (2, 3, 4, 4), {"kernel_size": (8, 3), "strides": (1, 2), "padding": "CIRCULAR"}),
    (
        "ConvTranspose",
        (2, 3, 4, 4),
        {"kernel_size": (4, 3), "strides": 2, "padding": "CIRCULAR", "transpose_kernel": True},
    ),
]


def normal(shape, seed=0):
    return np.random.default_rng([seed, np.prod(shape)]).standard_normal(shape, np.float32)


def value_and_gradients(function, *arguments):
    return jax.jit(jax.value_and_grad(lambda *each: jnp.sin(function(*each)).sum(), range(len(arguments))))(*arguments)[
        1
    ], function(*arguments)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(("name", "shape", "arguments"), covering.every(2, CASES))
def test_linen_layers(name, shape, arguments):
    theirs, x = getattr(nn, name)(6, **arguments, **ONES), normal(shape)
    ours, variables = getattr(jaxconv.linen, name)(6, **arguments, **ONES, activation="gelu"), theirs.init(KEY, x)
    assert isinstance(ours, type(theirs))
    jax.tree.map(np.testing.assert_array_equal, ours.init(KEY, x), variables)
    assert_close(
        value_and_gradients(ours.apply, variables, x),
        value_and_gradients(lambda *a: nn.gelu(theirs.apply(*a)), variables, x),
    )


@pytest.mark.parametrize(("name", "shape", "arguments"), covering.cases(CASES, lambda index, _: index % 2))
def test_nnx_layers(name, shape, arguments):
    theirs, x = getattr(nnx, name)(4, 6, **arguments, **ONES, rngs=nnx.Rngs(0)), normal(shape)
    ours = getattr(jaxconv.nnx, name)(4, 6, **arguments, **ONES, rngs=nnx.Rngs(0), activation=jnp.tanh)
    assert isinstance(ours, type(theirs))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(ours), nnx.state(theirs))
    assert_close(jax.jvp(ours, (x,), (x,)), jax.jvp(lambda x: jnp.tanh(theirs(x)), (x,), (x,)))


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_the_bias_and_a_known_function_are_fused(name):
    layer, x = (
        getattr(jaxconv.linen, name)(8, (3, 3), (2, 2), dtype=jnp.bfloat16, activation=nn.relu),
        normal((2, 8, 8, 8)),
    )
    variables = layer.init(KEY, x)
    (row,) = jaxconv.explain(layer.apply, variables, x)
    assert row.layer.startswith("bfloat16")
    assert row.layer.endswith("+add +relu")
    assert len(calls(lowered(layer.apply, variables, x))) == 1


class Plain(nn.Module):
    activation: object

    @nn.compact
    def __call__(self, x, use_running_average, residual):
        y = nn.BatchNorm(use_running_average, momentum=0.5, use_fast_variance=False, name="norm")(
            nn.Conv(6, (3, 3), name="conv")(x)
        )
        return self.activation(y if residual is None else y + residual)


NORMS = [(nn.relu, False), (nn.relu, True), (nn.silu, True), (jnp.tanh, False)]


@pytest.mark.parametrize(
    ("activation", "has_residual", "use_running_average"),
    covering.cases(
        [(*each, is_running) for is_running in (False, True) for each in NORMS], lambda i, _: i in (1, 3, 6)
    ),
)
def test_conv_batch_norm(anywhere, activation, has_residual, use_running_average):
    x, residual = normal((3, 5, 4, 4)), normal((3, 5, 4, 6)) if has_residual else None
    parameters = {
        "kernel": normal((3, 3, 4, 6)) / 6,
        "bias": normal(6),
        "norm": {"scale": normal(6, 1), "bias": normal(6, 2)},
    }
    running = {"norm": {"mean": normal(6, 3), "var": 1 + normal(6, 4) ** 2}}
    arguments = {"use_bias": True, "momentum": 0.5, "activation": activation, "precision": "highest"}

    def plain(parameters, x, residual):
        nested = {"conv": {key: parameters[key] for key in ("kernel", "bias")}, "norm": parameters["norm"]}
        return Plain(activation).apply(
            {"params": nested, "batch_stats": running}, x, use_running_average, residual, mutable="batch_stats"
        )

    def on_linen(parameters, x, residual):
        layer, variables = (
            jaxconv.linen.ConvBatchNorm(6, (3, 3), **arguments),
            {"params": parameters, "batch_stats": running},
        )
        assert jax.tree.map(
            np.shape, jax.eval_shape(partial(layer.init, use_running_average=False), KEY, x)
        ) == jax.tree.map(np.shape, variables)
        return layer.apply(variables, x, use_running_average, residual=residual, mutable="batch_stats")

    def on_nnx(parameters, x, residual):
        layer = jaxconv.nnx.ConvBatchNorm(4, 6, (3, 3), **arguments, rngs=nnx.Rngs(0))
        nnx.update(layer, parameters)
        nnx.update(layer, jax.tree.map(jnp.asarray, running))
        layer.eval() if use_running_average else layer.train()
        return layer(x, residual=residual), {"batch_stats": nnx.to_pure_dict(nnx.state(layer, nnx.BatchStat))}

    def everything(function):
        gradient = jax.grad(lambda *each: jnp.sin(function(*each)[0]).sum(), (0, 1, 2))
        return jax.jit(lambda *each: (function(*each), gradient(*each)))(parameters, x, residual)

    wanted = everything(plain)
    with anywhere():
        assert_close(everything(on_linen), wanted)
        assert_close(everything(on_nnx), wanted)


def test_conv_batch_norm_sees_the_whole_batch_in_shard_map():
    x, mesh = (
        normal((8, 5, 4)) + 3,
        jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")),
    )
    layer = jaxconv.linen.ConvBatchNorm(6, (3,), use_running_average=False, activation="relu")
    variables = layer.init(KEY, x)
    apply = partial(layer.clone(axis_name="data").apply, mutable="batch_stats")
    sharded = jax.shard_map(apply, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=(jax.P("data"), jax.P()))
    got, wanted = (
        value_and_gradients(lambda *a, f=f: f(*a)[0], variables, x)
        for f in (sharded, partial(layer.apply, mutable="batch_stats"))
    )
    assert_close(got, wanted)


def test_complex_layers_are_left_to_flax():
    x, arguments = normal((2, 5, 4)) * 1j, {"features": 6, "kernel_size": 3, "param_dtype": jnp.complex64}
    variables = nn.ConvTranspose(**arguments).init(KEY, x)
    assert_close(*(module.ConvTranspose(**arguments).apply(variables, x) for module in (jaxconv.linen, nn)))
    with pytest.raises(ValueError, match="in ConvBatchNorm, inputs must be real, got complex64"):
        jaxconv.linen.ConvBatchNorm(**arguments).init(KEY, x, False)


def test_bad_arguments():
    x = normal((2, 5, 5, 4))
    with pytest.raises(ValueError, match=r"activation must be.*got 'tanh'"):
        jaxconv.nnx.Conv(4, 4, 3, activation="tanh", rngs=nnx.Rngs(0))
    for arguments, message in (
        ({"padding": "CAUSAL"}, "only for one spatial axis"),
        ({"feature_group_count": 3}, "feature_group_count must divide the 4 channels of the inputs, got 3"),
        ({"mask": np.ones(3)}, r"mask must have the kernel's shape, \(3, 3, 4, 6\), got \(3,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxconv.linen.Conv(6, (3, 3), **arguments).init(KEY, x)


def test_importing_jaxconv_does_not_import_flax():
    script = "import sys, jaxconv; jaxconv.accelerate(abs)(-1); assert 'flax' not in sys.modules; jaxconv.nnx.Conv"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_public_names():
    assert jaxconv.linen.__all__ == jaxconv.nnx.__all__ == ["Conv", "ConvBatchNorm", "ConvTranspose"]
