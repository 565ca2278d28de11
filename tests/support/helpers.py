import torch
from torch import nn

from harness import Target
from harness_classification.task import classification


def select_rows(rows, **labels):
    """Return the rows whose columns equal `labels`."""
    for name, expected in labels.items():
        rows = rows[rows[name] == expected]
    return rows


def get_value(rows, metric="accuracy", **labels):
    """Return the value of the only row that matches `metric` and `labels`."""
    [result] = select_rows(rows, metric=metric, **labels)["value"]
    return result


def create_target(model, labels, **options):
    ids = [str(index) for index in range(len(labels))]
    return Target.of(classification(), model, labels, ids, **options)


def create_eps(eps, inputs):
    return torch.full((len(inputs), *[1] * (inputs.dim() - 1)), float(eps))


def create_small_net(classes=5):
    """A smooth network, so that rounding cannot make two attack implementations diverge."""
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 64, classes)
    return nn.Sequential(*layers).eval().requires_grad_(False)
