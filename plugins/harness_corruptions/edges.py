"""Canny edges, and the distance to them, over the last two dimensions."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from harness_corruptions.filters import filter_separably

_SECTOR_SLOPE = math.tan(math.pi / 8)


def detect_edges(levels: Tensor, low: float, high: float) -> Tensor:
    """Return a mask. The thresholds apply to the L1 norm of the Sobel gradient, as in OpenCV."""
    smoothing, difference = torch.tensor([[1.0, 2, 1], [-1, 0, 1]])
    dx = filter_separably(levels, smoothing, difference, border="replicate")
    dy = filter_separably(levels, difference, smoothing, border="replicate")
    magnitudes = dx.abs() + dy.abs()
    neighbors = F.pad(magnitudes, (1, 1, 1, 1)).unfold(-2, 3, 1).unfold(-2, 3, 1)

    def find_peaks(row: int, column: int) -> Tensor:
        before, after = neighbors[..., 1 - row, 1 - column], neighbors[..., 1 + row, 1 + column]
        return (magnitudes > before) & (
            magnitudes > after if row and column else magnitudes >= after
        )

    is_peak = torch.where(dx * dy < 0, find_peaks(1, -1), find_peaks(1, 1))
    is_peak = torch.where(dy.abs() < _SECTOR_SLOPE * dx.abs(), find_peaks(0, 1), is_peak)
    is_peak = torch.where(dx.abs() < _SECTOR_SLOPE * dy.abs(), find_peaks(1, 0), is_peak)
    is_candidate, is_edge = is_peak & (magnitudes > low), is_peak & (magnitudes > high)
    while not (grown := _dilate_mask(is_edge) & is_candidate).equal(is_edge):
        is_edge = grown
    return is_edge


def _dilate_mask(mask: Tensor) -> Tensor:
    padded = F.pad(mask, (1, 1, 1, 1))
    rows = padded[..., :-2, :] | padded[..., 1:-1, :] | padded[..., 2:, :]
    return rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]


def compute_edge_distances(is_edge: Tensor, limit: int) -> Tensor:
    """Return each pixel's Euclidean distance from the nearest edge, up to `limit`."""
    squares = (~is_edge).short() * limit**2
    for dim, padding in ((-1, (limit, limit)), (-2, (0, 0, limit, limit))):
        padded, size = F.pad(squares, padding, value=limit**2), squares.shape[dim]
        for offset in range(1, limit):
            before, after = (padded.narrow(dim, limit + shift, size) for shift in (-offset, offset))
            squares = squares.minimum(before.minimum(after).add_(offset**2))
    return squares.float().sqrt_()
