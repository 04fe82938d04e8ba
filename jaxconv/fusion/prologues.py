"""Gives a sweep's work to the passes that read its result, as their prologue, so that the result is never stored."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from jaxconv.fusion.graph import Node, Role
from jaxconv.fusion.groups import PassCall, SweepCall
from jaxconv.fusion.prices import check_prologue_pays
from jaxconv.fusion.storage import Storage
from jaxconv.fusion.sweeps import SweepRecord
from jaxconv.gpu import Gpu
from jaxconv.plan import UnservedError, require


def give_prologues(
    storage: Storage, outputs: Sequence[Node], passes: Sequence[PassCall], sweeps: Sequence[SweepCall], gpu: Gpu
) -> None:
    """It changes the calls. Large values go first, since a weight gradient may have room for one prologue only."""
    uses = _uses_by_passes(storage, outputs, passes)
    offers = [(node, sweep) for sweep in sweeps if sweep.record for node in sweep.record.outputs if node in uses]
    for node, sweep in sorted(offers, key=lambda offer: -offer[0].size):
        assert sweep.record
        with suppress(UnservedError):
            others = [each for each in sweep.record.outputs if each is not node]
            prologue = SweepRecord(storage, [node]) if others else sweep.record
            rest = SweepRecord(storage, others) if others else None
            changed: dict[PassCall, PassCall] = {}
            for call, index in uses[node]:
                _check_operand(call, index, prologue)
                changed[call] = replace(call, prologues=changed.get(call, call).prologues | {index: prologue})
            check_prologue_pays(changed, sweep.record, rest, gpu)
            sweep.record = rest
            for call, new in changed.items():
                call.prologues = new.prologues


def _uses_by_passes(
    storage: Storage, outputs: Sequence[Node], passes: Sequence[PassCall]
) -> dict[Node, list[tuple[PassCall, int]]]:
    """For each pointwise value that only passes read, those and the index of their operand."""
    calls, others = {call.entry: call for call in passes}, {each.base for each in outputs}
    uses = defaultdict[Node, list[tuple[PassCall, int]]](list)
    for entry in storage.entries:
        if entry in calls:
            for index, operand in enumerate(entry.inputs):
                uses[operand.base].append((calls[entry], index))
        elif not any(each.role is Role.RENAMING for each in entry.outputs):
            others.update(each.base for each in entry.inputs)
    return {node: own for node, own in uses.items() if node.role is Role.POINTWISE and node not in others}


def _check_operand(call: PassCall, index: int, prologue: SweepRecord) -> None:
    convolution, operand = call.entry.equation.params["convolution"], call.entry.inputs[index]
    require(call.kind.operands[index] != "w", "it is no image")
    require(not convolution.fills, "the strips of a padding mode take no prologue")
    frame, shape = operand.frame, operand.aval.shape
    is_in_order = frame and frame.base_shape == shape and not frame.is_copy(range(len(shape)))
    require(is_in_order and convolution.mapped == prologue.convolution.mapped, "the pass reads it in another shape")
    source = prologue.inputs[0].node
    require(all(each.aval.dtype == source.aval.dtype for each in call.entry.inputs), "its types differ")
