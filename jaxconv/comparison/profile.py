"""Says where the GPU's time in a loop goes, and which of the user's lines XLA's kernels come from."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jaxconv.comparison.loop import Loop
from jaxconv.runtime import timing

_CALLS = 5
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%(\S+) = .*stack_frame_id=(\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Kernel:
    """One of XLA's, with its time in each step. `source` is empty if the kernel is a library's."""

    name: str
    ms: float
    source: str


@dataclass(frozen=True)
class Profile:
    """The times are those of one step. XLA's kernels come the largest first."""

    busy_ms: float
    kernels_ms: float
    launches: int
    xla_kernels: tuple[Kernel, ...]


def profiled(loop: Loop, is_users: Callable[[str], bool]) -> Profile:
    """`is_users` tells the user's files from libraries."""
    work, durations = timing.device_work(loop.runner(_CALLS)), Counter[str]()
    ours = [each for each in work if each.name.startswith("jaxconv_")]
    for each in work:
        if not each.name.startswith("jaxconv_"):
            durations[each.name] += round(each.end_ns - each.start_ns)
    lines = source_lines(loop.compiled.as_text() or "", is_users)
    busy_ms, kernels_ms = (timing.union_length(each[:2] for each in own) / 1e6 / _CALLS for own in (work, ours))
    kernels = (Kernel(name, ns / 1e6 / _CALLS, lines.get(name, "")) for name, ns in durations.most_common())
    return Profile(busy_ms, kernels_ms, round(len(work) / _CALLS), tuple(kernels))


def source_lines(text: str, is_users: Callable[[str], bool]) -> dict[str, str]:
    """From a compiled program's text. XLA names a kernel after its instruction, with underscores for other marks."""
    files = dict(re.findall(r'^(\d+) "(.*)"$', text.partition("\nFunctionNames")[0], re.MULTILINE))
    places = re.findall(r"^(\d+) {file_name_id=(\d+) .*? line=(\d+)", text, re.MULTILINE)
    lines = {place: f"{Path(files[file]).name}:{line}" for place, file, line in places if is_users(files[file])}
    frames: dict[int, str] = {}
    for frame, place, parent in re.findall(r"^(\d+) {file_location_id=(\d+) parent_frame_id=(\d+)", text, re.MULTILINE):
        frames[int(frame)] = lines.get(place) or frames.get(int(parent) - 1, "")  # The text counts parents from 2.
    return {re.sub(r"\W", "_", name): frames.get(int(frame), "") for name, frame in _INSTRUCTION.findall(text)}
