"""Atomic file writes: an error, a signal or a crash leaves the previous file intact."""

import errno
import functools
import os
import re
import shutil
import socket
import stat
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# A temporary file is named <prefix><process ID>-<random>.tmp. The prefix identifies the host, for shared directories.
_TEMPORARY_PREFIX = f".fastrnn-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


@functools.lru_cache(maxsize=256)
def _remove_stale_files(directory: Path) -> None:
    """Remove the temporary files of this host's processes that no longer exist. A process scans `directory` once."""
    with suppress(OSError):
        for name in os.listdir(directory):
            if match := re.fullmatch(re.escape(_TEMPORARY_PREFIX) + r"(\d{1,9})-[0-9a-f]{32}\.tmp", name):
                import psutil

                with suppress(OSError):
                    if not psutil.pid_exists(int(match[1])):
                        (directory / name).unlink()


def _make_temporary_path(directory: Path) -> Path:
    return directory / f"{_TEMPORARY_PREFIX}{os.getpid()}-{uuid.uuid4().hex}.tmp"


def _open_unnamed_file(directory: Path, mode: int) -> BinaryIO:
    """A file in `directory` that the system deletes when it is closed, however the process ends."""
    if hasattr(os, "O_TMPFILE"):
        with suppress(OSError):  # not every file system supports it
            return open(os.open(directory, os.O_TMPFILE | os.O_RDWR, mode), "w+b")
    path, windows_flags = _make_temporary_path(directory), getattr(os, "O_TEMPORARY", 0) | getattr(os, "O_BINARY", 0)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | windows_flags, 0o600)
    if not windows_flags:
        path.unlink()
    return open(descriptor, "w+b")


def _link_or_copy(file: BinaryIO, path: Path, mode: int) -> None:
    """Create `path` with the content of an unnamed file, synchronised to disk."""
    file.flush()
    if hasattr(os, "O_TMPFILE"):
        os.fsync(file.fileno())
        with suppress(OSError):  # a link needs O_TMPFILE and /proc, and some sandboxes refuse it
            # With src_dir_fd, Python calls linkat, which follows the link in /proc. An absolute path ignores its value.
            os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
            return
    file.seek(0)
    with open(path, "xb", opener=functools.partial(os.open, mode=mode)) as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        os.fsync(copy.fileno())


@contextmanager
def write_atomically(target: Path, mode: int = 0o666, *, apply_umask: bool = True) -> Iterator[BinaryIO]:
    """A new binary file with the permissions `mode`, which is renamed to `target` unless the block raises.

    The file has no name during the block. Afterwards it is linked (Linux) or copied to a temporary path, and renamed.
    If the process is killed between those two steps, the next one that writes to the directory removes that path.
    """
    _remove_stale_files(target.parent)
    temporary_path = _make_temporary_path(target.parent)
    try:
        with _open_unnamed_file(target.parent, mode) as file:
            yield file
            _link_or_copy(file, temporary_path, mode)
        if not apply_umask:
            temporary_path.chmod(mode)
        temporary_path.replace(target)
    except OSError as error:
        if _TEMPORARY_PREFIX in str(error.filename):  # the caller does not know that path
            raise OSError(error.errno, error.strerror, os.fspath(target)) from None
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def replace_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends, and is discarded if the block raises.

    As with `open`, a symbolic link is followed, an existing file keeps its permissions and a new one obeys the umask.
    A device or a pipe is written to directly.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    exists = target.exists()
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    mode = stat.S_IMODE(target.stat().st_mode) if exists else 0o666
    try:
        with write_atomically(target, mode, apply_umask=not exists) as file:
            yield file
    except OSError as error:
        if error.filename == os.fspath(target):  # report the path as the caller spelled it
            error.filename = os.fspath(path)
        raise
