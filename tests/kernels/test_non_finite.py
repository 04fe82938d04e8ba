"""A NaN or an Inf in an image or a cotangent reaches the results whose sums hold it, and no others."""

from functools import partial
from itertools import permutations, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxconv
from jaxconv import planner
from jaxconv.planner import FAMILIES
from jaxconv.problem import Pass
from tests import covering, oracle
from tests.harness import CHANNELS_LAST, Pick, draw, every_candidate, layer, mapped_oracle, passes, running_on
from tests.layers import LAYERS, REWRITTEN, showcase
from tests.oracle import Layer

QUICK = {
    "transposed",
    "narrow_groups",
    "two_channels",
    "strided_head",
    "tf32",
    *{way: name for name, (way, *_) in REWRITTEN.items()}.values(),
}
DENSE = ["im2col", "halo", "thin", "mma", "simt"]


def only(way):
    return lambda _, plans: [plan for plan in plans if way in (each.way for each in plan.rewrites)][:1] or plans[:1]


def allowed(problem, tensor, required, array):
    """Where a result may be non-finite, if it must be at `required`. As in lax, w meets the padding's zeros."""
    rank = len(problem.axes)
    if tensor != "w" or problem.kind is Pass.BACKWARD_WEIGHT:
        return required
    bad = ~np.isfinite(np.float64(array))
    if problem.kind is Pass.BACKWARD_DATA:  # From the filter's [channels, groups * features] to x's channels.
        bad = bad.reshape(*bad.shape[:-1], problem.groups, -1).any(-1).swapaxes(-1, -2)
        bad = bad.reshape(*bad.shape[:-2], 1, -1)
    return required | bad.any(tuple(range(-2 - rank, -1)), keepdims=True)


def planted(clean):
    """Elements at the ends and at the seams between examples are the likeliest to leak, but any other may."""
    random, seam = np.random.default_rng(0), clean[0].size % clean.size
    for places in ([seam, -1], [0, seam - 1], *random.integers(clean.size, size=(2, 2))):
        array = clean.copy()
        array.flat[places] = np.nan, -np.inf
        yield array


def check_windows(backend, case, dtype="bfloat16", maps=(), count=2, **settings):
    """Some of the integers are zeros, which must pass a NaN on as any other weight does. Returns the plans."""
    with jax.enable_x64(dtype == "float64"):
        clean = draw(case, dtype, integers=True, maps=maps, count=count)
        program, runs = every_candidate(backend, passes(case, maps=maps), clean, **settings)
        for index, tensor, array in ((i, t, each) for i, t in enumerate("xwy") for each in planted(clean[i])):
            inputs = [*clean[:index], array, *clean[index + 1 :]]
            wanted = mapped_oracle(case, maps, *inputs)
            for results, plans in zip(program(*inputs), runs, strict=True):
                for problem, plan in plans.items():
                    kind, want = problem.kind, wanted[list(Pass).index(problem.kind)]
                    label = f"{kind} with a bad {tensor} on {plan.family} {plan.tile}"
                    got, required = np.float64(results[kind]), ~np.isfinite(want)
                    assert not np.isfinite(got[required]).any(), label
                    sure = ~allowed(problem, tensor, required, array) | np.isfinite(got)
                    np.testing.assert_array_equal(got[sure], np.float64(want.astype(results[kind].dtype))[sure], label)
    return [plan for plans in runs for plan in plans.values()]


@pytest.mark.parametrize("name", covering.cases(LAYERS, lambda _, name: name in QUICK))
def test_every_layer(backend, name):
    case, settings = LAYERS[name]
    check_windows(backend, case, **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(backend, family):
    """On one SM a weight gradient is not split, so its kernel mends the sums itself."""
    check_windows(backend, showcase(family), family=family, sms=1, among=lambda _, plans: plans[:1])


@pytest.mark.parametrize("name", covering.cases(REWRITTEN, lambda _, name: name in QUICK))
def test_every_rewrite(backend, name):
    way, case, settings = REWRITTEN[name]
    plans = check_windows(backend, case, rewritten=True, among=only(way), **settings)
    assert any(rewrite.way == way for plan in plans for rewrite in plan.rewrites)


@pytest.mark.parametrize(("family", "dtype"), covering.every(3, product(DENSE, ("bfloat16", "float32"))))
def test_every_family_behind_a_rewrite(backend, family, dtype, monkeypatch, forgetful):
    monkeypatch.setattr(planner, "FAMILIES", {family: FAMILIES[family]})
    case = layer(2, (3, 150), 4, 4, (2, 21), padding=[(1, 0), (6, 9)])
    for sms in (1, 8):
        plans = check_windows(backend, case, dtype, rewritten=True, among=only("blocks"), sms=sms)
        assert all(plan.family == family and plan.rewrites for plan in plans)


@pytest.mark.parametrize(("shape", "taps"), [((1, 64, 128, 1), (31, 31, 1, 1)), ((2, 40, 48, 16), (3, 3, 16, 1))])
def test_an_epilogue_sees_the_mended_sums(backend, shape, taps):
    """NaN marks missing data in a map, and the program puts a default where the blur has none."""

    def blurred(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=CHANNELS_LAST[2])
        y = jnp.where(jnp.isnan(y), -1, y)
        return y, y.sum((0, 1, 2))

    x, w = np.ones(shape, np.float32), np.ones(taps, np.float32)
    x[0, 20, 21, 0] = np.nan
    with running_on(backend, Pick()):
        y, total = jax.jit(jaxconv.accelerate(blurred))(x, w)
    assert (y == -1).sum() == taps[0] * taps[1]
    assert total == np.float64(y).sum()


FILTER_LAYOUTS = ["".join(order) for order in permutations("WIO")]


@pytest.mark.parametrize("spread", [1, 2])
@pytest.mark.parametrize("accelerated", [False, True])
def test_a_layer_with_its_channels_first_of_all_is_no_weight_gradient(anywhere, accelerated, spread):
    """Only under `accelerate`, and with the summed channels first in both operands, may a call be one."""
    x, w = np.ones((8, 2, 8), np.float32), {"W": 2, "I": 8, "O": 8}
    x[0, 0, 0] = np.nan
    function = jaxconv.accelerate(lax.conv_general_dilated) if accelerated else jaxconv.conv_general_dilated
    for layout in (each for each in FILTER_LAYOUTS if not (accelerated and each[0] == "I")):
        arguments = {"padding": [(0, 2 - spread)], "lhs_dilation": (spread,)}
        case = Layer(x.shape, tuple(map(w.get, layout)), arguments | {"dimension_numbers": ("CWN", layout, "NWC")})
        operands = x, np.ones(case.rhs_shape, np.float32)
        with anywhere():
            got = jax.jit(partial(function, **case.arguments))(*operands)
        wanted = oracle.passes(case, *operands, np.zeros(case.out_shape))[0]
        assert np.isnan(wanted).sum() == 8
        np.testing.assert_array_equal(got, wanted, layout)
