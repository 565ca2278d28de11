"""Drops of water or mud on each camera's lens."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from harness_corruptions.edges import compute_edge_distances, detect_edges
from harness_corruptions.filters import correlate_images, filter_separably, smooth_images
from harness_corruptions.pixels import create_color, sample_per_view

_WATER, _MUD = (175, 238, 238), (63, 42, 20)
_MAX_DISTANCE = 20
_EMBOSS_KERNEL = (-2, -1, 0), (-1, 1, 1), (0, 1, 2)


def add_spatter(
    images: Tensor,
    mean: float,
    deviation: float,
    sigma: float,
    threshold: float,
    strength: float,
    is_mud: bool,
) -> Tensor:
    """`strength` is the peak opacity of water, or the sigma that smooths the outline of mud."""
    noise = sample_per_view(images, 1, *images.shape[-2:], distribution="normal")
    liquid = smooth_images(noise.mul_(deviation).add_(mean), (sigma, sigma))
    if is_mud:
        cover = smooth_images((liquid > threshold).to(images), (strength, strength))
        return images.lerp(create_color(images, *_MUD), F.threshold(cover, 0.8, 0))
    levels = F.threshold(liquid, threshold, 0).mul_(255).floor_().clamp_max_(255)
    water = levels * _shade_drops(levels)
    water /= water.amax((-2, -1), keepdim=True).clamp_min(1)
    return images.addcmul(water, create_color(images, *_WATER), value=strength)


def _shade_drops(levels: Tensor) -> Tensor:
    """Emboss the equalized distance from the drops' outlines, in 8-bit steps."""
    distances = compute_edge_distances(detect_edges(levels, 50, 150), _MAX_DISTANCE)
    relief = _equalize_histograms(_average_neighbors(distances).add_(1e-4).long())
    relief = correlate_images(relief, torch.tensor(_EMBOSS_KERNEL))
    return _average_neighbors(relief.round_().clamp_(0, 255)).round_()


def _average_neighbors(maps: Tensor) -> Tensor:
    kernel = torch.full((3,), 1 / 3)
    return filter_separably(maps, kernel, kernel, border="reflect")


def _equalize_histograms(maps: Tensor) -> Tensor:
    """Map each map's lowest value to 0, and the others by their cumulative counts up to 255."""
    values, size = maps.flatten(-2), math.prod(maps.shape[-2:])
    counts = values.new_zeros(*values.shape[:-1], _MAX_DISTANCE + 1)
    ranks = counts.scatter_add_(-1, values, torch.ones_like(values)).cumsum(-1).gather(-1, values)
    lowest = ranks.amin(-1, keepdim=True)
    return ((ranks - lowest) * 255 / (size - lowest).clamp_min(1)).round_().view(maps.shape)
