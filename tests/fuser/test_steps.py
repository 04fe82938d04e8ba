"""The benchmark's steps under the fuser: their values at a small size, and their bytes at the real one."""

import gc
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jaxconv
from benchmarks import absent
from benchmarks.steps import networks
from benchmarks.steps.catalog import STEPS, Model
from tests import card, covering, plugin
from tests.fuser.layers import batch_norm, block, conv, explained, fusing, training

# The shapes of the inputs, and the gigabytes that the operations left to XLA touch at the real size.
CASES = {
    "resnet50": ([(8, 64, 64, 3)], 1.8),
    "resnet50_inference": ([(2, 64, 64, 3)], 0.47),
    "efficientnet_b0": ([(8, 64, 64, 3)], 0.74),
    "convnext_t": ([(2, 64, 64, 3)], 30.4),
    "unet3d": ([(2, 16, 16, 16, 1)], 0.12),
    "private_wide_resnet": ([(4, 16, 16, 3)], 5.9),
    "vae_decoder": ([(1, 4, 4, 16)], 0.27),
    "diffusion_unet": ([(2, 16, 16, 3), (2, 128)], 3.7),
    "vocoder": ([(2, 4, 80)], 0.02),
    "periodic_equinox": ([(2, 2, 16, 16)], 0.01),
    "cyclegan": ([(2, 3, 32, 32)], 12.5),
    "diffwave": ([(2, 1, 64), (2, 512)], 0.07),
    "esrgan": ([(1, 3, 8, 8)], 0.15),
}
ON_GPU = [pytest.mark.gpu, pytest.mark.autotuned]


def flat(results):
    return np.concatenate([np.float64(each).ravel() for each in jax.tree.leaves(results)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize("name", CASES)
def test_a_small_step_is_as_close_to_float64_as_on_lax(name, platform):
    """With XLA's autotuner off, lax would run small float32 layers without TF32, and be no fair measure."""
    step = STEPS[name]()
    small = [jax.ShapeDtypeStruct(shape, step.inputs[0].dtype) for shape in CASES[name][0]]
    with jax.default_device(jax.devices(platform)[0]), jaxconv.options(target=card.target(platform), strict=True):
        arguments = step._replace(inputs=small).arguments()
        ours = jax.jit(jaxconv.accelerate(step.function))
        got, again, on_lax = (flat(each(*arguments)) for each in (ours, ours, jax.jit(step.function)))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wanted = flat(jax.jit(step.function)(*jax.tree.map(np.float64, arguments)))
    np.testing.assert_array_equal(got, again)
    errors = [np.linalg.norm(each - wanted) / np.linalg.norm(wanted) for each in (got, on_lax)]
    print(name, *errors)
    assert errors[0] <= 1.5 * errors[1]


@pytest.mark.parametrize("name", covering.cases(CASES, lambda _, name: name in ("resnet50", "periodic_equinox")))
def test_the_bytes_that_a_step_leaves_to_xla(name):
    step = STEPS[name]()
    left = explained(step.function, step.parameters, *step.inputs, strict=True).left
    print(name, sum(each.tensor_bytes for each in left) / 1e9)
    assert sum(each.tensor_bytes for each in left) <= CASES[name][1] * 1e9


@plugin.needs_plugin
@pytest.mark.parametrize("activation", covering.every(2, [jax.nn.gelu, jax.nn.relu]))
def test_xla_keeps_only_what_the_fuser_stores(activation):
    """Between a shifted norm and the next pass, XLA computes both the activation and, later, its derivative."""

    def model(x, w, b):
        for _ in range(4):
            x = jnp.roll(activation(batch_norm(conv(x, w), b)), 1, 1)
        return x

    x, w, b = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((64, 32, 32, 64), (3, 3, 64, 64), (64,)))
    with jaxconv.options(target="sm_90a", strict=True):
        compiled = absent.compiled(jaxconv.accelerate(training(model)), x, w, b)
    written = re.findall(r"= (.*?) (?:fusion|custom-call)\(", compiled.as_text().partition("\nENTRY")[2])
    assert set(re.findall(r"(\w+)\[64,32,32,64\]", " ".join(written))) == {"bf16"}
    assert compiled.memory_analysis().temp_size_in_bytes < 9.5 * 2 * x.size


@pytest.mark.exhaustive
def test_its_time_is_linear_in_the_depth(request):
    """ResNet-50 has 53 convolutions. Python's collector is off, as its sweeps depend on what other tests left."""
    gc.disable()
    request.addfinalizer(gc.enable)

    def seconds(depth):
        step = training(lambda x, w, b: [x := block(x, w, b) for _ in range(depth)][-1])
        shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((64, 32, 32, 64), (3, 3, 64, 64), (64,))]
        start = time.process_time()
        with fusing():
            jax.jit(jaxconv.accelerate(step)).trace(*shapes)
        return time.process_time() - start

    _, short, long = map(seconds, (3, 27, 270))
    print(short, long)
    assert long < 15 * short


def small_resnet(x):
    x = nn.relu(networks.conv_batch_norm(x, 32, 3))
    for _ in range(3):
        x = nn.relu(x + networks.conv_batch_norm(nn.relu(networks.conv_batch_norm(x, 32, 3)), 32, 3))
    return networks.conv(x, 3, 1)


def small_unet(x):
    skip = networks.diffusion_block(networks.conv(x, 64, 3), 64)
    x = networks.conv(networks.upsample(networks.diffusion_block(networks.conv(skip, 64, 3, 2), 64)), 64, 3)
    return networks.conv(
        nn.silu(networks.group_norm(networks.diffusion_block(jnp.concatenate([x, skip], -1), 64))), 3, 3
    )


@pytest.mark.parametrize(
    ("platform", "size"),
    [pytest.param("cpu", 8, marks=pytest.mark.exhaustive), pytest.param("cuda", 32, marks=ON_GPU)],
)
@pytest.mark.parametrize("body", [small_resnet, small_unet])
def test_the_losses_of_300_steps_track_those_on_lax(body, platform, size):
    """The task is to take the noise out of smooth images."""
    model, optimizer, draw = Model(body), optax.adam(1e-3), np.random.default_rng(0).standard_normal
    clean = np.kron(draw((300, size, 4, 4, 3), np.float32), np.ones((size // 4, size // 4, 1), np.float32))
    noisy = (clean + draw(clean.shape, np.float32)).astype(jnp.bfloat16)

    def step(variables, state, x, target):
        def loss(parameters):
            y, changed = model.apply({**variables, "params": parameters}, x, mutable=["batch_stats"])
            return jnp.mean(jnp.square(y - target)), changed

        (value, changed), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(gradients, state)
        return {**changed, "params": optax.apply_updates(variables["params"], updates)}, state, value

    def losses(step):
        variables, values = jax.jit(model.init)(jax.random.key(0), noisy[0]), []
        state = optimizer.init(variables["params"])
        for x, target in zip(noisy, clean, strict=True):
            variables, state, value = step(variables, state, x, target)
            values.append(value)
        return np.reshape(values, (15, 20)).mean(1)

    with jax.default_device(jax.devices(platform)[0]), jaxconv.options(target=card.target(platform), strict=True):
        got, wanted = losses(jax.jit(jaxconv.accelerate(step))), losses(jax.jit(step))
    print(got, wanted)
    np.testing.assert_allclose(got, wanted, 0.03)
    assert got[-1] < 0.6 * got[0]
