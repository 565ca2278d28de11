"""Zoom blur, as one sparse linear map that all images and channels share."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from harness_corruptions.filters import transpose_images

_MAX_TAPS_PER_BLOCK = 2**18  # so that a block's indices and weights stay in the CPU's cache


def apply_zoom_blur(images: Tensor, stop: float, step: float, is_centered: bool = True) -> Tensor:
    """Average the image and its enlargements. NumPy's rounding decides whether `stop` is one.

    is_centered: whether an enlargement is trimmed on both sides, or only at its end.
    """
    factors, (height, width) = np.arange(1, stop, step)[1:].tolist(), images.shape[-2:]
    rows, row_weights = _list_taps(height, factors, is_centered, (0, 0, 1, 1), images)
    columns, column_weights = _list_taps(width, factors, is_centered, (0, 1, 0, 1), images)
    planes = images.reshape(-1, height * width)
    pixels, tap_count = transpose_images(planes), rows.shape[1]
    total = pixels * 2  # the first factor is 1
    block_height = max(1, _MAX_TAPS_PER_BLOCK // (width * tap_count))
    for top in range(0, height, block_height):
        block = slice(top, top + block_height)
        indices = (rows[block, None] * width + columns).view(-1, tap_count)
        weights = (row_weights[block, None] * column_weights).view(-1, tap_count)
        sums = F.embedding_bag(indices, pixels, per_sample_weights=weights, mode="sum")
        total.narrow(0, top * width, len(sums)).add_(sums)
    return transpose_images(total).div_(len(factors) + 2).view(images.shape)


def _list_taps(
    size: int, factors: list[float], is_centered: bool, sides: tuple[int, ...], like: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the indices and weights of linear interpolation along one axis.

    Each is (size, factors * sides), where side 0 is the lower neighbor and 1 the upper.
    """
    positions = []
    for factor in factors:
        cropped = math.ceil(size / factor)
        enlarged = round(cropped * factor)
        outputs = np.arange(size) + (enlarged - size) // 2 * is_centered
        positions.append((size - cropped) // 2 + outputs * (cropped - 1) / max(1, enlarged - 1))
    sources = np.stack(positions, 1)[..., None]
    indices = np.floor(sources) + sides
    weights = torch.from_numpy(1 - np.abs(indices - sources)).flatten(1).to(like)
    return torch.from_numpy(indices.clip(0, size - 1)).flatten(1).int().to(like.device), weights
