"""Repeats the output of a finished run without importing torch, if nothing that it used changed.

This skips the behavior probe, so it is only for runs of built-in components without a download.
"""

import hashlib
import os
import platform
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from harness.errors import is_installed
from harness.utils.files import get_cache_root, read_json, stat_files, write_json

_SHELL_VARIABLES = {"_", "OLDPWD", "SHLVL"}
_SYSTEM_DIRECTORIES = "/proc/", "/sys/", "/dev/"
_PATH_EVENTS = {"open", "os.listdir", "os.scandir"}


@dataclass
class Accesses:
    start_time: int = field(default_factory=time.time_ns)
    paths: set[str] = field(default_factory=set)
    has_network_use: bool = False


_recordings: list[Accesses] = []


@contextmanager
def record_accesses() -> Iterator[Accesses]:
    _install_audit_hook()
    _recordings.append(accesses := Accesses())
    try:
        yield accesses
    finally:
        _recordings.pop()


@cache
def _install_audit_hook() -> None:
    def record_event(event: str, arguments: tuple[Any, ...]) -> None:
        if not _recordings:
            return
        if event == "socket.getaddrinfo":
            _recordings[-1].has_network_use = True
        elif event in _PATH_EVENTS and isinstance(arguments[0], str | os.PathLike):
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)
            _recordings[-1].paths.update([] if is_write else [os.path.abspath(arguments[0])])  # noqa: PTH100

    sys.addaudithook(record_event)


class RerunCache:
    def __init__(self, grid_path: Path, *options: object) -> None:
        """`options`: everything else on the command line that can affect the output."""
        self._grid_path, content = grid_path.expanduser().absolute(), b""
        with suppress(OSError), self._grid_path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        variables = sorted(item for item in os.environ.items() if item[0] not in _SHELL_VARIABLES)
        machine = platform.node(), os.cpu_count(), getattr(os, "process_cpu_count", int)()
        self._key = _hash_values(content, options, variables, machine, sys.executable)
        self._path = get_cache_root() / "reruns" / _hash_values(self._grid_path, Path.cwd())

    def find_output(self) -> tuple[str, int] | None:
        """Return the printed report and the exit status."""
        stored = read_json(self._path)
        if stored and stored["key"] == self._key and stored["files"] == stat_files(stored["files"]):
            return stored["text"], stored["status"]
        return None

    def save_output(
        self, text: str, status: int, accesses: Accesses, paths: Iterable[Path], out: Path
    ) -> None:
        """`paths`: the inputs that may not have been opened from Python."""
        if accesses.has_network_use:
            return
        own_prefixes = f"{out}{os.sep}", f"{get_cache_root()}{os.sep}"
        used = {*accesses.paths, *map(str, paths)} - {str(self._grid_path), str(self._path)}
        used = {name for name in used if not f"{name}{os.sep}".startswith(_SYSTEM_DIRECTORIES)}
        own = {name for name in used if f"{name}{os.sep}".startswith(own_prefixes)}
        code = {name for name in used if is_installed(Path(name)) or name.endswith((".py", ".pyc"))}
        modules = {
            getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]
        }
        code |= {name for name in modules if isinstance(name, str)}
        data = used - own - code - set(sys.path) - {str(Path(name).parent) for name in code}
        inputs = stat_files(_add_siblings(data) | {name for name in code if name.endswith(".py")})
        if all(stat[-1] < accesses.start_time for stat in inputs.values() if stat):
            packages = [name for name in sys.path if is_installed(Path(name))]
            files = inputs | stat_files([*own, *packages, *map(str, (out, *out.rglob("*")))])
            with suppress(OSError):  # the cache may be read-only or full
                write_json(
                    self._path, {"key": self._key, "files": files, "text": text, "status": status}
                )


def _add_siblings(paths: set[str]) -> set[str]:
    """Native code may read a file beside one that Python opened, and a new file may matter too."""
    siblings = set(paths)
    for directory in {os.path.dirname(path) for path in paths if os.path.isfile(path)}:  # noqa: PTH113, PTH120
        with suppress(OSError), os.scandir(directory) as entries:
            siblings |= {directory, *(entry.path for entry in entries if entry.is_file())}
    return siblings


def _hash_values(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
