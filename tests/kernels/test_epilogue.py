"""The epilogue of every candidate plan of every family."""

from random import Random

import jax
import numpy as np
import pytest

from jaxconv.planner import FAMILIES
from tests import covering
from tests.fusion import ACTIVATIONS, EVERYTHING, FusedExpectation, Fusion, check_fusion, with_gradients
from tests.harness import Pick, layer, running_on
from tests.layers import LAYERS, showcase

OWN_LAYERS = {
    "transposed_patches": (layer(3, (9, 10), 32, 8, (2, 2), lhs_dilation=(2, 2), padding=[(1, 1)] * 2), {}),
    "transposed_to_rgb": (layer(2, (9, 12), 24, 3, (4, 4), lhs_dilation=(2, 2), padding=[(2, 2)] * 2), {}),
    "transposed_depthwise": (layer(2, (7, 9), 12, 6, (3, 4), groups=6, lhs_dilation=(2, 2), padding=[(1, 2)] * 2), {}),
    "whole_tiles": (layer(4, (16, 16), 16, 256, (1, 1)), {"sms": 4}),
}
CASES = {
    "3x3": EVERYTHING,
    "wide": Fusion("float16", None, "relu", statistics=True, offset=500),
    "whole_tiles": Fusion("bfloat16", "bfloat16", "silu", statistics=True),
    "long_sum": Fusion("bfloat16", "float32", "silu"),
    "grouped": Fusion(None, "bfloat16", "leaky_relu", statistics=True),
    "transposed": EVERYTHING,
    "transposed_patches": Fusion("float32", None, "relu", statistics=True),
    "transposed_to_rgb": EVERYTHING,
    "transposed_depthwise": EVERYTHING,
    "odd_channels": EVERYTHING,
    "patches": Fusion("bfloat16", statistics=True, offset=100),
    "narrow_groups": EVERYTHING,
    "depthwise": Fusion("float32", "bfloat16", "relu", statistics=True),
    "depthwise_causal": Fusion("bfloat16", None, "silu", statistics=True),
    "depthwise_wide": Fusion("float16", "float16", "gelu", statistics=True, offset=500),
    "stencil": Fusion("float32", "float32", "silu", statistics=True, offset=10_000),
    "tf32": Fusion("float32", "float32", "gelu", statistics=True, offset=10_000),
    "exact_f32": Fusion("float32", None, "leaky_relu", statistics=True),
    "f64": Fusion("float64", "float64", "gelu", statistics=True, offset=1e9),
}


@pytest.mark.parametrize("name", covering.cases(CASES, lambda index, _: index % 3 == 0))
def test_epilogue(backend, name):
    case, settings = (LAYERS | OWN_LAYERS)[name]
    plans = check_fusion(backend, case, CASES[name], settings.get("dtype", "bfloat16"), sms=settings.get("sms", 3))
    assert name != "long_sum" or any("split" in plan.tile for plan in plans)


@pytest.mark.parametrize("family", covering.every(4, FAMILIES))
def test_values_and_all_gradients_in_each_family(backend, family):
    case, pick = showcase(family), Pick(sms=3, family=family)
    inputs = EVERYTHING.draw(case, "bfloat16", integers=False)
    with running_on(backend, pick):
        outputs, gradients = jax.jit(with_gradients(EVERYTHING.function(case)))(*inputs)
    assert [plans[0].family for plans in pick.offered.values()] == [family] * 3
    expectation = FusedExpectation(case, EVERYTHING, *inputs, integers=False)
    expectation.check(outputs)
    expectation.check_gradients(gradients)


@pytest.mark.parametrize("family", covering.every(3, FAMILIES))
def test_instances_keep_their_own_bias_and_statistics(backend, family):
    """A NaN in one instance stays there, and in its own channel."""
    case = showcase(family)
    drawn = [EVERYTHING.draw(case, "bfloat16", integers=True, seed=seed) for seed in range(3)]
    operands, cotangent = jax.tree.map(lambda *each: np.stack(each), *drawn)
    operands[3][1, ..., -1].flat[-1] = np.nan
    with running_on(backend, Pick(sms=3, family=family)):
        results = jax.jit(jax.vmap(with_gradients(EVERYTHING.function(case), (2, 3))))(operands, cotangent)
    for index in (0, 2):
        outputs, gradients = jax.tree.map(lambda each, index=index: np.asarray(each)[index], results)
        expectation = FusedExpectation(case, EVERYTHING, *drawn[index], integers=True)
        expectation.check(outputs)
        expectation.check_gradients(gradients)
    assert [np.count_nonzero(np.isnan(np.float32(each[1]))) for each in results[0]] == [1, 1, 1]


def drawn_case(seed):
    """A random small layer and epilogue, with the channel counts of one of the families."""
    random = Random(seed)
    rank, dtype = random.choice([1, 2, 2, 3]), random.choice(["bfloat16", "bfloat16", "float16", "float32"])
    groups, channels, features = random.choice(
        [
            (random.choice([1, 1, 2]), 16 * random.randint(1, 5), 8 * random.randint(1, 24)),
            (1, random.randint(1, 40), random.randint(1, 70)),
            (random.choice([2, 3, 8]), *random.choices([2, 4, 8, 12], k=2)),
            (random.choice([1, 2, 5, 8, 40]), 1, random.choice([1, 1, 2, 3])),
        ]
    )
    taps, strides, dilations = (
        [random.choice(each) for _ in range(rank)] for each in ([1, 2, 3, 4], [1, 1, 2, 3], [1, 1, 1, 2])
    )
    padding = [((count - 1) * dilation, random.randint(0, 2)) for count, dilation in zip(taps, dilations, strict=True)]
    arguments = {
        random.choice(["window_strides", "window_strides", "lhs_dilation"]): tuple(strides),
        "rhs_dilation": tuple(dilations),
    }
    if dtype != "float32" and random.random() < 0.2:
        arguments["preferred_element_type"] = "float32"
    sizes = [random.randint(1, (90, 14, 6)[rank - 1]) for _ in range(rank)]
    case = layer(
        random.randint(1, 4), sizes, groups * channels, groups * features, taps, groups, padding=padding, **arguments
    )
    bias, residual = random.choice([dtype, "float32"]), random.choice([None, dtype, "float32"])
    fusion = Fusion(bias, residual, random.choice(list(ACTIVATIONS)), random.random() < 0.7, random.choice([0, 50]))
    return case, fusion, dtype, random.randint(1, 4)


@pytest.mark.parametrize(
    ("where", "seed"),
    [
        pytest.param(where, seed, marks=[getattr(pytest.mark, where), pytest.mark.exhaustive])
        for where, count in (("emulated", 6), ("gpu", 24))
        for seed in range(count)
    ],
)
def test_generated_epilogues(where, seed):
    case, fusion, dtype, sms = drawn_case(seed)
    assert check_fusion(where, case, fusion, dtype, (2, 3) if fusion.residual else (2,), sms=sms)
