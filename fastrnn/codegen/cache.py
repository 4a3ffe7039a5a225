"""Machine code on disk: `read(key)` returns the bytes of an earlier `write(key, code)`, or None.

The caller's key must identify the code completely (see `cache_key.py`). Files are written atomically, so concurrent
writers do not collide, and carry a checksum of key and code, so a damaged or misnamed file is a cache miss.
"""

import hashlib
import os
import re
import stat
from collections import Counter
from contextlib import suppress
from pathlib import Path

import platformdirs

from fastrnn.files import write_atomically

MAX_CACHE_BYTES = 128_000_000
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Eviction removes only these, since the directory may hold other files. The second form is that of fastrnn 0.1.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.fastrnn|.+\.float(32|64)-[0-9a-f]{20}\.bin")
_unlisted_allowances: Counter[Path] = Counter()  # the bytes that this process may write before it evicts again


def _is_trusted(status: os.stat_result) -> bool:
    """Only this user or root can write it. Write access to the cache is the ability to run code in this process."""
    if os.name != "posix":
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_trusted_or_absent(directory: Path) -> bool:
    try:
        return _is_trusted(directory.stat())
    except OSError:
        return True


def get_cache_directory() -> Path | None:
    """FASTRNN_CACHE_DIR or the user's cache directory; a private subdirectory of it if other users can write there.

    None if caching is off, because there is no home directory or the subdirectory is not trusted either.
    """
    try:
        name = os.environ.get("FASTRNN_CACHE_DIR") or platformdirs.user_cache_dir("fastrnn", appauthor=False)
        directory = Path(name).expanduser()
    except (RuntimeError, KeyError, ValueError, OSError):  # how pathlib and platformdirs report an unknown home
        return None
    if not _is_trusted_or_absent(directory):
        directory /= f"user-{os.geteuid()}"
    return directory if _is_trusted_or_absent(directory) else None


def _get_entry_path(key: str) -> Path | None:
    directory = get_cache_directory()
    return directory and directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.fastrnn"


def _compute_checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key.encode()).digest() + code).digest()


def _evict_entries(directory: Path) -> int:
    """Remove the least recently used entries until 1% of MAX_CACHE_BYTES is free, and return that many bytes."""
    entries = []
    for path in directory.iterdir():
        if _ENTRY_NAME.fullmatch(path.name):
            with suppress(OSError):  # another process may evict at the same time
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = allowance = MAX_CACHE_BYTES // 100
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            with suppress(OSError):
                path.unlink()
    return allowance


def read(key: str) -> bytes | None:
    """The code saved under `key`, or None if its file is absent, damaged or untrusted."""
    if (path := _get_entry_path(key)) is None:
        return None
    try:
        with path.open("rb") as file:
            content = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(key, code):
        return None
    with suppress(OSError):
        os.utime(path)  # the modification time orders eviction, since many file systems do not record access times
    return code


def write(key: str, code: bytes) -> None:
    """Save `code` under `key`. Errors are ignored: their only effect is a later cache miss."""
    if (path := _get_entry_path(key)) is None:
        return
    with suppress(OSError):
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        with write_atomically(path, 0o644) as file:
            file.write(_compute_checksum(key, code) + code)
        # Listing a directory of thousands of entries takes longer than compiling a region.
        _unlisted_allowances[path.parent] -= len(code) + _CHECKSUM_BYTES
        if _unlisted_allowances[path.parent] < 0:
            _unlisted_allowances[path.parent] = _evict_entries(path.parent)
