"""The caches: recent kernels in memory, and source, plans and binaries on disk.

The disk cache is only ever an optimisation. An entry that is missing, damaged or cannot be written costs a compile.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import stat
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..launch import plan
from .scope import is_switched_on

_Value = TypeVar("_Value")
_FOLDER = "tile-workbench-1"
_DEFAULT_LIMIT_MB = 1024
_DIGEST_BYTES = 32
_enabled = True


class Recent(Generic[_Value]):
    """A mapping that forgets what was used longest ago."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, _Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Value | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def setdefault(self, key: Hashable, value: _Value) -> _Value:
        with self._lock:
            value = self._items.setdefault(key, value)
            while len(self._items) > self._capacity:
                self._items.popitem(last=False)
            return value

    def clear(self) -> None:
        with self._lock:
            self._items.clear()

    def __len__(self) -> int:
        return len(self._items)


#: Kernels, with their traces and loaded modules.
KERNELS: Recent[Any] = Recent(64)


def disable_cache() -> None:
    """Compile every kernel afresh. A `jit` function still remembers the kernels that it has made."""
    global _enabled
    _enabled = False


def enable_cache() -> None:
    global _enabled
    _enabled = True


def is_cache_enabled() -> bool:
    return _enabled and not is_switched_on("TILELANG_DISABLE_CACHE")


def clear_cache() -> None:
    """Forget every cached kernel, in memory and on disk."""
    KERNELS.clear()
    with contextlib.suppress(OSError):
        _trim(_private_folder(), 0)


def cache_dir() -> str:
    return os.path.expanduser(os.environ.get("TILELANG_CACHE_DIR") or "~/.tilelang/cache")


def digest(*parts: Any) -> str:
    """A key for plain data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


@functools.cache
def compiler_digest() -> str:
    """Stands for our own version, which a release number would not do for an edited checkout."""
    root, hashed = Path(__file__).parents[2], hashlib.sha256()
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", "kernels"})
        for name in sorted(names):
            with contextlib.suppress(OSError):
                hashed.update(name.encode() + Path(folder, name).read_bytes())
    return hashed.hexdigest()


def _private_folder() -> Path:
    """Entries are code that we will run, so nobody else may be able to write them. Raises `OSError` if they can."""
    folder = Path(cache_dir(), _FOLDER)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not private")
    return folder


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def read(key: str) -> tuple[Any, bytes] | None:
    """The JSON and the bytes that were stored under a `digest`."""
    if not is_cache_enabled():
        return None
    try:
        path = _private_folder() / key
        data = path.read_bytes()
        if data[:_DIGEST_BYTES] != _checksum(key, data[_DIGEST_BYTES:]):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return plan.unpack(data[_DIGEST_BYTES:])
    except (OSError, ValueError):
        return None


def write(key: str, header: Any, payload: bytes = b"") -> None:
    """Store an entry, so that a reader sees all of it or none."""
    if not is_cache_enabled():
        return
    body = plan.pack(header, payload)
    with contextlib.suppress(OSError):
        folder = _private_folder()
        descriptor, partial = tempfile.mkstemp(dir=folder, prefix="partial-")
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, body) + body)
            os.replace(partial, folder / key)
        except BaseException:
            os.unlink(partial)
            raise
        _account(folder, _DIGEST_BYTES + len(body))


def _limit() -> int:
    try:
        return int(float(os.environ.get("TILELANG_CACHE_LIMIT_MB", _DEFAULT_LIMIT_MB)) * 2**20)
    except (ValueError, OverflowError):
        return _DEFAULT_LIMIT_MB * 2**20


def _account(folder: Path, size: int) -> None:
    """Keep the folder within its limit, without listing it after every write.

    The tally gains a byte for each KiB that any process writes. Whoever brings it to a quarter of the limit trims the
    folder to three quarters.
    """
    with open(folder / "tally", "ab") as tally:
        tally.write(b"." * -(-size // 1024))
        if tally.tell() * 1024 < _limit() // 4:
            return
        tally.truncate(0)
    _trim(folder, _limit() * 3 // 4)


def _trim(folder: Path, size: int) -> None:
    """Keep the entries that were used last, up to `size` bytes. What a killed writer left ages like the rest."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    for _, length, path in sorted(entries, reverse=True):
        size -= length
        if size < 0:
            path.unlink(missing_ok=True)
