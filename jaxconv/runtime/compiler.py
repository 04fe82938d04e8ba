"""Compiles kernels side by side, and each only once."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

from jaxconv.runtime import disk_cache, nvrtc

_lock = threading.Lock()
_cubins: dict[tuple[str, str], Future[bytes]] = {}


def submit(source: str, architecture: str) -> Future[bytes]:
    """Starts compiling, unless this kernel is done or under way."""
    with _lock:
        future = _cubins.get((source, architecture))
        if future is None or (future.done() and future.exception()):
            future = _cubins[source, architecture] = _pool().submit(_compile, source, architecture)
        return future


@cache
def _pool() -> ThreadPoolExecutor:
    """It is made at first use, because only Linux can tell which cores a process has."""
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="jaxconv")


def _compile(source: str, architecture: str) -> bytes:
    architecture = nvrtc.nearest(architecture)
    key = repr((nvrtc.version(), nvrtc.OPTIONS, architecture, source))
    return disk_cache.cached(key, lambda: nvrtc.compile_cubin(source, architecture)[0])
