"""What the families on common/gather.cuh share: the widths of their loads, and their kernels' config."""

from dataclasses import dataclass
from itertools import accumulate
from math import gcd
from typing import NamedTuple

from jaxconv.kernels.epilogue import EpilogueConfig, epilogue_config, operand_buffer
from jaxconv.kernels.geometry import Gemm, GemmConfig, ceil_div, index_type, round_up
from jaxconv.kernels.mending import MendingConfig, mending_config
from jaxconv.kernels.source import Config, CType
from jaxconv.problem import ITEMSIZE, Pass


@dataclass(frozen=True, kw_only=True)
class GatherConfig(Config):
    gemm: GemmConfig
    epilogue: EpilogueConfig
    mending: MendingConfig
    Index: CType
    SecondIn: CType
    rows: int
    first_elements: int
    second_elements: int
    tile_rows: int
    tile_columns: int
    tile_depth: int
    first_vector: int
    second_vector: int
    blocks: int
    shared_taps: int
    patch_positions: int
    patch_start: int
    pieces: int
    piece_buffer: int
    piece_starts: tuple[int, ...]


def sharing_taps(gemm: Gemm) -> int:
    """How many taps of the last axis could share a patch. Each row of the source must start within the patch."""
    last = gemm.walks[-1]
    low, high = last.span
    return last.taps if last.stride == 1 and high >= 0 and last.positions - 1 + low <= last.source else 1


class GemmTile(NamedTuple):
    gemm: Gemm
    rows: int
    columns: int
    depth: int
    shared_taps: int = 1

    @property
    def tiles(self) -> int:
        """The tiles in one instance."""
        gemm = self.gemm
        return gemm.problem.groups * gemm.phases * ceil_div(gemm.rows, self.rows) * ceil_div(gemm.columns, self.columns)

    @property
    def partials(self) -> int:
        return self.gemm.phases * ceil_div(self.gemm.rows, self.rows)

    @property
    def steps(self) -> int:
        return ceil_div(self.gemm.depth, self.depth * self.second_tiles)

    @property
    def second_tiles(self) -> int:
        """Those of the second operand in one step."""
        return 1 if self.gemm.is_weight else self.shared_taps

    @property
    def patch_positions(self) -> int:
        """Those of the source that a step loads. Its rows may be longer than the target's."""
        last, own = self.gemm.walks[-1], self.depth if self.gemm.is_weight else self.rows
        if self.shared_taps == 1:
            return own
        skipped = max(0, last.source - last.positions) * ceil_div(own - 1, last.positions)
        return round_up(own + (last.taps - 1) * last.tap_distance + skipped, 8)

    @property
    def patch_channels(self) -> int:
        return self.rows // self.shared_taps if self.gemm.is_weight else self.depth

    @property
    def elements(self) -> tuple[int, int]:
        """Of each operand, in one step."""
        return self.patch_positions * self.patch_channels, self.second_tiles * self.depth * self.columns

    @property
    def vectors(self) -> tuple[int, int]:
        """The elements in one load of each operand: as many as its channels and the tile allow."""
        gemm, most = self.gemm, 16 // ITEMSIZE[self.gemm.problem.dtype]
        first = gcd(gemm.source_channels, self.patch_channels, most, *gemm.problem.pieces)
        along_depth = gemm.problem.kind is Pass.BACKWARD_DATA or gemm.problem.dtype == "int8"
        second = first if along_depth else gcd(gemm.columns, self.columns)
        return first, gcd(second, 16 // ITEMSIZE[gemm.problem.filter_dtype])

    @property
    def loads(self) -> float:
        """In one step."""
        return sum(elements / vector for elements, vector in zip(self.elements, self.vectors, strict=True))

    def config(self, splits: int) -> GatherConfig:
        problem = self.gemm.problem
        return GatherConfig(
            gemm=self.gemm.config(),
            epilogue=epilogue_config(problem, splits, self.partials),
            mending=mending_config(problem, splits),
            Index=index_type(self.gemm),
            SecondIn=CType[problem.filter_dtype],
            rows=self.gemm.rows,
            first_elements=problem.elements(problem.kind.operands[0]),
            second_elements=problem.elements(problem.kind.operands[1]),
            tile_rows=self.rows,
            tile_columns=self.columns,
            tile_depth=self.depth,
            first_vector=self.vectors[0],
            second_vector=self.vectors[1],
            blocks=self.tiles * splits,
            shared_taps=self.shared_taps,
            patch_positions=self.patch_positions,
            patch_start=self.gemm.walks[-1].span[0],
            pieces=len(problem.pieces) or 1,
            piece_buffer=operand_buffer(len(problem.further)),
            piece_starts=(0, *accumulate(problem.pieces or [self.gemm.source_channels])),
        )
