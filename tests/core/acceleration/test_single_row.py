"""A batch of one row takes other kernels than the probe batch, and must be as exact."""

import pytest
import torch
from torch import nn

from harness.acceleration.optimize import optimize_model
from harness.acceleration.training_layers import use_training_layers


def compute_losses(model, inputs):
    return model(inputs).square().flatten(1).mean(1)


@pytest.fixture
def model():
    layers = nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8), nn.Softplus(), nn.Conv2d(8, 8, 1)
    return nn.Sequential(*layers).eval()


def test_input_gradient_of_one_row_through_instance_norm(model):
    probe = torch.rand(3, 3, 9, 11)
    optimized = optimize_model(model.requires_grad_(False), lambda net, x: net(x), probe)
    row = probe[1:2].requires_grad_()
    gradients = (torch.autograd.grad(compute_losses(net, row), row) for net in (model, optimized))
    torch.testing.assert_close(*gradients)


def test_weight_gradient_of_one_row_through_instance_norm(model):
    probe = torch.rand(2, 3, 9, 11)
    expected = torch.autograd.grad(compute_losses(model, probe[1:]), model[0].weight)
    with use_training_layers(model, compute_losses, probe):
        actual = torch.autograd.grad(compute_losses(model, probe[1:]), model[0].weight)
    torch.testing.assert_close(actual, expected)
