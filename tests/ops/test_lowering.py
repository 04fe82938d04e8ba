"""What a program lowers to for CUDA. None of this needs a GPU."""

import re
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxconv
from tests.harness import abstract_inputs, layer, passes

CASE = layer(4, (12, 12), 64, 32, (3, 3), window_strides=(2, 2))
X, W, Y = abstract_inputs(CASE, "bfloat16")
ALL = ["jaxconv_backward_data", "jaxconv_backward_weight", "jaxconv_forward"]
convolve = partial(jaxconv.conv_general_dilated, **CASE.arguments)


def lowered(function, *inputs, platform="cuda"):
    return jax.jit(function).trace(*inputs).lower(lowering_platforms=(platform,)).as_text()


def calls(text):
    return sorted(re.findall(r"custom_call @(\w+?)(?:_brief)?\b|stablehlo\.(?=convolution)", text))


def mapped(like, *counts):
    return jax.ShapeDtypeStruct((*counts, *like.shape), like.dtype)


def test_each_pass_is_one_custom_call_on_the_users_buffers():
    text = lowered(passes(CASE), X, W, Y)
    assert calls(text) == ALL
    assert not re.search(r"stablehlo\.(pad|reverse|slice|concatenate|convert)", text)


@pytest.mark.parametrize("platform", ["cpu", "tpu", "rocm"])
def test_other_platforms_run_lax(platform):
    with jaxconv.options(strict=True):
        text = lowered(passes(CASE), X, W, Y, platform=platform)
    assert "custom_call" not in text
    assert text.count("stablehlo.convolution") == 3


@pytest.mark.parametrize("maps", [[(0, None)], [(None, 0)], [(0, 0)], [(0, None), (None, 0), (0, 0)]], ids=repr)
def test_any_nest_of_vmaps_is_one_call_a_pass(maps):
    inputs = [mapped(like, *(3 for axes in maps if (*axes, 0)[i] is not None)) for i, like in enumerate((X, W, Y))]
    text = lowered(passes(CASE, maps=maps), *inputs)
    assert calls(text) == ALL
    assert not re.search(r"stablehlo\.(while|reduce)", text)


def test_per_example_gradients_are_one_call():
    per_example = jax.vmap(jax.grad(lambda w, x: convolve(x, w).sum()), (None, 0))
    assert calls(lowered(per_example, W, mapped(X, 7))) == ["jaxconv_backward_weight"]


def test_an_unwanted_gradient_launches_nothing():
    assert calls(lowered(lambda x, w, y: jax.vjp(lambda x: convolve(x, w), x)[1](y), X, W, Y)) == ALL[:1]


def test_a_transposed_layer_is_a_backward_data_pass():
    assert calls(lowered(partial(jaxconv.conv_transpose, strides=(2, 2), padding="SAME"), X, W)) == ALL[:1]


def test_a_wide_result_keeps_its_gradients_on_tensor_cores():
    case = layer(64, (28, 28), 128, 128, (3, 3), preferred_element_type="float32")
    rows = jaxconv.explain(passes(case), *abstract_inputs(case, "bfloat16"))
    assert [(row.layer.split()[0], row.family in ("im2col", "halo")) for row in rows] == [("bfloat16", True)] * 3


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((1, 1, 3), "int16", "not int16"),
        ((1, 1, 3), "complex64", "not complex64"),
        ((1,) * 6, "float32", "3 spatial axes"),
    ],
)
def test_strict_mode_raises_where_lax_would_run(shape, dtype, reason):
    operand = jax.ShapeDtypeStruct(shape, dtype)
    function = jax.jit(lambda x: jaxconv.conv_general_dilated(x, x, (1,) * (len(shape) - 2), "VALID"))
    assert "@jaxconv" not in lowered(function, operand)
    with (
        jaxconv.options(strict=True),
        jaxconv.options(target="sm_90a"),
        pytest.raises(NotImplementedError, match=reason),
    ):
        lowered(function, operand)


def test_options_reach_a_gradient_taken_after_their_block():
    def gradient(x, w, y):
        with jaxconv.options(target="sm_80"):
            pull_back = jax.vjp(convolve, x, w)[1]
        return pull_back(y)

    assert re.findall(r"capability\\22: (\d+)", lowered(gradient, X, W, Y)) == ["80", "80"]


def test_default_matmul_precision_is_read_at_the_call():
    x, w = (jax.ShapeDtypeStruct(like.shape, jnp.float32) for like in (X, W))
    with jax.default_matmul_precision("highest"):
        by_context = jaxconv.explain(convolve, x, w)
    assert (
        by_context == jaxconv.explain(partial(convolve, precision="highest"), x, w) != jaxconv.explain(convolve, x, w)
    )


@pytest.mark.gpu
def test_a_channels_first_model_has_no_transposes_between_its_layers():
    def loss(filters, x):
        for w in filters:
            y = jaxconv.conv_general_dilated(x, w, (1, 1), "SAME")
            x = x + jax.nn.relu((y - y.mean((0, 2, 3), keepdims=True)) / y.std((0, 2, 3), keepdims=True))
        return x.sum()

    def transposes(layers):
        x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((16, 64, 28, 28), (64, 64, 3, 3)))
        text = jax.jit(jax.grad(loss)).lower([w] * layers, x).compile().as_text()
        shapes = re.findall(r"= \w+\[([\d,]+)\]\S* (?:transpose|copy)\(", text)
        return sum(prod(map(int, shape.split(","))) == x.size for shape in shapes)

    assert transposes(5) == transposes(2) <= 2


def planned(**arguments):
    x, w = (jax.ShapeDtypeStruct(like.shape, jnp.float32) for like in (X, W))
    return jaxconv.explain(lambda x, w: jax.vjp(partial(convolve, **arguments), x, w)[1](jnp.ones(Y.shape)), x, w)


@pytest.mark.parametrize(("value", "precision"), [("0", "highest"), ("1", None), ("", None)])
def test_nvidias_switch_for_tf32(monkeypatch, value, precision):
    x, w = (jax.ShapeDtypeStruct(like.shape, jnp.float32) for like in (X, W))
    others = (
        jaxconv.accelerate(partial(lax.conv_general_dilated, **CASE.arguments)),
        partial(jaxconv.fused_conv, stride=2),
    )
    wanted = planned(precision=precision), jaxconv.explain(partial(convolve, precision=precision), x, w)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    assert planned() == wanted[0]
    assert [jaxconv.explain(each, x, w) for each in others] == [wanted[1]] * 2


@pytest.mark.parametrize("preset", lax.DotAlgorithmPreset)
def test_presets_are_the_default_precision_as_for_lax_unless_they_name_a_wide_product(preset):
    is_wide = preset.name in ("F32_F32_F32", "F64_F64_F64", "TF32_TF32_F32_X3")
    assert planned(precision=preset) == planned(precision="highest" if is_wide else None)
    assert "HIGH" not in lowered(partial(lax.conv_general_dilated, precision=preset, **CASE.arguments), X, W)
