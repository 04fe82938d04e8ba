"""Steps under `torch.compile`, as PyTorch's users would tune them. It is imported only for `--torch`.

They are channels-last, with `cudnn.benchmark`. Training has autocast, and inference has frozen 16-bit weights.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from benchmarks.steps import torch_networks as networks


class TorchStep(NamedTuple):
    body: Callable[..., torch.Tensor]
    shapes: Sequence[tuple[int, ...]]
    trains: bool = True
    is_16_bit: bool = True


STEPS = {
    "resnet50": TorchStep(networks.resnet50, [(256, 3, 224, 224)]),
    "resnet50_inference": TorchStep(networks.resnet50, [(256, 3, 224, 224)], trains=False),
    "efficientnet_b0": TorchStep(networks.efficientnet_b0, [(256, 3, 224, 224)]),
    "convnext_t": TorchStep(networks.convnext_t, [(128, 3, 224, 224)]),
    "unet3d": TorchStep(networks.unet3d, [(2, 1, 128, 128, 128)]),
    "vae_decoder": TorchStep(networks.vae_decoder, [(1, 16, 128, 128)], trains=False),
    "diffusion_unet": TorchStep(networks.diffusion_unet, [(64, 3, 64, 64), (64, 128)]),
    "vocoder": TorchStep(networks.vocoder, [(16, 80, 512)], trains=False),
    "periodic_equinox": TorchStep(networks.periodic, [(32, 2, 128, 128)], is_16_bit=False),
}


def compiled(step: TorchStep, device: str = "cuda") -> Callable[[], None]:
    """A call that has been run, so that Inductor and cuDNN have chosen their kernels."""
    dtype = torch.bfloat16 if step.is_16_bit else torch.float32
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    inputs = [
        torch.randn(each[0], *each[2:], each[1], dtype=dtype, device=device).movedim(-1, 1) for each in step.shapes
    ]
    if inputs[0].ndim not in layouts:
        inputs = [each.contiguous() for each in inputs]
    with torch.device("meta"):
        model = networks.Compact(step.body)
        model(*map(torch.empty, step.shapes))
    for layer in model.to_empty(device=device).layers:
        layer.reset_parameters()
    model.train(step.trains).to(torch.float32 if step.trains else dtype)
    if layout := layouts.get(inputs[0].ndim):
        model.to(memory_format=layout)
    torch.backends.cudnn.benchmark = True

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=step.is_16_bit):
            return model(*inputs).float().square().mean()

    function = torch.compile(loss if step.trains else lambda: model(*inputs), options={"freezing": not step.trains})

    def call() -> None:
        model.zero_grad()
        with torch.set_grad_enabled(step.trains):
            result = function()
        if step.trains:
            result.backward()

    call()
    return call


def step_ms(call: Callable[[], None], calls: int = 10) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / calls
