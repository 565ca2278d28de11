"""The code on a Dask worker: it plans the driver's grid for itself, and runs its jobs."""

import atexit
import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import distributed
import torch

from harness.errors import BadInput, add_error_context
from harness.execution.cache_keys import get_summary_name
from harness.execution.jobs import EvaluationJob, Job, JobFailure, JobResult
from harness.execution.plan_request import PlanRequest, open_plan
from harness.execution.worker import Worker
from harness.training.artifact_cache import HISTORY_NAME, RECORD_NAME, BuildContext
from harness.utils.device import choose_device, get_environment
from harness.utils.files import replace_atomically
from harness.utils.progress import Progress, Step

_JOB_LOCK = threading.Lock()  # jobs seed the process's global generators
_GRACE_SECONDS = 10  # after the timeout, for a job that holds the GIL


def get_versions() -> dict[str, str]:
    packages = {point.dist.name for point in entry_points(group="harness") if point.dist}
    versions = {name: version(name).partition("+")[0] for name in {"torch", *packages}}
    return {"python": "{}.{}".format(*sys.version_info)} | versions


@dataclass(frozen=True)
class WorkerConfig:
    request: PlanRequest
    summary_names: list[str]
    batch_size: int | None
    timeout: float | None
    debug: bool
    threads: int | None  # of each local worker; None for an external cluster
    versions: dict[str, str] = field(default_factory=get_versions)


class WorkerInfo(NamedTuple):
    name: str
    versions: dict[str, str]
    environment: dict[str, str]
    is_on_cpu: bool


def check_versions(worker: str, actual: dict[str, str], expected: dict[str, str]) -> None:
    """A plugin that only one side has is no error until the grid needs it."""
    for name in sorted(actual.keys() & expected.keys()):
        if actual[name] != expected[name]:
            raise BadInput(f"the worker {worker} has {name} {actual[name]}, not {expected[name]}")


def get_worker_info(pickled_config: bytes, dask_worker: Any) -> WorkerInfo:
    device = _configure_device(cloudpickle.loads(pickled_config), dask_worker)
    environment = get_environment(device)
    return WorkerInfo(str(dask_worker.name), get_versions(), environment, device.type == "cpu")


def _configure_device(config: WorkerConfig, dask_worker: Any) -> torch.device:
    torch.set_num_threads(config.threads or dask_worker.state.nthreads)
    device = choose_device(config.request.device)
    if config.threads and device.type == "cuda" and ":" not in (config.request.device or ""):
        device = torch.device("cuda", int(dask_worker.name) % torch.cuda.device_count())
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # or `.cuda()` and each library would also use device 0
    return device


class SchedulerArtifactStore:
    """Passes artifacts through the scheduler, for machines that share no cache directory."""

    def __init__(self, client: Any, run_id: str) -> None:
        self.client, self.prefix = client, f"harness/{run_id}/"

    def download(self, key: str, directory: Path) -> None:
        for name, content in self.client.get_dataset(self.prefix + key, default={}).items():
            with replace_atomically(directory / Path(name).name) as temporary_path:
                temporary_path.write_bytes(content)

    def upload(self, key: str, path: Path) -> None:
        if (name := self.prefix + key) not in self.client.list_datasets():
            paths = path.with_name(HISTORY_NAME), path.with_name(RECORD_NAME), path
            files = {file.name: file.read_bytes() for file in paths if file.exists()}
            with suppress(KeyError):  # another worker was first
                self.client.publish_dataset(**{name: files})

    def clear(self) -> None:
        for name in self.client.list_datasets():
            if str(name).startswith(self.prefix):
                self.client.unpublish_dataset(name)


class _CurrentRun:
    run_id = ""
    worker: Worker
    progress = Progress(quiet=True)
    open_plan = ExitStack()


atexit.register(_CurrentRun.open_plan.close)


def list_steps(run_id: str) -> list[Step]:
    return _CurrentRun.progress.list_steps() if _CurrentRun.run_id == run_id else []


def run_job[Value](pickled_config: bytes, job: Job[Value]) -> JobResult[Value] | JobFailure:
    config: WorkerConfig = cloudpickle.loads(pickled_config)
    run_id, dask_worker = config.request.run_id, distributed.get_worker()
    with _JOB_LOCK:
        device = _configure_device(config, dask_worker)
        if _CurrentRun.run_id != run_id:
            check_versions(dask_worker.name, get_versions(), config.versions)
            _CurrentRun.open_plan.close()
            with add_error_context(f"the worker {dask_worker.name}"):
                _CurrentRun.worker = _create_worker(config, device)
            _CurrentRun.run_id = run_id
        title = job.title if isinstance(job, EvaluationJob) else None
        if not (config.timeout and title):
            return _CurrentRun.worker.run_job(job)
        timed_out = distributed.Event(f"harness/{run_id}/{title}")
        if timed_out.is_set():  # the scheduler is retrying it on the next worker
            return JobFailure(f"it took longer than the timeout of {config.timeout:g} s")
        with _exit_after(config.timeout, timed_out):
            return _CurrentRun.worker.run_job(job)


def _create_worker(config: WorkerConfig, device: torch.device) -> Worker:
    request, expected = config.request, config.summary_names
    variants = _CurrentRun.open_plan.enter_context(open_plan(request, device)).variants
    if (names := list(map(get_summary_name, variants))) != expected:
        titles = (v.title for v, name in zip(variants, names, strict=True) if name not in expected)
        raise BadInput(f"it has other data, weights or code for {next(titles, 'the grid')}")
    progress, artifact_store = _CurrentRun.progress, None
    if not config.threads:
        artifact_store = SchedulerArtifactStore(distributed.get_client(), request.run_id)
    context = BuildContext(device, progress, [], artifact_store, request.force)
    return Worker(variants, context, progress, config.batch_size, config.debug)


@contextmanager
def _exit_after(seconds: float, timed_out: Any) -> Iterator[None]:
    """Only ending its process stops code that hangs. The worker's nanny then restarts it."""

    def exit_process() -> None:
        timed_out.set()
        os._exit(1)

    timer = threading.Timer(seconds, exit_process)
    timer.start()
    faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True)
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()
