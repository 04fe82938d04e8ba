"""When a private name of another package is gone, the user hears of it. Other tests show that each is there."""

import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from jax import lax

import jaxconv
from jaxconv import internals
from tests.fuser.layers import B, W, X, assert_close, block, fusing, training

SOURCE = Path(internals.__file__)
CLASSES = re.findall(r'_class\(\s*"([\w.:]+)"', SOURCE.read_text())


def test_no_other_module_imports_a_private_one():
    users = [path.name for path in SOURCE.parent.rglob("*.py") if re.search(r"\._src\b", path.read_text())]
    assert users == [SOURCE.name]


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_there(name):
    assert isinstance(pkgutil.resolve_name(name), type)


def test_without_any_of_them_the_values_are_right(monkeypatch, request):
    def gone(name):
        raise AttributeError(name)

    step = training(lambda x, w, b: jax.jit(block)(x + 0.5, w, b))
    monkeypatch.setattr(internals, "pkgutil", SimpleNamespace(resolve_name=gone))
    monkeypatch.setattr(internals, "sys", SimpleNamespace(modules={"haiku": None}))
    monkeypatch.setattr(internals, "nnx_trace_state", lambda: pkgutil.resolve_name("flax.nnx.tracers:TraceState"))
    for finalizer in (internals._class.cache_clear, jax.clear_caches):
        finalizer()
        request.addfinalizer(finalizer)
    with fusing(), pytest.warns(RuntimeWarning, match="which is gone.*Your values are right") as caught:
        got = jax.jit(jaxconv.accelerate(step))(X, W, B)
    assert all(any(name in str(each.message) for each in caught) for name in ("Transform", "Unspecified", "haiku"))
    with fusing():
        assert_close(got, jax.jit(step)(X, W, B))


@pytest.mark.parametrize(
    "use",
    [
        lambda: internals.trace_of(object()),
        lambda: internals.lowered_jaxpr(object()),
        lambda: internals.cuda_lowering(lax.add_p),
        lambda: internals.nnx_trace_of(object(), is_variable=False),
        lambda: internals.set_nnx_trace(SimpleNamespace(), None),
    ],
)
def test_what_cannot_be_done_without_is_an_error(use):
    with pytest.raises(RuntimeError, match=r"which is gone .* cannot work without it\. Upgrade jaxconv"):
        use()


def test_a_jitted_function_that_hides_its_options(monkeypatch):
    function = jax.jit(lambda x: x + 1)
    monkeypatch.delattr(function, "_jit_info")
    with pytest.warns(RuntimeWarning, match="_jit_info"):
        assert jaxconv.accelerate(function)(1) == 2


def test_a_high_primitive_that_hides_its_body():
    equation = SimpleNamespace(primitive=SimpleNamespace(name="call_hi_primitive"), params={"_prim": object()})
    with pytest.warns(RuntimeWarning, match="may stay on lax"):
        internals.check_high_primitive(equation)
