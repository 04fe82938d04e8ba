"""Runs timm's pretrained ResNet-18 on lax and on jaxconv, and prints both times and how far the outputs differ.

The model is plain JAX in PyTorch's channels-first layout, and knows nothing of jaxconv. It needs the `examples` extra,
and downloads 47 MB of weights from Hugging Face: `python -m examples.pretrained`.
"""

import argparse
import timeit
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.flax import load_file
from sklearn.datasets import load_sample_images

import jaxconv

MODEL = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resnet18(weights: dict[str, jax.Array], images: jax.Array) -> jax.Array:
    def layer(x: jax.Array, conv: str, norm: str, stride: int = 1) -> jax.Array:
        w = weights[f"{conv}.weight"].astype(x.dtype)
        y = lax.conv_general_dilated(x, w, (stride, stride), [(w.shape[-1] // 2,) * 2] * 2)
        names = ("running_mean", "running_var", "weight", "bias")
        mean, variance, scale, offset = (weights[f"{norm}.{name}"][:, None, None] for name in names)
        return ((y - mean) * (scale * lax.rsqrt(variance + 1e-5)) + offset).astype(x.dtype)

    x = jax.nn.relu(layer(images, "conv1", "bn1", 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0), (0, 0), (1, 1), (1, 1)])
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = jax.nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = jax.nn.relu(layer(y, f"{block}.conv2", f"{block}.bn2") + shortcut)
    return x.mean((2, 3), jnp.float32) @ weights["fc.weight"].T + weights["fc.bias"]


def photographs(count: int) -> jax.Array:
    """scikit-learn's two sample photographs, cropped to squares and repeated."""
    squares = np.stack(load_sample_images().images)[:, :, 106:533] / 255
    small = jax.image.resize((squares - MEAN) / DEVIATION, (2, 224, 224, 3), "bicubic")
    return small.transpose(0, 3, 1, 2)[np.arange(count) % 2]


def milliseconds(program: partial[jax.Array]) -> float:
    return 1e3 * min(timeit.repeat(lambda: program().block_until_ready(), number=1, repeat=10))


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256 if on_gpu else 2)
    if (batch := parser.parse_args().batch) < 1:
        parser.error(f"--batch must be 1 or more, got {batch}")
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    images = photographs(batch).astype(jnp.bfloat16 if on_gpu else jnp.float32)
    programs = {"lax": jax.jit(resnet18), "jaxconv": jax.jit(jaxconv.accelerate(resnet18))}

    print(f"{MODEL} on {jax.devices()[0].device_kind}, with {batch} images in {images.dtype}")
    if not on_gpu:
        print("There is no GPU, so jaxconv runs on lax too.")
    logits = {name: program(weights, images) for name, program in programs.items()}
    for name, program in programs.items():
        classes = lax.top_k(logits[name][:2], 5)[1].tolist()
        print(f"{name:8}{milliseconds(partial(program, weights, images)):8.2f} ms, top ImageNet classes {classes}")
    difference, size = abs(logits["jaxconv"] - logits["lax"]).max(), abs(logits["lax"]).max()
    print(f"The logits differ by at most {difference:.3f}, and the largest is {size:.1f}.")


if __name__ == "__main__":
    main()
