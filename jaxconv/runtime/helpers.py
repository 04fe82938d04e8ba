"""Runs NVRTC in further processes. It holds one lock for a fifth of its time, so threads alone fill only a few cores.

A helper is nvrtc.py run as a script, which imports neither JAX nor the user's program. All end when all is compiled.
"""

import os
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from subprocess import DEVNULL, Popen, TimeoutExpired

from jaxconv.runtime import nvrtc

_PATIENCE_S = 2


class _Helper:
    """It talks through its standard input, since anything may print to its output."""

    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):  # That would start the user's program again.
            raise OSError("this program has no Python interpreter of its own")
        command, path = [sys.executable, "-P", nvrtc.__file__], os.pathsep.join(map(str, sys.path))
        self._line, far_end = Pipe()
        with far_end:
            self._process = Popen(
                command, stdin=far_end.fileno(), stdout=DEVNULL, stderr=DEVNULL, env=os.environ | {"PYTHONPATH": path}
            )

    def compiled(self, source: str, architecture: str) -> bytes:
        self._line.send((nvrtc.version(), source, architecture))
        return self._line.recv_bytes()

    def dismiss(self) -> None:
        """Lets an idle one leave by itself, as compute-sanitizer crashes if a process under it is killed."""
        with suppress(OSError):
            self._line.send((None,))

    def end(self) -> None:
        with self._line, self._process:
            with suppress(TimeoutExpired):
                self._process.wait(_PATIENCE_S)
            self._process.kill()


class Helpers:
    """So many kernels at a time are compiled `here`, which saves small programs the start of a process."""

    def __init__(self, here: int) -> None:
        self._places, self._lock = threading.Semaphore(here), threading.Lock()
        self._idle: list[_Helper] = []
        self._busy = 0

    def compiled(self, source: str, architecture: str) -> bytes:
        """Whatever a helper does not deliver is compiled here, so that any error is raised as NVRTC gives it."""
        with self._lock:
            self._busy += 1
        is_here = self._places.acquire(blocking=False)
        try:
            return (not is_here and self._by_helper(source, architecture)) or nvrtc.compile_cubin(source, architecture)[
                0
            ]
        finally:
            if is_here:
                self._places.release()
            with self._lock:
                self._busy -= 1
                done, self._idle = ([], self._idle) if self._busy else (self._idle, [])
            for each in done:
                each.dismiss()
            for each in done:
                each.end()

    def _by_helper(self, source: str, architecture: str) -> bytes | None:
        with self._lock:
            helper = self._idle.pop() if self._idle else None
        try:
            cubin = (helper := helper or _Helper()).compiled(source, architecture)
        except (OSError, EOFError):
            if helper:
                helper.end()
            return None
        with self._lock:
            self._idle.append(helper)
        return cubin
