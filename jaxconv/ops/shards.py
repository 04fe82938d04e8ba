"""Runs a pass whose pixels or channels are sharded, as instances of the pass that one shard needs.

Each sharded axis is *cut*, and its pieces become a leading axis, along which XLA divides our custom call. A tensor that
lacks the axis is repeated for each piece or, if it is the result, summed over them. A piece of an image is a *slab*. It
gets a *halo* from its neighbours by a shift along the leading axis, which XLA makes a collective permute.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.epilogue import Action, Operand, Sink
from jaxconv.kernels.geometry import ceil_div
from jaxconv.ops.convolution import INSTANCES, Convolution
from jaxconv.ops.epilogue import merged
from jaxconv.problem import Axis, Pass, Problem

# From a convolution, the result's type and the operands.
Runner = Callable[..., list[jax.Array]]


@dataclass(frozen=True)
class _Cut:
    """`places` has the axis, counted from the end, of each tensor that has it."""

    count: int
    places: dict[str, int]
    divides_groups: bool = False


def in_shards(run: Runner, problem: Problem, convolution: Convolution) -> Runner:
    """`run`, with one shard in each instance. `problem` is that of one mapped element."""
    for cut in _channel_cuts(problem, convolution):
        run = partial(_in_pieces, run, problem.kind, cut)
    for index, count in enumerate(convolution.division.pixels):
        if count > 1:
            run = partial(_in_slabs, run, problem.kind, index, count)
    return run


def _channel_cuts(problem: Problem, convolution: Convolution) -> Iterator[_Cut]:
    """The fuser may have left a layer with a part of its channels, which need not divide."""
    division = convolution.division
    if convolution.groups > 1:
        offers = [(convolution.groups, _Cut(division.groups, dict.fromkeys("xwy", -1), divides_groups=True))]
    else:
        offers = [
            (problem.channels, _Cut(division.channels, {"x": -1, "w": -2})),
            (problem.features, _Cut(division.features, {"w": -1, "y": -1})),
        ]
    return (cut for size, cut in offers if cut.count > 1 and size % cut.count == 0)


def _in_pieces(
    run: Runner, kind: Pass, cut: _Cut, convolution: Convolution, out_dtype: np.dtype, *operands: jax.Array
) -> list[jax.Array]:
    pieces = [pieces_of(cut.count, *pair) for pair in zip(_places(cut, kind, convolution), operands, strict=True)]
    groups = convolution.groups // cut.count if cut.divides_groups else convolution.groups
    inner = replace(convolution, groups=groups, mapped=(INSTANCES, *convolution.mapped))
    if kind.result in cut.places:
        results, sinks = run(inner, out_dtype, *pieces), convolution.sinks(out_dtype)
        return [joined(cut.places[kind.result], *pair) for pair in zip(sinks, results, strict=True)]
    unfinished, sum_dtype = inner.unfinished(out_dtype, operands[0].dtype)
    end = 2 + convolution.epilogue_operands
    (sums,) = run(unfinished, sum_dtype, *pieces[:2], *pieces[end:])
    return convolution.finished(sums.sum(0, dtype=sum_dtype), operands[2:end], out_dtype)


def _in_slabs(
    run: Runner, kind: Pass, index: int, count: int, convolution: Convolution, out_dtype: np.dtype, *operands: jax.Array
) -> list[jax.Array]:
    """A slab of y has as many windows as start in a slab of x. Images that are too short for that get zeros."""
    axis, place = convolution.axes[index], index - len(convolution.axes) - 1
    outs = ceil_div(max(axis.out, ceil_div(axis.size, axis.stride)), count)
    lengths, sizes = {"x": outs * axis.stride, "y": outs}, {"x": axis.size, "y": axis.out}
    own, start, stop = _slab_axis(axis, outs, kind)
    is_short = {tensor: sizes[tensor] < count * lengths[tensor] for tensor in lengths}
    has_halo = (start, stop) != (0, lengths[kind.operands[0]])

    again = partial(_in_slabs, run, kind, index, count)
    if convolution.prologues and (has_halo or any(is_short.values())):  # The zeros must stay zeros.
        return again(convolution.on_prepared, out_dtype, *convolution.prepared(kind, *operands))
    if convolution.epilogue and is_short[kind.result]:
        (sums,) = again(*convolution.unfinished(out_dtype, operands[0].dtype), *operands[:2])
        return convolution.finished(sums, operands[2:], out_dtype)

    def with_halo(inner: Convolution, dtype: np.dtype, slabs: jax.Array, *others: jax.Array) -> list[jax.Array]:
        inner = replace(inner, axes=(*inner.axes[:index], own, *inner.axes[index + 1 :]))
        return run(inner, dtype, _window(slabs, place, start, stop) if has_halo else slabs, *others)

    given = [
        _padded(each, place, 0, count * lengths[tensor] - sizes[tensor]) if tensor != "w" else each
        for tensor, each in zip(kind.operands, operands, strict=False)
    ]
    cut = _Cut(count, dict.fromkeys("xy", place))
    results = _in_pieces(with_halo, kind, cut, convolution, out_dtype, *given, *operands[2:])
    return [lax.slice_in_dim(results[0], 0, sizes[kind.result], axis=place)] if is_short.get(kind.result) else results


def _slab_axis(axis: Axis, outs: int, kind: Pass) -> tuple[Axis, int, int]:
    """The axis of one slab's pass, and the positions of its first operand that it reads, from the slab's start."""
    size = outs * axis.stride
    if kind is Pass.BACKWARD_DATA:
        start, stop = ceil_div(axis.low - axis.reach, axis.stride), (size - 1 + axis.low) // axis.stride + 1
        return replace(axis, size=size, low=axis.low - start * axis.stride).giving(stop - start), start, stop
    start, stop = -axis.low, (outs - 1) * axis.stride + axis.reach + 1 - axis.low
    if start >= 0 and stop <= size:
        return replace(axis, size=size).giving(outs), 0, size
    return replace(axis, size=stop - start, low=0, high=0), start, stop


def _window(slabs: jax.Array, place: int, start: int, stop: int) -> jax.Array:
    """Those positions of the image for each slab, counted from its own start. A halo may span several neighbours."""
    length, parts = slabs.shape[place], []
    for distance in range(start // length, ceil_div(stop, length)):
        first, last = (min(max(each - distance * length, 0), length) for each in (start, stop))
        part = lax.slice_in_dim(slabs, first, last, axis=place)
        parts.append(_padded(part, 0, -distance, distance) if abs(distance) < len(slabs) else jnp.zeros_like(part))
    return jnp.concatenate(parts, place)


def _padded(array: jax.Array, place: int, low: int, high: int) -> jax.Array:
    config = [(low, high, 0) if axis == place % array.ndim else (0, 0, 0) for axis in range(array.ndim)]
    return lax.pad(array, jnp.zeros((), array.dtype), config) if low or high else array


def _places(cut: _Cut, kind: Pass, convolution: Convolution) -> Iterator[int | None]:
    """Where each operand of the call has the axis."""
    yield from map(cut.places.get, kind.operands)
    ndim = len(convolution.axes) + 2
    records = [(kind.result, convolution.epilogue), *((each.tensor, each.record) for each in convolution.prologues)]
    for tensor, record in records:
        yield from (place_in(each, cut.places.get(tensor), ndim) for each in (record.operands if record else ()))


def place_in(operand: Operand, place: int | None, ndim: int) -> int | None:
    """Where an operand of a record has the image's axis at this place. Both are counted from the end."""
    axes = [axis - ndim for axis in operand.varies.axes(ndim)]
    return axes.index(place) - len(axes) if place in axes else None


def pieces_of(count: int, place: int | None, array: jax.Array) -> jax.Array:
    if place is None:
        return jnp.broadcast_to(array, (count, *array.shape))
    axis = place % array.ndim
    return jnp.moveaxis(array.reshape(*array.shape[:axis], count, -1, *array.shape[axis + 1 :]), axis, 0)


def joined(place: int, sink: Sink, pieces: jax.Array) -> jax.Array:
    """A sink's result, from those of the pieces of the pixels or the channels."""
    if sink.action is not Action.STORE and place != -1:
        return merged(sink.action, pieces, (0,))
    axis = (place + sink.per_pixel) % (pieces.ndim - 1)
    return lax.collapse(jnp.moveaxis(pieces, 0, axis), axis, axis + 2)
