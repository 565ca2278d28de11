"""Reads a grid's `require` section, which `reporting.requirement_checks` evaluates after a run."""

from pathlib import Path
from typing import Any

from harness.attacks.traits import check_eps
from harness.config.documents import Requirement
from harness.config.grid import Grid
from harness.config.options import to_list
from harness.config.yaml_loader import LocatedDict
from harness.errors import BadInput, add_error_context
from harness.planning.budgets import BUILT_IN_NORMS, read_eps, read_norm
from harness.planning.component_spec import resolve_paths
from harness.registry.discovery import Registry, has_other_plugins
from harness.reporting.requirement_checks import find_matching_rows, is_same_store
from harness.reporting.results import load_results
from harness.storage.schemas import WORST_CASE

_EXAMPLE = "{metric: accuracy, eps: 8/255, min: 0.4}"


def read_requirements(grid: Grid, output_directory: Path) -> list[dict[str, Any]]:
    """Each includes its baseline's rows, so that checking it requires only this run's store."""
    requirements = []
    for mapping, location in grid.requirements:
        if not isinstance(mapping, LocatedDict) or "metric" not in mapping:
            raise BadInput(f"{location}: a requirement is like {_EXAMPLE}")
        fields = Requirement.parse_mapping(mapping, "a requirement").model_dump()
        requirement: dict[str, Any] = {"attack": WORST_CASE if "eps" in mapping else "none"}
        requirement |= {key: fields[key] for key in mapping}  # reports show the keys in this order
        if "attack" not in mapping:
            requirement["has_default_attack"] = True
        with add_error_context(location):
            if "norm" in mapping:
                requirement["norm"] = read_norm(fields["norm"])
                _check_norm(fields["norm"], grid)
            if "eps" in mapping:
                [requirement["eps"]] = read_eps(requirement.get("norm", "l2"), mapping["eps"])
                check_eps(requirement.get("norm", "l2"), requirement["eps"])
            if "baseline" in mapping:
                _add_baseline_rows(requirement, grid.directory, output_directory)
        requirements.append(requirement)
    return requirements


def _check_norm(norm: Any, grid: Grid) -> None:
    """Other packages' plugins must not be imported yet. An unknown norm then matches no row."""
    if not has_other_plugins() and read_norm(norm) not in (valid_names := _list_norms(grid)):
        raise BadInput(f"unknown norm '{norm}'; choose from: {', '.join(valid_names)}")


def _list_norms(grid: Grid) -> list[str]:
    names = [*BUILT_IN_NORMS, *Registry().registrations["threat_model"]]
    for options in (entry.options for entry in grid.entries["attack"]):
        eps = options.get("eps")
        uses = [*to_list(options.get("norm")), *(eps if isinstance(eps, dict) else ())]
        names += [read_norm(getattr(use, "__name__", use)) for use in uses]
    return list(dict.fromkeys(names))


def _add_baseline_rows(requirement: dict[str, Any], root: Path, output_directory: Path) -> None:
    baseline_directory = resolve_paths(Path(requirement["baseline"]), root, 0)
    if is_same_store(baseline_directory, output_directory):
        raise BadInput(
            f"baseline={requirement['baseline']} is this run's own output directory, so a retry "
            "would be compared with itself; copy the baseline elsewhere, or choose another --out"
        )
    [run] = load_results([baseline_directory]).runs
    requirement["baseline_rows"] = find_matching_rows(requirement, run)
    requirement["is_baseline_separate"] = True
