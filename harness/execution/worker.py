"""Runs jobs, in the driver's process or in a Dask worker's."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from harness.errors import Violation, format_error
from harness.evaluation.transfer_cache import TransferCache
from harness.execution.jobs import EvaluationJob, Job, JobFailure, JobResult
from harness.execution.loaded_model import LoadedModel
from harness.fingerprints.validation import create_fingerprint
from harness.planning.specs import ModelVariant
from harness.tracing.dependencies import Dependencies
from harness.training.artifact_cache import BuildContext
from harness.utils.device import get_environment, is_out_of_memory
from harness.utils.precision import use_default_numerics
from harness.utils.progress import Progress

_JOBS_BEFORE_RECOVERY = 4


@dataclass
class _BatchSizeLimit:
    """Another process may have taken the memory only briefly, so a larger size is tried again."""

    size: int
    halving_count: int = 0
    failure_count: int = 0
    success_count: int = 0  # since the size last changed

    def halve(self, failed_size: int) -> None:
        self.size, self.success_count = failed_size // 2, 0
        self.halving_count += 1
        self.failure_count += 1

    def record_success(self) -> bool:
        """Return whether the size doubles. Each failure doubles the jobs that this takes."""
        self.success_count += 1
        if not self.halving_count or self.success_count < _JOBS_BEFORE_RECOVERY * 2 ** (
            self.failure_count - 1
        ):
            return False
        self.size, self.success_count = 2 * self.size, 0
        self.halving_count -= 1
        return True


@dataclass
class Worker:
    """Keeps the model of its most recent job loaded."""

    variants: Sequence[ModelVariant]
    build_context: BuildContext
    progress: Progress
    batch_size: int | None = None
    debug: bool = False
    _model: LoadedModel | None = None
    _transfer_cache: TransferCache = field(default_factory=TransferCache)
    _limits: dict[int, _BatchSizeLimit] = field(default_factory=dict)  # by variant index

    def __post_init__(self) -> None:
        self.environment = get_environment(self.build_context.device)

    def run_job[Value](self, job: Job[Value]) -> JobResult[Value] | JobFailure:
        """An evaluation that runs out of memory is retried with half the batch size."""
        while True:
            model = self._load_model(job.variant_index)
            try:
                with use_default_numerics(), Dependencies() as dependencies:
                    value = job.run(model, self.progress)
                fingerprint = create_fingerprint(dependencies)
                if (limit := self._limits.get(job.variant_index)) and limit.record_success():
                    self._model = None
                return JobResult(value, self.environment, fingerprint, model.applied_passes)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # users' code may call sys.exit()
                self._model = None  # the job may have modified it
                batch_size = model.current_batch_size // 2
                if not (isinstance(job, EvaluationJob) and batch_size and is_out_of_memory(error)):
                    if not self.debug:
                        return JobFailure(format_error(error))
                    if isinstance(error, Exception):
                        raise
                    raise Violation(format_error(error)) from error
            limit = self._limits.setdefault(job.variant_index, _BatchSizeLimit(batch_size))
            limit.halve(model.current_batch_size)
            del model  # or its memory would be held during the retry
            gc.collect()  # its cached closures refer to it
            self.progress.reduce_total(-job.cell_count)
            self.progress.log(f"out of memory: retrying {job.title} with batch size {batch_size}")

    def _load_model(self, index: int) -> LoadedModel:
        variant, context = self.variants[index], replace(self.build_context, artifacts=[])
        if self._model is None or self._model.variant is not variant:
            batch_size = self._limits[index].size if index in self._limits else self.batch_size
            self._model = LoadedModel(variant, context, batch_size, self._transfer_cache)
        return self._model
