"""Networks for small images."""

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from harness import BadInput, Dataset, Model
from harness_classification.models.input_shape import (
    Checkpoint,
    get_image_shape,
    infer_channel_count,
    infer_class_count,
)
from harness_classification.task import TASK

# ImageNet's statistics, which the widely shared CIFAR ResNet checkpoints were trained with.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def small_cnn(
    dataset: Dataset, checkpoint: Checkpoint, *, width: PositiveInt = 16, hidden: PositiveInt = 100
) -> Model:
    """Two 4x4 convolutions of stride 2 and two linear layers: the verification papers' CNN-A."""
    _, rows, columns = get_image_shape(dataset)
    network = nn.Sequential(
        nn.Conv2d(infer_channel_count(dataset, checkpoint, "0"), width, 4, 2, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, 2 * width, 4, 2, 1),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(2 * width * (rows // 4) * (columns // 4), hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, infer_class_count(dataset, checkpoint, "7")),
    )
    return Model(network, trained=False, task=TASK)


def cifar_resnet(dataset: Dataset, checkpoint: Checkpoint, *, depth: int = 20) -> Model:
    """The ResNet of He et al. (2016), section 4.2, with zero-padding shortcuts (option A).

    `depth` is 6n + 2. RGB images are normalized with ImageNet's mean and std.
    """
    if depth < 8 or depth % 6 != 2:
        raise BadInput(f"'depth' must be 6n + 2, such as 8, 20, 32 or 56, not {depth}")
    channels = infer_channel_count(dataset, checkpoint, "conv1")
    network = CifarResNet(depth // 6, channels, infer_class_count(dataset, checkpoint, "linear"))
    mean, std = (_MEAN, _STD) if channels == 3 else (None, None)
    return Model(network, mean, std, trained=False, task=TASK)


class CifarResNet(nn.Module):
    def __init__(self, block_count: int, channels: int, class_count: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _create_conv(channels, 16), nn.BatchNorm2d(16)
        self.layer1 = _create_stage(16, 16, block_count)
        self.layer2 = _create_stage(16, 32, block_count)
        self.layer3 = _create_stage(32, 64, block_count)
        self.linear = nn.Linear(64, class_count)

    def forward(self, images: Tensor) -> Tensor:
        features = F.relu(self.bn1(self.conv1(images)), inplace=True)
        features = self.layer3(self.layer2(self.layer1(features)))
        return self.linear(F.adaptive_avg_pool2d(features, 1).flatten(1))


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv1 = _create_conv(in_channels, out_channels, out_channels // in_channels)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = _create_conv(out_channels, out_channels)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.padding = (out_channels - in_channels) // 2

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(features)), inplace=True)))
        if self.padding:
            # Unlike slicing, 1x1 pooling with stride 2 keeps the gradient's memory format.
            features = F.pad(F.avg_pool2d(features, 1, 2), (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(residual.add_(features), inplace=True)


def _create_stage(in_channels: int, out_channels: int, block_count: int) -> nn.Sequential:
    widths = [in_channels] + [out_channels] * (block_count - 1)
    return nn.Sequential(*(_Block(width, out_channels) for width in widths))


def _create_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return conv
