"""Estimates a run's duration: the time of one gradient per model, times the number of gradients."""

from contextlib import suppress
from time import perf_counter

import pandas as pd
import torch

from harness.evaluation.context import create_context
from harness.execution.dry_run import UNTRAINED
from harness.models.modes import freeze_model
from harness.models.traversal import move_model
from harness.planning.instantiation import create_model
from harness.planning.specs import BaseModelSpec, Cell, ModelVariant
from harness.utils.device import synchronize_device

_PROBE_SAMPLES, _PROBE_SECONDS = 64, 1
_PREDICTION_COST, _TRAINING_STEP_COST = 0.7, 2  # relative to one input gradient
_USUAL_FITTING_BATCH_SIZE = 32


def format_time_estimate(
    variants: list[ModelVariant], cells: pd.DataFrame, device: torch.device
) -> str:
    """Return "" if no cell is pending. `cells` is the result of `list_cells` for `variants`."""
    reasons, gradient_times, seconds = iter(cells["reason"]), {}, 0.0
    counted_bases: set[BaseModelSpec] = set()
    for variant in variants:
        if not (pending := {cell: reason for cell in variant.cells if (reason := next(reasons))}):
            continue
        # A minimum-norm attack runs once, for all of its budgets.
        gradient_count = sum(
            _count_cell_gradients(cell, len(variant.dataset_spec.test))
            for cell in pending
            if not cell.is_certifier
            if not ((spec := cell.attack_spec) and cell.is_minimal and cell.eps != spec.budgets[-1])
        )
        if any(reason.startswith(UNTRAINED) for reason in pending.values()):
            gradient_count += _count_training_gradients(variant, counted_bases)
        if (key := (variant.dataset_spec.spec, variant.base_model.spec)) not in gradient_times:
            gradient_times[key] = _time_gradient(variant, device)
        seconds += gradient_count * gradient_times[key]
    scale, unit = (3600, "h") if seconds > 7200 else (60, "min") if seconds > 120 else (1, "s")
    duration = f"{max(1, seconds / scale):.0f} {unit}"
    scope = ", without the certifiers" if any(v.certifier_specs for v in variants) else ""
    caveat = "less if attacks stop early, more if they extend their search"
    return f"Roughly {duration} in one process{scope}; {caveat}." * bool(seconds)


def _count_cell_gradients(cell: Cell, sample_count: int) -> float:
    steps, row_count = 0, sample_count
    if attack := cell.attack_spec:
        steps = attack.spec.estimate_steps()
        if attack.threat_model.is_universal:
            row_count = attack.spec.options.get("batch_size") or _USUAL_FITTING_BATCH_SIZE
    return sample_count * _PREDICTION_COST + row_count * steps


def _count_training_gradients(variant: ModelVariant, counted_bases: set[BaseModelSpec]) -> float:
    """The base model is counted only if it is not yet in `counted_bases`, and is added to it."""
    costs = []
    for defense, training_spec in variant.defense_training_specs.items():
        attacks = () if defense.upstreams else defense.attacks.values()
        costs.append((training_spec, sum(a.spec.estimate_steps() for a in attacks)))
    if variant.base_model.training_spec and variant.base_model not in counted_bases:
        counted_bases.add(variant.base_model)
        costs.append((variant.base_model.training_spec, 0))
    return sum(s.recipe.epochs * len(s.samples) * (_TRAINING_STEP_COST + cost) for s, cost in costs)


def _time_gradient(variant: ModelVariant, device: torch.device) -> float:
    """Return the seconds for one sample's gradient through the undefended model."""
    seconds, dataset_spec = 0.0, variant.dataset_spec
    with suppress(Exception, SystemExit):  # the run itself reports a broken model
        model = create_model(variant.base_model.spec, dataset_spec, variant.seed)[1]
        context = create_context(variant, freeze_model(move_model(model, device)), device, None)
        batch_size = min(context.evaluator.batch_size, _PROBE_SAMPLES)
        batch = next(dataset_spec.test.read_batches(batch_size, device))
        target = context.create_target(batch.truth, batch.ids)
        for _ in range(3):  # the first passes are a warm-up
            start_time = perf_counter()
            target.evaluate(batch.inputs)
            synchronize_device(device)
            seconds = (elapsed := perf_counter() - start_time) / len(batch.ids)
            if elapsed > _PROBE_SECONDS:
                break
    return seconds
