"""Lets a row take several steps on one gradient while its direction is measured to be stable.

In a small ball a network is nearly linear, so 50 steps would compute nearly the same gradient 50
times. This is an ODE solver's step-size control: the margin never shortens a search, every row
takes every step, and the last iterate is evaluated. No step waits for the device.
"""

import torch
from torch import Tensor

from harness.attacks.ascent_state import Climb
from harness.attacks.target import Target
from harness.threat_models.lp import magnitude, per_row, steepest
from harness.threat_models.sparse import IMAGE_DIMS

# The linearized loss increase of the old direction over the new one's. Without a margin the loss
# itself is the result, and no row is repeated, so the limit is stricter.
_MIN_GAIN_RATIO, _MIN_GAIN_RATIO_WITHOUT_MARGIN = 0.99, 0.9995
_MAX_CHANGE_ERROR, _LOSS_ROUNDING = 0.05, 1e-6  # relative to the predicted change, and to the loss
# Long steps oscillate, and then an ascent's strength comes from evaluating each iterate.
_MAX_STRIDE, _MAX_STRIDE_LENGTH = 8, 0.29  # in steps, and as a fraction of eps
_MAX_LOST_GAIN = 0.1  # the fraction of the margin's increase that reused gradients may forfeit


def compute_max_strides(step_size: Tensor, eps: Tensor) -> Tensor:
    """Return the most steps that each row may take on one gradient, shape (N,)."""
    counts = (_MAX_STRIDE_LENGTH * eps / step_size).nan_to_num(1).flatten(1).amin(1)
    return counts.clamp(1, _MAX_STRIDE).long()


class StrideSchedule:
    """For each row of an ascent, the number of steps that it takes on its next gradient.

    Arguments `rows` are the indices of the active rows.
    """

    def __init__(self, steps: int, max_strides: Tensor, first_margin: Tensor) -> None:
        self.max_strides, self.strides = max_strides, torch.ones_like(max_strides)
        self.remaining_steps = steps * self.strides
        self.has_reused = torch.zeros_like(first_margin, dtype=torch.bool)
        self.first_margin, self.best_margin = first_margin, first_margin.clone()

    def take_strides(self, climb: Climb, rows: Tensor) -> Tensor:
        """Return the next inputs of `climb`."""
        direction, strides = steepest(climb.gradient, climb.norm), self.strides[rows]
        if climb.step:
            is_stable = _has_stable_direction(climb, direction) & _has_predicted_loss(climb)
            strides = torch.where(is_stable, strides * 2, strides // 2)
            self.strides[rows] = strides = strides.clamp_min(1).minimum(self.max_strides[rows])
        counts = strides.minimum(self.remaining_steps[rows])
        self.remaining_steps[rows] -= counts
        self.has_reused[rows] |= counts > 1
        stride = direction, climb.memory["step_size"], counts
        inputs = climb.project(
            merge_steps(climb.inputs, climb.clean, *stride, climb.eps, climb.norm)
        )
        climb.memory |= {"_direction": direction, "_delta": (delta := inputs - climb.inputs)}
        climb.memory |= {"_loss": climb.loss, "_change": _dot_rows(delta, climb.gradient)}
        return inputs

    def record_margins(self, rows: Tensor, margins: Tensor, is_masked: Tensor) -> None:
        best = self.best_margin[rows]
        self.best_margin[rows] = best.where(is_masked, best.maximum(margins))

    def find_near_misses(
        self, target: Target, clean: Tensor, perturbed: Tensor, is_finished: Tensor
    ) -> Tensor:
        """The rows on which a gradient for every step might have reached the decision boundary."""
        gain, is_open = self.best_margin - self.first_margin, self.has_reused & ~is_finished
        is_near = is_open & (self.best_margin + _MAX_LOST_GAIN * gain >= 0)
        if target._margin and len(rows := (is_open & ~is_near).nonzero().squeeze(1)):
            # A margin between probabilities saturates, so also try a longer perturbation. It is
            # lengthened by twice the lost gain, since values at 0 or 1 cannot follow.
            overshoot = clean[rows].lerp(perturbed[rows], 1 + 2 * _MAX_LOST_GAIN).clamp_(0, 1)
            is_near[rows] = target.take(rows)._evaluate(overshoot, False, is_exact=False)[0].fooled
        return is_near.nonzero().squeeze(1)


def _has_stable_direction(climb: Climb, direction: Tensor) -> Tensor:
    """False for a zero or NaN gradient."""
    min_ratio = _MIN_GAIN_RATIO if climb.target._margin else _MIN_GAIN_RATIO_WITHOUT_MARGIN
    old_gain, gain = (_dot_rows(d, climb.gradient) for d in (climb.memory["_direction"], direction))
    return old_gain > min_ratio * gain


def _has_predicted_loss(climb: Climb) -> Tensor:
    """Whether the last change of the loss is between the predictions of the gradients at its ends.

    Behind a quantizer the loss jumps, however stable a surrogate gradient is.
    """
    first, last = climb.memory["_change"], _dot_rows(climb.memory["_delta"], climb.gradient)
    predicted, observed = (first + last) / 2, climb.loss - climb.memory["_loss"]
    rounding = _LOSS_ROUNDING * (1 + climb.loss.abs())
    rounding += climb.target._context.get_search_pass(False).margin_tolerance
    tolerance = (first - last).abs() / 2 + _MAX_CHANGE_ERROR * predicted.abs() + rounding
    return (observed - predicted).abs() <= tolerance


def _dot_rows(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first.flatten(1), second.flatten(1))


def merge_steps(
    inputs: Tensor,
    clean: Tensor,
    direction: Tensor,
    size: Tensor,
    counts: Tensor,
    eps: Tensor,
    norm: str,
) -> Tensor:
    """Return the point whose projection equals `counts` projected steps of `size` along
    `direction`. In l2 that is exact unless a pixel reaches 0 or 1 on the way."""
    counts = per_row(counts, inputs)
    if norm == "linf":
        return torch.addcmul(inputs, direction, size * counts)
    # A projection only rescales the perturbation, which equals enlarging the steps that follow it.
    step = torch.addcmul(inputs, direction, size).clamp_(0, 1).sub_(inputs)
    delta = inputs - clean
    squared_start, squared_step = (magnitude(x, "l2").square() for x in (delta, step))
    alignment = 2 * (delta * step).sum(IMAGE_DIMS, keepdim=True)
    distance, scale = torch.zeros_like(alignment), torch.ones_like(alignment)
    for index in range(1, _MAX_STRIDE):
        distance = distance + scale * (counts > index)
        radius = (squared_start + distance * (alignment + distance * squared_step)).sqrt()
        scale = (radius / eps).where(radius > eps, 1)
    before_last = torch.addcdiv(clean, delta.addcmul_(step, distance), scale).clamp_(0, 1)
    return before_last.addcmul_(direction, size)
