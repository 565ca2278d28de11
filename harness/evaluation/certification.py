"""Computes the records of a certifier's cells.

A sample without a certificate counts as `fooled`, so a metric's value is a bound from the other
side than an attack's.
"""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.attacks.certifier_traits import get_certifier_traits
from harness.attacks.target import PASS_COUNT_COLUMNS
from harness.errors import Unsuitable, Violation
from harness.evaluation.cells import ProgressCallback
from harness.evaluation.context import EvaluationContext
from harness.planning.specs import AttackSpec
from harness.tasks.metric import Records
from harness.threat_models.lp import per_row
from harness.threat_models.validation import add_tolerance
from harness.utils.precision import use_float32
from harness.utils.rng import derive_seed, seed_globals

_MAX_SAMPLES_PER_CALL = 64  # progress advances between calls


def evaluate_certifier(
    context: EvaluationContext,
    spec: AttackSpec,
    budgets: list[float],
    chunk: range,
    clean: Records,
    advance: ProgressCallback,
) -> list[Records]:
    """Return the records of each budget. If the certifier raises `Unsuitable`, the column
    `skip_reason` has its message."""
    seed, start_time = context.variant.seed, time.perf_counter()
    seed_globals(derive_seed(f"{seed}/{spec.key}") + chunk.start)
    is_certified = np.zeros((len(budgets), len(chunk)), bool)
    passes = np.zeros((*is_certified.shape, len(PASS_COUNT_COLUMNS)))
    is_candidate = (clean["fooled"] < 1) | context.evaluator.is_random
    advance(int((~is_candidate).sum()))
    # At least one sample runs, so that every chunk of an unsupported model is skipped.
    positions = (chunk.start + np.flatnonzero(is_candidate)).tolist() or [chunk.start]
    size, skip_reason = min(context.evaluator.batch_size, _MAX_SAMPLES_PER_CALL), ""
    certify = spec.spec.bind(seed, norm=spec.threat_model.norm)
    try:
        for batch in context.variant.dataset_spec.test.read_batches(
            size, context.device, positions
        ):
            offsets = np.array(batch.positions) - chunk.start
            rows = batch.take(torch.arange(len(offsets)).repeat(len(budgets)))
            eps = torch.tensor(budgets, device=context.device).repeat_interleave(len(offsets))
            eps = add_tolerance(per_row(eps, rows.inputs), rows.inputs, spec.threat_model.norm)
            target = context.create_target(rows.truth, rows.ids)
            with use_float32():
                result = _validate_output(certify(target, rows.inputs.clone(), eps), len(rows.ids))
            is_certified[:, offsets] = result.view(len(budgets), -1).cpu().numpy()
            passes[:, offsets] = target.passes.unflatten(0, (len(budgets), -1)).numpy()
            advance(int(is_candidate[offsets].sum()))
    except Unsuitable as reason:
        skip_reason, is_certified[:] = str(reason) or "it does not support this model", False
    traits = get_certifier_traits(spec.spec.code.function)
    constants = {
        "error_rate": traits.get_error_rate(spec.spec.resolve_options(seed)),
        "seconds": (time.perf_counter() - start_time) / is_certified.size,
    }
    shared = {name: np.full(len(chunk), float(value)) for name, value in constants.items()}
    shared |= {"id": clean["id"], "clean_fooled": clean["fooled"]}
    shared["skip_reason"] = np.full(len(chunk), skip_reason, dtype=object)
    return [
        shared
        | {"certified": 1.0 * row, "fooled": 1.0 - row, "reached": 1.0 - row}
        | dict(zip(PASS_COUNT_COLUMNS, counts.T, strict=True))
        for row, counts in zip(is_certified, passes, strict=True)
    ]


def get_skip_reason(outcome: Records | str) -> str:
    """Return why a certifier's cell has no rows, or ""."""
    return "" if isinstance(outcome, str) else max(outcome.get("skip_reason", [""]))


def _validate_output(result: Any, row_count: int) -> Tensor:
    if not isinstance(result, Tensor):
        raise Violation(f"the certifier returned {type(result).__name__}, not a tensor")
    if result.dtype != torch.bool or result.shape != (row_count,):
        actual = f"{result.dtype} of shape {tuple(result.shape)}"
        raise Violation(f"the certifier returned {actual}, not torch.bool of shape ({row_count},)")
    return result
