"""Group norms with many channels in a group, whose sums over the group are written as additions."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxconv
from benchmarks import absent
from tests import covering, plugin
from tests.fuser.layers import check, conv

GROUPS = 16
WIDTHS = covering.cases([2, 3, 4, 8, 12, 16], lambda _, width: width == 16)


def gradients(x, w, b):
    """Those of the bias, for each example. They follow from the sums of both channels and groups."""

    def loss(b, x):
        norm = nn.GroupNorm(GROUPS, use_bias=False, use_scale=False)
        return jnp.square(conv(nn.relu(norm.apply({}, conv(x[None], w) + b)), w)).sum()

    return jax.vmap(jax.grad(loss), (None, 0))(b, x)


def arguments(width):
    draw, channels = np.random.default_rng(0).standard_normal, GROUPS * width
    x, w, b = (draw(shape, np.float32) for shape in ((4, 4, 4, channels), (3, 3, channels, channels), (channels,)))
    return x, w / (3 * channels**0.5), b


@pytest.mark.parametrize("width", WIDTHS)
def test_the_gradient_of_a_bias_before_the_norm(width):
    check(gradients, *arguments(width))


@plugin.needs_plugin
@pytest.mark.parametrize("width", WIDTHS)
def test_no_kernel_of_xlas_reads_one_buffer_under_two_names(width):
    """XLA looks at only one of them when it decides whether the kernel may write over that buffer."""
    with jaxconv.options(target="sm_90a", strict=True):
        entry = absent.compiled(jaxconv.accelerate(gradients), *arguments(width)).as_text().partition("\nENTRY")[2]
    buffers = {}
    for name, source in re.findall(r"(%\S+) = \S+ bitcast\((%[^)]+)\)", entry):
        buffers[name] = buffers.get(source, source)
    kernels = [set(re.findall(r"%[\w.-]+", each)) for each in re.findall(r" fusion\((.*?)\), ", entry)]
    assert kernels
    assert [names for names in kernels if len({buffers.get(each, each) for each in names}) < len(names)] == []
