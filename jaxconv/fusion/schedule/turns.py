"""Runs the stages that fuse, on a flat list of equations, and writes the new list."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any

from jax.extend.core import JaxprEqn

from jaxconv.fusion.assign.graph import Entry, Node, is_regular_pass, takes_epilogue
from jaxconv.fusion.assign.sums import graph_of
from jaxconv.fusion.emit.groups import PassCall, SweepCall
from jaxconv.fusion.schedule.expressions import Record
from jaxconv.fusion.schedule.placing import Writer
from jaxconv.fusion.schedule.prices import check_pays, sweep_pays
from jaxconv.fusion.schedule.prologues import give_prologues
from jaxconv.fusion.schedule.shortcuts import Step, with_shortcuts_first
from jaxconv.fusion.schedule.storage import Storage, site_of
from jaxconv.fusion.schedule.sweeps import SweepRecord, in_rounds
from jaxconv.fusion.simplify.pooling import gathering
from jaxconv.gpu import Gpu
from jaxconv.plan import UnservedError


def with_epilogues(equations: list[JaxprEqn], results: Sequence[Any], gpu: Gpu) -> tuple[list[JaxprEqn], list[Any]]:
    """Returns the new equations and results."""
    if not any(map(takes_epilogue, equations)):
        return equations, [*results]
    graph = graph_of([*map(gathering, equations)])
    outputs = [*map(graph.node, results)]
    storage = Storage(graph, outputs)
    writer = Writer(storage)
    steps = [*_steps(storage, writer.refusals, gpu)]
    passes = [each for each in steps if isinstance(each, PassCall)]
    give_prologues(storage, outputs, passes, [each for each in steps if isinstance(each, SweepCall)], gpu)
    writer.unwritten.update(each.outputs[0] for call in passes for each in call.prologues.values())
    for step in with_shortcuts_first(steps, storage):
        if isinstance(step, Entry):
            writer.add(step)
        elif isinstance(step, SweepCall):
            if step.record and sweep_pays(step.record, gpu):
                writer.add_group(step.record.outputs[0], *step.group(), step.waits_for)
        elif step.record or step.prologues:
            writer.add_group(step.entry.outputs[0], *step.group())
        else:
            writer.add_pass(step.entry)
    return writer.finished(outputs)


def _steps(storage: Storage, refusals: dict[int, str], gpu: Gpu) -> Iterator[Step]:
    """Decides what each turn stores, and gives all that may be written for it, in order."""
    for turn, own in groupby(sorted(storage.entries, key=attrgetter("turn")), attrgetter("turn")):
        entries = [*own]
        if takes_epilogue(entries[0].equation):
            record, refusals[turn] = _chosen(storage, entries[0].outputs[0], gpu)
            yield PassCall(entries.pop(0), record)
        storage.stored.update(storage.stores(2 * turn + 1))
        for members, sweeps in in_rounds(entries, storage):
            for results in sweeps:
                with suppress(UnservedError):
                    yield SweepCall(SweepRecord(storage, results))
            yield from (PassCall(each) if is_regular_pass(each.equation) else each for each in members)


def _chosen(storage: Storage, result: Node, gpu: Gpu) -> tuple[Record | None, str]:
    """The pass's epilogue, and why it is less than it could be. What it leaves out is owned no longer."""
    refusal, sums = "", storage.sinks[result.turn]
    for taken in [sums, []] if sums else [sums]:
        for each in sums:
            each.is_owned = bool(taken)
        stores = storage.stores(site_of(result))
        if not taken and stores in ([], [result]):
            break
        try:
            record = Record(storage, result, stores, taken)
            spares_kernel = bool(taken) or any(storage.is_needed_whole(node) for node in stores if node is not result)
            check_pays(result, record, stores, gpu, spares_kernel=spares_kernel)
        except UnservedError as reason:
            refusal = refusal or str(reason)
        else:
            storage.stored.update(stores)
            return record, refusal
    for node in storage.members[result.turn]:
        node.is_owned = node is result
    storage.stored.add(result)
    return None, refusal
