import torch
from sklearn.datasets import load_digits
from torch import nn


def templates():
    """Nearest to the class's mean digit. Whole numbers keep the weights the same on any machine."""
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    means = torch.stack([images[labels == n][:64].sum(0) for n in range(10)]).float() / 1024
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    net[1].weight.data, net[1].bias.data = means, -(means.double().square().sum(1) / 2).float()
    return net
