"""Padding and nearest upsampling ahead of a layer are not made, in any of its passes."""

import random
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv.fusion.jaxprs.bodies import primitives_in
from tests import covering
from tests.fuser.layers import B, W, X, check, conv, explained, fixture_taking, fusing, training
from tests.harness import Pick, running_on

LARGE = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((32, 32, 32, 128), (3, 3, 128, 128), (128,))]
WIDE_FILTER = [LARGE[0], LARGE[1].update(dtype="float32"), LARGE[2]]  # Only then are its taps summed.


def resized(x, factors):
    return jax.image.resize(x, np.multiply(x.shape, factors), "nearest")


def repeated(x, factors):
    return reduce(lambda x, pair: jnp.repeat(x, pair[1], pair[0]), enumerate(factors), x)


def broadcast(x, factors):
    pairs = np.transpose([x.shape, factors])
    return jnp.broadcast_to(jnp.expand_dims(x, range(1, 2 * x.ndim, 2)), pairs.ravel()).reshape(pairs.prod(1))


UPSAMPLINGS = [resized, repeated, broadcast]
MODES = ["wrap", "reflect", "symmetric", "edge"]


def random_layer(seed):
    """A function of x and w with whole numbers for values, so that every pass is exact."""
    chance, draw = random.Random(seed), np.random.default_rng(seed)
    rank, is_last, groups = chance.randint(1, 3), chance.random() < 0.6, chance.choice([1, 1, 2, 4])
    pick = lambda *values: [chance.choice(values) for _ in range(rank)]  # noqa: E731
    whole = lambda pixels, other: [other, *pixels, other] if is_last else [other, other, *pixels]  # noqa: E731
    factors, upsampling = whole(pick(1, 2, 2, 3), 1), chance.choice(UPSAMPLINGS)
    inner, outer = (whole(pick((0, 0), (0, 0), (1, 2), (0, 7 - 2 * rank)), (0, 0)) for _ in "ab")
    strides, dilations = [chance.choice([1, 1, 1, 2])] * rank, pick(1, 1, 2, 3)
    taps = pick(1, 2, 3, 3, 4)
    padding = [(chance.randint(-1, 4), (n - 1) * step + 1) for n, step in zip(taps, dilations, strict=True)]
    image = (0, rank + 1, *range(1, rank + 1)) if is_last else tuple(range(rank + 2))
    numbers = lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)

    inner_mode, outer_mode = (chance.choice(["constant", "constant", *MODES]) for _ in "ab")

    def layer(x, w):
        x = jnp.pad(upsampling(jnp.pad(x, inner, inner_mode), factors), outer, outer_mode)
        # lax's CPU convolution is wrong for some negative paddings.
        x = lax.pad(x, 0.0, whole([(min(low, 0), 0, 0) for low, _ in padding], (0, 0, 0)))
        return lax.conv_general_dilated(x, w, strides, np.maximum(padding, 0), None, dilations, numbers, groups)

    shape = [2, *pick(2, 3, 4), 4] if is_last else [2, 4, *pick(2, 3, 4)]
    x, w = (np.float32(draw.integers(-2, 3, each)) for each in (shape, (*taps, 4 // groups, 8)))
    axes = chance.choice([None, None, (0, 0), (0, None)])
    if axes:
        x, w = (each if axis is None else np.stack([each, 1 - each]) for each, axis in zip((x, w), axes, strict=True))
    return jax.vmap(layer, axes) if axes else layer, x, w


def all_passes(layer, x, w):
    y, pull_back = jax.vjp(layer, x, w)
    return y, *pull_back(np.float32(np.arange(y.size).reshape(y.shape) % 5 - 2))


any_price = fixture_taking("pieces", "strips", "padding")


@pytest.mark.usefixtures("any_price")
@pytest.mark.parametrize("seed", covering.cases(range(400), lambda index, _: index < 6))
def test_random_layers_are_exact(seed):
    layer, x, w = random_layer(seed)
    check(partial(all_passes, layer), x, w, tolerance=0)


def test_on_the_kernels(backend):
    def layer(x, w):
        return jax.nn.relu(conv(jnp.pad(resized(x, (1, 2, 2, 1)), [(0, 0), (1, 1), (2, 0), (0, 0)]), w, 1, "VALID"))

    step, arguments = partial(all_passes, layer), (np.round(X), np.round(8 * W))
    with running_on(backend, Pick()):
        got = jax.jit(jaxconv.accelerate(step))(*arguments)
        assert all("stride 2x2" in row.layer for row in jaxconv.explain(jaxconv.accelerate(step), *arguments))
    with jax.default_device(jax.devices("cpu")[0]):
        jax.tree.map(np.testing.assert_array_equal, got, step(*arguments))


@pytest.mark.parametrize("upsampling", UPSAMPLINGS)
def test_the_large_tensor_is_never_made(upsampling):
    def model(x, w, b):
        x = upsampling(jax.nn.silu(conv(x, w) + b), (1, 2, 2, 1))
        return conv(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), w, 1, "VALID")

    rows = explained(training(lambda x, w, b: model(x, w.astype(x.dtype), b)), *WIDE_FILTER)
    assert [row.kind for row in rows if "taps 4x4 stride 2x2" in row.layer] == [
        "backward_data",
        "backward_weight",
        "forward",
    ]
    assert all(each.tensor_bytes <= 4 * 16 * 128 * 128 for each in rows.left)


def pad_pixels(x, low, high, mode):
    return jnp.pad(x, [(0, 0), (low, high), (low, high), (0, 0)], mode)


PADDINGS = {
    **{mode: partial(pad_pixels, low=1, high=1, mode=mode) for mode in MODES},
    "by_side": lambda x: pad_pixels(pad_pixels(x, 1, 0, "edge"), 0, 1, "constant"),
    "sphere": lambda x: jnp.pad(jnp.concatenate([x[:, :, -1:], x, x[:, :, :1]], 2), [(0, 0), (1, 1), (0, 0), (0, 0)]),
    "taken": lambda x: x.take(jnp.arange(-1, x.shape[1] + 1), 1, mode="wrap"),
    "per_example": jax.vmap(
        lambda x: jnp.pad(x.transpose(2, 0, 1), [(0, 0), (1, 1), (1, 1)], "edge").transpose(1, 2, 0)
    ),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_a_padded_copy_is_never_made(name, request):
    step = training(lambda x, w, b: conv(PADDINGS[name](jax.nn.relu(conv(x, w) + b)), w, 1, "VALID"))
    rows = explained(step, jax.ShapeDtypeStruct((32, 128, 128, 128), "bfloat16"), *LARGE[1:])
    assert (sum("strips" in row.tile for row in rows), rows.left) == (3, ())
    assert not any("strips" in row.tile or "copy" in row.tile for row in explained(step, X, W, B))
    request.getfixturevalue("any_price")
    check(step, X, W, B)


@pytest.mark.parametrize("mode", MODES)
def test_padding_after_upsampling_goes_around_the_small_tensor(mode):
    @training
    def step(x, w, b):
        w = w.astype(x.dtype)
        return conv(PADDINGS[mode](resized(conv(x, w), (1, 2, 2, 1))), w, 1, "VALID")

    rows = explained(step, *WIDE_FILTER)
    assert sum("taps 4x4 stride 2x2" in row.layer for row in rows) == 3
    assert all(each.tensor_bytes < 3 * LARGE[0].size for each in rows.left if "f32" not in each.tensor)
    check(step, X, W, B)


NOT_COPIES = {
    "ones": lambda x: jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=1),
    "batch": lambda x: jnp.pad(jnp.repeat(x, 2, 0), [(1, 0), (0, 0), (0, 0), (0, 0)]),
    "tiled": lambda x: jnp.tile(x, (1, 2, 2, 1)),
    "fraction": lambda x: jax.image.resize(x, (8, 9, 15, 8), "nearest"),
    "shifted": lambda x: x[:, (jnp.arange(12) + 1) // 2 % 6],
    "by_data": lambda x: x[:, jnp.argsort(x[0, :, 0, 0]).repeat(2)],
    "gaps": lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, 1, 1), (0, 0, 1), (0, 0, 0)]),
    "cropped": lambda x: lax.pad(x, 0.0, [(0, 0, 0), (-1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "folded": lambda x: jnp.repeat(x.reshape(8, 36, 8), 4, 1).reshape(8, 12, 12, 8),
    "rows": lambda x: jnp.concatenate([x, -x], 1),
    "halves": lambda x: jnp.concatenate(jnp.split(x.reshape(8, 6, 6, 2, 4), 2, -1)[::-1], -1).reshape(x.shape),
    "long_chain": lambda x: jnp.pad(
        x, [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=sum([0.1] * 600, x.max()) / 60
    ),
    "shuffled": lambda x: jnp.concatenate([x[:, 3:], x[:, :4]], 1),
    "turned": lambda x: jnp.concatenate([x[:, :1, ::-1], x, x[:, -1:]], 1),
    "negated": lambda x: jnp.concatenate([-x[:, :1], x], 1),
    "next_example": lambda x: jnp.concatenate([x, jnp.roll(x, 1, 0)[:, :1]], 1),
    "mean": lambda x: pad_pixels(x, 1, 2, "mean"),
    "odd": lambda x: jnp.pad(x, [(0, 0), (1, 1), (2, 0), (0, 0)], "reflect", reflect_type="odd"),
    "padded_and_shared": lambda x: (x := pad_pixels(x, 1, 2, "wrap")) * x.mean(),
    "shared": lambda x: (x := resized(x, (1, 2, 2, 1))) * x.mean(),
}


@pytest.mark.usefixtures("any_price")
@pytest.mark.parametrize("name", NOT_COPIES)
def test_what_only_looks_like_one_is_still_right(name):
    check(training(lambda x, w, b: conv(NOT_COPIES[name](x), w) + b), X, W, B)


CROPS = {
    "alone": ([(-1, -2, 0)] * 2, "VALID"),
    "padded_again": ([(-1, -2, 0)] * 2, "SAME"),
    "moved": ([(2, -2, 0)] * 2, "VALID"),
}


@pytest.mark.usefixtures("any_price")
@pytest.mark.parametrize("name", CROPS)
def test_a_crop_is_taken_over_unless_the_layers_own_zeros_would_be_pixels_again(name):
    config, padding = CROPS[name]

    def layer(x, w):
        return conv(lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *config, (0, 0, 0)]), w, 1, padding)

    check(partial(all_passes, layer), np.round(X), np.round(8 * W), tolerance=0)
    assert ("8x6x6" in explained(layer, X, W)[0].layer) == (name != "padded_again")
    assert ["own padding" in each.reason for each in explained(layer, *LARGE[:2]).left] == [True] * (
        name == "padded_again"
    )


NOT_ZERO = {
    "quotient": lambda: jnp.asarray(114, "bfloat16") / 255,
    "saturated": lambda: lax.convert_element_type(jnp.float32(256), "uint8"),
    "wide_product": lambda: lax.mul(jnp.int8(16), jnp.int8(16), out_dtype="int32"),
    "whole_quotient": lambda: lax.div(jnp.int32(-1), jnp.int32(2)) + lax.div(jnp.int32(3), jnp.int32(2)),
}


@pytest.mark.parametrize("name", NOT_ZERO)
def test_a_computed_padding_value_is_not_taken_for_zero(name):
    def layer(x, w):
        padded = lax.pad(x, NOT_ZERO[name]().astype(x.dtype), [(0, 0, 0), (1, 1, 0), (1, 1, 0), (0, 0, 0)])
        return conv(padded, w, 1, "VALID")

    check(layer, jnp.zeros(X.shape, "bfloat16"), jnp.ones(W.shape, "bfloat16"))


def test_the_option_turns_it_off():
    with fusing(fuse=False):
        traced = jax.jit(jaxconv.accelerate(lambda x, w: conv(resized(x, (1, 2, 2, 1)), w))).trace(X, W)
    assert "gather" in primitives_in(traced.jaxpr)
