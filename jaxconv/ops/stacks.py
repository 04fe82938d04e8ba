"""Lets a custom call in a loop read and write its slices of stacks in place, and makes stacks that nothing fills."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxconv.gpu import Gpu
from jaxconv.kernels.source import Slicing, on_slices
from jaxconv.ops.custom_call import call_launches
from jaxconv.ops.widths import lowered
from jaxconv.plan import MAX_BUFFERS, Buffer, Contents, Launch
from jaxconv.problem import ITEMSIZE, Pass

_MOST_UNFILLED = MAX_BUFFERS - 3  # Beside two operands and the workspace.


class OnStacks:
    """A call in a loop of this `length`. Its `parameters` are those of its equation, which has `count` operands.

    On stacks it has further operands: the slice's index for each instance, and each stack that it writes.
    """

    def __init__(self, parameters: dict[str, Any], count: int, length: int) -> None:
        self._given, self._count, self._length = parameters, count, length
        self._plan, self.instances = parameters["plan"], parameters["leading"]
        self.room = MAX_BUFFERS - count - max(2, len(parameters["results"]))  # For further operands.

    def can_read(self, operand: int) -> bool:
        return self.room > 0 and self._can_slice(operand)

    def can_write(self, result: int) -> bool:
        return self._can_slice(self._count + result)

    def parameters(self, read: Collection[int], written: dict[int, Any]) -> dict[str, Any]:
        """For stacks in the place of the operands `read`. `written` has the type of the stack of some results."""
        count, contents = self._count, self._plan.buffers
        stacked = {*read, *(count + each for each in written)}
        sizes = {self._buffer(each): self._bytes(each) for each in sorted(stacked)}
        whole = [e._replace(elements=e.elements * self._length ** (at in stacked)) for at, e in enumerate(contents)]
        added = [Contents("int32", 1), *(whole[count + each] for each in written)]
        slicing = Slicing(self._buffer(count - 1, at_least=Buffer.WORKSPACE) + 1, len(added))
        launches = tuple(self._sliced(each, slicing, sizes) for each in self._plan.launches)
        results = [*self._given["results"]]
        for place, stack in written.items():
            results[place] = stack.shape, stack.dtype.name
        aliases = [pair for pair in self._given["aliases"] if pair[0] not in read and pair[1] not in written]
        return self._given | {
            "plan": self._plan._replace(launches=launches, buffers=(*whole[:count], *added, *whole[count:])),
            "results": tuple(results),
            "aliases": (*aliases, *enumerate(written, count + 1)),
            "leading": (),
        }

    def _buffer(self, at: int, at_least: int = 0) -> int:
        """The kernels' number for an operand or, from `count` on, a result. ffi/buffers.cc has the same rule."""
        if at < self._count:
            return max(at_least, at if at < 2 else at + 2)
        return at - self._count + Buffer.RESULT if at < self._count + 2 else at

    def _bytes(self, at: int) -> int:
        dtype, elements = self._plan.buffers[at]
        return elements * ITEMSIZE.get(dtype, 0)

    def _can_slice(self, at: int) -> bool:
        """Each slice must be aligned as a buffer is. Its maps must end where it does, within 32-bit coordinates."""
        size, slices = self._bytes(at), self._length * prod(self.instances)
        maps = (each for launch in self._plan.launches for each in launch.maps if each.buffer == self._buffer(at))
        fits = all(each.extents[-1] * each.strides[-1] == size and each.extents[-1] * slices < 2**30 for each in maps)
        return fits and size > 0 and size % 16 == 0 and slices < 2**30

    def _sliced(self, launch: Launch, slicing: Slicing, sizes: dict[int, int]) -> Launch:
        extents = {index: each.extents[-1] for index, each in enumerate(launch.maps) if each.buffer in sizes}
        maps = (
            replace(
                each,
                buffer=each.buffer + slicing.added * (each.buffer >= slicing.index),
                extents=(*each.extents[:-1], each.extents[-1] * self._length ** (index in extents)),
            )
            for index, each in enumerate(launch.maps)
        )
        # No kernel reads the operand that a written stack is, so its result may be the same memory.
        in_place = (*launch.in_place, *range(slicing.index + 1, slicing.index + slicing.added))
        source = on_slices(launch.source, slicing, sizes, extents)
        return replace(launch, source=source, maps=tuple(maps), in_place=in_place)


def unfilled(types: Sequence[Any], after: jax.Array, gpu: Gpu) -> list[jax.Array]:
    """Arrays that hold whatever their memory did. They come from calls that launch nothing.

    Each reads `after`, or the one before. XLA would merge equal calls, or move one out of a loop, and then copy.
    """
    found: list[jax.Array] = []
    for first in range(0, len(types), _MOST_UNFILLED):
        found += _UNFILLED.bind(found[-1] if found else after, types=(*types[first:][:_MOST_UNFILLED],), gpu=gpu)
    return found


def _lower_unfilled(ctx: mlir.LoweringRuleContext, value: Any, *, types: Sequence[Any], gpu: Gpu) -> Any:
    def call(after: jax.Array) -> list[jax.Array]:
        expected, results = [Contents(after.dtype.name, after.size)] * 2, [(e.shape, e.dtype.name) for e in types]
        return call_launches([], Pass.FORWARD, gpu, expected, [after] * 2, results)

    return lowered(call, ctx, [value])


_UNFILLED = Primitive("jaxconv_unfilled")  # Its results have the very types that it is given, in a shard_map too.
_UNFILLED.multiple_results = True
_UNFILLED.def_abstract_eval(lambda _, *, types, gpu: types)
mlir.register_lowering(_UNFILLED, _lower_unfilled)
