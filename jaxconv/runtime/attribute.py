"""The `plan` attribute of a custom call: all that another process needs to compile and run it.

Exported programs and JAX's persistent cache store this text, so every released version must stay readable.
Version 2 adds a launch's `in_place` and `starts_early`. Its kernels take more buffers and tensor maps than an older
launcher gives them, and those of version 1 read only the start of today's arguments.
"""

import json
from dataclasses import asdict
from typing import Any

from jaxconv.plan import Launch, TensorMap

VERSION = 2


def encode(launches: tuple[Launch, ...], capability: int) -> str:
    return json.dumps({"version": VERSION, "capability": capability, "launches": [*map(asdict, launches)]})


def decode(text: str) -> tuple[tuple[Launch, ...], int]:
    """The launches, and the compute capability that they are for."""
    fields = json.loads(text)
    if fields.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"this program holds a plan of format version {fields.get('version')!r}, but this jaxconv reads versions "
            f"1 to {VERSION}. Upgrade jaxconv, or lower the program again."
        )
    return tuple(_launch(**launch) for launch in fields["launches"]), fields["capability"]


def _launch(maps: list[dict[str, Any]], **fields: Any) -> Launch:
    return Launch(maps=tuple(TensorMap(**_frozen(spec)) for spec in maps), **_frozen(fields))


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
