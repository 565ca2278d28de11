"""Simple patches to start from. A gradient ascent from noise rarely reaches a uniform or a periodic
patch, although those defeat detectors and stereo matching."""

import math

import torch
from torch import Tensor

COLOR_COUNT = 9  # gray, and the corners of the RGB cube
_MIN_PERIOD = 4  # pixels


def create_color(index: int, like: Tensor) -> Tensor:
    """Return a uniform image, shaped `like`. Index 0 is gray."""
    channels = torch.arange(like.shape[-3], device=like.device)[:, None, None]
    values = (torch.tensor(index - 1) >> channels % 3 & 1).to(like)
    return (values if index else torch.full_like(values, 0.5)).expand_as(like)


def create_stripes(quantile: Tensor | float, side: Tensor | int, like: Tensor) -> Tensor:
    """Return vertical stripes, shaped `like`. Their period grows with `quantile`, in [0, 1], to the
    geometric mean of its minimum and `side`."""
    period = _MIN_PERIOD * (side / _MIN_PERIOD) ** (quantile / 2)
    columns = torch.arange(like.shape[-1], device=like.device)
    return (columns * (2 * math.pi) / period).sin().add_(1).div_(2).expand_as(like)
