"""Proposes where to put a patch, and its first pixels, for each target class."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from harness import Target, Windows, per_row
from harness_attacks.gradient_search import Problem
from harness_attacks.target_classes import differentiate_margins
from harness_attacks.textures import COLOR_COUNT, create_color, create_stripes

_RANDOM_INTERVAL = 4  # every fourth location is random
_DISCOUNT, _DISCOUNT_RADIUS = 0.6, 0.34  # of the scores near a used location; in sides
_MAX_SCANNED_LOCATIONS = 1024
# A row's locations are evaluated in groups of up to this size, so that few rows fill a batch.
_MAX_GROUP_SIZE, _MAX_GROUP_VALUES = 32, 2**17


@dataclass(frozen=True)
class LocationQueue:
    """Locations in the order of their first-order gain, relative to the class's clean margin."""

    problem: Problem
    scores: Tensor  # (N, classes, H, W), by top left corner
    is_rising: Tensor  # (N, classes, ...), where the gradient is positive

    @classmethod
    def create(cls, problem: Problem, classes: Tensor | None, margins: Tensor) -> Self:
        columns = [problem.clean, problem.eps, *([] if classes is None else [classes])]
        gains, is_rising = problem.target.map(_estimate_gains, *columns)
        return cls(problem, gains / margins.abs().clamp_min(1e-12)[..., None, None], is_rising)

    @property
    def group_size(self) -> int:
        return max(1, min(_MAX_GROUP_SIZE, _MAX_GROUP_VALUES // self.problem.clean[0].numel()))

    def scan_locations(self) -> "LocationQueue":
        """Return a queue for the likeliest class alone, by the loss that its first patch has at
        each point of a grid. Where the model is far from linear, that finds other locations."""
        clean, size = self.problem.clean, self.scores.shape[-2:]
        stride = math.ceil(math.sqrt(size.numel() / _MAX_SCANNED_LOCATIONS))
        corners = torch.cartesian_prod(*(torch.arange(0, n, stride) for n in size)).to(clean.device)
        square = Windows.create_square(self.problem.eps[:, None], size)
        pixels = self.is_rising[:, :1].to(clean)
        scores = torch.full_like(self.scores[:, :1], -torch.inf)
        for group in corners.split(self.group_size):
            top, left = (values.view(1, -1, *[1] * (clean.dim() - 1)) for values in group.T)
            masks = square.move_to(top, left, size).create_mask(size)
            patched = pixels.where(masks, clean[:, None])
            losses = self.problem.target.evaluate_candidates(patched).loss
            scores[:, 0, group[:, 0], group[:, 1]] = losses
        ranks = scores.flatten(1).argsort(stable=True).argsort()
        return LocationQueue(self.problem, ranks.view_as(scores).to(clean), self.is_rising[:, :1])

    def take(self, rows: Tensor) -> "LocationQueue":
        return LocationQueue(self.problem.take(rows), self.scores[rows], self.is_rising[rows])

    def pop_starts(self, count: int, first_index: int, purpose: str) -> tuple[Tensor, Tensor]:
        """Return the next `count` patched inputs, (N, count, ...), and their classes' columns."""
        clean = self.problem.clean
        sample = partial(self.problem.target.noise, distribution="uniform")
        draws = sample(clean.new_empty(len(clean), count, 3), purpose=f"{purpose}/{first_index}")
        noise = sample(clean, purpose=f"{purpose}/{first_index}/pixels")
        starts = [
            self._pop_start(values, noise, index)
            for index, values in enumerate(draws.unbind(1), first_index)
        ]
        inputs, columns = (torch.stack(items, 1) for items in zip(*starts, strict=True))
        return inputs, columns

    def _pop_start(self, draws: Tensor, noise: Tensor, index: int) -> tuple[Tensor, Tensor]:
        clean, scores, size = self.problem.clean, self.scores, noise.shape[-2:]
        square = Windows.create_square(self.problem.eps, size)
        heights, widths = square.height.flatten(), square.width.flatten()
        gains, position = scores.flatten(1).max(1)
        is_guided = (gains > 0) & ((index + 1) % _RANDOM_INTERVAL > 0)
        guided = position // size.numel(), position // size[1] % size[0], position % size[1]
        limits = draws[:, 0] * scores.shape[1], size[0] - heights + 1, size[1] - widths + 1
        columns, top, left = (
            value.where(is_guided, (draw * limit).long())
            for value, draw, limit in zip(guided, draws.T, limits, strict=True)
        )
        rows, ys, xs = (torch.arange(n, device=clean.device) for n in (len(clean), *size))
        is_near_row = (ys - top[:, None]).abs() <= _DISCOUNT_RADIUS * heights[:, None]
        is_near_column = (xs - left[:, None]).abs() <= _DISCOUNT_RADIUS * widths[:, None]
        is_near = is_near_row[:, :, None] & is_near_column[:, None]
        scores[rows, columns] *= torch.where(is_near, _DISCOUNT, 1.0)
        scores[rows, columns, top, left] = -torch.inf
        windows = square.move_to(per_row(top, clean), per_row(left, clean), size)
        pixels = self.is_rising[rows, columns].to(clean).where(per_row(gains > 0, clean), noise)
        if "fooled" not in self.problem.target.offers and index % 3 == 0:
            pixels = create_stripes(per_row(draws[:, 0], clean), square.width, clean)
        elif "fooled" not in self.problem.target.offers and index % 3 == 1:
            pixels = create_color(index // 3 * 4 % COLOR_COUNT, clean)
        return pixels.where(windows.create_mask(size), clean), columns


def _estimate_gains(
    target: Target, clean: Tensor, eps: Tensor, classes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if classes is None:
        gradients = [target.evaluate(clean).gradient]
    else:
        gradients = [gradient for _, gradient in differentiate_margins(target, clean, classes)]
    square, scores = Windows.create_square(eps.flatten()[:, None, None], clean.shape[-2:]), []
    for gradient in gradients:
        gains = gradient.nan_to_num(0, 0, 0) * ((gradient > 0).to(clean) - clean)
        scores.append(square.compute_sums(gains.flatten(1, -3).sum(1)))
    return torch.stack(scores, 1), torch.stack([gradient > 0 for gradient in gradients], 1)


def locate_patch(inputs: Tensor, clean: Tensor, eps: Tensor) -> Windows:
    """Return the full square, also if an edge of the patch equals the clean input."""
    changed, size = Windows.enclose_changes(inputs - clean), clean.shape[-2:]
    return Windows.create_square(eps, size).move_to(changed.top, changed.left, size)
