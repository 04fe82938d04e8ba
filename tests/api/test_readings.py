"""Around `grad`, `jvp` and `vmap`, accelerate plans the passes that it plans inside them."""

from collections import Counter
from functools import partial
from random import Random
from unittest import mock

import jax
import numpy as np
import pytest
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr

import jaxconv
from jaxconv import tuning
from jaxconv.costs import Costs
from jaxconv.fusion.indexing.views import IrregularError, View
from jaxconv.ops.primitives import PRIMITIVES
from jaxconv.problem import Pass
from tests import covering, oracle
from tests.harness import layer

KINDS = {primitive: kind for kind, primitive in PRIMITIVES.items()}


def equations(function, *inputs):
    with jaxconv.options(target="sm_90a", fuse=False):
        jaxpr = jax.make_jaxpr(function)(*inputs).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0].eqns


def problems(found):
    """A set, since equal passes may have been merged."""
    assert not [each for each in found if each.primitive is lax.conv_general_dilated_p]
    return {
        tuning._key(each.params["convolution"].problem(kind, [v.aval for v in each.invars], each.params["out_dtype"]))
        for each in found
        if (kind := KINDS.get(each.primitive))
    }


def copies(found):
    return Counter(each.primitive.name for each in found if each.primitive.name in ("rev", "transpose"))


def gradient(argument):
    """Each transformation takes and gives a function of (x, w), and may add axes to the shapes of both."""

    def transform(function, shapes):
        return jax.grad(lambda x, w: (function(x, w) ** 2).sum() / 2, argument), shapes

    return transform


def tangent(function, shapes):
    return lambda x, w: jax.jvp(function, (x, w), (x * x, w * w))[1], shapes


def mapped(*axes):
    def transform(function, shapes):
        count = 2 + len(shapes[0]) % 2
        return jax.vmap(function, axes), [
            each if a is None else (count, *each) for each, a in zip(shapes, axes, strict=True)
        ]

    return transform


TRANSFORMS = {
    "grad_x": gradient(0),
    "grad_w": gradient(1),
    "jvp": tangent,
    "examples": mapped(0, None),
    "filters": mapped(None, 0),
    "ensemble": mapped(0, 0),
}


def both_ways(case, names, dtype="float32"):
    """The transformed layer on lax, with accelerate inside and with it outside, and the inputs' shapes."""

    def transformed(function):
        shapes = [case.lhs_shape, case.rhs_shape]
        for name in names:
            function, shapes = TRANSFORMS[name](function, shapes)
        return function, shapes

    convolve = partial(lax.conv_general_dilated, **case.arguments)
    (plain, shapes), (inside, _) = transformed(convolve), transformed(jaxconv.accelerate(convolve))
    return plain, inside, jaxconv.accelerate(plain), [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def random_case(seed):
    random = Random(seed)
    rank, groups = random.choice([1, 2, 2, 3]), random.choice([1, 1, 2, 3])
    channels, features = (groups * random.choice([1, 2, 3, 8]) for _ in range(2))
    taps = [random.randint(1, 4) for _ in range(rank)]
    arguments = {"padding": [(random.randint(-1, 3), 3 * count) for count in taps], "feature_group_count": groups}
    for name in ("window_strides", "rhs_dilation", "lhs_dilation"):
        arguments[name] = tuple(random.choice([1, 2, 3]) for _ in taps) if random.random() < 0.3 else (1,) * rank
    image = (random.randint(1, 3), channels, *(random.randint(1, 7) for _ in taps))
    last, first = (0, rank + 1, *range(1, rank + 1)), tuple(range(rank + 2))
    specs = random.choice([(last, (rank + 1, rank, *range(rank)), last)] * 2 + [(first,) * 3])
    shapes = (
        [shape[i] for i in np.argsort(spec)]
        for shape, spec in zip((image, (features, channels // groups, *taps)), specs, strict=False)
    )
    case = oracle.Layer(*map(tuple, shapes), arguments | {"dimension_numbers": lax.ConvDimensionNumbers(*specs)})
    return case, random.choices([*TRANSFORMS, "grad_x", "grad_w"], k=random.randint(1, 3))


@pytest.mark.parametrize("seed", covering.cases(range(600), lambda index, _: index < 24))
def test_random_layers_have_the_same_passes_outside_as_inside(seed):
    _, inside, outside, shapes = both_ways(*random_case(seed))
    found = problems(equations(outside, *shapes))
    assert found == problems(equations(inside, *shapes))
    assert {each.groups for each in found} <= {random_case(seed)[0].group_counts[0]}


@pytest.mark.parametrize("seed", covering.cases(range(400), lambda index, _: 0 < index < 9))
def test_random_layers_have_the_right_values(seed):
    """With jaxconv's own functions as the second opinion, as XLA's CPU convolution is wrong for negative paddings."""
    case, names = random_case(seed)
    *_, outside, shapes = both_ways(case, names, "float64")
    direct, own = (
        partial(jaxconv.conv_general_dilated, **case.arguments, forward_mode=True),
        [case.lhs_shape, case.rhs_shape],
    )
    for name in names:
        direct, own = TRANSFORMS[name](direct, own)
    inputs = [np.float64(np.random.default_rng(seed).integers(-2, 3, each.shape)) for each in shapes]
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        got, wanted = jax.jit(lambda *given: (outside(*given), direct(*given)))(*inputs)
    np.testing.assert_allclose(got, wanted, 1e-12, strict=True)


NAMED = {
    "stride_1": (layer(32, (28, 28), 64, 128, (3, 3)), ["grad_x"]),
    "pointwise": (layer(32, (28, 28), 64, 128, (1, 1)), ["grad_x"]),
    "grouped": (layer(32, (28, 28), 64, 128, (3, 3), groups=8, window_strides=(2, 2)), ["grad_x"]),
    "patches": (layer(32, (224, 224), 3, 768, (16, 16), window_strides=(16, 16)), ["grad_w"]),
    "small_depthwise": (layer(64, (4, 4), 768, 768, (7, 7), groups=768), ["grad_w"]),
    "per_example": (layer(1, (32, 32), 64, 64, (3, 3)), ["grad_w", "examples"]),
    "per_example_depthwise": (layer(1, (32, 32), 64, 64, (3, 3), groups=64), ["grad_w", "examples"]),
    "ensemble": (layer(16, (32, 32), 64, 64, (3, 3)), ["grad_w", "ensemble"]),
    "of_an_ensemble": (layer(16, (32, 32), 64, 64, (3, 3)), ["ensemble", "grad_x"]),
    "hessian": (layer(80, (42, 42), 32, 32, (3, 3)), ["grad_w", "grad_x"]),
}


@pytest.mark.parametrize("name", NAMED)
def test_nothing_is_left_to_copy(name):
    _, inside, outside, shapes = both_ways(*NAMED[name], "bfloat16")
    found = equations(outside, *shapes)
    assert problems(found) == problems(equations(inside, *shapes))
    (case, names), (forward, *_) = NAMED[name], sorted(problems(found), key=lambda each: each.kind is not Pass.FORWARD)
    assert (forward.groups, forward.taps) == (case.group_counts[0], np.prod(case.rhs_shape[:2]))
    assert max(each.instances for each in problems(found)) == (2 if {"examples", "ensemble"} & {*names} else 1)
    assert copies(found)["rev"] == 0
    # A mapped result is put where lax has it, and a pass after pointwise operations moves it back. XLA copies neither.
    assert copies(found)["transpose"] == 0 or len(shapes[0].shape) > 4


def test_a_layer_with_its_channels_first_of_all_is_a_forward_pass():
    """It has the form of the weight gradient of a filter as large as the image."""
    x, w = jax.ShapeDtypeStruct((64, 56, 56, 32), "bfloat16"), jax.ShapeDtypeStruct((64, 3, 3, 64), "bfloat16")
    numbers = ("CHWN", "IHWO", "CHWN")
    convolve = partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=numbers)
    (problem,) = problems(equations(jaxconv.accelerate(convolve), x, w))
    assert (problem.kind, problem.taps) == (Pass.FORWARD, 9)


def test_a_far_cheaper_reading_is_taken():
    """At stride 1 a layer is also backward-data, on a copy of its filter."""
    case = layer(8, (14, 14), 64, 64, (3, 3))
    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (case.lhs_shape, case.rhs_shape)]
    convolve = jaxconv.accelerate(partial(lax.conv_general_dilated, **case.arguments))
    call_us = lambda _, problem: 1e3 if problem.kind is Pass.FORWARD else 1  # noqa: E731
    is_within = lambda costs, problem, time_us: call_us(costs, problem) <= time_us  # noqa: E731
    with mock.patch.multiple(Costs, call_us=call_us, is_within=is_within):
        assert [problem.kind for problem in problems(equations(convolve, *shapes))] == [Pass.BACKWARD_DATA]


@pytest.mark.parametrize("seed", range(40))
def test_a_view_is_what_its_steps_give(seed):
    random = Random(seed)
    array = base = np.arange(2 * 3 * 4 * 5).reshape(random.choice([(6, 1, 20), (2, 3, 4, 5), (120,)]))
    view = View.of(base.shape)
    for _ in range(6):
        order, axes = random.sample(range(array.ndim), array.ndim), [random.randrange(array.ndim)]
        array, view = np.flip(array.transpose(order), axes), view.transpose(order).flip(axes)
        shape = random.choice([(-1,), (2, -1), (-1, 1, 5), (array.shape[0], -1), (3, 2, -1)])
        try:
            view, array = view.reshape(array.reshape(shape).shape), array.reshape(shape)
        except IrregularError:
            continue
    places = np.zeros((), int)
    for factor in view.factors:
        offsets = np.arange(factor.size) * factor.step * base.strides[factor.axis] // base.itemsize
        places = places[..., None] + (offsets[::-1] if factor.is_flipped else offsets)
    np.testing.assert_array_equal(places.reshape(view.shape), array)
    assert view.is_copy(range(base.ndim)) == (array.ravel() != base.ravel()).any()
