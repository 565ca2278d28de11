"""Elastic warps. Each view has its own, and the ground truth is not warped with it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from harness_corruptions.filters import smooth_images
from harness_corruptions.pixels import sample_per_view


def warp_elastic(images: Tensor, strength: float) -> Tensor:
    """The variant of the imagecorruptions package, which scales with the image's size."""
    height, width = images.shape[-2:]
    return _displace_pixels(images, strength * 0.005 * height, (0.01 * height, 0.01 * width))


def warp_affine_elastic(
    images: Tensor, strength: float, sigma: float, jitter: float, unit: float
) -> Tensor:
    """The benchmark's: a random affine map, then displacements. Lengths are in `unit` pixels."""
    warped = _warp_affine(images, jitter * unit)
    return _displace_pixels(warped, strength * unit, (sigma * unit, sigma * unit))


def _warp_affine(images: Tensor, jitter: float) -> Tensor:
    """Move three corners of a central square by up to `jitter` pixels along each axis."""
    height, width = images.shape[-2:]
    half_side = max(1, min(height, width) // 3)
    corners = images.new_tensor([[1, 1], [1, -1], [-1, -1]]) * half_side
    corners += images.new_tensor([width // 2, height // 2])
    moved = corners + (2 * sample_per_view(images, 3, 2) - 1) * jitter
    moved = F.pad(moved, (0, 1), value=1).cpu().double()
    inverse = torch.linalg.solve(moved, corners.to(moved).expand(*moved.shape[:2], 3, 2)).to(images)
    x_weights, y_weights, offsets = inverse[..., None, None].unbind(2)
    columns, rows = _list_coordinates(images)
    x, y = (x_weights * columns + (y_weights * rows + offsets)).unbind(2)
    return _sample_images(images, x, y, align_corners=True)


def _displace_pixels(images: Tensor, amplitude: float, sigmas: tuple[float, float]) -> Tensor:
    noise = sample_per_view(images, 2, *images.shape[-2:]).sub_(0.5).mul_(2 * amplitude)
    x, y = smooth_images(noise, sigmas, truncate=3, border="symmetric").unbind(2)
    columns, rows = _list_coordinates(images)
    return _sample_images(images, x.add_(columns), y.add_(rows), align_corners=False)


def _list_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(size).to(images) for size in images.shape[-2:])
    return columns, rows[:, None]


def _sample_images(images: Tensor, x: Tensor, y: Tensor, align_corners: bool) -> Tensor:
    """Sample at (N, views, H, W) pixel coordinates, which are overwritten. Beyond the border, the
    image is mirrored about its outer pixels' centers if `align_corners`, or else their edges."""
    for values, size in zip((y, x), images.shape[-2:], strict=True):
        values.sub_((size - 1) / 2).mul_(2 / max(1, size - align_corners))
    grid = torch.stack([x, y], -1).flatten(0, 1)
    sampled = F.grid_sample(images.flatten(0, 1), grid, "bilinear", "reflection", align_corners)
    return sampled.view(images.shape)
