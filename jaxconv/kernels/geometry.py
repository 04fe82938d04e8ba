"""A pass as an implicit GEMM, in the terms that all families share.

One tensor, the source, is read through a sliding window: x in the forward pass and the weight gradient, y in
backward-data. The window's positions are pixels of the other image, the target.

    pass                      rows             columns           depth
    forward, backward-data    positions        target channels   taps x source channels
    weight gradient           taps x channels  features          positions

Strided backward-data splits x by position modulo the stride. Each of those phases is a unit-stride convolution over y
with its own subset of the taps, so no zero is multiplied.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from jaxconv.kernels.source import Config, CType
from jaxconv.problem import Axis, Pass, Problem


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def even_extents(total: int, limits: Iterable[int], multiple: int = 1) -> list[int]:
    """For each limit, the least extent that covers `total` in as few tiles as the limit would."""
    return sorted({min(total, round_up(ceil_div(total, ceil_div(total, limit)), multiple)) for limit in limits})


@dataclass(frozen=True, kw_only=True)
class Walk:
    """One spatial axis, as common/geometry.cuh takes it."""

    source: int  # Extents of the two images.
    target: int
    positions: int  # In each phase. Those beyond the target are computed and dropped.
    phases: int = 1
    step: int = 1  # Source pixels between two positions.
    taps: int = 1
    tap_step: int = 1  # Filter taps between two taps of a phase.
    tap_distance: int = 1  # Source pixels between them.
    stride: int = 1
    dilation: int = 1
    low: int = 0
    inverse: int = 0  # Of tap_distance modulo the period of the taps, for backward-data.

    @staticmethod
    def of(axis: Axis, kind: Pass) -> "Walk":
        # A stride that is never taken, or a dilation of one tap, would only stand in the way of TMA's ranges.
        dilation = axis.dilation if axis.taps > 1 else 1
        if kind is not Pass.BACKWARD_DATA:
            step = axis.stride if axis.out > 1 else 1
            return Walk(
                source=axis.size,
                target=axis.out,
                positions=axis.out,
                step=step,
                taps=axis.taps,
                tap_distance=dilation,
                stride=step,
                dilation=dilation,
                low=axis.low,
            )
        divisor = gcd(axis.stride, dilation)
        period, distance = axis.stride // divisor, dilation // divisor
        return Walk(
            source=axis.out,
            target=axis.size,
            positions=ceil_div(axis.size, axis.stride),
            phases=min(axis.stride, axis.size),
            taps=axis.taps,
            tap_step=-period,
            tap_distance=distance,
            stride=axis.stride,
            dilation=dilation,
            low=axis.low,
            inverse=pow(distance, -1, period),
        )

    @property
    def span(self) -> tuple[int, int]:
        """The lowest and the highest source pixel that position 0 reads, over all phases."""
        reach = (self.taps - 1) * self.dilation
        if self.tap_step > 0:
            return -self.low, reach - self.low
        return ceil_div(self.low - reach, self.stride), ceil_div(self.low, self.stride)


@dataclass(frozen=True, kw_only=True)
class GemmConfig(Config):
    kind: Pass
    In: CType
    rank: int
    walks: tuple[Walk, ...]
    batch: int
    groups: int
    source_channels: int
    columns: int
    positions: int


@dataclass(frozen=True)
class Gemm:
    """The sizes of one group of one instance.

    With a `stack`, that has the taps of the outermost axis, which stand among the columns. Its walk then has one.
    """

    problem: Problem
    walks: tuple[Walk, ...]
    stack: Walk | None = None

    @staticmethod
    def of(problem: Problem) -> "Gemm":
        return Gemm(problem, tuple(Walk.of(axis, problem.kind) for axis in problem.axes))

    @cached_property
    def is_weight(self) -> bool:
        return self.problem.kind is Pass.BACKWARD_WEIGHT

    @cached_property
    def source_channels(self) -> int:
        return self.problem.features if self.problem.kind is Pass.BACKWARD_DATA else self.problem.channels

    @cached_property
    def columns(self) -> int:
        return self.problem.channels if self.problem.kind is Pass.BACKWARD_DATA else self.problem.features

    @cached_property
    def positions(self) -> int:
        return self.problem.batch * prod(walk.positions for walk in self.walks)

    @property
    def stacked_taps(self) -> int:
        return self.stack.taps if self.stack else 1

    @cached_property
    def phases(self) -> int:
        return prod(walk.phases for walk in self.walks)

    @cached_property
    def heaviest_phase(self) -> float:
        """The most taps that a phase has, over their mean."""
        return prod(ceil_div(walk.taps, abs(walk.tap_step)) * walk.phases / walk.taps for walk in self.walks)

    @property
    def rows(self) -> int:
        return self.problem.taps * self.source_channels if self.is_weight else self.positions

    @property
    def depth(self) -> int:
        """The mean over the phases."""
        return self.positions if self.is_weight else ceil_div(self.problem.taps * self.source_channels, self.phases)

    def config(self, dtype: str | None = None) -> GemmConfig:
        """`dtype` is what the kernel multiplies, if that is not the operands' own type."""
        problem, multiplied = self.problem, CType[dtype or self.problem.dtype]
        return GemmConfig.of(
            self, kind=problem.kind, In=multiplied, rank=len(self.walks), batch=problem.batch, groups=problem.groups
        )


def is_flat(gemm: Gemm) -> bool:
    """Whether the source is a plain matrix, as in a 1x1 layer without stride or padding."""
    return all(w.taps == w.phases == w.step == 1 and w.low == 0 and w.source == w.positions for w in gemm.walks)


def index_type(gemm: Gemm) -> CType:
    """32 bits if they hold every offset in one instance, those of the padding and of the tiles' tails too."""
    problem, tail = gemm.problem, 512
    padded = prod(axis.size + abs(axis.low) + abs(axis.high) + axis.reach + axis.stride for axis in problem.axes)
    pixels = (problem.batch + 1 + ceil_div(tail * problem.batch, gemm.positions)) * padded
    widest = problem.groups * max(problem.channels, problem.features)
    return CType.int32 if max(pixels * widest, 2 * problem.elements("w") + tail * widest) < 2**31 else CType.int64
