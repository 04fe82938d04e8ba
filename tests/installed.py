"""A fixture for `jaxconv.install()`, which has no way back of its own."""

import jax
import pytest
from jax import lax
from jax._src.interpreters.mlir import _platform_specific_lowerings

import jaxconv
from jaxconv.api import install


@pytest.fixture
def installed(monkeypatch):
    """Gives a function that makes it serve the CPU platform too, where picked plans run in the emulator."""
    for rules in map(_platform_specific_lowerings.get, ("cuda", "cpu")):
        monkeypatch.setitem(rules, lax.conv_general_dilated_p, rules[lax.conv_general_dilated_p])
    monkeypatch.setattr(install, "_laxs_rule", [])
    jaxconv.install()

    def on_the_cpu_too():
        jax.interpreters.mlir.register_lowering(lax.conv_general_dilated_p, install._lower, "cpu", cacheable=False)

    yield on_the_cpu_too
    jax.clear_caches()
