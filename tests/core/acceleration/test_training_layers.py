import copy
import logging

import pytest
import timm
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from harness import Batch
from harness.acceleration.cpu import small_output_conv
from harness.acceleration.training_layers import TrainingConv2d, use_training_layers
from harness.training.precision import bind_loss, uses_bfloat16
from harness.training.recipe import Recipe
from harness_classification.task import classification


def create_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(
    create_pairs(1, 4), create_pairs(1, 3), create_pairs(0, 2), create_pairs(1, 4), st.booleans()
)
def test_the_convolution_and_its_gradients_equal_torch(kernel, stride, padding, size, bias):
    assume(all(n + 2 * p >= k for n, p, k in zip(size, padding, kernel, strict=True)))
    original = nn.Conv2d(3, 5, kernel, stride, padding, bias=bias).double()
    converted = copy.deepcopy(original)
    assert TrainingConv2d.convert_layer(converted) and small_output_conv.convert_layer(converted)
    images = torch.rand(2, 3, *size, dtype=torch.float64, requires_grad=True)

    def differentiate(conv):
        output = conv(images)
        return output, torch.autograd.grad(output.sin().sum(), [images, *conv.parameters()])

    torch.testing.assert_close(differentiate(converted), differentiate(original))


def create_batch(dtype=torch.float32):
    return Batch([0, 1, 2], list("abc"), torch.rand(3, 3, 32, 32, dtype=dtype), torch.arange(3))


def use_layers(model, probe):
    return use_training_layers(model, bind_loss(classification(), probe), probe.inputs)


def test_disabled_passes_are_not_applied(monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 3, 32), nn.Flatten())
    monkeypatch.setenv("HARNESS_DISABLED_PASSES", "small-output-conv")
    with use_layers(model, create_batch()):
        assert type(model[0]) is TrainingConv2d and not model[0].implementations
    monkeypatch.setenv("HARNESS_DISABLED_PASSES", "all")
    with use_layers(model, create_batch()):
        assert type(model[0]) is nn.Conv2d


def test_resnet18_gets_the_same_gradients_and_is_restored():
    model = timm.create_model("resnet18", num_classes=3, zero_init_last=False).double()
    probe = create_batch(torch.float64)

    def compute_gradients():
        return torch.autograd.grad(model.train()(probe.inputs).sin().sum(), [*model.parameters()])

    expected, attribute_names = compute_gradients(), set(vars(model.layer4[1].conv2))
    with use_layers(model, probe):
        assert type(model.layer4[1].conv2) is TrainingConv2d
        torch.testing.assert_close(compute_gradients(), expected)
    assert type(model.layer4[1].conv2) is nn.Conv2d
    assert set(vars(model.layer4[1].conv2)) == attribute_names
    assert all(parameter.is_contiguous() for parameter in model.parameters())


class Float32ContiguousOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 8, 8), nn.Linear(64, 3)

    def forward(self, images):
        features = self.conv(images)
        assert features.dtype == torch.float32
        return self.head(features.view(len(images), -1))


def test_a_model_that_supports_neither_layout_nor_precision_trains_unchanged(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "harness.acceleration")
    monkeypatch.setattr("harness.training.precision.has_bfloat16", lambda device: True)
    model, task = Float32ContiguousOnly(), classification()
    assert not uses_bfloat16(model, task, Recipe(), create_batch())
    with use_layers(model, create_batch()):
        assert model(create_batch().inputs).shape == (3, 3)
    assert "rejected bfloat16 training: AssertionError" in caplog.text
    assert "rejected passes ['channels-last'" in caplog.text


@pytest.mark.parametrize(
    ("precision", "hardware", "expected"),
    [("auto", True, True), ("auto", False, False), ("float32", True, False)],
)
def test_mixed_precision_follows_the_hardware(monkeypatch, precision, hardware, expected):
    monkeypatch.setattr("harness.training.precision.has_bfloat16", lambda device: hardware)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 3))
    assert (
        uses_bfloat16(model, classification(), Recipe(precision=precision), create_batch())
        == expected
    )


@pytest.mark.parametrize("shape", [(1, 3, 5, 6, 7), (2, 3, 5, 6, 7), (1, 3, 12, 6, 7)])
@pytest.mark.parametrize("kernel_size", [(3, 3, 3), (5, 3, 1)])
def test_training_conv3d_has_the_first_and_second_derivatives_of_torch(shape, kernel_size):
    def differentiate(model):
        output = model(volume)
        [gradient] = torch.autograd.grad(output.square().sum(), volume, create_graph=True)
        return output, gradient, torch.autograd.grad(gradient.square().sum(), parameters)

    layer = nn.Conv3d(3, 4, kernel_size, padding="same").double()
    model = nn.Sequential(layer, nn.LeakyReLU(0.2, inplace=True))
    parameters = list(model.parameters())
    volume = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    expected = differentiate(model)
    with use_training_layers(model, lambda net, inputs: net(inputs).flatten(1).sum(1), volume):
        assert type(layer).__name__ == "TrainingConv3d"
        torch.testing.assert_close(differentiate(model), expected)
    assert type(layer) is nn.Conv3d
