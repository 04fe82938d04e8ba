import os
from contextlib import nullcontext

# Test processes share one GPU, so each returns memory at once. That also lets memcheck see where a buffer ends.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import pytest

from jaxconv import disk_cache, planner
from jaxconv.runtime import device
from tests import card, covering

pytest.register_assert_rewrite("tests.harness", "tests.fusion")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every kernel and case, not only a covering set")


def pytest_configure(config):
    covering.EXHAUSTIVE = config.getoption("exhaustive")
    if card.GIB and device.present_gpu() and not hasattr(config, "workerinput"):
        card.take_other_memory()


def pytest_xdist_auto_num_workers(config):
    """Each process has a CUDA context and a test's arrays on the GPU."""
    return min(len(os.sched_getaffinity(0)), card.memory_bytes() // (3 << 29)) if device.present_gpu() else None


def pytest_collection_modifyitems(config, items):
    if not covering.EXHAUSTIVE:
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def _backend(item):
    return "gpu" if item.get_closest_marker("gpu") else "emulated"


def pytest_runtest_setup(item):
    if card.of(backend := _backend(item)) is None:
        pytest.skip("needs an NVIDIA GPU")
    if card.NAMED and item.get_closest_marker("emulated") and not {"backend", "anywhere"} & {*item.fixturenames}:
        pytest.skip("it never runs on a card")
    for marker in item.iter_markers("instructions"):
        card.require(backend, *marker.args)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The tests are strict, and what only Hopper's kernels serve goes to lax on other cards."""
    try:
        return (yield)
    except NotImplementedError as error:
        if card.is_hopper(_backend(item)) or "jaxconv has no kernel" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture
def forgetful(monkeypatch):
    """For tests that change how the planner works: it keeps no answer from before, and none for later."""

    def forget():
        for cached in (harness.candidates, planner.cheapest, planner.picked, planner.takes_at_most):
            cached.cache_clear()

    from tests import harness

    monkeypatch.setattr(disk_cache, "cached", lambda _, make, suffix=None: make())
    forget()
    yield
    forget()


@pytest.fixture(
    scope="session",
    params=[pytest.param("emulated", marks=pytest.mark.emulated), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def backend(request):
    """Where the kernels run."""
    return request.param


@pytest.fixture(
    params=["lax", pytest.param("emulated", marks=pytest.mark.emulated), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def anywhere(request):
    """Makes a context in which jaxconv runs on lax, in the emulator or on the GPU. Outside it, all runs on the CPU."""
    from tests.harness import Pick, running_on

    with jax.default_device(jax.devices("cpu")[0]):
        yield lambda: nullcontext() if request.param == "lax" else running_on(request.param, Pick())
