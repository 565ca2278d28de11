"""Blurs. The direction of motion is shared between views, and each camera has its own glass."""

import math

import torch
from torch import Tensor

from harness_corruptions import filters
from harness_corruptions.pixels import quantize_pixels_, sample_per_view, sample_shared


def apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    return filters.smooth_images(images, (sigma, sigma))


def apply_defocus_blur(images: Tensor, radius: float, sigma: float) -> Tensor:
    """Filter with a disk that `sigma` antialiases. At a radius of 8 or more, the benchmark's disk
    touches the border of its array, so that its weights sum to slightly more than 1."""
    extent = min(math.floor(radius) + 2, max(8, math.floor(radius)))
    squares = torch.arange(-extent, extent + 1).square()
    disk = (squares[:, None] + squares <= radius**2).double()
    gaussian = filters.create_gaussian_kernel(sigma, 1 if radius <= 8 else 2)
    kernel = filters.filter_separably(disk / disk.sum(), gaussian, gaussian, border="reflect")
    return filters.correlate_images(images, kernel)


def apply_motion_blur(images: Tensor, radius: int, sigma: float) -> Tensor:
    return filters.smear_images(images, radius, sigma, (sample_shared(images) - 0.5) * math.pi / 2)


def apply_glass_blur(images: Tensor, sigma: float, distance: int, iterations: int) -> Tensor:
    """Blur, replace each pixel with a random neighbor within `distance`, and blur again."""
    planes = quantize_pixels_(apply_gaussian_blur(images, sigma)).flatten(-2)
    noise = sample_per_view(images, *images.shape[-2:])
    sources = _find_sources(noise, distance)
    for _ in range(iterations - 1):
        sources = sources.index_select(0, _find_sources(noise, distance))
    sources = sources.view(*images.shape[:2], 1, -1)
    starts = torch.arange(0, sources.numel(), sources.shape[-1], device=images.device)
    sources = sources - starts.view(*images.shape[:2], 1, 1)
    shuffled = planes.gather(-1, sources.expand_as(planes))
    return apply_gaussian_blur(shuffled.view(images.shape), sigma)


def _find_sources(noise: Tensor, distance: int) -> Tensor:
    """Return the flat index into `noise` of the pixel whose value each pixel receives.

    `noise` is uniform, (..., H, W). Each call consumes up to 6 of its 24 bits, in place.

    The benchmark copies pixel by pixel, from the last to the first. A neighbor with a higher index
    has then already been replaced, so the copies form chains, which pointer jumping resolves.
    """
    (height, width), side = noise.shape[-2:], 2 * distance
    choices = noise.mul_(side**2).floor()
    noise -= choices
    rows = (choices / side).floor_()
    offsets = choices.add_(rows, alpha=width - side).sub_(distance * (width + 1))
    is_moved = noise.new_zeros(height, width)
    is_moved[distance + 1 : height - distance + 1, distance + 1 : width - distance + 1] = 1
    indices = torch.arange(noise.numel(), dtype=torch.int32, device=noise.device)
    sources = offsets.mul_(is_moved).flatten().int().add_(indices)
    if distance == 1:  # no offset is positive
        return sources
    roots = sources.maximum(indices)
    while not (jumped := roots.index_select(0, roots)).equal(roots):
        roots = jumped
    return sources.index_select(0, roots)
