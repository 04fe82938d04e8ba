"""How to run a problem: plain data that the launcher in ffi/ carries out."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

MAX_GRID = 2**31 - 1
MAX_BUFFERS, MAX_MAPS = 32, 12  # kernels/common/parameter.cuh has room for so many.


class Buffer(IntEnum):
    """The buffers that every call has. The epilogue's operands follow them, and then its further results."""

    FIRST = 0
    SECOND = 1
    RESULT = 2
    WORKSPACE = 3


class Element(IntEnum):
    """The driver's CUtensorMapDataType."""

    UINT8 = 0
    FLOAT16 = 6
    FLOAT32 = 7
    BFLOAT16 = 9
    TFLOAT32 = 11


@dataclass(frozen=True)
class TensorMap:
    """A TMA tensor map, innermost dimension first. The launcher multiplies the last extent by the instances.

    `strides` are in bytes and start at the second dimension. A map with corners (`lower`, `upper`) is an im2col map,
    whose box is (channels, pixels) and whose `steps` are its traversal strides.
    """

    buffer: int
    element: Element
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle_bytes: int
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()


@dataclass(frozen=True)
class Launch:
    """One kernel. Its grid is `blocks` for each instance, up to `max_blocks` in all.

    It has read any part of the buffers `in_place` before it stores that part of a result, so a result may be one.
    If it `starts_early`, it may begin while the launch before it still runs, and waits for that itself.
    """

    name: str
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    max_blocks: int = MAX_GRID
    cluster: int = 1
    maps: tuple[TensorMap, ...] = ()
    in_place: tuple[int, ...] = ()
    starts_early: bool = False


class Contents(NamedTuple):
    """What the kernels expect in one of a call's buffers, for each instance."""

    dtype: str
    elements: int


@dataclass(frozen=True)
class Rewrite:
    """One of the ways in jaxconv/rewrites/, by its name, and that way's free choice."""

    way: str
    number: int


@dataclass(frozen=True)
class Plan:
    """`workspace_bytes` is for one instance. `tile` describes the family's `tiling` to people.

    A plan `by_example` runs each example as an instance, so that no tile spans two of them. With `rewrites`, the
    launches are those of another problem, and the cost includes XLA's copies to it and back.

    With `swapped_shape`, the kernels want w viewed in that shape and then its last two axes swapped. It may differ from
    the shape in the caller's problem, because the planner can merge an axis with the channels.
    """

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    swapped_shape: tuple[int, ...] = ()
    family: str = ""
    tile: str = ""
    cost_us: float = 0.0
    tiling: Hashable = None
    by_example: bool = False
    rewrites: tuple[Rewrite, ...] = ()
    is_tuned: bool = field(default=False, compare=False)


class UnservedError(Exception):
    """Says why a family, or every family, cannot run a problem."""


def require(holds: object, reason: str) -> None:
    if not holds:
        raise UnservedError(reason)
