"""Identify, name and match cells by their labels."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, Final

from harness.storage.schemas import ALL_SEVERITIES, CellLabels
from harness.utils.formatting import format_eps

COMPONENT_KINDS: Final = "dataset", "model", "defense"
CELL_LABELS: Final = (*COMPONENT_KINDS, "attack", "norm", "threat", "eps", "seed")
get_cell_id = itemgetter(*CELL_LABELS)


def matches_label(label: str, requested: str) -> bool:
    """Ignore case. A sweep's `name(option=value)` also matches the requested label `name`."""
    return label.lower() == requested.lower() or label.lower().startswith(f"{requested.lower()}(")


def format_variant_name(labels: Mapping[str, Any]) -> str:
    return "{dataset} / {model} / {defense}".format_map(labels)


def format_cell_name(labels: CellLabels) -> str:
    budget = format_budget(labels["norm"], "", labels["eps"])
    return budget if labels["attack"] == "none" else f"{labels['attack']} {budget}"


def format_threat(norm: str, threat: str) -> str:
    return f"{norm} {threat}".strip() or "clean"


def format_budget(norm: str, threat: str, eps: float) -> str:
    return f"{format_threat(norm, threat)} {format_eps_label(eps)}" if norm else "clean"


def format_eps_label(eps: float) -> str:
    return "all" if eps == ALL_SEVERITIES else format_eps(eps)
