"""Padding modes, by strips and on a padded copy, against the oracle on an image that NumPy has padded."""

import random
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv.api import options
from jaxconv.costs import Decision
from jaxconv.ops import borders
from jaxconv.planner import FAMILIES
from tests import covering, oracle
from tests.fuser.layers import always
from tests.harness import Pick, draw, every_candidate, layer, running_on
from tests.layers import showcase

MODES = ["constant", "wrap", "reflect", "symmetric", "edge"]


def by_the_oracle(case, modes, x, w, cotangent):
    """`case` has the padding, as zeros."""
    picks = []
    for size, (low, high), (first, second) in zip(x.shape[1:-1], case.given["padding"], modes, strict=True):
        every = np.arange(1, size + 1)
        before, after = np.pad(every, (max(low, 0), 0), first), np.pad(every, (0, max(high, 0)), second)[size:]
        indices = np.concatenate([before, after])
        picks.append(np.eye(size + 1)[indices[max(-low, 0) : len(indices) + min(high, 0)], 1:])

    def times(matrices, image):
        for axis, matrix in enumerate(matrices, 1):
            image = np.moveaxis(np.tensordot(matrix, np.float64(image), (1, axis)), 0, axis)
        return image

    padded = times(picks, x)
    y, dx, dw = oracle.passes(
        oracle.Layer(padded.shape, w.shape, case.given | {"padding": "VALID"}), padded, w, cotangent
    )
    return y, times([each.T for each in picks], dx), dw


def all_passes(case, modes, x, w, cotangent):
    given = case.arguments
    geometry = {"stride": given["window_strides"], "dilation": given.get("rhs_dilation"), "padding": given["padding"]}
    y, pull_back = jax.vjp(
        partial(jaxconv.fused_conv, padding_mode=modes, groups=case.group_counts[0], **geometry), x, w
    )
    return y, *pull_back(cotangent)


def assert_exact(got, wanted):
    for ours, exact in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(np.float64(ours), np.float64(exact.astype(ours.dtype)))


def random_case(seed):
    chance = random.Random(seed)
    rank, groups = chance.randint(1, 3), chance.choice([1, 1, 2])
    pick = lambda *values: [chance.choice(values) for _ in range(rank)]  # noqa: E731
    steps = {"window_strides": pick(1, 1, 2, 3), "rhs_dilation": pick(1, 1, 2)}
    padding = [*zip(pick(0, 1, 1, 2, 7, -1), pick(0, 1, 2, 3, 9, -1), strict=True)]
    case = layer(2, pick(1, 2, 5, 8, 21 // rank), 4, 6, pick(1, 2, 3, 3, 4), groups, padding=padding, **steps)
    modes = [*zip(pick(*MODES), pick(*MODES), strict=True)]
    return (case, modes) if min(case.out_shape) > 0 else random_case(seed + 10_000)


@pytest.mark.parametrize("seed", covering.cases(range(300), lambda index, _: index < 9))
def test_random_layers_with_each_pass_on_lax(seed, monkeypatch):
    if seed % 3 and seed != 254:  # XLA's CPU compiler aborts on one of that layer's strips.
        monkeypatch.setattr(borders, "on_copy", borders.by_strips)
    case, modes = random_case(seed)
    inputs = draw(case, "float32", integers=True)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_exact(jax.jit(partial(all_passes, case, modes))(*inputs), by_the_oracle(case, modes, *inputs))


@pytest.fixture
def strips():
    with always("strips"):
        yield


class MainOn(Pick):
    """The strips are too thin for some families."""

    def __call__(self, problem, gpu):
        is_main = "border" in problem.summary
        return Pick.__call__(self if is_main else replace(self, family=None), problem, gpu)


@pytest.mark.parametrize("family", covering.cases(FAMILIES, lambda _, family: family in ("halo", "depthwise")))
@pytest.mark.usefixtures("strips")
def test_every_family_adds_the_borders(backend, family):
    case = showcase(family)
    case = replace(case, given=case.given | {"padding": [(2, 1), (1, 3), (1, 1)][: case.rank]})
    modes = [("reflect", "edge"), ("wrap", "wrap"), ("edge", "constant")][: case.rank]
    inputs = draw(case, "bfloat16", integers=True)
    wanted = by_the_oracle(case, modes, *inputs)
    for index in range(4 if covering.EXHAUSTIVE else 1):
        with running_on(backend, pick := MainOn(index, sms=3, family=family)):
            assert_exact(jax.jit(partial(all_passes, case, modes))(*inputs), wanted)
        assert sum("border" in problem.summary for problem in pick.offered) == 2


@pytest.mark.parametrize("verdict", ["never", "always"])
@pytest.mark.parametrize("dtype", covering.every(3, ["bfloat16", "float32", "float64"]))
def test_a_strided_layer_on_every_candidate(backend, dtype, verdict):
    """The windows tile its last axis, so the planner merges pixels there."""
    case = layer(3, (9, 8), 8, 16, (3, 2), window_strides=(2, 2), padding=[(2, 2), (0, 0)])
    modes = [("wrap", "reflect"), ("edge", "edge")]
    with jax.enable_x64(dtype == "float64"), options.changed(**{verdict: frozenset([Decision.STRIPS])}):
        inputs = draw(case, dtype, integers=True)
        program, _ = every_candidate(backend, partial(all_passes, case, modes), inputs, among=covering.two)
        for got in program(*inputs):
            assert_exact(got, by_the_oracle(case, modes, *inputs))


@pytest.mark.parametrize("axes", covering.every(2, [[0, None], [None, 0], [0, 0]]))
@pytest.mark.usefixtures("strips")
def test_a_fused_layer_under_vmap_and_on_a_sharded_batch(axes):
    x, w, _ = draw(layer(4, (7,), 3, 5, (3,)), "float32", integers=True, maps=[axes])
    bias = np.float32(range(5))

    def gradients(convolve):
        return jax.jit(jax.value_and_grad(lambda x, w: jnp.square(jax.vmap(convolve, axes)(x, w)).sum(), (0, 1)))

    ours = gradients(partial(jaxconv.fused_conv, bias=bias, padding_mode="Circular", activation="relu"))
    theirs = gradients(
        lambda x, w: jaxconv.fused_conv(
            jnp.pad(x, [(0, 0), (1, 1), (0, 0)], "wrap"), w, bias, padding=0, activation="relu"
        )
    )
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 3), "data")))
    with running_on("emulated", Pick()):
        program = ours.lower(placed, w).compile()
    with jax.default_device(jax.devices("cpu")[0]):
        jax.tree.map(np.testing.assert_array_equal, program(placed, w), theirs(x, w))
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"padding_mode": "mirror"}, "padding_mode must be one of 'zeros', .* got 'mirror'"),
        ({"padding_mode": ["edge"]}, r"each of the 2 spatial axes, got \['edge'\]"),
        ({"padding_mode": {"wrap", "edge"}}, "padding_mode must be"),
        ({"padding_mode": [("edge", None), "wrap"]}, "padding_mode must be"),
        (
            {"padding_mode": "edge", "padding": 1, "input_dilation": 2},
            "with input_dilation, padding_mode must be 'zeros'",
        ),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxconv.fused_conv(np.ones((1, 4, 4, 1), "f"), np.ones((3, 3, 1, 1), "f"), **arguments)
