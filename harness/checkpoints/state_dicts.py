"""Finds the state dicts in a saved object, and selects the one to load."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from harness.checkpoints.pickle_parser import MAX_OPERATIONS
from harness.errors import BadInput, did_you_mean

TOP_LEVEL = "."
_STANDARD_KEYS = ("state_dict", "model_state_dict", "model", "net")
_MAX_DEPTH = 3
_MAX_MAPPINGS = 20_000
_MIN_SHARED_FRACTION = 0.5  # of the elements, for two state dicts to be versions of one network
_NEGLIGIBLE_FRACTION = 0.01

_StateDicts = dict[str, Mapping[Any, Any]]


def select_state_dict(saved: Any, key: str | None) -> tuple[Mapping[Any, Any], str]:
    """Return the state dict that `key` names, and the rest of `key`: a prefix of its keys.

    Without `key`, the choice must be unambiguous. A message continues a sentence about the file.
    """
    state_dicts, lists = _find_state_dicts(saved)
    if not state_dicts:
        raise BadInput("holds no weights; save a single state dict")
    if key in lists:
        raise BadInput(f"has '{key}' as a list without names; copy it into a model, and save that")
    if key is not None and (key != TOP_LEVEL or key in state_dicts):
        return _find_by_key(state_dicts, key)
    shapes = {name: _count_elements(mapping) for name, mapping in (state_dicts | lists).items()}
    standard = [name for name in state_dicts if name in _STANDARD_KEYS]
    selected = max(standard or state_dicts, key=lambda name: shapes[name].total())
    size = shapes[selected].total()
    names = [
        name
        for name, counts in shapes.items()
        if (counts & shapes[selected]).total() >= _MIN_SHARED_FRACTION * size
        or (name in (standard or state_dicts) and counts.total() > _NEGLIGIBLE_FRACTION * size)
    ]
    if len(names) > 1:
        raise BadInput(format_ambiguity([n + " (a list)" * (n in lists) for n in names], selected))
    return state_dicts[selected], ""


def format_ambiguity(names: Sequence[str], example: str) -> str:
    return (
        f"holds several state dicts ({format_names(names, 8)}); "
        f"select one with 'weights_key', as in weights_key: {example}"
    )


def format_names(names: Sequence[str], limit: int = 3) -> str:
    remainder = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + remainder


def _find_by_key(state_dicts: _StateDicts, key: str) -> tuple[Mapping[Any, Any], str]:
    if key in state_dicts:
        return state_dicts[key], ""
    matches = []
    for name, mapping in state_dicts.items():
        prefix = key.removeprefix(f"{name}.").removesuffix(".") + "."
        if any(str(item).startswith(prefix) for item in mapping):
            matches.append((name, prefix))
    if not matches:
        raise BadInput(f"has no state dict '{key}'; {did_you_mean(key, list(state_dicts)[:20])}")
    if len(matches) > 1:
        names = [f"{name}.{key}" for name, _ in matches]
        raise BadInput(format_ambiguity(names, names[0]))
    return state_dicts[matches[0][0]], matches[0][1]


def _count_elements(mapping: Mapping[Any, Any]) -> Counter[tuple[int, ...]]:
    """By shape, the number of elements in the tensors of that shape."""
    counts: Counter[tuple[int, ...]] = Counter()
    for value in mapping.values():
        if isinstance(value, Tensor) and not value.is_nested:
            counts[value.shape] += value.numel()
    return counts


def _find_state_dicts(saved: Any) -> tuple[_StateDicts, _StateDicts]:
    """By dotted key, the mappings of tensors and the lists of tensors, in which some libraries
    store an EMA. A small file can repeat one container often, hence the limits."""
    state_dicts: _StateDicts = {}
    lists: _StateDicts = {}
    pending, mapping_count, item_count = [("", saved, 0)], 0, 0
    while pending:
        name, value, depth = pending.pop()
        mapping = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        if not isinstance(mapping, Mapping) or "param_groups" in mapping:
            continue
        item_count += len(mapping)
        tensors = [item for item in mapping.values() if isinstance(item, Tensor)]
        # Scalar tensors among other values are statistics, such as the best accuracy.
        if tensors and (len(tensors) == len(mapping) or any(t.numel() > 1 for t in tensors)):
            (state_dicts if mapping is value else lists)[name or TOP_LEVEL] = mapping
        if depth < _MAX_DEPTH:
            children = [
                (f"{name}.{key}".lstrip("."), child, depth + 1)
                for key, child in mapping.items()
                if isinstance(child, Mapping | list | tuple) and not is_extra_state(key)
            ]
            mapping_count += sum(isinstance(child, Mapping) for _, child, _ in children)
            pending += reversed(children)
        if mapping_count > _MAX_MAPPINGS or item_count > MAX_OPERATIONS:
            raise BadInput(
                f"exceeds the limit of {_MAX_MAPPINGS:,} nested mappings "
                f"or {MAX_OPERATIONS:,} items"
            )
    return state_dicts, lists


def is_extra_state(key: Any) -> bool:
    """Whether `key` is that of a module's `get_extra_state`, whose value may have any type."""
    return isinstance(key, str) and key.endswith("_extra_state")
