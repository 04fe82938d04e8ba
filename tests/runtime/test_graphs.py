"""Which calls XLA may record in its CUDA graphs, and that recording changes no bit."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxconv
from jaxconv.runtime import handlers
from tests import card
from tests.fuser.layers import B, W, X, block, training
from tests.harness import abstract_inputs, layer, passes
from tests.runtime import programs


@pytest.mark.parametrize(("batch", "brief"), [(1, 3), (512, 0)])
def test_only_brief_calls_are_offered_to_graphs(batch, brief):
    case = layer(batch, (56, 56), 64, 64, (3, 3))
    function, inputs = jax.jit(passes(case)), abstract_inputs(case, "bfloat16")
    assert function.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text().count("_brief(") == brief


@pytest.mark.parametrize(("setting", "brief", "long"), [("", True, False), ("0", False, False), ("1", True, True)])
def test_the_setting(setting, brief, long, monkeypatch):
    monkeypatch.setenv("JAXCONV_CUDA_GRAPHS", setting)
    recorded = handlers.recorded_targets()
    assert ("jaxconv_forward_brief" in recorded, "jaxconv_forward" in recorded) == (brief, long)


@pytest.mark.gpu
def test_graphs_change_no_bit(tmp_path):
    def run(setting):
        command, variables = (
            [sys.executable, "-m", __name__, tmp_path / f"_{setting}"],
            {"JAXCONV_CUDA_GRAPHS": setting},
        )
        return json.loads(subprocess.check_output(command, env=os.environ | variables))

    with ThreadPoolExecutor() as threads:
        default, without = threads.map(run, ("", "0"))
    assert [*default] == [*card.families("gpu"), "step", "scan"]
    for name, (recorded, digests) in default.items():
        assert recorded > 0, name
        assert without[name] == [0, digests], name
        assert len(digests) == 2, name


def recorded_and_digests(compiled, sets, folder):
    """The count of our launches in graphs, and the distinct results of many calls on each of the `sets` of inputs.

    Everything is kept, so each call has operands and results at new addresses.
    """

    def call(inputs):
        return (moved := jax.device_put(inputs, may_alias=False)), jax.block_until_ready(compiled(*moved))

    with jax.profiler.trace(folder):
        kept = [*map(call, sets * 4)]
    with ThreadPoolExecutor(4) as threads:
        kept += threads.map(call, sets * 20)
    (path,) = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    recorded = sum(bool(dict(event.stats).get("cuda_graph_id")) for event in events if "jaxconv_" in event.name)
    return recorded, sorted({(index % len(sets), programs.digest(each)) for index, (_, each) in enumerate(kept)})


def descend(w, x):
    loss, (_, gradient, _) = training(block)(x, w.astype(x.dtype), B)
    return w - 0.1 * gradient, loss


def main(folder):
    found = {}
    for family in card.families("gpu"):
        compiled, expectations = programs.program(family)
        found[family] = recorded_and_digests(compiled, [each.inputs for each in expectations], folder / family)
    images = jnp.stack([X, -X, 2 * X]).astype("bfloat16")
    # XLA chooses its own kernels by timing, which could give two processes different sums.
    untuned = partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
    for name, function, x in (("step", descend, images[0]), ("scan", partial(lax.scan, descend), images)):
        compiled = untuned(jaxconv.accelerate(function), donate_argnums=0).lower(W, x).compile()
        found[name] = recorded_and_digests(compiled, [(W, x), (W[::-1], x)], folder / name)
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
