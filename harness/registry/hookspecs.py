"""The hooks. Eight are called once, when a command starts, and return `Component` records. The
lifecycle hooks are called during a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pluggy

KINDS = ("task", "dataset", "model", "defense", "attack", "certifier", "metric", "threat_model")
LIFECYCLE_HOOKS = ("harness_cell_finished", "harness_report_written")

hookspec = pluggy.HookspecMarker("harness")
hookimpl = pluggy.HookimplMarker("harness")


@dataclass(frozen=True)
class Component:
    """Registers a component, such as a model or an attack, under a `name` for `use:`.

    `summary` is its line in `harness list`. `function` is best given as "package.module:function",
    so that listing imports nothing. Stored results are reused while `version` is unchanged; without
    a version, while the function's source and the local modules that it imports are unchanged.
    """

    name: str
    summary: str
    function: str | Callable[..., Any]
    version: str | None = None


def components(package: str, *rows: tuple[str, ...]) -> list[Component]:
    """Create a `Component` from each row of `(name, summary, "module:function", version)`.
    The module is relative to `package`, and the version is optional (default "1")."""
    return [
        Component(name, summary, f"{package}.{function}", version[0] if version else "1")
        for name, summary, function, *version in rows
    ]


@hookspec
def harness_tasks() -> Sequence[Component] | None:
    """Functions `() -> Task`."""


@hookspec
def harness_datasets() -> Sequence[Component] | None:
    """Functions `(**options) -> Dataset`."""


@hookspec
def harness_models() -> Sequence[Component] | None:
    """Functions `(**options) -> nn.Module | Model`; injectable: `dataset`, `checkpoint`."""


@hookspec
def harness_defenses() -> Sequence[Component] | None:
    """Functions `(model, **options) -> nn.Module`; injectable: `dataset`, `training`."""


@hookspec
def harness_attacks() -> Sequence[Component] | None:
    """Functions `(target, inputs, eps, **options) -> Tensor`; injectable: `norm`."""


@hookspec
def harness_certifiers() -> Sequence[Component] | None:
    """Functions `(target, inputs, eps, **options) -> Tensor` of N booleans; injectable: `norm`."""


@hookspec
def harness_metrics() -> Sequence[Component] | None:
    """Functions `(**options) -> Metric`."""


@hookspec
def harness_threat_models() -> Sequence[Component] | None:
    """Functions `() -> ThreatModel`, which an attack entry selects by `norm`."""


@hookspec
def harness_cell_finished(labels: dict[str, Any], rows: Any, is_cached: bool) -> None:
    """A cell was computed, failed or was reused; `rows` is a DataFrame of its metrics."""


@hookspec
def harness_report_written(directory: Path, rows: Any, verdict: dict[str, Any]) -> None:
    """A run wrote its report; `rows` is a DataFrame of `results.csv`."""
