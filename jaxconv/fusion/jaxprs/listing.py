"""Prints equations in a line each, for the dumps of the stages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxconv.fusion.jaxprs.atoms import type_of
from jaxconv.fusion.jaxprs.equations import Program
from jaxconv.fusion.jaxprs.notes import note_of
from jaxconv.fusion.jaxprs.pointwise import operation_name


class Listing:
    """Numbers the values as it meets them."""

    def __init__(self) -> None:
        self._names: dict[Any, str] = {}

    def name(self, atom: Any) -> str:
        if isinstance(atom, Literal):
            return "constant" if type_of(atom).shape else str(np.asarray(atom.val))
        return self._names.setdefault(atom, f"v{len(self._names)}")

    def line(self, step: Any, operation: str) -> str:
        operands = " ".join(map(self.name, step.invars))
        results = " ".join(f"{self.name(each)}:{type_of(each).str_short(True)}" for each in step.outvars)
        return f"{results} = {operation} {operands}"

    def equation(self, equation: JaxprEqn, remark: str = "") -> str:
        remark = remark or note_of(equation)
        name = getattr(equation.params.get("function"), "__name__", "") or operation_name(equation)
        return self.line(equation, name.removeprefix("jaxconv_")) + f"  # {remark}" * bool(remark)

    def ending(self, results: Sequence[Any]) -> str:
        return f"return {' '.join(map(self.name, results))}"


def listed(program: Program) -> str:
    listing = Listing()
    return "\n".join([*map(listing.equation, program.equations), listing.ending(program.results)])
