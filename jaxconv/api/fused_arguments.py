"""Checks the arguments of `fused_conv`, and turns them into a call of lax."""

import operator
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.api.arguments import PADDING_NAMES, trace_lax
from jaxconv.api.formulas import NAMES
from jaxconv.ops.call import Call
from jaxconv.ops.fills import Fill

_PADDING_NAMES = (*PADDING_NAMES, "CAUSAL")
# Those of `jnp.pad`, and the names that Equinox and PyTorch have for them.
_MODES = {"zeros": "constant", "circular": "wrap", "replicate": "edge"}
_MODES |= {name: name for name in ("reflect", "symmetric", "edge", "wrap", "constant")}


def float_array(name: str, value: Any, shape: tuple[int, ...] | None = None, meaning: str = "") -> jax.Array:
    dtype = getattr(value, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating-point array, got {dtype or type(value).__name__}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have {meaning}, {shape}, got {value.shape}")
    return jnp.asarray(value)


def parse_activation(activation: Any) -> str | None:
    if activation is not None and not (isinstance(activation, str) and activation in NAMES):
        raise ValueError(f"activation must be None or one of {', '.join(map(repr, NAMES))}, got {activation!r}")
    return activation


def parse_padding_mode(padding_mode: Any, rank: int) -> list[tuple[str, str]]:
    """`jnp.pad`'s mode for each side of each axis."""
    error = ValueError(
        f"padding_mode must be one of {', '.join(map(repr, _MODES))}, or a sequence with one of these or a "
        f"(low, high) pair of them for each of the {rank} spatial axes, got {padding_mode!r}"
    )
    pairs = [[*_each(entry, 2)] for entry in _each(padding_mode, rank)]
    names = [name.lower() if isinstance(name, str) else None for pair in pairs for name in pair]
    is_ordered = not isinstance(padding_mode, Mapping | Set)
    if not is_ordered or [*map(len, pairs)] != [2] * rank or not _MODES.keys() >= {*names}:
        raise error
    return [(_MODES[low], _MODES[high]) for low, high in zip(names[::2], names[1::2], strict=True)]  # type: ignore[index]


def fills_of(padding_mode: Any, x: jax.Array, call: Call) -> tuple[Fill, ...]:
    """It is empty if all padding is zeros."""
    modes, sizes = parse_padding_mode(padding_mode, x.ndim - 2), x.shape[1:-1]
    if all(pair == ("constant", "constant") for pair in modes):
        return ()
    if any(step != 1 for step in call.lhs_dilation):
        raise ValueError(f"with input_dilation, padding_mode must be 'zeros', got {padding_mode!r}")
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(
            f"with padding_mode={padding_mode!r}, x's spatial sizes must be positive constants, got {sizes}"
        )
    fills = tuple(
        Fill(Fill.in_mode(first, size, low, 0).before, Fill.in_mode(second, size, 0, high).after)
        for (first, second), size, (low, high) in zip(modes, sizes, call.padding, strict=True)
    )
    return fills * any(fills)


def per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """None stands for 1, as it does for lax's dilations and in Flax."""
    allowed = f"{name} must be a positive integer or a sequence of {rank}, one for each spatial axis, got {value!r}"
    try:
        steps = tuple(map(operator.index, _each(1 if value is None else value, rank)))
    except TypeError:
        raise TypeError(allowed) from None
    if len(steps) != rank or min(steps) < 1:
        raise ValueError(allowed)
    return steps


def trace_call(
    x: jax.Array,
    w: jax.Array,
    stride: Any,
    padding: Any,
    dilation: Any,
    input_dilation: Any,
    groups: Any,
    out_dtype: Any,
    precision: Any,
    out_sharding: Any,
) -> Call:
    if x.ndim != w.ndim or not 3 <= x.ndim <= 5:
        raise ValueError(
            "x must be [batch, *sizes, channels] and w [*taps, channels / groups, features], with 1 to 3 spatial "
            f"axes, got {x.shape} and {w.shape}"
        )
    rank, channels_last = x.ndim - 2, (0, x.ndim - 1, *range(1, x.ndim - 1))
    strides, dilations, spreads = (
        per_axis(*pair, rank)
        for pair in (("stride", stride), ("dilation", dilation), ("input_dilation", input_dilation))
    )
    sharding = jax.typeof(x).sharding
    is_explicit = bool(sharding.mesh.explicit_axes)
    call = trace_lax(
        lax.conv_general_dilated,
        x,
        w,
        window_strides=strides,
        padding=_pairs(padding, x.shape[1:-1], w.shape[:-2], strides, dilations, spreads),
        lhs_dilation=spreads,
        rhs_dilation=dilations,
        dimension_numbers=lax.ConvDimensionNumbers(channels_last, (rank + 1, rank, *range(rank)), channels_last),
        feature_group_count=_groups(groups, x.shape[-1], *w.shape[-2:]),
        precision=precision,
        out_sharding=sharding.update(spec=jax.P()) if out_sharding is None and is_explicit else out_sharding,
    )
    if out_sharding is None and is_explicit:
        call = replace(call, out=call.out.update(sharding=sharding.update(spec=call.spec_like(0, call.out.shape))))
    return call.giving(_out_dtype(x.dtype if out_dtype is None else out_dtype))


def _each(value: Any, rank: int) -> Iterable[Any]:
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    return value if is_sequence else [value] * rank


def _groups(groups: Any, channels: int, group_channels: int, features: int) -> int:
    if not isinstance(groups, int | np.integer):
        raise TypeError(f"groups must be an integer, got {groups!r}")
    if groups < 1 or groups * group_channels != channels or features % groups:
        raise ValueError(
            f"groups must divide w's {features} features, and x's {channels} channels into groups of w's "
            f"{group_channels}, got {groups}"
        )
    return int(groups)


def _out_dtype(value: Any) -> np.dtype:
    try:
        if jnp.issubdtype(dtype := jax.dtypes.canonicalize_dtype(value), jnp.floating):
            return dtype
    except TypeError:
        pass
    raise TypeError(f"out_dtype must be a floating-point type, got {value!r}")


def _pairs(padding: Any, *axes: tuple[int, ...]) -> list[tuple[int, int]]:
    """`axes` are the sizes, taps, strides, dilations and input dilations."""
    error = ValueError(
        f"padding must be one of {', '.join(_PADDING_NAMES)}, an integer, or a sequence with one of these or a "
        f"(low, high) pair for each of the {len(axes[0])} spatial axes, got {padding!r}"
    )
    entries, pairs = list(_each(padding, len(axes[0]))), []
    if len(entries) != len(axes[0]):
        raise error
    for entry, size, taps, stride, dilation, spread in zip(entries, *axes, strict=True):
        window = max(0, (taps - 1) * dilation + 1)
        if not isinstance(entry, str):
            try:
                low, high = map(operator.index, _each(entry, 2))
            except (TypeError, ValueError):
                raise error from None
        elif entry.upper() not in _PADDING_NAMES:
            raise error
        elif spread > 1:
            raise ValueError(f"with input_dilation, padding must be given in numbers, as for lax, got {padding!r}")
        elif entry.upper() == "CAUSAL":
            low, high = window - 1, 0
        else:
            ((low, high),) = lax.padtype_to_pads((size,), (window,), (stride,), entry.upper())
        pairs.append((low, high))
    return pairs
