"""The passes on PyTorch's cuDNN, channels-last and with `cudnn.benchmark`. It is imported only for `--torch`.

PyTorch has no asymmetric padding, so a layer gets the nearest symmetric one and no padded copy. Mapped layers are
left out, because PyTorch would run them as another layer.
"""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.workloads import Workload
from jaxconv.problem import Pass


def torch_call(workload: Workload, kind: Pass) -> Callable[[], object]:
    """A call that has been run once, so that cuDNN has chosen its kernel."""
    layer, dtype = workload.layer, getattr(torch, workload.dtype)
    sizes, taps, strides, spreads, dilations, _, outputs = map(
        list, zip(*map(layer.axis, range(layer.rank)), strict=True)
    )
    (batch, channels), (features, group_channels) = (
        [shape[axis] for axis in spec[:2]]
        for shape, spec in zip((layer.lhs_shape, layer.rhs_shape), layer.specs, strict=False)
    )
    is_transposed = max(spreads) > 1
    steps = spreads if is_transposed else strides
    if layer.rank == 1:  # PyTorch has channels-last only for 2-D and 3-D.
        sizes, taps, steps, dilations, outputs = ([1, *each] for each in (sizes, taps, steps, dilations, outputs))
    small, large = (sizes, outputs) if is_transposed else (outputs, sizes)
    padding = [
        max(0, (o - 1) * s + (t - 1) * d + 2 - n) // 2
        for o, s, t, d, n in zip(small, steps, taps, dilations, large, strict=True)
    ]

    def tensor(*shape: int) -> torch.Tensor:
        return torch.randn(shape[0], *shape[2:], shape[1], dtype=dtype, device="cuda").movedim(-1, 1)

    x, w = (
        tensor(batch, channels, *sizes),
        tensor(*((channels, features) if is_transposed else (features, group_channels)), *taps),
    )
    geometry = (steps, padding, dilations, is_transposed, [0] * len(taps), channels // group_channels)
    run = partial(torch.ops.aten.convolution, x, w, None, *geometry)
    torch.backends.cudnn.benchmark = True

    def call() -> object:
        torch.backends.cudnn.allow_tf32 = layer.arguments["precision"] is None
        result = run()
        torch.cuda.synchronize()
        return result

    y = call()
    if kind is not Pass.FORWARD:
        wanted = [kind is Pass.BACKWARD_DATA, kind is Pass.BACKWARD_WEIGHT, False]
        run = partial(torch.ops.aten.convolution_backward, torch.randn_like(y), x, w, None, *geometry, wanted)
        call()
    return call
