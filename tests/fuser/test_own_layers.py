"""`fused_conv` and our Flax layers fuse with their neighbours under `accelerate`, as plain layers do."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import print_saved_residuals

import jaxconv
from jaxconv.linen import Conv, ConvBatchNorm
from tests import covering
from tests.fuser.layers import B, W, X, absorbed, assert_close, conv, explained, fusing
from tests.harness import Pick, running_on

LARGE = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((64, 32, 32, 64), (3, 3, 64, 64), (64,))]


def widened(y):
    return y.astype(jnp.promote_types(y.dtype, "float32"))


def group_norm(y, scale):
    groups = jax.nn.standardize(widened(y).reshape(*y.shape[:-1], 2, -1), (1, 2, 4))
    return (groups.reshape(y.shape) * scale).astype(y.dtype)


def training(model):
    return jax.value_and_grad(lambda *given: jnp.cos(widened(model(*given))).mean(), (0, 1, 2))


def two_layers(x, w, b, **options):
    y = group_norm(jaxconv.fused_conv(x, w, b, **options), b)
    y, mean, variance = jaxconv.fused_conv(y, w, residual=x, return_stats=True, **options)
    return ((y - mean) * lax.rsqrt(variance + 1) * b).astype(x.dtype)


def with_batch_norms(x, w, b, activation="relu"):
    layer = ConvBatchNorm(len(b), (3, 3), use_running_average=False, activation=activation, dtype=x.dtype)
    variables = {"params": {"kernel": w, "norm": {"scale": b, "bias": b / 2}}}
    variables["batch_stats"] = {"norm": {"mean": jnp.zeros(len(b)), "var": jnp.ones(len(b))}}
    apply = partial(layer.apply, variables, mutable=["batch_stats"])
    y, changed = apply(apply(x)[0], residual=x)
    return conv(y, w) + changed["batch_stats"]["norm"]["var"].astype(x.dtype)


MODELS = {
    **{str(name): partial(two_layers, activation=name) for name in (None, "relu", "leaky_relu", "gelu", "silu")},
    "wrapped": partial(two_layers, activation="silu", padding_mode="wrap"),
    "transposed": lambda x, w, b: group_norm(jaxconv.fused_conv(x, w, b, input_dilation=2, padding=1), b),
    "batch_norm": with_batch_norms,
    "batch_norm_silu": partial(with_batch_norms, activation="silu"),
}
FORMS = {
    "inference": lambda model, wrap: wrap(model),
    "training": lambda model, wrap: wrap(training(model)),
    "grad_outside": lambda model, wrap: training(wrap(model)),
    "checkpoint": lambda model, wrap: wrap(training(jax.checkpoint(model))),
    "per_example": lambda model, wrap: wrap(
        lambda x, w, b: jax.vmap(training(model), (0, None, None))(x[:, None], w, b)
    ),
    "ensemble": lambda model, wrap: wrap(
        lambda *given: jax.vmap(training(model))(*(jnp.stack([each, each / 2]) for each in given))
    ),
    "second_order": lambda model, wrap: jax.grad(lambda *given: wrap(training(model))(*given)[1][1].var(), 1),
}


@pytest.mark.parametrize(("name", "form"), covering.every(8, [(name, form) for name in MODELS for form in FORMS]))
def test_in_float64_the_results_are_those_without_accelerate(name, form):
    with jax.enable_x64(), fusing():
        arguments = [*map(np.float64, (X, W, B))]
        got, wanted = (jax.jit(FORMS[form](MODELS[name], wrap))(*arguments) for wrap in (jaxconv.accelerate, jax.jit))
        assert_close(got, wanted, 1e-10)


@pytest.mark.parametrize("name", covering.every(3, ["batch_norm", "leaky_relu", "wrapped"]))
def test_on_the_kernels(backend, name):
    step = training(MODELS[name])
    with jax.default_matmul_precision("highest"):
        with jax.default_device(jax.devices("cpu")[0]):
            wanted = jax.jit(step)(X, W, B)
        with running_on(backend, Pick()):
            assert_close(jax.jit(jaxconv.accelerate(step))(X, W, B), wanted)


@pytest.mark.parametrize("name", ["gelu", "batch_norm"])
def test_the_gradients_of_norms_and_activations_are_epilogues(name):
    rows = [row for row in explained(training(MODELS[name]), *LARGE) if row.kind == "backward_data"]
    assert ["sum" in row.layer for row in rows][:-1] == [True] * (len(rows) - 1) != []


def test_leaky_relus_gradient_is_fused_and_stores_no_mask():
    layer = partial(jaxconv.fused_conv, activation="leaky_relu")
    step = training(lambda x, w, b: layer(layer(x, w, b), w, b))
    assert not explained(step, *LARGE).left
    with fusing():
        groups = jax.jit(jaxconv.accelerate(step)).trace(*LARGE).jaxpr.eqns
    assert not [each for equation in groups for each in equation.outvars if each.aval.dtype == bool]


@pytest.mark.parametrize("residual", [None, X])
def test_a_batch_norms_relu_masks_an_infinite_cotangent(residual):
    layer = ConvBatchNorm(8, (3, 3), use_running_average=False, activation="relu")
    with fusing():
        variables = layer.init(jax.random.key(0), X)
        y, pull_back = jax.vjp(lambda x: layer.apply(variables, x, residual=residual, mutable=True)[0], X)
        assert_close(*(pull_back(jnp.where(y > 0, 1.0, masked)) for masked in (jnp.inf, 0.0)))


def test_a_bfloat16_cotangent_keeps_its_range_on_float16_operands():
    x, w = np.ones((1, 4, 1), np.float16), np.full((1, 1, 1), 2.0**-10, np.float16)
    with fusing():
        y, pull_back = jax.vjp(lambda x: jaxconv.fused_conv(x, w, activation="relu", out_dtype="bfloat16"), x)
        np.testing.assert_array_equal(pull_back(jnp.full_like(y, 2.0**20))[0], 2.0**10)


def test_in_inference_work_after_an_activation_is_fused():
    def model(x, w, b):
        return jnp.tanh(jaxconv.fused_conv(x, w, b, activation="silu") + x)

    assert absorbed(model, *LARGE) == [["add", "silu", "tanh"]]


def test_in_inference_a_norm_takes_its_sums_from_a_layer_with_a_bias():
    def model(x, w, b):
        return group_norm(Conv(64, (3, 3)).apply({"params": {"kernel": w, "bias": b}}, x), b)

    assert "sum" in absorbed(model, *LARGE)[0][-1]


@pytest.mark.parametrize("name", ["None", "gelu", "batch_norm"])
def test_a_derivative_around_accelerate_saves_no_more(name, capsys):
    def saved(model):
        with fusing():
            print_saved_residuals(jax.jit(model), *(jnp.asarray(each, "bfloat16") for each in (X, W, B)))
        return sorted(line.split()[0] for line in capsys.readouterr().out.splitlines() if "[8,6,6," in line)

    assert saved(jaxconv.accelerate(MODELS[name])) == saved(MODELS[name]) != []


@pytest.mark.parametrize(("bits", "is_absorbed"), [((8, 7), True), ((8, 23), True), ((5, 7), False), ((8, 3), False)])
def test_only_a_reduce_precision_that_keeps_its_type_is_absorbed(bits, is_absorbed):
    def model(x, w):
        return jnp.tanh(lax.reduce_precision(conv(x, w) + 1, *bits))

    assert ("tanh" in absorbed(model, *LARGE[:2])[0]) == is_absorbed
