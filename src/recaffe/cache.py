"""Compiled code and tuning results on disk.

The cache may be shared between processes, damaged, deleted, read-only or absent: an entry is
written whole or not at all, and carries a checksum.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import uuid
from pathlib import Path

_CHECKSUM_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("RECAFFE_CACHE") or _default_folder())


def load(kind: str, key: str) -> bytes | None:
    """An entry's contents, or None if it is absent or damaged.

    `key` must name all that the entry depends on: source, options, device and driver.
    """
    try:
        stored = _path(kind, key).read_bytes()
    except OSError:
        return None
    contents = stored[_CHECKSUM_BYTES:]
    return contents if stored[:_CHECKSUM_BYTES] == _checksum(key, contents) else None


def store(kind: str, key: str, contents: bytes) -> bool:
    """Write an entry, and return whether that was possible."""
    path = _path(kind, key)
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(_checksum(key, contents) + contents)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
        return False
    return True


def _path(kind: str, key: str) -> Path:
    return folder() / kind / hashlib.sha256(key.encode()).hexdigest()[:32]


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


@functools.cache
def _default_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("recaffe", appauthor=False)
