"""A fault in the fuser does not stop the program."""

import warnings

import jax
import pytest
from jax import lax

import jaxconv
from jaxconv.fusion import fuser
from tests.fuser.layers import B, W, X, assert_close, block, conv, explained, fusing, training


def raising(*_):
    raise KeyError("planted")


def dropping_an_equation(program, *_):
    return program._replace(equations=program.equations[1:])


@pytest.mark.parametrize(
    ("stage", "fault", "outcome"),
    [
        ("scheduled", raising, "unfused"),
        ("with_casts_joined", dropping_an_equation, "unfused"),
        ("with_passes", raising, "on lax"),
    ],
)
def test_the_program_runs_with_one_warning(monkeypatch, stage, fault, outcome):
    monkeypatch.setattr(fuser, stage, fault)
    with fusing(), warnings.catch_warnings(record=True, action="always") as caught:
        got = jax.jit(jaxconv.accelerate(training(block)))(X, W, B)
        assert_close(got, jax.jit(training(block))(X, W, B))
    (warning,) = caught
    assert all(
        word in str(warning.message) for word in (f"runs {outcome}", "report", "Error", "faults.py:", jax.__version__)
    )
    with fusing(strict=True), pytest.raises(Exception, match=r"planted|not defined"):
        jax.jit(jaxconv.accelerate(training(block)))(X, W, B)


def test_the_other_parts_still_fuse(monkeypatch):
    def model(x, w):
        return jax.nn.relu(conv(lax.scan(lambda x, _: (lax.sin(conv(x, w)), None), x, length=2)[0], w))

    def stumbling(equations, usual=fuser.graph_of):
        return (raising if any(each.primitive is lax.sin_p for each in equations) else usual)(equations)

    monkeypatch.setattr(fuser, "graph_of", stumbling)
    with pytest.warns(RuntimeWarning, match="runs unfused"):
        assert [(row.family != "lax", "+" in row.layer) for row in explained(model, X, W)] == [
            (True, False),
            (True, True),
        ]


def test_in_these_tests_the_warning_is_an_error(monkeypatch):
    monkeypatch.setattr(fuser, "scheduled", raising)
    with pytest.raises(RuntimeWarning, match="planted"):
        explained(block, X, W, B)


def test_a_bad_setting_is_no_fault(monkeypatch):
    monkeypatch.setenv("JAXCONV_CACHE_MIB", "lots")
    with pytest.raises(ValueError, match="JAXCONV_CACHE_MIB must be"):
        explained(block, X, W, B)


def test_a_convolution_past_our_limits_stays_on_lax():
    def long(x, w):
        return lax.conv_general_dilated(x, w, (1,), "VALID")

    shapes = jax.ShapeDtypeStruct((1, 1, 2**30 + 1), "float32"), jax.ShapeDtypeStruct((1, 1, 1), "float32")
    with fusing():
        assert "conv_general_dilated" in str(jax.make_jaxpr(jaxconv.accelerate(long))(*shapes))
    with fusing(strict=True), pytest.raises(ValueError, match=r"at most 2\*\*30"):
        jax.make_jaxpr(jaxconv.accelerate(long))(*shapes)
