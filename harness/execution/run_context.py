"""A validated plan with its store and device, ready to run."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from harness.config.grid import Grid
from harness.errors import BadInput
from harness.execution.cache_keys import get_summary_name
from harness.execution.cell_validation import has_changed_files
from harness.execution.dry_run import list_cells
from harness.execution.executor import Executor, LocalExecutor
from harness.execution.isolation_check import check_isolation
from harness.execution.lifecycle import LifecycleHooks
from harness.execution.manifest import create_manifest
from harness.execution.plan_request import PlanRequest, open_plan
from harness.execution.requirements import read_requirements
from harness.execution.run_inputs import get_output_directory
from harness.execution.sample_files import remove_outdated_sample_files
from harness.execution.scheduler import CellScheduler, SchedulerContext, run_schedulers
from harness.execution.variant_selection import filter_variants
from harness.execution.worker import Worker
from harness.planning.planner import Plan
from harness.planning.specs import ModelVariant
from harness.registry.discovery import has_components, has_other_plugins
from harness.reporting.results import Results, load_results
from harness.reporting.writer import write_report
from harness.storage.store import Store
from harness.training.artifact_cache import BuildContext
from harness.utils.device import choose_device
from harness.utils.progress import Progress


@dataclass(frozen=True)
class RunOptions:
    """How a plan is run. None of these options changes a result."""

    batch_size: int | None = None
    only: Iterable[str] = ()
    shard: str | None = None
    workers: int | None = None
    scheduler: str | None = None
    timeout: float | None = None
    quiet: bool = False
    debug: bool = False

    def __post_init__(self) -> None:
        for name, value in (("batch size", self.batch_size), ("number of workers", self.workers)):
            if value is not None and value < 1:
                raise BadInput(f"the {name} must be at least 1, not {value}")
        if self.timeout is not None and not 0 < self.timeout < 1e8:
            raise BadInput(f"the timeout is a number of seconds above 0, not {self.timeout}")
        if self.workers and self.scheduler:
            raise BadInput("give a number of workers or a scheduler's address, not both")


@dataclass(frozen=True)
class RunContext:
    request: PlanRequest
    plan: Plan
    store: Store
    device: torch.device
    requirements: list[dict[str, Any]]

    @cached_property
    def summary_names(self) -> list[str]:
        return [get_summary_name(variant) for variant in self.plan.variants]

    def select_variants(self, options: RunOptions) -> list[ModelVariant]:
        return filter_variants(self.plan.variants, options.only, options.shard)

    def list_cells(self, options: RunOptions) -> pd.DataFrame:
        context = BuildContext(self.device, None, force=self.request.force)
        return list_cells(self.select_variants(options), self.store, context)

    def run(self, options: RunOptions) -> Results:
        progress, selected = Progress(options.quiet), set(self.select_variants(options))
        for error in self.plan.plugin_errors:
            progress.log(f"warning: {error}")
        check_isolation(self.plan.variants, self.request.grid.directory, self.request.plugins)
        lock = self.store.lock_run(options.shard, [*self.summary_names, *sorted(options.only)])
        with lock, self._open_executor(options, progress) as executor:
            self._prepare_store(selected, executor.environment)
            hooks = LifecycleHooks(self.plan.listeners, progress, options.debug)
            context = SchedulerContext(self.store, executor, progress, hooks, self.request.force)
            schedulers = (
                CellScheduler(variant, index, self.summary_names[index], context)
                for index, variant in enumerate(self.plan.variants)
                if variant in selected
            )
            try:
                with progress.track_run(sum(len(variant.cells) for variant in selected)):
                    run_schedulers(schedulers, executor)
            finally:  # an interrupted run still reports what it finished
                with self.store.lock_report():
                    results = load_results([self.store.directory])
                    write_report(results, self.store.directory)
                hooks.notify_report(self.store.directory, results)
        return results

    def list_built_in_inputs(self) -> list[Path] | None:
        """Return the files of the samples and the paths in the grid, or None if anything else can
        affect the result: code that is not built in, or the baseline of a requirement."""
        roots = chain(*self.plan.specs.values())
        specs = [spec for root in roots for spec in root.walk_all_specs()]
        is_built_in = all(spec.code.is_built_in for spec in specs) and not has_other_plugins()
        if not is_built_in or any("baseline" in item for item in self.requirements):
            return None
        paths: set[Path] = set()
        variants = list(self.plan.variants)
        for variant in variants:
            variants += [upstream.variant for upstream in variant.upstreams]
            bases = [source.training_spec for source in variant.transfer_sources]
            bases += [attack.training_spec for attack in variant.attack_specs]
            subsets = [spec.samples for spec in (*variant.training_specs, *bases) if spec]
            subsets += [variant.dataset_spec.test, *(item.images for item in variant.upstreams)]
            paths.update(*(subset.split.files for subset in subsets))
            code_keys = (getattr(s.threat_model.norm, "key", "") for s in variant.budget_specs)
            if ":" in variant.dataset_spec.dataset.task or any(code_keys):
                return None
        for spec, seed in product(specs, {0, *self.request.grid.seeds}):
            paths.update(spec.list_paths(seed, with_settings=True))
        return list(paths)

    def _prepare_store(self, selected: set[ModelVariant], environment: dict[str, str]) -> None:
        """Write the manifest, and remove what belongs to an earlier plan."""
        names = dict(zip(self.plan.variants, self.summary_names, strict=True))
        with self.store.lock_report():
            remove_outdated_sample_files(self.store, set(self.summary_names))
        for variant, name in names.items():
            # The report also covers the variants that are not selected, and so are not probed.
            if variant not in selected and has_changed_files(self.store, name):
                self.store.remove_summary(name)
        manifest = create_manifest(self.request.grid, self.plan, self.summary_names, environment)
        self.store.write_manifest(manifest | {"requirements": self.requirements})
        self.store.prune_galleries({n for v, n in names.items() if v.dataset_spec.gallery})

    def _open_executor(
        self, options: RunOptions, progress: Progress
    ) -> AbstractContextManager[Executor]:
        variants, names = self.plan.variants, self.summary_names
        if not (options.workers or options.scheduler or options.timeout):
            context = BuildContext(self.device, progress, force=self.request.force)
            worker = Worker(variants, context, progress, options.batch_size, options.debug)
            open_subprocess = partial(self._open_executor, replace(options, workers=1), progress)
            markers = self.store.root / "running"
            return nullcontext(LocalExecutor(worker, markers, names, open_subprocess))
        from harness.execution.dask_executor import open_dask_executor
        from harness.execution.dask_worker import WorkerConfig

        workers = options.workers or 1
        request = replace(self.request, validated_keys=set(self.plan.validated_keys))
        threads = None if options.scheduler else max(1, torch.get_num_threads() // workers)
        settings = options.batch_size, options.timeout, options.debug
        config = WorkerConfig(request, names, *settings, threads)
        return open_dask_executor(options.scheduler or workers, config, variants, progress)


@contextmanager
def create_run_context(
    grid: Grid, out: str | Path | None, device: str | None, plugins: Any = (), force: bool = False
) -> Iterator[RunContext]:
    """Validate and plan `grid`. The user's code stays importable until the block ends."""
    store = Store(get_output_directory(out, grid.name))
    selected_device, requirements = choose_device(device), read_requirements(grid, store.directory)
    output_errors = store.read_manifest().get("fits", {})
    validated_keys = {key for key, error in output_errors.items() if not (error or force)}
    request = PlanRequest(grid, list(plugins), validated_keys, device, force)
    with open_plan(request, selected_device) as plan:
        # Other processes get a pickle of the request, and a tracker's client may not be picklable.
        request = replace(request, plugins=list(filter(has_components, request.plugins)))
        yield RunContext(request, plan, store, selected_device, requirements)
