"""Linear filters over the last two dimensions, for images of any size."""

import math
from typing import Literal

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional as F

Border = Literal["replicate", "reflect", "symmetric"]
"""The values before abcd: aaa, dcb, or cba."""

_MAX_SPARSE_TAPS = 64  # or a quarter of the axis; above both, a dense matrix product is faster


def _index_border(size: int, before: int, after: int, border: Border) -> Tensor:
    indices = torch.arange(-before, size + after)
    if border == "replicate" or size == 1:
        return indices.clamp(0, size - 1)
    is_edge_repeated = int(border == "symmetric")
    period = 2 * (size - 1 + is_edge_repeated)
    indices = indices % period
    return indices.minimum(period - is_edge_repeated - indices)


def transpose_images(images: Tensor) -> Tensor:
    """Return `images.mT.contiguous()`, by an operator whose CPU transposition is vectorized."""
    *leading, height, width = images.shape
    channels_last = images.reshape(-1, 1, 1, height * width).permute(0, 3, 1, 2)
    return F.channel_shuffle(channels_last, height).reshape(*leading, width, height)


def _select_pixels(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return `images[..., rows[:, None], columns]`, several times faster than that expression."""
    images = images.gather(-1, columns.to(images.device).expand(*images.shape[:-1], -1))
    return images.index_select(-2, rows.to(images.device))


def create_gaussian_kernel(sigma: float, radius: int) -> Tensor:
    offsets = torch.arange(-radius, radius + 1, dtype=torch.float64)
    return (offsets.square() / (-2 * sigma**2)).softmax(0) if radius else torch.ones(1)


def smooth_images(
    images: Tensor, sigmas: tuple[float, float], truncate: float = 4, border: Border = "replicate"
) -> Tensor:
    """A Gaussian filter as SciPy's, with vertical and horizontal `sigmas`."""
    kernels = (create_gaussian_kernel(sigma, int(truncate * sigma + 0.5)) for sigma in sigmas)
    return filter_separably(images, *kernels, border=border)


def filter_separably(
    images: Tensor, vertical: Tensor, horizontal: Tensor, *, border: Border
) -> Tensor:
    """Correlate with two centered kernels of odd lengths."""
    for kernel in horizontal, vertical:
        images = _filter_columns(transpose_images(images), kernel, border)
    return images


def _filter_columns(images: Tensor, kernel: Tensor, border: Border) -> Tensor:
    """Each output row is a weighted sum of rows, which `embedding_bag` computes in one pass."""
    (height, width), radius = images.shape[-2:], len(kernel) // 2
    sources = _index_border(height, radius, radius, border).unfold(0, len(kernel), 1)
    if len(kernel) > max(_MAX_SPARSE_TAPS, height // 4):
        matrix = kernel.new_zeros(height, height).scatter_add_(
            1, sources, kernel.expand_as(sources)
        )
        return matrix.to(images) @ images
    rows = images.contiguous().view(-1, width)
    starts = torch.arange(0, len(rows), height, dtype=torch.int32, device=images.device)
    indices = (starts[:, None] + sources.flatten().to(starts)).view(len(rows), -1)
    weights = kernel.repeat(height).to(images).repeat(len(starts)).view(indices.shape)
    return F.embedding_bag(indices, rows, per_sample_weights=weights, mode="sum").view(images.shape)


def correlate_images(images: Tensor, kernel: Tensor) -> Tensor:
    """Correlate with a centered square kernel by FFT, with a reflected border."""
    (height, width), radius = images.shape[-2:], len(kernel) // 2
    sizes = [next_fast_len(size + 2 * radius, real=True) for size in (height, width)]
    rows = _index_border(height, radius, sizes[0] - height - radius, "reflect")
    columns = _index_border(width, radius, sizes[1] - width - radius, "reflect")
    spectrum = torch.fft.rfft2(_select_pixels(images, rows, columns))
    spectrum *= torch.fft.rfft2(kernel.to(images), sizes).conj_physical()
    return torch.fft.irfft2(spectrum, sizes)[..., :height, :width].contiguous()


def smear_images(images: Tensor, radius: int, sigma: float, angles: Tensor) -> Tensor:
    """ImageMagick's motion blur: a one-sided Gaussian along a line of 2 * `radius` + 1 pixels.

    images: (N, views, C, H, W). angles: (N, 1), in radians.
    """
    height, width = images.shape[-2:]
    steps = torch.arange(min(2 * radius, math.ceil(4 * sigma)) + 1)
    weights, margin = (steps.square() / (-2 * sigma**2)).softmax(0).tolist(), len(steps) - 1
    tops, lefts = (
        (steps * project(angles.cpu()) - 0.5).ceil().long().add(margin).tolist()
        for project in (torch.sin, torch.cos)
    )
    padded = F.pad(images.flatten(1, 2), [margin] * 4, "replicate")
    results = images.flatten(1, 2) * weights[0]
    # Each sample has its own line, and a dense kernel for it would be almost entirely zeros.
    for result, source, rows, columns in zip(results, padded, tops, lefts, strict=True):
        windows = source.unfold(1, height, 1).unfold(2, width, 1)
        for row, column, weight in zip(rows[1:], columns[1:], weights[1:], strict=True):
            result.add_(windows[:, row, column], alpha=weight)
    return results.view(images.shape)
