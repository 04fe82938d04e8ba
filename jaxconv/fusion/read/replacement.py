"""Replaces one lax convolution by the pass that it is read as, together with the views around it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from jaxconv.fusion.indexing.views import View
from jaxconv.fusion.read.readings import LHS, OUT, RHS, Reading, Seen, cheapest
from jaxconv.ops.call import Call
from jaxconv.ops.convolution import Options
from jaxconv.ops.limits import check_limits
from jaxconv.ops.mesh import on_mesh
from jaxconv.ops.policies import saveable
from jaxconv.ops.primitives import bind


@dataclass(frozen=True)
class Replacement:
    """A function from the bases of a call's operands to the base of its result, which has the type `out`.

    Each tensor is a view of its base. `arranged` has that view as the pass wants it, or None if there is no such view.
    """

    reading: Reading
    options: Options
    out: Any
    views: tuple[View, ...] = ()
    arranged: tuple[View | None, ...] = ()

    @staticmethod
    def of(
        call: Call, tensors: Sequence[Seen], dtype: Any, out: Any, options: Options, is_gradient: bool
    ) -> "Replacement":
        views = tuple(each.view for each in tensors)
        check_limits(views[LHS], views[RHS], call)
        costs = options.costs(options.gpu) if options.gpu else None
        found = cheapest(call, tensors, dtype, costs, is_gradient=is_gradient)
        return Replacement(found.reading, options, out, views, found.views)

    @staticmethod
    def as_written(call: Call, lhs: Any, rhs: Any, options: Options) -> "Replacement":
        """For tensors that have no views, as they are empty or of symbolic sizes."""
        check_limits(lhs, rhs, call)
        return Replacement(Reading.as_written(call, lhs, rhs), options, call.out)

    def __call__(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        run = self._through_views if self.views else partial(self.reading.convolve, self.options, bind)
        return saveable(on_mesh(run, (lhs, rhs), self.out.sharding))

    def jaxpr(self, lhs: Any, rhs: Any) -> Any:
        """JAX keeps what it has traced, so repeated layers and repeated calls are traced once."""
        with jax.disable_jit(False):
            return _jitted.trace(self, lhs, rhs).jaxpr.jaxpr

    def _through_views(self, *bases: jax.Array) -> jax.Array:
        def operand(tensor: int) -> jax.Array:
            if view := self.arranged[tensor]:
                return view.taken(bases[tensor])
            return self.reading.arranged(tensor, self.views[tensor].taken(bases[tensor]))

        result, view = self.reading.run(self.options, bind, operand(LHS), operand(RHS)), self.arranged[OUT]
        return view.undone(result) if view else self.views[OUT].undone(self.reading.restored(result))


_jitted = jax.jit(Replacement.__call__, static_argnums=0)
