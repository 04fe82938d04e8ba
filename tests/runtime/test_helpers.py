"""NVRTC in helper processes gives the same cubins and the same errors, and leaves no process behind."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import Popen

import pytest

from jaxconv.runtime import nvrtc
from jaxconv.runtime.helpers import Helpers

SOURCES = [f'extern "C" __global__ void fill(int* to) {{ *to = {number}; }}' for number in range(4)]


def children():
    return {each for path in Path(f"/proc/{os.getpid()}/task").glob("*/children") for each in path.read_text().split()}


def test_helpers_give_the_same_cubins_and_then_end(monkeypatch):
    wanted, before = [nvrtc.compile_cubin(each, "sm_90a")[0] for each in SOURCES], children()
    monkeypatch.delattr(nvrtc, "compile_cubin")
    helpers = Helpers(here=0)
    with ThreadPoolExecutor(2) as threads:
        assert [*threads.map(helpers.compiled, SOURCES, ["sm_90a"] * len(SOURCES))] == wanted
    assert children() <= before


def test_an_idle_helper_leaves_by_itself(monkeypatch):
    started = []
    monkeypatch.setattr("jaxconv.runtime.helpers.Popen", lambda *a, **k: started.append(Popen(*a, **k)) or started[-1])
    Helpers(here=0).compiled(SOURCES[0], "sm_90a")
    assert [each.returncode for each in started] == [0]


def test_an_error_is_nvrtcs_own():
    with pytest.raises(RuntimeError, match=r"(?s)cannot compile.*nonsense"):
        Helpers(here=0).compiled("nonsense", "sm_90a")


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (sys, "executable", None),
        (sys, "executable", "/no/python"),
        (sys, "executable", "/bin/echo"),
        (sys, "frozen", True),
        (nvrtc, "version", lambda version=nvrtc.version: (version()[0], -1)),
    ],
)
def test_where_no_helper_can_serve_it_is_compiled_here(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value, raising=False)
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: (b"here", ""))
    assert Helpers(here=0).compiled(SOURCES[0], "sm_90a") == b"here"
