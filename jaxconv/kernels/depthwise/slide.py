"""How a thread's two windows slide along one axis."""

from dataclasses import dataclass
from functools import cache

from jaxconv.kernels.geometry import ceil_div
from jaxconv.problem import Axis, Pass


@dataclass(frozen=True, kw_only=True)
class Side:
    """A window of `count` places, `spacing` pixels apart, on an image. Its origin runs from `least` to `most`."""

    extent: int
    count: int
    spacing: int
    least: int
    most: int

    @property
    def touched(self) -> list[int]:
        """The places that are inside the image for some origin."""
        return [i for i in range(self.count) if -self.most <= i * self.spacing < self.extent - self.least]

    @property
    def checked(self) -> int:
        """How many of those are outside it for another."""
        return sum(not -self.least <= i * self.spacing < self.extent - self.most for i in self.touched)


@dataclass(frozen=True, kw_only=True)
class Slide:
    """At stride 1 the places are a dilation apart, so that a tile's windows overlap. Then `dilation` here is 1."""

    held: Side
    streamed: Side
    taps: int
    chunk: int  # The taps in registers at once.
    tiles: int
    stride: int
    dilation: int
    start: int  # The streamed origin of the first tile and chunk.
    shift: int  # In backward-data, held place = streamed place * stride + tap * dilation - shift.


@cache
def slide(axis: Axis, kind: Pass, count: int, chunk: int) -> tuple[Slide, int] | None:
    """The slide with `count` held places and its products in a tile, or None if they would differ between tiles."""
    stride, backward = axis.stride, kind is Pass.BACKWARD_DATA
    spacing = axis.dilation if stride == 1 and chunk > 1 else 1
    dilation, extent = axis.dilation // spacing, axis.size if backward else axis.out
    blocks, residues = ceil_div(extent, count * spacing), spacing if extent > spacing else extent
    tiles = (blocks - 1) * spacing + residues
    last_origin, skipped = (blocks - 1) * count * spacing + residues - 1, (axis.taps - chunk) * axis.dilation
    reach = (chunk - 1) * dilation
    if backward:
        if (tiles > 1 and count % stride) or (chunk < axis.taps and chunk * axis.dilation % stride):
            return None
        start = ceil_div(axis.low - reach * spacing, stride)
        shift = (axis.low - start * stride) // spacing
        places = max(1, (count - 1 + shift) // stride + 1)
        streamed = Side(
            extent=axis.out,
            count=places,
            spacing=spacing,
            least=start - skipped // stride,
            most=start + last_origin // stride,
        )
    else:
        start, shift, places = -axis.low, 0, (count - 1) * stride + reach + 1
        streamed = Side(
            extent=axis.size, count=places, spacing=spacing, least=start, most=start + last_origin * stride + skipped
        )
    if places > 128:
        return None
    if backward:
        products = sum(0 <= p * stride + r * dilation - shift < count for p in streamed.touched for r in range(chunk))
    else:
        touched = set(streamed.touched)
        products = sum(o * stride + r * dilation in touched for o in range(count) for r in range(chunk))
    found = Slide(
        held=Side(extent=extent, count=count, spacing=spacing, least=0, most=last_origin),
        streamed=streamed,
        taps=axis.taps,
        chunk=chunk,
        tiles=tiles,
        stride=stride,
        dilation=dilation,
        start=start,
        shift=shift,
    )
    return found, products
