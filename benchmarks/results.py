"""The file of results. Each benchmark writes its own section, and report.py turns the committed copy into the docs.

lax and PyTorch, the *peers*, take long to compile. A run that leaves them out keeps their published times, if those
are from the same model of GPU. The section "peers" has the GPU and the versions behind each section's times.
"""

import argparse
import atexit
import importlib.util
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

from benchmarks import held
from jaxconv.gpu import TARGETS
from jaxconv.runtime import device, nvrtc

T = TypeVar("T")
Row = dict[str, Any]
PUBLISHED = Path(__file__).with_name("results.json")
READY, DONE = "ready to be timed", "done with the GPU"
_NAMES = ("job", "family", "name", "pass", "model")
_OF_PEERS = re.compile("lax_|torch_|first_call_s$")  # A first call means little without lax's on the same host.


def parser(
    description: str | None, subject: str, *, json: bool = True, limits: bool = False
) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("patterns", nargs="*", help=f"run only the {subject} that match one of these regexes")
    if json:
        made.add_argument("--json", type=Path, default=Path("build/results.json"), help="the file for the results")
        made.add_argument("--in-turn", action="store_true", help="compile, and then wait until the input is closed")
    if limits:
        made.add_argument(
            "--limits", choices=TARGETS, action=_Hold, help="keep to this card's instructions and shared memory"
        )
    return made


class _Hold(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if device.present_gpu():
            held.hold(values)
        setattr(namespace, self.dest, values)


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


def make_room_for_torch(parser: argparse.ArgumentParser) -> None:
    """Call it before JAX's backends start."""
    if not importlib.util.find_spec("torch"):
        parser.error("--torch needs PyTorch, which is not installed")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")


def await_turn(arguments: argparse.Namespace) -> None:
    """renew.py lets many benchmarks compile side by side, and then gives each the GPU alone."""
    if arguments.in_turn:
        atexit.register(print, DONE, flush=True)  # The next need not wait for the rest of a slow exit.
        print(READY, flush=True)
        sys.stdin.read()


def name_of(row: Row) -> tuple[str, ...]:
    return tuple(row[key] for key in _NAMES if key in row)


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write(path: Path, section: str, rows: Sequence[Row]) -> list[Row]:
    """Replaces one section, and returns its rows with the peers' times."""
    setting = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "nvrtc": "{}.{}".format(*nvrtc.version())}
    published, sections = read(PUBLISHED), read(path)
    peers = [each for each in published["peers"] if (each["section"], each["gpu"]) == (section, setting["gpu"])]
    kept = {name_of(row): _of_peers(row) for row in published.get(section, ())} if peers else {}
    if any(map(_of_peers, rows)):
        torch = getattr(sys.modules.get("torch"), "__version__", peers[0]["torch"] if peers else None)
        peers = [{"section": section, "gpu": setting["gpu"], "jax": setting["jax"], "torch": torch}]
    rows = [row | kept.get(name_of(row), {}) | _of_peers(row) for row in rows]
    peers += [each for each in sections.get("peers", ()) if each["section"] != section]
    store(path, sections | {"setting": [setting], "peers": peers, section: rows})
    return rows


def _of_peers(row: Row) -> Row:
    return {key: value for key, value in row.items() if _OF_PEERS.match(key) and value is not None}


def store(path: Path, sections: Mapping[str, Sequence[Row]]) -> None:
    """Each row has a line of its own, for the sake of diffs."""
    texts = (f'"{name}": [\n' + ",\n".join(map(json.dumps, each)) + "\n]" for name, each in sections.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(texts) + "\n}\n")
