import logging
import subprocess
import sys

import pytest
import timm
import torch
from torch import nn

from harness import BadInput
from harness.acceleration.optimize import get_applied_passes, optimize_model
from harness.acceleration.passes import PASS_NAMES, select_passes
from harness.models.wrappers import InputCopyingWrapper
from harness.utils.device import has_bfloat16
from harness_classification.models.small import CifarResNet

CPU = torch.device("cpu")


def call_model(model, inputs):
    return model(inputs)


def differentiate(model, inputs):
    inputs = inputs.clone().requires_grad_()
    output = model(inputs)
    return output, torch.autograd.grad(output.sin().sum(), inputs)[0]


class CustomForward(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.norm, self.norm2 = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.body = body

    def forward(self, inputs):
        return self.body(self, inputs)


def reuse_conv_output(net, x):
    features = net.conv(x)
    return net.norm(features) + features


# By name: the forward function, and the expected number of folded norms.
BODIES = {
    "sequential": (lambda net, x: net.norm(net.conv(x)), 1),
    "siamese": (lambda net, x: net.norm(net.conv(x)) * net.norm(net.conv(1 - x)), 1),
    "view": (lambda net, x: net.norm(net.conv(x)).view(len(x), -1), 1),
    "in place on its input": (lambda net, x: net.norm(net.conv(x.sub_(0.5))), 1),
    "branch on values": (lambda net, x: net.norm(net.conv(x if x.sum() > 0 else -x)), 1),
    "output reused": (reuse_conv_output, 0),
    "two norms": (lambda net, x: net.norm(net.conv(x)) + net.norm2(net.conv(1 - x)), 0),
    "activation between": (lambda net, x: net.norm(net.conv(x).relu_()), 0),
    "weight read directly": (lambda net, x: net.norm(net.conv(x)) * net.conv.weight.sum(), 0),
}


def freeze_with_random_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
    return model.eval().requires_grad_(False)


def build_model(name="sequential"):
    return freeze_with_random_statistics(CustomForward(BODIES[name][0]))


def optimize_and_compare(model):
    optimized = optimize_model(model, call_model, torch.rand(2, 3, 8, 8))
    inputs = torch.rand(5, 3, 8, 8)
    expected = differentiate(lambda x: model(x.clone()), inputs)
    torch.testing.assert_close(differentiate(optimized, inputs), expected, atol=1e-4, rtol=1e-4)
    return optimized


def count_norms(model):
    return sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def count_folded_norms(model):
    return count_norms(model) - count_norms(optimize_and_compare(model))


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "harness.acceleration")
    return caplog


@pytest.mark.parametrize("name", BODIES)
def test_the_optimized_model_equals_the_original(name):
    assert count_folded_norms(build_model(name)) == BODIES[name][1]


def test_every_norm_of_a_resnet_folds():
    assert count_folded_norms(freeze_with_random_statistics(CifarResNet(1, 3, 10))) == 7


@pytest.mark.parametrize("groups", [1, 2])
def test_batch_norm_folds_into_a_transposed_convolution(groups):
    model = nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, groups=groups), nn.BatchNorm2d(6))
    model(torch.randn(8, 4, 5, 5))
    model, images = model.eval().requires_grad_(False), torch.rand(2, 4, 5, 5)
    optimized = optimize_model(model, call_model, images)
    assert count_norms(optimized) == (groups > 1)
    torch.testing.assert_close(optimized(images), model(images))


def test_a_hook_keeps_its_effect():
    model = build_model()
    model.conv.register_forward_hook(lambda module, inputs, output: output.clamp(max=0.2))
    assert count_folded_norms(model) == 0


def test_a_model_that_cannot_be_copied_is_used_unchanged(log):
    model = build_model()
    model.generator = (number for number in range(3))
    optimized = optimize_and_compare(model)
    assert optimized.model is model and get_applied_passes(optimized) == ()
    assert "cannot be copied" in log.text and "generator" in log.text


def test_applied_passes_are_returned_and_logged(log):
    model = build_model()
    expected = "fold-batch-norm", "channels-last", "small-output-conv"
    assert get_applied_passes(optimize_and_compare(model)) == expected
    assert get_applied_passes(model) == ()
    assert log.record_tuples == [
        ("harness.acceleration", logging.INFO, f"CustomForward: applied passes {list(expected)}")
    ]


@pytest.mark.parametrize(
    ("name", "reason"), [("view", "view size"), ("weight read directly", "relative errors")]
)
def test_a_rejected_candidate_is_logged_with_the_reason(log, name, reason):
    passes = get_applied_passes(optimize_and_compare(build_model(name)))
    assert "rejected passes ['fold-batch-norm'" in log.messages[0] and reason in log.messages[0]
    assert "channels-last" in passes and ("fold-batch-norm" in passes) == BODIES[name][1]


def test_disabled_passes_are_not_applied(monkeypatch):
    monkeypatch.setenv("HARNESS_DISABLED_PASSES", "fold-batch-norm, small-output-conv")
    optimized = optimize_and_compare(build_model())
    assert get_applied_passes(optimized) == ("channels-last",)
    assert count_norms(optimized) == 2 and not optimized.conv.implementations


def test_disabling_all_passes_returns_the_original_model(monkeypatch):
    monkeypatch.setenv("HARNESS_DISABLED_PASSES", "all")
    optimized = optimize_and_compare(model := build_model())
    assert type(optimized) is InputCopyingWrapper and optimized.model is model


def test_an_unknown_pass_name_is_rejected(monkeypatch):
    monkeypatch.setenv("HARNESS_DISABLED_PASSES", "chanels-last")
    with pytest.raises(BadInput, match=r"HARNESS_DISABLED_PASSES: .*did you mean 'channels-last'"):
        optimize_and_compare(build_model())


def test_every_pass_name_is_implemented_on_a_cpu():
    extra_passes = dict.fromkeys(["fold-batch-norm", "bfloat16-backward"])
    assert tuple(select_passes(CPU, extra_passes)) == PASS_NAMES[:-4]  # the rest wrap a model


def test_other_devices_do_not_import_the_cpu_layers():
    script = """
import sys, torch
from harness.acceleration import optimize, passes, training_layers
assert list(passes.select_passes(torch.device("cuda"), {})) == ["channels-last"]
assert "harness.acceleration.cpu" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["cifar-resnet", "resnet18"])
def test_a_bfloat16_backward_pass_keeps_the_outputs_and_approximates_the_gradients(name):
    if name == "cifar-resnet":  # torch emulates its bfloat16 convolutions on any CPU
        model = CifarResNet(1, 3, 10)
    elif has_bfloat16(CPU):
        model = timm.create_model(name, num_classes=10, zero_init_last=False)
    else:
        pytest.skip("oneDNN's linear kernel requires a CPU with bfloat16")
    model, images = model.eval().requires_grad_(False), torch.rand(8, 3, 32, 32)

    def optimize_and_differentiate(backward):
        optimized = optimize_model(model, call_model, images[:2], backward)
        assert ("bfloat16-backward" in get_applied_passes(optimized)) == bool(backward)
        output = optimized(inputs := images.clone().requires_grad_())
        return output, torch.autograd.grad(output[:, 0].sum(), inputs)[0]

    expected_output, expected_gradient = optimize_and_differentiate(None)
    output, gradient = optimize_and_differentiate(torch.bfloat16)
    torch.testing.assert_close(output, expected_output, rtol=1e-5, atol=1e-6)
    error = (gradient - expected_gradient).norm() / expected_gradient.norm()
    assert 1e-4 < error < 0.02
