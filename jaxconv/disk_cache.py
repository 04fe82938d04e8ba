"""Keeps cubins and the planner's answers between processes. An entry is its content's SHA-256, then the content."""

import os
import threading
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_DIGEST_BYTES = sha256().digest_size
_DEFAULT_MIB = 256
_BLOCK_BYTES = 4096  # What even the smallest file takes.
KERNEL, ANSWER = ".cubin", ".answer"

_lock = threading.Lock()
_room: dict[tuple[Path, int], int] = {}
missed = threading.Event()  # Whether this process has asked for an entry that was not there.


def folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JAXCONV_CACHE_DIR") or Path(user_cache, "jaxconv"))


def limit() -> int:
    text = os.environ.get("JAXCONV_CACHE_MIB") or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise ValueError(f"JAXCONV_CACHE_MIB must be a whole number of MiB, 0 or more, got {text!r}")
    return int(text) << 20


def entries(suffixes: Iterable[str] = (KERNEL, ANSWER)) -> dict[Path, os.stat_result]:
    """With the drafts that a killed process has left. Other files in the folder are not ours."""
    found = {}
    with suppress(OSError):
        for path in (each for end in suffixes for each in folder().glob("[0-9a-f]" * 2 * _DIGEST_BYTES + end + "*")):
            with suppress(OSError):  # Another process may have removed it.
                found[path] = path.stat()
    return found


def size_of(status: os.stat_result) -> int:
    return max(_BLOCK_BYTES, status.st_size)


def cached(key: str, make: Callable[[], bytes], suffix: str = KERNEL) -> bytes:
    """The entry for `key`. If it is missing or damaged it is made again, and stored if the folder allows."""
    path, most_bytes = folder() / f"{sha256(key.encode()).hexdigest()}{suffix}", limit()
    with suppress(OSError):
        entry = path.read_bytes()
        if sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            with suppress(OSError):
                os.utime(path)
            return entry[_DIGEST_BYTES:]

    missed.set()
    content = make()
    draft = path.with_suffix(f"{suffix}-{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(sha256(content).digest() + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _keep_within(most_bytes, max(_BLOCK_BYTES, _DIGEST_BYTES + len(content)))
    return content


def _keep_within(most_bytes: int, added_bytes: int) -> None:
    """Listing the folder is slow, so it is done only when the room that was last seen is used up."""
    with _lock:
        key = (folder(), most_bytes)
        _room[key] = _room.get(key, 0) - added_bytes
        if _room[key] >= 0:
            return
        found = entries()
        used = sum(map(size_of, found.values()))
        allowed = most_bytes if used <= most_bytes else 0.9 * most_bytes
        for path in sorted(found, key=lambda path: found[path].st_mtime_ns):
            if used > allowed:
                path.unlink(missing_ok=True)
                used -= size_of(found[path])
        _room[key] = most_bytes - used
