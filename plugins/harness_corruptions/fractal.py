"""Plasma fractals, by the diamond-square algorithm on a torus."""

import math

import torch
from torch import Tensor

from harness_corruptions.pixels import sample_per_view

_COARSE_LEVELS = 7  # the finer levels together change the range by about 1% or less
_MARGIN = 2  # coarse cells, which the wrapping at the border of a crop can affect


def sample_plasma(images: Tensor, decay: float) -> Tensor:
    """Return (N, views, 1, H, W) crops of square maps that each span [0, 1].

    A map's side is a power of two. The displacements shrink by `decay` squared with each halving
    of the scale. The fine levels are computed only around the crop.
    """
    height, width = images.shape[-2:]
    level_count = (max(height, width, 2) - 1).bit_length()
    coarse_count = min(level_count, _COARSE_LEVELS)
    grid = _refine_grid(images.new_zeros(*images.shape[:2], 1, 1), range(coarse_count), decay)
    low, high = (reduce(grid, (-2, -1), keepdim=True) for reduce in (torch.amin, torch.amax))
    cell_size = 2 ** (level_count - coarse_count)
    rows, columns = (math.ceil(size / cell_size) + 2 * _MARGIN for size in (height, width))
    top, left = (_MARGIN * cell_size * (count < 2**coarse_count) for count in (rows, columns))
    grid = _refine_grid(grid[..., :rows, :columns], range(coarse_count, level_count), decay)
    crops = grid[..., None, top : top + height, left : left + width]
    return (crops - low[..., None]).div_((high - low)[..., None]).clamp_(0, 1)


def _refine_grid(grid: Tensor, levels: range, decay: float) -> Tensor:
    """Double the resolution of (N, views, h, w) maps once for each of `levels`."""
    if not levels:
        return grid
    noise = sample_per_view(grid, grid.shape[-2:].numel() * (4 ** len(levels) - 1)).sub_(0.5)
    for level in levels:
        height, width = grid.shape[-2:]
        offsets, noise = noise.tensor_split([3 * height * width], -1)
        offsets = offsets.mul_(decay ** (-2 * level)).unflatten(-1, (3, height, width))
        center_offsets, top_offsets, left_offsets = offsets.unbind(2)
        across, down = grid + grid.roll(-1, -1), grid + grid.roll(-1, -2)
        centers = center_offsets.add_(across + across.roll(-1, -2), alpha=0.25)
        tops = top_offsets.add_(across.add_(centers).add_(centers.roll(1, -2)), alpha=0.25)
        lefts = left_offsets.add_(down.add_(centers).add_(centers.roll(1, -1)), alpha=0.25)
        refined = grid.new_empty(*grid.shape[:2], 2 * height, 2 * width)
        refined[..., ::2, ::2], refined[..., ::2, 1::2] = grid, tops
        refined[..., 1::2, ::2], refined[..., 1::2, 1::2] = lefts, centers
        grid = refined
    return grid
