"""The two network configurations: the authors', and a light one that trains on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from torchvision.models import resnet101

from harness_stereo.nets.layers import add_norm, conv, relu


@dataclass(frozen=True)
class Config:
    create_stages: Callable[[], list[nn.Module]]  # the stem, then strides 4 to 32
    stage_widths: tuple[int, int, int, int]
    short_side: int
    pyramid_width: int
    rpn_width: int
    head_width: int
    keypoint_layers: int
    anchor_size: int  # in strides
    pre_nms_counts: tuple[int, int]  # proposal counts for inference and for the loss
    post_nms_counts: tuple[int, int]  # likewise
    roi_count: int  # RoIs in the loss
    dropout: float
    as_published: bool
    """Freezes batch norm, and enables two quirks that the published weights require: the channel
    pairing of the RPN's scores, and half a pixel added to the aligned disparity."""


def _create_caffe_resnet101() -> list[nn.Module]:
    """torchvision's ResNet-101, with Caffe's stride placement and `ceil_mode` pooling."""
    net = resnet101()
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, nn.MaxPool2d(3, 2, ceil_mode=True))
    layers = net.layer1, net.layer2, net.layer3, net.layer4
    for first in (layer[0] for layer in layers):
        first.conv1.stride, first.conv2.stride = first.conv2.stride, (1, 1)
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d) or module in (net.conv1, net.layer1):
            module.requires_grad_(False)
    return [stem, *map(nn.Sequential, layers)]


def _create_light_backbone() -> list[nn.Module]:
    def create_stage(*layers: tuple[int, int, int]) -> nn.Module:
        return nn.Sequential(*(add_norm(conv(a, b, 3, stride), relu()) for a, b, stride in layers))

    deeper = (create_stage((a, b, 2), (b, b, 1)) for a, b in ((32, 48), (48, 80), (80, 96)))
    return [create_stage((3, 16, 2), (16, 32, 2)), create_stage((32, 32, 1)), *deeper]


CONFIGS = {
    "resnet101": Config(
        _create_caffe_resnet101,
        stage_widths=(256, 512, 1024, 2048),
        short_side=600,
        pyramid_width=256,
        rpn_width=512,
        head_width=2048,
        keypoint_layers=6,
        anchor_size=8,
        pre_nms_counts=(6000, 12000),
        post_nms_counts=(300, 2000),
        roi_count=512,
        dropout=0.2,
        as_published=True,
    ),
    "light": Config(
        _create_light_backbone,
        stage_widths=(32, 48, 80, 96),
        short_side=188,
        pyramid_width=32,
        rpn_width=16,
        head_width=256,
        keypoint_layers=2,
        anchor_size=5,
        pre_nms_counts=(600, 600),
        post_nms_counts=(100, 200),
        roi_count=64,
        dropout=0,
        as_published=False,
    ),
}
