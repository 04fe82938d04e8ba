"""Compiles kernels side by side, and each only once."""

import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from pathlib import Path

from jaxconv import disk_cache
from jaxconv.kernels.source import ROOT
from jaxconv.runtime import nvrtc
from jaxconv.runtime.helpers import Helpers

_lock, _helpers = threading.Lock(), Helpers(here=2)
_cubins: dict[tuple[str, str], Future[bytes]] = {}
_unclaimed: set[tuple[str, str]] = set()  # Those that were started ahead, and that nothing has asked for since.


def submit(source: str, architecture: str) -> Future[bytes]:
    """Starts compiling, unless this kernel is done or under way."""
    with _lock:
        _unclaimed.discard((source, architecture))
        future = _cubins.get((source, architecture))
        if future is None or (future.done() and future.exception()):
            future = _cubins[source, architecture] = _pool().submit(compiled, source, architecture)
        return future


@contextmanager
def ahead() -> Iterator[Callable[[str, str], None]]:
    """Gives a `submit` for kernels that may not be needed. Those that have not begun at its end are dropped."""
    keys: list[tuple[str, str]] = []

    def start(source: str, architecture: str) -> None:
        with _lock:
            if (key := (source, architecture)) not in _cubins:
                _cubins[key] = _pool().submit(compiled, source, architecture)
                _unclaimed.add(key)
                keys.append(key)

    try:
        yield start
    finally:
        with _lock:
            for key in keys:
                if key in _unclaimed and _cubins[key].cancel():
                    del _cubins[key]
                _unclaimed.discard(key)


@cache
def _pool() -> ThreadPoolExecutor:
    """It is made at first use, because only Linux can tell which cores a process has."""
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="jaxconv")


def compiled(source: str, architecture: str) -> bytes:
    architecture = nvrtc.nearest(architecture)
    if folder := os.environ.get("JAXCONV_DUMP_DIR"):
        return _compile_dumped(source, architecture, Path(folder))
    key = repr((nvrtc.version(), nvrtc.OPTIONS, architecture, source))
    return disk_cache.cached(key, lambda: _helpers.compiled(source, architecture))


def _compile_dumped(source: str, architecture: str, folder: Path) -> bytes:
    """Writes the source and the cubin, which has line numbers that lead profilers to that file and to our headers."""
    (name,) = re.findall(r"^(\w+)\(const __grid_constant__", source, re.MULTILINE)
    path = folder.absolute() / f"{name}-{sha256(source.encode()).hexdigest()[:8]}.cu"

    def located(match: re.Match[str]) -> str:
        line, file = (source.count("\n", 0, match.start()) + 2, path) if match[1] == "config" else (1, ROOT / match[1])
        return f"#line {line} {json.dumps(str(file))}"

    text = re.sub(r'^#line 1 "(.+)"$', located, source, flags=re.MULTILINE)
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    cubin = nvrtc.compile_cubin(text, architecture, "-lineinfo")[0]
    path.with_suffix(".cubin").write_bytes(cubin)
    return cubin
