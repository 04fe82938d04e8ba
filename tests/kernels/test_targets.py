"""The plans for GPUs other than Hopper."""

import re
from dataclasses import replace
from itertools import product

import pytest

import jaxconv
from jaxconv import planner
from jaxconv.gpu import TARGETS
from jaxconv.runtime import compiler, nvrtc
from tests import card, covering
from tests.harness import abstract_inputs, check_layer, layer, offered, passes
from tests.layers import LAYERS
from tests.ops.test_lowering import lowered

OTHERS = [target for target in TARGETS if target != "sm_90a"]
WIDE = layer(64, (28, 28), 256, 256, (3, 3))


@pytest.mark.parametrize(
    ("name", "target"), covering.every(10, product(["wide", "head", "depthwise_strided", "thin_tf32"], OTHERS))
)
def test_the_plans_run(backend, target, name, monkeypatch):
    """An older architecture's own instructions run as PTX, just as those of the newest do on a later GPU."""
    own, other = card.of(backend), TARGETS[target]
    if other.shared_bytes > own.shared_bytes or own.capability < min(90, other.capability):
        pytest.skip(f"{own.architecture} lacks instructions or shared memory of {target}")
    if backend == "gpu" and other.capability < 90 and not card.NAMED:
        monkeypatch.setattr(nvrtc, "known_capabilities", lambda: [TARGETS[target].capability])
        monkeypatch.setattr(compiler, "_cubins", {})
    case, settings = LAYERS[name]
    assert check_layer(backend, case, **settings, target=target, sms=2)


@pytest.mark.parametrize("target", OTHERS)
def test_wide_layers_get_tensor_cores(target):
    with jaxconv.options(target=target, strict=True):
        assert [row.family for row in jaxconv.explain(passes(WIDE), *abstract_inputs(WIDE, "float16"))] == ["mma"] * 3


def test_turing_has_no_bfloat16_tensor_cores():
    with jaxconv.options(target="sm_75"):
        assert {row.family for row in jaxconv.explain(passes(WIDE), *abstract_inputs(WIDE, "bfloat16"))} == {"simt"}


def test_an_unknown_newer_gpu_gets_ptx():
    gpu = replace(TARGETS["sm_120"], capability=190)
    for problem in offered(passes(WIDE), abstract_inputs(WIDE, "bfloat16")):
        ptx = compiler.submit(planner.cheapest(problem, gpu).launches[0].source, gpu.architecture).result()
        assert f".target sm_{max(nvrtc.known_capabilities())}".encode() in ptx
        assert b"mma.sync" in ptx


@pytest.mark.parametrize("target", ["sm_87", "sm_90", "sm_100a", "sm_103", "sm_110", "sm_120f", "sm_121", "sm_190"])
def test_any_architecture_is_a_target(target):
    with jaxconv.options(target=target, strict=True):
        text = lowered(passes(WIDE), *abstract_inputs(WIDE, "bfloat16"))
    assert set(re.findall(r"capability\\22: (\d+)", text)) == {target.strip("sm_af")}


@pytest.mark.parametrize("target", ["sm_70", "sm_90\n", "sm_9", "90", 90, "sm_90a; #error"])
def test_what_is_no_architecture_of_ours(target):
    with pytest.raises(ValueError, match=f"target must be .* from sm_75 on, got {re.escape(repr(target))}"):
        jaxconv.options(target=target)
