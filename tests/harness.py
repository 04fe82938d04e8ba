"""Runs a layer's three passes on every candidate plan, on the GPU or in the emulator, and compares with the oracle."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import jaxconv
from jaxconv import planner
from jaxconv.api import options
from jaxconv.fusion.layers import alone
from jaxconv.fusion.layers.primitive import LAYER
from jaxconv.fusion.loops import primitive as loop
from jaxconv.gpu import H100, TARGETS
from jaxconv.kernels.epilogue import sink_buffer
from jaxconv.kernels.source import kernel_source
from jaxconv.kernels.sweep.plans import sweep_plan
from jaxconv.ops import casts, lowering, primitives, sweep
from jaxconv.ops.fused import FUSED
from jaxconv.plan import Buffer, Launch
from jaxconv.problem import Pass
from jaxconv.rewrites.route import Route, routes
from tests import card, covering, emulator, oracle

CHANNELS_LAST = {1: ("NWC", "WIO", "NWC"), 2: ("NHWC", "HWIO", "NHWC"), 3: ("NDHWC", "DHWIO", "NDHWC")}


def layer(batch, sizes, channels, features, taps, groups=1, **arguments):
    """A channels-last layer with SAME padding, unless the arguments say otherwise."""
    defaults = {"padding": "SAME", "dimension_numbers": CHANNELS_LAST[len(sizes)], "feature_group_count": groups}
    return oracle.Layer((batch, *sizes, channels), (*taps, channels // groups, features), defaults | arguments)


def poison_launch(blocks, further=()):
    """`further` are the indices of a call's further results."""
    config = {"threads": 128, "mask": sum(1 << index for index in (Buffer.RESULT, Buffer.WORKSPACE, *further))}
    source = kernel_source(str(Path(__file__).with_name("poison.cuh")), "poison", "poison", config)
    return Launch("poison", source, blocks, 128, 0, max_blocks=blocks)


candidates = cache(planner.candidates)


@dataclass(frozen=True, eq=False)
class Pick:
    """Stands in for the planner: it takes each problem's candidate `index`, or its last, with the outputs poisoned.

    With `sms` it plans for a GPU that small, so that pipelines wrap around in small problems. With `target` it plans as
    for that architecture, though the plan still runs on the backend's card. With `family`, a pass that it does not
    serve fails, or skips the test if it would on an H100.
    With `rewritten`, the candidates are the best of each rewrite. `among(problem, plans)` narrows the candidates.
    """

    index: int = 0
    sms: int | None = None
    family: str | None = None
    target: str | None = None
    rewritten: bool = False
    among: object = None
    offered: dict = field(default_factory=dict)

    def __call__(self, problem, gpu):
        gpu = self.own(gpu)
        plans = [planner.cheapest_on(each, gpu) for each in routes(problem)[1:]] if self.rewritten else []
        plans = [*filter(None, plans)]
        plans = [plan for plan in plans or candidates(problem, gpu) if self.family in (None, plan.family)]
        if not plans and gpu.capability != 90 and self.family in {each.family for each in candidates(problem, H100)}:
            pytest.skip(f"{gpu.architecture} lacks what {self.family} needs for this pass")
        assert plans, f"{self.family} does not serve {problem.kind} {problem.summary}"
        self.offered[problem] = plans = self.among(problem, plans) if self.among else plans
        plan = plans[min(self.index, len(plans) - 1)]
        return poisoned(plan, Route(problem, plan.rewrites).inner, gpu)

    def sweep(self, sweep, gpu):
        plan = sweep_plan(sweep, self.own(gpu), self.index)
        return poisoned(plan, sweep, self.own(gpu))

    def own(self, gpu):
        return replace(TARGETS[self.target] if self.target else gpu, sms=self.sms or gpu.sms)


def poisoned(plan, job, gpu):
    further = [sink_buffer(job, index) for index in range(1, len(job.finish.sinks) + job.stores_source)]
    return replace(plan, launches=(poison_launch(gpu.sms * 8 if gpu.sms > 8 else 1, further), *plan.launches))


@cache
def _lower_picks_on_cpu():
    """On the CPU platform, a pass whose plan is picked by hand runs in the emulator. Any other runs on lax."""
    emulator.register()

    def runner(kind, convolution, *rest):
        run = lowering.on_cuda if convolution.options.choose is not planner.cheapest else lowering.on_lax
        return run(kind, convolution, *rest)

    def cast(ctx, *values, **given):
        rule = mlir.lower_fun(casts.one_by_one) if given["options"].choose is planner.cheapest else casts.on_cuda
        return rule(ctx, *values, **given)

    def swept(ctx, *values, sweeping):
        return sweep.lower(ctx, *values, sweeping=sweeping, on_cuda=sweeping.options.choose_sweep is not sweep_plan)

    def fused(ctx, *values, layer, jaxpr):
        return alone.lower(ctx, *values, layer=layer, jaxpr=jaxpr, on_cuda=layer.options.choose is not planner.cheapest)

    def looped(ctx, *values, **given):
        return loop.lower(ctx, *values, **given, on_cuda=given["options"].choose is not planner.cheapest)

    mlir.register_lowering(loop.LOOP, looped, "cpu")
    mlir.register_lowering(LAYER, fused, "cpu")
    mlir.register_lowering(sweep.SWEEP, swept, "cpu")
    mlir.register_lowering(casts.CASTS, cast, "cpu")
    lowering.register_lowering(FUSED, runner, "cpu")
    for kind, primitive in primitives.PRIMITIVES.items():
        lowering.register_lowering(primitive, runner, "cpu", kind=kind)


@contextmanager
def running_on(backend, pick):
    """Runs jaxconv's kernels on "gpu" or, for "emulated", on the host."""
    if backend == "emulated":
        _lower_picks_on_cpu()
    with (
        jax.default_device(jax.local_devices(backend="cuda" if backend == "gpu" else "cpu")[0]),
        options.changed(
            strict=True, target=card.target(backend), choose=pick, choose_sweep=getattr(pick, "sweep", Pick().sweep)
        ),
    ):
        yield


def passes(layer, function=jaxconv.conv_general_dilated, maps=(), kinds=tuple(Pass)):
    """A function from (lhs, rhs, cotangent) to the result of each pass. `maps` are vmap's axes, innermost first."""

    def run(lhs, rhs, cotangent):
        convolve = partial(function, **layer.arguments)
        for in_axes in maps:
            convolve = jax.vmap(convolve, in_axes)
        result, pull_back = jax.vjp(convolve, lhs, rhs)
        return {kind: each for kind, each in zip(Pass, (result, *pull_back(cotangent)), strict=True) if kind in kinds}

    return run


def mapped_oracle(layer, maps, lhs, rhs, cotangent):
    if not maps:
        return oracle.passes(layer, lhs, rhs, cotangent)
    *inner, in_axes = maps
    elements = [
        mapped_oracle(
            layer,
            inner,
            *(a if axis is None else a.take(i, axis) for a, axis in zip((lhs, rhs), in_axes, strict=True)),
            each,
        )
        for i, each in enumerate(cotangent)
    ]
    parts = zip(zip(*elements, strict=True), (0, *in_axes), strict=True)
    return tuple(np.sum(part, 0) if axis is None else np.stack(part, axis) for part, axis in parts)


def draw(layer, dtype, *, integers, maps=(), count=2, seed=0):
    """Random (lhs, rhs, cotangent), with `count` elements along each mapped axis."""
    shapes = [list(layer.lhs_shape), list(layer.rhs_shape), list(layer.out_shape)]
    for in_axes in maps:
        for shape, axis in zip(shapes, (*in_axes, 0), strict=True):
            if axis is not None:
                shape.insert(axis, count)
    random = np.random.default_rng(seed)
    lhs, rhs, cotangent = (
        (random.integers(-3, 4, shape) if integers else random.standard_normal(shape)).astype(jnp.dtype(dtype))
        for shape in shapes
    )
    return lhs, rhs, cotangent.astype(layer.given.get("preferred_element_type") or lhs.dtype)


class Expectation:
    """What the three passes must give for some inputs."""

    def __init__(self, layer, inputs, maps=()):
        self.inputs = inputs
        self.values = mapped_oracle(layer, maps, *inputs)
        wide = [np.asarray(each, np.float64) for each in inputs]
        self.is_exact = all(np.array_equal(each, each.round(), equal_nan=True) for each in wide)
        if not self.is_exact:
            self.magnitudes = mapped_oracle(layer, maps, *map(np.abs, wide))
            self.terms = mapped_oracle(layer, maps, *map(np.ones_like, wide))
        self.may_use_tf32 = inputs[0].dtype == np.float32 and layer.given.get("precision") != "highest"

    def allowance(self, index, dtype):
        """Rounding the result once, summing in f32 (or f64) in any order and, for TF32, rounding each operand."""
        unit = np.finfo(np.float64 if self.inputs[0].dtype == np.float64 else np.float32).eps
        relative = (2 + np.sqrt(self.terms[index])) * unit + self.may_use_tf32 * 2.0**-10
        info = jnp.finfo(dtype)
        rounding = float(info.eps) / 2 * np.abs(self.values[index]) + float(info.smallest_subnormal)
        return rounding + 1.01 * relative * self.magnitudes[index]

    def check(self, results, label=""):
        dtypes = (self.inputs[2].dtype, self.inputs[0].dtype, self.inputs[1].dtype)
        assert results
        for name, result in results.items():
            index = list(Pass).index(name)
            got, want = np.asarray(result), self.values[index]
            assert (got.shape, got.dtype) == (want.shape, dtypes[index]), f"{name} {label}"
            if self.is_exact:
                np.testing.assert_array_equal(np.float64(got), np.float64(want.astype(got.dtype)), f"{name} {label}")
            else:
                within = np.abs(np.float64(got) - want) <= self.allowance(index, got.dtype)
                assert within.all(), f"{name} {label}: {np.count_nonzero(~within)} of {within.size} values are wrong"


def offered(function, inputs, backend=None, **settings):
    """The candidates for each problem in `function`, on the backend's card or else on an H100."""
    pick = Pick(**settings)
    with options.changed(target=card.target(backend) if backend else "sm_90a", choose=pick):
        jaxconv.explain(function, *inputs)
    return pick.offered


def on_slices(function, *inputs):
    """Runs it in place on the middle of three slices. The others hold NaN, and the last is written first."""

    def stacked(each):
        spoilt = jnp.full_like(each, jnp.nan if jnp.issubdtype(each.dtype, jnp.floating) else 1)
        return jnp.stack([spoilt, each, spoilt])

    stacks = jax.tree.map(stacked, inputs)
    run = partial(jax.lax.scan, lambda _, own: (None, function(*own)), None, reverse=True)
    traced, shapes = jax.make_jaxpr(run, return_shape=True)(stacks)
    (scan,) = traced.eqns
    assert loop.in_place(scan).taken or any(each.nbytes % 16 for each in jax.tree.leaves(inputs))
    held = traced.jaxpr.replace(eqns=loop.held(scan, options.current()))
    results = jax.core.eval_jaxpr(held, traced.consts, *jax.tree.leaves(stacks))
    return jax.tree.unflatten(jax.tree.structure(shapes[1]), [each[1] for each in results])


def every_candidate(backend, function, inputs, sms=3, among=covering.two, *, sliced=False, **settings):
    """One program that runs `function` on each problem's first candidate, then on its second, and so on.

    Returns it with the plans of each of those runs. In one program, all the kernels compile side by side.
    Only the candidates that `among` keeps are run, unless the tests are exhaustive. With `sliced` they run in a loop.
    """
    settings["among"] = None if covering.EXHAUSTIVE else among
    plans = offered(function, inputs, backend, sms=sms, **settings)
    count = max(map(len, plans.values()), default=1)

    def on_candidate(index, arguments):
        with running_on(backend, Pick(index, sms, **settings)):
            return on_slices(function, *arguments) if sliced else function(*arguments)

    with running_on(backend, Pick()):
        program = jax.jit(lambda *arguments: [on_candidate(index, arguments) for index in range(count)])
        compiled = program.lower(*inputs).compile()
    return compiled, [{p: each[min(index, len(each) - 1)] for p, each in plans.items()} for index in range(count)]


def describe(plans):
    return "; ".join(f"{problem.kind} on {plan.family} {plan.tile}" for problem, plan in plans.items())


def check_layer(backend, layer, dtype="bfloat16", *, maps=(), count=2, kinds=tuple(Pass), **settings):
    """Checks every candidate on integers, which must match exactly, and on normal values. Returns the plans."""
    with jax.enable_x64("float64" in (dtype, layer.given.get("preferred_element_type"))):
        drawn = [draw(layer, dtype, integers=integers, maps=maps, count=count) for integers in (True, False)]
        program, runs = every_candidate(backend, passes(layer, maps=maps, kinds=kinds), drawn[0], **settings)
        for inputs in drawn:
            expectation = Expectation(layer, inputs, maps)
            for results, plans in zip(program(*inputs), runs, strict=True):
                expectation.check(results, describe(plans))
    return {pair for plans in runs for pair in plans.items()}


def abstract_inputs(layer, dtype):
    out_dtype = layer.given.get("preferred_element_type") or dtype
    shapes = (layer.lhs_shape, layer.rhs_shape, layer.out_shape)
    return [jax.ShapeDtypeStruct(*pair) for pair in zip(shapes, (dtype, dtype, out_dtype), strict=True)]


def families_serving(layer, dtype, kind, backend=None):
    plans = offered(passes(layer, kinds=[kind]), abstract_inputs(layer, dtype), backend)
    return {plan.family for each in plans.values() for plan in each}


def one_pass(layer, dtype, kind):
    """One pass as a jitted function of (lhs, rhs, cotangent), and its abstract arguments. The unread one is None."""
    shapes = abstract_inputs(layer, dtype)

    def run(*inputs):
        filled = [jnp.zeros_like(like) if each is None else each for each, like in zip(inputs, shapes, strict=True)]
        if kind is Pass.FORWARD:
            return jaxconv.conv_general_dilated(*filled[:2], **layer.arguments)
        return passes(layer)(*filled)[kind]

    return jax.jit(run), [like if tensor in kind.operands else None for tensor, like in zip("xwy", shapes, strict=True)]
