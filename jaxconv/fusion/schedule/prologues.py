"""Lets the passes that alone read a value compute it, as their prologue, so that it is never stored.

The value is a sweep's result, or one that an epilogue stores beside those from which it follows.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxconv import planner
from jaxconv.fusion.assign.graph import Node, Role
from jaxconv.fusion.emit.groups import PassCall, SweepCall
from jaxconv.fusion.schedule.expressions import Record
from jaxconv.fusion.schedule.prices import check_prologue_pays, sweep_us
from jaxconv.fusion.schedule.storage import Storage
from jaxconv.fusion.schedule.sweeps import SweepRecord
from jaxconv.gpu import Gpu
from jaxconv.plan import UnservedError, require


def give_prologues(
    storage: Storage, outputs: Sequence[Node], passes: Sequence[PassCall], sweeps: Sequence[SweepCall], gpu: Gpu
) -> None:
    """It changes the calls. Large values go first, since a weight gradient may have room for one prologue only."""
    uses = _uses_by_passes(storage, outputs, passes)
    makers: list[PassCall | SweepCall] = [*sweeps, *(each for each in passes if _stores_several(each))]
    offers = [(node, maker) for maker in makers if maker.record for node in maker.record.outputs if node in uses]
    for node, maker in sorted(offers, key=lambda offer: -offer[0].size):
        with suppress(UnservedError):
            prologue = SweepRecord(storage, [node])
            rest, saved_us = _without(node, maker, prologue, storage, gpu)
            changed: dict[PassCall, PassCall] = {}
            for call, index in uses[node]:
                _check_operand(call, index, prologue)
                changed[call] = replace(call, prologues=changed.get(call, call).prologues | {index: prologue})
            check_prologue_pays(changed, saved_us, gpu)
            maker.record = rest
            for call, new in changed.items():
                call.prologues = new.prologues


def _without(
    node: Node, maker: PassCall | SweepCall, prologue: SweepRecord, storage: Storage, gpu: Gpu
) -> tuple[Any, float]:
    """The record of the call that stores the value, if it does so no longer, and the time which that saves."""
    assert maker.record
    others = [each for each in maker.record.outputs if each is not node]
    if isinstance(maker, SweepCall):
        rest = SweepRecord(storage, others) if others else None
        return rest, min(sweep_us(maker.record, gpu)) - (min(sweep_us(rest, gpu)) if rest else 0)
    (result,), bases = maker.entry.outputs, [leaf.node.base for leaf in prologue.inputs]
    require(
        all(each in others or each.turn < result.turn for each in bases), "it needs what the epilogue does not store"
    )
    stores, sums = ([each for each in others if (each.role is Role.SUM) == is_sum] for is_sum in (False, True))
    record = None if others == [result] else Record(storage, result, stores, sums)
    before, after = (planner.cheapest(each.problem, gpu).cost_us for each in (maker, replace(maker, record=record)))
    return record, before - after


def _stores_several(call: PassCall) -> bool:
    """The price of a pass with a padding mode is not that of its problem."""
    return bool(call.record and len(call.record.epilogue.stores) > 1 and not call.convolution.fills)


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
    slabs = zip(convolution.division.pixels, convolution.axes, strict=False)
    require(all(count == 1 or axis.taps == 1 for count, axis in slabs), "a slab's halo takes no prologue")
    frame, shape = operand.frame, operand.aval.shape
    is_in_order = frame and frame.base_shape == shape and not frame.is_copy(range(len(shape)))
    require(is_in_order and convolution.mapped == prologue.convolution.mapped, "the pass reads it in another shape")
    source = prologue.inputs[0].node
    require(all(each.aval.dtype == source.aval.dtype for each in call.entry.inputs), "its types differ")
