"""AnyNet (Wang et al., ICRA 2019), stages 1 to 3. Stage 4 exists only as a CUDA extension."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from harness_stereo.nets import cost_volume as ops
from harness_stereo.nets.cost_volume import StereoNet, resize_disparity
from harness_stereo.nets.layers import conv, init_fan_out, relu

_RADIUS = 2  # the disparity search radius of stages 2 and 3, in pixels at their scale


class AnyNet(StereoNet):
    multiple = 16
    loss_weights = 0.25, 0.5, 1

    def __init__(self, max_disparity: int) -> None:
        super().__init__()
        self.candidates = max_disparity // 16
        self.feature_extraction = _UNet()
        self.volume_postprocess = nn.ModuleList(map(_create_3d_filters, (16, 4, 4)))
        init_fan_out(self)

    def compute_stages(self, left: Tensor, right: Tensor) -> list[Tensor]:
        maps: list[Tensor] = []
        pyramids = self.feature_extraction(left), self.feature_extraction(right)
        for filters, left_maps, right_maps in zip(self.volume_postprocess, *pyramids, strict=True):
            if maps:
                # Slice o matches at disparity p - o but is regressed as p + o. The published
                # weights were trained with this mismatch.
                previous = resize_disparity(maps[-1], left_maps.shape[2:])
                columns = ops.get_right_columns(previous) - _RADIUS
                matches = ops.sample_rows(right_maps, columns, 2 * _RADIUS + 1)
            else:
                matches = ops.stack_shifts(right_maps, self.candidates)
            cost = filters((left_maps[:, :, None] - matches).abs().sum(1, keepdim=True)).squeeze(1)
            residual = ops.soft_argmax(-cost, -_RADIUS if maps else 0)
            residual = resize_disparity(residual, left.shape[2:])
            maps.append(maps[-1] + residual if maps else residual)
        return maps


def _add_preactivation(layer: nn.Conv2d | nn.Conv3d) -> nn.Sequential:
    norm = nn.BatchNorm2d if isinstance(layer, nn.Conv2d) else nn.BatchNorm3d
    return nn.Sequential(norm(layer.in_channels), relu(), layer)


def _create_3d_filters(width: int) -> nn.Sequential:
    widths = itertools.pairwise([1, *[width] * 5, 1])
    layers = (nn.Conv3d(inputs, outputs, 3, 1, 1, bias=False) for inputs, outputs in widths)
    return nn.Sequential(*map(_add_preactivation, layers))


def _create_conv_pair(inputs: int, outputs: int) -> list[nn.Module]:
    return [_add_preactivation(conv(inputs, outputs)), _add_preactivation(conv(outputs, outputs))]


def _create_down_block(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.MaxPool2d(2), *_create_conv_pair(inputs, 2 * inputs))


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stem = nn.Sequential(nn.Conv2d(3, 1, 3, padding=1), _add_preactivation(conv(1, 1, 3, 2)))
        self.block0 = nn.Sequential(stem, _create_down_block(1))
        self.blocks = nn.ModuleList([_create_down_block(2), _create_down_block(4)])
        self.upblocks: Any = nn.ModuleList(
            nn.ModuleDict({"conv": nn.Sequential(*_create_conv_pair(3 * width, width))})
            for width in (4, 2)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return features at 1/16, 1/8 and 1/4 scale."""
        quarter = self.block0(images)
        eighth = self.blocks[0](quarter)
        features = [self.blocks[1](eighth)]
        for up, skip in zip(self.upblocks, (eighth, quarter), strict=True):
            upsampled = ops.resize_maps(features[-1], skip.shape[2:], align_corners=True)
            features.append(up["conv"](torch.cat([skip, upsampled], 1)))
        return features
