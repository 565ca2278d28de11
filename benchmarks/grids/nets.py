"""A benchmarked network that the harness does not ship."""

import torch
from sklearn.datasets import load_digits
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.shortcut = nn.Sequential(*[nn.Conv2d(inputs, outputs, 1, stride)] * (stride > 1))

    def forward(self, features):
        return (self.conv2(self.conv1(features).relu()) + self.shortcut(features)).relu()


class ResNet2b(nn.Module):
    """The two-block ResNet of the verification competitions."""

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, 2, 1)
        self.layer1 = nn.Sequential(Block(8, 16), Block(16, 16))
        self.linear1, self.linear2 = nn.Linear(1024, 100), nn.Linear(100, 10)

    def forward(self, images):
        features = self.layer1(self.conv1(images).relu()).flatten(1)
        return self.linear2(self.linear1(features).relu())


def blurred_templates(*, blur: float = 0.0):
    """A linear model of the digits: the nearest mean, with each mean shrunk toward the others."""
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    means = torch.stack([images[labels == n].mean(0) for n in range(10)]).float() / 16
    means = means.lerp(means.mean(0), blur)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    net[1].weight.data, net[1].bias.data = means, -means.square().sum(1) / 2
    return net
