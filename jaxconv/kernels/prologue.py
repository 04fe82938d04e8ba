"""The config and the cost of common/prologue.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxconv.epilogue import Epilogue, Varies
from jaxconv.kernels.epilogue import UNUSED, BoundOperand, RecordConfig, operand_buffer, sink_buffer
from jaxconv.kernels.geometry import Gemm, is_flat
from jaxconv.kernels.source import Config, CType
from jaxconv.plan import require
from jaxconv.problem import ITEMSIZE, Problem

# Instructions, for each value.
_CONVERSION = 1.0  # From 16 bits. The way back takes half of that.
_SELECTION = 0.5  # Which keeps the padding zero.
_OPERAND_LOAD = 0.6
_BY_PIXEL = 1.6  # To find and load an operand that varies with the pixel or with its example.


@dataclass(frozen=True, kw_only=True)
class OperandsConfig(Config):
    """Each is an inner struct, which common/prologue.cuh describes."""

    First: dict[str, object]
    Second: dict[str, object]


class Load(NamedTuple):
    """What a prologue adds to the loads of one operand.

    It takes `instructions` for each value, if a thread keeps `channel_values` for each of its channels. It loads
    `by_pixel` operands anew for each pixel.
    """

    record: Epilogue | None = None
    instructions: float = 0
    channel_values: int = 0
    further_images: int = 0
    by_pixel: int = 0

    @property
    def image_bytes(self) -> int:
        """Of one element of each further image."""
        operands = self.record.operands if self.record else ()
        return sum(ITEMSIZE[each.dtype] for each in operands if each.varies is Varies.ALL)

    @property
    def unshared(self) -> float:
        """The instructions of a thread that keeps nothing."""
        return self.instructions + self.channel_values * _OPERAND_LOAD


def load_of(problem: Problem, index: int) -> Load:
    """`index` is 0 for the pass's first operand, and 1 for its second."""
    if not problem.prologues or not (record := problem.prologue(problem.kind.operands[index])):
        return Load()
    images, by_example = len(record.varying(Varies.ALL)), len(record.varying(Varies.EXAMPLE_CHANNEL))
    by_pixel = len(record.varying(Varies.POSITION, Varies.PIXEL)) + by_example * (problem.batch > 1)
    conversions = (ITEMSIZE[problem.dtype] == 2) * (1.5 + images) * _CONVERSION
    instructions = record.instructions + conversions + _SELECTION * (1 + problem.stores_source) + by_pixel * _BY_PIXEL
    return Load(record, instructions, len(record.varying(Varies.CHANNEL)) + by_example, images, by_pixel)


def check_stored(gemm: Gemm) -> None:
    is_read_once = is_flat(gemm) and not gemm.is_weight
    require(is_read_once or not gemm.problem.stores_source, "only a plain 1x1 pass stores what its prologue gives")


def image_buffers(problem: Problem, index: int) -> list[int]:
    """Those of the full-size operands of an operand's prologue."""
    return [each.buffer for each in _bound(problem, problem.kind.operands[index]) if each.varies is Varies.ALL]


def _bound(problem: Problem, tensor: str) -> list[BoundOperand]:
    return [
        BoundOperand(type=CType[operand.dtype], varies=operand.varies, buffer=operand_buffer(index))
        for index, (own, operand) in enumerate(problem.further)
        if own == tensor
    ]


def operands_config(problem: Problem) -> OperandsConfig:
    first, second = (_members(problem, tensor) for tensor in problem.kind.operands)
    return OperandsConfig(First=first, Second=second)


def _members(problem: Problem, tensor: str) -> dict[str, object]:
    if not (record := problem.prologue(tensor)):
        return {"has_prologue": False, "result_elements": problem.elements(tensor)}
    config = RecordConfig(
        Sum=CType["float64" if problem.dtype == "float64" else "float32"],
        Expression=record,
        operands=(*_bound(problem, tensor), UNUSED),
        operand_count=len(record.operands),
        siblings=problem.siblings,
        examples=problem.batch,
        result_elements=problem.elements(tensor),
        channels=problem.shape(tensor)[-1],
    )
    stored = sink_buffer(problem, len(problem.finish.sinks)) * problem.stores_source
    return {"has_prologue": True, "stored_buffer": stored, **config.members()}
