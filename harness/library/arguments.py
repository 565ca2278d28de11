"""Converts the arguments of `run_attack` to specs, with the validation of a grid."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import batched
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.attacks.traits import get_attack_traits
from harness.attacks.universal import universal
from harness.config.grid import read_entry
from harness.config.options import Signature
from harness.config.yaml_loader import add_locations
from harness.data.batching import Batch
from harness.data.dataset import Dataset, Sample, Split
from harness.data.subset import RANGE_TOLERANCE, Subset
from harness.errors import BadInput, add_error_context
from harness.planning import compatibility
from harness.planning.budgets import read_budgets, read_norm
from harness.planning.entry_settings import get_component_signature, list_harness_keys
from harness.planning.planner import create_attack_spec
from harness.planning.specs import AttackSpec, BaseModelSpec, DatasetSpec, ModelVariant
from harness.planning.sweeps import create_sweep
from harness.registry.discovery import Registry
from harness.registry.loader import Code, Loader
from harness.tasks.task import Task
from harness.threat_models.threat_model import is_corruption_norm
from harness.tracing.dependencies import Dependencies
from harness.utils.pytree import collate, move_to_device, take_rows

_LOCATION = "run_attack"
_DEFAULT_EPS = 8 / 255
_GRID_KEYS = frozenset({"transfer", "save_inputs", "label", "only", "use"})
_CALL_KEYS = "task", "output", "seed", "stop_early", "batch_size"
_get_registry = cache(Registry)


@dataclass(frozen=True, eq=False)
class _BatchSubset(Subset):
    """The rows of a validated batch, which stay on their device."""

    batch: Batch = field(kw_only=True)

    def read(self, position: int) -> Sample:
        return self.split.read(position)

    def read_batches(
        self, size: int, device: torch.device, positions: Iterable[int] | None = None
    ) -> Iterator[Batch]:
        for rows in batched(range(len(self)) if positions is None else positions, size):
            is_range = rows == tuple(range(rows[0], rows[-1] + 1))
            yield self.batch.take(slice(rows[0], rows[-1] + 1) if is_range else torch.tensor(rows))


def read_batch(inputs: Any, labels: Any, device: torch.device) -> Batch:
    """Copy the caller's tensors, which may be part of a graph or from inference mode."""
    if not isinstance(inputs, Tensor | np.ndarray):
        hint = "; for views, use torch.stack([left, right], 1)" * isinstance(inputs, list | tuple)
        raise BadInput(f"'inputs' must be a tensor, not {type(inputs).__name__}{hint}")
    if inputs.ndim not in (4, 5) or 0 in inputs.shape:
        expected = "(N, C, H, W) or (N, views, C, H, W), and not empty"
        raise BadInput(f"'inputs' must be {expected}, but has the shape {tuple(inputs.shape)}")
    pixels = _copy_tensor(inputs, device)
    pixels = pixels / 255 if pixels.dtype == torch.uint8 else pixels.float()
    low, high = map(float, pixels.aminmax())
    if not -RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:
        raise BadInput(
            f"'inputs' must be uint8, or floats in [0, 1], but span [{low:g}, {high:g}]; pass "
            "them before normalization, and the model as harness.Model(network, mean, std)"
        )
    rows = list(range(len(pixels)))
    truth = _read_labels(labels, len(rows), device)
    return Batch(rows, list(map(str, rows)), pixels.clamp_(0, 1), truth)


def _copy_tensor(values: Any, device: torch.device) -> Tensor:
    tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    return tensor.to(device, memory_format=torch.contiguous_format, copy=True)


def _read_labels(labels: Any, row_count: int, device: torch.device) -> Any:
    if isinstance(labels, Mapping):
        return {key: _read_labels(value, row_count, device) for key, value in labels.items()}
    is_numeric = isinstance(labels, list | tuple) and all(isinstance(v, Real) for v in labels)
    if is_numeric or isinstance(labels, Tensor | np.ndarray):
        labels = _copy_tensor(labels, device)
    elif isinstance(labels, tuple):
        fields = [_read_labels(item, row_count, device) for item in labels]
        return getattr(labels, "_make", tuple)(fields)
    shape = tuple(labels.shape) if isinstance(labels, Tensor) else ()
    shape = (len(labels),) if isinstance(labels, list) else shape
    if shape[:1] != (row_count,):
        actual = f"the shape {shape}" if shape else repr(labels)
        raise BadInput(f"'labels' must have {row_count} rows, as 'inputs' does; got {actual:.80}")
    return move_to_device(labels, device) if isinstance(labels, list) else labels


def collate_labels(batch: Batch, task: Task) -> Batch:
    """For a task with its own `collate`, a list holds the ground truths of single samples."""
    if task.collate is collate or not isinstance(batch.truth, list):
        return batch
    return replace(batch, truth=move_to_device(task.collate(batch.truth), batch.inputs.device))


def find_task(task: str | Task | None, inputs: Tensor) -> tuple[str, Task]:
    """Return the task with its name. The default is the first with the views of `inputs`."""
    if isinstance(task, Task):
        return "custom", task
    if task is not None:
        return task, _load_task(task)
    view_count = inputs.shape[1] if inputs.dim() == 5 else 0
    for name in _get_registry().registrations["task"]:
        if len(_load_task(name).views) == view_count:
            return name, _load_task(name)
    raise BadInput(f"no task has {view_count} views, as 'inputs' does; pass 'task'")


@cache
def _load_task(name: str) -> Task:
    return Loader(_get_registry(), Path()).load("task", name).call()


def read_attack(attack: str | Callable[..., Any], options: dict[str, Any]) -> AttackSpec:
    """`options` has the keys of an attack entry, with `eps` and `norm`."""
    if all(isinstance(value, str | int | float | None) for value in (attack, *options.values())):
        return _read_cached_attack(attack, **options)
    return _read_attack(attack, **options)


def _read_attack(attack: str | Callable[..., Any], /, **options: Any) -> AttackSpec:
    if isinstance(attack, str) and ":" in attack:
        raise BadInput(f"import '{attack}', and pass the function as 'attack'")
    for key in options.keys() & _GRID_KEYS:
        raise BadInput(f"run_attack has no option '{key}', which applies only to a grid")
    load = _load_registered_attack if isinstance(attack, str) else _load_attack
    with add_error_context(_LOCATION):
        code, signature, loader = load(attack)
    if isinstance(get_attack_traits(code.function), universal):
        raise BadInput(f"{code.name} is fitted on a training split, so it runs only in a grid")
    norm = options["norm"] or get_attack_traits(code.function).default_norm
    if options["eps"] is None and read_norm(norm) == "linf":
        options["eps"] = _DEFAULT_EPS
    entry = read_entry("attack", add_locations({"use": attack, **options}, _LOCATION), _LOCATION)
    if not signature.has_var_keyword:
        valid_keys = {*signature.options, *list_harness_keys("attack", signature), *_CALL_KEYS}
        entry.options.reject_unknown_keys(valid_keys - _GRID_KEYS, code.name)
    specs = list(create_sweep(entry, code, signature, loader))
    norm_loader = Loader(_get_registry(), Path())  # a cached one would keep the caller's norms
    eps_by_norm = read_budgets(entry, norm_loader, code.function)
    budgets = [(norm, eps) for norm, values in eps_by_norm.items() for eps in values]
    if len(specs) * len(budgets) != 1:
        hint = "; a set of corruptions needs one 'name' and 'eps'" * is_corruption_norm(
            budgets[0][0]
        )
        problem = "run_attack takes one value for 'eps', 'norm', 'goal' and each option, not a list"
        raise BadInput(problem + hint)
    [(norm, eps)] = budgets
    with add_error_context(specs[0].location):
        return create_attack_spec(specs[0], norm, [eps], seed=0)


def _load_attack(attack: Any) -> tuple[Code, Signature, Loader]:
    code = (loader := Loader(_get_registry(), Path())).load("attack", attack)
    return code, get_component_signature("attack", code.function), loader


_load_registered_attack = cache(_load_attack)
_read_cached_attack = lru_cache(typed=True)(_read_attack)


def create_variant(
    batch: Batch, task_name: str, task: Task, attack: AttackSpec, seed: int, has_taps: bool
) -> ModelVariant:
    """Return a variant with the single `attack`. It has no entry to build a model from."""

    def read_sample(index: int) -> Sample:
        return Sample(batch.inputs[index], take_rows(batch.truth, index))  # type: ignore[arg-type]

    split, spec, dependencies = Split(batch.ids, read_sample), attack.spec, Dependencies()
    test, size = _BatchSubset(split, batch.positions, "", batch=batch), batch.inputs[0].numel()
    dataset = Dataset(task_name, split)
    data = DatasetSpec(spec, dataset, task, "", dependencies, test, size, {}, gallery=False)
    base = BaseModelSpec(data, spec, seed, "", None, False, has_taps, dependencies)
    compatibility.check_capabilities(get_attack_traits(spec.code.function).needs, data, has_taps)
    compatibility.check_patch_size(attack, data)
    threat_model = compatibility.select_views(attack, data)
    attack = replace(attack, goal=compatibility.get_goal(spec, data), threat_model=threat_model)
    return ModelVariant(base, spec, {}, {}, [attack])
