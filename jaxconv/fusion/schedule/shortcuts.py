"""Runs a shortcut's pass before the sweep that shares its operand, so that the sweep can overwrite that operand."""

from collections.abc import Sequence

from jaxconv.fusion.assign.graph import Entry, Node
from jaxconv.fusion.schedule.calls import Call
from jaxconv.fusion.schedule.storage import Storage


def with_shortcuts_first(work: Sequence[Entry | Call], storage: Storage) -> list[Entry | Call]:
    """It tells each such sweep which results it must wait for."""
    passes = {each.entry: each for each in work if isinstance(each, Call) and each.entry}
    ordered: dict[Entry | Call, None] = {}
    for each in work:
        if isinstance(each, Call) and not each.entry and each.expression:
            source = each.result.base
            others = [reader and passes.get(reader) for reader in storage.whole_readers.get(source, ())]
            ahead = [call for call in others if call and _can_go_first(call, source)]
            if ahead and others == ahead and storage.is_last_use(source, each.outputs):
                ordered.update(dict.fromkeys(ahead))
                each.waits_for = [node for call in ahead for node in call.outputs]
                del storage.whole_readers[source]
        ordered[each] = None
    return [*ordered]


def _can_go_first(call: Call, source: Node) -> bool:
    """It needs nothing else of that turn, and its results take less memory than the sweep's would."""
    is_ready = source.is_owned and all(each is source or each.turn < source.turn for each in call.operands)
    return is_ready and not call.prologues and sum(each.size for each in call.outputs) < source.size
