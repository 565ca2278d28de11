"""Changes of contrast, brightness and saturation, which are the same in all views."""

import torch
from torch import Tensor

_MIN_DIVISOR = 1e-12


def reduce_contrast(images: Tensor, factor: float) -> Tensor:
    return torch.add(images.mean((1, 3, 4), keepdim=True) * (1 - factor), images, alpha=factor)


def raise_brightness(images: Tensor, offset: float) -> Tensor:
    """Add `offset` to the value in HSV, which scales a pixel's channels equally."""
    value = images.amax(-3, keepdim=True)
    new_value = (value + offset).clamp_max_(1)
    return (images - value).mul_(new_value / value.clamp_min(_MIN_DIVISOR)).add_(new_value)


def change_saturation(images: Tensor, factor: float, offset: float) -> Tensor:
    """Map the saturation in HSV to `factor` times it plus `offset`. A gray pixel's hue is red."""
    value = images.amax(-3, keepdim=True)
    chroma = value - images.amin(-3, keepdim=True)
    saturation = (chroma / value.clamp_min(_MIN_DIVISOR)).mul_(factor).add_(offset).clamp_(0, 1)
    red_deficits = images.new_tensor([0, 1, 1])[: images.shape[-3], None, None]
    deficits = torch.where(chroma > 0, (value - images) / chroma, red_deficits)
    return deficits.mul_(-saturation).add_(1).mul_(value)
