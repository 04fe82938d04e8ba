"""The `plan` attribute of a custom call: all that another process needs to compile and run it.

Exported programs and JAX's persistent cache store this text, so every released version must stay readable.
Version 2 adds a launch's `in_place` and `starts_early`. Its kernels take more buffers and tensor maps than an older
launcher gives them, and those of version 1 read only the start of today's arguments. Version 3 adds `buffers`, the
contents of each operand and result, which the handler then checks. Version 4 takes the start of a launch's `source`
into `headers`, as zlib in Base64, because hundreds of calls repeat it.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jaxconv.kernels.source import CONFIG_LINE
from jaxconv.plan import Contents, Launch, TensorMap

VERSION = 4


class Decoded(NamedTuple):
    """The launches are for this compute capability. `buffers` is empty before version 3."""

    launches: tuple[Launch, ...]
    capability: int
    buffers: tuple[Contents, ...]


def encode(launches: Sequence[Launch], capability: int, buffers: Sequence[Contents] = ()) -> str:
    fields = {"capability": capability, "buffers": buffers, "launches": [*map(_encoded, launches)]}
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


def _encoded(launch: Launch) -> dict[str, Any]:
    headers, line, config = launch.source.rpartition(CONFIG_LINE)
    return vars(launch) | {"headers": _packed(headers), "source": line + config, "maps": [*map(vars, launch.maps)]}


@lru_cache(maxsize=64)
def _packed(text: str) -> str:
    return b64encode(zlib.compress(text.encode())).decode()


@lru_cache(maxsize=64)
def _unpacked(text: str) -> str:
    return text and zlib.decompress(b64decode(text)).decode()


def _launch(source: str, maps: list[dict[str, Any]], headers: str = "", **fields: Any) -> Launch:
    specs = tuple(TensorMap(**_frozen(spec)) for spec in maps)
    return Launch(source=_unpacked(headers) + source, maps=specs, **_frozen(fields))


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
