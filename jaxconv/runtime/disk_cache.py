"""Keeps cubins between processes. An entry is the SHA-256 of its content, then the content."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_DIGEST_BYTES = sha256().digest_size


def folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JAXCONV_CACHE_DIR") or Path(user_cache, "jaxconv"))


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`. If it is missing or damaged it is made again, and stored if the folder allows."""
    path = folder() / f"{sha256(key.encode()).hexdigest()}.cubin"
    with suppress(OSError):
        entry = path.read_bytes()
        if sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]

    content = make()
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(sha256(content).digest() + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return content
