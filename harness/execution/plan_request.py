"""Plans a parsed grid, identically in the driver and in each worker."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch

from harness.acceleration.passes import list_enabled_passes
from harness.config.grid import Grid
from harness.data.sample_digests import ignore_stored_digests
from harness.planning.planner import Plan, Planner
from harness.registry.discovery import Registry
from harness.registry.import_scopes import restore_caller_scope
from harness.registry.loader import Loader
from harness.tracing.hooks import trace_run
from harness.utils.device import configure_runtime
from harness.utils.files import pin_cache_root
from harness.utils.precision import use_default_numerics
from harness.utils.rng import preserve_global_rng


@dataclass(frozen=True)
class PlanRequest:
    grid: Grid
    plugins: Sequence[object]
    validated_keys: set[str]  # of an earlier plan
    device: str | None  # as requested; each worker resolves it itself
    force: bool = False  # reuse nothing that an earlier run computed
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)


@contextmanager
def open_plan(request: PlanRequest, device: torch.device) -> Iterator[Plan]:
    """Yield the validated plan. The user's code stays importable until the block ends."""
    list_enabled_passes()  # rejects an invalid HARNESS_DISABLED_PASSES before any work
    directory, run_id = request.grid.directory, request.run_id
    with (
        pin_cache_root(),
        trace_run(directory, run_id),
        closing(Loader(Registry(request.plugins), directory, run_id)) as loader,
        preserve_global_rng(),
        configure_runtime(),
    ):
        with use_default_numerics(), ignore_stored_digests(request.force):
            plan = Planner(request.grid, loader, device, request.validated_keys).create_plan()
        restore_caller_scope()
        yield plan
