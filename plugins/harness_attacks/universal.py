"""`universal`: one perturbation, tile or patch for all samples, by stochastic gradient ascent."""

import math
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

import harness
from harness import BadInput, FittingBatch, FittingSamples, magnitude, per_row, steepest
from harness_attacks.textures import COLOR_COUNT, create_color, create_stripes

_SAMPLES, _STEPS, _MIN_STRONG_STEPS = 2000, 300, 100
_FIRST_STEP_SIZE, _MOMENTUM = 0.25, 0.9  # of eps, or of a patch's range
_BATCH_VALUES, _MAX_BATCH_SIZE = 2**20, 64
_SELECTION_SAMPLES = 8
_FOOLED_WEIGHT = 0.25  # of the gradient of a sample that is already misclassified


def _check_tile(norm: str, tile: int | None = None, **_: Any) -> None:
    if tile and norm == "patch":
        raise BadInput("a patch is not repeated, so it takes no 'tile'")


def _get_strength(steps: int = _STEPS, **_: Any) -> Literal["weak", "strong"]:
    return "strong" if steps >= _MIN_STRONG_STEPS else "weak"


@harness.universal(
    sample_count=lambda samples=_SAMPLES, **_: samples,
    strength=_get_strength,
    check=_check_tile,
    end_to_end=True,
)
def universal(
    training: FittingSamples,
    eps: float,
    *,
    norm: str,
    tile: PositiveInt | None = None,
    steps: NonNegativeInt = _STEPS,
    batch_size: PositiveInt | None = None,
    samples: PositiveInt = _SAMPLES,
) -> Tensor:
    """One pattern for all samples, fitted once on `samples` of the training split.

    `tile` is the side in pixels of a perturbation that repeats over the image. With `steps: 0` the
    pattern is random, as a control. `batch_size` is 64, or fewer for large images.
    """
    shape, size = training.shape, training.shape[-2:]
    if tile:
        shape = torch.Size([*shape[:-2], *(min(tile, side) for side in size)])

    def normalize(values: Tensor) -> Tensor:
        """Scale so that the tiled `values` have the L2 norm 1."""
        return values / magnitude(harness.repeat_pattern(values, size), "l2").clamp_min(1e-12)

    pattern = torch.rand(shape).to(training.device)
    if norm != "patch":
        pattern = eps * (normalize(pattern - 0.5) if norm == "l2" else (pattern - 0.5).sign())
    default_size = min(_MAX_BATCH_SIZE, math.ceil(_BATCH_VALUES / training.sample_values))
    if norm == "patch" and steps:
        starts = [pattern, *(create_color(index, pattern) for index in range(COLOR_COUNT))]
        starts += [create_stripes(quantile, shape[-1], pattern) for quantile in (0, 0.5, 1)]
        pattern = _select_pattern(starts, training, batch_size or default_size)
    velocity = torch.zeros_like(pattern)
    for step, batches in enumerate(training.draw_batches(steps, batch_size or default_size)):
        gradient = torch.stack([_compute_gradient(batch, pattern) for batch in batches]).sum(0)
        velocity = _MOMENTUM * velocity + steepest(gradient, "l2")
        step_size = _FIRST_STEP_SIZE * (1 + math.cos(math.pi * step / steps)) / 2
        if norm == "patch":
            pattern = (pattern + step_size * velocity.sign()).clamp(0, 1)
        elif norm == "linf":
            pattern = (pattern + step_size * eps * velocity.sign()).clamp(-eps, eps)
        else:
            pattern = eps * normalize(pattern + step_size * eps * normalize(velocity))
    return pattern


def _select_pattern(patterns: list[Tensor], training: FittingSamples, batch_size: int) -> Tensor:
    """Return the one with the highest loss, on the same samples and locations for each."""
    losses = torch.zeros(len(patterns), device=training.device)
    for batches in training.draw_batches(math.ceil(_SELECTION_SAMPLES / batch_size), batch_size):
        for target, apply in batches:
            results = (target.evaluate(apply(pattern), gradient=False) for pattern in patterns)
            losses += torch.stack([result.loss.sum() for result in results])
    return patterns[int(losses.argmax())].contiguous()


def _compute_gradient(batch: FittingBatch, pattern: Tensor) -> Tensor:
    with torch.enable_grad():
        inputs = batch.apply(pattern := pattern.detach().requires_grad_())
    target, *_ = *batch.target.unmasked(), batch.target
    result = target.evaluate(inputs.detach())
    weights = per_row(torch.where(result.fooled, _FOOLED_WEIGHT, 1.0), inputs)
    return torch.autograd.grad(inputs, pattern, result.gradient.nan_to_num(0, 0, 0) * weights)[0]
