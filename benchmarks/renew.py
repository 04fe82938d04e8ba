"""Renews all of jaxconv's own published figures. With --peers it renews those of lax and PyTorch too.

Without the peers, all benchmarks compile side by side, each in a few processes, and then take the GPU in turn. The
peers choose their kernels by timing, so with them the benchmarks run one after the other.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from benchmarks import results, workloads
from benchmarks.steps.catalog import STEPS

_HERE = Path(__file__).parent


class Section(NamedTuple):
    """The benchmark's module and its arguments, with or without the peers. `names` are dealt out to `processes`."""

    command: Sequence[str]
    names: Sequence[str] = ("",)
    processes: int = 1
    alone: Sequence[str] = ("--no-lax",)
    with_peers: Sequence[str] = ()


def _labels(name: str) -> list[str]:
    return [f"^{re.escape(each.label)}$" for each in workloads.read(name)]


def sections() -> dict[str, Section]:
    files = {name: ("layers", f"--csv={_HERE / name}.csv") for name in ("cliffs", "sweep", "close", "unseen")}
    alone = {name: ("layers", f"--csv={_HERE / name}.csv", "--no-lax") for name in ("slow_kinds", "fp8")}
    return {
        **{name: Section(command, _labels(name), 3 if name == "sweep" else 1) for name, command in files.items()},
        **{name: Section(command, _labels(name)) for name, command in alone.items()},
        "sm_80": Section(("layers", "--family=mma", "--limits=sm_80", "--no-lax"), ["^dense2d/(?!resnet50_56)"]),
        "sm_89": Section(("layers", "--family=mma", "--limits=sm_89", "--no-lax"), ["^dense2d/(?!resnet50_56)"]),
        "fusion": Section(["fusion"]),
        "jobs": Section(["jobs"], alone=()),
        "missing": Section(["missing"]),
        "held_out": Section(
            ("layers", "--held-out", "--candidates", "--no-lax"), _labels("held_out"), 8, (), ["--torch"]
        ),
        "layers": Section(["layers"], _labels("workloads"), 3, with_peers=["--torch"]),
        "steps": Section(["steps", "--held"], [f"^{name}$" for name in STEPS], len(STEPS), with_peers=["--torch"]),
    }


def _command(section: Section, path: Path, *arguments: str) -> list[str]:
    return [
        sys.executable,
        "-m",
        f"benchmarks.{section.command[0]}",
        *section.command[1:],
        f"--json={path}",
        *arguments,
    ]


def _in_turn(chosen: dict[str, Section], path: Path, folder: Path) -> list[str]:
    """Returns the sections that failed, which keep their old rows.

    Steps use the GPU as they compile, so they compile first. They are timed last, since they also need a quiet host.
    """
    start, failed = time.perf_counter(), []
    started: dict[str, list[subprocess.Popen[str]]] = {name: [] for name in chosen}
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TQDM_DISABLE": "1"}
    for name, section in chosen.items():
        for index in range(section.processes):
            names = section.names[index :: section.processes]
            command = _command(section, folder / f"{name}_{index}.json", "--in-turn", *section.alone, *names)
            command = command if name == "steps" else ["nice", *command]
            started[name].append(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=variables, text=True))
    for process in started.get("steps", ()):
        _await(process, results.READY)
    for name, processes in started.items():
        for process in processes:
            if name != "steps":
                _await(process, results.READY)
            assert process.stdin
            process.stdin.close()
            _await(process, results.DONE)
        if codes := [code for process in processes if (code := process.wait())]:
            failed.append(name)
        else:
            _merge(name, [results.read(folder / f"{name}_{index}.json") for index in range(len(processes))], path)
        outcome = f"FAILED, with exit codes {codes}" if codes else "timed"
        print(f"{time.perf_counter() - start:4.0f} s: {name} {outcome}", flush=True)
    return failed


def _await(process: subprocess.Popen[str], words: str) -> None:
    """A process that fails just ends."""
    next((line for line in process.stdout or () if words in line), None)


def _merge(name: str, parts: Sequence[dict[str, list[results.Row]]], path: Path) -> None:
    """The rows keep their published order."""
    places = {results.name_of(row): place for place, row in enumerate(results.read(results.PUBLISHED).get(name, ()))}
    rows = sorted(
        (row for part in parts for row in part[name]), key=lambda row: places.get(results.name_of(row), len(places))
    )
    old = results.read(path)
    peers = [each for each in old.get("peers", ()) if each["section"] != name] + parts[0]["peers"]
    results.store(path, old | {"setting": parts[0]["setting"], "peers": peers, name: rows})


def main(argv: Sequence[str] | None = None) -> None:
    parser = results.parser(__doc__, "sections", json=False)
    parser.add_argument("--json", type=Path, default=results.PUBLISHED, help="the file for the results")
    parser.add_argument("--peers", action="store_true", help="also time lax and PyTorch, which takes about an hour")
    arguments = parser.parse_args(argv)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process only looks for the GPU.
    chosen = results.chosen(parser, arguments.patterns, sections())
    if arguments.peers:
        commands = {
            name: _command(each, arguments.json, *each.with_peers, *each.names) for name, each in chosen.items()
        }
        failed = [name for name, command in commands.items() if subprocess.run(command).returncode]
    else:
        with tempfile.TemporaryDirectory() as folder:
            failed = _in_turn(chosen, arguments.json, Path(folder))
    if failed:
        sys.exit(f"these sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
