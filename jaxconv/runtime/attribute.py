"""The `plan` attribute of a custom call: all that another process needs to compile and run it.

Exported programs and JAX's persistent cache store this text, so every released version must stay readable.
Version 2 adds a launch's `in_place` and `starts_early`. Its kernels take more buffers and tensor maps than an older
launcher gives them, and those of version 1 read only the start of today's arguments. Version 3 adds `buffers`, the
contents of each operand and result, which the handler then checks.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from jaxconv.plan import Contents, Launch, TensorMap

VERSION = 3


class Decoded(NamedTuple):
    """The launches are for this compute capability. `buffers` is empty before version 3."""

    launches: tuple[Launch, ...]
    capability: int
    buffers: tuple[Contents, ...]


def encode(launches: Sequence[Launch], capability: int, buffers: Sequence[Contents] = ()) -> str:
    fields = {"capability": capability, "buffers": buffers, "launches": [*map(asdict, launches)]}
    return json.dumps({"version": VERSION, **fields})


def decode(text: str) -> Decoded:
    fields = json.loads(text)
    if fields.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"this program holds a plan of format version {fields.get('version')!r}, but this jaxconv reads versions "
            f"1 to {VERSION}. Upgrade jaxconv, or lower the program again."
        )
    buffers = tuple(Contents(*each) for each in fields.get("buffers", ()))
    return Decoded(tuple(_launch(**launch) for launch in fields["launches"]), fields["capability"], buffers)


def _launch(maps: list[dict[str, Any]], **fields: Any) -> Launch:
    return Launch(maps=tuple(TensorMap(**_frozen(spec)) for spec in maps), **_frozen(fields))


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
