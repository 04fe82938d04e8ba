"""Runs a shortcut's pass before the sweep that shares its operand, so that the sweep can overwrite that operand."""

from collections.abc import Sequence

from jaxconv.fusion.assign.graph import Entry, Node
from jaxconv.fusion.emit.groups import PassCall, SweepCall
from jaxconv.fusion.schedule.storage import Storage

Step = Entry | PassCall | SweepCall


def with_shortcuts_first(steps: Sequence[Step], storage: Storage) -> list[Step]:
    """It tells each such sweep which results it must wait for."""
    calls = {each.entry: each for each in steps if isinstance(each, PassCall)}
    ordered: dict[Step, None] = {}
    for step in steps:
        if isinstance(step, SweepCall) and step.record:
            source = step.record.inputs[0].node.base
            others = [calls.get(each) for each in storage.whole_readers.get(source, ())]  # type: ignore[arg-type]
            ahead = [each for each in others if each and _can_go_first(each, source)]
            if ahead and others == ahead and storage.is_last_use(source, step.record.outputs):
                ordered.update(dict.fromkeys(ahead))
                step.waits_for = [node for each in ahead for node in each.outputs]
                del storage.whole_readers[source]
        ordered[step] = None
    return [*ordered]


def _can_go_first(call: PassCall, source: Node) -> bool:
    """It needs nothing else of that turn, and its results take less memory than the sweep's would."""
    inputs = [*call.entry.inputs, *(leaf.node for leaf in (call.record.leaves if call.record else ()))]
    is_ready = source.is_owned and all(each is source or each.turn < source.turn for each in inputs)
    return is_ready and not call.prologues and sum(each.size for each in call.outputs) < source.size
