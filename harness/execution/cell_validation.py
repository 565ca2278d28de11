"""Decides whether a stored cell with the right key is still valid."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from harness.execution.cache_keys import ModelIdentity
from harness.execution.jobs import AttackJob, CleanJob, EvaluationJob, JobFailure, JobResult
from harness.fingerprints import validation
from harness.fingerprints.validation import Fingerprint, find_change, merge_fingerprints
from harness.planning.specs import CLEAN, AttackSpec, Cell, ModelVariant
from harness.storage.store import Store
from harness.tasks.metric import Array, Records
from harness.tracing.dependencies import get_tracer
from harness.utils.hashing import compute_digest

ABSENT, DAMAGED, MISSING_METRIC = "new", "its file is damaged", "a metric is new or changed"
_RESCORED_VALUES, _RESCORED_SAMPLES = 2**22, 1024
_ATTACK_COST = 32  # an attack's trial gets this many times fewer samples
_RESCORING_TOLERANCE, _MISMATCH_FRACTION = 1e-3, 0.005


@dataclass
class CellValidator:
    variant: ModelVariant
    variant_index: int
    identity: ModelIdentity
    store: Store
    run_job: Callable[[EvaluationJob], JobResult[list[Records]] | JobFailure]
    force: bool = False
    _changes: dict[tuple[str, AttackSpec | None], str] = field(default_factory=dict)
    _trials: dict[Cell, Fingerprint | None] = field(default_factory=dict)

    def find_problem(self, key: str, cell: Cell | None) -> str:
        """Why the records under `key` cannot be reused, or "".

        cell: None for records that are not a cell's, such as timings.
        """
        provenance = self.store.read_provenance(key)
        if not provenance:
            return ABSENT
        if not self.store.has_cell(key):
            return DAMAGED
        metric_keys = {m.key for m in self.variant.metric_specs if m.metric.measure}
        if cell and not cell.is_certifier and not metric_keys <= set(provenance["columns"]):
            return MISSING_METRIC
        if provenance.get("run") == get_tracer().run_id:
            return ""
        if self.force:
            return "forced"
        cell = cell or CLEAN
        if (name := provenance.get("fingerprint")) is None:
            return self._find_unfingerprinted_change(key, cell)
        if (memo := (name, cell.attack_spec)) not in self._changes:
            self._changes[memo] = "its fingerprint is damaged"
            if stored := self.store.read_fingerprint(name):
                self._changes[memo] = find_change(stored, self.identity.get_fingerprint(cell))
        return self._changes[memo]

    def get_fingerprint(self, cell: Cell) -> Fingerprint:
        """What is known of `cell`'s fingerprint without computing all of it."""
        trials = filter(None, (self._trials.get(item) for item in (CLEAN, cell)))
        return merge_fingerprints(self.identity.get_fingerprint(cell), *trials)

    def _find_unfingerprinted_change(self, key: str, cell: Cell) -> str:
        """Release 0.2.0 stored no fingerprints. Such a cell is valid if a trial on some samples
        reproduces the stored records, and nothing that it reads has been modified since.

        A built-in attack needs no trial of its own, since its key covers all that it uses.
        """
        if not self._is_reproduced(CLEAN):
            return "the model's clean results changed"
        is_custom = cell.attack_spec and not cell.attack_spec.spec.code.is_built_in
        if is_custom and not self._is_reproduced(cell):
            return "the attack's results changed"
        path = self.store.get_records_path(key)
        return validation.find_change_since(path, self.get_fingerprint(cell))

    def _is_reproduced(self, cell: Cell) -> bool:
        key = compute_digest(self.identity.get_cell_parts(cell))
        if "fingerprint" in (provenance := self.store.read_provenance(key)):
            # It validates older cells only if it was stored along with them.
            return "is_migrated" in provenance and not self.find_problem(key, cell)
        if cell not in self._trials:
            self._trials[cell] = self._run_trial(cell, key) if self.store.has_cell(key) else None
        return self._trials[cell] is not None

    def _run_trial(self, cell: Cell, key: str) -> Fingerprint | None:
        """The trial's fingerprint, or None if its records differ from those under `key`."""
        data, stored = self.variant.dataset_spec, self.store.read_records(key)
        limit = min(_RESCORED_SAMPLES, _RESCORED_VALUES // data.values_per_sample)
        limit = max(2, limit // (_ATTACK_COST if cell.attack_spec else 1))
        chunk = range(min(len(data.test), limit))
        title = f"{self.variant.title} / checking stored cells"
        fields = self.variant_index, title, self.identity.shared_parts["weights"], chunk, 0
        job: EvaluationJob = CleanJob(*fields)
        if cell.attack_spec:
            clean = self.store.read_records(compute_digest(self.identity.shared_parts))
            clean = {name: values[: len(chunk)] for name, values in clean.items()}
            spec_index = self.variant.budget_specs.index(cell.attack_spec)
            job = AttackJob(*fields, spec_index, [cell.eps], clean)
        if isinstance(result := self.run_job(job), JobFailure):
            return None
        [current] = result.value
        names = {"fooled", "size", *(m.key for m in self.variant.metric_specs)}
        names &= stored.keys() & current.keys()
        mismatch_count = sum(
            not all(_is_close(stored[name][row], current[name][row]) for name in names)
            for row in chunk
        )
        return result.fingerprint if mismatch_count <= _MISMATCH_FRACTION * len(chunk) else None


def has_changed_files(store: Store, summary_name: str) -> bool:
    """Whether a file behind any cell of the summary has changed. This needs no model."""
    keys = (cell["key"] for cell in store.read_summary(summary_name).get("cells", []))
    names = {store.read_provenance(key).get("fingerprint") for key in keys if key} - {None}
    stored = filter(None, map(store.read_fingerprint, map(str, names)))
    files = merge_fingerprints() | {"files": merge_fingerprints(*stored)["files"]}
    return bool(find_change(files, merge_fingerprints()))


def _is_close(first: Array, second: Array) -> bool:
    tolerances = _RESCORING_TOLERANCE, 1e-6
    return np.shape(first) == np.shape(second) and np.allclose(first, second, *tolerances, True)
