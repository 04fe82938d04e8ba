import re

import jax
import pytest

from examples import data_parallel, digits
from jaxconv.runtime.device import present_gpu


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=[pytest.mark.gpu, pytest.mark.autotuned])])
def test_the_demo_learns(on_gpu, capsys):
    if not on_gpu and present_gpu():
        pytest.skip("JAX would use the GPU")
    digits.main()
    printed = capsys.readouterr().out
    print(printed)
    accuracies = re.findall(r"test accuracy ([\d.]+)%", printed)
    assert len(accuracies) == 2
    assert min(map(float, accuracies)) > 95
    assert ("no NVIDIA GPU" in printed) != on_gpu
    assert len(re.findall(r"(32|64)->64 .* (im2col|halo|mma): ", printed)) == 6 * on_gpu


def test_the_data_parallel_example_learns(capsys):
    data_parallel.main()
    steps = re.findall(r"on (\d+) devices: loss ([\d.]+)", capsys.readouterr().out)
    assert int(steps[-1][0]) == jax.device_count()
    assert float(steps[-1][1]) < 0.5
