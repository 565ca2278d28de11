"""Fog and snow. They ignore depth, and all views of a sample get the same pattern."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from harness_corruptions.filters import smear_images
from harness_corruptions.fractal import sample_plasma
from harness_corruptions.pixels import sample_shared, to_gray, to_levels


def add_fog(images: Tensor, density: float, decay: float) -> Tensor:
    peak = images.amax((1, 2, 3, 4), keepdim=True)
    foggy = torch.add(images, sample_plasma(images[:, :1], decay), alpha=density)
    return foggy.mul_(peak / (peak + density))


def add_snow(
    images: Tensor,
    mean: float,
    deviation: float,
    flake_size: float,
    threshold: float,
    radius: int,
    sigma: float,
    unwhitened_fraction: float,
) -> Tensor:
    """Whiten the image, and add enlarged and thresholded noise under a near-vertical blur."""
    height, width = images.shape[-2:]
    crop_size = [math.ceil(size / flake_size) for size in (height, width)]
    noise = sample_shared(images, *crop_size, distribution="normal").mul_(deviation).add_(mean)
    full_size = [round(size * flake_size) for size in crop_size]
    flakes = F.interpolate(noise, full_size, mode="bilinear", align_corners=True)
    flakes = flakes[..., :height, :width]
    flakes = F.threshold(flakes, threshold, 0).clamp_max_(1)[:, :, None]
    angles = (sample_shared(images) - 1.5) * math.pi / 2
    flakes = to_levels(smear_images(flakes, radius, sigma, angles)).div_(255)
    whitened = torch.maximum(images, to_gray(images) * 1.5 + 0.5).lerp_(images, unwhitened_fraction)
    return whitened.add_(flakes + flakes.flip(-2, -1))
