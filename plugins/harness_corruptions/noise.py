"""Sensor noise, which is independent between views."""

from functools import lru_cache

import numpy as np
import torch
from scipy import special
from torch import Tensor

from harness import random_like
from harness_corruptions.pixels import LEVEL_COUNT, sample_levels, to_levels

_QUANTILE_COUNT = 1024  # so that the table stays in the CPU's cache


def add_gaussian_noise(images: Tensor, sigma: float) -> Tensor:
    return random_like(images, "normal").mul_(sigma).add_(images)


def add_speckle_noise(images: Tensor, sigma: float) -> Tensor:
    return random_like(images, "normal").mul_(sigma).add_(1).mul_(images)


def add_impulse_noise(images: Tensor, fraction: float) -> Tensor:
    """Set `fraction` of the values to 0 or 1, by adding an offset that the final clip saturates."""
    levels = sample_levels(images).sub_(LEVEL_COUNT * fraction / 2 - 0.5)
    return levels.div_(LEVEL_COUNT * (1 - fraction)).floor_().add_(images)


def add_shot_noise(images: Tensor, photon_count: int) -> Tensor:
    """Poisson noise by inverse transform sampling, since `torch.poisson` has no per-sample seed."""
    indices = sample_levels(images).mul_(_QUANTILE_COUNT / LEVEL_COUNT).floor_()
    indices = indices.add_(to_levels(images), alpha=_QUANTILE_COUNT).int().flatten()
    counts = _tabulate_poisson(photon_count, images.device).index_select(0, indices)
    return counts.view(images.shape).to(images.dtype).div_(photon_count)


@lru_cache(16)
def _tabulate_poisson(photon_count: int, device: torch.device) -> Tensor:
    """Return the count at each of 256 levels and each quantile, up to `photon_count`, flattened."""
    rates = np.arange(256)[:, None] * photon_count / 255
    quantiles = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    rows = [cdf.searchsorted(quantiles) for cdf in special.pdtr(np.arange(photon_count), rates)]
    return torch.from_numpy(np.concatenate(rows)).to(device, torch.int16)
