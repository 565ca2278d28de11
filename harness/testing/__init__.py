"""Conformance tests: one check for each kind of component, to call from a plugin's tests.

Each takes a grid entry (a name, a function, or a mapping with `use` and options), and raises
`AssertionError` with the violated rule. The default `dataset` and `model` are a toy classifier's,
on 8 x 8 images; pass small ones for any other task. `plugins` are objects with hooks, for a plugin
that is not installed.
"""

import copy
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from harness.config.grid import read_entry
from harness.config.options import to_list
from harness.config.yaml_loader import add_locations
from harness.data.batching import Batch
from harness.data.dataset import Dataset, Split
from harness.models.wrappers import InputCopyingWrapper
from harness.planning.budgets import load_norm
from harness.planning.instantiation import load_dataset
from harness.planning.sweeps import expand_entry
from harness.registry.discovery import Registry
from harness.registry.loader import Loader
from harness.storage.schemas import ALL_SEVERITIES
from harness.tasks.metric import Metric, Outcome
from harness.tasks.task import Task
from harness.testing._fixtures import (
    create_grid,
    create_relu_model,
    open_model,
    open_sandbox,
    run_grid,
    to_mapping,
)
from harness.threat_models.lp import magnitude, per_row, project
from harness.threat_models.validation import validate_attack_output, validate_perturbation
from harness.utils.hashing import compute_digest
from harness.utils.pytree import are_close, take_rows

_EPS: dict[str, list[float]] = {"linf": [0.03, 0.1], "l2": [0.4, 1.4], "l1": [2, 8], "l0": [2, 8]}
_MULTIPLES = (0.1, 1, 3, 10)
_ATTACK = {"use": "fgsm", "eps": 0.1}
_RECIPE = {"epochs": 1, "batch_size": 4, "limit": 8}


def check_attack(attack: Any, *, dataset: Any = None, model: Any = None, plugins: Any = ()) -> None:
    """Check that `attack` changes an input and stays within `eps`, and that each sample's
    perturbation is reproducible and independent of its batch and of the other budgets. A `norm`
    that is not built in needs `eps` in the entry."""
    entry = to_mapping(attack)
    budgets = _EPS.get(entry.get("norm", "linf")) or sorted(to_list(entry.get("eps")))

    def run_attack(eps: list[float], batch_size: int) -> dict[str, Tensor]:
        """Return each sample's largest perturbation, by the digest of its clean input."""
        largest: dict[str, Tensor] = {}

        def record_changes(outcome: Outcome) -> Tensor:
            for clean, change in zip(outcome.clean, outcome.inputs - outcome.clean, strict=True):
                key = compute_digest(clean)
                largest[key] = max(change, largest.get(key, change), key=torch.norm)
            return torch.zeros(len(outcome.clean))

        attacks, metrics = [entry | {"eps": eps}], [lambda: Metric(measure=record_changes)]
        run_grid(create_grid(dataset, model, attacks=attacks, metrics=metrics), plugins, batch_size)
        return largest

    def measure_mismatch(eps: list[float], batch_size: int) -> float:
        """Return the fraction of samples that differ from `expected`; rounding can cause a few."""
        actual = run_attack(eps, batch_size)
        return fmean((actual[key] - v).norm() > 0.1 * v.norm() for key, v in expected.items())

    expected = run_attack(budgets[-1:], 8)
    _assert(any(change.any() for change in expected.values()), "it never changes an input")
    _assert(not measure_mismatch(budgets[-1:], 8), "a second run gives different perturbations")
    hint = "; take random values from target.noise, and never reduce over the batch"
    _assert(measure_mismatch(budgets[-1:], 3) <= 0.25, f"a sample depends on its batch{hint}")
    _assert(measure_mismatch(budgets, 8) <= 0.5, f"a sample depends on other budgets{hint}")


def check_corruption(
    corruption: Any, *, dataset: Any = None, model: Any = None, plugins: Any = ()
) -> None:
    """Check that `corruption`, or each member of a set, returns valid inputs at every severity,
    leaves the ground truth unchanged, and that each sample's result is reproducible and
    independent of its batch."""

    def run_corruption(batch_size: int) -> Tensor:
        """Return the changes to the inputs, shape (samples, cells, values)."""
        changes: dict[str, list[Tensor]] = {}
        truth_digests: dict[str, set[str]] = {}

        def record_changes(outcome: Outcome) -> Tensor:
            for row, clean in enumerate(outcome.clean):
                key, truth = compute_digest(clean), take_rows(outcome.truth, slice(row, row + 1))
                changes.setdefault(key, []).append((outcome.inputs[row] - clean).flatten())
                truth_digests.setdefault(key, set()).add(compute_digest(truth))
            return torch.zeros(len(outcome.clean))

        metrics = [lambda: Metric(measure=record_changes, better="lower", interval=False)]
        grid = create_grid(dataset, model, attacks=[corruption], metrics=metrics)
        rows = run_grid(grid, plugins, batch_size)
        _assert(
            (rows["eps"] == ALL_SEVERITIES).any(), "it is not declared with @harness.corruption"
        )
        _assert(all(len(d) == 1 for d in truth_digests.values()), "it modifies the ground truth")
        # Images may differ in size, so each is padded to the largest.
        columns = [torch.stack(cells, 1) for cells in changes.values()]
        return nn.utils.rnn.pad_sequence(columns, batch_first=True).mT

    def is_reproduced(batch_size: int) -> bool:
        """Rounding to 8 bits can change a few values."""
        errors = (run_corruption(batch_size) - expected).norm(dim=2)
        return bool((errors <= 0.05 * expected.norm(dim=2) + 2 / 255).all())

    expected = run_corruption(8)
    _assert(expected.any(), "it never changes an input")
    _assert(is_reproduced(8), "a second run gives different inputs")
    hint = "; take random values from harness.random_like, and never reduce over the batch"
    _assert(is_reproduced(3), f"a sample depends on its batch{hint}")


def check_threat_model(norm: Any, *, eps: float, plugins: Any = ()) -> None:
    """Check that the threat model `norm` projects any inputs, also stereo pairs, to accepted ones,
    keeps those unchanged, rejects some perturbation at `eps`, and works with `pgd`."""
    with open_sandbox(), closing(Loader(Registry(plugins), Path.cwd())) as loader:
        name, generator = load_norm(norm, loader), torch.Generator().manual_seed(0)
        for shape in (4, 3, 8, 12), (4, 2, 3, 8, 12):
            clean = torch.rand(shape, generator=generator).sub(0.1).div(0.8).clamp(0, 1)
            inputs = clean + 2 * torch.randn(shape, generator=generator)
            budgets, original = per_row(torch.full((4,), float(eps)), clean), inputs.clone()
            result = validate_attack_output(project(inputs, clean, budgets, name), clean)
            _assert(inputs.equal(original), "project modifies its inputs")
            validate_perturbation(result, clean, budgets, name)
            for accepted in (clean, result):
                is_kept = project(accepted, clean, budgets, name).allclose(accepted, atol=1e-4)
                _assert(is_kept, "project changes inputs that are within eps")
            first = project(inputs[:1], clean[:1], budgets[:1], name)
            _assert(first.allclose(result[:1], atol=1e-4), "a projection depends on its batch")
            sizes = magnitude(inputs.clamp(0, 1) - clean, name)
            _assert((sizes > eps).any(), "measure accepts even an unrelated image")
    check_attack({"use": "pgd", "norm": norm, "eps": eps, "steps": 3}, plugins=plugins)


def check_certifier(
    certifier: Any,
    *,
    dataset: Any = None,
    model: Any = None,
    defense: Any = "none",
    plugins: Any = (),
) -> None:
    """Check that `certifier` certifies some samples, that `pgd` breaks none of them at any of a
    range of budgets, and that the results are independent of batch size. The default model is a
    ReLU network, and the default `norm` is linf."""
    entry = to_mapping(certifier)
    budget = {
        "norm": (norm := entry.get("norm", "linf")),
        "eps": [k * _EPS[norm][0] for k in _MULTIPLES],
    }
    attack = {"use": "pgd", "steps": 10, "relative_step_size": 0.25} | budget
    sections = {"defenses": [defense], "attacks": [attack], "certifiers": [entry | budget]}
    grid = create_grid(dataset, model or create_relu_model, train=_RECIPE, **sections)
    rows = _check_results(grid, plugins).query("attack == 'certified'")
    _assert(rows["value"].any(), "it never certifies a sample")


def check_defense(
    defense: Any, *, dataset: Any = None, model: Any = None, plugins: Any = ()
) -> None:
    """Check that `defense` gives the same results in a second run with another batch size, and
    that it declares it if it is random or not differentiable."""
    grid = create_grid(dataset, model, defenses=[defense], attacks=[_ATTACK], train=_RECIPE)
    _check_results(grid, plugins)


def check_model(model: Any, *, dataset: Any = None, plugins: Any = ()) -> None:
    """Check that `model` is compatible with `dataset`, has a gradient, treats the samples of a
    batch independently, and is not modified by evaluation."""
    grid = create_grid(dataset, to_mapping(model) | {"train": _RECIPE}, attacks=[_ATTACK])
    with open_model(grid, plugins) as (task, module, batch):
        _check_batch_independence(task, module, batch)
    _check_results(grid, plugins)


def check_metric(metric: Any, *, dataset: Any = None, model: Any = None, plugins: Any = ()) -> None:
    """Check that `metric` lies in its confidence interval, and is independent of batch size."""
    rows = _check_results(create_grid(dataset, model, attacks=[_ATTACK], metrics=[metric]), plugins)
    _assert(rows["value"].notna().any(), "it never has a value")
    is_outside = (rows["value"] < rows["ci_low"] - 1e-9) | (rows["value"] > rows["ci_high"] + 1e-9)
    _assert(not is_outside.any(), "its value is outside its interval")


def check_dataset(dataset: Any, *, plugins: Any = ()) -> None:
    """Check that the test samples of `dataset` are valid, identical in any read order and at every
    load, and not also in its train split."""
    first, second = _load_dataset(dataset, plugins), _load_dataset(dataset, plugins)
    test, indices = first.test, range(min(len(first.test.ids), 8))
    digests = _hash_samples(test, indices)
    _assert(list(test.ids) == list(second.test.ids), "its ids change from load to load")
    is_stable = digests[::-1] == _hash_samples(second.test, indices[::-1])
    _assert(is_stable, "a sample changes with the order of reading, or between loads")
    for key, values in {**test.tags, "groups": test.groups, "order": test.order}.items():
        _assert(values is None or len(values) == len(test.ids), f"'{key}' needs a value per sample")
    if first.train:
        train = first.train()
        train_digests = _hash_samples(train, range(min(len(train.ids), 64)))
        _assert(set(digests) - set(train_digests), "its test samples are also in its train split")


def check_task(*, dataset: Any, model: Any, plugins: Any = ()) -> None:
    """Check the task that `dataset` names: its loss is per sample, shape (N,), and has a gradient,
    also after each augmentation; and attacks, training and the gallery work with it."""
    dataset = to_mapping(dataset) | {"pictures": True}
    grid = create_grid(dataset, to_mapping(model) | {"train": _RECIPE})
    with open_model(grid, plugins) as (task, module, clean_batch):
        shape = (len(clean_batch.ids),)
        augmented = [augment(copy.deepcopy(clean_batch)) for augment in task.augmentations.values()]
        for batch in [clean_batch, *augmented]:
            inputs = batch.inputs.clone().requires_grad_()
            output = task.output(InputCopyingWrapper(module), inputs, batch.truth)
            loss = task.loss(output, batch.truth)
            _assert(loss.shape == shape, f"the loss must be {shape}, not {tuple(loss.shape)}")
            has_gradient = loss.requires_grad and torch.autograd.grad(loss.sum(), inputs)[0].any()
            _assert(has_gradient, "the loss has no gradient")
            is_margin_valid = not task.margin or task.margin(output, batch.truth).shape == shape
            _assert(is_margin_valid, "the margin must have a value per sample")
        _check_batch_independence(task, module, clean_batch)
    run_grid(grid | {"attacks": [_ATTACK]}, plugins)


def _load_dataset(dataset: Any, plugins: Any) -> Dataset:
    entry = read_entry("dataset", add_locations({"limit": 8} | to_mapping(dataset), "dataset"), "")
    with open_sandbox(), closing(Loader(Registry(plugins), Path.cwd())) as loader:
        return load_dataset(next(iter(expand_entry(entry, loader))), 0, loader).dataset


def _hash_samples(split: Split, indices: range) -> list[str]:
    return [compute_digest(split.read(index)) for index in indices]


def _check_results(grid: dict[str, Any], plugins: Any) -> pd.DataFrame:
    rows, rerun_rows = run_grid(grid, plugins, 8), run_grid(grid, plugins, 3)
    flags = " ".join(rows["flags"])
    _assert("undeclared-randomness" not in flags, "it is random, but does not set is_random")
    _assert("dead-gradients" not in flags, "it has no gradient, but lacks differentiable=False")
    is_timing = rows["unit"].isin(["s", "ms"])
    is_equal = np.isclose(rows["value"], rerun_rows["value"], rtol=0.02, atol=1e-6, equal_nan=True)
    _assert((is_equal | is_timing).all(), "a second run, in other batches, gives different values")
    return rows


@torch.no_grad()
def _check_batch_independence(task: Task, module: nn.Module, batch: Batch) -> None:
    model, batches = InputCopyingWrapper(module), (batch, batch.take(slice(1)))
    batched, single = (task.loss(task.output(model, b.inputs, b.truth), b.truth) for b in batches)
    is_independent = are_close(take_rows(batched, slice(1)), single, 1e-3)
    _assert(is_independent, "a sample's loss depends on its batch")


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)
