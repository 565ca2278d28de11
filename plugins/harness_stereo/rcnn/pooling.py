"""RoIAlign over a feature pyramid. Unlike torchvision's operator, it has second derivatives."""

from typing import Any

import torch
from torch import Tensor
from torchvision import ops

from harness_stereo.rcnn.boxes import get_sizes


def pool_rois(maps: list[Tensor], boxes: Tensor, images: Tensor, side: int, height: int) -> Tensor:
    """Return (R, C, side, side) for (R, 4) `boxes`, in the `images` (indices) of this `height`."""
    # The natural logarithm and the scale by height follow the authors' code.
    levels = (4 + (get_sizes(boxes).prod(1).sqrt() / 224).log()).round().clamp(2, 5) - 2
    rois = torch.cat([images[:, None], boxes], 1).to(maps[0].dtype)
    order = levels.argsort(stable=True)
    groups = rois[order].split(levels.long().bincount(minlength=4).tolist())
    pooled = [
        _RoiAlign.apply(level, group, side, level.shape[2] / height)
        for level, group in zip(maps, groups, strict=False)
        if len(group) or level is maps[0]
    ]
    return torch.cat(pooled).index_select(0, order.argsort())


class _RoiAlign(torch.autograd.Function):
    """RoIAlign is linear in the features, so it and its adjoint are each other's backward pass."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, rois: Tensor, side: int, scale: float) -> Tensor:
        ctx.arguments = rois, side, scale, features.shape
        return ops.roi_align(features, rois, side, scale, sampling_ratio=0, aligned=False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return _RoiAlignAdjoint.apply(upstream, *ctx.arguments), None, None, None


class _RoiAlignAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pooled: Tensor, rois: Tensor, side: int, scale: float, shape: Any) -> Any:
        ctx.arguments = rois, side, scale
        adjoint = torch.ops.torchvision._roi_align_backward
        gradient = adjoint(pooled, rois.to(pooled.dtype), scale, side, side, *shape, 0, False)
        return gradient.contiguous(memory_format=torch.channels_last)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _RoiAlign.apply(upstream, *ctx.arguments), None, None, None, None
