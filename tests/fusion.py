"""fused_conv for a layer of the harness, and what it must give, in float64 NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from tests import oracle
from tests.harness import Expectation, describe, draw, every_candidate


def sigmoid(z):
    return 0.5 + 0.5 * np.tanh(z / 2)


ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.where(z.real > 0, z, 0),
    "leaky_relu": lambda z: np.where(z.real >= 0, z, 0.01 * z),
    "gelu": lambda z: z * sigmoid(2 * np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)),
    "silu": lambda z: z * sigmoid(z),
}


def slope(activation, z):
    """By a complex step, which subtracts nothing."""
    return ACTIVATIONS[activation](z + 1e-30j).imag / 1e-30


@dataclass(frozen=True)
class Fusion:
    """`bias` and `residual` are their types. Every other bias is `offset` further from zero."""

    bias: str | None = None
    residual: str | None = None
    activation: str | None = None
    statistics: bool = False
    offset: float = 0

    def function(self, layer):
        arguments = layer.arguments
        padding = [
            (low, (outputs - 1) * stride + (taps - 1) * dilation - (size - 1) * spread - low)
            for size, taps, stride, spread, dilation, low, outputs in map(layer.axis, range(layer.rank))
        ]

        def run(x, w, bias, residual):
            outputs = jaxconv.fused_conv(
                *(x, w, bias),
                stride=arguments["window_strides"],
                padding=padding,
                dilation=arguments.get("rhs_dilation", 1),
                input_dilation=arguments.get("lhs_dilation", 1),
                groups=arguments["feature_group_count"],
                residual=residual,
                activation=self.activation,
                out_dtype=arguments.get("preferred_element_type"),
                precision=arguments.get("precision"),
                return_stats=self.statistics,
            )
            return outputs if self.statistics else (outputs,)

        return run

    def draw(self, layer, dtype, *, integers, seed=0):
        """The operands, and a cotangent of the result. Sums are scaled to where the activations bend."""
        x, w, cotangent = draw(layer, dtype, integers=integers, seed=seed)
        w = (np.float64(w) / 2 ** np.round(np.log2(w[..., 0].size) / 2 + integers)).astype(w.dtype)
        random = np.random.default_rng(seed)
        bias, residual = (random.integers(-8, 9, shape) / 4 for shape in (w.shape[-1], layer.out_shape))
        bias[::2] += self.offset
        addends = [
            kind and each.astype(jnp.dtype(kind)) for each, kind in ((bias, self.bias), (residual, self.residual))
        ]
        return (x, w, *addends), cotangent


EVERYTHING = Fusion("float32", "bfloat16", "gelu", statistics=True, offset=100)


class FusedExpectation:
    def __init__(self, layer, fusion, operands, cotangent, *, integers):
        self.layer, self.fusion, self.operands, self.cotangent = layer, fusion, operands, np.float64(cotangent)
        self.dtype, plain = cotangent.dtype, Expectation(layer, (*operands[:2], cotangent))
        addends = [np.float64(each) for each in operands[2:] if each is not None]
        self.sums = plain.values[0] + sum(addends)
        self.unit = float(np.finfo(np.float64 if operands[0].dtype == np.float64 else np.float32).eps)
        self.is_exact = integers and fusion.activation in (None, "relu")
        self.sum_error = (
            0.0
            if integers
            else plain.allowance(0, np.float64) + self.unit * (abs(plain.values[0]) + sum(map(abs, addends)))
        )
        self.half = float(jnp.finfo(self.dtype).eps) / 2

    def check(self, outputs, label=""):
        """The result is rounded once. No activation is steeper than 1.13, and each is within a few units of its sum."""
        got, want = np.asarray(outputs[0]), ACTIVATIONS[self.fusion.activation](self.sums)
        assert (got.shape, got.dtype) == (want.shape, self.dtype), label
        if self.is_exact:
            np.testing.assert_array_equal(np.float64(got), np.float64(want.astype(got.dtype)), label)
        else:
            error = 1.13 * self.sum_error + 4 * self.unit * abs(self.sums)
            assert_within(
                got,
                want,
                (1 + self.half) * error + self.half * abs(want) + float(jnp.finfo(self.dtype).smallest_subnormal),
                label,
            )
        if self.fusion.statistics:
            check_statistics(got, *outputs[1:], label)

    def sum_gradient(self):
        """The sum's gradient and its allowed error. A slope is read from a rounded value, and bends by under 1."""
        activation = self.fusion.activation
        error = self.sum_error + (self.half + 8 * self.unit) * (1 + abs(self.sums)) * (activation in ("gelu", "silu"))
        slopes = [slope(activation, self.sums + side * error) for side in (0, -1, 1)]
        spread = np.maximum(abs(slopes[1] - slopes[0]), abs(slopes[2] - slopes[0])) + error * (
            activation in ("gelu", "silu")
        )
        gradient = self.cotangent * slopes[0]
        return gradient, abs(self.cotangent) * spread + (self.half + 2 * self.unit) * abs(gradient) + 2.0**-24

    def check_gradients(self, gradients, label=""):
        """Those of (x, w, bias, residual), for the result's cotangent. Any of them may be None."""
        gradient, error = self.sum_gradient()
        x, w = (np.float64(each) for each in self.operands[:2])
        wanted = [*oracle.passes(self.layer, x, w, gradient)[1:], gradient, gradient]
        relative = 64 * self.unit + 2.0**-10 * (self.operands[0].dtype == np.float32)
        bound = error + (
            relative + float(jnp.finfo(self.operands[0].dtype).eps) * (self.dtype != self.operands[0].dtype)
        ) * abs(gradient)
        errors = [*oracle.passes(self.layer, abs(x), abs(w), bound)[1:], error + 64 * self.unit * abs(gradient), error]
        for index, (got, operand) in enumerate(zip(gradients, self.operands, strict=True)):
            if got is not None:
                want, allowed = (each[index].reshape(-1, *operand.shape).sum(0) for each in (wanted, errors))
                assert got.dtype == operand.dtype
                half = float(jnp.finfo(got.dtype).eps) / 2
                assert_within(
                    got, want, (1 + half) * allowed + half * abs(want) + 2.0**-24, f"gradient {index} {label}"
                )


def assert_within(got, want, allowed, label):
    within = abs(np.float64(got) - want) <= allowed
    assert within.all(), f"{label}: {np.count_nonzero(~within)} of {within.size} values are wrong"


def check_statistics(result, mean, variance, label=""):
    """They are those of the stored values, to a few units of the mean, however far that is from zero."""
    values, unit = np.float64(result).reshape(-1, result.shape[-1]), 8 * np.finfo(mean.dtype).eps
    assert mean.dtype == variance.dtype == (np.float64 if result.dtype == np.float64 else np.float32)
    size, deviation = abs(values.mean(0)), values.std(0)
    assert_within(mean, values.mean(0), unit * (size + deviation), f"mean {label}")
    assert_within(variance, values.var(0), unit * deviation * (4 * deviation + size / 4), f"variance {label}")


def with_gradients(run, wanted=(0, 1, 2, 3)):
    """A function from (operands, cotangent) to the outputs and the wanted gradients."""

    def both(operands, cotangent):
        def some(chosen):
            outputs = run(*(chosen.get(index, operand) for index, operand in enumerate(operands)))
            return outputs[0], outputs

        _, pull_back, outputs = jax.vjp(some, {index: operands[index] for index in wanted}, has_aux=True)
        (gradients,) = pull_back(cotangent)
        return outputs, [gradients.get(index) for index in range(4)]

    return both


def check_fusion(backend, case, fusion, dtype="bfloat16", wanted=(2, 3), **settings):
    """The gradients of the addends take no further kernel, and show the sum that the forward pass has kept."""
    with jax.enable_x64(dtype == "float64"):
        drawn = {integers: fusion.draw(case, dtype, integers=integers) for integers in (True, False)}
        program, runs = every_candidate(backend, with_gradients(fusion.function(case), wanted), drawn[True], **settings)
        for integers, inputs in drawn.items():
            expectation = FusedExpectation(case, fusion, *inputs, integers=integers)
            for (outputs, gradients), plans in zip(program(*inputs), runs, strict=True):
                expectation.check(outputs, describe(plans))
                expectation.check_gradients(gradients, describe(plans))
    return [plan for plans in runs for plan in plans.values()]
