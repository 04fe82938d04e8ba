"""Runs the stages that fuse, on a flat list of equations, and writes the new list."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any

from jax.extend.core import JaxprEqn

from jaxconv.fusion.algebra import graph_of
from jaxconv.fusion.graph import Node, takes_epilogue
from jaxconv.fusion.groups import group_jaxpr
from jaxconv.fusion.pooling import gathering
from jaxconv.fusion.prices import check_pays, check_sweep_pays
from jaxconv.fusion.records import Record
from jaxconv.fusion.storage import Storage, site_of
from jaxconv.fusion.sweeps import SweepRecord, in_rounds
from jaxconv.fusion.writer import Writer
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
    for turn, own in groupby(sorted(storage.entries, key=attrgetter("turn")), attrgetter("turn")):
        entries = [*own]
        if takes_epilogue(entries[0].equation):
            (result,) = (entry := entries.pop(0)).outputs
            record, writer.refusals[turn] = _chosen(storage, result, gpu)
            if record:
                writer.add_group(result, *group_jaxpr(result, record), record.outputs)
            else:
                writer.add_pass(entry)
        storage.stored.update(storage.stores(2 * turn + 1))
        for members, sweeps in in_rounds(entries, storage):
            for results in sweeps:
                with suppress(UnservedError):
                    check_sweep_pays(sweep := SweepRecord(storage, results), gpu)
                    writer.add_group(results[0], *group_jaxpr(results[0].framer, sweep), results)
            for entry in members:
                writer.add(entry)
    return writer.finished(outputs)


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
