"""Runs jobs on Dask workers: those of a local cluster, or of an external scheduler."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from types import ModuleType
from typing import Any

import cloudpickle
import dask
import distributed
import torch

from harness.errors import BadInput
from harness.evaluation.model_builder import build_model
from harness.execution import dask_worker
from harness.execution.dask_address import validate_scheduler_address
from harness.execution.dask_worker import SchedulerArtifactStore, WorkerConfig, WorkerInfo
from harness.execution.executor import PROCESS_DIED, Executor
from harness.execution.jobs import EvaluationJob, Job, JobFailure, JobResult, ProfileJob
from harness.planning.specs import ModelVariant
from harness.training.artifact_cache import BuildContext
from harness.utils.progress import Progress, Step

_MAX_PENDING_JOBS = 256
_BUILD_LOCK = threading.Lock()  # building a model seeds the process's global generators
# A terminal sends SIGINT to the workers too. The driver stops them, without their tracebacks.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
_LOCAL_SETTINGS: dict[str, Any] = {
    "distributed.scheduler.allowed-failures": 1,
    "distributed.scheduler.worker-ttl": None,  # a long kernel may keep a worker from answering
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.worker.daemon": False,  # so that users' code may start processes
    "distributed.admin.large-graph-warning-threshold": "1TB",
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
}


class DaskExecutor(Executor):
    def __init__(
        self, client: Any, config: WorkerConfig, variants: list[ModelVariant], progress: Progress
    ) -> None:
        self._client, self._config, self._pickled_config = client, config, cloudpickle.dumps(config)
        self._variants, self._progress = variants, progress
        self._artifact_store = SchedulerArtifactStore(client, config.request.run_id)
        self._threads = ThreadPoolExecutor(_MAX_PENDING_JOBS)
        self._busy_count, self._worker_freed, self._is_closed = 0, threading.Condition(), False
        if not self._count_workers():
            progress.log("waiting for a worker")
            client.wait_for_workers(1)
        info = min(self._query_workers().values(), key=lambda info: info.environment["hardware"])
        self.environment, self.is_on_cpu = info.environment, info.is_on_cpu
        # An external cluster may still be growing.
        self.concurrency = max(2 if config.threads else 16, 2 * self._count_workers())
        progress.list_remote_steps = self._list_steps

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        with suppress(OSError):
            self._artifact_store.clear()

    def run_job[Value](self, job: Job[Value]) -> JobResult[Value] | JobFailure:
        with self._reserve_worker():
            return self._submit_job(job)

    def run_jobs[Value](
        self, jobs: Sequence[Job[Value]], is_needed: Callable[[int], bool]
    ) -> Iterator[tuple[int, JobResult[Value] | JobFailure]]:
        def run_if_needed(index: int) -> JobResult[Value] | JobFailure | None:
            with self._reserve_worker():
                return self._submit_job(jobs[index]) if is_needed(index) else None

        indices = {self._threads.submit(run_if_needed, index): index for index in range(len(jobs))}
        for future in as_completed(indices):
            if outcome := future.result():
                yield indices[future], outcome

    def _list_steps(self) -> list[Step]:
        with suppress(Exception):  # the client may be closing; a job reports a lost connection
            query = dask_worker.list_steps, self._config.request.run_id
            return list(chain(*self._client.run(*query, on_error="ignore").values()))
        return []

    def _count_workers(self) -> int:
        return len(self._client.nthreads())

    @contextmanager
    def _reserve_worker(self) -> Iterator[None]:
        """With one job per worker, a crash is never attributed to a job that was only queued."""
        with self._worker_freed:
            while not self._is_closed and self._busy_count >= max(1, self._count_workers()):
                self._worker_freed.wait(2)  # the number of workers can change too
            self._busy_count += 1
        try:
            if self._is_closed:
                raise InterruptedError
            yield
        finally:
            with self._worker_freed:
                self._busy_count -= 1
                self._worker_freed.notify()

    def _submit_job[Value](self, job: Job[Value]) -> JobResult[Value] | JobFailure:
        start_time, variant = time.perf_counter(), self._variants[job.variant_index]
        options: dict[str, Any] = {"pure": False}
        if isinstance(job, ProfileJob):
            self._client.wait_for_workers(1)
            workers = self._query_workers().items()
            if addresses := [a for a, info in workers if info.environment == self.environment]:
                options |= {"workers": addresses, "allow_other_workers": True}
        may_train = bool(variant.training_specs) and not isinstance(job, EvaluationJob)
        if may_train:
            self._exchange_artifacts(variant)
        future = self._client.submit(dask_worker.run_job, self._pickled_config, job, **options)
        try:
            outcome = future.result()
        except distributed.KilledWorker:
            outcome = JobFailure(PROCESS_DIED)
        if may_train:
            self._exchange_artifacts(variant)
        if isinstance(outcome, JobResult) and (may_train or isinstance(job, EvaluationJob)):
            self._progress.log_duration(job.title, time.perf_counter() - start_time)
        self._progress.advance_run(job.cell_count if isinstance(job, EvaluationJob) else 0)
        return outcome

    def _exchange_artifacts(self, variant: ModelVariant) -> None:
        """Building the model here uploads what this cache has, and downloads what it lacks."""
        if not self._config.threads:  # local workers share the cache
            device, force = torch.device("cpu"), self._config.request.force
            with _BUILD_LOCK, suppress(Exception):  # it is untrained, or a worker will say why
                build_model(variant, BuildContext(device, None, [], self._artifact_store, force))

    def _query_workers(self) -> dict[str, WorkerInfo]:
        query = dask_worker.get_worker_info, self._pickled_config
        infos = self._client.run(*query, on_error="return")
        for address, info in infos.items():
            if isinstance(info, Exception):
                raise BadInput(f"the worker {address} cannot take part: {info}")
            dask_worker.check_versions(info.name, info.versions, self._config.versions)
        return infos


@contextmanager
def open_dask_executor(
    workers: int | str, config: WorkerConfig, variants: list[ModelVariant], progress: Progress
) -> Iterator[DaskExecutor]:
    """workers: how many to start here, or a scheduler's address."""
    with ExitStack() as stack:
        if isinstance(workers, str):
            validate_scheduler_address(address := workers)
        else:
            address = stack.enter_context(_start_local_cluster(workers))
        try:
            # Only the scheduler's address is validated, so the client connects to no worker.
            client = distributed.Client(address, set_as_default=False, direct_to_workers=False)
            stack.enter_context(client)
        except (OSError, ValueError) as error:
            raise BadInput(f"no scheduler answers at {workers}: {error}") from error
        executor = DaskExecutor(client, config, variants, progress)
        stack.callback(executor.close)
        yield executor


@contextmanager
def _start_local_cluster(workers: int) -> Iterator[Any]:
    # A new process would first run the user's script again, which may have no guard against that.
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        with (
            dask.config.set(_LOCAL_SETTINGS),
            _close_cluster_on_exit(
                distributed.LocalCluster(
                    n_workers=workers,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    security=True,  # or any user of this machine could run code as this one
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                    memory_limit=0,
                    preload=[_IGNORE_CTRL_C],
                    silence_logs=logging.CRITICAL,
                )
            ) as local,
        ):
            yield local
    finally:
        sys.modules["__main__"] = script


@contextmanager
def _close_cluster_on_exit(cluster: Any) -> Iterator[Any]:
    try:
        yield cluster
    finally:  # closing the cluster would wait for a busy worker, whose result is not needed
        for nanny in list(cluster.workers.values()):  # a closed one removes itself
            with suppress(Exception):
                cluster.sync(nanny.close, timeout=1)
        try:
            cluster.close()
        except OSError:  # on a loaded machine, its connection to its own scheduler may have closed
            cluster.shutdown_on_close = False  # or Dask would wait for it at exit
            cluster.sync(cluster.scheduler.close)
