"""Writes the graph as equations again, with a copy of a value that is not stored at each site that uses it."""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var, no_effects

from jaxconv.fusion.assign.graph import Entry, Node, Role
from jaxconv.fusion.jaxprs.atoms import variables
from jaxconv.fusion.jaxprs.equations import leading_to
from jaxconv.fusion.jaxprs.splicing import renamed, separately
from jaxconv.fusion.schedule.storage import Storage

NOTE = "jaxconv: "  # It starts a name scope that says why XLA computes a value.
_AFTER_SUM = "it waits for a sum, or for another operation, on the last pass's result"


class Writer:
    """Takes the entries turn by turn. `refusals` tells, for a turn, why its epilogue is less than it could be."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.refusals: dict[int, str] = {}
        self.unwritten: set[Node] = set()  # The values that prologues compute.
        self._written: list[tuple[int, JaxprEqn]] = []
        self._index = 0
        self._atoms: dict[Node, Any] = {}  # The values that are in memory, or that are no concern of ours.
        self._copies: dict[tuple[Node, int, bool], Any] = {}
        self._first_sites: dict[Node, int] = {}
        self._hidden: dict[Node, Any] = {}

    def add(self, entry: Entry) -> None:
        self._index, site, storage = entry.index, 2 * entry.turn + 1, self.storage
        node = entry.outputs[0] if entry.outputs else None
        if node in self._atoms:
            return
        if node and node.base in storage.movable:
            if node in storage.stored and node not in self.unwritten:
                atom = self._computed(node, site, note=self._note(node))
                self._atoms[node] = self._behind_barrier(node, atom) if storage.is_pinned(node) else atom
            return
        equation = entry.equation.replace(invars=[self._read(each, site) for each in entry.inputs])
        if node and node in storage.readers.get(entry.inputs[0].base if entry.inputs else node, ()):
            equation = _noted(equation, self._note(node))
        self._written.append((self._index, equation))
        self._atoms.update((each, each.atom) for each in entry.outputs)

    def add_group(
        self, place: Node, jaxpr: Any, inputs: Sequence[Node], outputs: Sequence[Node], waits_for: Sequence[Node] = ()
    ) -> None:
        """It stands where the equation of `place` did."""
        assert place.equation
        self._index = place.index
        atoms = [self._read(each, 2 * each.turn + 1) for each in inputs]
        if waits_for:
            # JAX cannot transpose a barrier for only some of its operands, so derivatives leave this one out.
            both = [atoms[0], *map(self._atoms.__getitem__, waits_for)]
            barrier = separately(place.equation, lax.optimization_barrier_p.bind, lambda *arrays: arrays, both)
            self._written.append((self._index, barrier))
            atoms[0], *done = barrier.outvars
            self._atoms.update(zip(waits_for, done, strict=True))
        equations, results = renamed(jaxpr, atoms, place.equation)
        self._written += [(self._index, each) for each in equations]
        self._atoms.update(zip(outputs, results, strict=True))

    def add_pass(self, entry: Entry) -> None:
        self._index = entry.index
        atoms = [self._read(each, 2 * each.turn + 1) for each in entry.inputs]
        self._written.append((self._index, entry.equation.replace(invars=atoms)))
        self._atoms[entry.outputs[0]] = entry.outputs[0].atom

    def finished(self, results: Sequence[Node]) -> tuple[list[JaxprEqn], list[Any]]:
        """Each equation goes back to its place in the program, or as soon after it as its inputs and effects allow."""
        atoms = [self._read(each, 2 * each.turn + 1) for each in results]
        ready: dict[Var, int] = {}
        placed, last_effect = [], 0
        for index, equation in self._written:
            place = max([index, *(ready.get(each, 0) for each in variables(equation.invars))])
            if equation.effects:
                place = last_effect = max(place, last_effect)
            ready.update(dict.fromkeys(equation.outvars, place))
            placed.append((place, equation))
        return leading_to([equation for _, equation in sorted(placed, key=lambda pair: pair[0])], atoms), atoms

    def _read(self, node: Node, site: int, copy: Node | None = None) -> Any:
        """XLA would merge a later `copy` of a value with the first, and keep that in memory. So it reads a barrier."""
        if isinstance(node.atom, Literal):
            return node.atom
        is_at_hand = node in self._atoms or not node.equation
        if is_at_hand and not copy:
            return self._atoms.get(node, node.atom)
        is_computed = node.role is Role.POINTWISE and not is_at_hand
        if (key := (node, site, bool(copy) and not is_computed)) not in self._copies:
            if is_computed:
                is_first = self._first_sites.setdefault(node, site) == site
                self._copies[key] = self._computed(node, site, None if is_first else node)
            elif is_at_hand and node.role is not Role.RENAMING:
                last = self._hidden.get(node) or self._atoms.get(node, node.atom)
                self._copies[key] = self._hidden[node] = self._behind_barrier(node if node.equation else copy, last)
            else:
                self._copies[key] = self._computed(node, site, copy)
        return self._copies[key]

    def _computed(self, node: Node, site: int, copy: Node | None = None, note: str = "") -> Var:
        assert node.equation
        inputs = [self._read(each, site, copy if each.base in node.sources else None) for each in node.inputs]
        equation = node.equation.replace(invars=inputs, outvars=[Var(node.aval)])
        self._written.append((self._index, _noted(equation, note)))
        return equation.outvars[0]

    def _behind_barrier(self, place: Any, atom: Any) -> Var:
        """It stands on the mesh of the node `place`."""
        changes = {"primitive": lax.optimization_barrier_p, "params": {}, "effects": no_effects}
        equation = place.equation.replace(invars=[atom], outvars=[Var(atom.aval)], **changes)
        self._written.append((self._index, equation))
        return equation.outvars[0]

    def _note(self, node: Node) -> str:
        is_framed = any(each.framer and each.framer.turn == node.turn for each in node.inputs)
        return (self.refusals.get(node.turn) or _AFTER_SUM) * is_framed


def _noted(equation: JaxprEqn, note: str) -> JaxprEqn:
    if not note:
        return equation
    source = equation.source_info
    return equation.replace(source_info=source.replace(name_stack=source.name_stack.extend(NOTE + note)))
