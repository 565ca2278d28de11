"""The feature extractors of AANet and AANet+, which return maps at 1/3, 1/6 and 1/12 scale."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness_stereo.nets.deformable import DeformableConv
from harness_stereo.nets.layers import add_norm, conv, init_fan_out, leaky_relu, relu


class Bottleneck(nn.Module):
    def __init__(
        self, inputs: int, inner: int, outputs: int, stride: int = 1, deformable: bool = False
    ) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, inner, 1), nn.BatchNorm2d(inner)
        self.conv2 = (DeformableConv if deformable else conv)(inner, inner, stride=stride)
        self.bn2 = nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = conv(inner, outputs, 1), nn.BatchNorm2d(outputs)
        is_wider = inputs != outputs
        self.downsample = add_norm(conv(inputs, outputs, 1, stride)) if is_wider else nn.Identity()
        self.relu = relu()

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(maps))))))
        return self.relu(self.bn3(self.conv3(inner)).add_(self.downsample(maps)))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = add_norm(conv(3, 32, 7, 3), relu())
        self.layer1 = _create_stage(32, 32, blocks=3, stride=1, deformable=False)
        self.layer2 = _create_stage(128, 64, blocks=4, stride=2, deformable=False)
        self.layer3 = _create_stage(256, 128, blocks=6, stride=2, deformable=True)
        init_fan_out(self)
        for block in (*self.layer1, *self.layer2):
            nn.init.zeros_(block.get_parameter("bn3.weight"))

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.layer1(self.conv1(images))
        middle = self.layer2(fine)
        return [fine, middle, self.layer3(middle)]


def _create_stage(
    inputs: int, inner: int, blocks: int, stride: int, deformable: bool
) -> nn.Sequential:
    rest = [Bottleneck(4 * inner, inner, 4 * inner, 1, deformable) for _ in range(blocks - 1)]
    return nn.Sequential(Bottleneck(inputs, inner, 4 * inner, stride, deformable), *rest)


class TopDownPyramid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lateral_convs = nn.ModuleList(nn.Conv2d(width, 128, 1) for width in (128, 256, 512))
        self.fpn_convs = nn.ModuleList(
            add_norm(nn.Conv2d(128, 128, 3, padding=1), relu()) for _ in range(3)
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.get_parameter("bias"))

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        sums = [lateral(maps) for lateral, maps in zip(self.lateral_convs, stages, strict=True)]
        for scale in (1, 0):
            sums[scale] = sums[scale] + F.interpolate(sums[scale + 1], scale_factor=2)
        return [smooth(maps) for smooth, maps in zip(self.fpn_convs, sums, strict=True)]


class StridedPyramid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.out1, self.out2 = (
            add_norm(conv(width // 2, width, 3, 2), leaky_relu())
            + add_norm(conv(width, width, 1), leaky_relu())
            for width in (64, 128)
        )

    def forward(self, fine: Tensor) -> list[Tensor]:
        middle = self.out1(fine)
        return [fine, middle, self.out2(middle)]


def _add_norm_relu(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    norm = nn.BatchNorm2d(layer.out_channels)
    return nn.Sequential(OrderedDict(conv=layer, bn=norm, relu=relu()))


def _create_conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return _add_norm_relu(conv(inputs, outputs, kernel, stride))


class DoubleHourglass(nn.Module):
    """Two four-level encoder-decoders. Each level is merged with its previous feature map."""

    _WIDTHS = 32, 48, 64, 96, 128

    def __init__(self, *start: nn.Module) -> None:
        super().__init__()
        self.conv_start = start[0] if len(start) == 1 else nn.Sequential(*start)
        for level in range(1, 5):
            narrow, wide = self._WIDTHS[level - 1 : level + 1]
            deformable = level > 2
            down = (DeformableConv if deformable else _create_conv)(narrow, wide, stride=2)
            self.add_module(f"conv{level}a", down)
            self.add_module(f"conv{level}b", _Merge(conv(narrow, wide, 3, 2), deformable))
            for suffix in "ab":
                up = nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)
                self.add_module(f"deconv{level}{suffix}", _Merge(up, deformable=False))

    def forward(self, maps: Tensor) -> Tensor:
        levels = [self.conv_start(maps)]
        for level in range(1, 5):
            levels.append(self.get_submodule(f"conv{level}a")(levels[-1]))
        self._run_decoder(levels, "a")
        for level in range(1, 5):
            levels[level] = self.get_submodule(f"conv{level}b")(levels[level - 1], levels[level])
        self._run_decoder(levels, "b")
        return levels[0]

    def _run_decoder(self, levels: list[Tensor], suffix: str) -> None:
        for level in range(4, 0, -1):
            merge = self.get_submodule(f"deconv{level}{suffix}")
            levels[level - 1] = merge(levels[level], levels[level - 1])


class _Merge(nn.Module):
    def __init__(self, resize: nn.Conv2d | nn.ConvTranspose2d, deformable: bool) -> None:
        super().__init__()
        width = resize.out_channels
        self.conv1 = _add_norm_relu(resize)
        self.conv2 = (DeformableConv if deformable else _create_conv)(2 * width, width)

    def forward(self, main: Tensor, skip: Tensor) -> Tensor:
        return self.conv2(torch.cat([self.conv1(main), skip], 1))


def create_hourglass() -> nn.Module:
    return DoubleHourglass(_create_conv(3, 32), _create_conv(32, 32, 5, 3), DeformableConv(32, 32))
