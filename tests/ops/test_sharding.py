"""Sharded programs give the right values, on four CPU devices."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding

from tests.harness import Expectation, draw, layer, passes

CASE = layer(8, (6,), 3, 4, (3,))
INPUTS = draw(CASE, "float32", integers=True)
SPECS = (jax.P("data"), jax.P(), jax.P("data"))


def placed(axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    return mesh, [jax.device_put(each, NamedSharding(mesh, spec)) for each, spec in zip(INPUTS, SPECS, strict=True)]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(axis_type):
    mesh, inputs = placed(axis_type)
    with jax.set_mesh(mesh):
        results = jax.jit(passes(CASE))(*inputs)
    Expectation(CASE, INPUTS).check(results)
    assert results["forward"].sharding.spec[0] == "data"


def test_shard_map():
    mesh, inputs = placed(AxisType.Auto)
    out_specs = {"forward": SPECS[2], "backward_data": SPECS[0], "backward_weight": SPECS[1]}
    mapped = jax.shard_map(
        lambda *shards: {str(k): v for k, v in passes(CASE)(*shards).items()},
        mesh=mesh,
        in_specs=SPECS,
        out_specs=out_specs,
    )
    Expectation(CASE, INPUTS).check(jax.jit(mapped)(*inputs))
