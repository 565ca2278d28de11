"""The task loss in the attack, higher derivatives, and V2's statistics and attacked model."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from harness import BadInput, Batch, Taps, Target
from harness.models.feature_hooks import attach_taps
from harness_smoothstereo.activations import OriginalActivations, Smoothed
from harness_smoothstereo.attack import smoothstereo
from harness_smoothstereo.batch_norm import estimate_statistics
from harness_smoothstereo.decompositions import use_decompositions
from harness_smoothstereo.defenses import compute_outer_loss
from harness_smoothstereo.jvp_check import verify_jvps
from harness_stereo.disparity.task import disparity
from support.helpers import create_eps

TASK = disparity()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Net(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.branch, self.fuse = nn.Sequential(nn.Conv2d(3, 4, 1), *layers), nn.Conv2d(4, 1, 1)
        attach_taps(self, Taps(shared="branch", fused="fuse"))

    def forward(self, left, right):
        return self.fuse(self.branch(left) * self.branch(right))


def create_batch(dtype=torch.float64):
    inputs, disparities = torch.rand(2, 2, 3, 6, 8, dtype=dtype), torch.rand(2, 6, 8, dtype=dtype)
    return Batch([0, 1], ["a", "b"], inputs, 1 + disparities)


@pytest.mark.parametrize(
    "layer",
    [
        nn.InstanceNorm2d(4),
        nn.InstanceNorm2d(4, affine=True),
        nn.InstanceNorm2d(4, track_running_stats=True),
        nn.LayerNorm([6, 8]),
        nn.GroupNorm(2, 4),
        nn.Hardsigmoid(),
        Function(lambda x: F.scaled_dot_product_attention(x, x, x)),
    ],
    ids=repr,
)
def test_weight_gradient_matches_finite_differences(layer):
    net, batch = Net(layer).double().eval(), create_batch()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    expected_output = TASK.predict(net, batch.inputs)
    with use_decompositions():
        torch.testing.assert_close(TASK.predict(net, batch.inputs), expected_output)
    verify_jvps(TASK, net, batch.inputs, in_weights=True)

    perturbed = batch.inputs + 0.1 * torch.randn_like(batch.inputs)
    compute_outer_loss(TASK, net, batch, perturbed).sum().backward()
    direction, losses = torch.randn_like(net.branch[0].weight), []
    for step in (1e-7, -1e-7):
        clone = copy.deepcopy(net)
        clone.branch[0].weight.data += step * direction
        losses.append(compute_outer_loss(TASK, clone, batch, perturbed).sum().item())
    actual = (net.branch[0].weight.grad * direction).sum().item()
    assert actual == pytest.approx((losses[0] - losses[1]) / 2e-7, rel=1e-5)


class SquareWithoutCurvature(torch.autograd.Function):
    """Its JVP is exact, but does not depend on the input as far as autograd can tell."""

    @staticmethod
    def forward(ctx, inputs):
        ctx.slope = 2 * inputs.detach()
        return inputs.square()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.slope * gradient


def test_wrong_weight_gradient_is_rejected_only_for_training():
    net, inputs = Net(Function(SquareWithoutCurvature.apply)), create_batch().inputs
    verify_jvps(TASK, net, inputs)
    with pytest.raises(BadInput, match="from finite differences"):
        verify_jvps(TASK, net, inputs, in_weights=True)


class Linear(nn.Module):
    """Has no Taylor remainder, so only the task loss can direct the attack."""

    def __init__(self):
        super().__init__()
        self.fuse = nn.Identity()
        attach_taps(self, Taps(fused="fuse"))

    def forward(self, left, right):
        return self.fuse(left - right).sum(1)


def test_default_attack_reaches_the_largest_error_of_a_linear_model():
    clean = torch.full((2, 2, 3, 4, 4), 0.5)
    target = Target.of(TASK, Linear(), torch.full((2, 4, 4), 5.0), ["a", "b"])
    perturbed = smoothstereo(target, clean, create_eps(0.1, clean), norm="linf", steps=5)
    assert target.passes[:, 0].tolist() == [1 + 6] * 2
    assert target.loss(perturbed).tolist() == pytest.approx([5 + 6 * 0.1] * 2)


def test_statistics_are_those_of_the_smooth_activation():
    net, batch = Net(nn.ReLU(), norm := nn.BatchNorm2d(4)), create_batch(torch.float32)
    norm.num_batches_tracked += 1000
    training = SimpleNamespace(task=TASK, batches=lambda epoch, size: [batch])
    estimate_statistics(training, Smoothed(net, "elu", None))
    activations = F.elu(net.branch[0](batch.inputs.flatten(0, 1)))
    torch.testing.assert_close(norm.running_mean, activations.mean((0, 2, 3)))
    assert norm.momentum == 0.1
    assert not norm.training


@pytest.mark.parametrize("is_frozen", [False, True])
def test_attacked_model_keeps_its_statistics_and_if_frozen_its_weights(is_frozen):
    net, inputs = Net(nn.ReLU(), nn.BatchNorm2d(4)).eval(), create_batch(torch.float32).inputs
    expected = TASK.predict(net, inputs) + (0 if is_frozen else 1)
    attacked_model = OriginalActivations(net, is_frozen)
    net.branch[2].running_mean += 3
    net.fuse.bias.data += 1
    torch.testing.assert_close(TASK.predict(attacked_model, inputs), expected)
