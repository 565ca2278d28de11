"""Caches the digests of a split's samples, so that a rerun need not read all of them."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.tracing.dependencies import DatasetDependencies, get_tracer
from harness.tracing.installed_packages import is_runtime_file
from harness.utils import pytree
from harness.utils.files import FileStats, cache_folder, read_json, stat_files, write_json
from harness.utils.hashing import compute_digest

_FORMAT_VERSION = 2
_MIN_FILE_AGE_NS = 2_000_000_000  # a newer file could change again within its timestamp resolution
_SPOT_CHECK_COUNT = 4
_is_forced: ContextVar[bool] = ContextVar("is_forced", default=False)


@dataclass(frozen=True)
class SampleSource:
    """What a dataset's splits share: where samples come from, and how labels are batched."""

    option_paths: Sequence[Path] = ()
    is_built_in: bool = False
    """A built-in dataset declares its files, so its directories are not searched."""
    dependencies: DatasetDependencies = field(default_factory=DatasetDependencies)
    collate: Callable[[Sequence[Any]], Any] = pytree.collate


@contextmanager
def ignore_stored_digests(is_forced: bool) -> Iterator[None]:
    token = _is_forced.set(is_forced)
    try:
        yield
    finally:
        _is_forced.reset(token)


def load_or_compute_digests(
    origin: str,
    source: SampleSource,
    ids: Sequence[str],
    declared_files: Sequence[Path],
    hash_sample: Callable[[int], str],
    hash_samples: Callable[[], list[str]],
) -> list[str]:
    """Return `hash_samples()`, from the cache if none of these has changed: `declared_files`, the
    paths among the options, the dependencies of the dataset's code, and a few samples."""
    paths = [*map(str, declared_files), *_list_option_files(source)] if declared_files else []
    if not paths or not _has_min_age(declared_stats := stat_files(paths)):
        return hash_samples()
    tracer = get_tracer()
    positions = range(0, len(ids), math.ceil(len(ids) / _SPOT_CHECK_COUNT))
    spot_checks = list(map(hash_sample, positions))
    key = compute_digest(_FORMAT_VERSION, origin, ids, repr(declared_stats))
    path = cache_folder("samples") / key
    stored = None if _is_forced.get() else read_json(path)
    if (
        stored
        and stored["samples"] == spot_checks
        and stored["stamps"] == stat_files(stored["stamps"])
        and all(tracer.hash_variable(name) == value for name, value in stored["variables"].items())
    ):
        return stored["digests"]
    digests, used = hash_samples(), tracer.expand(source.dependencies)
    stats = stat_files(f for f in used.files - declared_stats.keys() if not is_runtime_file(f))
    variables = {name: tracer.hash_variable(name) for name in used.variables}
    if _has_min_age(stats):
        record = {"samples": spot_checks, "stamps": stats, "variables": variables}
        with suppress(OSError):  # the cache may be read-only or full
            write_json(path, record | {"digests": digests})
    return digests


def _list_option_files(source: SampleSource) -> Iterator[str]:
    """Native code, such as h5py, may read these without Python's `open`."""
    for path in source.option_paths:
        if not path.is_dir():
            yield str(path)
        elif not source.is_built_in:
            yield from sorted(str(file) for file in path.rglob("*") if file.is_file())


def _has_min_age(stats: FileStats) -> bool:
    now = time.time_ns()
    return all(now - stat[-1] >= _MIN_FILE_AGE_NS for stat in stats.values() if stat)
