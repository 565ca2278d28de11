"""PSMNet with stacked hourglasses (Chang and Chen, CVPR 2018)."""

import torch
from torch import Tensor, nn

from harness_stereo.nets.cost_volume import StereoNet, resize_maps, soft_argmax, stack_shifts
from harness_stereo.nets.layers import add_norm, conv, init_fan_out, relu


class PSMNet(StereoNet):
    multiple = 16
    smallest = 256  # it pools 64 x 64 windows at a quarter of the size
    loss_weights = 0.5, 0.7, 1

    def __init__(self, max_disparity: int, align_corners: bool, factor: float) -> None:
        super().__init__()
        self.max_disparity, self.align_corners, self.factor = max_disparity, align_corners, factor
        self.feature_extraction = _Features(align_corners)
        self.dres0 = nn.Sequential(_conv3d_bn(64, 32), relu(), _conv3d_bn(32, 32), relu())
        self.dres1 = nn.Sequential(_conv3d_bn(32, 32), relu(), _conv3d_bn(32, 32))
        self.dres2, self.dres3, self.dres4 = (_Hourglass() for _ in range(3))
        self.classif1, self.classif2, self.classif3 = (
            nn.Sequential(_conv3d_bn(32, 32), relu(), nn.Conv3d(32, 1, 3, 1, 1, bias=False))
            for _ in range(3)
        )
        init_fan_out(self)

    def compute_stages(self, left: Tensor, right: Tensor) -> list[Tensor]:
        features = self.feature_extraction(left), self.feature_extraction(right)
        base = self.dres0(_build_cost_volume(*features, self.max_disparity // 4))
        base = self.dres1(base) + base
        first_down, up, volume = self.dres2(base)
        scores = [self.classif1(volume := volume + base)]
        for hourglass, head in ((self.dres3, self.classif2), (self.dres4, self.classif3)):
            _, up, volume = hourglass(volume, up, first_down)
            scores.append(head(volume := volume + base) + scores[-1])
        scores = scores if self.training else scores[-1:]
        return [self._regress_disparity(volume, left.shape[2:]) for volume in scores]

    def _regress_disparity(self, scores: Tensor, size: torch.Size) -> Tensor:
        """Upsample trilinearly, along disparity and then in the image, and take the soft argmax."""
        count, _, depth, height, width = scores.shape
        shape = self.max_disparity, height * width
        upsampled = resize_maps(scores.reshape(count, 1, depth, -1), shape, self.align_corners)
        volume = resize_maps(upsampled.view(count, -1, height, width), size, self.align_corners)
        return self.factor * soft_argmax(volume)


def _build_cost_volume(left: Tensor, right: Tensor, count: int) -> Tensor:
    is_valid = stack_shifts(torch.ones_like(left[:1, :1, :1]), count)
    return torch.cat([left[:, :, None] * is_valid, stack_shifts(right, count)], 1)


def _conv3d_bn(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return add_norm(nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False))


class _Hourglass(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Sequential(_conv3d_bn(32, 64, 2), relu())
        self.conv2 = _conv3d_bn(64, 64)
        self.conv3 = nn.Sequential(_conv3d_bn(64, 64, 2), relu())
        self.conv4 = nn.Sequential(_conv3d_bn(64, 64), relu())
        self.conv5, self.conv6 = (
            add_norm(nn.ConvTranspose3d(64, outputs, 3, 2, 1, 1, bias=False))
            for outputs in (64, 32)
        )
        self.relu = relu()

    def forward(
        self, volume: Tensor, down_skip: Tensor | None = None, up_skip: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        down = self.conv2(self.conv1(volume))
        down = self.relu(down if down_skip is None else down + down_skip)
        up = self.conv5(self.conv4(self.conv3(down)))
        up = self.relu(up + (down if up_skip is None else up_skip))
        return down, up, self.conv6(up)


class _Features(nn.Module):
    def __init__(self, align_corners: bool) -> None:
        super().__init__()
        self.align_corners = align_corners
        stem = conv(3, 32, 3, 2), conv(32, 32), conv(32, 32)
        self.firstconv = nn.Sequential(*(layer for c in stem for layer in (add_norm(c), relu())))
        self.layer1 = _create_stage(32, 32, blocks=3)
        self.layer2 = _create_stage(32, 64, blocks=16, stride=2)
        self.layer3 = _create_stage(64, 128, blocks=3)
        self.layer4 = _create_stage(128, 128, blocks=3, dilation=2)
        self.branch1, self.branch2, self.branch3, self.branch4 = (
            nn.Sequential(nn.AvgPool2d(window), add_norm(conv(128, 32, 1)), relu())
            for window in (64, 32, 16, 8)
        )
        self.lastconv = nn.Sequential(add_norm(conv(320, 128)), relu(), conv(128, 32, 1))

    def forward(self, images: Tensor) -> Tensor:
        shallow = self.layer2(self.layer1(self.firstconv(images)))
        deep = self.layer4(self.layer3(shallow))
        pooled = [
            resize_maps(branch(deep), deep.shape[2:], self.align_corners)
            for branch in (self.branch4, self.branch3, self.branch2, self.branch1)
        ]
        return self.lastconv(torch.cat([shallow, deep, *pooled], 1))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.conv1 = nn.Sequential(add_norm(conv(inputs, outputs, 3, stride, dilation)), relu())
        self.conv2 = add_norm(conv(outputs, outputs, 3, 1, dilation))
        is_wider = inputs != outputs
        self.downsample = add_norm(conv(inputs, outputs, 1, stride)) if is_wider else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv2(self.conv1(maps)).add_(self.downsample(maps))


def _create_stage(
    inputs: int, outputs: int, blocks: int, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    rest = [_Block(outputs, outputs, 1, dilation) for _ in range(blocks - 1)]
    return nn.Sequential(_Block(inputs, outputs, stride, dilation), *rest)
