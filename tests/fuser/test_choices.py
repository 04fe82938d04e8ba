"""What the fuser takes into an epilogue, what it stores, and what it leaves alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv import planner
from jaxconv.api import options
from jaxconv.api.autotune import served_problems
from jaxconv.fusion.schedule.cut import cheapest_cut
from jaxconv.ops import trial
from tests import covering
from tests.fuser.graphs import ACTIVATIONS
from tests.fuser.layers import (
    B,
    W,
    X,
    absorbed,
    batch_norm,
    block,
    check,
    conv,
    explained,
    fusing,
    group_norm,
    never,
    training,
)
from tests.harness import Pick, running_on

LARGE = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((64, 32, 32, 128), (3, 3, 128, 128), (128,))]


def epilogues(function, *arguments):
    with fusing():
        problems = served_problems(jaxconv.accelerate(function), arguments, {})
    return [(problem.kind, problem.epilogue) for problem in problems if problem.epilogue]


@pytest.mark.parametrize("norm", [batch_norm, group_norm])
def test_a_norm_takes_one_sweep_in_each_direction(norm):
    """It is ours on a large array, and XLA's on one for which a call would cost more."""
    step = training(partial(block, norm=norm))
    check(step, X, W, B)
    assert all(absorbed(step, *LARGE))
    large, small = (explained(step, LARGE[0].update(shape=(batch, 32, 32, 128)), *LARGE[1:]) for batch in (256, 8))
    assert ([row.family for row in large.sweeps], large.left, small.sweeps) == (["sweep"] * 2, (), ())
    assert "256x32x32 128 +sub" in repr(large)
    assert [(each.tensor_bytes, "waits for a sum" in each.reason) for each in small.left] == [(2**21, True)] * 2


@pytest.mark.parametrize("activation", covering.every(3, ACTIVATIONS[:-1]))
def test_an_activation_and_its_derivative_leave_xla_nothing(activation):
    step = training(lambda x, w, b: conv(activation(conv(x, w) + b), w))
    check(step, X, W, B)
    assert explained(step, *LARGE).left == ()


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu, jax.nn.relu6])
def test_no_wide_value_and_no_mask_is_stored_after_a_norm(activation):
    found = epilogues(training(lambda x, w, b: conv(activation(batch_norm(conv(x, w), b)), w)), *LARGE)
    assert {dtype for _, epilogue in found for dtype in epilogue.full_dtypes} == {"bfloat16"}
    assert [len(epilogue.stores) for _, epilogue in found] == [1, 1, 1]


def test_a_variance_comes_from_moments_so_that_a_large_mean_cancels_nothing():
    def variance(x, w, b):
        return (conv(x, w) + 1000 + b).var((1, 2))

    check(variance, X, W, B, tolerance=1e-4)
    ((_, epilogue),) = epilogues(variance, X, W, B)
    assert [(sink.action, sink.per_example) for sink in epilogue.sinks] == [("moments", True)]


def test_branches_that_wait_for_each_others_sums():
    def gated(x, w, b):
        first, second = conv(x, w), conv(x, w.swapaxes(0, 1))
        return first * second.mean((1, 2), keepdims=True) + second * first.mean((1, 2), keepdims=True)

    check(training(gated), X, W, B)
    assert absorbed(gated, *LARGE) == [["1 sum"], ["mul", "1 sum"]]


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.silu])
def test_the_sums_behind_a_gate_are_taken_before_its_gradient_is_known(activation):
    def model(x, w, b):
        y = activation(batch_norm(conv(x, w), b))
        return conv(y * jax.nn.sigmoid(conv(y.mean((1, 2), keepdims=True), w[:1, :1])), w)

    check(training(model), X, W, B)
    rest = explained(training(model), *LARGE)
    assert (
        sum("sum" in each for each in (*(row.layer for row in rest.sweeps), *(op.operation for op in rest.left))) == 1
    )
    # One is for the gate. The norm's three each have a base and a slope, however many terms the derivative has.
    assert "7 sums" in [word for words in absorbed(training(model), *LARGE) for word in words]


LEFT_ALONE = {
    "unknown": lambda y: jnp.arctan(y) + y,
    "integers": lambda y: (4 * y).astype("int32") + 1,
    "reduce_precision": lambda y: lax.reduce_precision(y + 1, 5, 2) * 2,
    "irregular": lambda y: y.reshape(6, 8, 8, 6).sum(1) + jnp.tanh(y.reshape(9, -1)).sum(),
    "transposed": lambda y: y + y.swapaxes(1, 2),
    "weak": lambda y: jnp.where(y > 0, 1.0, 0.0),
    "mask": lambda y: (y > 0, y.sum(-1), jnp.isfinite(y).all()),
    "complex": lambda y: jnp.abs(jnp.exp(1j * y) + 1),
    "select_of_three": lambda y: lax.select_n(jnp.int32(y > 0) * 2, y, -y, 2 * y),
    "long_chain": lambda y: [y := jnp.sin(y) + 0.1 for _ in range(400)][-1],
    "long_views": lambda y: [y := y.swapaxes(1, 2) for _ in range(1001)][-1] + 1,
    "doubling": lambda y: [y := (y + y) / 2 - y.mean() for _ in range(40)][-1].sum(),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_it_cannot_take_is_still_right(name):
    check(lambda x, w: LEFT_ALONE[name](conv(x, w)), np.round(X), np.round(8 * W) / 8, tolerance=1e-3)


def test_more_operands_than_a_call_holds_stay_with_xla():
    def model(x, w, *terms):
        return sum(terms, conv(x, w))

    check(model, X, W, *(B * i for i in range(40)))
    (left,) = explained(model, *LARGE, *[LARGE[2]] * 40).left
    assert "up to 29 operands and sinks, not 42" in left.reason


def test_explain_shows_what_was_absorbed_and_what_is_left():
    def model(x, w, b):
        return jnp.sort(jax.nn.relu(conv(x, w) + b))

    (row,) = rows = explained(model, *LARGE)
    assert row.layer.endswith("taps 3x3 +add +relu")
    assert row.source.startswith("layers.py:")
    assert row.saved_bytes == 2 * 2 * LARGE[0].size
    assert [(each.operation, each.reason) for each in rows.left] == [("sort", "no epilogue can do it")]
    assert all(text in str(rows) for text in ("Epilogues save 33.6 MB", "left to XLA", "bf16[64,32,32,128]"))


def test_the_option_turns_it_off():
    assert absorbed(block, *LARGE, fuse=False) == [[], []]
    assert {each.reason for each in explained(block, *LARGE, fuse=False).left} == {"the option fuse is off"}
    with pytest.raises(TypeError, match="fuse must be True or False, got 'no'"):
        jaxconv.options(fuse="no")


def test_a_pass_that_stays_on_lax_takes_nothing():
    assert absorbed(block, *LARGE, target="sm_100") == [[], []]
    assert all(absorbed(block, *LARGE, target="sm_100", strict=True))


def test_repeated_blocks_share_their_kernels():
    def model(depth, x, w, b):
        return [x := block(x, w, b) for _ in range(depth)][-1]

    assert epilogues(training(partial(model, 3)), *LARGE) == epilogues(training(partial(model, 6)), *LARGE)


@pytest.mark.parametrize("activation", covering.every(2, [jax.nn.gelu, jax.nn.silu]))
def test_autotune_finds_the_fused_passes_and_accepts_their_results(backend, activation):
    step = training(lambda x, w, b: conv(activation(group_norm(conv(x, w), b)), w))
    with running_on(backend, Pick()):
        problems = served_problems(jaxconv.accelerate(step), [each.astype(jnp.bfloat16) for each in (X, W, B)], {})
        fused = [each for each in problems if each.epilogue]
        assert len(fused) == 3
        for problem in fused:
            program = trial.lowered(problem, planner.cheapest(problem, options.current().gpu), options.current())
            assert trial.checker(problem)(program.compile())


def test_the_cheapest_cut_is_the_nearest_of_equals():
    sources = {"a": "c", "b": "cd", "c": "e", "d": "e", "e": "f", "f": ""}
    costs = {"a": 4, "b": 4, "c": 3, "d": 3, "e": 5, "f": 5}
    assert cheapest_cut("ab", sources.get, costs.get) == ["e"]
    assert cheapest_cut("ab", sources.get, (costs | {"d": 1}).get) == ["c", "d"]


def test_a_result_takes_the_memory_of_a_residual_that_nothing_else_reads(backend):
    def model(x, w, keeps):
        y = conv(x, w)
        return (y + conv(jax.nn.relu(y), w), y)[: 1 + keeps]

    draw = np.random.default_rng(0).integers
    x, w = (draw(-1, 2, shape).astype(jnp.bfloat16) for shape in ((2, 18, 18, 32), (3, 3, 32, 32)))
    w = w * (draw(0, 40, w.shape) == 0)
    for keeps in (False, True):
        with running_on(backend, Pick(family="halo", sms=2)):
            lowered = jax.jit(jaxconv.accelerate(partial(model, keeps=keeps))).lower(x, w)
            got = lowered.compile()(x, w)
        assert ("output_operand_alias" in lowered.as_text()) != keeps
        with jax.default_device(jax.devices("cpu")[0]):
            jax.tree.map(np.testing.assert_array_equal, got, model(x, w, keeps))


def test_xla_takes_a_sum_once_that_is_both_a_result_and_a_part_of_another():
    """The offset's gradient is the cotangent's sum, and the mean's is that sum times a factor."""

    def model(x, w, b):
        y = conv(x, w)
        return jnp.sin((y - y.mean((0, 1, 2))) * jnp.cos(w[0, 0, 0]) + b)

    with never("sweep"), fusing():
        check(training(model), X, W, B)
        text = str(jax.make_jaxpr(jaxconv.accelerate(training(model)))(X, W, B))
    assert text.count("name=pixel_sum") == 3  # The others are the loss and the factor's gradient.
