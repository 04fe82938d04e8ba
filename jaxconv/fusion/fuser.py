"""Runs the stages on every jaxpr of a program that has a lax convolution, each by itself."""

from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax

from jaxconv.fusion.bodies import Walk
from jaxconv.fusion.flatten import Equations, leading_to
from jaxconv.fusion.passes import is_transposed
from jaxconv.fusion.program import with_passes
from jaxconv.ops.convolution import Options
from jaxconv.ops.policies import AsForLax


@dataclass(frozen=True)
class Fuser(Walk):
    """Without `inlines`, a `jit` among the outermost equations stays. Differentiation wrote all of a `gradient`."""

    wanted = frozenset([lax.conv_general_dilated_p.name])

    options: Options
    inlines: bool = True
    gradient: bool = False

    def rewritten(self, jaxpr: Any) -> Any:
        flat = Equations(inlines=self.inlines)
        for equation in jaxpr.eqns:
            flat.add(equation)
        results, equations = flat.read(jaxpr.outvars), []
        inner = [replace(self, inlines=True, gradient=each) for each in (self.gradient, True)]
        for equation in leading_to(flat.list, results):
            equations.append(inner[is_transposed(equation.source_info.name_stack)].with_bodies(equation))
        equations, results = with_passes(equations, results, self.options, self.gradient)
        return jaxpr.replace(eqns=equations, outvars=results)

    def parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        rewritten = super().parameters(parameters)
        # JAX knows some policies by their identity, and these do not depend on the primitive.
        if rewritten.get("policy") not in (None, jax.checkpoint_policies.everything_saveable):
            rewritten["policy"] = AsForLax(rewritten["policy"])
        return rewritten
