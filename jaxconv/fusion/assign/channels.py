"""Finds the statistics over channels, as in a layer norm. A sweep can finish such a sum and go on."""

from math import prod

from jaxconv.fusion.assign.graph import Node, Role
from jaxconv.fusion.indexing import frames


def note_channel_sum(total: Node) -> None:
    """For the result of a `reduce_sum`, which must be over all channels and nothing else."""
    (terms,) = total.inputs
    if total.is_statistic and total.role is Role.OTHER and total.is_float and total.name and terms.frame:
        assert total.equation
        left, shape = frames.summed(terms.frame, total.equation.params["axes"]), terms.frame.base_shape
        if len(shape) - 1 not in frames.varying(left) and prod(left.shape) * shape[-1] == prod(shape):
            total.pixels, total.space, total.is_double = left, terms.space, terms.is_double
