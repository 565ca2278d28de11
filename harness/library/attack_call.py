"""`harness.run_attack`, which evaluates one cell in memory and returns its inputs."""

import itertools
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from harness.attacks.traits import get_attack_traits
from harness.config.options import Option
from harness.data.batching import Batch
from harness.evaluation.attack_runner import AttackRunner
from harness.evaluation.cells import evaluate_attack
from harness.evaluation.context import EvaluationContext
from harness.evaluation.gradient_diagnostics import run_gradient_diagnostics
from harness.evaluation.reliability_flags import get_cell_flags
from harness.evaluation.search import create_search
from harness.evaluation.transfer_cache import TransferCache
from harness.library.arguments import (
    collate_labels,
    create_variant,
    find_task,
    read_attack,
    read_batch,
)
from harness.library.model_cache import CallContext
from harness.library.model_context import BorrowedModel
from harness.models.model import Model
from harness.planning.specs import AttackSpec
from harness.reporting.flag_descriptions import FLAG_DESCRIPTIONS
from harness.surrogates.shadow_contexts import disable_compilation
from harness.tasks.metric import Array, Records
from harness.tasks.task import Task
from harness.threat_models.threat_model import ThreatModel
from harness.utils.device import configure_runtime
from harness.utils.rng import derive_seed, isolate_global_rng

# On a CPU, an optimized copy repays its construction after 50 to 100 gradients of one sample. It
# is verified on a crop, so a large frame counts as several samples.
_MIN_OPTIMIZED_GRADIENTS, _ACCELERATOR_FACTOR, _CROP_PIXELS = 128, 128, 128 * 256
_SMALL_PIXELS = 32 * 32  # a smaller image counts as a fraction of a sample
_SEED, _BATCH_SIZE = Option("seed", NonNegativeInt), Option("batch_size", PositiveInt | None)
_STOP_EARLY = Option("stop_early", bool | None)
_call_counter = itertools.count()


@dataclass(frozen=True)
class AttackResult:
    """The result of `run_attack`. Its tensors are on the device of the inputs."""

    inputs: Tensor
    """The perturbed inputs: float32, detached, within `eps` and in [0, 1]."""
    is_adversarial: Tensor | None
    """(N,). The model misclassifies `inputs` or, with a `goal`, predicts the target; a stochastic
    model does so in any of 20 passes. None if the task has no success criterion."""
    success_rate: Tensor | None
    """(N,). The fraction of those passes, which is what a cell averages."""
    norms: Tensor
    """(N,). The norm of each perturbation."""
    flags: frozenset[str]
    """The reliability flags: reasons why the other samples may not be robust."""
    seed: int
    """Repeats this result if it is passed as `seed`."""


def run_attack(
    model: nn.Module | Model,
    inputs: Tensor,
    labels: Any,
    attack: str | Callable[..., Tensor] = "auto",
    eps: float | str | None = None,
    norm: str | Callable[[], ThreatModel] | None = None,
    *,
    task: str | Task | None = None,
    output: int | str | None = None,
    seed: int | None = None,
    stop_early: bool | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> AttackResult:
    """Attack `model` on one batch, with the validation, EOT and surrogate gradients of a cell.

    The model runs in float32 and eval mode. Its modes, buffers and gradients and the global random
    generators are restored afterward, and no file is written.

    model: takes pixels in [0, 1]. A `Model` adds input normalization and feature hooks.
    inputs: (N, C, H, W) or (N, views, C, H, W); uint8, or floats in [0, 1].
    labels: the ground truth, with N rows; or a list of N, for the task's own `collate`.
    attack: a registered name, or an attack function.
    eps: the budget. It is required, except in linf, where the default is 8/255.
    norm: the name of a threat model, or a function that returns one. The default is linf,
        or the attack's first if it does not support that.
    task: by default the first registered task with as many views as `inputs`.
    output: selects one of the model's outputs, by index or key.
    seed: by default a new one for each call, derived from `torch.initial_seed()`.
    stop_early: stop at a sample's first misclassification, which is faster but too weak for
        training or transfer. By default only adaptive and gradient-free attacks do.
    batch_size: rows per pass; by default estimated from the model's memory use.
    options: the attack's options, and `goal`, `views`, `eight_bit` and `precision`.

    Raises `BadInput` for an invalid argument, and `Violation` if the attack exceeds its budget or
    changes the model's weights. Each flag but `weak-attacks` is also issued as a warning.
    """
    if seed is None:
        seed = derive_seed(f"{torch.initial_seed()}/{next(_call_counter)}")
    seed, batch_size = _SEED.validate(seed) % 2**63, _BATCH_SIZE.validate(batch_size)
    caller_device = inputs.device if isinstance(inputs, Tensor) else torch.device("cpu")
    # Varying batch sizes would exhaust the recompilations of the caller's `torch.compile`.
    with configure_runtime(), disable_compilation(), ExitStack() as stack:
        borrowed = BorrowedModel(model, output, stack)
        stack.enter_context(isolate_global_rng(device := borrowed.device or caller_device))
        batch = read_batch(inputs, labels, device)
        spec = read_attack(attack, options | {"eps": eps, "norm": norm})
        if (stop_early := _STOP_EARLY.validate(stop_early)) is None:
            uses_gradients = get_attack_traits(spec.spec.code.function).uses_gradients
            stop_early = spec.strength == "adaptive" or spec.is_minimal or not uses_gradients
        spec = replace(spec, stops_early=stop_early and spec.stops_early)
        task_fields = find_task(task or borrowed.task, batch.inputs)
        batch = collate_labels(batch, task_fields[1])
        variant = create_variant(batch, *task_fields, spec, seed, borrowed.has_taps)
        probed, clean = borrowed.create_context(variant, batch, batch_size)
        context = _tune_context(probed, variant.attack_specs[0], batch)
        perturbed, records = _attack_batch(context, batch, clean)
        flags = _get_flags(context, clean, records)
    for flag in sorted(flags - {"weak-attacks"}):
        warnings.warn(f"{flag}: {FLAG_DESCRIPTIONS[flag]}", stacklevel=2)
    rates, norms = (torch.tensor(records[n]).float().to(caller_device) for n in ("reached", "size"))
    is_adversarial, success_rate = (None, None) if rates.isnan().all() else (rates > 0, rates)
    perturbed = perturbed.to(caller_device)
    return AttackResult(perturbed, is_adversarial, success_rate, norms, frozenset(flags), seed)


def _tune_context(context: CallContext, attack: AttackSpec, batch: Batch) -> EvaluationContext:
    """Decide by counts and not by timings, so that a seed determines the result."""
    row_count, spec, evaluator = len(batch.ids), attack.spec, context.evaluator
    if not (attack.stops_early or evaluator.is_random):  # equal batches need no padding
        size = math.ceil(row_count / math.ceil(row_count / evaluator.batch_size))
        context = replace(context, evaluator=replace(evaluator, batch_size=size))
    pixel_count = batch.inputs.shape[-2:].numel()
    sample_weight = max(min(1, pixel_count / _SMALL_PIXELS), pixel_count / _CROP_PIXELS)
    gradient_count = row_count * spec.estimate_steps() * sample_weight
    factor = 1 if context.device.type == "cpu" else _ACCELERATOR_FACTOR
    precision = spec.settings["precision"]
    if gradient_count >= factor * _MIN_OPTIMIZED_GRADIENTS or precision in ("mixed", "bfloat16"):
        context = replace(context, unoptimized_model=None)
        return context.select_backward_dtype(precision == "bfloat16")
    return context


def _attack_batch(
    context: EvaluationContext, batch: Batch, clean: Records
) -> tuple[Tensor, Records]:
    [attack], perturbed = context.variant.attack_specs, batch.inputs.clone()

    def collect_inputs(_: Array, samples: Array, inputs: Tensor) -> None:
        perturbed[torch.from_numpy(samples)] = inputs

    if goal := attack.goal:  # a misclassified sample has yet to reach its target
        clean = {**clean, "fooled": np.zeros(len(batch.ids))}
    runner = AttackRunner(context, create_search(context, attack, TransferCache()), attack.budgets)
    chunk, evaluator = range(len(batch.ids)), context.evaluator
    [records] = evaluate_attack(runner, chunk, clean, lambda _: None, collect_inputs)
    if goal and goal.margin:  # a cell omits the samples whose clean prediction is the target
        objective = goal, evaluator.compute_goal_targets(goal, batch)[0]
        records["reached"][:] = evaluator.score(perturbed, batch, goal=objective)["reached"].numpy()
    elif not evaluator.is_random:
        # A misclassified sample is an error at every budget, even if a perturbation corrects it.
        for row in np.flatnonzero(clean["fooled"] > records["fooled"]).tolist():
            perturbed[row] = batch.inputs[row]
            for name in ("fooled", "reached", "size"):
                records[name][row] = clean[name][row]
    return perturbed, records


def _get_flags(context: EvaluationContext, clean: Records, records: Records) -> set[str]:
    """A weak attack is flagged anyway, so it is spared the cost of the gradient diagnostics."""
    cell, diagnostics = context.variant.cells[1], None
    assert cell.attack_spec
    if cell.attack_spec.strength != "weak" and not (records["fooled"] == 1).all():
        diagnostics = run_gradient_diagnostics(context, clean)
    flags = get_cell_flags({cell: records}, diagnostics)[1]
    return flags | {"batch-dependent"} if context.is_batch_dependent else flags
