"""The user's cache directory, and atomic file writes."""

import errno
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

SPACE_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_SPACE_PROBE_BYTES = 2**20

FileStats = dict[str, list[int]]
"""By path: size, modification time and change time; empty for a missing file."""


def get_cache_root() -> Path:
    root = os.environ.get("HARNESS_CACHE") or platformdirs.user_cache_dir("robustness-harness")
    return Path(root).expanduser().absolute()


def cache_folder(name: str) -> Path:
    """Return the cache directory `name`, which all grids share, and create it if it is writable.

    Its parent is `HARNESS_CACHE`, or else the platform's user cache directory.
    """
    directory = get_cache_root() / name
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def pin_cache_root() -> Iterator[None]:
    """Make a relative `HARNESS_CACHE` absolute in the block, where `os.chdir` may be called."""
    if configured := os.environ.get("HARNESS_CACHE"):
        os.environ["HARNESS_CACHE"] = str(get_cache_root())
    try:
        yield
    finally:
        if configured:
            os.environ["HARNESS_CACHE"] = configured


@contextmanager
def replace_atomically(path: Path, is_durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` atomically, if the block ends without an error.

    is_durable: sync the content first, or a power loss can leave `path` empty.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}")
    try:
        yield temporary_path
        if is_durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except Exception as error:
        if code := _find_space_error(error, temporary_path):
            raise OSError(code, os.strerror(code), str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _find_space_error(error: Exception, path: Path) -> int | None:
    """Native writers hide errno behind messages such as "iostream error", so try a write."""
    if not (isinstance(error, OSError) and error.errno in SPACE_ERRORS):
        try:
            with path.open("ab") as file:
                file.write(bytes(_SPACE_PROBE_BYTES))
            return None
        except OSError as write_error:
            error = write_error
    return error.errno if error.errno in SPACE_ERRORS else None


def stat_files(paths: Iterable[str]) -> FileStats:
    stats: FileStats = {}
    for path in paths:
        stats[path] = []
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116  (a Path for each image would triple the time)
            stats[path] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return stats


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, default=str))


def read_json(path: Path) -> Any:
    """Return None if `path` is missing or corrupt, so that the caller recomputes its content."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
