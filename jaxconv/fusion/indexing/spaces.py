"""A *space* is the indices that a kernel runs over: [*instances, batch, *sizes, channels]."""

from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn

from jaxconv.fusion.jaxprs.atoms import type_of
from jaxconv.ops.convolution import Options
from jaxconv.ops.division import Division
from jaxconv.ops.fused import kind_of


@dataclass(frozen=True, eq=False)
class Space:
    """`aval` is the type of an array with an element at each index, and `division` says how a mesh cuts such an array.

    What is traced for the space takes its mesh from the equation `place`. It exists from the turn `turn` on.
    """

    aval: Any
    instances: int
    division: Division
    options: Options
    place: JaxprEqn
    turn: int

    @staticmethod
    def of_result(equation: JaxprEqn, turn: int) -> "Space":
        """The space of a pass's result."""
        own, aval = equation.params["convolution"], type_of(equation.outvars[0])
        kind = kind_of(equation)
        assert kind
        division = own.division.of_image(kind.result)
        return Space(aval, len(own.mapped), division, own.options, equation, turn)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape
