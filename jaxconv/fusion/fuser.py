"""Runs the stages on every jaxpr of a program that has a convolution, each by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters.partial_eval import dce_jaxpr

from jaxconv import disk_cache
from jaxconv.costs import Costs
from jaxconv.fusion.assign.graph import takes_epilogue
from jaxconv.fusion.assign.sums import graph_of
from jaxconv.fusion.chunks.chunked import with_chunks
from jaxconv.fusion.dumps import dumper
from jaxconv.fusion.emit.casts import with_casts_joined
from jaxconv.fusion.emit.groups import emitted
from jaxconv.fusion.faults import first_sound
from jaxconv.fusion.jaxprs.bodies import Walk, primitives_in
from jaxconv.fusion.jaxprs.equations import Equations, Program
from jaxconv.fusion.jaxprs.literals import with_arrays_back, with_arrays_named
from jaxconv.fusion.jaxprs.scopes import options_at
from jaxconv.fusion.jaxprs.splicing import in_shard_map
from jaxconv.fusion.layers.opening import with_layers_open
from jaxconv.fusion.layers.primitive import LAYER
from jaxconv.fusion.loops.invariants import with_invariants_outside
from jaxconv.fusion.loops.pairs import with_loops_joined
from jaxconv.fusion.read.convolutions import with_passes
from jaxconv.fusion.read.int8_sums import with_float_sums
from jaxconv.fusion.read.lookalikes import with_lookalikes
from jaxconv.fusion.schedule.turns import scheduled
from jaxconv.fusion.simplify.casts import with_casts_in_passes
from jaxconv.fusion.simplify.inputs import with_inputs
from jaxconv.fusion.simplify.padding import with_padded_stores
from jaxconv.fusion.simplify.pooling import with_pooling
from jaxconv.fusion.simplify.repeats import with_plain_repeats
from jaxconv.fusion.simplify.slices import with_slices_of_pieces
from jaxconv.internals import is_transposed
from jaxconv.ops.convolution import Options
from jaxconv.ops.group import GROUP
from jaxconv.ops.policies import AsForLax, is_mark
from jaxconv.ops.primitives import KINDS
from jaxconv.ops.widths import keeping_all_of


@dataclass(frozen=True)
class Fuser(Walk):
    """Without `inlines`, a `jit` among the outermost equations stays. Differentiation wrote all of a `gradient`.

    If it `fuses`, it gives epilogues to the passes whose options allow that, and name a GPU for which to price them.
    `constants` are the variables whose values XLA will know as it compiles.
    """

    wanted = frozenset(each.name for each in (lax.conv_general_dilated_p, *KINDS))

    options: Options
    fuses: bool = False
    inlines: bool = True
    gradient: bool = False
    constants: frozenset[Var] = frozenset()

    def rewritten(self, jaxpr: Any) -> Any:
        disk_cache.limit()  # A bad setting is the user's to mend, and no fault of ours to fall back from.
        attempts = [partial(each._rewritten, jaxpr) for each in dict.fromkeys([self, replace(self, fuses=False)])]
        with keeping_all_of(jaxpr):
            return first_sound(attempts, jaxpr, strict=self.options.strict)

    def _rewritten(self, jaxpr: Any) -> Any:
        flat, dump = Equations(inlines=self.inlines), dumper(jaxpr)
        for equation in jaxpr.eqns:
            flat.add(equation)
        program, arrays = with_arrays_named(flat.program(jaxpr.outvars))
        stacks = (each.source_info.name_stack for each in program.equations)
        is_differentiated = self.gradient or any(map(is_transposed, stacks))
        if self.fuses and self.inlines:
            if self.options.fuses and not is_differentiated:
                program = with_chunks(program, self.options, self.constants.union(arrays), self._by_itself)
            program = with_layers_open(program, is_differentiated=is_differentiated)
        program = dump("flat", self._with_fused_loops(program))
        fused = {each.outvars[0]: own for each in program.equations if (own := self._fusing(each))}
        program = dump("read", with_passes(with_float_sums(program, fused), self.options, self.gradient))
        if (options := next(iter(fused.values()), None)) and options.gpu:
            costs = options.costs(options.gpu)
            program = dump("lookalikes", with_lookalikes(program, self.options, costs))
            program = dump("simplify", _simplified(_without_marks(program) if is_differentiated else program, costs))
            if any(map(takes_epilogue, program.equations)):
                graph = dump("assign", graph_of(program.equations))
                schedule = dump("schedule", scheduled(graph, program.results, costs))
                schedule.check()
                program = emitted(schedule)
            program = dump("emit", with_casts_joined(program, self.constants.union(arrays), options))
        equations, results = with_arrays_back(program, arrays)
        # JAX expands the high primitives of a jaxpr only if that says so, and a checkpoint's name can be one.
        is_high = jaxpr.is_high or "call_hi_primitive" in primitives_in(jaxpr.replace(eqns=equations))
        return jaxpr.replace(eqns=equations, outvars=results, is_high=is_high)

    def _by_itself(self, closed: Any, known: Sequence[int], fuses: bool) -> Any:
        """JAX lowers dead equations too if a program has symbolic sizes, so they are dropped here."""
        fuser = replace(self, fuses=fuses, constants=frozenset(closed.jaxpr.invars[index] for index in known))
        with keeping_all_of(closed.jaxpr):
            return closed.replace(jaxpr=dce_jaxpr(fuser._rewritten(closed.jaxpr), True, instantiate=True)[0])

    def _with_fused_loops(self, program: Program) -> Program:
        """It also rewrites the bodies of all other equations."""
        program = with_invariants_outside(program, self._is_fused_loop, only=self.wanted)
        loops, together = [*filter(self._is_fused_loop, program.equations)], replace(self, constants=frozenset())
        options_of = partial(options_at, outer=self.options)
        return with_loops_joined(program, loops, together.rewritten, self._with_own_bodies, options_of)

    def _with_own_bodies(self, equation: JaxprEqn) -> JaxprEqn:
        """They have the options of the blocks around the equation."""
        if not (equation.params and primitives_in(equation.params)):
            return equation
        is_gradient = self.gradient or is_transposed(equation.source_info.name_stack)
        return Fuser(options_at(equation, self.options), self.fuses, inlines=True, gradient=is_gradient).with_bodies(
            equation
        )

    def _is_fused_loop(self, equation: JaxprEqn) -> bool:
        if not (self.fuses and self.inlines and equation.primitive is lax.scan_p):
            return False
        options = options_at(equation, self.options)
        return bool(options.fuses and options.gpu and self.wanted & primitives_in(equation.params))

    def _fusing(self, equation: JaxprEqn) -> Options | None:
        """The options of a convolution that is to be fused."""
        if not (self.fuses and self.inlines and equation.primitive.name in self.wanted):
            return None
        own = equation.params.get("convolution")
        options = own.options if own else options_at(equation, self.options)
        return options if options.fuses and options.gpu else None

    def with_bodies(self, equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive in (GROUP, LAYER) or self.wanted.isdisjoint(primitives_in(equation.params)):
            return equation
        rewrite = partial(super().with_bodies, equation)
        return in_shard_map(equation, rewrite) if equation.primitive.name == "shard_map" else rewrite()

    def parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        rewritten = super().parameters(parameters)
        # JAX knows some policies by their identity, and these do not depend on the primitive.
        has_policy = rewritten.get("policy") not in (None, jax.checkpoint_policies.everything_saveable)
        if has_policy and lax.conv_general_dilated_p.name in primitives_in(parameters):
            rewritten["policy"] = AsForLax(rewritten["policy"])
        return rewritten


def _simplified(program: Program, costs: Costs) -> Program:
    program = with_inputs(program, costs)
    if not any(map(takes_epilogue, program.equations)):
        return program
    program = with_slices_of_pieces(with_pooling(with_padded_stores(with_plain_repeats(program), costs)))
    return with_casts_in_passes(program, costs)


def _without_marks(program: Program) -> Program:
    """Once a step is differentiated, policies need them no longer, and they would keep every epilogue from its pass."""
    if not any(map(is_mark, program.equations)):
        return program
    written = Equations(inlines=False)
    for equation in program.equations:
        if is_mark(equation):
            written.replace(equation.outvars, written.read(equation.invars))
        else:
            written.add(equation)
    return written.program(program.results)
