"""The config of common/mending.cuh, which computes a sum again if zeros that are not in it may have made it NaN."""

from dataclasses import dataclass

from jaxconv.kernels.geometry import Gemm, Walk, ceil_div, index_type
from jaxconv.kernels.prologue import operands_config
from jaxconv.kernels.source import Config, CType
from jaxconv.problem import Pass, Problem


@dataclass(frozen=True, kw_only=True)
class MendingConfig(Config):
    Mending: dict[str, object]


def mending_config(
    problem: Problem, splits: int, *, adds_zeros: bool = False, swaps_filter: bool = False
) -> MendingConfig:
    """`adds_zeros` is the kernel's own part. A sum in `splits` is mended by the launch that adds those up.

    In a weight gradient, zeros stand for the pixels beyond the ends of either image. They do harm only where they meet
    *strays*: pixels that a tap pairs with none of the other image. Every kernel multiplies the strays of y by the
    padding, and one that `adds_zeros` multiplies those of x too.
    """
    gemm = Gemm.of(problem)
    of_x, of_y = zip(*map(_most_strays, gemm.walks), strict=True)
    is_spoilt = ((adds_zeros and any(of_x)) or any(of_y)) if gemm.is_weight else adds_zeros
    if splits > 1 or not (is_spoilt or problem.fillers) or problem.dtype == "int8":
        return MendingConfig(Mending={"is_needed": False})
    first, second = (tensor in problem.fillers for tensor in problem.kind.operands)
    own = {
        "is_needed": True,
        "Index": index_type(gemm),
        "Sum": CType[problem.sum_dtype],
        "siblings": problem.siblings,
        "first_has_filler": first,
        "second_has_filler": second,
        "filter_is_k_major": swaps_filter or problem.kind is Pass.BACKWARD_DATA,
        "source_strays": of_x,
        "target_strays": of_y,
    }
    return MendingConfig(Mending=own | gemm.config().members() | operands_config(problem).members())


def _most_strays(walk: Walk) -> tuple[int, int]:
    """Those of x and of y along one axis of a weight gradient. The first tap or the last has most."""
    reach = (walk.target - 1) * walk.step + 1
    in_x = (min(start + reach, walk.source) - max(start, 0) for start in walk.span)
    in_y = (
        min(ceil_div(walk.source - start, walk.step), walk.target) - max(ceil_div(-start, walk.step), 0)
        for start in walk.span
    )
    return walk.source - max(0, min(in_x)), walk.target - max(0, min(in_y))
