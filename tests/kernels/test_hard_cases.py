"""Shapes from public bug reports against other libraries, at full size."""

import json
import time
from math import prod
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxconv
from jaxconv.problem import Pass
from jaxconv.runtime import compiler
from tests import separable
from tests.harness import one_pass
from tests.oracle import Layer


def read():
    for number, line in enumerate(Path(__file__).with_name("hard_cases.jsonl").read_text().splitlines(), 1):
        fields = json.loads(line)
        lhs_shape, rhs_shape, dtype = (
            tuple(fields.pop("lhs_shape")),
            tuple(fields.pop("rhs_shape")),
            fields.pop("dtype"),
        )
        fields |= {"window_strides": fields.pop("strides"), "dimension_numbers": tuple(fields["dimension_numbers"])}
        yield f"line{number}", Layer(lhs_shape, rhs_shape, fields), dtype


def elements(case):
    return max(prod(case.lhs_shape), prod(case.out_shape))


CASES = list(read())
LARGE = pytest.mark.xdist_group("large")


def kinds(dtype):
    return list(Pass) if jnp.issubdtype(dtype, jnp.floating) else [Pass.FORWARD]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [pytest.param(case, dtype, id=name, marks=[LARGE] * (elements(case) > 2**28)) for name, case, dtype in CASES],
)
def test_on_the_gpu(case, dtype, tmp_path, monkeypatch):
    separable.require_memory(case, dtype)
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_cubins", {})
    for kind in kinds(dtype):
        # Processor time counts every thread of this process, and is not lengthened by the tests beside it.
        start = time.process_time()
        with jaxconv.options(strict=True):
            function, arguments = one_pass(case, dtype, kind)
            compiled = function.lower(*arguments).compile()
        assert time.process_time() - start < 10
        separable.check(case, dtype, kind, compiled)


@pytest.mark.parametrize(
    ("case", "dtype"), [pytest.param(case, dtype, id=name) for name, case, dtype in CASES if elements(case) < 2**18]
)
def test_on_the_cpu(case, dtype):
    with jax.default_device(jax.devices("cpu")[0]):
        for kind in kinds(dtype):
            separable.check(case, dtype, kind, one_pass(case, dtype, kind)[0])
