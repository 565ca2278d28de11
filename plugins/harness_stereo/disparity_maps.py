"""Operations on dense disparity maps."""

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_DEPTH = 200.0  # meters


def find_left_columns(disparity: Tensor) -> Tensor:
    """For each pixel of the right view, (N, H, W), return the column of the left pixel that shows
    the same point, or -1. Of several the nearest is visible, which is the rightmost."""
    columns = torch.arange(width := disparity.shape[2], device=disparity.device)
    targets = (columns - disparity).round().long().clamp(-1, width) + 1
    sources = torch.full((*disparity.shape[:2], width + 2), -1, device=disparity.device)
    return sources.scatter_reduce_(2, targets, columns.expand_as(targets), "amax")[..., 1:-1]


def fill_holes(values: Tensor, is_valid: Tensor) -> Tensor:
    """Fill each hole of (N, H, W) `values` from the finest coarser level that has values there."""
    if values.shape[1:] == (1, 1):
        return values * is_valid
    sums, counts = F.avg_pool2d(
        torch.stack([values * is_valid, is_valid.to(values)]), 2, ceil_mode=True
    )
    coarse = fill_holes(sums / counts.clamp_min(1e-6), counts > 0)
    upsampled = F.interpolate(coarse[:, None], scale_factor=2, mode="bilinear")
    return values.where(is_valid, upsampled[:, 0, : values.shape[1], : values.shape[2]])
