"""The file of results. Each benchmark writes its own section, and report.py turns the committed copy into the docs."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxconv.runtime import device, nvrtc

T = TypeVar("T")
Row = dict[str, Any]
PUBLISHED = Path(__file__).with_name("results.json")


def parser(description: str | None, subject: str, *, json: bool = True) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("patterns", nargs="*", help=f"run only the {subject} that match one of these regexes")
    if json:
        made.add_argument("--json", type=Path, default=Path("build/results.json"), help="the file for the results")
    return made


def chosen(
    parser: argparse.ArgumentParser, patterns: Sequence[str], named: Mapping[str, T], *, needs_gpu: bool = True
) -> dict[str, T]:
    """What the patterns pick. It ends the program if that is nothing, or if a GPU is missing."""
    try:
        pattern = re.compile("|".join(patterns))
    except re.error as error:
        parser.error(f"patterns must be regular expressions, got {patterns}: {error}")
    picked = {name: value for name, value in named.items() if pattern.search(name)}
    if not picked:
        parser.error(f"patterns must match some of {', '.join(named)}, got {patterns}")
    if needs_gpu and device.present_gpu() is None:
        parser.error("the benchmark needs an NVIDIA GPU, and JAX finds none")
    return picked


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write(path: Path, section: str, rows: Sequence[Row]) -> None:
    """Replaces one section. Each row has a line of its own, for the sake of diffs."""
    setting = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "nvrtc": "{}.{}".format(*nvrtc.version())}
    sections = read(path) | {"setting": [setting], section: rows}
    texts = (f'"{name}": [\n' + ",\n".join(map(json.dumps, each)) + "\n]" for name, each in sections.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(texts) + "\n}\n")


def peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes
