"""autotune, its file, and what options does with it."""

import json
from contextlib import suppress
from dataclasses import replace
from itertools import count, permutations
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxconv
from jaxconv import planner
from jaxconv.api import autotune
from jaxconv.gpu import H100
from jaxconv.plan import UnservedError
from jaxconv.problem import Axis, Pass, Problem
from jaxconv.runtime import timing
from jaxconv.tuning import Choice, tuned
from jaxconv.tuning_v1 import Flags
from tests import harness
from tests.epilogues import fused
from tests.harness import Expectation, Pick, abstract_inputs, draw, layer, passes, running_on
from tests.kernels.test_prologues import case_of, with_every_operand

STORED = Path(__file__).with_name("tuning_v1.json")
CASE = layer(64, (28, 28), 128, 128, (3, 3))
INPUTS = abstract_inputs(CASE, "bfloat16")
SMALL = layer(2, (9, 8), 6, 12, (3, 2), groups=6, window_strides=(2, 1))


def explained(tuning, **options):
    with jaxconv.options(tuning=tuning, **{"target": "sm_90a"} | options):
        return jaxconv.explain(passes(CASE), *INPUTS)


def edited(tmp_path, edit):
    stored = json.loads(STORED.read_text())
    edit(stored)
    (path := tmp_path / "tuning.json").write_text(json.dumps(stored))
    return path


@pytest.fixture
def pretended_gpu(monkeypatch):
    """autotune runs its candidates in the emulator, and each is timed as faster than the one before."""
    harness._lower_picks_on_cpu()
    times = count(1000, -1)
    monkeypatch.setattr(autotune, "device", SimpleNamespace(needed_gpu=lambda *_: H100))
    monkeypatch.setattr(timing, "device_times_us", lambda batches, _: [next(times) for each in batches for _ in each])
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.emulated
@pytest.mark.usefixtures("pretended_gpu")
def test_autotune_takes_the_fastest_right_candidate(monkeypatch, tmp_path, capsys):
    def model(x, w, bias):
        return jaxconv.fused_conv(x, w, bias, stride=(2, 1), groups=6, activation="gelu", return_stats=True)[2].sum()

    def with_a_wrong_one(problem, gpu):
        *plans, last = candidates(problem, gpu)
        lasts[problem.kind] = last
        return [*plans, last, replace(last, tile="broken", launches=(harness.poison_launch(1),))]

    candidates, lasts, (x, w, _) = planner.candidates, {}, abstract_inputs(SMALL, "bfloat16")
    step, inputs = jax.grad(model, (0, 1)), (x, w, np.ones(12, np.float32))
    untuned = jaxconv.explain(step, *inputs)
    monkeypatch.setattr(planner, "candidates", with_a_wrong_one)
    with jaxconv.options(strict=True), pytest.warns(UserWarning, match="rejected .* broken.*wrong") as warned:
        jaxconv.autotune(step, *inputs).save(tmp_path / "tuning.json")
    assert len(warned) == 3
    assert "6/6" in capsys.readouterr().err
    with jaxconv.options(tuning=jaxconv.Tuning.load(tmp_path / "tuning.json")):
        rows = jaxconv.explain(step, *inputs)
    assert {row.kind: (row.family, row.tile) for row in rows} == {kind: (p.family, p.tile) for kind, p in lasts.items()}
    assert all(row.tile != other.tile for row, other in zip(rows, untuned, strict=True))


@pytest.mark.emulated
@pytest.mark.usefixtures("pretended_gpu")
def test_lax_is_a_candidate():
    function, inputs = passes(SMALL, kinds=["forward"]), abstract_inputs(SMALL, "float32")
    with jaxconv.options(tuning=jaxconv.autotune(function, *inputs)):
        assert [row.reason for row in jaxconv.explain(function, *inputs)] == ["autotune found lax faster"]


@pytest.mark.gpu
@pytest.mark.alone
def test_autotune_on_the_gpu():
    case = layer(32, (28, 28), 64, 96, (3, 3), window_strides=(2, 2))
    inputs = draw(case, "bfloat16", integers=True)
    tuning = jaxconv.autotune(passes(case), *inputs)
    print(tuning)
    assert [0 < choice.us <= choice.planner_us < 100 for choice in tuning._choices] == [True] * 3
    with jaxconv.options(tuning=tuning, strict=True):
        Expectation(case, inputs).check(jax.jit(passes(case))(*inputs))


def test_autotune_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(autotune.device, "present_gpu", lambda: None)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        jaxconv.autotune(passes(CASE), *INPUTS)


def test_nothing_is_timed_unless_asked_for(backend, monkeypatch):
    monkeypatch.setattr(jax.profiler, "trace", None)
    monkeypatch.setattr(timing, "device_times_us", None)
    inputs = draw(SMALL, "bfloat16", integers=True)
    with running_on(backend, Pick()):
        Expectation(SMALL, inputs).check(jax.jit(passes(SMALL))(*inputs))


def test_a_file_of_version_1_opens_whole(tmp_path):
    tuning = jaxconv.Tuning.load(STORED)
    assert [row.family for row in explained(tuning)] == ["mma", "lax", "simt"]
    assert explained(tuning, strict=True)[1].family in ("halo", "im2col")
    tuning.save(tmp_path / "again.json")
    assert jaxconv.Tuning.load(str(tmp_path / "again.json")) == tuning
    assert "bfloat16 64x28x28 128->128" in repr(tuning)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_another_editor(tmp_path, encoding):
    (path := tmp_path / "tuning.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert jaxconv.Tuning.load(path) == jaxconv.Tuning.load(STORED)


def tuning_of(*choices):
    return jaxconv.Tuning(H100.chip, tuple(Choice.of(problem, plan, 1.0, 2.0) for problem, plan in choices))


PLAIN = Problem(Pass.FORWARD, 1, 64, 1, 128, 128, (Axis(28, 3, low=1, high=1),) * 2, "bfloat16", "bfloat16")
FUSED = replace(PLAIN, epilogue=Flags("float32", "bfloat16", statistics=True).epilogue("bfloat16"))


@pytest.mark.parametrize(("tuned_for", "used_for"), [(PLAIN, FUSED), (FUSED, PLAIN)])
def test_a_choice_carries_over_to_another_fusion(tuned_for, used_for):
    for choice in planner.candidates(tuned_for, H100):
        plan = tuned(tuning_of((tuned_for, choice)), used_for, H100)
        assert (plan.family, plan.is_tuned) == (choice.family, True)
        with suppress(UnservedError):  # If the whole tiling can be built, all is kept that is not the epilogue's own.
            planner.built(used_for, H100, choice.family, choice.tiling)
            own = dict.fromkeys(planner.FAMILIES[plan.family].fusion_fields)
            assert vars(plan.tiling) | own == vars(choice.tiling) | own


def test_an_exact_match_comes_first():
    exact, other = (planner.candidates(problem, H100)[at] for problem, at in ((FUSED, -1), (PLAIN, 0)))
    assert exact.family != other.family
    for choices in permutations([(FUSED, exact), (PLAIN, other)]):
        assert tuned(tuning_of(*choices), FUSED, H100) == exact


@pytest.mark.parametrize(("family", "reason"), [("stacked", "takes no prologue"), ("lax", "timed with another fusion")])
def test_a_choice_that_cannot_carry_over_warns(family, reason):
    narrow = replace(PLAIN, batch=2, channels=32, features=32, axes=(Axis(64, 3, low=1, high=1),) * 3)
    plan = next((each for each in planner.candidates(narrow, H100) if each.family == family), None)
    with pytest.warns(UserWarning, match=reason):
        assert tuned(tuning_of((narrow, plan)), replace(narrow, prologues=(with_every_operand("x"),)), H100) is None


def test_a_stored_choice_reaches_a_fused_step_and_explain_says_so():
    def step(x, w):
        return jax.nn.relu(jax.lax.conv_general_dilated(x, w, **CASE.arguments))

    with jaxconv.options(tuning=jaxconv.Tuning.load(STORED), target="sm_90a"):
        (row,) = rows = jaxconv.explain(jaxconv.accelerate(step), *INPUTS[:2])
    assert (row.family, row.tuned, "+relu" in row.layer, "1 tuned" in str(rows)) == ("mma", True, True, True)
    assert not explained(None)[0].tuned


def test_a_file_for_another_gpu():
    with pytest.warns(UserWarning, match="is for sm_90a with 132 SMs, but this program is for sm_80"):
        assert explained(jaxconv.Tuning.load(STORED), target="sm_80") == explained(None, target="sm_80")


@pytest.mark.parametrize("change", [{"tile": "1x1\n#error"}, {"family": "winograd"}])
def test_a_plan_that_no_longer_exists(tmp_path, change):
    tuning = jaxconv.Tuning.load(edited(tmp_path, lambda stored: stored["choices"][0].update(change)))
    with pytest.warns(UserWarning, match="no longer exists, so the planner chooses"):
        assert explained(tuning)[0] == explained(None)[0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s.update(version=3), "version is 3, but this jaxconv reads versions 1 to 2"),
        (lambda s: s.update(version="1"), 'version must be an integer, got "1"'),
        (lambda s: s.pop("version"), "version is missing"),
        (lambda s: s.update(choices={}), r"choices must be a list, got \{\}"),
        (lambda s: s["gpu"].update(sms=True), r"gpu\.sms must be an integer, got true"),
        (lambda s: s["choices"].append(3), r"choices\[3\] must be an object with the keys problem, "),
        (lambda s: s["choices"][1].pop("tile"), r"choices\[1\]\.tile is missing"),
        (lambda s: s["choices"][1].update(tiles=""), r"choices\[1\]\.tiles is not one of the keys"),
        (
            lambda s: s["choices"][2]["problem"].update(kind=["up"]),
            r'\[2\]\.problem\.kind must be one of forward.*\["up"\]',
        ),
        (
            lambda s: s["choices"][2]["problem"]["axes"][1].update(size="28"),
            r'axes\[1\]\.size must be an integer, got "28"',
        ),
    ],
)
def test_a_malformed_file_names_the_place(tmp_path, edit, message):
    with pytest.raises(ValueError, match=rf"cannot read .*tuning\.json: .*{message}"):
        jaxconv.Tuning.load(edited(tmp_path, edit))


def test_other_bad_input(tmp_path):
    (path := tmp_path / "tuning.json").write_text(STORED.read_text()[:99])
    with pytest.raises(ValueError, match=r"tuning\.json: .*line \d+ column \d+"):
        jaxconv.Tuning.load(path)
    with pytest.raises(TypeError, match=r"tuning must come from .*Tuning\.load, got 'tuning\.json'"):
        jaxconv.options(tuning="tuning.json")


@pytest.mark.emulated
@pytest.mark.usefixtures("pretended_gpu")
def test_a_pass_with_a_prologue_is_tuned_and_stored(tmp_path):
    prologues = (with_every_operand("x"),)
    run, (inputs, _) = (
        fused(SMALL, Pass.FORWARD, None, "bfloat16", prologues),
        case_of(SMALL, Pass.FORWARD, prologues, "bfloat16"),
    )
    with jaxconv.options(strict=True):
        jaxconv.autotune(run, *inputs).save(tmp_path / "tuning.json")
    with jaxconv.options(tuning=(loaded := jaxconv.Tuning.load(tmp_path / "tuning.json"))):
        ((row,), (choice,)) = jaxconv.explain(run, *inputs), loaded._choices
    assert (choice.problem.prologues, choice.family, choice.tile) == (prologues, row.family, row.tile)
