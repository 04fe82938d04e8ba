"""Checkpoint policies, and the rewrites of `checkpoint` and `custom_vjp` that JAX has behind flags."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from tests import covering
from tests.api.test_accelerate import CASE, W, X, conv

POLICIES = jax.checkpoint_policies
ours = partial(jaxconv.conv_general_dilated, **CASE.arguments)
assert_close = partial(jax.tree.map, partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-4))


@pytest.fixture(
    autouse=True,
    params=[(), ("jax_remat3",), ("jax_custom_vjp3",), ("jax_remat3", "jax_custom_vjp3")],
    ids=lambda flags: "+".join(flags) or "usual",
)
def flags(request):
    before = {flag: getattr(jax.config, flag) for flag in request.param}
    for flag in before:
        jax.config.update(flag, True)
    with jax.default_device(jax.devices("cpu")[0]):
        yield request.param
    for flag, value in before.items():
        jax.config.update(flag, value)


def forward_passes(convolve, policy, wrap=lambda loss: loss):
    loss = wrap(jax.checkpoint(lambda x, w: jnp.sin(convolve(x, w)).sum(), policy=policy))
    rows = jaxconv.explain(jax.value_and_grad(loss), X, W)
    assert "lax" not in [row.family for row in rows]
    return [row.kind for row in rows].count("forward")


def skip_unless_names_are_saved(flags):
    if "jax_remat3" in flags and jax.__version_info__ < (0, 11, 2):
        pytest.skip("here jax_remat3 calls no policy, and saves none of lax's convolutions either")


@pytest.mark.parametrize("activation", covering.every(2, ["gelu", "relu"]))
def test_the_gradients_of_fused_conv(activation):
    @partial(jax.jit, static_argnums=0)
    def gradients(layer):
        loss = lambda *operands: (layer(*operands) ** 2).sum()  # noqa: E731
        mapped = lambda x, *rest: jax.vmap(lambda x: loss(x[None], *rest))(x).sum()  # noqa: E731
        second = lambda *operands: jax.grad(loss, 2)(*operands).sum()  # noqa: E731
        return [
            jax.grad(each, (0, 1, 2))(X / 4, W / 4, W[0, 0]) for each in (loss, jax.checkpoint(loss), mapped, second)
        ]

    wanted = gradients(lambda x, w, bias: getattr(jax.nn, activation)(conv(x, w) + bias))
    assert_close(gradients(partial(jaxconv.fused_conv, activation=activation)), wanted)


def test_the_gradients_of_a_plain_layer():
    wanted = jax.grad(lambda x, w: jnp.sin(conv(x, w)).sum(), (0, 1))(X, W)
    for policy in (None, jaxconv.dots_saveable):
        assert_close(
            jax.grad(jax.checkpoint(lambda x, w: jnp.sin(ours(x, w)).sum(), policy=policy), (0, 1))(X, W), wanted
        )
        loss = jaxconv.accelerate(jax.checkpoint(lambda x, w: jnp.sin(conv(x, w)).sum(), policy=policy))
        assert_close(jax.grad(loss, (0, 1))(X, W), wanted)


def test_accelerate_reaches_into_a_custom_vjp():
    @partial(jax.custom_vjp, nondiff_argnums=(0,))
    def custom(scale, x, w):
        return scale * conv(x, w)

    custom.defvjp(lambda scale, x, w: (x, None), lambda scale, _, cotangent: (7 * cotangent, None))
    fast = jaxconv.accelerate(partial(custom, 2))
    assert [row.family == "lax" for row in jaxconv.explain(fast, X, W)] == [False]
    assert_close((fast(X, W), jax.grad(lambda x: fast(x, W).sum())(X)), (2 * conv(X, W), np.full_like(X, 7)))


@pytest.mark.parametrize("convolve", [ours, partial(jaxconv.fused_conv, bias=W[0, 0])], ids=["plain", "fused"])
def test_our_policy_saves_our_results(convolve, flags):
    assert forward_passes(convolve, POLICIES.dots_saveable) == 2
    skip_unless_names_are_saved(flags)
    assert forward_passes(convolve, jaxconv.dots_saveable) == 1


@pytest.mark.parametrize(
    ("policy", "forwards"),
    [
        (None, 2),
        (POLICIES.nothing_saveable, 2),
        (POLICIES.dots_with_no_batch_dims_saveable, 2),
        (POLICIES.save_any_names_but_these("other"), 2),
        (POLICIES.everything_saveable, 1),
        (POLICIES.dots_saveable, 1),
        (POLICIES.save_from_both_policies(POLICIES.save_only_these_names("other"), POLICIES.dots_saveable), 1),
        (lambda primitive, *_, **__: primitive is lax.conv_general_dilated_p, 1),
    ],
)
def test_under_accelerate_a_policy_decides_as_for_lax(policy, forwards, flags):
    if forwards == 1:
        skip_unless_names_are_saved(flags)
    assert forward_passes(conv, policy, jaxconv.accelerate) == forwards


@pytest.mark.parametrize(("stride", "forwards"), [(1, 2), (2, 1)])
def test_a_policy_sees_the_layers_parameters(stride, forwards, flags):
    def strided(primitive, *_, window_strides=(1,), **__):
        return primitive is lax.conv_general_dilated_p and window_strides != (1,)

    wanted = 2 if "jax_remat3" in flags else forwards
    assert forward_passes(partial(conv, window_strides=(stride,)), strided, jaxconv.accelerate) == wanted
