"""The models of networks.py in PyTorch, with symmetric padding. Each takes its `Layers` and then its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Layers = Callable[[Callable[[], Any], Tensor], Tensor]


class Compact(nn.Module):
    """Makes each layer at its first use, as Flax does."""

    def __init__(self, body: Callable[..., Tensor]) -> None:
        super().__init__()
        self.body, self.layers = body, nn.ModuleList()

    def forward(self, *inputs: Tensor) -> Tensor:
        used = [0]

        def layer(make: Callable[[], Any], x: Tensor) -> Tensor:
            if used[0] == len(self.layers):
                self.layers.append(make())
            used[0] += 1
            return self.layers[used[0] - 1](x)

        return self.body(layer, *inputs)


def _conv(layers: Layers, x: Tensor, c: int, taps: int, stride: int = 1, dilation: int = 1, **options: Any) -> Tensor:
    options = {"padding": dilation * (taps - 1) // 2, "dilation": dilation, **options}
    return layers(lambda: getattr(nn, f"Conv{x.ndim - 2}d")(x.shape[1], c, taps, stride, **options), x)


def _conv_transpose(layers: Layers, x: Tensor, c: int, taps: int, stride: int) -> Tensor:
    padding = (taps - stride + 1) // 2, (taps - stride) % 2
    return layers(lambda: getattr(nn, f"ConvTranspose{x.ndim - 2}d")(x.shape[1], c, taps, stride, *padding), x)


def _dense(layers: Layers, x: Tensor, c: int) -> Tensor:
    return layers(lambda: nn.Linear(x.shape[-1], c), x)


def _conv_batch_norm(layers: Layers, x: Tensor, c: int, *sizes: int, **options: Any) -> Tensor:
    return layers(lambda: nn.BatchNorm2d(c), _conv(layers, x, c, *sizes, bias=False, **options))


def _group_norm(layers: Layers, x: Tensor, groups: int = 32) -> Tensor:
    return layers(lambda: nn.GroupNorm(groups, x.shape[1]), x).to(x.dtype)


def _upsample(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0).to(x.dtype)


def resnet50(layers: Layers, x: Tensor) -> Tensor:
    layer = partial(_conv_batch_norm, layers)
    x = functional.max_pool2d(layer(x, 64, 7, 2).relu(), 3, 2, 1)
    for i, blocks in enumerate((3, 4, 6, 3)):
        for j in range(blocks):
            c, stride = 64 << i, 2 if i and not j else 1
            y = layer(layer(layer(x, c, 1).relu(), c, 3, stride).relu(), 4 * c, 1)
            x = (y + (x if j else layer(x, 4 * c, 1, stride))).relu()
    return _dense(layers, x.mean((2, 3)), 1000)


def efficientnet_b0(layers: Layers, x: Tensor) -> Tensor:
    layer, conv = partial(_conv_batch_norm, layers), partial(_conv, layers)
    x = functional.silu(layer(x, 32, 3, 2))
    early = (1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)
    for expand, features, blocks, stride, taps in (*early, (6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)):
        for j in range(blocks):
            wide = expand * x.shape[1]
            y = functional.silu(layer(x, wide, 1)) if expand > 1 else x
            y = functional.silu(layer(y, wide, taps, 1 if j else stride, groups=wide))
            gate = conv(functional.silu(conv(y.mean((2, 3), keepdim=True), x.shape[1] // 4, 1)), wide, 1)
            y = layer(y * gate.sigmoid(), features, 1)
            x = x + y if j else y
    return _dense(layers, functional.silu(layer(x, 1280, 1)).mean((2, 3)), 1000)


def convnext_t(layers: Layers, x: Tensor) -> Tensor:
    def normed_last(x: Tensor) -> Tensor:
        return layers(lambda: nn.LayerNorm(x.shape[1]), x.permute(0, 2, 3, 1)).to(x.dtype)

    for i, blocks in enumerate((3, 3, 9, 3)):
        c, taps = 96 << i, 2 if i else 4
        x = normed_last(_conv(layers, x, c, taps, taps, padding=0)).permute(0, 3, 1, 2)
        for _ in range(blocks):
            wide = _dense(layers, normed_last(_conv(layers, x, c, 7, groups=c)), 4 * c)
            x = x + _dense(layers, functional.gelu(wide, approximate="tanh"), c).permute(0, 3, 1, 2)
    return _dense(layers, x.mean((2, 3)), 1000)


def unet3d(layers: Layers, x: Tensor) -> Tensor:
    def layer(x: Tensor, c: int, stride: int = 1) -> Tensor:
        return functional.leaky_relu(layers(lambda: nn.InstanceNorm3d(c, affine=True), _conv(layers, x, c, 3, stride)))

    skips = []
    for i, c in enumerate((32, 64, 128, 256)):
        x = layer(layer(x, c, 2 if i else 1), c)
        skips.append(x)
    for skip in skips[-2::-1]:
        c = skip.shape[1]
        x = layer(layer(torch.cat([_conv_transpose(layers, x, c, 2, 2), skip], 1), c), c)
    return _conv(layers, x, 4, 1)


def _normed_conv(layers: Layers, x: Tensor, c: int) -> Tensor:
    return _conv(layers, functional.silu(_group_norm(layers, x)), c, 3)


def _diffusion_block(layers: Layers, x: Tensor, c: int, time: Tensor | None = None) -> Tensor:
    y = _normed_conv(layers, x, c)
    if time is not None:
        y = y + _dense(layers, time, c)[:, :, None, None]
    return _normed_conv(layers, y, c) + (x if x.shape[1] == c else _conv(layers, x, c, 1))


def vae_decoder(layers: Layers, z: Tensor) -> Tensor:
    x = _diffusion_block(layers, _diffusion_block(layers, _conv(layers, z, 512, 3), 512), 512)
    for i, c in enumerate((512, 512, 256, 128)):
        for _ in range(3):
            x = _diffusion_block(layers, x, c)
        if i < 3:
            x = _conv(layers, _upsample(x), c, 3)
    return _normed_conv(layers, x, 3)


def diffusion_unet(layers: Layers, x: Tensor, time: Tensor) -> Tensor:
    time, widths = functional.silu(_dense(layers, time, 512)), (128, 256, 256)
    skips = [_conv(layers, x, 128, 3)]
    for i, c in enumerate(widths):
        for _ in range(2):
            skips.append(_diffusion_block(layers, skips[-1], c, time))
        if i < 2:
            skips.append(_conv(layers, skips[-1], c, 3, 2))
    x = skips[-1]
    for i in (2, 1, 0):
        for _ in range(3):
            x = _diffusion_block(layers, torch.cat([x, skips.pop()], 1), widths[i], time)
        if i:
            x = _conv(layers, _upsample(x), widths[i], 3)
    return _normed_conv(layers, x, 3)


def vocoder(layers: Layers, mel: Tensor) -> Tensor:
    leaky, conv = partial(functional.leaky_relu, negative_slope=0.1), partial(_conv, layers)
    x = conv(mel, 512, 7)
    for stride in (8, 8, 2, 2):
        c = x.shape[1] // 2
        x, total = _conv_transpose(layers, leaky(x), c, 2 * stride, stride), 0
        for taps in (3, 7, 11):
            y = x
            for dilation in (1, 3, 5):
                y = y + conv(leaky(conv(leaky(y), c, taps, dilation=dilation)), c, taps)
            total = total + y
        x = total / 3
    return conv(functional.leaky_relu(x), 1, 7).tanh()


def periodic(layers: Layers, x: Tensor) -> Tensor:
    def normed(x: Tensor) -> Tensor:
        return functional.gelu(_group_norm(layers, x, 8), approximate="tanh")

    layer = partial(_conv, layers, taps=3, padding_mode="circular")
    y = layer(x, 96)
    for _ in range(6):
        y = y + layer(normed(layer(normed(y), 96)), 96)
    return layer(y, 2) - x
