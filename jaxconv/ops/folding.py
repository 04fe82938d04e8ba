"""Folds vmapped axes and shards into a problem's own axes and back, so that any nesting of them is one custom call.

On several devices every axis of the batch is cut into as many parts as could be shards, and those parts become
instances with copies of the filter. XLA then has only to partition the leading axes of each buffer, and a shard's copy
is the filter itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, prod

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv.ops.convolution import BATCH, CHANNELS, FEATURES, INSTANCES, Convolution, Shaped
from jaxconv.ops.epilogue import Addends, Outputs, merge_statistics
from jaxconv.problem import Pass


class Folding:
    """The folded tensors have the axes of `leading`, whose product is the problem's instances, ahead of their own."""

    def __init__(
        self, kind: Pass, convolution: Convolution, operands: Sequence[Shaped], out_dtype: np.dtype, devices: int = 1
    ) -> None:
        self.convolution, self.out_dtype, self.devices = convolution, out_dtype, devices
        self.result_shape = convolution.result_shape(kind, operands, out_dtype)
        sizes = list(zip(convolution.mapped, convolution.mapped_sizes(kind, operands), strict=True))
        self.instances = tuple(size for carriers, size in sizes if carriers == INSTANCES)
        batches = [size for carriers, size in sizes if carriers == BATCH]
        batches.append(convolution.unmapped_problem(kind, operands, out_dtype).batch)
        self.parts = tuple(gcd(size, devices) if isinstance(size, int) else 1 for size in batches)
        self.leading = (*self.instances, *(count for count in self.parts if count > 1))

        whole, parts = convolution.problem(kind, operands, out_dtype), prod(self.parts)
        self.problem = replace(whole, instances=whole.instances * parts, batch=whole.batch // parts)
        if kind is Pass.BACKWARD_WEIGHT and parts > 1:
            self.problem = replace(self.problem, out_dtype=whole.sum_dtype, rounded_later=out_dtype.itemsize < 4)
        # What one device has is known only after partitioning. This is so if the leading axes are all that is sharded.
        self.local_problem = self.problem
        if devices > 1 and isinstance(whole.instances, int):
            self.local_problem = replace(self.problem, instances=max(1, self.problem.instances // devices))

    def fold(self, first: jax.Array, second: jax.Array, addends: Addends) -> tuple[jax.Array, jax.Array, Addends]:
        kind, dtype = self.problem.kind, self.problem.dtype
        return (
            self._folded(kind.operands[0], first.astype(dtype)),
            self._folded(kind.operands[1], second.astype(dtype)),
            Addends(
                None if addends.bias is None else self._for_each_part(addends.bias, addends.bias.shape[-1:]),
                None if addends.residual is None else self._folded(kind.result, addends.residual),
            ),
        )

    def unfold(self, outputs: Outputs) -> Outputs:
        tensor, part_axes = self.problem.kind.result, tuple(range(len(self.instances), len(self.leading)))
        split, order = self._arrangement(tensor, self.result_shape)

        def unfolded(array: jax.Array) -> jax.Array:
            if tensor == "w" and part_axes:
                array = array.sum(part_axes).astype(self.out_dtype)
            return (
                array.reshape([split[axis] for axis in order]).transpose(np.argsort(order)).reshape(self.result_shape)
            )

        result, kept, statistics = outputs
        if statistics is not None and part_axes:
            statistics = merge_statistics(statistics, part_axes)
        return Outputs(unfolded(result), jax.tree.map(unfolded, kept), statistics)

    def _folded(self, tensor: str, array: jax.Array) -> jax.Array:
        split, order = self._arrangement(tensor, array.shape)
        moved, own = array.reshape(split).transpose(order), self.problem.shape(tensor)
        return self._for_each_part(moved, own) if tensor == "w" else moved.reshape(*self.leading, *own)

    def _for_each_part(self, array: jax.Array, own: tuple[int, ...]) -> jax.Array:
        return jnp.broadcast_to(
            array.reshape(*self.instances, *(1 for count in self.parts if count > 1), *own), (*self.leading, *own)
        )

    def _arrangement(self, tensor: str, shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
        """The shape with parts and groups split off, and the order that puts each axis ahead of the one it joins."""
        convolution, parts = self.convolution, iter(self.parts)
        taps = ["space"] * len(convolution.axes)
        roles = [convolution.mapped[index] for index in convolution.carried(tensor)]
        roles += [*taps, CHANNELS] if tensor == "w" else [BATCH, *taps]
        split: list[tuple[str, int]] = []
        for role, size in zip(roles, shape[:-1], strict=True):
            split += [("part", count := next(parts)), (role, size // count)] if role == BATCH else [(role, size)]
        split += [
            ("group", convolution.groups),
            (CHANNELS if tensor == "x" else FEATURES, shape[-1] // convolution.groups),
        ]
        ranks = [
            INSTANCES,
            "part",
            BATCH,
            "space",
            *((CHANNELS, "group") if tensor == "w" else ("group", CHANNELS)),
            FEATURES,
        ]
        return [size for _, size in split], sorted(range(len(split)), key=lambda axis: ranks.index(split[axis][0]))


def swap_filter(w: jax.Array, groups: int) -> jax.Array:
    """Turns [..., channels, groups * features] into [..., features, groups * channels]."""
    *outer, channels, all_features = w.shape
    swapped = w.reshape(*outer, channels, groups, all_features // groups).swapaxes(-1, -3)
    return swapped.reshape(*outer, all_features // groups, groups * channels)
