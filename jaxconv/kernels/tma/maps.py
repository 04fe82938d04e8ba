"""The tensor maps of the Hopper kernels, and the limits that TMA sets on a problem."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from jaxconv.epilogue import Varies
from jaxconv.gpu import Gpu
from jaxconv.kernels.epilogue import operand_buffer, sink_buffer
from jaxconv.kernels.geometry import Gemm, Walk, is_flat
from jaxconv.kernels.prologue import check_stored, image_buffers
from jaxconv.kernels.tma.layout import CORNER_BITS, Layout, has_k_major_filter, is_dense, parts
from jaxconv.plan import Buffer, Element, TensorMap, UnservedError, require
from jaxconv.problem import FP8, ITEMSIZE

_MOST_IMAGES = 3
_ELEMENTS = {
    "bool": Element.UINT8,
    **dict.fromkeys(("int8", *FP8), Element.UINT8),
    "bfloat16": Element.BFLOAT16,
    "float16": Element.FLOAT16,
    "float32": Element.FLOAT32,
    "int32": Element.FLOAT32,  # Only stores have it, and they move the bits as they are.
}


class Box(NamedTuple):
    """What one copy moves: `rows` rows of `row_bytes`, which is also the span of their swizzle."""

    element: Element
    itemsize: int
    row_bytes: int
    rows: int


def check_addressable(gemm: Gemm, gpu: Gpu) -> None:
    """Raises UnservedError unless TMA and wgmma can take the problem."""
    problem = gemm.problem
    if gpu.capability != 90:
        raise UnservedError("it needs a Hopper GPU")
    if problem.sum_dtype == "float64":
        raise UnservedError("wgmma has no float64")
    if problem.dtype == "int8" and (problem.prologues or problem.finish.varying(Varies.BORDER)):
        raise UnservedError("int8 takes no prologue and no border")
    if problem.dtype in FP8 and (gemm.is_weight or problem.exact or problem.prologues or problem.fillers):
        raise UnservedError("fp8 has no weight gradient, no highest precision, no prologue and no added zeros")
    narrowest = min(ITEMSIZE[problem.dtype], ITEMSIZE[problem.out_dtype])
    if problem.channels * narrowest % 16 or problem.features * narrowest % 16:
        raise UnservedError("TMA needs the channels of a group in multiples of 16 bytes")
    pixels = problem.batch * prod(max(w.source, w.target, w.positions * w.phases) for w in gemm.walks)
    if max(pixels, problem.instances * problem.batch) >= 2**30 or max(map(problem.elements, "xwy")) >= 2**38:
        raise UnservedError("TMA's coordinates are 32-bit, and its strides 40-bit")
    images = [each.dtype for prologue in problem.prologues for each in prologue.record.varying(Varies.ALL)]
    if problem.prologues and (parts(gemm) > 1 or len(images) > _MOST_IMAGES or set(images) - {problem.dtype}):
        raise UnservedError(f"a prologue needs whole operands, and up to {_MOST_IMAGES} further images of their type")
    is_matrix = (
        is_flat(gemm) and is_dense(gemm) and parts(gemm) == 1 and not (problem.pieces or ITEMSIZE[problem.dtype] == 1)
    )
    require(is_matrix or not problem.finish.gradient, "only a plain 1x1 layer gives both gradients")
    check_stored(gemm)
    limit = 2 ** (CORNER_BITS[len(gemm.walks)] - 1)
    for walk in (*gemm.walks, *[gemm.stack] * gemm.is_weight) if gemm.stack else gemm.walks:
        lowest, highest = walk.span
        corners = (*_corners(walk), walk.positions - walk.target if gemm.is_weight else 0)
        if walk.step > 8 or highest - lowest >= 2 * limit or not all(-limit <= corner < limit for corner in corners):
            raise UnservedError("a stride, a dilation or a padding is beyond the range of TMA's im2col mode")


def tensor_maps(layout: Layout) -> tuple[TensorMap, ...]:
    """Those of the two operands, the epilogue's fetched ones, the stores unless they scatter, and further images."""
    gemm, problem, epilogue = layout.gemm, layout.gemm.problem, layout.epilogue
    source_box, second_box = _slab_box(layout, 0), _slab_box(layout, 1)
    widths = problem.pieces or [gemm.source_channels]
    buffers = [Buffer.FIRST, *map(operand_buffer, range(len(problem.further), problem.further_count))]
    source, *pieces = (
        _image(gemm, buffer, source_box, width, is_flat(gemm), gemm.walks)
        for buffer, width in zip(buffers, widths, strict=True)
    )
    if gemm.is_weight:
        second = _target(gemm, Buffer.SECOND, second_box)
        rows, box_rows = [problem.channels, problem.taps], min(layout.tiling.width, layout.subtile_rows)
    else:
        inner, outer = (gemm.source_channels, gemm.columns)[:: 1 if has_k_major_filter(gemm) else -1]
        second = _matrix(Buffer.SECOND, second_box, [inner, problem.groups, outer, problem.taps, 1])
        rows, box_rows = [gemm.positions], layout.subtile_rows

    def subtile_box(dtype: str) -> Box:
        return Box(_ELEMENTS[dtype], ITEMSIZE[dtype], min(128, layout.subtile_columns * ITEMSIZE[dtype]), box_rows)

    fetched = [_target(gemm, operand_buffer(i), subtile_box(epilogue.operands[i].dtype)) for i in layout.fetched]
    extents = [gemm.columns, problem.groups, *rows, layout.splits]
    stored = [
        _matrix(sink_buffer(problem, i, layout.splits), subtile_box(str(epilogue.sinks[i].dtype)), extents)
        for i in ([] if layout.scatters else layout.staged)
    ]
    images = [replace(own, buffer=each) for i, own in enumerate((source, second)) for each in image_buffers(problem, i)]
    return source, second, *fetched, *stored, *images, *pieces


def _corners(walk: Walk) -> tuple[int, int]:
    """The bounding box holds exactly the positions. Its upper corner counts from the last pixel."""
    lower = walk.span[0]
    return lower, lower + (walk.positions - 1) * walk.step - (walk.source - 1)


def _strides(extents: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * count for count in accumulate(extents[:-1], mul))


def _slab_box(layout: Layout, index: int) -> Box:
    """TMA rounds float32 to TF32 as it loads, where wgmma would truncate. A prologue rounds its own result."""
    dtype, slab = layout.gemm.problem.dtype, (layout.row_slab, layout.column_slab)[index]
    rounds = dtype == "float32" and layout.parts == 1 and not layout.loads[index].record
    element = Element.TFLOAT32 if rounds else _ELEMENTS[dtype]
    return Box(element, ITEMSIZE[dtype], row_bytes=min(128, layout.raw_scale * slab.row_bytes), rows=slab.box_rows)


def _matrix(buffer: int, box: Box, extents: list[int]) -> TensorMap:
    """A tiled map over (channels, groups, rows, ...). With the groups apart, a box never crosses into the next one."""
    return TensorMap(
        buffer=buffer,
        element=box.element,
        extents=tuple(extents),
        strides=_strides(extents, box.itemsize),
        box=(box.row_bytes // box.itemsize, 1, box.rows, 1, 1)[: len(extents)],
        steps=(1,) * len(extents),
        swizzle_bytes=box.row_bytes,
    )


def _target(gemm: Gemm, buffer: int, box: Box) -> TensorMap:
    """A tensor of the target's shape, in the order of one phase's positions."""
    walks = [Walk(source=w.target, target=w.target, positions=w.positions, step=w.phases) for w in gemm.walks]
    walks[:1] = [gemm.stack] if gemm.stack and gemm.is_weight else walks[:1]
    return _image(gemm, buffer, box, gemm.columns, is_dense(gemm), walks)


def _image(gemm: Gemm, buffer: int, box: Box, channels: int, flat: bool, walks: Sequence[Walk]) -> TensorMap:
    problem = gemm.problem
    if flat:
        return _matrix(buffer, box, [channels, problem.groups, gemm.positions, 1])
    inner_first = walks[::-1]
    extents = (problem.groups * channels, *(walk.source for walk in inner_first), problem.batch)
    lower, upper = zip(*map(_corners, inner_first), strict=True)
    return TensorMap(
        buffer=buffer,
        element=box.element,
        extents=extents,
        strides=_strides(extents, box.itemsize),
        box=(box.row_bytes // box.itemsize, box.rows),
        steps=(1, *(walk.step for walk in inner_first), 1),
        swizzle_bytes=box.row_bytes,
        lower=lower,
        upper=upper,
    )
