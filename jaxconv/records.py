"""Versioned JSON files of nested dataclasses. What is read is checked against the fields' types."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

T = TypeVar("T")

_NAMES = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def write(path: str | os.PathLike[str], record: Any) -> None:
    Path(path).write_text(json.dumps(asdict(record), indent=1) + "\n")


def read(path: str | os.PathLike[str], readers: Mapping[int, Callable[[Any], T]]) -> T:
    """`readers` has a function for each version, which takes the file's JSON value."""
    try:
        value, newest = json.loads(Path(path).read_bytes()), max(readers)
        version = parsed(value.get("version", newest), int, "version") if isinstance(value, dict) else newest
        if version not in readers:
            raise ValueError(
                f"version is {version!r}, but this jaxconv reads versions {min(readers)} to {newest}. Upgrade it"
            )
        return readers[version](value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {os.fspath(path)}: {error}") from None


def parsed(value: Any, kind: Any, place: str = "") -> Any:
    """`place` names the value in errors. A field of type Any is left as JSON."""

    def refusal(allowed: str) -> ValueError:
        return ValueError(f"{place or 'the file'} must be {allowed}, got {json.dumps(value)[:80]}")

    if kind is Any:
        return value
    if get_origin(kind) is UnionType:
        (inner,) = set(get_args(kind)) - {NoneType}
        return None if value is None else parsed(value, inner, place)
    if get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise refusal("a list")
        return tuple(parsed(item, get_args(kind)[0], f"{place}[{index}]") for index, item in enumerate(value))
    if is_dataclass(kind) and isinstance(kind, type):
        known, prefix = {field.name: field for field in fields(kind)}, f"{place}." if place else ""
        if not isinstance(value, dict):
            raise refusal(f"an object with the keys {', '.join(known)}")
        for name in value.keys() - known.keys():
            raise ValueError(f"{prefix}{name} is not one of the keys {', '.join(known)}")
        for name in (name for name, field in known.items() if field.default is MISSING and name not in value):
            raise ValueError(f"{prefix}{name} is missing")
        members = {name: parsed(item, known[name].type, prefix + name) for name, item in value.items()}
        try:
            return kind(**members)
        except ValueError as error:  # A record's own checks start with the name of the field.
            raise ValueError(f"{prefix}{error}") from None
    if issubclass(kind, Enum):
        if value not in list(kind):
            raise refusal(f"one of {', '.join(kind)}")
        return kind(value)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise refusal(_NAMES[kind])
    return value
