"""The cache of trained weights and other artifacts, which all grids of a user share.

trained/KEY[-N]/NAME              the artifact; N counts variants with different fingerprints
trained/KEY[-N]/fingerprint.json  its checksum, and what it depended on beyond KEY
trained/KEY[-N]/pending.json      the same for the checkpoints of an unfinished training
trained/KEY[-N]/history.json      its training curve, time and hardware
"""

import itertools
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import safetensors
import torch
from filelock import FileLock

from harness.errors import BadInput
from harness.fingerprints import validation
from harness.fingerprints.behavior_probe import Probe, remove_unstable_sketches
from harness.fingerprints.validation import Fingerprint
from harness.tracing.dependencies import Dependencies, get_tracer
from harness.utils.files import get_cache_root, read_json, replace_atomically, write_json
from harness.utils.hashing import compute_digest
from harness.utils.progress import Progress

RECORD_NAME, HISTORY_NAME, CHECKPOINTS_NAME = "fingerprint.json", "history.json", "checkpoints"
_PENDING_NAME = "pending.json"


@dataclass
class CacheEntry:
    key: str
    name: str
    dependencies: Dependencies  # the dependencies recorded before the artifact is created
    probe_models: Callable[[int], dict[str, Probe]]
    """(variant) -> the probes of the models that the artifact is created from."""
    trace_step: Callable[[], bool] = lambda: False
    """Runs one step of the work, to record what it reads; False if that is not possible."""
    force: bool = False  # accept only an artifact that the current run created
    rejections: dict[str, None] = field(default_factory=dict)
    """Why stored variants were not used, in order."""
    _recorded: Dependencies = field(default_factory=Dependencies)
    _path: Path = field(init=False)

    def find_artifact(self) -> Path | None:
        """Return the valid artifact, if there is one. This needs no write access."""
        path = self.select_path()
        if not path.exists():
            return None
        record = read_json(record_path := path.with_name(RECORD_NAME))
        if self.force and (record or {}).get("run") != get_tracer().run_id:
            return None
        if not _is_intact(path, record):
            self.rejections[f"{path} is damaged"] = None
            return None
        if record is None:
            with suppress(OSError):
                self._write_record(record_path, checksum=compute_digest(path), run="")
        return path

    def select_path(self) -> Path:
        """Return the path of the variant whose fingerprint is valid, or else an unused path."""
        root = get_cache_root() / "trained"
        for directory in [root / self.key, *sorted(root.glob(f"{self.key}-*"))]:
            if directory.exists():
                if not (change := self._find_change(directory / self.name)):
                    return directory / self.name
                self.rejections[change] = None
        paths = (root / (f"{self.key}-{n}" if n else self.key) for n in itertools.count())
        return next(path for path in paths if not path.exists()) / self.name

    def create_lock(self) -> FileLock:
        """Hold the lock during `create`, so that a concurrent run waits for the artifact."""
        directory = get_cache_root() / "trained" / "locks"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            (directory / self.key).touch()
        except OSError as error:
            raise BadInput(
                f"cannot write to the cache {get_cache_root()}: {error.strerror}; "
                "set HARNESS_CACHE to a writable directory"
            ) from error
        return FileLock(directory / self.key)

    def create(self, write: Callable[[Path], dict[str, Any]]) -> Path:
        """Call `write(temporary_path)`, which returns the history. The caller holds the lock."""
        self._path = path = self.select_path()
        if self.force:
            shutil.rmtree(path.with_name(CHECKPOINTS_NAME), ignore_errors=True)
        self.save_progress()
        with replace_atomically(path) as temporary_path:
            try:
                with self._recorded:
                    history = write(temporary_path)
            finally:
                with suppress(OSError):
                    self.save_progress()
            write_json(path.with_name(HISTORY_NAME), history)
            self._write_record(path.with_name(RECORD_NAME), checksum=compute_digest(temporary_path))
        shutil.rmtree(path.with_name(CHECKPOINTS_NAME), ignore_errors=True)
        path.with_name(_PENDING_NAME).unlink(missing_ok=True)
        return path

    def save_progress(self) -> None:
        """Store what `write` has used so far, so that a resumed run can validate its checkpoint."""
        self._write_record(self._path.with_name(_PENDING_NAME))

    def _find_change(self, path: Path) -> str:
        record = read_json(path.with_name(RECORD_NAME if path.exists() else _PENDING_NAME))
        if record is not None:
            is_from_this_run = record["run"] == get_tracer().run_id
            return "" if is_from_this_run else validation.find_change(record, self._fingerprint)
        # Release 0.2.0 stored no fingerprints, so compare modification times.
        legacy_path = next(filter(Path.exists, [path, path.with_name(CHECKPOINTS_NAME)]), None)
        if legacy_path is None:
            return ""
        probes = self._fingerprint["probes"]
        with Dependencies() as used:
            if not self.trace_step():
                return "release 0.2.0 did not record what its code read"
        self._recorded.update(used)
        return validation.find_change_since(legacy_path, self._create_fingerprint(probes))

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        with Dependencies() as used:
            probes = self.probe_models(0)
        self._recorded.update(used)
        return self._create_fingerprint(probes)

    @cached_property
    def _stable_probes(self) -> dict[str, Probe]:
        """Weights must stay valid on other hardware, so only stable measurements are stored."""
        variants, probes = self.probe_models(1), self._fingerprint["probes"]
        return {role: remove_unstable_sketches(probes[role], variants[role]) for role in probes}

    def _create_fingerprint(self, probes: dict[str, Probe]) -> Fingerprint:
        used = Dependencies().update(self.dependencies, self._recorded)
        return validation.create_fingerprint(used, probes)

    def _write_record(self, path: Path, **fields: str) -> None:
        fingerprint = self._create_fingerprint(self._stable_probes)
        write_json(path, {**fingerprint, "run": get_tracer().run_id, **fields})


def _is_intact(path: Path, record: dict[str, Any] | None) -> bool:
    if record:
        return record["checksum"] == compute_digest(path)
    try:  # without a checksum, only the structure of a known format can be checked
        if path.suffix == ".safetensors":
            safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError:
        return False
    return True


class NotTrainedError(Exception):
    """A dry run needs uncached weights. `args[0]` is the reason if cached ones are stale."""


class Artifact(NamedTuple):
    """A cached file that a model was built from: trained weights, or a `Training.file`."""

    stage: str
    path: Path

    @property
    def history(self) -> dict[str, Any]:
        return {"stage": self.stage} | (read_json(self.path.with_name(HISTORY_NAME)) or {})


class ArtifactStore(Protocol):
    """Transfers cached files between machines."""

    def download(self, key: str, directory: Path) -> None:
        """Write the artifact and its records into `directory`, if they have been uploaded."""

    def upload(self, key: str, path: Path) -> None: ...


@dataclass(frozen=True)
class BuildContext:
    """The device and state of a model build. Without `progress`, nothing is trained."""

    device: torch.device
    progress: Progress | None
    artifacts: list[Artifact] = field(default_factory=list)
    artifact_store: ArtifactStore | None = None
    force: bool = False  # use only the cached artifacts that the current run created
