"""Describe the hardware and library versions that computed stored cells."""

from collections.abc import Sequence

from harness.reporting.grouping import group_by
from harness.storage.labels import format_cell_name, format_variant_name
from harness.storage.schemas import Environment, Labels

_SEPARATOR = " and "


def merge_environments(environments: Sequence[Environment]) -> Environment:
    """Map each name to all the distinct values that it has in `environments`."""
    values: dict[str, list[str]] = {}
    for environment in environments:
        for name, value in environment.items():
            values.setdefault(name, []).extend(str(value).split(_SEPARATOR))
    return {name: _SEPARATOR.join(dict.fromkeys(values[name])) for name in values}


def describe_environments(cells: list[tuple[Labels, Environment]]) -> list[str]:
    """Return a line for each name and value. It lists the value's cells, unless all have it."""
    cells_by_line: dict[str, list[Labels]] = {}
    for labels, environment in cells:
        for name, value in environment.items():
            cells_by_line.setdefault(f"{name}: {value}", []).append(labels)
    return [
        line if len(subset) == len(cells) else f"{line} ({_format_cell_list(subset)})"
        for line, subset in cells_by_line.items()
    ]


def _format_cell_list(cells: list[Labels]) -> str:
    groups = group_by(cells, lambda cell: f"{format_variant_name(cell)} / seed {cell['seed']}")
    return "; ".join(f"{name}: {', '.join(map(format_cell_name, groups[name]))}" for name in groups)
