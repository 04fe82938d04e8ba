"""Holds each emulated PTX function against the hardware. With no GPU, it checks that the probes still run."""

import re
from dataclasses import replace
from math import prod
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv.kernels.source import ROOT, CType, kernel_source
from jaxconv.plan import Buffer, Element, Launch, TensorMap
from jaxconv.problem import FP8
from jaxconv.runtime import attribute, handlers
from tests import emulator
from tests.harness import poison_launch

pytestmark = pytest.mark.instructions(90)
PROBES = Path(__file__).with_name("probes.cuh")
RANDOM = np.random.default_rng(0)


def probe(function, data, words, *, header=PROBES, maps=(), cluster=1, threads=128, **config):
    """A kernel of probes.cuh, its input, and the 32-bit words of its result."""
    source = kernel_source(str(header), function, function, config | {"threads": threads})
    return (
        Launch(function, source, cluster, threads, config["bytes"] + 16, cluster=cluster, maps=maps),
        data,
        words * cluster,
    )


def tensor_map(element, extents, box, **im2col):
    itemsize = {Element.UINT8: 1, Element.BFLOAT16: 2, Element.FLOAT16: 2}.get(element, 4)
    strides = tuple(itemsize * prod(extents[: d + 1]) for d in range(len(extents) - 1))
    fields = {"steps": (1,) * len(extents)} | im2col
    return TensorMap(Buffer.FIRST, element, extents, strides, box, swizzle_bytes=box[0] * itemsize, **fields)


def load(spec, at, tap=None, cluster=1, data=None):
    size = spec.swizzle_bytes * prod(spec.box[1:])
    data = RANDOM.standard_normal(spec.extents[-1] * spec.strides[-1] // 4, np.float32) if data is None else data
    config = {"rank": len(at), "at": at, "im2col": bool(tap), "tap": tap or (0,), "multicast": 3 * (cluster > 1)}
    return probe("probe_load", data, size // 4, maps=(spec,), cluster=cluster, bytes=size, **config)


def store(spec, at):
    size, words = spec.swizzle_bytes * prod(spec.box[1:]), spec.extents[-1] * spec.strides[-1] // 4
    data, maps = RANDOM.standard_normal(size // 4, np.float32), (replace(spec, buffer=Buffer.RESULT),)
    return probe("probe_store", data, words, maps=maps, bytes=size, rank=len(at), at=at)


def wgmma(dtype, n, span, a_k_major, b_k_major, rows_down=0, leading=None):
    """`rows_down` moves both operands off their swizzle atoms, and `leading` sets how far apart their panels are."""
    data = RANDOM.choice([-4, -2, -1, 0, 1, 2, 4], (96 << 10) // jnp.dtype(dtype).itemsize).astype(jnp.dtype(dtype))
    if dtype == "float32":
        data *= np.float32(1 + 2**-10 - 2**-20)  # Truncation takes these back to integers, and rounding does not.
    if dtype in FP8:  # Their sums lose bits, and the emulator must lose the same.
        data = (RANDOM.standard_normal(data.size) * 2.0 ** RANDOM.integers(-7, 6, data.size)).astype(data.dtype)
    fields = {128: 1, 64: 2, 32: 3}[span] << 46 | 8 * span >> 4 << 16 | (leading or 32 * span) >> 4
    config = {"In": CType[dtype], "n": n, "a_k_major": a_k_major, "b_k_major": b_k_major, "bytes": data.nbytes}
    places = {"a_start": rows_down * span, "b_start": (32 << 10) + 3 * rows_down * span}
    signed = {"a_fields": fields, "b_fields": fields}
    return probe("probe_wgmma", data, 64 * n, threads=384, **config, **places, **signed)


def mma(dtype, piece, transposed):
    data = RANDOM.choice([-4, -2, -1, 1, 2, 4], 2048 // jnp.dtype(dtype).itemsize).astype(jnp.dtype(dtype))
    if dtype == "float32":
        data *= np.float32(1 + 2**-10 - 2**-20)
    return probe("probe_mma", data, 1024, bytes=2048, In=CType[dtype], piece=piece, transposed=transposed)


def exact_mma(dtype, sum_dtype):
    data = RANDOM.integers(-128, 128, 3072 // np.dtype(dtype).itemsize).astype(dtype)
    return probe("probe_exact_mma", data, 512, bytes=0, In=CType[dtype], Sum=CType[sum_dtype])


def awkward_floats():
    """Ties of each narrow type and their neighbours, the ends of the ranges, and random bits."""
    tails = [0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0x18000]
    heads = [0x3F800000, 0xBF800000, 0x477E0000, 0x7F7E0000, 0x38000000, 0x33000000, 0, 0x7F800000, 0xFF800000]
    chosen = np.add.outer(np.uint32(heads), np.uint32(tails)).ravel()
    return np.concatenate([chosen.repeat(2), RANDOM.integers(0, 2**32, 2048 - 2 * chosen.size, np.uint32)]).view(
        np.float32
    )


BF16 = Element.BFLOAT16
CASES = {
    **{f"tiled_{w}": load(tensor_map(BF16, (72, 2, 21, 2), (w, 1, 24, 1)), (48, 1, -2, 1)) for w in (16, 32, 64)},
    "tiled_5d_multicast": load(
        tensor_map(Element.FLOAT16, (64, 2, 9, 3, 2), (64, 1, 16, 1, 1)), (0, 1, 0, 2, 1), cluster=2
    ),
    "tiled_bytes": load(tensor_map(Element.UINT8, (80, 2, 21, 2), (64, 1, 24, 1)), (32, 1, 2, 1)),
    "tiled_tf32": load(
        tensor_map(Element.TFLOAT32, (32, 1, 64, 1), (32, 1, 64, 1)),
        (0, 0, 0, 0),
        data=np.nan_to_num(awkward_floats(), nan=1),
    ),
    "im2col_1d": load(
        tensor_map(BF16, (24, 50, 3), (16, 96), lower=(-300,), upper=(-302,), steps=(1, 3, 1)), (16, -297, 0), (310,)
    ),
    "im2col_2d": load(
        tensor_map(BF16, (64, 7, 9, 2), (64, 88), lower=(-2, 1), upper=(1, -1), steps=(1, 2, 3, 1)),
        (0, 2, 4, 0),
        (1, 2),
    ),
    "im2col_3d_multicast": load(
        tensor_map(BF16, (32, 5, 4, 3, 2), (32, 256), lower=(-1, 0, -2), upper=(0, -1, -2)),
        (0, 1, 2, -1, 0),
        (2, 1, 3),
        cluster=2,
    ),
    "im2col_past_the_end": load(
        tensor_map(BF16, (64, 6, 5, 2), (64, 32), lower=(-1, -1), upper=(-1, -1)), (0, 0, 1, 7), (1, 1)
    ),
    "store_4d": store(tensor_map(BF16, (40, 2, 21, 2), (32, 1, 16, 1)), (32, 0, 16, 1)),
    "store_5d": store(tensor_map(Element.FLOAT32, (48, 1, 12, 3, 2), (32, 1, 16, 1, 1)), (32, 0, 0, 1, 1)),
    "store_outside": store(tensor_map(BF16, (16, 1, 8, 1), (16, 1, 16, 1)), (16, 0, 16, 0)),
    **{
        f"wgmma_{span}_{'k' if k_major else 'mn'}_{down}": wgmma("bfloat16", 96, span, k_major, k_major, down)
        for span in (32, 64, 128)
        for k_major in (True, False)
        for down in (0, 3)
    },
    **{f"wgmma_taps_{span}": wgmma("float16", 160, span, True, False, leading=5 * span) for span in (32, 64, 128)},
    "mma_bf16": mma("bfloat16", 16, False),
    "mma_bf16_transposed": mma("bfloat16", 16, True),
    "mma_f16": mma("float16", 2, False),
    "mma_f16_transposed": mma("float16", 8, True),
    "mma_tf32": mma("float32", 4, False),
    "mma_i8": exact_mma("int8", "int32"),
    "mma_f64": exact_mma("float64", "float64"),
    "wgmma_n256": wgmma("float16", 256, 128, False, True),
    "wgmma_int8": wgmma("int8", 256, 64, True, True, 1),
    **{f"wgmma_{dtype}": wgmma(dtype, 128, 128, True, True) for dtype in FP8},
    "wgmma_tf32": wgmma("float32", 16, 128, True, True, 1),
    "wgmma_tf32_from_registers": wgmma("float32", 96, 32, True, True),
    **{
        f"matrices_{t}": probe("probe_matrices", RANDOM.random(512, np.float32), 512, bytes=2048, transposed=t)
        for t in (False, True)
    },
    **{
        f"convert_{t}": probe("probe_convert", awkward_floats(), 2048, bytes=8192, In=CType[t], finite=False)
        for t in ("bfloat16", "float16")
    },
    "short_copy": probe("probe_short_copy", RANDOM.random(512, np.float32), 512, bytes=2048),
    "math": probe(
        "probe_math", np.float32([np.nan, np.inf, -np.inf, 1, -0.0, 0, *np.arange(-61, 61) / 5]), 1152, bytes=0
    ),
    "bytes": probe("probe_bytes", RANDOM.random(128, np.float32), 128, bytes=128),
    "convert_finite": probe("probe_convert", awkward_floats(), 2048, bytes=8192, In=CType.bfloat16, finite=True),
}


def run_probe(launch, data, words, platform):
    device = jax.devices(platform)[0]
    emulator.register() if platform == "cpu" else handlers.register()
    results = jax.ShapeDtypeStruct((1, words), jnp.uint32), jax.ShapeDtypeStruct((1, 0), jnp.uint8)
    operand = jax.device_put(data.view(np.uint32)[None], device)
    plan = attribute.encode((poison_launch(1), launch), 90)
    return np.asarray(jax.ffi.ffi_call("jaxconv_forward", results)(operand, operand, plan=plan)[0][0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_emulator_matches_hardware(name):
    np.testing.assert_array_equal(run_probe(*CASES[name], "cpu"), run_probe(*CASES[name], "cuda"))


@pytest.mark.emulated
@pytest.mark.parametrize("name", CASES)
def test_probe_writes_its_result(name):
    assert (run_probe(*CASES[name], "cpu") != 0xFFFFFFFF).any() == (name != "store_outside")


def test_probes_call_every_ptx_function():
    headers = "".join(path.read_text() for path in (ROOT / "common/ptx").glob("*.cuh"))
    functions = set(re.findall(r"^JAXCONV_INLINE \w+ (\w+)\(", headers, re.MULTILINE))
    assert functions - set(re.findall(r"ptx::(\w+)", PROBES.read_text())) == set()
