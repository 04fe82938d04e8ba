"""The kernel that runs a record on an array, against the oracle."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import addressing
from jaxconv.addressing import Joint, Pooling, Stretch, Window
from jaxconv.api import options
from jaxconv.builder import Builder
from jaxconv.epilogue import Action, Varies
from jaxconv.gpu import TARGETS
from jaxconv.kernels.sweep.plans import sweep_plan
from jaxconv.operations import ACROSS
from jaxconv.ops.division import Division
from jaxconv.ops.fills import Fill
from jaxconv.ops.sweep import Sweeping
from jaxconv.sweep import Sweep
from tests import card, covering
from tests.epilogues import check_results, expected, random_epilogue, tight_share
from tests.harness import Pick, running_on
from tests.kernels.test_compile import check_compiles

SHAPES = [(3, 37, 29, 64), (2, 301, 24), (2, 3, 5, 4, 7), (5, 9, 2058), (1, 700, 12), (4, 1, 1, 4104), (2, 90, 11, 2)]
ROWS = [(3, 13, 11, 96), (2, 37, 300), (2, 301, 7), (1, 19, 2048), (2, 33, 130), (3, 5, 4, 2), (1, 9, 255)]
DTYPES = ["bfloat16", "float32", "float16", "bfloat16", "float64"]


def sweep(epilogue, x, *operands):
    """Every array has instances, and every operand is spent."""
    return Sweeping(epilogue, 1, options.current(), spent=tuple(range(1 + len(operands)))).bind(x, *operands)


def over_channels(dtype, *, per_example=False):
    """One sum waits for another, and both are stored. A lane past the last channel would divide by zero."""
    builder = Builder()
    x = builder.sum * builder.operand("float32", Varies.CHANNEL) + builder.operand(dtype, Varies.ALL)
    first = builder.apply(ACROSS, builder.apply("divide", x, builder.operand("bool", Varies.PIXEL) + 1))
    apart = x - builder.store(first, "float32", per_pixel=True) * 2**-8
    second = builder.store(builder.apply(ACROSS, apart * apart), "bfloat16", per_pixel=True)
    builder.store(builder.apply("less", first, 0.1), "bool", per_pixel=True)
    builder.reduce(
        Action.SUM, builder.store(apart * builder.apply("rsqrt", second + 1), dtype), per_example=per_example
    )
    return builder.build()


@pytest.mark.parametrize("index", covering.cases(range(len(ROWS)), lambda index, _: index < 3))
def test_sums_over_channels(backend, index):
    check_record(backend, over_channels(DTYPES[index % 5], per_example=index % 3 == 1), ROWS[index], index)


def with_maps(dtype, shape, seed):
    """It reads a strided slice and a repeated array, and stores between two other pieces and into a crop."""
    builder, (*sizes, channels), axis = Builder(), shape[1:], 1 + seed % (len(shape) - 1)
    cut = (*(Stretch(2 * size + 3, 2, 2) for size in sizes), Stretch(channels + 24, (8, 6, 3)[seed % 3]))
    repeats = [next(each for each in (3, 2, 1) if size % each == 0) for size in sizes]
    small = (*map(lambda size, each: Stretch(size // each, repeats=each), sizes, repeats), Stretch(channels))
    value = builder.sum * builder.operand("float32", Varies.ALL, map=cut) + builder.operand(
        dtype, Varies.ALL, map=small
    )
    for size in (8, 16):
        builder.operand(
            dtype, Varies.ALL, map=tuple(Stretch(size if at == axis else shape[at]) for at in range(1, len(shape)))
        )
    stored = builder.store(value, dtype, joint=Joint(axis, (2, None, 3), (8, shape[axis], 16)))
    kept = [Stretch(size // 2, -(size // 3) * (at != axis)) for at, size in enumerate(sizes, 1)]
    builder.store(value, dtype, map=(*kept, Stretch(channels // 2, -(channels // 4))))
    builder.reduce(Action.SUM, stored, per_example=seed % 2 == 1)
    return builder.build()


@pytest.mark.parametrize("seed", covering.cases(range(15), lambda index, _: index < 3))
def test_maps_and_joints(backend, seed):
    shape = [(3, 12, 10, 32), (2, 75, 24), (2, 3, 4, 5, 7), (2, 6, 2064)][seed % 4]
    check_record(backend, with_maps(DTYPES[seed % 5], shape, seed), shape, seed)


def with_windows(dtype, shape, seed):
    """It pools, or gathers a pooling's gradient. Beside that it stores and sums every pixel, once."""
    builder, draw, windows = Builder(), np.random.default_rng(seed).integers, []
    for size in shape[1:-1]:
        taps, stride = (3, 2) if seed < 2 else map(int, draw(1, 4 + (len(shape) < 5), 2))
        low, high = map(int, draw(0, taps + 1, 2))
        windows.append(Window((size + low + high - taps) // stride + 1, taps, stride, low))
    value = builder.sum * builder.operand("float32", Varies.EXAMPLE_CHANNEL) + builder.operand(dtype, Varies.PIXEL)
    if seed % 2:
        value += builder.operand(dtype, Varies.ALL, windows=tuple(windows))
        builder.operand("int8", Varies.ALL, windows=tuple(windows))
    value = builder.store(value, dtype)
    for pick in [*addressing.Pick][seed // 2 % 2 :: 2] * (1 - seed % 2):
        pooling = Pooling(pick, tuple(windows), has_zeros=seed % 3 == 2)
        builder.store(value, "int8" if pick.is_choice else dtype, pooling=pooling)
    builder.reduce(Action.MOMENTS if seed % 3 else Action.SUM, value, per_example=seed % 7 == 3)
    return builder.build()


@pytest.mark.parametrize("seed", covering.cases(range(60), lambda index, _: index < 5))
def test_pooling_and_its_gradient(backend, seed):
    shape = [(3, 22, 19, 32), (2, 175, 24), (2, 5, 4, 6, 7), (2, 6, 2064)][seed // 2 % 4]
    check_record(backend, with_windows(DTYPES[seed % 5], shape, seed), shape, seed)


@pytest.mark.parametrize("seed", covering.cases(range(20), lambda index, _: index < 2))
def test_a_store_with_padding(backend, seed):
    shape, mode = (
        [(3, 12, 9, 32), (2, 5, 4, 6, 7), (2, 175, 24)][seed % 3],
        ["reflect", "wrap", "edge", "symmetric"][seed % 4],
    )
    fills = [Fill.in_mode(mode, size, (seed + axis + 2) % 4, (axis + 1) % 3) for axis, size in enumerate(shape[1:-1])]
    windows = (
        Window(len(own.before + own.after) + size, 1, 1, len(own.before), own.before, own.after)
        for own, size in zip(fills, shape[1:], strict=False)
    )
    builder, dtype = Builder(), DTYPES[seed % 5]
    value = builder.store(builder.sum + builder.operand(dtype, Varies.ALL), dtype)
    builder.store(value, dtype, pooling=Pooling(addressing.Pick.MAXIMUM, tuple(windows)))
    builder.reduce(Action.SUM, value)
    check_record(backend, builder.build(), shape, seed)


def test_the_rough_functions_over_their_whole_range(backend):
    builder = Builder()
    builder.store(builder.apply("rough_erfc", builder.sum), "float32")
    builder.store(builder.apply("rough_exp", builder.sum * 8), "float32")
    x = np.linspace(-10, 10, 2**13, dtype="float32").reshape(1, -1, 8)
    with running_on(backend, Pick()):
        results = jax.device_get(jax.jit(sweep, static_argnums=0)(builder.build(), x[None]))
    wanted = expected(builder.build(), np.float64(x), [], np.float32)
    check_results(builder.build(), [each[0] for each in results], wanted, np.float32)


@pytest.mark.parametrize("seed", covering.cases(range(35), lambda index, _: index < 4))
def test_a_random_record(backend, seed):
    check_record(backend, random_epilogue(seed, DTYPES[seed % 5]), SHAPES[seed % 7], seed)


def check_record(backend, epilogue, shape, seed):
    dtype, draw = DTYPES[seed % 5], np.random.default_rng(seed).integers
    wide = np.float64 if dtype == "float64" else np.float32
    with jax.enable_x64(dtype == "float64"):
        likes = [(shape, dtype), *((each.shape(shape), each.dtype) for each in epilogue.operands)]
        arrays = [
            draw(-8 * (own not in ("bool", "int8")), 9, (2, *sizes)) / (1 if own == "int8" else 4)
            for sizes, own in likes
        ]
        arrays = [each.astype(jnp.dtype(own)) for each, (_, own) in zip(arrays, likes, strict=True)]
        with running_on(backend, Pick(sms=1 + seed % 2)):
            results = jax.device_get(jax.jit(sweep, static_argnums=0)(epilogue, *arrays))
    for index in range(2):
        x, *operands = (each[index] for each in arrays)
        wanted = expected(epilogue, np.float64(x), operands, wide)
        assert tight_share(wanted) > 0.5
        check_results(epilogue, [each[index] for each in results], wanted, wide)


@pytest.mark.emulated
@pytest.mark.parametrize("seed", covering.cases(range(24), lambda index, _: index < 6))
def test_pieces_and_vmaps_change_nothing(seed):
    """Each axis is cut as for a mesh, and a vmap maps only some of the operands."""
    random, shape, epilogue = np.random.default_rng(seed), (4, 6, 4, 12), random_epilogue(seed, "float32")
    epilogue = {
        1: over_channels("float32"),
        2: with_maps("float32", shape, seed),
        3: with_windows("float32", shape, seed // 4),
    }.get(seed % 4, epilogue)
    likes = [(shape, "float32"), *((each.shape(shape), each.dtype) for each in epilogue.operands)]
    axes = [None if random.random() < 0.3 else 0 for _ in likes[1:]]
    arrays = [(random.integers(0, 9, (2, *sizes)) / 4).astype(jnp.dtype(own)) for sizes, own in likes]
    arrays = [each if axis == 0 else each[0] for each, axis in zip(arrays, [0, *axes], strict=True)]
    with running_on("emulated", Pick(sms=2)):
        division = Division((3, 1 + seed % 2), groups=1 + (seed != 1), examples=2, devices=48)
        cut = Sweeping(epilogue, 0, options.current(), division)
        with mock.patch("jaxconv.ops.sweep.partitioned_devices", return_value=48):
            results = jax.device_get(jax.jit(jax.vmap(cut.bind, (0, *axes)))(*arrays))
    operands = [each if axis is None else each[1] for each, axis in zip(arrays[1:], axes, strict=True)]
    wanted = expected(epilogue, np.float64(arrays[0][1]), operands, np.float32)
    check_results(epilogue, [each[1] for each in results], wanted, np.float32)


@pytest.mark.parametrize("target", covering.every(9, sorted(TARGETS, key="sm_90a".__ne__)))
def test_the_gradient_of_a_norm_and_an_activation_spills_nothing(target):
    builder = Builder()
    z = builder.operand("bfloat16", Varies.ALL)
    a, b, c, d, e = (builder.operand("float32", Varies.CHANNEL) for _ in range(5))
    gate = builder.apply("logistic", z * a + b)
    builder.store(builder.sum * gate * c + z * d + e, "bfloat16")
    check_compiles(sweep_plan(Sweep(1, (64, 56, 56, 144), "bfloat16", builder.build()), TARGETS[target]), target)


@pytest.mark.parametrize("gathers", [False, True])
def test_pooling_after_a_norm_and_its_gradient_spill_nothing(gathers):
    builder, windows = Builder(), (Window(56, 3, 2),) * 2
    a, b, c, d, e, f = (builder.operand("float32", Varies.CHANNEL) for _ in range(6))
    value = (builder.sum - a) * b + c
    if gathers:
        gradient, _ = (builder.operand(each, Varies.ALL, windows=windows) for each in ("bfloat16", "int8"))
        builder.store(
            builder.apply("select", builder.apply("less", 0, value), gradient, 0) * d + builder.sum * e + f, "bfloat16"
        )
    for pick in (addressing.Pick.MAXIMUM, addressing.Pick.ARGMAX) * (not gathers):
        rounded = builder.apply("to_bfloat16", builder.apply("maximum", value, 0))
        builder.store(rounded, "int8" if pick.is_choice else "bfloat16", pooling=Pooling(pick, windows))
    check_compiles(sweep_plan(Sweep(1, (64, 112, 112, 64), "bfloat16", builder.build()), TARGETS["sm_90a"]), "sm_90a")


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    card.require_memory(10 << 30)
    builder = Builder()
    builder.store(builder.sum + builder.operand("float32", Varies.CHANNEL), "bfloat16")

    @jax.jit
    def is_right(bias):
        x = jnp.broadcast_to((jnp.arange(2**24 + 5) % 101).astype("bfloat16")[:, None], (1, 1, 2**24 + 5, 136))
        return (sweep(builder.build(), x, bias)[0] == x + bias.astype(x.dtype)).all()

    with options.changed(strict=True):
        assert is_right(np.float32([range(136)]))
