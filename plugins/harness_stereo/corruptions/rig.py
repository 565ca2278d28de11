"""Faults of the right camera. The left view, which the ground truth describes, is unchanged."""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from harness import Batch, Corruptions, corruption, per_row, random_like
from harness_stereo.corruptions.sensor import check_pairs, quantize_pixels, to_linear, to_pixels

Fault = Literal["vertical_misalignment", "exposure_mismatch", "camera_blur"]


def rig() -> Corruptions:
    """The mean over the faults of a stereo rig, at each of five severities."""
    return Corruptions()


@corruption(norms=["rig"], needs=["views"], names=get_args(Fault))
def rig_faults(batch: Batch, severity: int, *, name: Fault) -> Tensor:
    """Faults of the right camera; all three unless `name` selects some.

    Severities 1 to 5 shift it up or down by 1, 2, 3, 5 and 8 pixels; change its exposure by 0.5,
    1, 1.5, 2 and 3 stops, up or down; and blur it with a sigma of 1, 2, 3, 4 and 6 pixels.
    """
    check_pairs(batch.inputs)
    apply_fault, levels = _FAULTS[name]
    left, right = batch.inputs.unbind(1)
    return torch.stack([left, apply_fault(right, levels[severity - 1])], 1)


def _sample_signs(images: Tensor) -> Tensor:
    return per_row(torch.where(random_like(images.new_empty(len(images))) < 0.5, -1, 1), images)


def _shift_rows(images: Tensor, offset: float) -> Tensor:
    height = images.shape[-2]
    rows = torch.arange(height, device=images.device)[:, None] + _sample_signs(images) * offset
    return images.take_along_dim(rows.long().clamp_(0, height - 1), -2)


def _change_exposure(images: Tensor, stops: float) -> Tensor:
    return to_pixels(to_linear(images) * 2.0 ** (stops * _sample_signs(images)))


def _blur_images(images: Tensor, sigma: float) -> Tensor:
    radius, channels = round(4 * sigma), images.shape[1]
    offsets = torch.arange(-radius, radius + 1).to(images)
    kernel = (offsets.square() / (-2 * sigma**2)).softmax(0).repeat(channels, 1, 1, 1)
    images = F.conv2d(F.pad(images, [radius] * 4, "replicate"), kernel, groups=channels)
    return quantize_pixels(F.conv2d(images, kernel.mT, groups=channels))


_FAULTS = {
    "vertical_misalignment": (_shift_rows, (1.0, 2, 3, 5, 8)),
    "exposure_mismatch": (_change_exposure, (0.5, 1, 1.5, 2, 3)),
    "camera_blur": (_blur_images, (1.0, 2, 3, 4, 6)),
}
