"""Keeps track of one variant's work items, and is the only writer of its cells and summary."""

from typing import Literal, NamedTuple

import numpy as np

from harness.evaluation.aggregation import SUMMARY_VERSION, Aggregator
from harness.evaluation.certification import get_skip_reason
from harness.execution.cache_keys import KeyParts, ModelIdentity
from harness.execution.sample_files import (
    format_pattern_files,
    format_sample_files,
    write_sample_files,
)
from harness.fingerprints.validation import Fingerprint, merge_fingerprints
from harness.planning.specs import CLEAN, Cell, ModelVariant
from harness.reporting.environments import merge_environments
from harness.storage.schemas import CellProvenance, Summary
from harness.storage.store import Store, get_gallery_key
from harness.tasks.metric import Records
from harness.tracing.dependencies import get_tracer
from harness.utils.hashing import compute_digest


class AuxiliaryItem(NamedTuple):
    """Records that are stored like a cell's, but belong to no attack."""

    kind: Literal["diagnostics", "gallery", "profile", "pattern"]
    position: int = 0  # of a profile's metric, or of a pattern's cell


DIAGNOSTICS, GALLERY = AuxiliaryItem("diagnostics"), AuxiliaryItem("gallery")
WorkItem = Cell | AuxiliaryItem


class ResultWriter:
    def __init__(self, store: Store, variant: ModelVariant, summary_name: str) -> None:
        self._store, self._variant, self._summary_name = store, variant, summary_name
        specs = enumerate(variant.metric_specs)
        self.profiles = {AuxiliaryItem("profile", i): m for i, m in specs if m.metric.profile}
        self.patterns = {
            AuxiliaryItem("pattern", index): cell
            for index, cell in enumerate(variant.cells)
            if cell.eps and cell.attack_spec and cell.attack_spec.threat_model.is_universal
        }
        self.missing: set[WorkItem] = {*variant.cells, *self.profiles}
        self.failures: dict[WorkItem, str] = {}
        self.keys: dict[WorkItem, str] = {}
        self.aggregator = Aggregator(variant, self.get_outcome)
        self.is_summary_current = False
        self._key_parts: dict[WorkItem, KeyParts] = {}
        self._identity: ModelIdentity | None = None

    def assign_keys(self, identity: ModelIdentity, hardware: str) -> None:
        """Add the work items whose keys depend on the built model, and give each its key."""
        variant, shared, self._identity = self._variant, identity.shared_parts, identity
        cell_parts = [identity.get_cell_parts(cell) for cell in variant.cells]
        parts = self._key_parts = dict(zip(variant.cells, cell_parts, strict=True))
        for item, spec in self.profiles.items():
            parts[item] = shared | {"metric": spec.key, "hardware": hardware}
        for item, cell in self.patterns.items():
            parts[item] = parts[cell] | {"pattern": "1"}
        if variant.attack_specs:
            version = "v2" if variant.uses_gradients else "v2, of randomness alone"
            parts[DIAGNOSTICS] = shared | {"checkup": version}
        if variant.attack_specs and (gallery := variant.dataset_spec.gallery):
            cells = compute_digest(cell_parts, [spec.key for spec in variant.metric_specs])
            parts[GALLERY] = {"pictures": compute_digest(gallery), "of": cells}
        self.keys = {item: compute_digest(item_parts) for item, item_parts in parts.items()}
        if GALLERY in self.keys:
            self.keys[GALLERY] = get_gallery_key(self._summary_name, self.keys[GALLERY])

    def set_missing(self, missing: set[WorkItem]) -> None:
        """Also remove what the store holds from an earlier run and that is now outdated."""
        self.missing, previous = missing, self._store.read_summary(self._summary_name)
        if GALLERY in self.keys and missing.intersection(self._variant.cells):
            self._store.remove_cell(self.keys[GALLERY])
            missing.add(GALLERY)
        missing.update(item for item, cell in self.patterns.items() if cell in missing)
        if (gallery_key := previous.get("pictures")) and gallery_key != self.keys.get(GALLERY):
            self._store.remove_cell(gallery_key)  # its images may no longer be meant to be shown
        # Only the keys of built-in metrics cover all that their reductions depend on.
        if not missing and all(spec.spec.code.is_built_in for spec in self._variant.metric_specs):
            self.is_summary_current = previous.get("state") == self._hash_state()
        if previous and missing:
            self.write_summary()  # so that no stale row outlives an interrupted run

    def add_failures(self, items: list[WorkItem], cause: str) -> None:
        self.failures = dict.fromkeys(items, cause) | self.failures
        if not self.missing.issuperset(items):  # the aggregator has cached their rows
            self.aggregator = Aggregator(self._variant, self.get_outcome)
        self.missing.difference_update(items)

    def get_key(self, item: WorkItem, chunk: range) -> str:
        is_complete = len(chunk) == len(self._variant.dataset_spec.test)
        return self.keys[item] + ("" if is_complete else f"-{chunk.start}-{chunk.stop}")

    def read_records(self, item: WorkItem) -> Records:
        return self._store.read_records(self.keys[item])

    def get_outcome(self, item: WorkItem) -> Records | str:
        return self.failures[item] if item in self.failures else self.read_records(item)

    def write_records(
        self, item: WorkItem, key: str, records: Records, origin: CellProvenance, used: Fingerprint
    ) -> None:
        """`origin` has the `environment` and `optimizations` that computed `records`."""
        variant, cell = self._variant, item if isinstance(item, Cell) else CLEAN
        specs = [*variant.specs, *([cell.attack_spec.spec] if cell.attack_spec else [])]
        provenance: CellProvenance = {
            "labels": {**variant.labels, **cell.labels},
            "parts": self._key_parts[item],
            "entries": {spec.entry.kind: spec.get_provenance() for spec in specs},
            "metric_columns": {m.label: m.key for m in variant.metric_specs if m.metric.measure},
            "fingerprint": self._store.write_fingerprint(used),
            "run": get_tracer().run_id,
        }
        self._store.write_cell(key, records, provenance | origin)

    def add_fingerprint(self, key: str, fingerprint: Fingerprint) -> None:
        """Migrate a valid cell of a release that stored no fingerprints."""
        name = self._store.write_fingerprint(fingerprint)
        migration = CellProvenance(fingerprint=name, is_migrated=True)
        self._store.write_provenance(key, self._store.read_provenance(key) | migration)

    def complete_item(self, item: WorkItem, chunks: list[range]) -> None:
        """Replace the stored chunks of `item` with their concatenation."""
        self.missing.discard(item)
        if len(chunks) == 1:
            return
        store, keys = self._store, [self.get_key(item, chunk) for chunk in chunks]
        tables = list(map(store.read_records, keys))
        provenances = list(map(store.read_provenance, keys))
        names = [name for name in tables[0] if all(name in table for table in tables)]
        records = {name: np.concatenate([table[name] for table in tables]) for name in names}
        origin = CellProvenance(optimizations=provenances[0].get("optimizations", []))
        origin["environment"] = merge_environments([p["environment"] for p in provenances])
        used = (store.read_fingerprint(p["fingerprint"]) for p in provenances)
        self.write_records(item, self.keys[item], records, origin, merge_fingerprints(*used))
        for key in keys:
            store.remove_cell(key)

    def write_summary(self) -> None:
        """Worst cases and flags are left out while any work item is missing."""
        if self.is_summary_current:
            return
        unstored = self.missing | self.failures.keys()
        stored = {item: key for item, key in self.keys.items() if item not in unstored}
        cells = [cell for cell in self._variant.cells if cell not in self.missing]
        if self.missing:
            rows = [row for cell in cells for row in self.aggregator.get_cell_rows(cell)]
        else:
            diagnostics = self.read_records(DIAGNOSTICS) if DIAGNOSTICS in stored else None
            rows = self.aggregator.get_all_rows(diagnostics)
            for item, spec in self.profiles.items():
                rows += self.aggregator.create_rows(CLEAN.labels, spec, self.get_outcome(item))
        timed_key = next((stored[i] for i in (*self.profiles, CLEAN) if i in stored), "none")
        summary: Summary = {
            "state": None if unstored else self._hash_state(),
            "cells": [
                {**c.labels, "key": stored.get(c), "has_radii": c in stored and c.is_minimal}
                for c in cells
            ],
            "rows": rows,
            "training": self._identity.histories if self._identity else [],
            "pictures": stored.get(GALLERY),
            "environment": self._store.read_provenance(timed_key).get("environment"),
        }
        if self._variant.certifier_specs:
            summary["skipped"] = self._list_skipped(cells)
        self._store.write_summary(self._summary_name, summary)

    def _list_skipped(self, cells: list[Cell]) -> list[str]:
        labels = " + ".join(spec.label for spec in self._variant.specs)
        reasons = {c: get_skip_reason(self.get_outcome(c)) for c in cells if c.is_certifier}
        return [f"{labels} + {c.labels['attack']}: {text}" for c, text in reasons.items() if text]

    def write_sample_files(self) -> None:
        variant = self._variant
        contents: dict[str, str | bytes] = {}
        if any(spec.metric.file for spec in variant.metric_specs):
            scored = (cell for cell in variant.cells if not cell.is_certifier)
            cells = {cell: self.read_records(cell) for cell in scored if cell not in self.failures}
            contents |= format_sample_files(variant, cells)
        for item, cell in self.patterns.items():
            if not {item, cell} & self.failures.keys():
                contents |= format_pattern_files(variant, cell, self.read_records(item))
        if contents:
            write_sample_files(self._store.directory, self._summary_name, contents)

    def _hash_state(self) -> str:
        checksums = [self._store.read_provenance(key).get("checksum") for key in self.keys.values()]
        return compute_digest(SUMMARY_VERSION, list(self._key_parts.values()), checksums)
