"""The launch of casts.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxconv.kernels.epilogue import operand_buffer
from jaxconv.kernels.geometry import ceil_div
from jaxconv.kernels.source import Config, CType, kernel_source
from jaxconv.plan import MAX_BUFFERS, Buffer, Launch

MOST_CASTS = (MAX_BUFFERS - 1) // 2  # One buffer is the workspace.
_THREADS, _VECTOR = 256, 8


@dataclass(frozen=True, kw_only=True)
class Cast:
    """`source` and `target` are buffers."""

    to: CType
    source: int
    target: int
    size: int
    first_block: int
    blocks: int


@dataclass(frozen=True, kw_only=True)
class CastsConfig(Config):
    casts: tuple[Cast, ...]
    count: int
    vector: int = _VECTOR
    threads: int = _THREADS


def casts_launch(results: Sequence[tuple[int, str]]) -> Launch:
    """For the sizes and the 16-bit types of two or more results, each from an operand in float32."""
    count, casts, blocks = len(results), [], 0
    for index, (size, dtype) in enumerate(results):
        source = index if index < 2 else operand_buffer(index - 2)
        target = operand_buffer(count - 2) + index - 1 if index else Buffer.RESULT.value
        own = ceil_div(size, _THREADS * _VECTOR)
        casts.append(Cast(to=CType[dtype], source=source, target=target, size=size, first_block=blocks, blocks=own))
        blocks += own
    name, config = "jaxconv_casts", CastsConfig(casts=tuple(casts), count=count)
    return Launch(name, kernel_source("casts/casts.cuh", "casts", name, config.members()), blocks, _THREADS, 0)
