"""Data-parallel training steps, and the collectives in their compiled programs.

As a script it compiles them on the CUDA plugin for a mock topology of four GPUs, and checks those.
"""

import os
import re
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding

import jaxconv
from tests.harness import draw, layer

CASE = layer(8, (6, 5), 8, 16, (3, 3), precision="highest")
X, W, Y = draw(CASE, "float32", integers=True)
BIAS = W[0, 0, 0]
MODES = ("auto", "explicit", "shard_map")
convolve = partial(jaxconv.conv_general_dilated, **CASE.arguments)
fuse = partial(jaxconv.fused_conv, activation="relu", precision="highest")


def normalised(x, w, bias, y):
    z, mean, variance = fuse(x, w, bias, residual=y, return_stats=True)
    return (z - mean) * lax.rsqrt(variance + 1)


def batch_norm_layer(x, w, bias, y):
    layer = jaxconv.linen.ConvBatchNorm(16, (3, 3), use_running_average=False, activation="relu", precision="highest")
    variables = {
        "params": {"kernel": w, "norm": {"scale": bias, "bias": bias}},
        "batch_stats": {"norm": {"mean": bias, "var": bias}},
    }
    return layer.apply(variables, x, residual=y, mutable="batch_stats")[0]


WITH_STATISTICS = ("statistics", "batch_norm_layer")
MODELS = {
    "plain": lambda x, w, bias, y: convolve(x, w),
    "remat": jax.checkpoint(lambda x, w, bias, y: convolve(x, w) ** 2),
    "vmap_examples": lambda x, w, bias, y: jax.vmap(lambda x: convolve(x[None], w)[0])(x),
    "vmap_views": lambda x, w, bias, y: jax.vmap(convolve, (0, None))(jnp.stack([x, 2 * x]), w).sum(0),
    "vmap_ensemble": lambda x, w, bias, y: jax.vmap(convolve)(jnp.stack([x, -x]), jnp.stack([w, 2 * w])).sum(0),
    "accelerated": lambda x, w, bias, y: jaxconv.accelerate(lax.conv_general_dilated)(x, w, **CASE.arguments),
    "fused": lambda x, w, bias, y: fuse(x, w, bias, residual=y),
    "statistics": normalised,
    "batch_norm_layer": batch_norm_layer,
}


def step(model, x, w, bias, y):
    result, pull_back = jax.vjp(lambda *operands: model(*operands, y), x, w, bias)
    return result, *pull_back(y)


def sharded_step(name, mode, devices):
    """A mesh, a jitted step, and the shardings of its arguments."""
    mesh = jax.sharding.Mesh(
        devices, ("data",), axis_types=(AxisType.Explicit if mode == "explicit" else AxisType.Auto,)
    )
    specs, model = (jax.P("data"), jax.P(), jax.P(), jax.P("data")), MODELS[name]
    if mode == "shard_map":
        model = jax.shard_map(model, mesh=mesh, in_specs=specs, out_specs=jax.P("data"))
    return mesh, jax.jit(partial(step, model)), [NamedSharding(mesh, spec) for spec in specs]


def elements(shape):
    return prod(map(int, re.findall(r"\d+", shape)))


def check_collectives(name, text):
    """Only sums of the parameters' size cross devices, and every call has a quarter of the batch."""
    assert not re.search("all-gather|all-to-all|collective-permute", text), name
    reduced = re.findall(r"= (.*?) all-reduce(?:-done)?\(", text)
    sizes = [elements(shape) for each in reduced for shape in re.findall(r"\[([\d,]*)\]", each)]
    filters = 2 * W.size if name == "vmap_ensemble" else W.size
    assert filters <= sum(sizes) <= filters + (8 if name in WITH_STATISTICS else name == "fused") * BIAS.size, reduced
    results = re.findall(r'= \(?f32\[([\d,]*)\].*custom_call_target="jaxconv_backward_data', text)
    assert [elements(shape) for shape in results] == [
        X.size // 4 * (2 if name in ("vmap_views", "vmap_ensemble") else 1)
    ]


def compile_all(devices):
    for name in MODELS:
        for mode in MODES:
            mesh, function, shardings = sharded_step(name, mode, devices)
            shapes = [
                jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=s)
                for each, s in zip((X, W, BIAS, Y), shardings, strict=True)
            ]
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jaxconv.options(strict=True):
                check_collectives(name, function.lower(*shapes).compile().as_text())
            print(name, mode)


if __name__ == "__main__":
    # XLA would otherwise wait for the other, mock, processes to tune their share of its kernels.
    os.environ["XLA_FLAGS"] = "--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0"
    jax.config.update("jax_mock_gpu_topology", "1x4x1")
    compile_all(jax.devices("cuda"))
