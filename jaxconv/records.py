"""Versioned JSON files of nested dataclasses. What is read is checked against the fields' types."""

import json
import os
from dataclasses import MISSING, asdict, fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

T = TypeVar("T")

_NAMES = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def write(path: str | os.PathLike[str], record: Any) -> None:
    Path(path).write_text(json.dumps(asdict(record), indent=1) + "\n")


def read(path: str | os.PathLike[str], kind: type[T], version: int) -> T:
    try:
        value = json.loads(Path(path).read_bytes())
        if isinstance(value, dict) and _parsed(value.get("version", version), int, "version") != version:
            raise ValueError(f"version is {value['version']!r}, but this jaxconv reads version {version}. Upgrade it")
        return _parsed(value, kind, "")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {os.fspath(path)}: {error}") from None


def _parsed(value: Any, kind: Any, place: str) -> Any:
    def refusal(allowed: str) -> ValueError:
        return ValueError(f"{place or 'the file'} must be {allowed}, got {json.dumps(value)[:80]}")

    if get_origin(kind) is UnionType:
        (inner,) = set(get_args(kind)) - {NoneType}
        return None if value is None else _parsed(value, inner, place)
    if get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise refusal("a list")
        return tuple(_parsed(item, get_args(kind)[0], f"{place}[{index}]") for index, item in enumerate(value))
    if is_dataclass(kind) and isinstance(kind, type):
        known, prefix = {field.name: field for field in fields(kind)}, f"{place}." if place else ""
        if not isinstance(value, dict):
            raise refusal(f"an object with the keys {', '.join(known)}")
        for name in value.keys() - known.keys():
            raise ValueError(f"{prefix}{name} is not one of the keys {', '.join(known)}")
        for name in (name for name, field in known.items() if field.default is MISSING and name not in value):
            raise ValueError(f"{prefix}{name} is missing")
        return kind(**{name: _parsed(item, known[name].type, prefix + name) for name, item in value.items()})
    if issubclass(kind, Enum):
        if value not in list(kind):
            raise refusal(f"one of {', '.join(kind)}")
        return kind(value)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise refusal(_NAMES[kind])
    return value
