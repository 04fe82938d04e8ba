"""Where a sweep finds an operand or puts a result that lacks the shape of its own array, as plain data."""

from dataclasses import dataclass
from enum import StrEnum
from math import prod


@dataclass(frozen=True)
class Stretch:
    """Position i along an axis of the sweep is `start + i // repeats * step`, on an axis of this `size`."""

    size: int
    start: int = 0
    step: int = 1
    repeats: int = 1


@dataclass(frozen=True)
class Joint:
    """A concatenation along an `axis` after the batch, of pieces of these `sizes`.

    Each is the operand with that index, which no node reads, or else the values of the store.
    """

    axis: int
    operands: tuple[int | None, ...]
    sizes: tuple[int, ...]

    def stretches(self, piece: int, shape: tuple[int, ...]) -> tuple[Stretch, ...]:
        """Where a piece lies in the whole, whose other axes are those of this shape."""
        own = Stretch(sum(self.sizes), sum(self.sizes[:piece]))
        return tuple(own if axis == self.axis else Stretch(size) for axis, size in enumerate(shape) if axis)


@dataclass(frozen=True)
class Window:
    """Along one axis, `count` windows of so many `taps`, a `stride` apart. The first starts `low` ahead of the axis.

    With one tap, the positions `before` and `after` the axis may repeat the pixels that have these indices.
    """

    count: int
    taps: int = 1
    stride: int = 1
    low: int = 0
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()

    @property
    def covers(self) -> int:
        """The most windows that hold one position."""
        return -(-self.taps // self.stride)

    def high(self, size: int) -> int:
        """How far the last window reaches past an axis of this size."""
        return (self.count - 1) * self.stride + self.taps - self.low - size


class Pick(StrEnum):
    """A window's extreme, or its *choice*: an int8 that says where the extreme lies. The first of a tie wins."""

    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    ARGMAX = "argmax"
    ARGMIN = "argmin"

    @property
    def is_choice(self) -> bool:
        return self in (Pick.ARGMAX, Pick.ARGMIN)

    @property
    def is_largest(self) -> bool:
        return self in (Pick.MAXIMUM, Pick.ARGMAX)


@dataclass(frozen=True)
class Pooling:
    """Past the ends lie zeros if it `has_zeros`, and else the infinity that loses. With one tap, that is padding."""

    pick: Pick
    windows: tuple[Window, ...]
    has_zeros: bool = False

    @property
    def taps(self) -> int:
        return prod(each.taps for each in self.windows)
