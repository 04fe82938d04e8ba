"""python -m jaxconv."""

import re

import jax
import pytest

from jaxconv.__main__ import main
from jaxconv.gpu import H100
from jaxconv.ops import trial
from jaxconv.runtime import device, nvrtc

needs_no_gpu = pytest.mark.skipif(device.present_gpu() is not None, reason="JAX would use the GPU")


@needs_no_gpu
def test_without_a_gpu(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main([]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert f"jax {jax.__version__}" in lines["versions"]
    assert 'pip install "jaxconv[cuda13]"' in lines["GPU"]
    assert lines["NVRTC"] == "{}.{}".format(*nvrtc.version())
    assert "Set JAXCONV_CACHE_DIR" in lines["cache"]
    assert lines["self-check"].endswith("right, on lax")
    assert main(["--size", "9", "8", "--taps", "4", "--stride", "2", "--transposed"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


@needs_no_gpu
def test_a_wrong_result_fails_the_self_check(capsys, monkeypatch):
    monkeypatch.setattr(trial, "checker", lambda problem: lambda program: False)
    assert main([]) == 1
    assert re.search("self-check FAILED: .* is wrong", capsys.readouterr().out)


@needs_no_gpu
def test_what_is_wrong_is_named(capsys, monkeypatch):
    def missing():
        raise RuntimeError("cannot load NVRTC. Install it")

    monkeypatch.setenv("JAXCONV_CACHE_MIB", "lots")
    monkeypatch.setattr(nvrtc, "version", missing)
    monkeypatch.setattr(device, "present_gpu", lambda: H100)
    assert main([]) == 1
    printed = capsys.readouterr().out
    for line in (
        "NVRTC +FAILED: cannot load NVRTC. Install",
        "cache +FAILED: JAXCONV_CACHE_MIB",
        "self-check FAILED: (cannot load NVRTC|JAXCONV_CACHE_MIB)",
    ):
        assert re.search(line, printed), printed


@pytest.mark.gpu
@pytest.mark.alone
def test_timing_a_layer(capsys):
    assert main(["--size", "28", "28", "--channels", "96", "--groups", "96", "--taps", "5"]) == 0
    printed = capsys.readouterr().out
    print(printed)
    assert re.search(r"GPU +1 x NVIDIA.*sm_90a", printed)
    assert re.search("self-check .*right, on .*depthwise", printed)
    assert len(re.findall(r"(?:depthwise|banded)( +\d+\.\d+){3}", printed)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--batch 4", "a layer needs --size"),
        ("--size 0", "--size: must be a positive integer, got '0'"),
        ("--size 2 2 2 2", "--size takes 1 to 3 numbers"),
        ("--size 8 8 --taps 1 2 3", r"--taps must be a positive integer or a sequence of 2.*\[1, 2, 3\]"),
        ("--size 8 --groups 5", "--groups must divide --channels and --features.*got 5"),
        ("--size 2 --padding valid", "must fit in --size"),
        ("--size 8 --dtype int8", "--dtype: invalid choice"),
    ],
)
def test_bad_options(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert re.search(message, capsys.readouterr().err)
