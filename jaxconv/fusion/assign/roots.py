"""Gives a space to arrays that follow from no pass, such as a loop's carry or a concatenation, for their sums."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jaxconv.fusion.assign.graph import takes_epilogue
from jaxconv.fusion.assign.statistics import Reach
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.spaces import Space
from jaxconv.fusion.indexing.views import View
from jaxconv.fusion.jaxprs.atoms import is_viewable, type_of
from jaxconv.fusion.jaxprs.equations import Program
from jaxconv.fusion.jaxprs.pointwise import is_pointwise
from jaxconv.fusion.jaxprs.primitives import Kind, name_of, row_of
from jaxconv.fusion.read.images import Images

_WHOLE = frozenset(("concatenate", "dot_general", "scan", "while", "cond", "jaxconv_loop", "jaxconv_seam"))


def placed_for_sums(equations: Sequence[JaxprEqn], reach: Mapping[Var, Reach]) -> dict[Var, tuple[Space, View]]:
    """They must be linked to the image of a pass, which tells their pixels from their channels.

    XLA can take a sum within the work around it, so only statistics count, and sums that pieces can give.
    """
    makers, placed = {each: own for own in equations for each in own.outvars}, {}
    images = cache(lambda: Images(Program([*equations], [])))
    for total in (each for each in equations if name_of(each) == "reduce_sum" and is_viewable(each.invars[0])):
        is_statistic = reach[total.outvars[0]].size >= type_of(terms := total.invars[0]).size
        for root in _roots(terms, makers):
            maker = makers.get(root)
            is_wanted = gives_array(maker) if is_statistic else maker and name_of(maker) == "concatenate"
            if is_wanted and type_of(root).ndim > 2 and (image := images().get(root)):
                own, sharding = image.convolution, type_of(image.place.outvars[0]).sharding.update(spec=jax.P())
                aval = type_of(root).update(shape=image.frame.base_shape, sharding=sharding)
                space = Space(aval, len(own.mapped), own.division.of_image(image.tensor), own.options, image.place, 0)
                placed[root] = space, image.frame
    return placed


def gives_array(equation: JaxprEqn | None) -> bool:
    """Whether its results are in memory, as the program's operands are, which have no equation."""
    return not equation or equation.primitive.name in _WHOLE or row_of(equation).kind in (Kind.REDUCTION, Kind.WINDOW)


def _roots(terms: Any, makers: Mapping[Var, JaxprEqn]) -> list[Var]:
    """The values of their size from which the terms follow pointwise. There are none if one is a pass's result."""
    todo, seen, roots = [terms], {terms}, []
    for value in todo:
        if (maker := makers.get(value)) and takes_epilogue(maker):
            return []
        if maker and (is_pointwise(maker) or frames.renaming(maker)):
            large = [each for each in maker.invars if is_viewable(each) and type_of(each).size == type_of(terms).size]
            todo += [each for each in dict.fromkeys(large) if each not in seen]
            seen.update(large)
        else:
            roots.append(value)
    return roots
