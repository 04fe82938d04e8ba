"""A damaged, read-only or contested cache still gives the right kernel."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from hashlib import sha256
from unittest import mock

import jax
import pytest

import jaxconv
from jaxconv import disk_cache, planner
from jaxconv.gpu import H100
from jaxconv.kernels.family import Family
from jaxconv.problem import Axis, Pass, Problem
from jaxconv.runtime import compiler, device, nvrtc
from jaxconv.runtime.helpers import Helpers
from tests.fuser import layers
from tests.harness import poison_launch

SOURCE = poison_launch(1).source


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def cubin():
    return nvrtc.compile_cubin(SOURCE, "sm_90a")[0]


def compiled(source=SOURCE, architecture="sm_90a"):
    """What a new process would get."""
    compiler._cubins.clear()
    return compiler.submit(source, architecture).result()


def test_an_entry_is_reused(cubin, monkeypatch):
    assert compiled() == cubin
    monkeypatch.setattr(nvrtc, "compile_cubin", None)
    assert compiled() == cubin


def test_the_key_holds_all_that_changes_a_cubin(folder, monkeypatch):
    compiled()
    compiled(SOURCE + "\n")
    compiled(architecture="sm_80")
    monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "-lineinfo"))
    compiled()
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    compiled()
    assert len(list(folder.iterdir())) == 5


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_entry_is_made_again(folder, cubin, damage):
    compiled()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert compiled() == cubin
    assert entry.read_bytes() == whole


def test_a_read_only_folder_is_left_alone(folder, cubin, monkeypatch):
    def refuse(path, _):
        raise PermissionError(path)

    folder.mkdir(mode=0o555)
    if os.geteuid() == 0:  # Modes do not bind root.
        monkeypatch.setattr(type(folder), "write_bytes", refuse)
    assert compiled() == cubin
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_made_is_no_error(folder, cubin):
    folder.write_text("a file")
    assert compiled() == cubin


@pytest.mark.exhaustive
def test_eight_processes_fill_one_cache(folder, cubin):
    script = (
        "import hashlib, sys; from jaxconv.runtime import compiler; "
        "print(hashlib.sha256(compiler.submit(sys.stdin.read(), 'sm_90a').result()).hexdigest())"
    )
    with ThreadPoolExecutor(8) as threads:
        printed = threads.map(
            lambda _: subprocess.check_output([sys.executable, "-c", script], input=SOURCE.encode()), range(8)
        )
        assert {each.decode().strip() for each in printed} == {sha256(cubin).hexdigest()}
    assert len(list(folder.iterdir())) == 1
    assert compiled() == cubin


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("JAXCONV_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.folder() == tmp_path / "jaxconv"


def test_the_entries_unused_for_longest_make_room(folder, monkeypatch):
    monkeypatch.setenv("JAXCONV_CACHE_MIB", "1")
    folder.mkdir()
    (folder / "notes.cubin").write_bytes(bytes(2**21))
    for age, key in enumerate("cba"):
        before = set(disk_cache.entries())
        disk_cache.cached(key, lambda key=key: key.encode() * 300_000)
        os.utime(*set(disk_cache.entries()) - before, (1000 - age,) * 2)
    assert disk_cache.cached("a", bytes) == b"a" * 300_000
    disk_cache.cached("d", lambda: b"d" * 300_000)
    assert sorted(path.read_bytes()[-1:] for path in disk_cache.entries()) == [b"a", b"c", b"d"]
    assert (folder / "notes.cubin").exists()


def test_the_planners_answers_serve_the_next_process(folder, monkeypatch):
    def answers():
        for cached in (planner.cheapest, planner.picked, planner.takes_at_most):
            cached.cache_clear()
        plan = planner.cheapest(problem, H100)
        return plan, [planner.takes_at_most(problem, H100, plan.cost_us * factor) for factor in (0.9, 1.1)]

    problem = Problem(Pass.FORWARD, 1, 32, 1, 3, 96, (Axis(224, 4, 4),) * 2, "bfloat16", "bfloat16")
    first = answers()
    assert first[1] == [False, True]
    assert [each.suffix for each in folder.iterdir()] == [".answer"] * 3
    with mock.patch.object(Family, "priced", None):
        assert answers() == first
    for each in folder.iterdir():
        each.write_bytes(each.read_bytes()[:-1])
    assert answers() == first


def test_a_guess_that_has_not_begun_is_dropped(monkeypatch):
    pool, release = ThreadPoolExecutor(1), threading.Event()
    monkeypatch.setattr(compiler, "_pool", lambda: pool)
    monkeypatch.setattr(compiler, "_cubins", {})
    monkeypatch.setattr(compiler, "compiled", lambda source, _: release.wait() and source.encode())
    compiler.submit("first", "sm_90a")
    with compiler.ahead() as start:
        for source in ("first", "claimed", "idle"):
            start(source, "sm_90a")
        claimed = compiler.submit("claimed", "sm_90a")
    assert [source for source, _ in compiler._cubins] == ["first", "claimed"]
    release.set()
    assert (claimed.result(), compiler.submit("idle", "sm_90a").result()) == (b"claimed", b"idle")


def test_the_fuser_starts_the_kernels_that_lowering_asks_for(monkeypatch):
    guessed, asked = set(), set()
    monkeypatch.setattr(device, "present_gpu", lambda: H100)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(compiler, "ahead", lambda: nullcontext(lambda source, _: guessed.add(source)))
    monkeypatch.setattr(compiler, "submit", lambda source, _: asked.add(source))
    disk_cache.missed.set()
    step = jaxconv.accelerate(layers.training(layers.block))
    jaxconv.explain(step, layers.X, layers.W, layers.B)
    assert not guessed
    jax.jit(step).trace(layers.X, layers.W, layers.B).lower(lowering_platforms=("cuda",))
    assert guessed == asked != set()

    guessed.clear()
    disk_cache.missed.clear()  # As in a later process, which finds every answer.
    jax.jit(jaxconv.accelerate(layers.training(layers.block))).trace(layers.X, layers.W, layers.B)
    assert not guessed


def test_a_limit_of_zero_keeps_nothing(folder, cubin, monkeypatch):
    monkeypatch.setenv("JAXCONV_CACHE_MIB", "0")
    assert compiled() == cubin
    assert not list(folder.iterdir())


@pytest.mark.parametrize("text", ["-1", "1G", "0.5"])
def test_a_bad_limit_is_named(text, monkeypatch):
    monkeypatch.setenv("JAXCONV_CACHE_MIB", text)
    with pytest.raises(ValueError, match=f"JAXCONV_CACHE_MIB must be a whole number.*{text}"):
        compiled()


def test_identical_layers_compile_once(monkeypatch):
    sources = []
    monkeypatch.setattr(Helpers, "compiled", lambda _, source, __: sources.append(source) or b"cubin")
    monkeypatch.setattr(compiler, "_cubins", {})
    monkeypatch.setattr(device, "present_gpu", lambda: H100)

    def model(x, filters):
        for w in filters:
            x = jax.jit(lambda x, w: jaxconv.fused_conv(x, w, activation="relu"))(x, w)
        return x

    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((64, 20, 20, 64), (3, 3, 64, 64)))
    text = jax.jit(model).trace(x, [w] * 5).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jaxconv_forward") == 5
    assert [future.result() for future in compiler._cubins.values()] == [b"cubin"] == [b"cubin"] * len(sources)
