"""Schedules the uncached work items of model variants as jobs, in chunks of samples.

A cell that fails does not affect the others.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from typing import NamedTuple

from harness.evaluation.contradictions import find_contradictions
from harness.evaluation.gallery import select_gallery_items
from harness.execution import jobs
from harness.execution.cell_validation import DAMAGED, CellValidator
from harness.execution.executor import Executor
from harness.execution.input_files import get_input_files
from harness.execution.jobs import EvaluationJob, JobFailure, JobResult
from harness.execution.lifecycle import LifecycleHooks
from harness.execution.result_writer import DIAGNOSTICS, GALLERY, ResultWriter, WorkItem
from harness.fingerprints.validation import Fingerprint, get_library_versions, merge_fingerprints
from harness.planning.specs import CLEAN, BaseModelSpec, Cell, ModelVariant
from harness.storage.labels import format_cell_name
from harness.storage.schemas import CellProvenance
from harness.storage.store import Store
from harness.tasks.metric import Records
from harness.utils.progress import Progress

_CHUNK_VALUES, _CHUNK_SAMPLES, _ACCELERATOR_CHUNK_FACTOR = 2**23, 1024, 8

Group = tuple[WorkItem, ...]
"""Work items that one job computes together: a single one, or budgets of one attack."""


class SchedulerContext(NamedTuple):
    store: Store
    executor: Executor
    progress: Progress
    hooks: LifecycleHooks
    force: bool


class CellScheduler:
    def __init__(
        self, variant: ModelVariant, index: int, summary_name: str, context: SchedulerContext
    ) -> None:
        self.variant, self.index = variant, index
        self._store, self._executor, self._progress, self._hooks, self._force = context
        self._unnotified = list(variant.cells) if context.hooks.has_cell_listeners else []
        self._writer = ResultWriter(context.store, variant, summary_name)
        self._input_files = get_input_files(context.store, variant)
        size = max(2, min(_CHUNK_SAMPLES, _CHUNK_VALUES // variant.dataset_spec.values_per_sample))
        size *= 1 if context.executor.is_on_cpu else _ACCELERATOR_CHUNK_FACTOR
        self._samples = range(len(variant.dataset_spec.test))
        self._chunks = [self._samples[start : start + size] for start in self._samples[::size]]

    @property
    def has_pending_profiles(self) -> bool:
        return bool(self._writer.profiles.keys() & self._writer.missing)

    def compute_cells(self) -> None:
        """Compute every missing work item but the profiles."""
        writer, variant = self._writer, self.variant
        if not self._build_model() or writer.is_summary_current:
            return
        self._run_groups([(CLEAN,)])
        if cause := writer.failures.get(CLEAN):
            self._progress.advance_run(sum(isinstance(item, Cell) for item in writer.missing))
            writer.add_failures(list(writer.missing), cause)
            return
        self._run_groups([(item,) for item in writer.patterns])
        for item, cell in writer.patterns.items():
            if cause := writer.failures.get(item):
                writer.add_failures([cell], cause)
        groups = [tuple(Cell(spec, eps) for eps in spec.budgets) for spec in variant.budget_specs]
        self._run_groups([*groups, (DIAGNOSTICS,)])
        if cause := writer.failures.get(DIAGNOSTICS):  # a masked model's cells would go unflagged
            attacked: list[WorkItem] = [c for c in variant.cells[1:] if not c.is_certifier]
            writer.add_failures(attacked, f"the gradient diagnostics failed: {cause}")
        for cells, cause in list(find_contradictions(variant, writer.get_outcome)):
            self._report_failure([*cells], variant.title, cause)
        self._run_groups([(GALLERY,)])

    def finish_variant(self) -> None:
        """Run the profiles, for which no other job may be running, and write the summary."""
        for item in self._writer.profiles:
            self._run_groups([(item,)])
        self._writer.write_summary()
        self._writer.write_sample_files()
        self._notify_cells()

    def _notify_cells(self, is_cached: bool = False) -> None:
        """Call the lifecycle hook for each cell that has finished since the last call."""
        for cell in [cell for cell in self._unnotified if cell not in self._writer.missing]:
            self._unnotified.remove(cell)
            rows = self._writer.aggregator.get_cell_rows(cell)
            self._hooks.notify_cell({**self.variant.labels, **cell.labels}, rows, is_cached)

    def _build_model(self) -> bool:
        variant, writer, run_job = self.variant, self._writer, self._executor.run_job
        if isinstance(outcome := run_job(jobs.BuildJob(self.index, variant.title)), JobFailure):
            self._report_failure(list(writer.missing), variant.title, outcome.cause)
            self._progress.advance_run(len(variant.cells))
            return False
        identity = outcome.value
        self._weights_digest = identity.shared_parts["weights"]
        store, force = self._store, self._force
        self._validator = CellValidator(variant, self.index, identity, store, run_job, force)
        writer.assign_keys(identity, self._executor.environment["hardware"])
        writer.set_missing({i for i in writer.keys if not self._is_stored(i, self._samples)})
        self._progress.reduce_total(sum(cell not in writer.missing for cell in variant.cells))
        self._notify_cells(is_cached=True)
        return True

    def _is_stored(self, item: WorkItem, chunk: range) -> bool:
        key = self._writer.get_key(item, chunk)
        problem = self._validator.find_problem(key, item if isinstance(item, Cell) else None)
        if problem == DAMAGED:
            self._progress.log(f"{self._store.get_records_path(key)} is damaged; recomputing it")
            self._store.remove_cell(key)
        elif not problem and "fingerprint" not in self._store.read_provenance(key):
            self._writer.add_fingerprint(key, self._get_fingerprint(item))
        files = self._input_files.get(item)
        return not problem and (files is None or files.is_saved(key))

    def _get_fingerprint(self, item: WorkItem) -> Fingerprint:
        return self._validator.get_fingerprint(item if isinstance(item, Cell) else CLEAN)

    def _run_groups(self, groups: list[Group]) -> None:
        """Run the missing items of `groups`. A group that fails is retried item by item."""
        pending: dict[Group, list[range]] = {}
        for items in groups:
            if group := tuple(item for item in items if item in self._writer.missing):
                chunks = self._list_chunks(group)
                stored = [c for c in chunks if all(self._is_stored(item, c) for item in group)]
                self._progress.reduce_total(sum(self._count_cells(group, c) for c in stored))
                for files in filter(None, map(self._input_files.get, group)):
                    files.remove_others(stored)
                pending[group] = [chunk for chunk in chunks if chunk not in stored]
                if not pending[group]:
                    self._complete_group(group)
        requests = [(group, chunk) for group, chunks in pending.items() for chunk in chunks]
        batch, retries = [self._create_job(*request) for request in requests], []
        for index, outcome in self._executor.run_jobs(batch, lambda i: requests[i][0] in pending):
            group, chunk = requests[index]
            if group not in pending:
                continue
            if isinstance(outcome, JobResult):
                self._write_chunk(group, chunk, outcome)
                pending[group].remove(chunk)
                if not pending[group]:
                    self._complete_group(group)
                continue
            del pending[group]
            if len(group) == 1:
                self._report_failure(list(group), batch[index].title, outcome.cause)
            else:
                self._progress.reduce_total(-len(group))
                retries += [(item,) for item in group]
        if retries:
            self._run_groups([*retries])

    def _list_chunks(self, group: Group) -> list[range]:
        return self._chunks if isinstance(group[0], Cell) else [self._samples]

    def _count_cells(self, group: Group, chunk: range) -> float:
        return isinstance(group[0], Cell) * len(group) * len(chunk) / len(self._samples)

    @cached_property
    def _clean_records(self) -> Records:
        return self._writer.read_records(CLEAN)

    def _create_job(self, group: Group, chunk: range) -> EvaluationJob:
        def get_fields(step: str) -> tuple[int, str, str, range, float]:
            samples = f"samples {chunk.start + 1} to {chunk.stop}" * (chunk != self._samples)
            title = " / ".join(filter(None, [self.variant.title, step, samples]))
            return self.index, title, self._weights_digest, chunk, self._count_cells(group, chunk)

        item, writer, variant = group[0], self._writer, self.variant
        if isinstance(item, Cell):
            if (attack := item.attack_spec) is None:
                return jobs.CleanJob(*get_fields(""))
            budgets = [cell.eps for cell in group if isinstance(cell, Cell)]
            step = f"{attack.spec.label} {attack.threat_model.norm}"
            step += f" {item.eps:g}" * (len(budgets) == 1 < len(attack.budgets))
            clean = {n: v[chunk.start : chunk.stop] for n, v in self._clean_records.items()}
            return jobs.AttackJob(
                *get_fields(step), variant.budget_specs.index(attack), budgets, clean
            )
        if item.kind == "diagnostics":
            return jobs.DiagnosticsJob(*get_fields(item.kind), self._clean_records)
        if item.kind == "pattern":
            step = f"pattern of {format_cell_name(writer.patterns[item].labels)}"
            return jobs.PatternJob(*get_fields(step), item.position)
        if item.kind == "gallery":
            items = select_gallery_items(variant, writer.get_outcome, writer.aggregator.get_error)
            return jobs.GalleryJob(*get_fields(item.kind), items)
        return jobs.ProfileJob(*get_fields(writer.profiles[item].label), item.position)

    def _write_chunk(self, group: Group, chunk: range, result: JobResult[list[Records]]) -> None:
        for item, records in zip(group, result.value, strict=True):
            used = merge_fingerprints(self._get_fingerprint(item), result.fingerprint)
            origin = CellProvenance(environment=result.environment | get_library_versions(used))
            if isinstance(item, Cell) and item.attack_spec:
                origin["optimizations"] = result.applied_passes
            if files := self._input_files.get(item):
                records = files.write_chunk(chunk, records)
            key = self._writer.get_key(item, chunk)
            self._writer.write_records(item, key, records, origin, used)

    def _complete_group(self, group: Group) -> None:
        for item in group:
            self._writer.complete_item(item, self._list_chunks(group))
        if self._writer.missing and isinstance(group[0], Cell):
            self._writer.write_summary()
        self._notify_cells()

    def _report_failure(self, items: list[WorkItem], title: str, cause: str) -> None:
        self._writer.add_failures(items, cause)
        self._progress.log(f"failed: {title}: {cause}")
        self._notify_cells()


def run_schedulers(schedulers: Iterable[CellScheduler], executor: Executor) -> None:
    """Run `executor.concurrency` variants at once, and then their profiles one by one."""
    if executor.concurrency == 1:
        for scheduler in schedulers:
            scheduler.compute_cells()
            scheduler.finish_variant()
        return
    locks: dict[BaseModelSpec, threading.Lock] = defaultdict(threading.Lock)
    trained: set[BaseModelSpec] = set()

    def run_scheduler(scheduler: CellScheduler) -> CellScheduler | None:
        """Return `scheduler` if its profiles are still to be run."""
        with locks[base := scheduler.variant.base_model]:  # its defenses wait here, not on workers
            if base.training_spec and base not in trained:
                executor.run_job(jobs.TrainBaseJob(scheduler.index, base.title))
                trained.add(base)
        scheduler.compute_cells()
        if scheduler.has_pending_profiles:
            return scheduler
        scheduler.finish_variant()
        return None

    threads = ThreadPoolExecutor(executor.concurrency)
    try:
        futures = [threads.submit(run_scheduler, scheduler) for scheduler in schedulers]
        unfinished = [future.result() for future in as_completed(futures)]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    for scheduler in filter(None, unfinished):
        scheduler.finish_variant()
