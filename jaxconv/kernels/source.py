"""Writes the source of one kernel: its headers, a config struct and an entry point.

Only numbers, enums and records of them can be written, so no user's text reaches the compiler.
"""

import re
from collections.abc import Mapping
from dataclasses import astuple, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path

from jaxconv.problem import Activation, Pass

ROOT = Path(__file__).parent
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_DROPPED = re.compile(r'^#include ".+"$|^#pragma once$| *//.*$', re.MULTILINE)


class CType(Enum):
    bfloat16 = "bf16"
    float16 = "f16"
    float32 = "float"
    float64 = "double"
    int32 = "int"
    int64 = "i64"


def kernel_source(header: str, function: str, name: str, config: Mapping[str, object], min_blocks: int = 1) -> str:
    """A whole translation unit whose entry point `name` calls `function<Config>`. `config` must hold `threads`."""
    members = "".join(f"  {_member(key, value)};\n" for key, value in config.items())
    return (
        f'{_flattened(header)}#line 1 "config"\nnamespace jaxconv {{\nstruct Config {{\n{members}}};\n'
        f'extern "C" __global__ void __launch_bounds__(Config::threads, {min_blocks:d})\n'
        f"{name}(const __grid_constant__ Arguments arguments) {{ {function}<Config>(arguments); }}\n}}\n"
    )


@cache
def _flattened(header: str) -> str:
    """The header after all that it includes, each once, without comments and with its own line numbers."""
    texts: dict[str, str] = {}

    def visit(path: str) -> None:
        if path not in texts:
            text = (ROOT / path).read_text()
            for included in _INCLUDE.findall(text):
                visit(included)
            texts[path] = f'#line 1 "{Path(path).name if Path(path).is_absolute() else path}"\n{_DROPPED.sub("", text)}'

    visit(header)
    return "".join(texts.values())


def _member(key: str, value: object) -> str:
    if isinstance(value, CType):
        return f"using {key} = {value.value}"
    if isinstance(value, tuple):
        return f"static constexpr {_type(value[0])} {key}[] = {_literal(value)}"
    return f"static constexpr {_type(value)} {key} = {_literal(value)}"


def _type(value: object) -> str:
    return "i64" if type(value) is int and abs(value) >= 2**31 else type(value).__name__


def _literal(value: object) -> str:
    if isinstance(value, Pass | Activation):
        return f"{type(value).__name__}::{value}"
    if isinstance(value, int):
        return str(value).lower() if isinstance(value, bool) else f"{value:d}"
    if is_dataclass(value) and not isinstance(value, type):
        value = astuple(value)
    if isinstance(value, tuple):
        return f"{{{', '.join(map(_literal, value))}}}"
    raise TypeError(f"a kernel's config takes integers, enums and records of them, got {value!r}")
