"""The result store in an output directory: JSON and Parquet files, each written atomically.

store/manifest.json        the current plan's model variants, and the run's provenance
store/summaries/ID.json    a model variant's rows, from which reports are generated
store/cells/KEY.parquet    a cell's per-sample records
store/cells/KEY.json       its provenance; written last, so it marks the cell as finished
store/cells/KEY-A-B.*      the same for samples A to B, until the cell is complete
store/fingerprints/ID.json what cells depended on beyond their keys
store/running/ID           a marker file that exists while a job runs
"""

import hashlib
import json
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from harness.errors import BadInput
from harness.storage.schemas import CellProvenance, Manifest, Summary
from harness.utils.files import read_json, replace_atomically, write_json

FORMAT = 1


def get_gallery_key(summary: str, key: str) -> str:
    return f"pictures-{summary}-{key}"


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.root = directory / "store"
        self._sample_ids: dict[str, list[str]] = {}

    @contextmanager
    def lock_run(self, shard: str | None = None, plan: list[str] | None = None) -> Iterator[None]:
        """Lock the store for a run. Only distinct shards, with the same shard count and the same
        `plan` (its summary names), may run concurrently, since they write disjoint cells."""
        name = "-".join(["lock", *(str(int(n)) for n in re.findall(r"\d+", shard or ""))])
        with ExitStack() as stack:
            try:
                self.root.mkdir(parents=True, exist_ok=True)
                with self.lock_report():
                    stack.enter_context(FileLock(self.root / name).acquire(timeout=0))
                    is_available = self._can_join_running_shards(name, plan)
            except Timeout:
                is_available = False
            except OSError as error:
                raise BadInput(f"cannot write to {self.directory}: {error.strerror}") from error
            if not is_available:
                raise BadInput(f"another run is writing to {self.directory}")
            yield

    def _can_join_running_shards(self, lock_name: str, plan: list[str] | None) -> bool:
        """Each running shard has written a digest of its plan next to its lock file."""
        plan_digest = plan and _hash_bytes(repr(plan).encode())
        for path in self.root.glob("lock*"):
            if path.name != lock_name and re.fullmatch(r"lock(-\d+-\d+)?", path.name):
                try:
                    FileLock(path).acquire(timeout=0).lock.release()
                except Timeout:
                    stored_digest = read_json(path.with_name(f"plan-{path.name}")) or plan_digest
                    has_same_count = path.name.split("-")[2:] == lock_name.split("-")[2:]
                    if not has_same_count or stored_digest != plan_digest:
                        return False
        write_json(self.root / f"plan-{lock_name}", plan_digest)
        return True

    def lock_report(self) -> FileLock:
        """Hold this lock from reading to writing, so that the last report is the most complete."""
        return FileLock(self.root / "lock-report")

    def read_manifest(self) -> Manifest:
        """Read the manifest, which is an empty dict if the directory contains no run."""
        path = self.root / "manifest.json"
        manifest = read_json(path)
        if not (isinstance(manifest, dict) and isinstance(manifest.get("format"), int)):
            if path.exists() and not (self.root / "cells").is_dir():
                raise BadInput(f"{path} is not the manifest of a run; choose another directory")
            return cast(Manifest, {})
        if manifest["format"] > FORMAT:
            raise BadInput(
                f"{self.directory} was written by a newer release (store format "
                f"{manifest['format']}; this one reads up to {FORMAT}); upgrade robustness-harness"
            )
        return cast(Manifest, manifest)

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.root / "manifest.json", {"format": FORMAT, **manifest})

    def read_summary(self, name: str) -> Summary:
        return read_json(self._get_path("summaries", name)) or Summary()

    def write_summary(self, name: str, summary: Summary) -> None:
        write_json(self._get_path("summaries", name), summary)

    def read_provenance(self, key: str) -> CellProvenance:
        return read_json(self._get_path("cells", key)) or CellProvenance()

    def remove_summary(self, name: str) -> None:
        self._get_path("summaries", name).unlink(missing_ok=True)

    def get_records_path(self, key: str) -> Path:
        return self._get_path("cells", key, "parquet")

    def has_cell(self, key: str) -> bool:
        """Whether the cell is finished and passes its integrity check."""
        provenance, path = self.read_provenance(key), self.get_records_path(key)
        if not (path.exists() and path.stat().st_size == provenance.get("bytes")):
            return False
        if "checksum" in provenance:
            return _hash_bytes(path.read_bytes()) == provenance["checksum"]
        try:
            self.read_records(key)
        except (pa.ArrowException, OSError):
            return False
        return True

    def write_cell(self, key: str, records: Mapping[str, Any], provenance: CellProvenance) -> None:
        path = self.get_records_path(key)
        path.with_suffix(".json").unlink(missing_ok=True)  # it must never describe other records
        table = pa.table({name: _encode_column(values) for name, values in records.items()})
        with replace_atomically(path) as temporary_path:
            pq.write_table(table, temporary_path)
        self.write_provenance(key, {**provenance, "columns": list(records)})

    def write_provenance(self, key: str, provenance: CellProvenance) -> None:
        content = self.get_records_path(key).read_bytes()
        provenance = provenance | {"bytes": len(content), "checksum": _hash_bytes(content)}
        write_json(self._get_path("cells", key), provenance)

    def write_fingerprint(self, fingerprint: Mapping[str, Any]) -> str:
        """Return the name that it is stored under, which is the checksum of its content."""
        name = _hash_fingerprint(fingerprint)
        if self.read_fingerprint(name) is None:
            write_json(self._get_path("fingerprints", name), fingerprint)
        return name

    def read_fingerprint(self, name: str) -> Any:
        """Return None if the fingerprint is missing or does not match its checksum."""
        fingerprint = read_json(self._get_path("fingerprints", name))
        return fingerprint if _hash_fingerprint(fingerprint) == name else None

    def remove_cell(self, key: str) -> None:
        for suffix in ("json", "parquet"):
            self._get_path("cells", key, suffix).unlink(missing_ok=True)

    def prune_galleries(self, summaries: Container[str]) -> None:
        """Remove the galleries of an earlier plan, whose images may no longer be published."""
        for path in (self.root / "cells").glob(get_gallery_key("*", "*")):
            if path.name.split("-")[1] not in summaries:
                path.unlink(missing_ok=True)

    def read_records(self, key: str) -> dict[str, Any]:
        table = pq.ParquetFile(self.get_records_path(key)).read(use_threads=False)
        return {name: _decode_column(table[name].combine_chunks()) for name in table.column_names}

    def read_sample_ids(self, key: str) -> list[str]:
        """Return the ids of a cell's samples, or none if it is damaged. The result is cached."""
        if key not in self._sample_ids and self.has_cell(key):
            table = pq.ParquetFile(self.get_records_path(key)).read(["id"], use_threads=False)
            self._sample_ids[key] = table["id"].to_pylist()
        return self._sample_ids.get(key, [])

    def _get_path(self, directory: str, name: str, suffix: str = "json") -> Path:
        return self.root / directory / f"{Path(name).name}.{suffix}"


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _hash_fingerprint(fingerprint: Any) -> str:
    return _hash_bytes(json.dumps(fingerprint, sort_keys=True).encode())


def _encode_column(values: Any) -> Any:
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values.shape[1])


def _decode_column(column: Any) -> Any:
    if pa.types.is_fixed_size_list(column.type):
        return np.asarray(column.flatten()).reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)
