"""Records the source files, data files and environment variables that components use."""

import glob
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Self

import platformdirs

from harness.tracing.installed_packages import get_top_level_name, is_runtime_file
from harness.utils.files import get_cache_root
from harness.utils.hashing import compute_digest

MISSING = "missing"
"""The digest of a file or an environment variable that does not exist."""
ALL_VARIABLES = "*"
"""Denotes the set of variable names: the dependency of code that iterates over `os.environ`."""


@dataclass(eq=False)
class Dependencies:
    """What some code used. As a context manager, it records what the block uses."""

    files: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    runtime_files: set[str] = field(default_factory=set)
    """Only the versions of their distributions are stored."""
    keyed_paths: set[str] = field(default_factory=set)
    """Files, and directories of source files, that a cache key already covers."""
    shares_reads: bool = True
    """Whether a read also counts for later calls into the source file that made it, which may
    have cached the value. False where the arguments of each call decide what it reads."""
    _frame: FrameType | None = None
    _token: "Token[tuple[Dependencies, ...] | None] | None" = None

    def update(self, *sources: "Dependencies") -> Self:
        for source in sources:
            self.files |= source.files
            self.variables |= source.variables
            self.runtime_files |= source.runtime_files
            self.keyed_paths |= source.keyed_paths
        return self

    def __enter__(self) -> Self:
        self._frame = sys._getframe(1)
        self._token = _recordings.set((*get_recordings(), self))
        sys.monitoring.restart_events()
        return self

    def __exit__(self, *_: object) -> None:
        assert self._token
        _recordings.reset(self._token)
        self._frame = self._token = None


class DatasetDependencies(Dependencies):
    """The files that a dataset reads. They are not hashed, and do not count for the enclosing
    recording, since the samples themselves are hashed."""

    def __init__(self) -> None:
        super().__init__(shares_reads=False)

    def call(self, function: Any, *arguments: Any) -> Any:
        """Thread-safe, and cheap enough to use for each sample."""
        token = _recordings.set((self,))
        try:
            return function(*arguments)
        finally:
            _recordings.reset(token)


_recordings: ContextVar[tuple[Dependencies, ...] | None] = ContextVar("recordings", default=None)


def add_dependencies(dependencies: Dependencies) -> None:
    """Add earlier `dependencies` to the active recordings."""
    for recording in get_recordings():
        recording.update(dependencies)


class Tracer:
    """The state of one run. A file or variable keeps the digest that it had at its first use."""

    def __init__(self, directory: Path, run_id: str) -> None:
        self.directory, self.run_id = directory, run_id
        self.thread_recordings: dict[threading.Thread, tuple[Dependencies, ...]] = {}
        self._uses: dict[str, Dependencies] = defaultdict(Dependencies)  # by source file
        self._file_digests: dict[str, str] = {}
        self._variable_digests: dict[str, str] = {}
        self._written_files: set[str] = set()
        caches = get_cache_root(), platformdirs.user_cache_dir(), os.environ.get("HF_HOME")
        ignored = "/proc", "/sys", "/dev", "/etc", platformdirs.user_config_dir(), *caches
        self._ignored_prefixes = tuple(f"{path}{os.sep}" for path in ignored if path)

    def hash_file(self, path: str) -> str:
        # An installed module is imported once per process, not once per run.
        is_installed_code = path.endswith(".py") and get_top_level_name(path)
        digests = _installed_digests if is_installed_code else self._file_digests
        if path not in digests:
            digests[path] = MISSING
            with suppress(OSError), _suspend_recording():
                if Path(path).is_file():
                    digests[path] = compute_digest(Path(path))
                elif glob.has_magic(path):
                    digests[path] = _hash_matches(path)
        return digests[path]

    def hash_variable(self, name: str) -> str:
        if name not in self._variable_digests:
            with _suspend_recording():
                value = sorted(os.environ) if name == ALL_VARIABLES else os.environ.get(name)
            digest = MISSING if value is None else compute_digest(name, value)[:12]
            self._variable_digests[name] = digest
        return self._variable_digests[name]

    def expand(self, dependencies: Dependencies) -> Dependencies:
        """`dependencies`, with all that its source files have imported or read."""
        expanded = Dependencies().update(dependencies)
        pending = list(expanded.files)
        while pending:
            if uses := self._uses.get(pending.pop()):
                pending += uses.files - expanded.files
                expanded.update(uses)
        expanded.files -= self._written_files
        return expanded

    def add_imports(self, importer: str | None, paths: Iterable[str]) -> None:
        """Record that the source file `importer`, or else the active recording, imports `paths`."""
        for path in paths:
            if not is_runtime_file(path):
                get_preloaded_packages().discard(get_top_level_name(path) or "")
                self.hash_file(path)
                for target in [self._uses[importer]] if importer else get_recordings():
                    target.files.add(path)

    def add_source(self, path: str) -> None:
        """Record that code of the source file `path` runs."""
        if is_tracked := is_tracked_source(path):
            self.hash_file(path)
        for recording in get_recordings():
            (recording.files if is_tracked else recording.runtime_files).add(path)

    def add_written_files(self, paths: Iterable[str]) -> None:
        """A file that the run itself writes is not an input."""
        self._written_files.update(paths)

    def add_read(self, path: str, frame: FrameType) -> None:
        """Record that `frame` reads the file, or lists the glob pattern, `path`."""
        recordings = get_recordings()
        if isinstance(recordings[-1], DatasetDependencies):
            recordings[-1].files.add(path)
        elif not (path.startswith(self._ignored_prefixes) or path in self._written_files):
            targets = self._find_targets(frame)
            if targets and not is_runtime_file(path):
                self.hash_file(path)
                for target in targets:
                    target.files.add(path)

    def add_variable(self, name: str, frame: FrameType) -> None:
        self.hash_variable(name)
        for target in self._find_targets(frame):
            target.variables.add(name)

    def add_thread(self, thread: threading.Thread, frame: FrameType) -> None:
        """All that a thread reads counts for the tracked code that starts it in `frame`."""
        if targets := self._find_targets(frame):
            self.thread_recordings[thread] = tuple(targets)

    def _find_targets(self, frame: FrameType | None) -> list[Dependencies]:
        """Where a read in `frame` is recorded; empty unless tracked code caused it."""
        recordings = get_recordings()
        if _recordings.get() is None:  # in a thread that tracked code started
            return list(recordings)
        callers: list[CodeType] = []
        while frame and frame is not recordings[-1]._frame:
            if is_tracked_source(frame.f_code.co_filename):
                callers.append(frame.f_code)
            frame = frame.f_back
        owner = next((code for code in callers if code.co_name == "<module>"), None)
        if not owner and callers and recordings[-1].shares_reads:
            owner = callers[0]
        targets = [*recordings, *([self._uses[owner.co_filename]] if owner else [])]
        return targets if callers else []


active_tracers: list[Tracer] = []
_installed_digests: dict[str, str] = {}


def get_tracer() -> Tracer:
    """The tracer of the current run; outside of a run, one that has recorded nothing."""
    return active_tracers[-1] if active_tracers else Tracer(Path.cwd(), "")


def get_recordings() -> tuple[Dependencies, ...]:
    """The recordings that are active in this thread, the innermost last."""
    if (recordings := _recordings.get()) is not None:
        return recordings
    if not (active_tracers and active_tracers[-1].thread_recordings):
        return ()
    return active_tracers[-1].thread_recordings.get(threading.current_thread(), ())


@contextmanager
def _suspend_recording() -> Iterator[None]:
    token = _recordings.set(())
    try:
        yield
    finally:
        _recordings.reset(token)


@cache
def get_preloaded_packages() -> set[str]:
    """Those that host the process, such as a notebook kernel, until a component imports them."""
    return {name.partition(".")[0] for name in list(sys.modules)}


def is_tracked_source(path: str) -> bool:
    if path.startswith("<") or is_runtime_file(path):
        return False
    return get_top_level_name(path) not in get_preloaded_packages()


def is_user_source(path: str) -> bool:
    return not get_top_level_name(path) and is_tracked_source(path)


def _hash_matches(pattern: str) -> str:
    """A digest of the names that match, without what running the code itself creates."""
    paths = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return compute_digest(sorted(path.name for path in paths if "__pycache__" not in path.parts))
