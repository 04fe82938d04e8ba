import json
import sys
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import jax
import pytest

from benchmarks import fit, layers, renew, results, tables, timings, workloads
from jaxconv import planner
from jaxconv.problem import Pass
from jaxconv.runtime import timing
from tests import covering


def test_overlapping_intervals_count_once():
    assert timing.union_length([(5, 9), (0, 2), (1, 3), (6, 7)]) == 7


@pytest.mark.parametrize("workload", covering.every(9, workloads.read()), ids=lambda workload: workload.name)
def test_every_pass_lowers_to_one_of_our_kernels(workload):
    for kind in Pass:
        (contender,) = layers.lower(workload, kind, layers.Choice(), with_lax=False).contenders
        assert contender.lowered.as_text().count("custom_call @jaxconv_") == 1


def test_the_tables_take_geometric_means():
    row = {
        "family": "f",
        "name": "n",
        "pass": "forward",
        "kernels": "halo",
        "tile": "t",
        "right": True,
        "floor_us": 1,
        "flops": 1,
    }
    rows = [row | {"us": 1, "lax_us": 2, "torch_us": 3}, row | {"us": 4, "lax_us": 32, "right": False}]
    cells = [cell.strip() for cell in tables.families(rows).splitlines()[-1].split("|")[1:-1]]
    assert cells == ["all", "2", "4.00", "2.00", "3.00", "3.00", "2.00"]
    assert tables.plans(rows).count("WRONG") == 1


def test_a_run_without_the_peers_keeps_their_times_from_the_same_gpu(tmp_path, monkeypatch):
    stored = results.read(results.PUBLISHED)
    old, gpu = stored["layers"][0], stored["setting"][0]["gpu"]
    new = {key: old[key] for key in ("family", "name", "pass")} | {"us": 1, "lax_us": None}
    for kind, wanted in ((gpu, old["lax_us"]), ("another", None)):
        monkeypatch.setattr(jax, "devices", lambda kind=kind: [SimpleNamespace(device_kind=kind)])
        (row,) = results.write(tmp_path / kind, "layers", [new])
        assert (row["us"], row["lax_us"]) == (1, wanted)
        assert [each["gpu"] for each in results.read(tmp_path / kind)["peers"]] == [gpu] * bool(wanted)
    results.write(tmp_path / "another", "layers", [new | {"lax_us": 2}])
    assert [(each["gpu"], each["jax"]) for each in results.read(tmp_path / "another")["peers"]] == [
        ("another", jax.__version__)
    ]


def test_one_command_renews_every_section():
    assert {*renew.sections(), "setting", "peers"} == {*results.read(results.PUBLISHED)}


_FAKE = """
import pathlib, sys, types
from benchmarks import results
assert sys.argv[2] != "fusion"
results.await_turn(types.SimpleNamespace(in_turn=True))
results.store(pathlib.Path(sys.argv[1]), {"setting": [], "peers": [], sys.argv[2]: [{"name": sys.argv[3]}]})
"""


def test_sections_take_turns_and_one_may_fail(tmp_path, monkeypatch):
    def command(section, path, *arguments):
        return [sys.executable, "-c", _FAKE, str(path), section.command[0], arguments[-1]]

    monkeypatch.setattr(renew, "_command", command)
    chosen = {"fusion": renew.Section(["fusion"]), "steps": renew.Section(["steps"], ["a", "b"], 2)}
    assert renew._in_turn(chosen, tmp_path / "all.json", tmp_path) == ["fusion"]
    assert results.read(tmp_path / "all.json")["steps"] == [{"name": "a"}, {"name": "b"}]


def test_a_pattern_that_matches_nothing_is_refused(capsys):
    with pytest.raises(SystemExit):
        layers.main(["no_such_layer"])
    assert "no_such_layer" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.alone
def test_one_layer_end_to_end(tmp_path):
    layers.main(["resnet50_7_expand", "--candidates", "--repeats=2", f"--json={tmp_path}/results.json"])
    records = json.loads((tmp_path / "results.json").read_text())["layers"]
    assert [record["pass"] for record in records] == list(Pass)
    assert all(
        record["lax_us"] > 0 and plan["right"] and plan["us"] > 0 for record in records for plan in record["candidates"]
    )


def test_the_fit_recovers_choices_from_times():
    """The times are those of the model with other constants."""
    cost_us = planner.FAMILIES["mma"].cost_us
    samples = [each for each in timings.read(timings.STORED) if each.family == "mma"][:24]
    with fit.trying("mma", {name: 1.3 * value for name, value in fit.constants("mma").items()}):
        samples = [replace(s, timings=[replace(t, us=cost_us(s.layout(t))) for t in s.timings]) for s in samples]

    def error():
        return fmean(abs(cost_us(each.layout(each.timings[0])) / each.timings[0].us - 1) for each in samples)

    before = error()
    with fit.trying("mma", fit.fitted(samples, fit.constants("mma"))):
        assert error() < before / 4


@pytest.mark.parametrize("family", timings.FITTED)
def test_the_costs_choose_well_among_the_stored_timings(family):
    samples = [each for each in timings.read(timings.STORED) if each.family == family]
    assert len(samples) >= (25 if family == "stacked" else 40)  # It serves few layers, and shares halo's model.
    assert fit.regret(samples) < 1.05


def test_a_refit_needs_no_gpu(capsys):
    fit.main(["_LOAD_LATENCY", "--family=depthwise"])
    assert capsys.readouterr().out.startswith("_LOAD_LATENCY = ")


def test_no_held_out_layer_is_among_the_fitted_ones():
    held_out = [each.layer for name in ("held_out", "unseen") for each in workloads.read(name)]
    assert len(held_out) >= 60
    assert not [
        each.name for name in ("workloads", "fitting") for each in workloads.read(name) if each.layer in held_out
    ]


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.exhaustive
def test_timing_and_fitting_end_to_end(tmp_path, capsys):
    arguments = ["--family=depthwise", f"--file={tmp_path}/timings.jsonl.xz"]
    timings.main(["/a15$", *arguments])
    fit.main(arguments)
    assert "_LOAD_LATENCY = " in capsys.readouterr().out
