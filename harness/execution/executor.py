"""The interface that runs jobs, and its implementation without workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from harness.execution.jobs import Job, JobFailure, JobResult
from harness.execution.worker import Worker
from harness.utils.hashing import compute_digest

PROCESS_DIED = "its process died, by a crash or for lack of memory"


class Executor(Protocol):
    environment: dict[str, str]  # the hardware and versions that profile jobs run on
    is_on_cpu: bool
    concurrency: int  # how many variants to schedule at once

    def run_job[Value](self, job: Job[Value]) -> JobResult[Value] | JobFailure: ...

    def run_jobs[Value](
        self, jobs: Sequence[Job[Value]], is_needed: Callable[[int], bool]
    ) -> Iterator[tuple[int, JobResult[Value] | JobFailure]]:
        """Yield each job's index and outcome as it finishes, unless it is no longer needed."""
        for index, job in enumerate(jobs):
            if is_needed(index):
                yield index, self.run_job(job)


class LocalExecutor(Executor):
    """Runs jobs in this process. A marker file exists while a job runs; if one is left from a
    crashed run, the job is retried in a subprocess, since it may have caused the crash."""

    def __init__(
        self,
        worker: Worker,
        marker_directory: Path,
        summary_names: Sequence[str],
        open_subprocess: Callable[[], AbstractContextManager[Executor]],
    ) -> None:
        self.environment, self.concurrency = worker.environment, 1
        self.is_on_cpu = worker.build_context.device.type == "cpu"
        self._worker, self._open_subprocess = worker, open_subprocess
        self._marker_directory, self._summary_names = marker_directory, summary_names
        marker_directory.mkdir(exist_ok=True)

    def run_job[Value](self, job: Job[Value]) -> JobResult[Value] | JobFailure:
        name = compute_digest(self._summary_names[job.variant_index], job.title, type(job))
        if (marker := self._marker_directory / name).exists():
            self._worker.progress.log(f"{job.title} was interrupted; retrying it in a subprocess")
            with self._open_subprocess() as executor:
                outcome = executor.run_job(job)
            if not (isinstance(outcome, JobFailure) and outcome.cause == PROCESS_DIED):
                marker.unlink(missing_ok=True)
            return outcome
        marker.touch()
        try:
            return self._worker.run_job(job)
        finally:
            marker.unlink(missing_ok=True)
