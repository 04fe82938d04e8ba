"""The tensor maps of the Hopper kernels, and the limits that TMA sets on a problem."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul

from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import buffers
from jaxconv.kernels.geometry import Gemm, Walk
from jaxconv.kernels.tma.layout import Layout, Slab, has_k_major_filter, is_dense, is_flat
from jaxconv.plan import Buffer, Element, TensorMap, UnservedError
from jaxconv.problem import ITEMSIZE

# TMA rounds f32 to TF32 as it loads, where wgmma would truncate.
_LOADED = {"bfloat16": Element.BFLOAT16, "float16": Element.FLOAT16, "float32": Element.TFLOAT32}
_STORED = _LOADED | {"float32": Element.FLOAT32}

# The bits of each corner and each tap offset of an im2col map, by the number of spatial axes.
_CORNER_BITS = {1: 16, 2: 8, 3: 5}


def check_addressable(gemm: Gemm, gpu: Gpu) -> None:
    """Raises UnservedError unless TMA and wgmma can take the problem."""
    problem = gemm.problem
    if gpu.capability != 90:
        raise UnservedError("it needs a Hopper GPU")
    if problem.dtype not in _LOADED or problem.out_dtype not in _STORED:
        raise UnservedError("wgmma has no float64")
    narrowest = min(ITEMSIZE[problem.dtype], ITEMSIZE[problem.out_dtype])
    if problem.channels * narrowest % 16 or problem.features * narrowest % 16:
        raise UnservedError("TMA needs the channels of a group in multiples of 16 bytes")
    pixels = problem.batch * prod(max(w.source, w.target, w.positions * w.phases) for w in gemm.walks)
    if max(pixels, problem.instances * problem.batch) >= 2**30 or max(map(problem.elements, "xwy")) >= 2**38:
        raise UnservedError("TMA's coordinates are 32-bit, and its strides 40-bit")
    limit = 2 ** (_CORNER_BITS[len(gemm.walks)] - 1)
    for walk in gemm.walks:
        lowest, highest = walk.span
        corners = (*_corners(walk), walk.positions - walk.target if gemm.is_weight else 0)
        if walk.step > 8 or highest - lowest >= 2 * limit or not all(-limit <= corner < limit for corner in corners):
            raise UnservedError("a stride, a dilation or a padding is beyond the range of TMA's im2col mode")


def tensor_maps(layout: Layout) -> tuple[TensorMap, ...]:
    """The maps of the row operand, of the column operand and, unless they are scattered, of the results."""
    gemm, problem = layout.gemm, layout.gemm.problem
    source = _image(layout, Buffer.FIRST, layout.row_slab, gemm.source_channels, is_flat(gemm), gemm.walks)
    if gemm.is_weight:
        walks = [Walk(w.target, w.target, w.positions, 1, 1, 1, 1, 1, 1, 1, 0, 0) for w in gemm.walks]
        second = _image(layout, Buffer.SECOND, layout.column_slab, gemm.columns, is_dense(gemm), walks)
        rows, box_rows = [problem.channels, problem.taps], min(layout.tiling.width, layout.patch_rows)
    else:
        inner, outer = (gemm.source_channels, gemm.columns)[:: 1 if has_k_major_filter(gemm) else -1]
        second = _loaded_matrix(
            layout, Buffer.SECOND, layout.column_slab, [inner, problem.groups, outer, problem.taps, 1]
        )
        rows, box_rows = [gemm.positions], layout.patch_rows
    if layout.scatters:
        return source, second
    kept, dtype = buffers(problem.epilogue)["kept"], layout.stored_dtype
    written = [Buffer.WORKSPACE] if layout.splits > 1 else [Buffer.RESULT, kept] if kept else [Buffer.RESULT]
    extents = [gemm.columns, problem.groups, *rows, layout.splits]
    box = (layout.patch_row_bytes, box_rows)
    return source, second, *(_matrix(buffer, _STORED[dtype], ITEMSIZE[dtype], extents, *box) for buffer in written)


def _corners(walk: Walk) -> tuple[int, int]:
    """The bounding box holds exactly the positions. Its upper corner counts from the last pixel."""
    lower = walk.span[0]
    return lower, lower + (walk.positions - 1) * walk.step - (walk.source - 1)


def _strides(extents: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * count for count in accumulate(extents[:-1], mul))


def _matrix(buffer: int, element: Element, itemsize: int, extents: list[int], row_bytes: int, rows: int) -> TensorMap:
    """A tiled map over (channels, groups, rows, ...). With the groups apart, a box never crosses into the next one."""
    box = (row_bytes // itemsize, 1, rows, 1, 1)[: len(extents)]
    return TensorMap(buffer, element, tuple(extents), _strides(extents, itemsize), box, (1,) * len(extents), row_bytes)


def _loaded_matrix(layout: Layout, buffer: Buffer, slab: Slab, extents: list[int]) -> TensorMap:
    element, itemsize, row_bytes = _loading(layout, slab)
    return _matrix(buffer, element, itemsize, extents, row_bytes, slab.box_rows)


def _loading(layout: Layout, slab: Slab) -> tuple[Element, int, int]:
    """The type of a slab's elements in memory, their size, and the bytes in a row of its boxes."""
    dtype = layout.gemm.problem.dtype
    return (
        (_LOADED if layout.parts == 1 else _STORED)[dtype],
        ITEMSIZE[dtype],
        min(128, layout.raw_scale * slab.row_bytes),
    )


def _image(layout: Layout, buffer: Buffer, slab: Slab, channels: int, flat: bool, walks: Sequence[Walk]) -> TensorMap:
    problem = layout.gemm.problem
    if flat:
        return _loaded_matrix(layout, buffer, slab, [channels, problem.groups, layout.gemm.positions, 1])
    element, itemsize, row_bytes = _loading(layout, slab)
    inner_first = walks[::-1]
    extents = (problem.groups * channels, *(walk.source for walk in inner_first), problem.batch)
    lower, upper = zip(*map(_corners, inner_first), strict=True)
    return TensorMap(
        buffer,
        element,
        extents,
        _strides(extents, itemsize),
        box=(row_bytes // itemsize, slab.box_rows),
        steps=(1, *(walk.step for walk in inner_first), 1),
        swizzle_bytes=row_bytes,
        lower=lower,
        upper=upper,
    )
