"""AANet and AANet+ (Xu and Zhang, CVPR 2020)."""

from typing import Any

import torch
from torch import Tensor, nn

from harness_stereo.nets import aanet_features as features
from harness_stereo.nets import cost_volume as ops
from harness_stereo.nets.cost_volume import StereoNet, resize_maps
from harness_stereo.nets.deformable import DeformableConv
from harness_stereo.nets.layers import add_norm, conv, leaky_relu


class AANet(StereoNet):
    """`has_coarse_heads` selects the training variant, with outputs at 1/6 and 1/12 scale too."""

    loss_weights = 1 / 3, 2 / 3, 1, 1, 1

    def __init__(self, max_disparity: int, has_coarse_heads: bool, is_plus: bool) -> None:
        super().__init__()
        self.multiple = 96 if is_plus else 48
        self.candidates = [max_disparity // step for step in (3, 6, 12)]
        self.feature_extractor = features.create_hourglass() if is_plus else features.ResNet()
        self.fpn = features.StridedPyramid() if is_plus else features.TopDownPyramid()
        self.aggregation = _Aggregation(self.candidates, 3 if has_coarse_heads else 1)
        self.refinement = nn.ModuleList(
            _HourglassRefinement() if is_plus else _DilatedRefinement() for _ in range(2)
        )

    def compute_stages(self, left: Tensor, right: Tensor) -> list[Tensor]:
        pyramids = [self.fpn(self.feature_extractor(view)) for view in (left, right)]
        volumes = self.aggregation(list(map(ops.compute_correlation, *pyramids, self.candidates)))
        maps = [ops.soft_argmax(volume) for volume in reversed(volumes)]
        for refine, stride in zip(self.refinement, (2, 1), strict=True):
            size = [side // stride for side in left.shape[2:]]
            views = resize_maps(left, size), resize_maps(right, size)
            maps.append(refine(ops.resize_disparity(maps[-1], size), *views))
        return maps


class _Aggregation(nn.Module):
    def __init__(self, widths: list[int], heads: int) -> None:
        super().__init__()
        self.fusions = nn.ModuleList(
            _Fusion(widths, heads if index == 5 else 3, deformable=index >= 3) for index in range(6)
        )
        self.final_conv = nn.ModuleList(nn.Conv2d(width, width, 1) for width in widths[:heads])

    def forward(self, volumes: list[Tensor]) -> list[Tensor]:
        for fusion in self.fusions:
            volumes = fusion(volumes)
        return [head(volume) for head, volume in zip(self.final_conv, volumes, strict=True)]


class _Fusion(nn.Module):
    def __init__(self, widths: list[int], outputs: int, deformable: bool) -> None:
        super().__init__()
        blocks = (features.Bottleneck(width, width, width, 1, deformable) for width in widths)
        self.branches = nn.ModuleList(map(nn.Sequential, blocks))
        self.fuse_layers: Any = nn.ModuleList(
            nn.ModuleList(_create_fuse_layer(widths, source, scale) for source in range(3))
            for scale in range(outputs)
        )
        self.relu = leaky_relu()

    def forward(self, volumes: list[Tensor]) -> list[Tensor]:
        volumes = [branch(volume) for branch, volume in zip(self.branches, volumes, strict=True)]
        fused = []
        for scale, layers in enumerate(self.fuse_layers):
            size = volumes[scale].shape[2:]
            terms = [resize_maps(layer(v), size) for layer, v in zip(layers, volumes, strict=True)]
            fused.append(self.relu((terms[0] + terms[1]).add_(terms[2])))
        return fused


def _create_fuse_layer(widths: list[int], source: int, scale: int) -> nn.Module:
    if source == scale:
        return nn.Identity()
    width = widths[source]
    if source > scale:
        return add_norm(conv(width, widths[scale], 1))
    steps = [add_norm(conv(width, width, 3, 2), leaky_relu()) for _ in range(scale - source - 1)]
    return nn.Sequential(*steps, add_norm(conv(width, widths[scale], 3, 2)))


class _Refinement(nn.Module):
    """Refines a disparity map from the error of warping the right view onto the left."""

    def add_outer_layers(self) -> None:
        self.conv1 = add_norm(conv(6, 16), leaky_relu())
        self.conv2 = add_norm(conv(1, 16), leaky_relu())
        self.final_conv = nn.Conv2d(32, 1, 3, padding=1)

    def run_body(self, maps: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, disparity: Tensor, left: Tensor, right: Tensor) -> Tensor:
        columns = ops.get_right_columns(disparity).clamp(0, left.shape[-1] - 1)
        mismatch = ops.sample_rows(right, columns)[:, :, 0] - left
        maps = torch.cat([self.conv1(torch.cat([mismatch, left], 1)), self.conv2(disparity)], 1)
        # A lower bound, written without ReLU so that smooth activations do not replace it.
        return (disparity + self.final_conv(self.run_body(maps))).clamp_min(0)


class _DilatedRefinement(_Refinement):
    def __init__(self) -> None:
        super().__init__()
        self.add_outer_layers()
        self.dilated_blocks = nn.Sequential(*map(_DilatedBlock, (1, 2, 4, 8, 1, 1)))

    def run_body(self, maps: Tensor) -> Tensor:
        return self.dilated_blocks(maps)


class _HourglassRefinement(_Refinement, features.DoubleHourglass):  # type: ignore[misc]
    """Inherits the hourglass, since the checkpoints store its layers directly in the refinement."""

    def __init__(self) -> None:
        super().__init__(DeformableConv(32, 32))
        self.add_outer_layers()

    def run_body(self, maps: Tensor) -> Tensor:
        return features.DoubleHourglass.forward(self, maps)


class _DilatedBlock(nn.Module):
    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(32, 32, dilation=dilation), nn.BatchNorm2d(32)
        self.conv2, self.bn2 = conv(32, 32, dilation=dilation), nn.BatchNorm2d(32)
        self.relu = leaky_relu()

    def forward(self, maps: Tensor) -> Tensor:
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(maps))))).add_(maps))
