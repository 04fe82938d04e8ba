"""lax.conv_general_dilated and its two gradients, from the definition, in float64 NumPy."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np
from jax import lax


@dataclass(frozen=True)
class Layer:
    """The shapes of a call, and lax's keyword arguments for it. Those left out take lax's defaults, or unit strides."""

    lhs_shape: tuple
    rhs_shape: tuple
    given: dict = field(default_factory=dict)

    @property
    def rank(self):
        return len(self.lhs_shape) - 2

    @property
    def arguments(self):
        return {"window_strides": (1,) * self.rank, "padding": "VALID"} | self.given

    @property
    def specs(self):
        """For lhs, rhs and the result: the axes of the batch (or rhs's outputs), of the channels, and of space."""
        return lax.conv_dimension_numbers(self.lhs_shape, self.rhs_shape, self.given.get("dimension_numbers"))

    @property
    def group_counts(self):
        return self.given.get("feature_group_count", 1), self.given.get("batch_group_count", 1)

    def axis(self, i):
        """Spatial axis i as (size, taps, stride, lhs dilation, rhs dilation, low padding, outputs)."""
        arguments, (lhs_spec, rhs_spec, _) = self.arguments, self.specs
        size, taps, stride = (
            self.lhs_shape[lhs_spec[2 + i]],
            self.rhs_shape[rhs_spec[2 + i]],
            arguments["window_strides"][i],
        )
        spread, dilation = ((arguments.get(name) or (1,) * self.rank)[i] for name in ("lhs_dilation", "rhs_dilation"))
        extent, window = max(0, (size - 1) * spread + 1), max(0, (taps - 1) * dilation + 1)
        if isinstance(padding := arguments["padding"], str):
            total = 0 if padding == "VALID" else max(0, (-(-extent // stride) - 1) * stride + window - extent)
            low = (total + (padding == "SAME_LOWER")) // 2
        else:
            low, total = padding[i][0], sum(padding[i])
        outputs = max(0, (extent + total - window) // stride + 1) if extent + total else 0
        return size, taps, stride, spread, dilation, low, outputs

    @property
    def out_shape(self):
        lhs_spec, rhs_spec, out_spec = self.specs
        batch, features = self.lhs_shape[lhs_spec[0]] // self.group_counts[1], self.rhs_shape[rhs_spec[0]]
        ordered = (batch, features, *(self.axis(i)[-1] for i in range(self.rank)))
        return tuple(ordered[i] for i in np.argsort(out_spec))


def _meetings(size, taps, stride, spread, dilation, low, outputs):
    """For each tap, the outputs at which it meets a real input, and those inputs."""
    for tap in range(taps):
        place = np.arange(outputs) * stride + tap * dilation - low
        real = (place >= 0) & (place % spread == 0) & (place // spread < size)
        yield tap, np.flatnonzero(real), place[real] // spread


def _terms_last(array):
    """[batch, groups, channels, pixels] as [groups, channels, terms]. A product for each example can take many GB."""
    batch, groups, channels, pixels = array.shape
    return np.moveaxis(array, 0, 2).reshape(groups, channels, batch * pixels)


def passes(layer, lhs, rhs, cotangent):
    """The result, the gradient for lhs and the gradient for rhs. Padding takes no part, so it spreads no NaN."""
    x, w, dy = (
        np.asarray(a, np.float64).transpose(spec) for a, spec in zip((lhs, rhs, cotangent), layer.specs, strict=True)
    )
    feature_groups, batch_groups = layer.group_counts
    groups, (batch, features), channels = feature_groups * batch_groups, dy.shape[:2], w.shape[1]
    if batch_groups > 1:
        x = x.reshape(groups, batch, channels, *x.shape[2:]).swapaxes(0, 1)
    x = x.reshape(batch, groups, channels, *x.shape[x.ndim - layer.rank :])
    w = w.reshape(groups, features // groups, *w.shape[1:])
    dy = dy.reshape(batch, groups, features // groups, *dy.shape[2:])

    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape)
    for meeting in product(*(_meetings(*layer.axis(i)) for i in range(layer.rank))):
        tap, outputs, inputs = ([each[part] for each in meeting] for part in range(3))
        at_tap, at_outputs, at_inputs = (..., *tap), (..., *np.ix_(*outputs)), (..., *np.ix_(*inputs))
        seen, given = x[at_inputs], dy[at_outputs]
        pixels = int(np.prod(seen.shape[3:]))
        flat_seen, flat_given = seen.reshape(*seen.shape[:3], pixels), given.reshape(*given.shape[:3], pixels)
        with np.errstate(invalid="ignore"):
            y[at_outputs] += (w[at_tap] @ flat_seen).reshape(given.shape)
            dx[at_inputs] += (w[at_tap].swapaxes(1, 2) @ flat_given).reshape(seen.shape)
            dw[at_tap] += _terms_last(flat_given) @ _terms_last(flat_seen).swapaxes(1, 2)

    shapes = (layer.out_shape, layer.lhs_shape, layer.rhs_shape)
    specs = (layer.specs[2], *layer.specs[:2])
    return tuple(
        result.reshape([shape[axis] for axis in spec]).transpose(np.argsort(spec))
        for result, shape, spec in zip(
            (y, dx.swapaxes(0, 1) if batch_groups > 1 else dx, dw), shapes, specs, strict=True
        )
    )
