"""What a stored result depended on beyond its key, and whether any of that has changed."""

import glob
import os
import sys
from pathlib import Path, PurePosixPath
from typing import TypedDict

from harness.fingerprints.behavior_probe import Probe, find_probe_difference
from harness.tracing.dependencies import MISSING, Dependencies, get_tracer
from harness.tracing.installed_packages import find_package, get_site_relative_path

_SITE_PREFIX = "<site-packages>/"


class Fingerprint(TypedDict):
    probes: dict[str, Probe]  # by the model's role, such as "model"
    files: dict[str, str]
    """Digests, by path relative to the grid file or to site-packages. That of a glob pattern covers
    the names that match it."""
    variables: dict[str, str]  # digests, by environment variable
    distributions: dict[str, str]  # the versions of those whose code ran


def create_fingerprint(used: Dependencies, probes: dict[str, Probe] | None = None) -> Fingerprint:
    tracer = get_tracer()
    used = tracer.expand(used)
    keyed_directories = tuple(f"{path}{os.sep}" for path in used.keyed_paths)
    files = {
        _get_portable_path(path): tracer.hash_file(path)
        for path in sorted(used.files - used.keyed_paths)
        if not (path.endswith(".py") and path.startswith(keyed_directories))
        and not _is_temporary(path)
    }
    packages = filter(None, map(find_package, used.files | used.runtime_files))
    return {
        "probes": dict(probes or {}),
        "files": files,
        "variables": {name: tracer.hash_variable(name) for name in sorted(used.variables)},
        "distributions": {package.distribution: package.version for package in sorted(packages)},
    }


def merge_fingerprints(*fingerprints: Fingerprint) -> Fingerprint:
    merged = Fingerprint(probes={}, files={}, variables={}, distributions={})
    for fingerprint in fingerprints:
        merged["probes"] |= fingerprint["probes"]
        merged["files"] |= fingerprint["files"]
        merged["variables"] |= fingerprint["variables"]
        merged["distributions"] |= fingerprint["distributions"]
    return merged


def get_library_versions(fingerprint: Fingerprint) -> dict[str, str]:
    """The versions of the distributions whose files are hashed: those beyond the runtime."""
    site_files = (name for name in fingerprint["files"] if name.startswith(_SITE_PREFIX))
    paths = (f"/site-packages/{name.removeprefix(_SITE_PREFIX)}" for name in site_files)
    names = {package.distribution for package in map(find_package, paths) if package}
    return {name: value for name, value in fingerprint["distributions"].items() if name in names}


def find_change(stored: Fingerprint, current: Fingerprint) -> str:
    """A description of the first difference, or "" if a result with `stored` is still valid."""
    tracer = get_tracer()
    # A file that has moved is unchanged if the same content was loaded from its new location.
    loaded = {(PurePosixPath(name).name, value) for name, value in current["files"].items()}
    for name, value in stored["files"].items():
        if (PurePosixPath(name).name, value) not in loaded:
            path = _resolve_path(name)
            if path and tracer.hash_file(str(path)) != value:
                return f"{name.removeprefix(_SITE_PREFIX)} changed"
    for name, value in stored["variables"].items():
        if current["variables"].get(name, tracer.hash_variable(name)) != value:
            return f"the environment variable {name} changed"
    for role in sorted(stored["probes"].keys() & current["probes"].keys()):
        if sketch := find_probe_difference(stored["probes"][role], current["probes"][role]):
            return f"the {role}'s {sketch} on the probe changed"
    return ""


def find_change_since(path: Path, current: Fingerprint) -> str:
    """For a result at `path` that was stored without a fingerprint: what may have changed."""
    for name in current["variables"]:
        return f"the value of the environment variable {name} was not stored"
    stored_time = path.stat().st_mtime_ns
    for name in current["files"]:
        file = _resolve_path(name)
        if file and file.exists() and file.stat().st_mtime_ns > stored_time:
            return f"{name.removeprefix(_SITE_PREFIX)} was modified"
    return ""


def _is_temporary(path: str) -> bool:
    """Whether it was a file when it was read, and has been deleted since."""
    was_file = get_tracer().hash_file(path) != MISSING and not glob.has_magic(path)
    return was_file and not Path(path).exists()


def _get_portable_path(path: str) -> str:
    if relative := get_site_relative_path(path):
        return _SITE_PREFIX + relative
    try:
        return Path(os.path.relpath(path, get_tracer().directory)).as_posix()
    except ValueError:  # on another Windows drive
        return path


def _resolve_path(name: str) -> Path | None:
    """None for an installed file that is not on `sys.path`, since nothing can import it."""
    if not name.startswith(_SITE_PREFIX):
        return Path(os.path.normpath(get_tracer().directory / name))
    candidates = (Path(entry, name.removeprefix(_SITE_PREFIX)).absolute() for entry in sys.path)
    return next(filter(Path.exists, candidates), None)
